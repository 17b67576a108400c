"""Explaining an out-of-memory error that nothing catches. One that is caught costs nothing."""

import functools
import re
import sys
import threading
import traceback
from typing import Any

from torch_pool._explaining.explain import explain_frames
from torch_pool._explaining.roots import notebook_shell

_ROWS = 6
_ON_A_GPU = re.compile(r"CUDA out of memory\..*? GPU (\d+) ")


@functools.cache
def explain_uncaught_errors() -> None:
    """The hooks that were there before still run, and first."""
    for_main, for_threads = sys.excepthook, threading.excepthook

    def in_main(*arguments: Any) -> None:
        for_main(*arguments)
        _report(arguments[1])

    def in_thread(arguments: threading.ExceptHookArgs) -> None:
        for_threads(arguments)
        # The job goes on without this thread, and a search would hold it up.
        if _full_gpu(_with_causes(arguments.exc_value)) is not None:
            print("\ntorch_pool.explain() shows what holds the memory.", file=sys.stderr)

    sys.excepthook, threading.excepthook = in_main, in_thread
    if shell := notebook_shell():
        shell.events.register("post_run_cell", lambda cell: _report(cell and cell.error_in_exec))


def _with_causes(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and not any(error is each for each in chain):
        chain.append(error)
        error = error.__cause__
    return chain


def _full_gpu(chain: list[BaseException]) -> int | None:
    import torch

    messages = " ".join(str(each) for each in chain if isinstance(each, torch.OutOfMemoryError))
    match = _ON_A_GPU.search(messages)
    return int(match[1]) if match else None


def _report(error: BaseException | None) -> None:
    chain = _with_causes(error)
    if (device := _full_gpu(chain)) is None:
        return
    frames = [frame for each in chain for frame, _ in traceback.walk_tb(each.__traceback__)]
    text = explain_frames(device, frames).format(_ROWS)
    print(f"\nWhat holds the memory, from torch_pool.explain():\n{text}", file=sys.stderr)
