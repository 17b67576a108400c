"""Step time and memory of jobs like those that made the shipped traces."""

from operator import itemgetter

from benchmarks.harness.allocators import CACHING, RMM
from benchmarks.harness.bench import Bench
from benchmarks.harness.steps import time_steps
from benchmarks.harness.tables import Table, Tables, tabulate
from benchmarks.programs import workloads

# How many steps of each are timed.
_STEPS = {
    workloads.gpt2_fixed: 10,
    workloads.llama_sft: 12,
    workloads.llama_lora: 16,
    workloads.llama_generate: 4,
    workloads.resnet_multiscale: 16,
    workloads.moe_train: 12,
    workloads.offload_streams: 24,
}

# For each workload and allocator, one result a round.
_Results = dict[str, dict[str, list[dict[str, float]]]]


def _over_stock(results: _Results, key: str, steps_counted: str) -> Table:
    """Each time is divided by one of the same round, so that drift and first-use costs cancel."""
    rows = {
        workload: {
            name: [run[key] / stock[key] for run, stock in zip(own, runs[CACHING], strict=True)]
            for name, own in runs.items()
            if name != CACHING
        }
        for workload, runs in results.items()
    }
    title = f"Step time over the caching allocator's in the same round, {steps_counted}"
    return Table(title, rows, 3, ["worst", "geometric mean"])


def _held(results: _Results) -> Table:
    table = tabulate("Peak held over peak live", results, lambda run: run["held"] / run["live"], 3)
    with_pending = {
        name: [run["held"] / run["live_and_pending"] for run in runs]
        for name, runs in results["offload_streams"].items()
    }
    table.rows = {**table.rows, "offload_streams, over live and pending": with_pending}
    return table


def run(bench: Bench) -> Tables:
    team = bench.team.without(RMM)
    team.prepare(workloads.load_libraries)
    results = {
        workload.__name__: team.interleave(time_steps, workload, steps)
        for workload, steps in _STEPS.items()
    }
    yield "step_ms", tabulate("Milliseconds a step", results, itemgetter("step_ms"), 1)
    yield "step_all", _over_stock(results, "step_ms", "all steps")
    yield "step_later", _over_stock(results, "later_step_ms", "the later half of the steps")
    yield "live_held", _held(results)
