"""How fast `pause()` and `resume()` move a model, beside plain copies."""

from functools import partial

import torch

import torch_pool
from benchmarks.harness.allocators import POOL
from benchmarks.harness.bench import Bench
from benchmarks.harness.device import gibibytes, pin, seconds
from benchmarks.harness.tables import Tables, from_columns
from benchmarks.programs import workloads
from torch_pool._core.sizes import GIB


def _measure() -> dict[str, float]:
    """GB a second, for the weights of Llama 1B."""
    with torch.device("cuda"):
        model = workloads.llama()
    size = torch.cuda.memory_allocated()
    (host,), on_device = pin(1, GIB), gibibytes(1)
    on_device.copy_(host)
    rates = {
        "Pinned copy to the host": GIB / seconds(partial(host.copy_, on_device)),
        "Pinned copy to the device": GIB / seconds(partial(on_device.copy_, host)),
    }
    del on_device
    torch.cuda.empty_cache()
    rates["First pause()"] = size / seconds(torch_pool.pause)
    torch_pool.resume()
    rates["Later pause()"] = size / seconds(torch_pool.pause)
    rates["Later resume()"] = size / seconds(torch_pool.resume)
    torch_pool.pause()
    torch_pool.resume(free_host_memory=True)
    rates["model.cpu(), empty_cache()"] = size / seconds(
        lambda: (model.cpu(), torch.cuda.empty_cache())  # type: ignore[func-returns-value]
    )
    rates["model.cuda()"] = size / seconds(model.cuda)
    return {name: rate / 1e9 for name, rate in rates.items()}


def run(bench: Bench) -> Tables:
    runs = {"GB a second": bench.team.only(POOL).interleave(_measure)[POOL]}
    yield "pause", from_columns("Pausing and resuming", runs, 1)
