"""What recording a trace costs generation, the workload with the most allocations a second."""

import statistics
import tempfile

import torch

import torch_pool
from benchmarks.harness.allocators import POOL
from benchmarks.harness.bench import Bench
from benchmarks.harness.device import seconds
from benchmarks.harness.tables import Table, Tables
from benchmarks.programs import workloads


def _slowdown() -> float:
    with torch.device("cuda"), tempfile.TemporaryDirectory() as folder:
        generate = workloads.small_batch_generator(tokens=8)
        generate()
        times: dict[bool, list[float]] = {False: [], True: []}
        for number in range(24):
            is_on = number % 4 in (1, 2)  # Off, on, on, off: a steady drift cancels.
            torch_pool.enable(trace=f"{folder}/job.trace" if is_on else "off")
            times[is_on].append(seconds(generate))
        torch_pool.enable(trace="off")
    return statistics.median(times[True]) / statistics.median(times[False])


def run(bench: Bench) -> Tables:
    rows = {"With `trace=`, over without": bench.team.only(POOL).interleave(_slowdown)}
    yield "recording", Table("Step time while recording", rows, 3)
