"""The smallest cap under which each shipped trace finishes."""

import torch

from benchmarks.harness import extensions
from benchmarks.harness.allocators import ASYNC, RMM
from benchmarks.harness.bench import Bench
from benchmarks.harness.device import capped, is_out_of_memory
from benchmarks.harness.replays import STRETCH, shipped
from benchmarks.harness.tables import Table, Tables
from benchmarks.harness.workers import Workers
from torch_pool._tracing.jobs import SHIPPED

_CAPS = (1.01, 1.025, 1.05, 1.1, 1.2, 1.3, 1.5, 2.0)


def _host_waits(name: str, times_live: float) -> int | None:
    """How often the allocator waited for the device to retry. None if the trace does not fit."""
    trace = shipped(name)
    torch.cuda.reset_accumulated_memory_stats()
    with capped(times_live * trace.peak_live):
        try:
            trace.replay(STRETCH)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return None
    return int(torch.cuda.memory_stats()["num_sync_all_streams"])


def _smallest(team: Workers, allocator: str, trace: str) -> str:
    for cap in _CAPS:
        if (waits := team.call(allocator, _host_waits, trace, cap)) is not None:
            return f"{cap} ({waits})"
    return f"above {_CAPS[-1]}"


def run(bench: Bench) -> Tables:
    extensions.build(extensions.C10_REPLAY)
    team = bench.team.without(ASYNC, RMM)
    rows = {
        trace: {name: [_smallest(team, name, trace)] for name in team.names} for trace in SHIPPED
    }
    title = "Smallest cap that finishes, in times live (host waits there)"
    yield "caps", Table(title, rows, machine=bench.conditions(1))
