"""Keeps offloading's own work out of sight of the job, and out of the way of its threads."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

# A thread with one of these on its stack may be about to touch any weight.
_BUSY_IN = (
    "torch.autograd",
    "torch.distributed.checkpoint",
    "torch.nn",
    "torch.optim",
    "torch.serialization",
    "safetensors",
)


def unseen(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call it where neither `torch.compile` nor a function or dispatch mode sees its operators."""
    switch = torch._C._dynamo.eval_frame.set_eval_frame
    compiler = switch(None)
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return function(*arguments)
    finally:
        switch(compiler)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_transformed() -> bool:
    """Whether `torch.func` or a tracer is at work."""
    return torch._C._functorch.peek_interpreter_stack() is not None or bool(
        torch._C._get_tracing_state()
    )


def running_modules() -> list[torch.nn.Module]:
    """Those that this thread is inside, found from its stack."""
    code = torch.nn.Module._call_impl.__code__
    return [frame.f_locals["self"] for frame in _frames(sys._getframe()) if frame.f_code is code]


def others_are_busy() -> bool:
    """Whether another thread is in a model, an optimizer or a save."""
    busy, threads = 0, sys._current_frames()
    # This frame must not refer to itself, or its callers' tensors would wait for the collector.
    del threads[threading.get_ident()]
    for innermost in threads.values():
        packages = [str(frame.f_globals.get("__name__")) for frame in _frames(innermost)]
        if any(name.startswith(_BUSY_IN) for name in packages):
            busy += 1 if innermost.f_code.co_name == "_engine_run_backward" else 2
    # A backward pass runs on a thread of its own, while the one that asked for it waits.
    return busy > (1 if is_in_backward() else 0)


def _frames(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)]
