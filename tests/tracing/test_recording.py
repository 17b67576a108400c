import json
import signal

import pytest
from support import MIB, ROOT, python

import torch_pool
from torch_pool._cli import main
from torch_pool._tracing.recording import files_for

RECORDED = (ROOT / "tests/data/version-2.trace").read_text()

JOB = """
import os, sys, time, torch_pool
memory = torch_pool.MemoryManager(device := torch_pool.SimulatedDevice("1GiB", trace=sys.argv[1]))
memory.d_malloc(1234)
while b"1234" not in (open(sys.argv[1], "rb").read() if os.path.exists(sys.argv[1]) else b""):
    time.sleep(0.01)
"""


@pytest.fixture
def report(capsys):
    def read(path):
        assert main(["replay", str(path), "--simulate", "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return read


def test_a_recording_of_version_1_still_opens_whole_or_cut(report, tmp_path):
    path = ROOT / "tests/data/version-1.trace"
    whole = report(path)
    assert (whole["events"], whole["cut_short"]) == (6, False)
    (tmp_path / "cut.trace").write_text(path.read_text().removesuffix("2\n# end\n"))
    cut = report(tmp_path / "cut.trace")
    assert (cut["events"], cut["cut_short"]) == (5, True)


def test_a_replay_empties_the_cache_where_the_job_did(report, tmp_path):
    path = tmp_path / "emptied.trace"
    path.write_text(f"# torch_pool trace, version 2\na {32 * MIB} 0\nf 0\ne\na {32 * MIB} 0\n")
    pages = report(path)["pages"]
    assert (pages["created"], pages["released"]) == (8, 4)


def test_the_format_of_a_recording(tmp_path):
    device = torch_pool.SimulatedDevice("1GiB", trace=tmp_path / "job.trace")
    memory = torch_pool.MemoryManager(device)
    first = memory.d_malloc(1000)
    memory.d_malloc(20 * MIB, stream=77)
    memory.d_free(first)
    torch_pool.mark_step(device)
    torch_pool.guard(device).empty_cache()
    memory.d_free(memory.d_malloc(1000))
    torch_pool.guard(device).configure(trace="off")
    assert (tmp_path / "job.trace").read_text() == RECORDED


def test_a_recording_cut_anywhere_reads_up_to_the_cut(tmp_path, report):
    path = tmp_path / "cut.trace"
    for end in range(RECORDED.index("a 2"), len(RECORDED) + 1):
        path.write_text(RECORDED[:end])
        whole_lines = RECORDED[:end].split("\n")[:-1]
        found = report(path)
        assert found["events"] == sum(not line.startswith("#") for line in whole_lines)
        assert found["cut_short"] == ("# end" not in RECORDED[:end])


def test_a_killed_job_leaves_a_file_that_reads(tmp_path, report):
    result = python(JOB + "os.kill(os.getpid(), 9)", tmp_path / "job.trace", check=False)
    assert result.returncode == -signal.SIGKILL
    found = report(tmp_path / "job.trace")
    assert (found["peak_live_bytes"], found["cut_short"]) == (1234, True)


def test_a_second_process_leaves_the_file_of_the_first_alone(tmp_path, report):
    second = "import sys, torch_pool as t; device = t.SimulatedDevice('1g', trace=sys.argv[1])"
    second += "; t.DevicePtr.alloc(9, device)"
    start = f"import subprocess; subprocess.run([sys.executable, '-c', {second!r}, sys.argv[1]])"
    python(JOB + start, tmp_path / "job.trace")
    (other,) = tmp_path.glob("job.pid*.trace")
    peaks = [report(path)["peak_live_bytes"] for path in (tmp_path / "job.trace", other)]
    assert peaks == [1234, 9]


def test_a_full_disk_stops_the_recording_and_not_the_job(capfd):
    device = torch_pool.SimulatedDevice("1GiB", trace="/dev/full")
    torch_pool.DevicePtr.alloc(1, device)
    torch_pool.guard(device).configure(trace=None)
    assert capfd.readouterr().err.count("stopped recording to /dev/full: cannot write") == 1


def test_each_rank_and_gpu_has_a_file(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    assert files_for("/a/job.trace", 2) == ["/a/job.trace", "/a/job.gpu1.trace"]
    monkeypatch.setattr("os.environ", {"RANK": "9", "LOCAL_RANK": "1"})
    assert files_for("/a/job.trace", 2) == ["/a/job.rank9.gpu0.trace", "/a/job.rank9.trace"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("no/such/folder", "folder that exists"), ("job.xz", "plain text"), ("on", "name of a file")],
)
def test_a_file_that_will_not_do_is_refused_at_once(name, cause):
    with pytest.raises(ValueError, match=f"trace: .*{cause}"):
        torch_pool.enable(trace=name)
