"""Reading and replaying a large trace on the simulated device. It needs no GPU."""

import contextlib
import lzma
import multiprocessing
import os
import platform
import resource
import tempfile
import time
from pathlib import Path

from benchmarks.harness.bench import Bench
from benchmarks.harness.tables import Runs, Table, Tables
from torch_pool._cli.replay import Conditions
from torch_pool._core.sizes import MIB
from torch_pool._loader.extension import native
from torch_pool._tracing.jobs import load, read_trace


def _repeated(text: str, times: int) -> str:
    """The trace several times over, with everything freed between one repeat and the next."""
    lines = text.splitlines()
    count = sum(line.startswith("a") for line in lines)
    kept = set(range(count)) - {int(line[2:]) for line in lines if line.startswith("f")}
    lines += [f"f {number}" for number in sorted(kept)]
    return "".join(
        f"f {int(line[2:]) + count * repeat}\n" if line.startswith("f") else f"{line}\n"
        for repeat in range(times)
        for line in lines
    )


def _cost(path: str) -> tuple[float, float]:
    """Seconds, and MiB beyond those of an idle process."""
    native()
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    with contextlib.suppress(ValueError):
        Conditions().play(load(path))
    seconds = time.perf_counter() - start
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def run(bench: Bench) -> Tables:
    text = read_trace("llama_generate")
    files = {
        "`llama_generate`, the largest shipped": _repeated(text, 1).encode(),
        "Ten times that": _repeated(text, 10).encode(),
        "An xz bomb of 8 GiB, refused": lzma.compress(b"\n" * (64 * MIB), preset=1) * 128,
    }
    rows: dict[str, dict[str, Runs]] = {}
    # A child of this process would inherit its peak of memory. A fork server's is small.
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as folder, context.Pool(1, maxtasksperchild=1) as fresh:
        path = Path(folder, "job.trace")
        for name, content in files.items():
            path.write_bytes(content)
            costs = [fresh.apply(_cost, (str(path),)) for _ in range(bench.rounds)]
            rows[name] = {"Seconds": [c[0] for c in costs], "MiB": [c[1] for c in costs]}
    machine = f"{os.cpu_count()} {platform.machine()} cores, in {bench.rounds} rounds"
    yield "reading", Table("Reading and replaying, simulated", rows, 1, machine=machine)
