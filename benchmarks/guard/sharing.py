"""Jobs that share a GPU: lending, turns, whole models, long lines, and the cost when alone."""

import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing.context import BaseContext
from typing import Any
from unittest import mock

from benchmarks.guard.tenants import Ballast, Gpu, Tenant
from benchmarks.harness import forking
from benchmarks.harness.bench import Bench
from benchmarks.harness.tables import Runs, Table, Tables
from torch_pool._loader.extension import native

_JOBS = 4
_ROOM_FOR_PEAKS = 10.5
_ROOM_FOR_MODELS = 24
_ROUNDS_OF_PEAKS = 3
_PEAKS_AT_ONCE = 12
_SWITCHES = 6
_PAIRS_ALONE = 64
_SWEEP, _STEPS = 16, 32
_LINE = 32

_resident: Any = None  # In each child process, its `Tenant` or `Ballast`.


def _settle(make: Callable[..., object], *arguments: object) -> None:
    global _resident
    _resident = make(*arguments)


def _call(method: str, *arguments: object) -> Any:
    return getattr(_resident, method)(*arguments)


class _Process:
    def __init__(self, executor: ProcessPoolExecutor, *recipe: Any) -> None:
        self._executor = executor
        self.started = executor.submit(_settle, *recipe)

    def start(self, method: str, *arguments: object) -> Future[Any]:
        return self._executor.submit(_call, method, *arguments)

    def call(self, method: str, *arguments: object) -> Any:
        return self.start(method, *arguments).result()


class Cases:
    """Each has new processes, so that none knows its peak from an earlier case."""

    def __init__(self, kind: type[Gpu], context: BaseContext) -> None:
        self._kind, self._context = kind, context

    @contextmanager
    def _tenants(
        self, count: int, room: float, cooperate: bool = True, warms_up: bool = False
    ) -> Iterator[list[_Process]]:
        recipes: list[tuple[object, ...]] = [(Tenant, self._kind, room, cooperate)] * count
        recipes += [(Ballast,)] * (self._kind is Gpu)
        with ExitStack() as stack:
            processes = [
                _Process(stack.enter_context(ProcessPoolExecutor(1, self._context)), *recipe)
                for recipe in recipes
            ]
            for process in processes:
                process.started.result()
            for step in [each.start("train", 1) for each in processes[:count] if warms_up]:
                step.result()
            for ballast in processes[count:]:
                ballast.call("leave", room)
            yield processes[:count]

    def peaks(self) -> Iterator[tuple[str, Runs]]:
        with self._tenants(1, _ROOM_FOR_PEAKS, cooperate=False) as (job,):
            alone = [job.call("peaks", 1) for _ in range(_PEAKS_AT_ONCE)]
        with self._tenants(_JOBS, _ROOM_FOR_PEAKS) as jobs:
            rounds = [[job.call("peaks", 1) for job in jobs] for _ in range(_ROUNDS_OF_PEAKS)]
        finished = sum(None not in times for times in zip(*rounds, strict=True))
        yield "Peaks at different times: jobs that finish, of 4", [finished]
        delays = [
            None if seconds is None else 1000 * (seconds - usual)
            for times, usual in zip(rounds, alone, strict=False)
            for seconds in times
        ]
        yield "The ms that a peak takes beyond its time alone", delays
        with self._tenants(_JOBS, _ROOM_FOR_PEAKS) as jobs:
            running = [job.start("peaks", _PEAKS_AT_ONCE) for job in jobs]
            times = [each.result() for each in running]
        yield "Peaks at once: jobs that finish, of 4", [_JOBS - times.count(None)]
        ratio = None if None in times else max(times) / (_JOBS * sum(alone))
        yield "Their time over the sum of their times alone", [ratio]

    def models(self) -> Iterator[tuple[str, Runs]]:
        with self._tenants(2, _ROOM_FOR_MODELS) as jobs:
            for job in jobs:
                job.call("load_model")
            alone = min(jobs[1].call("answer") for _ in range(3))
            waits = [jobs[turn % 2].call("answer") - alone for turn in range(_SWITCHES)]
        yield "Two servers of 20 GiB in 24: seconds that the first switch adds", waits[:1]
        yield "Seconds that each later switch adds", waits[1:]

    def sweep(self) -> Iterator[tuple[str, Runs]]:
        """Each has taken a step before, so that loading kernels is no part of any time."""
        with self._tenants(1, _ROOM_FOR_MODELS, cooperate=False) as (job,):
            losses, alone, peak = [job.call("train", steps) for steps in (1, _STEPS)][1]
        with self._tenants(_SWEEP, 3.5 * peak, warms_up=True) as jobs:
            killed, stopped = (job.call("pid") for job in jobs[:2])
            start = time.perf_counter()
            running = [job.start("train", _STEPS) for job in jobs]
            time.sleep(alone / 2)
            os.kill(killed, signal.SIGKILL)
            os.kill(stopped, signal.SIGSTOP)
            try:
                same = [each.result()[0] == losses for each in running[2:]]
            finally:
                seconds = time.perf_counter() - start
                os.kill(stopped, signal.SIGKILL)
        name = "16 training jobs in room for 3, one killed and one stopped"
        yield f"{name}: those with the same losses as alone", [sum(same)]
        yield "Their time over the sum of the 14 times alone", [seconds / (len(same) * alone)]

    def line(self) -> Iterator[tuple[str, Runs]]:
        with self._tenants(_LINE + 1, _ROOM_FOR_PEAKS) as (holder, *jobs):
            holder.call("hold_turn")
            for job in jobs:
                job.call("get_in_line")
            time.sleep(1)
            start, before = time.perf_counter(), sum(job.call("processor_seconds") for job in jobs)
            time.sleep(3)
            used = sum(job.call("processor_seconds") for job in jobs) - before
            cores = used / (time.perf_counter() - start)
            for job in jobs:
                os.kill(job.call("pid"), signal.SIGKILL)
        yield "Cores that 32 jobs in line take", [cores]

    def alone(self) -> Iterator[tuple[str, Runs]]:
        with self._tenants(1, _ROOM_FOR_MODELS) as (job,):
            ratios = job.call("costs_alone", _PAIRS_ALONE)
        for name, values in ratios.items():
            yield f"Alone: a {name} with cooperate, over one without", [statistics.median(values)]


def measure(kind: type[Gpu], context: BaseContext) -> Table:
    """`context` must start processes that inherit this one's environment."""
    native()  # Compile once, here.
    cases, rows = Cases(kind, context), {}
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        mock.patch.dict(os.environ, TORCH_POOL_TEST_FOLDER=folder),
    ):
        for case in (cases.peaks, cases.alone, cases.models, cases.sweep, cases.line):
            for name, runs in case():
                print(f"{name}: {runs}", flush=True)
                rows[name] = {"Measured": runs}
    return Table("Jobs that share a GPU", rows, 3)


def run(bench: Bench) -> Tables:
    bench.close()
    table = measure(Gpu, forking.context_with([]))
    table.machine = bench.conditions(1)
    yield "sharing", table
