"""How long a hit waits while another thread takes fresh memory from the driver."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.harness.bench import Bench
from benchmarks.harness.device import gibibytes
from benchmarks.harness.tables import Tables, from_columns

_FRESH_GIB = 32
_PAUSE_SECONDS = 0.0001  # Between hits, so that they do not keep the other thread from the lock.


def _small() -> torch.Tensor:
    return torch.empty(4096, dtype=torch.uint8, device="cuda")


def _hit_until(stop: threading.Event, warm: threading.Event) -> list[tuple[float, float]]:
    """When each hit began and ended. The last one begins after `stop` is set."""
    try:
        _small()
    finally:
        warm.set()
    spans, is_last = [], False
    while not is_last:
        time.sleep(_PAUSE_SECONDS)
        is_last = stop.is_set()
        start = time.perf_counter()
        _small()
        spans.append((start, time.perf_counter()))
    return spans


def _measure() -> dict[str, float]:
    """PyTorch releases the GIL while it allocates, so a long wait is the allocator's."""
    _neighbour = _small()  # Keeps the small blocks' page from being moved to the large one.
    stop, warm = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        hits = thread.submit(_hit_until, stop, warm)
        try:
            warm.wait()
            time.sleep(0.02)
            began = time.perf_counter()
            _fresh = gibibytes(_FRESH_GIB)
            ended = time.perf_counter()
        finally:
            stop.set()
    longest = max(end - start for start, end in hits.result() if end >= began)
    return {
        "The longest hit": 1000 * longest,
        f"Taking the {_FRESH_GIB} GiB": 1000 * (ended - began),
    }


def run(bench: Bench) -> Tables:
    title = f"Milliseconds, while one thread takes a fresh {_FRESH_GIB} GiB and another hits"
    yield "stall", from_columns(title, bench.team.interleave(_measure), 2)
