"""A clear error for a process that receives our tensors but runs another allocator.

PyTorch's own allocator refuses our handles too, but blames "a future version of torch".
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from torch_pool._core.enabled import is_enabled


def explain_mixed_allocators() -> None:
    for kind in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, _reduce)


def _reduce(tensor: torch.Tensor) -> Any:
    rebuild, arguments = reductions.reduce_tensor(tensor)
    if rebuild is reductions.rebuild_cuda_tensor and tensor.untyped_storage().nbytes() > 0:
        return _rebuild, arguments
    return rebuild, arguments


def _rebuild(*arguments: Any) -> Any:
    if not is_enabled():
        raise RuntimeError(
            "this CUDA tensor was sent by a process that runs torch_pool, and this one does not."
            " Set TORCH_POOL=1 for the whole job, or call torch_pool.enable() at the top of the"
            ' script, outside `if __name__ == "__main__"`.'
        )
    return reductions.rebuild_cuda_tensor(*arguments)
