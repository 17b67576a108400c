from benchmarks.harness.bench import Bench
from benchmarks.programs.catalogue import PROGRAMS


def _chosen(names: list[str] | None = None, held_out: bool = False) -> list[str]:
    bench = Bench(1, [], names, includes_held_out=held_out, capped_rounds=0, seconds=1)
    return [program.name for program in bench.chosen(PROGRAMS)]


def test_a_third_of_the_programs_run_only_when_asked_for() -> None:
    held_out = set(_chosen(held_out=True)) - set(_chosen())
    assert 3 * len(held_out) >= len(PROGRAMS) >= 25
    assert set(_chosen(list(held_out))) == held_out
