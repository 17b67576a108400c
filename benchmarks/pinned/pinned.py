"""Pinning host memory, and hits in the pinned cache."""

import torch

from benchmarks.harness import extensions
from benchmarks.harness.allocators import CACHING, POOL
from benchmarks.harness.bench import Bench
from benchmarks.harness.device import pin, seconds
from benchmarks.harness.tables import Tables, from_columns
from torch_pool._core.sizes import GIB, MIB


def _measure() -> dict[str, float]:
    def fresh_ms(count: int, size: int) -> float:
        torch._C._host_emptyCache()
        return 1000 * seconds(lambda: pin(count, size))

    results = {
        "Pin one tensor of 1 GiB, ms": fresh_ms(1, GIB),
        "Pin 64 of 4 MiB, ms": fresh_ms(64, 4 * MIB),
        "Pin 1,000 of 4 KiB, ms": fresh_ms(1000, 4096),
        "Pin 20 of 130 MiB, ms": fresh_ms(20, 130 * MIB),
    }
    held = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    results["Held for those 20, % of their size"] = 100 * held / (20 * 130 * MIB)
    calls = extensions.load(extensions.C10_REPLAY)
    results["A hit, ns"] = calls.pinned_hit(False)
    results["A hit with a copy recorded, ns"] = calls.pinned_hit(True)
    torch._C._host_emptyCache()
    return results


def run(bench: Bench) -> Tables:
    extensions.build(extensions.C10_REPLAY)
    runs = bench.team.only(CACHING, POOL).interleave(_measure)
    yield "pinned", from_columns("Pinned host memory", runs, 1)
