"""`torch-pool top` and `torch-pool trim`."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import PATIENCE, soon
from support import MIB, ROOT, compile_library, python, run

from torch_pool._cli import main

LEAVE = "torch_pool.guard(device).configure(cooperate=False)"


@pytest.fixture
def listed(capsys):
    def processes():
        assert main(["top", "--json"]) == 0
        gpus = json.loads(capsys.readouterr().out)["gpus"]
        return {each["pid"]: each for gpu in gpus for each in gpu["processes"]}

    return processes


def test_it_lists_every_process_with_its_figures(tenant, listed):
    loner = tenant(f"{LEAVE}; kept = torch_pool.reserve('64MiB', device); rise(16)")
    model = tenant("with turn(): rise(160)", priority=3)
    tenant("rise(160)")
    model.start("with turn(): pass")
    soon(lambda: listed()[model.pid]["waiting_bytes"] and listed()[loner.pid]["live_bytes"])
    alone, waiting = listed()[loner.pid], listed()[model.pid]
    sizes = [alone[f"{name}_bytes"] // MIB for name in ("held", "live", "idle", "reserved")]
    assert (alone["state"], sizes) == ("independent", [64, 16, 48, 64])
    assert (waiting["state"], waiting["priority"]) == ("waiting", 3)
    assert waiting["host_bytes"] == waiting["waiting_bytes"] >= 128 * MIB
    assert "python" in waiting["command"]
    model.kill()
    assert model.pid not in listed()


def test_it_shows_the_rest_as_one_figure_without_importing_pytorch(tenant, listed, tmp_path):
    job = tenant("rise(64)")
    soon(lambda: listed()[job.pid]["held_bytes"] == 64 * MIB)
    compile_library(Path(__file__).with_name("fake_nvml.cpp"), tmp_path / "libnvidia-ml.so.1")
    code = (
        "import sys, torch_pool._cli as cli; cli.main(['top']); assert 'torch' not in sys.modules"
    )
    text = python(code, env={"LD_LIBRARY_PATH": str(tmp_path)}).stdout
    assert "GPU 0 (Fake GPU, 256.00 MiB). Other processes and CUDA itself: 136.00 MiB" in text
    assert f"| {job.pid} " in text
    assert "GPU 1 " in text


def test_a_command_line_stays_text(shared_folder):
    code = """
    import subprocess, sys, torch_pool
    kept = torch_pool.DevicePtr.alloc(1, torch_pool.SimulatedDevice("8MiB", cooperate=True))
    subprocess.run([sys.executable, "-m", "torch_pool", "top"])
    """
    nasty = "\x1b[2J\x9b\u202e\n"
    text = run(sys.executable, "-X", nasty, "-c", "if 1:" + code.replace("\n    ", "\n ")).stdout
    assert "-X ?[2J??? -c" in text


def test_it_refreshes_in_a_terminal(tenant):
    job = tenant("rise(64)")
    ours, theirs = pty.openpty()
    # A background job ignores Ctrl-C, and so would its children.
    code = "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [
        sys.executable,
        "-c",
        f"{code}; runpy.run_module('torch_pool', None, '__main__')",
        "top",
    ]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stdout=theirs, cwd=ROOT, env=environment) as top:
        os.close(theirs)
        try:
            soon(lambda: b"64.00 MiB" in os.read(ours, 1 << 16))
            job.run("rise(8)")
            soon(lambda: b"72.00 MiB" in os.read(ours, 1 << 16))
            top.send_signal(signal.SIGINT)
            top.wait(PATIENCE)
        finally:
            top.kill()
    os.close(ours)
    assert top.returncode == 130


def test_trim_takes_idle_memory_and_no_more(tenant, capsys):
    job = tenant("rise(32); step(128)")
    assert main(["trim", str(job.pid)]) == 0
    assert "gave back 128.00 MiB, and still holds 32.00 MiB" in capsys.readouterr().out
    assert job.run("fall(32); result = on_device()") == 32


def test_trim_refuses_other_processes(tenant, capsys):
    loner = tenant(f"{LEAVE}; step(64)")
    assert main(["trim", str(loner.pid)]) == main(["trim", str(os.getpid())]) == 2
    errors = capsys.readouterr().err
    assert "does not have cooperate=on" in errors
    assert "is not among" in errors


def test_it_skips_and_removes_files_that_are_no_statuses(shared_folder, listed):
    for size in (0, 400, 1 << 20):
        (shared_folder / f"gpu.{size}.card").write_bytes(b"tp-card2".ljust(size, b"\xff"))
    assert listed() == {}
    assert list(shared_folder.iterdir()) == []


def test_it_refuses_a_folder_that_others_can_enter(shared_folder, capsys):
    shared_folder.chmod(0o755)
    assert main(["top"]) == 2
    assert "only this user" in capsys.readouterr().err
