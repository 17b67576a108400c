import gzip
import json
import lzma
import re
import subprocess
import sys

import pytest
from support import GIB, MIB, ROOT, python, run

from torch_pool._cli import main
from torch_pool._loader.extension import native
from torch_pool._tracing.jobs import SHIPPED, read_trace

TRACE = f"a {10 * GIB} 0\na {GIB} 0\nf 0\ns\na {4 * GIB} 0\nu 2 7\na {11 * GIB} 0\ns\n"


@pytest.fixture
def replay(tmp_path, capsys):
    """Returns the JSON report, or the error message."""

    def call(content, *options):
        path = tmp_path / "job.trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        status = main(["replay", str(path), "--simulate", "--json", *options])
        output = capsys.readouterr()
        return json.loads(output.out) if status == 0 else output.err

    return call


def test_the_report(replay):
    report = replay(TRACE)
    assert report["fits"] is report["simulated"] is True
    assert report["peak_live_bytes"] == 16 * GIB
    assert 16 * GIB <= report["peak_reserved_bytes"] <= 16.1 * GIB
    pages = report["pages"]
    assert 8 * MIB <= report["peak_reserved_bytes"] / pages["created"] <= 16 * MIB
    assert pages["mapped"] == pages["created"] + pages["moved"]
    assert pages["unmapped"] == pages["released"] == 0
    assert len(report["driver_calls_by_step"]) == 2


def test_capacity_and_settings_apply(replay):
    assert replay(TRACE, "--capacity", "16g")["fits"]
    short = replay(TRACE, "--capacity", "19%")
    assert (short["fits"], short["events_replayed"]) == (False, 6)
    assert short["error"].startswith("CUDA out of memory.")
    assert replay(TRACE, "--set", "slack=0", "--set", "page_size=1g")["pages"]["created"] == 16
    assert "did you mean 'slack'" in replay(TRACE, "--set", "slak=0")
    assert not replay(TRACE, "--set", "budget=15g")["fits"]
    assert "no meaning in a replay" in replay(TRACE, "--set", "reserve=1g")
    assert "unknown unit" in replay(TRACE, "--capacity", "16 gigs")
    assert "--capacity: '16' has no unit" in replay(TRACE, "--capacity", "16")


@pytest.mark.parametrize("limit", [["--capacity", "12g"], ["--set", "budget=12g"]])
def test_it_suggests_only_settings_that_it_takes(replay, limit):
    words = re.findall(r"(\w+)(=\w+)?", replay(TRACE, *limit)["error"])
    suggested = [name + value for name, value in words if value]
    assert suggested
    assert all(replay(TRACE, *limit, "--set", each)["events_replayed"] > 6 for each in suggested)
    assert not {"offload", "reserve", "on_oom"} & {name for name, _ in words}


def test_a_simulation_shows_the_modelled_time_and_not_its_own(capsys):
    main(["replay", "offload_streams", "--simulate", "--json"])
    modelled = json.loads(capsys.readouterr().out)["modelled_driver_ms"]
    main(["replay", "offload_streams", "--simulate"])
    times = [line for line in capsys.readouterr().out.splitlines() if line.endswith(" ms")]
    assert times == [f"modelled driver time: {modelled:,.1f} ms"]


@pytest.mark.parametrize(
    ("available", "cause"), [(MIB, "reading it takes about"), (64 * MIB, "the input is too large")]
)
def test_a_trace_too_large_for_the_host_is_refused(replay, monkeypatch, available, cause):
    monkeypatch.setattr(native(), "available_host_memory", lambda: available)
    assert cause in replay("a 1 0\n" * 200_000)


