"""Time for a hit among very many live blocks."""

import math

from benchmarks.harness import extensions
from benchmarks.harness.allocators import ASYNC, RMM
from benchmarks.harness.bench import Bench
from benchmarks.harness.device import capped
from benchmarks.harness.tables import Table, Tables
from torch_pool._core.sizes import GIB

# Live blocks, and the cap. The million is last, because it leaves every allocator's tables large.
_CASES = {
    "100,000": (100_000, math.inf),
    "100,000, under a budget": (100_000, 4 * GIB),
    "1,000,000": (1_000_000, math.inf),
}


def _hit_ns(live_blocks: int, cap: float) -> float:
    with capped(cap):
        return float(extensions.load(extensions.C10_REPLAY).churn(live_blocks))


def run(bench: Bench) -> Tables:
    extensions.build(extensions.C10_REPLAY)
    team = bench.team.without(ASYNC, RMM)
    rows = {name: team.interleave(_hit_ns, *case) for name, case in _CASES.items()}
    yield "blocks", Table("Nanoseconds for a hit, by the number of live blocks", rows)
