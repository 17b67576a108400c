"""How long `explain()` takes with 100,000 tensors. It needs no GPU."""

import os
import platform
import time
from collections.abc import Callable
from types import SimpleNamespace

import torch

import torch_pool
from benchmarks.harness.bench import Bench
from benchmarks.harness.tables import Runs, Table, Tables

_TENSORS = 100_000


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


def run(bench: Bench) -> Tables:
    rows: dict[str, dict[str, Runs]] = {
        name: {"Seconds": [_seconds(make) for _ in range(bench.rounds)]}
        for name, make in _HOLDERS.items()
    }
    machine = f"{os.cpu_count()} {platform.machine()} cores, in {bench.rounds} rounds"
    yield "explaining", Table(f"Explaining {_TENSORS:,} tensors", rows, 2, machine=machine)
