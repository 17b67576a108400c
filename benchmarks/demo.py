"""`make demo`: one model under both allocators or, without a GPU, the shipped traces."""

import statistics
from functools import partial

from benchmarks.harness import device, workers
from benchmarks.harness.allocators import CACHING, POOL
from benchmarks.harness.steps import time_steps
from benchmarks.programs.workloads import transformer, transformer_batch
from benchmarks.trace import alone
from torch_pool._cli.terminal import print_table
from torch_pool._core.gpus import missing_cuda
from torch_pool._core.sizes import format_size

_STEPS = 30
_ROUNDS = 3


def main() -> None:
    if reason := missing_cuda():
        print(f"No GPU to train on ({reason}).")
        print("Replaying the shipped traces on a simulated device instead.", flush=True)
        alone.table(simulate=True).show()
        return
    print(device.describe(), flush=True)
    with workers.start([CACHING, POOL], _ROUNDS) as team:
        # Chosen once, so that every run is the same job even if a neighbour's memory changes.
        batch = team.call(CACHING, transformer_batch)
        results = team.interleave(time_steps, partial(transformer, batch=batch), _STEPS)
    rows = []
    for name, runs in results.items():
        live, held, step = (
            statistics.median(run[key] for run in runs) for key in ("live", "held", "step_ms")
        )
        rows.append([name, format_size(int(live)), format_size(int(held)), f"{step:.1f} ms"])
    title = f"A 12-layer transformer, {_STEPS} training steps of varying length"
    print_table(title, ["Allocator", "Peak live", "Peak held", "Step"], rows)


if __name__ == "__main__":
    main()
