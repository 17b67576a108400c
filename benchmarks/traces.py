"""The shipped traces, replayed through `c10` under the worker's allocator."""

import functools
import math
import statistics
from typing import Any

import torch

from benchmarks.device import capped, is_out_of_memory, peak_held
from benchmarks.drivers import driver
from torch_pool._tracing.jobs import read_trace

_STRETCH = 128


@functools.cache
def _trace(name: str) -> Any:
    return driver("c10_replay").Trace(read_trace(name))


def measure(name: str) -> dict[str, float]:
    """Memory from a first replay, and times from a second."""
    trace = _trace(name)
    cold = trace.replay(_STRETCH)
    held = peak_held()
    warm = trace.replay(_STRETCH)
    return {
        "held_over_live": held / trace.peak_live,
        "hit": statistics.median(warm),
        "warm": statistics.fmean(warm),
        "cold": statistics.fmean(cold),
    }


def under_cap(name: str, times_live: float) -> dict[str, int]:
    """Whether the trace finishes, and how often the allocator waited for the device to retry."""
    trace = _trace(name)
    torch.cuda.reset_accumulated_memory_stats()
    with capped(times_live * trace.peak_live):
        try:
            trace.replay(_STRETCH)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return {"fits": False, "host_waits": 0}
    return {"fits": True, "host_waits": torch.cuda.memory_stats()["num_sync_all_streams"]}


def churn(live_blocks: int, cap: float = math.inf) -> float:
    with capped(cap):
        return float(driver("c10_replay").churn(live_blocks))


def latencies() -> dict[str, float]:
    def tail(times: list[float]) -> float:
        return statistics.quantiles(times, n=1000)[-1]

    trace = _trace("llama_sft")
    results = {
        f"99.9th percentile, {which} replay of `llama_sft`": tail(trace.replay(1))
        for which in ("first", "second")
    }
    for count in (1, 4, 8):
        each, times = driver("c10_replay").contend(count)
        label = f"{count} thread{'s' * (count > 1)}"
        results |= {f"{label}: wall time a call": each, f"{label}: 99.9th percentile": tail(times)}
    return results
