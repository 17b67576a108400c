"""Timing a workload's first steps, in which the allocator is still growing."""

import random
import statistics
from collections.abc import Callable

import torch

from benchmarks.harness.device import seconds


def time_steps(
    workload: Callable[[random.Random], Callable[[], object]], steps: int
) -> dict[str, float]:
    """Times `steps` steps after a first one. The pool grows mostly in the earlier half."""
    torch.manual_seed(0)
    # cuDNN's attention compiles for every new length, which takes far longer than allocating.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.device("cuda"):
        step = workload(random.Random(0))
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        step()
        times = [1000 * seconds(step) for _ in range(steps)]
    return {
        "step_ms": statistics.fmean(times),
        "later_step_ms": statistics.fmean(times[steps // 2 :]),
        "live_and_pending": torch.cuda.memory_stats()["active_bytes.all.peak"],
        "live": torch.cuda.max_memory_allocated(),
        "held": torch.cuda.max_memory_reserved(),
    }
