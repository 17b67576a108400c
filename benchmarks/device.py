"""What every measurement on the GPU needs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torch_pool._sizes import GIB


@contextmanager
def empty_device() -> Iterator[None]:
    """Start with no peaks, and leave the whole device to the next allocator."""
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    try:
        yield
    finally:
        gc.collect()
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


@contextmanager
def capped(size: float) -> Iterator[None]:
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, size / total))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def gibibytes(size: float) -> torch.Tensor:
    return torch.empty(int(size * GIB), dtype=torch.uint8, device="cuda")


def keep_busy(seconds: float) -> None:
    """Queue about this much work on the current stream."""
    torch.cuda._sleep(int(seconds * 1000 * torch.cuda.get_device_properties(0).clock_rate))


def describe() -> str:
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
