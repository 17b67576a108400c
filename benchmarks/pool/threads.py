"""The slowest calls of a replay, and threads that contend for the allocator."""

import statistics

from benchmarks.harness import extensions
from benchmarks.harness.bench import Bench
from benchmarks.harness.replays import shipped
from benchmarks.harness.tables import Tables, from_columns


def _tail(times: list[float]) -> float:
    return statistics.quantiles(times, n=1000)[-1]


def _latencies() -> dict[str, float]:
    trace = shipped("llama_sft")
    results = {
        f"99.9th percentile, {which} replay of `llama_sft`": _tail(trace.replay(1))
        for which in ("first", "second")
    }
    for count in (1, 4, 8):
        each, times = extensions.load(extensions.C10_REPLAY).contend(count)
        label = f"{count} thread{'s' * (count > 1)}"
        results |= {f"{label}: wall time a call": each, f"{label}: 99.9th percentile": _tail(times)}
    return results


def run(bench: Bench) -> Tables:
    extensions.build(extensions.C10_REPLAY)
    yield "threads", from_columns("Nanoseconds", bench.team.interleave(_latencies), 0)
