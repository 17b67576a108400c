"""The parts of the comparison. Each yields its tables, under the names that the docs use."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

from benchmarks.tables import Table
from benchmarks.workers import ASYNC, CACHING, POOL, RMM, Workers, environment_for
from torch_pool._tracing.jobs import SHIPPED

# For each workload and allocator, one result a round.
Results = dict[str, dict[str, list[Any]]]
Tables = Iterator[tuple[str, Table]]

_CAPS = (1.01, 1.025, 1.05, 1.1, 1.2, 1.3, 1.5, 2.0)


def _table(
    title: str, results: Results, value: Callable[[Any], Any], digits: int, *summaries: str
) -> Table:
    rows: dict[str, Any] = {
        row: {name: [value(run) for run in runs] for name, runs in columns.items()}
        for row, columns in results.items()
    }
    return Table(title, rows, digits, list(summaries))


def _by_key(title: str, runs: dict[str, list[dict[str, float]]], digits: int) -> Table:
    """For a function that returns a whole column."""
    keys = next(iter(runs.values()))[0]
    rows: dict[str, Any] = {
        key: {name: [run[key] for run in own] for name, own in runs.items()} for key in keys
    }
    return Table(title, rows, digits)


def _same(value: Any) -> Any:
    return value


def traces(team: Workers, rounds: int) -> Tables:
    results = {name: team.interleave(rounds, "traces.measure", name) for name in SHIPPED}
    title = "Peak held over peak live"
    yield "held", _table(title, results, itemgetter("held_over_live"), 3, "worst", "mean")
    for key, title in (
        ("hit", "Nanoseconds for an allocation or free that hits"),
        ("warm", "Nanoseconds for each in a second replay, misses included"),
        ("cold", "Nanoseconds for each in a first replay, from an empty cache"),
    ):
        yield key, _table(title, results, itemgetter(key), 0, "median")


def blocks(team: Workers, rounds: int) -> Tables:
    # The million comes last, because it leaves every allocator's tables large.
    cases = {"100,000": (100_000,), "100,000, under a budget": (100_000, 4 << 30)}
    cases["1,000,000"] = (1_000_000,)
    team = team.without(ASYNC, RMM)
    results = {name: team.interleave(rounds, "traces.churn", *case) for name, case in cases.items()}
    yield "blocks", _table("Nanoseconds for a hit, by the number of live blocks", results, _same, 0)


def threads(team: Workers, rounds: int) -> Tables:
    yield "threads", _by_key("Nanoseconds", team.interleave(rounds, "traces.latencies"), 0)


def caps(team: Workers, rounds: int) -> Tables:
    def smallest(allocator: str, trace: str) -> str:
        for cap in _CAPS:
            result = team.call(allocator, "traces.under_cap", trace, cap)
            if result["fits"]:
                return f"{cap} ({result['host_waits']})"
        return f"above {_CAPS[-1]}"

    names = team.without(ASYNC, RMM).names
    results = {trace: {name: [smallest(name, trace)] for name in names} for trace in SHIPPED}
    title = "Smallest cap that finishes, in times live (host waits there)"
    yield "caps", _table(title, results, _same, 0)


def alone(team: Workers, rounds: int) -> Tables:
    yield "alone", team.call(POOL, "pool_alone.table", False)


def scenarios(team: Workers, rounds: int) -> Tables:
    from benchmarks.scenarios import ALL

    results = {
        str(each.__doc__): team.without(RMM).interleave(rounds, f"scenarios.{each.__name__}")
        for each in ALL
    }
    yield "scenarios", _table("Scenarios", results, _same, 2)


def live(team: Workers, rounds: int) -> Tables:
    from benchmarks.workloads import STEPS

    team = team.without(RMM)
    team.prepare("workloads.load_libraries")
    results: Results = {}
    for name, steps in STEPS.items():
        results[name] = runs = team.interleave(rounds, "workloads.measure", name, steps)
        # Against the same round, so that drift and first-use costs cancel out.
        for own in runs.values():
            for run, stock in zip(own, runs[CACHING], strict=True):
                run["all"] = run["step_ms"] / stock["step_ms"]
                run["later"] = run["later_step_ms"] / stock["later_step_ms"]
    yield "step_ms", _table("Milliseconds a step", results, itemgetter("step_ms"), 1)
    rivals = {
        row: {n: own for n, own in runs.items() if n != CACHING} for row, runs in results.items()
    }
    for key, steps_counted in (("all", "all steps"), ("later", "the later half of the steps")):
        title = f"Step time over the caching allocator's in the same round, {steps_counted}"
        yield f"step_{key}", _table(title, rivals, itemgetter(key), 3, "geometric mean")
    held = _table("Peak held over peak live", results, lambda run: run["held"] / run["live"], 3)
    held.rows["offload_streams, over live and pending"] = {
        name: [run["held"] / run["live_and_pending"] for run in runs]
        for name, runs in results["offload_streams"].items()
    }
    yield "live_held", held


def limits(team: Workers, rounds: int) -> Tables:
    team.prepare("limits.step_under_cap", float("inf"))
    peak = team.call(CACHING, "limits.peak_live")
    sizes = {f"{cap} times live": cap * peak for cap in (1.02, 1.05, 1.2)} | {
        "No cap": float("inf")
    }
    results = {
        name: team.interleave(rounds, "limits.step_under_cap", size) for name, size in sizes.items()
    }
    yield "capped", _table("Milliseconds a step under a cap", results, _same, 1)
    results = {"Sequences": team.interleave(1, "limits.largest_batch")}
    yield "batch", _table("The largest batch that trains in 16 GiB", results, _same, 0)


def generation(team: Workers, rounds: int) -> Tables:
    team.prepare("workloads.tokens_a_second")
    results = {"Batch of 1": team.interleave(rounds, "workloads.tokens_a_second")}
    yield "generation", _table("Tokens a second", results, _same, 1)


def startup(team: Workers, rounds: int) -> Tables:
    code = (
        "import time, torch; start = time.perf_counter(); {}; torch.ones(1, device='cuda').item();"
        " print(time.perf_counter() - start)"
    )
    setups = {CACHING: "pass", POOL: "import torch_pool; torch_pool.enable()"}

    def run(name: str) -> dict[str, float]:
        start = time.perf_counter()
        command = [sys.executable, "-c", code.format(setups[name])]
        first = float(subprocess.check_output(command, env=environment_for(CACHING)))
        whole = time.perf_counter() - start
        return {
            "From `import torch` to a first result": 1000 * first,
            "The whole process": 1000 * whole,
        }

    each_round = [{name: run(name) for name in setups} for _ in range(rounds)]
    runs = {name: [results[name] for results in each_round] for name in setups}
    yield "startup", _by_key("Milliseconds to start", runs, 0)


def pinned(team: Workers, rounds: int) -> Tables:
    runs = team.only(CACHING, POOL).interleave(rounds, "features.pinned")
    yield "pinned", _by_key("Pinned host memory", runs, 1)


def _of_the_pool(team: Workers, rounds: int, function: str) -> dict[str, list[Any]]:
    return team.only(POOL).interleave(rounds, f"features.{function}")


def by_hand(team: Workers, rounds: int) -> Tables:
    runs = {"Nanoseconds": _of_the_pool(team, rounds, "by_hand")[POOL]}
    yield "by_hand", _by_key("One allocation or free from C++", runs, 0)


def spill(team: Workers, rounds: int) -> Tables:
    yield "spill", _by_key("Spilling", _of_the_pool(team, rounds, "spill"), 1)


def pause(team: Workers, rounds: int) -> Tables:
    runs = {"GB a second": _of_the_pool(team, rounds, "pause")[POOL]}
    yield "pause", _by_key("Pausing and resuming", runs, 1)


def recording(team: Workers, rounds: int) -> Tables:
    results = {"With `trace=`, over without": _of_the_pool(team, rounds, "recording")}
    yield "recording", _table("Step time while recording", results, _same, 3)


ALL = {
    part.__name__: part
    for part in (
        *(traces, threads, caps, alone, scenarios, live, limits, generation, startup),
        *(pinned, by_hand, spill, pause, recording, blocks),
    )
}
