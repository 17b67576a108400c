"""One run of a program under one allocator, in a process of its own that steps when told to."""

import contextlib
import gc
import sys
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.context import ForkContext, SpawnContext

import torch

import torch_pool
from benchmarks.harness.allocators import DEBUG, EXPANDABLE, POOL
from benchmarks.harness.device import capped, is_out_of_memory
from benchmarks.programs.program import Program, Setup, Step
from torch_pool._core.objects import instances_of


@dataclass(frozen=True)
class Totals:
    """The first three cover the timed steps so far. The peaks, in bytes, cover the whole run."""

    steps: int = 0
    seconds: float = 0
    driver_calls: int = 0
    live: int = 0
    held: int = 0

    @property
    def step_seconds(self) -> float:
        return self.seconds / self.steps


# A text says why the run failed.
Outcome = Totals | str


class Trial:
    """The parent's end. The process builds the program and settles it, then waits for turns."""

    def __init__(
        self,
        context: ForkContext | SpawnContext,
        program: Program,
        allocator: str,
        cap: float | None,
    ) -> None:
        self.outcome: Outcome = Totals()
        self._patience = program.patience
        self._pipe, theirs = context.Pipe()
        arguments = (theirs, self._pipe, program, allocator, cap)
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()

    def wait(self) -> None:
        """Take the process's next report. A run that has failed is ended."""
        try:
            self.outcome = self._pipe.recv() if self._pipe.poll(self._patience) else "timed out"
        except (EOFError, ConnectionError):
            self.outcome = "crashed"
        if isinstance(self.outcome, str):
            self.close()

    def take_turn(self, steps: int) -> None:
        if isinstance(self.outcome, Totals):
            with contextlib.suppress(ConnectionError):  # `wait` reports a dead process.
                self._pipe.send(steps)
            self.wait()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(
    parent: Connection, unused_end: Connection, program: Program, allocator: str, cap: float | None
) -> None:
    unused_end.close()  # Otherwise the parent's exit would not end the pipe.
    gc.freeze()  # Collections during a step would otherwise walk every imported library.
    try:
        _choose(allocator)
        with contextlib.nullcontext() if cap is None else capped(cap):
            step = program.start(Setup(torch.device("cuda")))
            for _ in range(program.settling_steps):
                step()
            _wait_for_kernels()
            if allocator == DEBUG:
                _refuse_poison()
            totals = Totals()
            while (steps := _report(parent, totals)) is not None:
                totals = _time(step, steps, totals)
    except Exception as error:
        if is_out_of_memory(error):
            parent.send("out of memory")
        else:
            print(f"{program.name} failed under {allocator}:", file=sys.stderr)
            print(traceback.format_exc(limit=-4), file=sys.stderr, flush=True)
            parent.send(f"failed ({type(error).__name__})")


def _choose(allocator: str) -> None:
    """PyTorch has read its environment before the fork, so the choice is made by calls."""
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{allocator == EXPANDABLE}")
    if allocator in (POOL, DEBUG):
        torch_pool.enable(debug=allocator == DEBUG)


def _refuse_poison() -> None:
    """A false alarm need not be an error: it may be NaN in a correct program."""
    torch.cuda.synchronize()
    if any(each.is_cuda and each.isnan().any() for each in instances_of(torch.nn.Parameter)):
        raise ArithmeticError("a weight is NaN")


def _report(parent: Connection, totals: Totals) -> int | None:
    """Returns the steps of the next turn, or None if the parent has gone."""
    try:
        parent.send(totals)
        return int(parent.recv())
    except (EOFError, ConnectionError):
        return None


def _wait_for_kernels() -> None:
    # Not for the whole device: one pattern keeps another stream busy on purpose.
    torch.cuda.current_stream().synchronize()


def _driver_calls() -> int:
    if torch_pool.is_enabled():
        return torch_pool.stats().driver_calls
    stats = torch.cuda.memory_stats()
    return int(stats["num_device_alloc"] + stats["num_device_free"])


def _time(step: Step, steps: int, before: Totals) -> Totals:
    calls = _driver_calls()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    _wait_for_kernels()
    seconds = time.perf_counter() - start
    stats = torch.cuda.memory_stats()
    return Totals(
        steps=before.steps + steps,
        seconds=before.seconds + seconds,
        driver_calls=before.driver_calls + _driver_calls() - calls,
        # Requested, not allocated: the latter includes each allocator's own rounding.
        live=stats["requested_bytes.all.peak"],
        held=stats["reserved_bytes.all.peak"],
    )
