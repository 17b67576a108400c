"""Helpers for the tests in tests/gpu."""

import contextlib
import sys

import torch
from support import GIB, ROOT, run


def gibibytes(size):
    return torch.empty(int(size * GIB), dtype=torch.uint8, device="cuda")


def mebibytes(size, value=None):
    tensor = gibibytes(size / 1024)
    return tensor if value is None else tensor.fill_(value)


def program(name, *arguments, **options):
    """Run one of tests/gpu/programs in a process of its own."""
    return run(sys.executable, ROOT / "tests/gpu/programs" / name, *arguments, **options)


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
