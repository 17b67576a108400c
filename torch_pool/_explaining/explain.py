"""What holds my memory?"""

from __future__ import annotations

import sys
import traceback
from types import FrameType
from typing import TYPE_CHECKING

from torch_pool._core.devices import index_of
from torch_pool._explaining.explanation import Explanation, Owner

if TYPE_CHECKING:
    import torch

_UNATTRIBUTED = "not attributed: library workspaces, and tensors that only C++ code holds"


def explain(device: int | str | torch.device | None = None) -> Explanation:
    """Account for a device's live bytes by owner. It needs no set-up, nor even `enable()`.

    `device` is a GPU, by default the current one, or "cpu" for the tensors in host memory.
    """
    return explain_frames(device, running_frames())


def running_frames() -> list[FrameType]:
    """Those of the caller's callers, outermost first."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(2))][::-1]


def explain_frames(device: int | str | torch.device | None, frames: list[FrameType]) -> Explanation:
    """The variables of `frames` count as the program's own."""
    import torch

    from torch_pool._explaining.census import owners_on

    if isinstance(device, str | torch.device) and torch.device(device).type == "cpu":
        return _sorted("the CPU", owners_on(torch.device("cpu"), frames))
    index = index_of(device)
    if not torch.cuda.is_initialized():
        return _sorted(f"GPU {index}", [])
    owners = owners_on(torch.device("cuda", index), frames)
    counters = torch.cuda.memory_stats(index)
    # `cudaMallocAsync` does not count the bytes as they were requested.
    live = counters["requested_bytes.all.current"] or counters["allocated_bytes.all.current"]
    if (rest := live - sum(owner.bytes for owner in owners)) > 0:
        owners.append(Owner(kind="unattributed", name=_UNATTRIBUTED, bytes=rest, tensors=0))
    return _sorted(f"GPU {index}", owners)


def _sorted(device: str, owners: list[Owner]) -> Explanation:
    return Explanation(device=device, owners=tuple(sorted(owners, key=lambda each: -each.bytes)))
