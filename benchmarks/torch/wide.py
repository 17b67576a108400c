"""Step time, memory and driver calls of many ordinary programs, once they have settled."""

from benchmarks.harness.bench import Bench
from benchmarks.harness.comparison import Comparison
from benchmarks.harness.tables import Tables
from benchmarks.programs.catalogue import PROGRAMS

_CAP = 1.02
# No program should take longer than this, in times the stock allocator's step.
_TARGET = 1.02


def run(bench: Bench) -> Tables:
    if programs := bench.chosen(PROGRAMS):
        free, capped = Comparison(bench, programs).run(lambda program: _CAP, _TARGET)
        yield from free.tables("wide")
        yield from capped.tables("wide_capped", f" under a cap of {_CAP} times live")
