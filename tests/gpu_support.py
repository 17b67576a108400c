"""Helpers for the tests in tests/gpu."""

import contextlib
import sys

import torch
from support import ROOT, run

from benchmarks.device import capped, gibibytes, keep_busy

__all__ = ["capped", "gibibytes", "keep_busy", "mebibytes", "program", "without_host_wait"]


def mebibytes(size, value=None):
    tensor = gibibytes(size / 1024)
    return tensor if value is None else tensor.fill_(value)


def program(name, *arguments, **options):
    """Run one of tests/gpu/programs in a process of its own."""
    return run(sys.executable, ROOT / "tests/gpu/programs" / name, *arguments, **options)


@contextlib.contextmanager
def without_host_wait(seconds=3):
    """Queue work on the current stream, and check that it is still running afterwards."""
    keep_busy(seconds)
    queued = torch.cuda.current_stream().record_event()
    yield
    assert not queued.query()
