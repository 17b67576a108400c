"""Short patterns that users have reported.

Each returns one number, or None if it ran out of memory. Its docstring labels its row.
"""

import time

import torch

from benchmarks.harness.allocators import RMM
from benchmarks.harness.bench import Bench
from benchmarks.harness.device import capped, gibibytes, keep_busy
from benchmarks.harness.tables import Table, Tables
from torch_pool._core.sizes import GIB


def _held() -> float:
    return torch.cuda.memory_reserved() / GIB


def _milliseconds_for_seven(pieces: int, size: float, busy_seconds: float) -> float | None:
    with capped(16 * GIB):
        try:
            tensors = [gibibytes(size) for _ in range(pieces)]
            del tensors[::2]
            keep_busy(busy_seconds)
            start = time.perf_counter()
            gibibytes(7)
        except torch.OutOfMemoryError:
            return None
        return (time.perf_counter() - start) * 1000


def large_pieces() -> float | None:
    """7 GiB under a 16 GiB cap, 8 GiB free in 1 GiB pieces, 1 s of work queued (ms)"""
    return _milliseconds_for_seven(15, 1, 1.0)


def small_pieces() -> float | None:
    """1,100 tensors of 14 MiB, every other one freed, then 7 GiB under a 16 GiB cap (ms)"""
    return _milliseconds_for_seven(1100, 14 / 1024, 0.0)


def side_stream() -> float:
    """6 GiB freed on a finished side stream, then 6 GiB on another (GiB held)"""
    with torch.cuda.stream(torch.cuda.Stream()):
        gibibytes(6).zero_()
    torch.cuda.synchronize()
    _kept = gibibytes(6)
    return _held()


def outgrown_block() -> float:
    """Allocate 10 and 1 GiB, free the 10, allocate 4 and 11 (GiB held)"""
    tensors = [gibibytes(10), gibibytes(1)]
    del tensors[0]
    tensors += [gibibytes(4), gibibytes(11)]
    return _held()


def small_survivors() -> float | None:
    """Cap of 4.1 GiB: free 4 GiB, keep every eighth of 4,000 MiB, empty the cache (GiB held)"""
    with capped(4.1 * GIB):
        try:
            gibibytes(4)
            _kept = [gibibytes(1 / 1024) for _ in range(4000)][::8]
            torch.cuda.empty_cache()
            held = _held()
            gibibytes(1)  # What was given back must be usable.
        except torch.OutOfMemoryError:
            return None
    return held


def empty_cache_rounds() -> float:
    """Allocate three 4 GiB tensors, drop them and empty the cache (ms a round)"""
    rounds = 3
    start = time.perf_counter()
    for _ in range(rounds):
        tensors = [gibibytes(4) for _ in range(3)]
        del tensors
        torch.cuda.empty_cache()
    return (time.perf_counter() - start) * 1000 / rounds


def run(bench: Bench) -> Tables:
    team = bench.team.without(RMM)
    scenarios = (
        large_pieces,
        small_pieces,
        side_stream,
        outgrown_block,
        small_survivors,
        empty_cache_rounds,
    )
    rows = {str(scenario.__doc__): team.interleave(scenario) for scenario in scenarios}
    yield "scenarios", Table("Scenarios", rows, 2)
