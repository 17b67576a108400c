"""One process for each allocator, kept alive so that their runs can be interleaved.

A function that is sent to a worker must be defined at the top level of a module.
"""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypeVar
from unittest import mock

import torch_pool
from benchmarks.harness import rmm_pool
from benchmarks.harness.allocators import POOL, RMM, environment_for
from benchmarks.harness.device import empty_device
from torch_pool._loader.extension import native

T = TypeVar("T")


def rotated(items: Sequence[T], by: int) -> list[T]:
    first = by % len(items)
    return [*items[first:], *items[:first]]


class Workers:
    def __init__(self, executors: dict[str, ProcessPoolExecutor], rounds: int) -> None:
        self._executors = executors
        self._rounds = rounds
        self.names = list(executors)

    def only(self, *names: str) -> "Workers":
        if missing := set(names) - set(self.names):
            raise SystemExit(f"this benchmark needs {', '.join(missing)} among --allocators")
        return Workers({name: self._executors[name] for name in names}, self._rounds)

    def without(self, *names: str) -> "Workers":
        return self.only(*(name for name in self.names if name not in names))

    def call(self, allocator: str, function: Callable[..., T], *arguments: object) -> T:
        """Run `function` under one allocator, from an empty cache."""
        executor = self.only(allocator)._executors[allocator]
        return executor.submit(_call, function, arguments).result()

    def prepare(self, function: Callable[..., object], *arguments: object) -> None:
        """Run something that is not measured under every allocator at once."""
        futures = [pool.submit(_call, function, arguments) for pool in self._executors.values()]
        for future in futures:
            future.result()

    def interleave(self, function: Callable[..., T], *arguments: object) -> dict[str, list[T]]:
        """One result a round for each allocator. A different allocator goes first each round."""
        results: dict[str, list[T]] = {name: [] for name in self.names}
        for number in range(self._rounds):
            for name in rotated(self.names, number):
                results[name].append(self.call(name, function, *arguments))
        return results


@contextmanager
def start(allocators: Sequence[str], rounds: int) -> Iterator[Workers]:
    if POOL in allocators:
        native()  # Compile here, where a failure is easy to read.
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        executors, started = {}, []
        for name in allocators:
            executors[name] = stack.enter_context(ProcessPoolExecutor(1, context))
            # PyTorch reads its allocator options as it loads, so the process must start with
            # them. The first task is what starts it.
            with mock.patch.dict(os.environ, environment_for(name), clear=True):
                started.append(executors[name].submit(_install, name))
        for future in started:
            future.result()
        team = Workers(executors, rounds)
        team.prepare(_nothing)  # Every worker has its CUDA context before any is measured.
        yield team


def _install(allocator: str) -> None:
    if allocator == RMM:
        rmm_pool.install()
    if allocator == POOL:
        torch_pool.enable()


def _nothing() -> None:
    pass


def _call(function: Callable[..., T], arguments: tuple[object, ...]) -> T:
    with empty_device():
        return function(*arguments)
