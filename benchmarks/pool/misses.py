"""Time for a miss, with ten times the free blocks, pages or pending frees."""

import statistics
import time
from collections.abc import Callable

import torch

import torch_pool
from benchmarks.harness.allocators import ASYNC, RMM
from benchmarks.harness.bench import Bench
from benchmarks.harness.device import keep_busy
from benchmarks.harness.tables import Table, Tables
from torch_pool._core.sizes import GIB, MIB

_MISSES = 50


def _blocks(count: int, size: int) -> list[torch.Tensor]:
    return [torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(count)]


def _fragments(count: int) -> list[torch.Tensor]:
    return _blocks(2 * count, 512)[::2]


def _pages(gibibytes: int) -> list[torch.Tensor]:
    return _blocks(gibibytes * GIB // (64 * MIB), 64 * MIB)


def _pending(count: int) -> list[torch.Tensor]:
    blocks, busy = _blocks(count, 4096), torch.cuda.Stream()
    for block in blocks:
        block.record_stream(busy)
    with torch.cuda.stream(busy):
        keep_busy(0.3)
    return []


_CASES = {
    "{:,} free blocks": (_fragments, 10_000),
    "{:,} GiB live": (_pages, 3),
    "{:,} pending frees": (_pending, 1600),
}


def _miss_microseconds(prepare: Callable[[int], list[torch.Tensor]], amount: int) -> float:
    if torch_pool.is_enabled():
        # After runs that each emptied the cache, pages would be so large that most of these hit.
        torch_pool.enable(page_size="auto")
    kept, times = prepare(amount), []
    for _ in range(_MISSES):
        start = time.perf_counter()
        kept += _blocks(1, 20 * MIB)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def run(bench: Bench) -> Tables:
    team = bench.team.without(ASYNC, RMM)
    rows = {
        name.format(amount): team.interleave(_miss_microseconds, prepare, amount)
        for name, (prepare, few) in _CASES.items()
        for amount in (few, 10 * few)
    }
    yield "misses", Table("Microseconds for a fresh 20 MiB", rows)
