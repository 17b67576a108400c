"""One process for each allocator, kept alive so that their runs can be interleaved.

Nothing here imports torch: PyTorch reads its allocator options as it loads.
"""

import importlib
import importlib.util
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

CACHING = "caching"
EXPANDABLE = "expandable_segments"
ASYNC = "cudaMallocAsync"
RMM = "RMM pool"
POOL = "torch_pool"

_VARIABLES: dict[str, dict[str, str]] = {
    CACHING: {},
    EXPANDABLE: {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    ASYNC: {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    RMM: {},
    POOL: {"TORCH_POOL": "1"},
}


def available() -> list[str]:
    """RMM joins if it is installed."""
    return [name for name in _VARIABLES if name != RMM or importlib.util.find_spec("rmm")]


def environment_for(allocator: str) -> dict[str, str]:
    chosen = ("TORCH_POOL", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
    return {k: v for k, v in os.environ.items() if k not in chosen} | _VARIABLES[allocator]


class Workers:
    def __init__(self, executors: dict[str, ProcessPoolExecutor]) -> None:
        self._executors = executors
        self.names = list(executors)

    def only(self, *names: str) -> "Workers":
        return Workers({name: self._executors[name] for name in names})

    def without(self, *names: str) -> "Workers":
        return self.only(*(name for name in self.names if name not in names))

    def call(self, allocator: str, function: str, *arguments: object) -> Any:
        """Run `module.function` of this package under one allocator, from an empty cache."""
        return self._executors[allocator].submit(_call, function, arguments).result()

    def prepare(self, function: str, *arguments: object) -> None:
        """Run something that is not measured under every allocator at once."""
        futures = [pool.submit(_call, function, arguments) for pool in self._executors.values()]
        for future in futures:
            future.result()

    def share_out(self, function: str, tasks: Sequence[object]) -> None:
        """Run `function` once for each task, side by side."""
        pairs = zip(self._executors.values(), tasks, strict=False)
        for future in [pool.submit(_call, function, (task,)) for pool, task in pairs]:
            future.result()

    def interleave(self, rounds: int, function: str, *arguments: object) -> dict[str, list[Any]]:
        """One result a round for each allocator. A different allocator goes first each round."""
        results: dict[str, list[Any]] = {name: [] for name in self.names}
        for round_ in range(rounds):
            first = round_ % len(self.names)
            for name in self.names[first:] + self.names[:first]:
                results[name].append(self.call(name, function, *arguments))
        return results


@contextmanager
def start(allocators: Sequence[str]) -> Iterator[Workers]:
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        yield Workers(
            {
                name: stack.enter_context(ProcessPoolExecutor(1, context, _choose, (name,)))
                for name in allocators
            }
        )


def _choose(allocator: str) -> None:
    environment = environment_for(allocator)
    os.environ.clear()
    os.environ.update(environment)
    if allocator == RMM:
        importlib.import_module("benchmarks.rmm_pool").install()
    if allocator == POOL:
        importlib.import_module("torch_pool").enable()


def _call(function: str, arguments: tuple[object, ...]) -> Any:
    from benchmarks.device import empty_device

    module, name = function.split(".")
    with empty_device():
        return getattr(importlib.import_module(f"benchmarks.{module}"), name)(*arguments)
