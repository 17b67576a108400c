"""Pinned memory, memory by hand, spilling, pausing and recording."""

import statistics
import tempfile
import time
import warnings
from collections.abc import Callable

import torch
from torch import nn

import torch_pool
from benchmarks import workloads
from benchmarks.device import gibibytes
from benchmarks.drivers import driver
from torch_pool._core.sizes import GIB, MIB


def _seconds(action: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _pin(count: int, size: int) -> list[torch.Tensor]:
    return [
        torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True) for _ in range(count)
    ]


def pinned() -> dict[str, float]:
    def fresh_ms(count: int, size: int) -> float:
        torch._C._host_emptyCache()
        return 1000 * _seconds(lambda: _pin(count, size))

    results = {
        "Pin one tensor of 1 GiB, ms": fresh_ms(1, GIB),
        "Pin 64 of 4 MiB, ms": fresh_ms(64, 4 * MIB),
        "Pin 1,000 of 4 KiB, ms": fresh_ms(1000, 4096),
        "Pin 20 of 130 MiB, ms": fresh_ms(20, 130 * MIB),
    }
    held = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    results["Held for those 20, % of their size"] = 100 * held / (20 * 130 * MIB)
    results["A hit, ns"] = driver("c10_replay").pinned_hit(False)
    results["A hit with a copy recorded, ns"] = driver("c10_replay").pinned_hit(True)
    torch._C._host_emptyCache()
    return results


def by_hand() -> dict[str, float]:
    calls = driver("by_hand")
    return {
        "cudaMalloc": calls.malloc(),
        "cudaMallocAsync": calls.malloc_async(),
        "d_malloc": calls.manager(),
    }


def spill() -> dict[str, float]:
    """100 steps under a budget, where the fiftieth needs 1.5 times as much."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(12)))
    optimizer = torch.optim.AdamW(model.cuda().parameters())

    def step(rows: int) -> None:
        model(torch.randn(rows, 1024, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(16_384)
    step(32_768)
    budget = int(torch.cuda.max_memory_allocated() / 1.5)
    torch.cuda.empty_cache()
    torch_pool.enable(budget=budget, spill="16GiB")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            rows = [32_768 if number == 50 else 16_384 for number in range(101)]
            times = [1000 * _seconds(lambda count=count: step(count)) for count in rows][1:]  # type: ignore[misc]
        stats = torch_pool.stats()
    finally:
        torch_pool.enable(budget="off", spill="off")
    before, after = statistics.fmean(times[:49]), statistics.fmean(times[50:])
    return {
        "A step before the spike, ms": before,
        "The spike, ms": times[49],
        "A step after it, ms": after,
        "After, % of before": 100 * after / before,
        "Spilled at the peak, MiB": stats.peak_spilled_bytes / MIB,
        "Host memory held at the end, MiB": stats.host_bytes / MIB,
    }


def pause() -> dict[str, float]:
    """GB a second, for the weights of Llama 1B."""
    with torch.device("cuda"):
        model = workloads.llama()
    size = torch.cuda.memory_allocated()
    (host,), on_device = _pin(1, GIB), gibibytes(1)
    on_device.copy_(host)
    rates = {
        "Pinned copy to the host": GIB / _seconds(lambda d=on_device: host.copy_(d)),  # type: ignore[misc]
        "Pinned copy to the device": GIB / _seconds(lambda d=on_device: d.copy_(host)),  # type: ignore[misc]
    }
    del on_device
    torch.cuda.empty_cache()
    rates["First pause()"] = size / _seconds(torch_pool.pause)
    torch_pool.resume()
    rates["Later pause()"] = size / _seconds(torch_pool.pause)
    rates["Later resume()"] = size / _seconds(torch_pool.resume)
    torch_pool.pause()
    torch_pool.resume(free_host_memory=True)
    rates["model.cpu(), empty_cache()"] = size / _seconds(
        lambda: (model.cpu(), torch.cuda.empty_cache())  # type: ignore[func-returns-value]
    )
    rates["model.cuda()"] = size / _seconds(model.cuda)
    return {name: rate / 1e9 for name, rate in rates.items()}


def recording() -> float:
    """Step time with `trace=` over that without, in generation: the most allocations a second."""
    with torch.device("cuda"), tempfile.TemporaryDirectory() as folder:
        generate = workloads.small_batch_generator(tokens=8)
        generate()
        times: dict[bool, list[float]] = {False: [], True: []}
        for number in range(24):
            is_on = number % 4 in (1, 2)
            torch_pool.enable(trace=f"{folder}/job.trace" if is_on else "off")
            times[is_on].append(_seconds(generate))
        torch_pool.enable(trace="off")
    return statistics.median(times[True]) / statistics.median(times[False])
