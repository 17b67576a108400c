"""Run the comparison: `python -m benchmarks [--rounds N] [PART ...]`."""

import argparse
import statistics
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from benchmarks import pool_alone, workers
from benchmarks.tables import show, spread
from benchmarks.workers import ASYNC, CACHING, POOL, Workers
from torch_pool._extension import missing_cuda, native
from torch_pool._traces import SHIPPED

# For each workload and allocator, one result a round.
Results = dict[str, dict[str, list[Any]]]
Summary = Callable[[list[float]], float]

_CAPS = (1.01, 1.025, 1.05, 1.1, 1.2, 1.3, 1.5, 2.0)


def _table(
    title: str, results: Results, value: Callable[[Any], Any], digits: int, **summaries: Summary
) -> None:
    names = list(next(iter(results.values())))
    values = {
        row: {name: [value(run) for run in runs[name]] for name in names}
        for row, runs in results.items()
    }
    rows = [[row, *(spread(runs[name], digits) for name in names)] for row, runs in values.items()]
    for label, summarise in summaries.items():
        medians = ([statistics.median(runs[name]) for runs in values.values()] for name in names)
        cells = (f"{summarise(column):,.{digits}f}" for column in medians)
        rows.append([label.replace("_", " "), *cells])
    show(title, ["", *names], rows)


def _traces(team: Workers, rounds: int) -> None:
    team.call(CACHING, "traces.build")
    results = {name: team.interleave(rounds, "traces.measure", name) for name in SHIPPED}
    title = "Traces: peak held over peak live"
    _table(title, results, lambda run: run["held_over_live"], 3, worst=max, mean=statistics.fmean)
    for title, key in (
        ("Traces: ns for an allocation or free that hits", "hit_ns"),
        ("Traces: ns for an allocation or free, warm, misses included", "warm_ns"),
        ("Traces: ns for an allocation or free, from an empty cache", "cold_ns"),
    ):
        _table(title, results, itemgetter(key), 0, median=statistics.median)


def _blocks(team: Workers, rounds: int) -> None:
    team.call(CACHING, "traces.build")
    # The million comes last, because it leaves every allocator's tables large.
    cases = {"100,000": (100_000,), "100,000, under a budget": (100_000, 4 << 30)}
    cases["1,000,000"] = (1_000_000,)
    results = {name: team.interleave(rounds, "traces.churn", *case) for name, case in cases.items()}
    _table("ns for a hit, by the number of live blocks", results, float, 0)


def _caps(team: Workers, rounds: int) -> None:
    def smallest(allocator: str, trace: str) -> str:
        for cap in _CAPS:
            result = team.call(allocator, "traces.under_cap", trace, cap)
            if result["fits"]:
                return f"{cap} ({result['host_waits']})"
        return f"above {_CAPS[-1]}"

    team.call(CACHING, "traces.build")
    # cudaMallocAsync applies the memory fraction to bytes live, not to bytes held.
    names = [name for name in team.names if name != ASYNC]
    rows = [[trace, *(smallest(name, trace) for name in names)] for trace in SHIPPED]
    show("Traces: smallest cap that finishes, times live (host waits there)", ["", *names], rows)


def _scenarios(team: Workers, rounds: int) -> None:
    from benchmarks.scenarios import ALL

    results = {
        str(scenario.__doc__): team.interleave(rounds, f"scenarios.{scenario.__name__}")
        for scenario in ALL
    }
    _table("Scenarios", results, lambda value: value, 2)


def _live(team: Workers, rounds: int) -> None:
    from benchmarks.workloads import STEPS

    team.prepare("workloads.load_libraries")
    results: Results = {}
    for name, steps in STEPS.items():
        results[name] = runs = team.interleave(rounds, "workloads.measure", name, steps)
        # Against the same round, so that drift and first-use costs cancel out.
        for own in runs.values():
            for run, stock in zip(own, runs[CACHING], strict=True):
                run["all steps"] = run["step_ms"] / stock["step_ms"]
                run["later half"] = run["later_step_ms"] / stock["later_step_ms"]
    _table("Live: ms a step", results, itemgetter("step_ms"), 1)
    for key in ("all steps", "later half"):
        title = f"Live: step time over the caching allocator's in the same round, {key}"
        _table(title, results, itemgetter(key), 3, geometric_mean=statistics.geometric_mean)
    _table("Live: peak held over peak live", results, lambda run: run["held"] / run["live"], 3)
    title = "Live: peak held over the peak of live and pending"
    offload = {"offload_streams": results["offload_streams"]}
    _table(title, offload, lambda run: run["held"] / run["live_and_pending"], 3)


def _alone(team: Workers, rounds: int) -> None:
    team.call(POOL, "pool_alone.report", False)


_PARTS = {
    "traces": _traces,
    "blocks": _blocks,
    "caps": _caps,
    "alone": _alone,
    "scenarios": _scenarios,
    "live": _live,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(_PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if set(arguments.parts) - set(_PARTS) or arguments.rounds < 1:
        parser.error(f"the parts are {', '.join(_PARTS)}, and there must be a round or more")
    if reason := missing_cuda():
        print(f"The rivals need a GPU, and {reason}. These figures are simulated.")
        pool_alone.report(simulate=True)
        return
    native()
    with workers.start(list(workers.ENVIRONMENTS)) as team:
        team.prepare("device.describe")
        print(f"{team.call(CACHING, 'device.describe')}; medians of {arguments.rounds} rounds")
        for part in arguments.parts or _PARTS:
            _PARTS[part](team, arguments.rounds)


if __name__ == "__main__":
    main()
