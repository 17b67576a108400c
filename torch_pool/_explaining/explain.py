"""What holds my memory?"""

from __future__ import annotations

import sys
import traceback
from dataclasses import replace
from types import FrameType
from typing import TYPE_CHECKING

from torch_pool._core.devices import index_of
from torch_pool._core.enabled import is_enabled
from torch_pool._explaining.explanation import SHARED, UNATTRIBUTED, WORKSPACES, Explanation
from torch_pool._loader.extension import native

if TYPE_CHECKING:
    import torch


def explain(device: int | str | torch.device | None = None) -> Explanation:
    """Account for a device's live bytes by owner. It needs no set-up, nor even `enable()`.

    `device` is a GPU, by default the current one, or "cpu" for the tensors in host memory.
    """
    return explain_frames(device, running_frames())


def running_frames() -> list[FrameType]:
    """Those of the caller's callers, outermost first, and of an error that is being handled."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))][::-1]
    failed = (frame for frame, _ in traceback.walk_tb(sys.exc_info()[2]))
    return list(dict.fromkeys([*frames, *failed]))


def explain_frames(device: int | str | torch.device | None, frames: list[FrameType]) -> Explanation:
    """The variables of `frames` count as the program's own."""
    import torch

    from torch_pool._explaining.census import tally_on

    where, owners = device_for(device), []
    if where.type == "cpu" or torch.cuda.is_initialized():
        tally = tally_on(where, frames)
        owners = tally.owners()
        is_pooled = where.type == "cuda" and is_enabled()
        if is_pooled and (sizes := tally.unclaimed(native().shared_blocks(where.index))):
            owners.append(replace(SHARED, bytes=sum(sizes), tensors=len(sizes)))
    if where.type == "cuda" and (counters := torch.cuda.memory_stats(where.index)):
        # `cudaMallocAsync` does not count the bytes as they were requested.
        live = counters["requested_bytes.all.current"] or counters["allocated_bytes.all.current"]
        if is_enabled() and (size := native().workspace_bytes(where.index)):
            owners.append(replace(WORKSPACES, bytes=size))
        if (rest := live - sum(owner.bytes for owner in owners)) > 0:
            owners.append(replace(UNATTRIBUTED, bytes=rest))
    largest_first = sorted(owners, key=lambda each: -each.bytes)
    return Explanation(device=name_of(where), owners=tuple(largest_first))


def device_for(device: int | str | torch.device | None) -> torch.device:
    import torch

    if isinstance(device, str | torch.device) and torch.device(device).type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", index_of(device))


def name_of(device: torch.device) -> str:
    return "the CPU" if device.type == "cpu" else f"GPU {device.index}"
