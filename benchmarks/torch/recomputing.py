"""Step time of training jobs under `offload`, beside checkpointing and `torch.compile`."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_pool
from benchmarks.harness.bench import Bench
from benchmarks.harness.device import seconds
from benchmarks.harness.forking import context_with
from benchmarks.harness.tables import Table, Tables
from benchmarks.programs import layered
from benchmarks.programs.oversized import Job
from benchmarks.torch.offloading import built, offloading, timed, unlimited

RATIOS = (1.25, 1.5, 2)
JOBS = layered.TUNED_ON | layered.HELD_OUT
# Compiling takes longer than all the rest, so only one job has that rival. For the Llama, PyTorch
# 2.11 fails on a budget, because it cannot count the operations of grouped attention.
_COMPILED = ("GPT-2 medium",)
_Rows = dict[str, dict[str, float | str | None]]


def _peak_and_time(job: Job) -> tuple[int, float]:
    job.step()
    torch.cuda.reset_peak_memory_stats()
    time = timed(job.step, 0, 2)
    return torch.cuda.max_memory_allocated(), time


@contextlib.contextmanager
def _wrapped(layers: Sequence[nn.Module], wrap: Callable[[Any], Any]) -> Iterator[None]:
    for layer in layers:
        layer.forward = wrap(layer.forward)
    yield
    for layer in layers:
        del layer.forward


def _checkpointed(job: Job, count: int) -> contextlib.AbstractContextManager[None]:
    def wrap(forward: Any) -> Any:
        return functools.partial(checkpoint, forward, use_reentrant=False)

    return _wrapped(layered.layers_of(job)[:count], wrap)


def _fewest_checkpoints(job: Job, budget: int) -> float | None:
    """None if it does not fit with all of them. Its peak is that of live memory, with no waste."""
    low, high, time = 0, len(layered.layers_of(job)) + 1, None
    while high - low > 1:
        with _checkpointed(job, middle := (low + high) // 2):
            torch.cuda.reset_peak_memory_stats()
            job.step()
            fits = torch.cuda.max_memory_allocated() <= budget
        low, high = (low, middle) if fits else (middle, high)
    if high <= len(layered.layers_of(job)):
        with _checkpointed(job, high):
            time = timed(job.step, 1, 2)
    return time


def compiled_choices(job: Job) -> list[tuple[int, float]]:
    """The peak and the time with each layer compiled, for some `activation_memory_budget`s."""
    choices = []
    for share in (1, 0.6, 0.3):
        torch.compiler.reset()
        torch._functorch.config.activation_memory_budget = share
        with _wrapped(layered.layers_of(job), torch.compile):
            choices.append(_peak_and_time(job))
    return choices


def _settled(job: Job, budget: float) -> float:
    torch_pool.enable(budget=int(budget))
    return timed(job.step, 6)


def training(name: str) -> _Rows:
    job = built(JOBS[name])
    unit, need = unlimited(job)
    torch.cuda.empty_cache()
    with offloading():
        ours = [_settled(job, need / ratio) for ratio in RATIOS]
    choices = compiled_choices(job) if name in _COMPILED else []
    rows: _Rows = {}
    for ratio, time in zip(RATIOS, ours, strict=True):
        rival = _fewest_checkpoints(job, int(need / ratio))
        fastest = min((time for peak, time in choices if peak <= need / ratio), default=math.inf)
        rows[f"{name}: {ratio}"] = {
            "torch_pool": time / unit,
            "Checkpointing": rival and rival / unit,
            "`torch.compile`": (fastest / unit if fastest < math.inf else None) if choices else "",
        }
    return rows


def far_over() -> _Rows:
    job = built(layered.llama)
    unit, need = unlimited(job)
    torch.cuda.empty_cache()
    with offloading():
        torch_pool.enable(budget=int(need / 1.25))
        first = seconds(job.step)
        ours = _settled(job, need / 4)
    with offloading(recompute="off"), _checkpointed(job, len(layered.layers_of(job))):
        rival = _settled(job, need / 4)
    times = {
        "The first step that does not fit, at 1.25 times the budget": first,
        "A step at 4 times the budget": ours,
        "The same with every layer checkpointed, and `recompute=off`": rival,
    }
    return {name: {"Time": time / unit} for name, time in times.items()}


def varied_lengths() -> _Rows:
    lengths = layered.epoch_lengths()
    job = built(functools.partial(layered.llama, lengths))

    def epoch() -> None:
        for _ in lengths:
            job.step()

    epoch()
    unit, need = seconds(epoch), torch.cuda.max_memory_allocated()
    with offloading():
        torch_pool.enable(budget=need // 2)
        time = timed(epoch, 1, 1)
    return {"An epoch of varied lengths, the longest at 2 times the budget": {"Time": time / unit}}


def cost_of_the_tape() -> _Rows:
    """Only an operator that needs gradients goes on the tape, and only if its result is large."""
    length, inputs = 200, torch.ones(256, 1024, device="cuda", requires_grad=True)
    bias = torch.ones(1024, device="cuda")
    operators = {"On a large tensor": torch.sin, "With a small tensor too": lambda x: x * bias}

    def microseconds(operator: Callable[[Any], Any]) -> tuple[float, float]:
        def chain() -> None:
            functools.reduce(lambda tensor, _: operator(tensor), range(length), inputs)

        best = [
            min(seconds(mode()(chain)) for _ in range(30))
            for mode in (torch.no_grad, torch.enable_grad)
        ]
        return best[0] / length * 1e6, best[1] / length * 1e6

    before = {name: microseconds(operator) for name, operator in operators.items()}
    torch_pool.enable(recompute="on")
    rows: _Rows = {}
    for name, operator in operators.items():
        gate, both = (
            now - then for now, then in zip(microseconds(operator), before[name], strict=True)
        )
        rows[name] = {"The gate": gate, "The tape": both - gate}
    return rows


def _enabled(measure: Callable[[], _Rows]) -> _Rows:
    torch_pool.enable()
    return measure()


def _table(bench: Bench, title: str, measures: Sequence[Callable[[], _Rows]]) -> Table:
    context = context_with(["transformers.models.llama.modeling_llama", "timm"])
    rows = {}
    for measure in measures:
        rounds = []
        for _ in range(bench.rounds):
            with ProcessPoolExecutor(1, context) as worker:
                rounds.append(worker.submit(_enabled, measure).result())
        for name, row in rounds[0].items():
            rows[name] = {column: [each[name][column] for each in rounds] for column in row}
    return Table(title, rows, 2)


def run(bench: Bench) -> Tables:
    bench.close()
    title = "Step time over that with no budget, by the memory needed over the budget"
    yield "recomputing", _table(bench, title, [functools.partial(training, name) for name in JOBS])
    title = "Llama 1B, over its time with no budget"
    yield "recomputing_llama", _table(bench, title, [far_over, varied_lengths])
    yield "tape", _table(bench, "Microseconds that are added to an operator", [cost_of_the_tape])
