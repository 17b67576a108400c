"""Time for a new process to get its first result from the GPU."""

import subprocess
import sys
import time

from benchmarks.harness.allocators import CACHING, POOL, environment_for
from benchmarks.harness.bench import Bench
from benchmarks.harness.tables import Tables, from_columns
from torch_pool._loader.extension import native

_CODE = (
    "import time, torch; start = time.perf_counter(); {}; torch.ones(1, device='cuda').item();"
    " print(time.perf_counter() - start)"
)
_SETUPS = {CACHING: "pass", POOL: "import torch_pool; torch_pool.enable()"}


def _start(setup: str) -> dict[str, float]:
    start = time.perf_counter()
    command = [sys.executable, "-c", _CODE.format(setup)]
    first = float(subprocess.check_output(command, env=environment_for(CACHING)))
    whole = time.perf_counter() - start
    return {
        "From `import torch` to a first result": 1000 * first,
        "The whole process": 1000 * whole,
    }


def run(bench: Bench) -> Tables:
    native()  # Compiling is not part of the time.
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in _SETUPS}
    for _ in range(bench.rounds):
        for name, setup in _SETUPS.items():
            runs[name].append(_start(setup))
    yield "startup", from_columns("Milliseconds to start", runs, 0)
