"""Training close to a cap."""

import math
import random
import time

import torch

from benchmarks.harness.allocators import CACHING
from benchmarks.harness.bench import Bench
from benchmarks.harness.device import capped, empty_device, is_out_of_memory
from benchmarks.harness.tables import Table, Tables
from benchmarks.programs import workloads
from torch_pool._core.sizes import GIB

_STEPS = 16
_BATCH = 16


def _mean_step_ms(batch: int, cap: float) -> float | None:
    """The transformer's step time on batches of varying length. None if it runs out of memory."""
    with capped(cap), torch.device("cuda"):
        try:
            torch.backends.cuda.enable_cudnn_sdp(False)
            step = workloads.transformer(random.Random(0), batch)
            step()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_STEPS):
                step()
            torch.cuda.synchronize()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None
    return (time.perf_counter() - start) * 1000 / _STEPS


def _peak_live() -> int:
    _mean_step_ms(_BATCH, math.inf)
    return torch.cuda.max_memory_allocated()


def _largest_batch(cap: float) -> int:
    def trains(batch: int) -> bool:
        with empty_device():
            return _mean_step_ms(batch, cap) is not None

    fits, fails = 0, 32
    while trains(fails):
        fits, fails = fails, 2 * fails
    while fails - fits > 1:
        middle = (fits + fails) // 2
        fits, fails = (middle, fails) if trains(middle) else (fits, middle)
    return fits


def run(bench: Bench) -> Tables:
    team = bench.team
    team.prepare(_mean_step_ms, _BATCH, math.inf)
    live = team.call(CACHING, _peak_live)
    caps = {f"{times} times live": times * live for times in (1.02, 1.05, 1.2)}
    caps["No cap"] = math.inf
    rows = {name: team.interleave(_mean_step_ms, _BATCH, cap) for name, cap in caps.items()}
    yield "capped", Table("Milliseconds a step under a cap", rows, 1)
    batches = {name: [team.call(name, _largest_batch, 16 * GIB)] for name in team.names}
    title = "The largest batch that trains in 16 GiB"
    yield "batch", Table(title, {"Sequences": batches}, machine=bench.conditions(1))
