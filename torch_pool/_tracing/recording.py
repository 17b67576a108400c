"""Where a job's trace goes, and where its steps end."""

import functools
import os
from pathlib import Path

from torch_pool._core.devices import DeviceLike, resolve
from torch_pool._core.gpus import gpu_count
from torch_pool._loader.extension import native

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")

_marked_by_hand = False


def record_every_gpu(path: str | None) -> None:
    """None ends the recording."""
    native().trace_to([] if path is None else files_for(path, gpu_count()))
    if path is not None:
        _follow_optimizers()


def files_for(path: str, devices: int) -> list[str]:
    """A file name for each GPU, such as `job.rank9.gpu0.trace`.

    The rank appears if the launcher set one. `.gpuN` is left out for the GPU of LOCAL_RANK.
    """
    rank = next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "")
    local = os.environ.get("LOCAL_RANK", "")
    own = int(local) if local.isdecimal() and int(local) < devices else 0
    file = Path(path)
    stem = file.stem + (f".rank{rank}" if rank.isdecimal() else "")
    return [
        str(file.with_stem(stem + ("" if device == own else f".gpu{device}")))
        for device in range(devices)
    ]


def mark_step(device: DeviceLike = None) -> None:
    """End a step in the trace, on `device` or by default on every GPU.

    Each `optimizer.step()` does that too, until this is first called.
    """
    global _marked_by_hand
    if device is not None:
        resolve(device).core.mark_step()
    elif hasattr(native(), "mark_step"):
        native().mark_step()
    _marked_by_hand = True


@functools.cache
def _follow_optimizers() -> None:
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def after_step(*arguments: object) -> None:
        if not torch.compiler.is_compiling() and not _marked_by_hand:
            native().mark_step()

    register_optimizer_step_post_hook(after_step)
