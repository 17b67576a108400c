"""The shipped traces, replayed through `c10` under the worker's allocator."""

import functools
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.device import capped
from torch_pool import _build, _compile
from torch_pool._traces import read_trace

_FOLDER = Path(__file__).parent.parent / "build" / f"c10_replay-{torch.__version__}"


def build() -> None:
    """Compile the driver. One process does this before any loads it."""
    sources = _build.source_folder()
    files = [Path(__file__).with_name("c10_replay.cpp"), sources / "trace" / "trace.cpp"]
    _FOLDER.mkdir(parents=True, exist_ok=True)
    (_FOLDER / "lock").unlink(missing_ok=True)  # PyTorch would wait for ever on a killed build's.
    _compile.compile_extension("c10_replay", files, sources, _FOLDER)


@functools.cache
def _driver() -> Any:
    sys.path.append(str(_FOLDER))
    return __import__("c10_replay")


@functools.cache
def _trace(name: str) -> Any:
    return _driver().Trace(read_trace(name))


def measure(name: str) -> dict[str, float]:
    """Memory from a first replay, and times from a second."""
    trace = _trace(name)
    cold = trace.replay()
    held = torch.cuda.max_memory_reserved()
    warm = trace.replay()
    return {
        "held_over_live": held / trace.peak_live,
        "hit_ns": statistics.median(warm),
        "warm_ns": statistics.fmean(warm),
        "cold_ns": statistics.fmean(cold),
    }


def under_cap(name: str, times_live: float) -> dict[str, int]:
    """Whether the trace finishes, and how often the allocator waited for the device to retry."""
    trace = _trace(name)
    torch.cuda.reset_accumulated_memory_stats()
    with capped(times_live * trace.peak_live):
        try:
            trace.replay()
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            return {"fits": False, "host_waits": 0}
    return {"fits": True, "host_waits": torch.cuda.memory_stats()["num_sync_all_streams"]}


def churn(live_blocks: int, cap: float = math.inf) -> float:
    with capped(cap):
        return float(_driver().churn(live_blocks))
