import itertools
import multiprocessing

from benchmarks.harness import comparison, device, forking
from benchmarks.harness.allocators import CACHING, POOL
from benchmarks.harness.bench import Bench
from benchmarks.harness.trial import Totals
from benchmarks.programs.catalogue import PROGRAMS


def _compare(monkeypatch, *ratios, rounds=3, target=1.02):
    """The table of times, for programs whose rounds go through the given ratios."""
    programs = PROGRAMS[: len(ratios)]
    coming = {each.name: itertools.cycle(own) for each, own in zip(programs, ratios, strict=True)}

    def race(self, program, entrants, turns):
        ratio = next(coming[program.name])
        own = ratio if isinstance(ratio, str) else Totals(1, ratio, 0, 1, 1)
        return {e: own if e.allocator == POOL else Totals(1, 1.0, 0, 1, 1) for e in entrants}

    monkeypatch.setattr(comparison.Comparison, "_race", race)
    monkeypatch.setattr(comparison, "native", lambda: None)
    monkeypatch.setattr(forking, "context_with", lambda modules: multiprocessing.get_context())
    monkeypatch.setattr(device, "describe", lambda: "a GPU")
    bench = Bench(rounds, [CACHING, POOL], None, False, 0, seconds=1, extra_rounds=9)
    free, _ = comparison.Comparison(bench, programs).run(lambda program: None, target)
    return dict(free.tables("wide"))["wide_time"]


def _rounds(table):
    return [len(row[POOL]) for row in table.rows.values()]


def test_extra_rounds_go_where_noise_hides_the_result(monkeypatch):
    faster, slower = [0.85, 0.9, 0.95], [1.1, 1.11, 1.12]
    one_outlier, on_the_target = [1.0, 0.96, 1.03, *[1.0] * 9], [1.0, 1.02, 1.04]
    table = _compare(monkeypatch, faster, slower, one_outlier, on_the_target)
    assert _rounds(table) == [3, 3, 6, 12]
    assert table.machine == "a GPU, in 3 to 12 rounds"


def test_one_round_says_nothing_about_noise(monkeypatch):
    assert _rounds(_compare(monkeypatch, [0.9], rounds=1)) == [2]


def test_a_failed_program_gets_no_extra_rounds(monkeypatch):
    assert _rounds(_compare(monkeypatch, [1.0, "crashed", 1.04])) == [3]


def test_there_are_no_extra_rounds_without_a_target(monkeypatch):
    table = _compare(monkeypatch, [1.0, 1.02, 1.04], target=None)
    assert table.machine == "a GPU, in 3 rounds"
