"""Step time before, during and after a batch that spills to the host."""

import statistics
import warnings
from functools import partial

import torch
from torch import nn

import torch_pool
from benchmarks.harness.allocators import POOL
from benchmarks.harness.bench import Bench
from benchmarks.harness.device import seconds
from benchmarks.harness.tables import Tables, from_columns
from torch_pool._core.sizes import MIB


def _measure() -> dict[str, float]:
    """100 steps under a budget, where the fiftieth needs 1.5 times as much."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(12)))
    optimizer = torch.optim.AdamW(model.cuda().parameters())

    def step(rows: int) -> None:
        model(torch.randn(rows, 1024, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(16_384)
    step(32_768)
    budget = int(torch.cuda.max_memory_allocated() / 1.5)
    torch.cuda.empty_cache()
    torch_pool.enable(budget=budget, spill="16GiB")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            rows = [32_768 if number == 50 else 16_384 for number in range(101)]
            times = [1000 * seconds(partial(step, count)) for count in rows][1:]
        stats = torch_pool.stats()
    finally:
        torch_pool.enable(budget="off", spill="off")
    before, after = statistics.fmean(times[:49]), statistics.fmean(times[50:])
    return {
        "A step before the spike, ms": before,
        "The spike, ms": times[49],
        "A step after it, ms": after,
        "After, % of before": 100 * after / before,
        "Spilled at the peak, MiB": stats.peak_spilled_bytes / MIB,
        "Host memory held at the end, MiB": stats.host_bytes / MIB,
    }


def run(bench: Bench) -> Tables:
    yield "spill", from_columns("Spilling", bench.team.only(POOL).interleave(_measure), 1)
