"""Memory held, and time for each allocation or free, on the shipped traces."""

import statistics
from operator import itemgetter

from benchmarks.harness import extensions
from benchmarks.harness.bench import Bench
from benchmarks.harness.device import peak_held
from benchmarks.harness.replays import STRETCH, shipped
from benchmarks.harness.tables import Tables, tabulate
from torch_pool._tracing.jobs import SHIPPED


def _replay_twice(name: str) -> dict[str, float]:
    trace = shipped(name)
    cold = trace.replay(STRETCH)
    held = peak_held()
    warm = trace.replay(STRETCH)
    return {
        "held_over_live": held / trace.peak_live,
        "hit": statistics.median(warm),
        "warm": statistics.fmean(warm),
        "cold": statistics.fmean(cold),
    }


def run(bench: Bench) -> Tables:
    extensions.build(extensions.C10_REPLAY)
    results = {name: bench.team.interleave(_replay_twice, name) for name in SHIPPED}
    title = "Peak held over peak live"
    yield "held", tabulate(title, results, itemgetter("held_over_live"), 3, "worst", "mean")
    for key, title in (
        ("hit", "Nanoseconds for an allocation or free that hits"),
        ("warm", "Nanoseconds for each in a second replay, misses included"),
        ("cold", "Nanoseconds for each in a first replay, from an empty cache"),
    ):
        yield key, tabulate(title, results, itemgetter(key), 0, "median")
