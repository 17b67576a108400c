"""How long `explain()` takes, and how much `explain_peak()` slows a step on a GPU."""

import functools
import os
import platform
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace

import torch

import torch_pool
from benchmarks.harness.allocators import POOL
from benchmarks.harness.bench import Bench
from benchmarks.harness.tables import Runs, Table, Tables
from benchmarks.programs import oversized
from benchmarks.torch.offloading import built, timed
from torch_pool._core.gpus import missing_cuda

_TENSORS = 100_000
# How many times smaller the model is, and the sequences in a batch.
_WATCHED = {"Bound by its kernels": (1, 8), "Bound by the host": (4, 2)}


def _with_graphs() -> object:
    weight = torch.ones(4, requires_grad=True)
    return [weight.exp().sum() for _ in range(_TENSORS // 2)]


_HOLDERS: dict[str, Callable[[], object]] = {
    "In one list": lambda: [torch.ones(4) for _ in range(_TENSORS)],
    "Each in an object of its own": lambda: [
        SimpleNamespace(state=torch.ones(4)) for _ in range(_TENSORS)
    ],
    "Half of them kept by autograd graphs": _with_graphs,
    "The parameters of one model": lambda: torch.nn.Sequential(
        *(torch.nn.Linear(2, 2) for _ in range(_TENSORS // 2))
    ),
}


def _seconds(make: Callable[[], object]) -> float:
    _held, start = make(), time.perf_counter()
    torch_pool.explain("cpu")
    return time.perf_counter() - start


def _slowing(shrink: int, batch: int) -> float:
    """The median step inside `explain_peak()`, over that outside, taken by turns."""
    job, ratios = built(functools.partial(oversized.gpt2_medium, shrink, batch)), []
    for _ in range(5):
        plain = timed(job.step, 1)
        with torch_pool.explain_peak():
            ratios.append(timed(job.step, 0) / plain)
    return statistics.median(ratios)


def watching(bench: Bench) -> Table:
    rows = {
        name: {"Step time over unwatched": bench.team.only(POOL).interleave(_slowing, *sizes)[POOL]}
        for name, sizes in _WATCHED.items()
    }
    return Table("GPT-2 medium under `explain_peak()`", rows, 2)


def run(bench: Bench) -> Tables:
    rows: dict[str, dict[str, Runs]] = {
        name: {"Seconds": [_seconds(make) for _ in range(bench.rounds)]}
        for name, make in _HOLDERS.items()
    }
    machine = f"{os.cpu_count()} {platform.machine()} cores, in {bench.rounds} rounds"
    yield "explaining", Table(f"Explaining {_TENSORS:,} tensors", rows, 2, machine=machine)
    if not missing_cuda():
        yield "watching", watching(bench)
