import os
import pty
import subprocess
import sys

import pytest
from support import GIB, ROOT

from torch_pool._cli import main
from torch_pool._cli.plot import _laid_out
from torch_pool._cli.replay import Conditions
from torch_pool._tracing.jobs import load


def test_the_portrait_is_bounded_and_keeps_the_peaks():
    job = load("llama_sft")
    result = Conditions().play(job, portrays=True)
    portrait, peak_held = result.portrait, result.stats["peak_held_bytes"]
    _, live, held, _ = zip(*portrait["samples"], strict=True)
    assert (max(live), max(held), len(portrait["steps"])) == (job.trace.peak_live, peak_held, 30)
    assert len(live) <= 2000
    in_use = sum(size for _, size, state in portrait["blocks"] if state == "live")
    assert in_use == result.stats["peak_live_bytes"]


def test_the_map_joins_neighbours_and_shortens_holes():
    blocks = [(0, 30, "live"), (30, 30, "live"), (60, 20, "free"), (GIB, 20, "live")]
    pieces = [(0, 60, "live"), (60, 80, "free"), (80, 82, "no pages"), (82, 102, "live")]
    assert _laid_out(blocks) == (pieces, 102)


@pytest.mark.parametrize(
    ("capacity", "title"),
    [("2GiB", "1.30 GiB held for 1.28 GiB live"), ("1GiB", "out of memory"), ("1B", "0 B held")],
)
def test_the_picture_says_what_happened(tmp_path, capacity, title):
    output = tmp_path / "job.svg"
    assert main(["plot", "offload_streams", "--capacity", capacity, "-o", str(output)]) == 0
    assert title in output.read_text()


@pytest.mark.parametrize(
    ("options", "shown", "absent"),
    [
        ([], ["cap: 1.00 GiB", "request that failed: "], "on the host"),
        (
            ["--set", "spill=1g", "--set", "budget=900m"],
            ["cap: 900.00 MiB", "on the host"],
            "failed",
        ),
    ],
)
def test_the_picture_shows_the_cap_the_failure_and_the_host(tmp_path, options, shown, absent):
    output = tmp_path / "job.svg"
    assert main(["plot", "offload_streams", "--capacity", "1g", *options, "-o", str(output)]) == 0
    assert all(words in output.read_text() for words in shown)
    assert absent not in output.read_text()


def test_what_stops_a_plot(tmp_path, capsys, monkeypatch):
    def error(output):
        assert main(["plot", "offload_streams", "-o", str(tmp_path / output)]) == 2
        return capsys.readouterr().err

    assert "must end in the picture's format" in error("job.txt")
    assert "cannot write" in error("missing/job.png")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in error("job.png")


def test_a_terminal_gets_tables_and_bars_and_a_pipe_gets_plain_text():
    command = [sys.executable, "-m", "torch_pool", "replay", "offload_streams", "--simulate"]
    piped = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert piped.stdout.isascii()
    assert "\x1b" not in piped.stdout + piped.stderr
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    subprocess.run(command, cwd=ROOT, env=env, stdout=theirs, stderr=theirs, check=True)
    os.write(theirs, b"the end")
    shown = b""
    while b"the end" not in shown:
        shown += os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert all(part in shown.decode() for part in ("Replaying", "─", "stranded"))
