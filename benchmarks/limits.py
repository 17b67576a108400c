"""Training close to a cap."""

import random
import time

import torch

from benchmarks import workloads
from benchmarks.device import capped, empty_device, is_out_of_memory
from torch_pool._core.sizes import GIB

_STEPS = 16


def _mean_step_ms(batch: int, cap: float) -> float | None:
    """Of the transformer, on batches of varying length. None if it runs out of memory."""
    with capped(cap), torch.device("cuda"):
        try:
            torch.backends.cuda.enable_cudnn_sdp(False)
            step = workloads.transformer(random.Random(0), batch)
            step()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_STEPS):
                step()
            torch.cuda.synchronize()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None
    return (time.perf_counter() - start) * 1000 / _STEPS


def peak_live() -> int:
    _mean_step_ms(16, float("inf"))
    return torch.cuda.max_memory_allocated()


def step_under_cap(cap: float) -> float | None:
    return _mean_step_ms(16, cap)


def largest_batch(cap: float = 16 * GIB) -> int:
    def trains(batch: int) -> bool:
        with empty_device():
            return _mean_step_ms(batch, cap) is not None

    fits, fails = 0, 32
    while trains(fails):
        fits, fails = fails, 2 * fails
    while fails - fits > 1:
        middle = (fits + fails) // 2
        fits, fails = (middle, fails) if trains(middle) else (fits, middle)
    return fits
