"""What every measurement on the GPU needs."""

import ctypes
import gc
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from benchmarks.harness import rmm_pool
from torch_pool._core.sizes import GIB, MIB


@contextmanager
def empty_device() -> Iterator[None]:
    """Reset the peaks on entry. On exit, give all memory back for the next allocator's run."""
    torch.cuda.init()
    if not rmm_pool.is_installed():
        torch.cuda.reset_peak_memory_stats()
    try:
        yield
    finally:
        gc.collect()
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        rmm_pool.renew() if rmm_pool.is_installed() else torch.cuda.empty_cache()


def peak_held() -> int:
    return rmm_pool.held() if rmm_pool.is_installed() else torch.cuda.max_memory_reserved()


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "out_of_memory", "bad_alloc", "ALLOC_FAILED")
    return any(each in str(error) for each in words)


@contextmanager
def _all_taken_but(size: float) -> Iterator[None]:
    cuda, ballast = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    excess = int(max(0, torch.cuda.mem_get_info()[0] - size)) // (2 * MIB) * 2 * MIB
    if excess and cuda.cuMemAlloc_v2(ctypes.byref(ballast), ctypes.c_size_t(excess)) != 0:
        raise RuntimeError("another process took memory while the cap was being set")
    try:
        yield
    finally:
        if excess:
            cuda.cuMemFree_v2(ballast)


@contextmanager
def capped(size: float) -> Iterator[None]:
    """A cap on the bytes held. For allocators that have none, the rest of the device is taken."""
    if torch.cuda.get_allocator_backend() not in ("native", "torch_pool"):
        with _all_taken_but(size):
            yield
        return
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, size / total))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def gibibytes(size: float) -> torch.Tensor:
    return torch.empty(int(size * GIB), dtype=torch.uint8, device="cuda")


def pin(count: int, size: int) -> list[torch.Tensor]:
    return [
        torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True) for _ in range(count)
    ]


def seconds(action: Callable[[], object]) -> float:
    """The time of `action`, and of the work that it queues on the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def keep_busy(seconds: float) -> None:
    """Queue about this much work on the current stream."""
    torch.cuda._sleep(int(seconds * 1000 * torch.cuda.get_device_properties(0).clock_rate))


def describe() -> str:
    """The GPU and the software. This does not start CUDA."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    name, driver = subprocess.check_output(query, text=True).strip().rsplit(", ", 1)
    return f"{name}, driver {driver}, PyTorch {torch.__version__}"
