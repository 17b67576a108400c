"""Step time, memory and driver calls of patterns that are hard for a pool that moves pages."""

from benchmarks.harness.bench import Bench
from benchmarks.harness.comparison import Comparison
from benchmarks.harness.tables import Tables
from benchmarks.programs.synthetic import FIXED_LOOPS, PATTERNS

_CAP = 1.05


def run(bench: Bench) -> Tables:
    if programs := bench.chosen(PATTERNS):
        comparison = Comparison(bench, programs)
        free, capped = comparison.run(lambda program: _CAP if program in FIXED_LOOPS else None)
        yield from free.tables("patterns")
        yield from capped.tables("patterns_capped", f" under a cap of {_CAP} times live")
