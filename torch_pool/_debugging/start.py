"""Turning the debugging mode on, and its last look as the process ends."""

import atexit
import functools
import sys
import traceback

from torch_pool._debugging.foreign_calls import watch_foreign_calls
from torch_pool._errors import MemoryBugError
from torch_pool._loader.extension import native


def set_debugging(is_on: bool) -> None:
    if is_on == native().is_debugging():
        return
    if not is_on:
        raise ValueError("debug cannot be turned off again; start the process without it")
    native().start_debugging()
    native().watch_waits()
    watch_foreign_calls()
    _check_before_captures_end()
    atexit.register(_check_at_exit)


def _check_before_captures_end() -> None:
    """What a graph has allocated can be checked only by that graph."""
    import torch

    capture_end = torch.cuda.CUDAGraph.capture_end

    @functools.wraps(capture_end)
    def check_and_end(graph: torch.cuda.CUDAGraph) -> None:
        try:
            native().check_all()
        finally:
            capture_end(graph)

    torch.cuda.CUDAGraph.capture_end = check_and_end  # type: ignore[method-assign, assignment]


def _check_at_exit() -> None:
    import torch

    # After an error, a kernel may be waiting for a rank that will never come.
    if not torch.cuda.is_initialized() or hasattr(sys, "last_value"):
        return
    has_started = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    try:
        for device in filter(has_started, range(torch.cuda.device_count())):
            torch.cuda.synchronize(device)
    except MemoryBugError as error:
        print(*traceback.format_exception_only(error), end="", file=sys.stderr)
        native().fail_at_exit()
