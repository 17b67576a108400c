"""RMM's pool as PyTorch's allocator, with the statistics and emptying that PyTorch lacks for it."""

from typing import Any

import torch

_pool: Any = None


def install() -> None:
    from rmm.allocators.torch import rmm_torch_allocator

    torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
    renew()


def is_installed() -> bool:
    return _pool is not None


def renew() -> None:
    """Replace the pool, which must have nothing live, with an empty one."""
    global _pool
    from rmm import mr

    _pool = mr.PoolMemoryResource(mr.CudaMemoryResource(), initial_pool_size=0)
    mr.set_current_device_resource(_pool)


def held() -> int:
    """The pool's size. It never shrinks, so this is its peak too."""
    return int(_pool.pool_size())
