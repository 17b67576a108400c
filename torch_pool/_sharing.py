"""Reads the shared tensors that release 0.1.0 sends, whose pickles name `_rebuild` here.

Tensors now pickle with PyTorch's own function, because some receivers allow only known names.
"""

from typing import Any

from torch.multiprocessing import reductions

from torch_pool._core.enabled import is_enabled


def _rebuild(*arguments: Any) -> Any:
    if not is_enabled():
        raise RuntimeError(
            "this CUDA tensor was sent by a process that runs torch_pool, and this one does not."
            " Set TORCH_POOL=1 for the whole job, or call torch_pool.enable() at the top of the"
            ' script, outside `if __name__ == "__main__"`.'
        )
    return reductions.rebuild_cuda_tensor(*arguments)
