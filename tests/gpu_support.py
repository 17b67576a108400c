"""Helpers for the tests in tests/gpu."""

import contextlib
import json
import re
import sys

import torch
from support import GIB, ROOT, python, run


def gibibytes(size):
    return torch.empty(int(size * GIB), dtype=torch.uint8, device="cuda")


def mebibytes(size, value=None):
    tensor = gibibytes(size / 1024)
    return tensor if value is None else tensor.fill_(value)


def program(name, *arguments, **options):
    """Run one of tests/gpu/programs in a process of its own."""
    return run(sys.executable, ROOT / "tests/gpu/programs" / name, *arguments, **options)


def enabled(script, **options):
    """A checkout is not installed, so nothing reads TORCH_POOL unless `enable()` is called."""
    code = "import runpy, sys, torch_pool; torch_pool.enable(); runpy.run_path(sys.argv[1])"
    return python(code, script, **options)


def torchrun(ranks, *command, env=None):
    """What so many ranks print, which talk over the loopback."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launcher += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    env = {"NCCL_SOCKET_IFNAME": "lo"} | (env or {})
    return run(*launcher, *command, env=env, timeout=300).stdout


def printed_by_ranks(ranks, *arguments, env):
    """The results of each rank of several_gpus.py."""
    output = torchrun(ranks, ROOT / "tests/gpu/programs/several_gpus.py", *arguments, env=env)
    return json.loads(re.search(r"results: (.*}\])", output)[1])


@contextlib.contextmanager
def capped(size):
    """A cap on the bytes held, set through PyTorch."""
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, size / total))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def keep_busy(seconds):
    """Queue about this much work on the current stream."""
    torch.cuda._sleep(int(seconds * 1000 * torch.cuda.get_device_properties(0).clock_rate))


@contextlib.contextmanager
def without_host_wait(seconds=3):
    """Queue work on the current stream, and check that it is still running afterwards."""
    keep_busy(seconds)
    queued = torch.cuda.current_stream().record_event()
    yield
    assert not queued.query()
