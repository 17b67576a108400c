"""What `debug=on` costs the ordinary programs, beside compute-sanitizer."""

import functools
import json
import shutil
import subprocess
import sys

import torch

import torch_pool
from benchmarks.harness.allocators import CACHING, DEBUG, POOL, environment_for
from benchmarks.harness.bench import Bench
from benchmarks.harness.comparison import Comparison
from benchmarks.harness.results import Results
from benchmarks.harness.tables import Runs, Table, Tables
from benchmarks.programs.catalogue import PROGRAMS
from benchmarks.programs.program import Setup
from benchmarks.torch.offloading import timed

SANITIZER = "compute-sanitizer"
# All of them would take that tool too long.
_FEW = ("lstm_language_model", "gcn_whole_graph", "dlrm")


def costs(results: Results) -> Table:
    """A program that raises a false alarm shows as failed."""
    times = results.table("", lambda run: run.step_seconds, 0)
    held = results.table("", lambda run: float(run.held), 0)

    def ratio(table: Table, row: str) -> Runs:
        own, usual = (table.rows[row][each] for each in (DEBUG, POOL))
        return [
            a / b if isinstance(a, float) and isinstance(b, float) else str(a)
            for a, b in zip(own, usual, strict=True)
        ]

    rows = {
        row: {"Step time": ratio(times, row), "Memory held": ratio(held, row)} for row in times.rows
    }
    title = "With `debug=on`, over torch_pool without it"
    return Table(title, rows, 2, ["mean", "worst"])


def summed_up(table: Table) -> Table:
    rows = {
        f"{name.capitalize()} of {len(table.rows)} programs{table.coverage(table.columns[0])}": {
            column: [table.median(name, column)] for column in table.columns
        }
        for name in table.summaries
    }
    return Table(table.title, rows, 2)


def step_seconds(tool: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.torch.debugging", tool]
    environment = environment_for(CACHING)
    if tool == SANITIZER:
        command = [SANITIZER, "--tool=memcheck", "--log-file=/dev/stderr", *command]
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    # The sanitizer gets a pipe, because it would empty a file that stderr was redirected to.
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    sys.stderr.write(result.stderr)
    result.check_returncode()
    return dict(json.loads(result.stdout))


def beside_the_sanitizer(rounds: int) -> Table:
    runs = [
        {tool: step_seconds(tool) for tool in (CACHING, DEBUG, SANITIZER)} for _ in range(rounds)
    ]
    rows = {
        name: {
            tool: [run[tool][name] / run[CACHING][name] for run in runs]
            for tool in (DEBUG, SANITIZER)
        }
        for name in _FEW
    }
    return Table("Step time over the stock allocator's", rows, 1)


def run(bench: Bench) -> Tables:
    if programs := bench.chosen(PROGRAMS):
        results, _ = Comparison(bench, programs, (CACHING, POOL, DEBUG)).run(lambda program: None)
        yield "debugging", (table := costs(results))
        yield "debug_costs", summed_up(table)
    if shutil.which(SANITIZER):
        yield "sanitizer", beside_the_sanitizer(bench.rounds)


def _main(tool: str) -> None:
    if tool == DEBUG:
        torch_pool.enable(debug=True)
    chosen = (each for each in PROGRAMS if each.name in _FEW)
    setup = functools.partial(Setup, torch.device("cuda"))
    print(json.dumps({each.name: timed(each.start(setup()), 2) for each in chosen}))


if __name__ == "__main__":
    _main(sys.argv[1])
