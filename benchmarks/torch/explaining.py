"""How long `explain()` takes, and how much `explain_peak()` slows a step. It needs no GPU."""

import os
import platform
import time
import timeit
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


def _slowing(rows: int) -> float:
    """The best of several steps inside `explain_peak()`, over the best of as many outside."""
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 8)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.ones(1, rows, 128)

    def step() -> None:
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    plain = min(timeit.repeat(step, number=1, repeat=8))
    with torch_pool.explain_peak("cpu"):
        return min(timeit.repeat(step, number=1, repeat=8)) / plain


def run(bench: Bench) -> Tables:
    rows: dict[str, dict[str, Runs]] = {
        name: {"Seconds": [_seconds(make) for _ in range(bench.rounds)]}
        for name, make in _HOLDERS.items()
    }
    machine = f"{os.cpu_count()} {platform.machine()} cores, in {bench.rounds} rounds"
    yield "explaining", Table(f"Explaining {_TENSORS:,} tensors", rows, 2, machine=machine)
    rows = {
        name: {"Step time over unwatched": [_slowing(size) for _ in range(bench.rounds)]}
        for name, size in (("Bound by its kernels", 512), ("Bound by the host", 1))
    }
    yield "watching", Table("A transformer's step under `explain_peak()`", rows, 2, machine=machine)