@pytest.mark.parametrize("line", ["s\n", "a 1 0\n"], ids=["in reading", "in replaying"])
def test_a_limit_on_the_process_gives_a_refusal_too(tmp_path, line):
    code = """
    import resource, sys
    from torch_pool._cli import main
    from torch_pool._loader.extension import native
    native()
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + (256 << 20), resource.RLIM_INFINITY))
    sys.exit(main(["replay", sys.argv[1], "--simulate"]))
    """
    path = tmp_path / "job.trace"
    path.write_text("a 1 0\n" + line * (12_000_000 // len(line)))
    result = python(code, path, check=False)
    assert result.returncode == 2
    assert result.stderr.endswith("error: the input is too large for this host's memory\n")


def test_lagging_streams_keep_their_memory(replay):
    trace = f"a {GIB} 1\nf 0\na {GIB} 0\n"
    assert replay(trace)["peak_reserved_bytes"] == GIB
    assert replay(trace, "--lag", "5")["peak_reserved_bytes"] == 2 * GIB
    assert replay(trace, "--lag", "5", "--capacity", "1g")["stream_waits"] == 1


@pytest.mark.parametrize(
    "saved",
    [
        lzma.compress(TRACE.encode()),
        gzip.compress(TRACE.encode()),
        TRACE.replace("\n", "\r\n").encode("utf-8-sig"),
        TRACE.replace("\n", "\r"),
        TRACE.encode("utf-16"),
        "# a job\n\n" + TRACE.replace(" ", "\t ").replace("s\n", "s  # step\n").rstrip(),
    ],
    ids=["xz", "gzip", "windows", "carriage returns", "PowerShell", "edited"],
)
def test_a_trace_reads_the_same_however_it_was_saved(replay, saved):
    assert replay(saved) == replay(TRACE)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no allocations"),
        ("a 1 0\nx 3\n", "line 2: unknown event 'x'"),
        ("a -1 0\n", "line 1: expected a size in bytes, found '-1'"),
        ("a 1\n", "line 1: expected a stream, found the end of the line"),
        ("a 1 0 9\n", "line 1: unexpected '9'"),
        ("a 1 0\nf 1\n", "line 2: allocation 1 has not been made"),
        ("a 1 0\nf 0\nu 0 1\n", "line 3: allocation 0 was freed already"),
        (f"a {2**63} 0\n", "line 1: the size is too large"),
        (b"\x89\x04\x95", "line 1: unknown event"),
        (b"\x80\x04\x95", "the pickle is damaged"),
        ("# torch_pool trace, version 3\na 1 0\n", "format version '3'"),
        ("a 1 0\ne\n", "line 2: event 'e' needs a first line"),
        (lzma.compress(TRACE.encode())[:-20], "cannot be read"),
    ],
)
def test_a_bad_trace_names_the_line_and_the_cause(replay, content, cause):
    message = replay(content)
    assert "job.trace: " in message
    assert cause in message


@pytest.mark.parametrize(
    ("filler", "cause"),
    [(b"0", "line 2: longer than 1048576 bytes"), (b"s\n", "holds more than 1.00 GiB")],
)
def test_a_decompression_bomb_is_refused(replay, filler, cause):
    assert cause in replay(gzip.compress(b"a 1 0\n") + gzip.compress(filler * (16 * MIB)) * 80)


def test_the_smallest_capacity_fits_and_a_page_less_does_not(replay):
    smallest = replay(TRACE, "--smallest")["smallest_capacity_bytes"]
    assert replay(TRACE, "--capacity", str(smallest))["fits"]
    assert not replay(TRACE, "--capacity", str(smallest - 2 * MIB))["fits"]
    assert replay(f"a {2**60} 0", "--smallest")["smallest_capacity_bytes"] is None


def test_a_replay_says_how_much_would_spill(replay):
    report = replay(TRACE, "--capacity", "12g", "--set", "spill=8g")
    assert (report["fits"], report["peak_spilled_bytes"]) == (True, 4 * GIB)


def test_a_missing_trace_lists_the_shipped_ones(capsys):
    assert main(["replay", "gpt2", "--simulate"]) == 2
    assert "gpt2_fixed" in capsys.readouterr().err


@pytest.mark.parametrize("name", SHIPPED)
def test_each_shipped_trace_replays_whole(name, capsys):
    assert main(["replay", name, "--simulate", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["fits"]
    assert report["events_replayed"] == len(read_trace(name).splitlines())
    assert report["peak_live_and_pending_bytes"] <= report["peak_reserved_bytes"]


def test_the_text_says_that_it_is_simulated(capsys):
    main(["replay", "offload_streams", "--simulate", "--capacity", "1GiB"])
    assert "does not fit on a simulated device of 1.00 GiB" in capsys.readouterr().out


def test_a_limit_on_addresses_does_not_change_the_answer():
    command = [sys.executable, "-m", "torch_pool", "replay", "gpt2_fixed", "--simulate", "--json"]
    limited = run("sh", "-c", f'ulimit -v {16 * MIB} && exec "$@"', "sh", *command)
    assert json.loads(limited.stdout) == json.loads(run(*command).stdout)


def test_a_reader_that_stops_early_causes_no_traceback():
    command = [sys.executable, "-m", "torch_pool", "replay", "offload_streams", "--simulate"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
