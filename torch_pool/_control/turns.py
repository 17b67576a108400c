"""Saying where a piece of work on a shared GPU begins and ends."""

import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch_pool._core.devices import DeviceLike, resolve
from torch_pool._core.enabled import is_enabled
from torch_pool._loader.extension import native


@contextmanager
def turn(device: DeviceLike = None) -> Iterator[None]:
    """Say that the block is one piece of work on the device: by default, on every GPU.

    It waits for room, and brings back what went to the host. No neighbour gets this process's live
    memory until the block ends, and then any may at once. Blocks may nest, and overlap between
    threads.

    Without the setting `cooperate`, it does nothing.
    """
    enter, leave = _calls_for(device)
    try:
        enter()  # The block is open even if Ctrl-C ends the wait.
        yield
    finally:
        leave()


def _calls_for(device: DeviceLike) -> tuple[Callable[[], None], Callable[[], None]]:
    if device is not None:
        target = resolve(device)
        return (
            functools.partial(native().enter_turn, target.core, target.current_stream()),
            functools.partial(native().leave_turn, target.core),
        )
    if is_enabled():
        return native().enter_turn_everywhere, native().leave_turn_everywhere
    return lambda: None, lambda: None


class CellTurns:
    """Makes a turn of each cell that an IPython shell runs, from the one that is running now."""

    def __init__(self, shell: Any, device: DeviceLike = None) -> None:
        self._enter, self._leave = _calls_for(device)
        self._open = 0  # A cell may run others, as `%%capture` does.
        # These two also cover the code that widgets and front ends run.
        shell.events.register("pre_execute", self._before)
        shell.events.register("post_execute", self._after)
        for _ in range(_cells_running()):
            self._before()

    def _before(self) -> None:
        self._open += 1
        self._enter()

    def _after(self) -> None:
        # IPython reports the end of an empty cell, but not its start.
        if self._open > _cells_running():
            self._open -= 1
            self._leave()


def _cells_running() -> int:
    return sum(
        frame.f_code.co_name == "run_cell_async"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
