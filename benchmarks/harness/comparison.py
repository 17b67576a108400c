"""Rounds in which each allocator runs the same steps of a program, with and without a cap."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import torch_pool
from benchmarks.harness import forking
from benchmarks.harness.allocators import CACHING, DEBUG, EXPANDABLE, POOL
from benchmarks.harness.bench import Bench
from benchmarks.harness.results import Result, Results
from benchmarks.harness.trial import Outcome, Totals, Trial
from benchmarks.harness.workers import rotated
from benchmarks.programs.program import Program
from torch_pool._loader.extension import native

# A fixed number of timed steps is split into this many turns.
_TURNS = 6
# Other turns take about this long. A longer one lets the machine's speed drift between allocators.
_TURN_SECONDS = 0.08
# Timing ends early once an allocator has taken this many times the seconds that were asked for.
_LONGEST = 4


@dataclass(frozen=True)
class _Entrant:
    allocator: str
    cap: float | None = None


_STOCK = _Entrant(CACHING)


def _fixed_turns(program: Program) -> list[int]:
    """The steps of each turn. Empty if they are to be chosen by time."""
    steps = program.timed_steps or 0
    turns = min(steps, 1 if program.runs_alone else _TURNS)
    return [len(range(number, steps, turns)) for number in range(turns)]


class Comparison:
    def __init__(
        self, bench: Bench, programs: Sequence[Program], allocators: Sequence[str] = ()
    ) -> None:
        if torch_pool.is_enabled():
            raise SystemExit("unset TORCH_POOL: every run would inherit it, the rivals' too")
        bench.close()  # Workers hold device memory, and their threads make a fork unsafe.
        self._bench, self._programs = bench, programs
        usual = [a for a in bench.allocators if a in (CACHING, EXPANDABLE, POOL)]
        self._allocators = list(allocators) or usual
        if {POOL, DEBUG} & set(self._allocators):
            native()
        self._context = forking.context_with(name for each in programs for name in each.imports)

    def run(
        self, cap_of: Callable[[Program], float | None], target: float | None = None
    ) -> tuple[Results, Results]:
        """The results with no cap, and under the cap that `cap_of` gives in times live.

        Extra rounds go to the programs in which noise hides whether torch_pool's step time is
        within `target` times the stock allocator's.
        """
        bench = self._bench
        free, capped = Results(bench.conditions), Results(bench.conditions)
        for number in range(bench.rounds + bench.extra_rounds):
            names = rotated(self._allocators, number)
            for program in self._programs:
                if number < bench.rounds or (target and free.is_unclear(program, target)):
                    times_live = cap_of(program) if number < bench.capped_rounds else None
                    self._round(program, names, times_live, free, capped)
        return free, capped

    def _round(
        self,
        program: Program,
        names: list[str],
        times_live: float | None,
        free: Results,
        capped: Results,
    ) -> None:
        turns = _fixed_turns(program)
        outcomes = self._race(program, [_Entrant(name) for name in names], turns)
        stock = outcomes[_STOCK]
        for name in self._allocators:
            free.add(program, name, Result(outcomes[_Entrant(name)], stock))
        if times_live is None or isinstance(stock, str):
            return
        cap = times_live * stock.live
        # The stock allocator runs again with no cap, to be timed in the same turns.
        again = [] if program.runs_alone else [_STOCK]
        outcomes |= self._race(program, [*(_Entrant(name, cap) for name in names), *again], turns)
        for name in self._allocators:
            result = Result(outcomes[_Entrant(name, cap)], outcomes[_STOCK], times_live)
            capped.add(program, name, result)

    def _race(
        self, program: Program, entrants: list[_Entrant], turns: list[int]
    ) -> dict[_Entrant, Outcome]:
        if not program.runs_alone:
            return self._take_turns(program, entrants, turns)
        return {each: self._take_turns(program, [each], turns)[each] for each in entrants}

    def _take_turns(
        self, program: Program, entrants: list[_Entrant], turns: list[int]
    ) -> dict[_Entrant, Outcome]:
        """All settle at once, and then one at a time is timed.

        `turns` has the steps of each turn. If it is empty, they are chosen by time and added to it.
        """
        with ExitStack() as stack:
            trials = [
                stack.enter_context(closing(Trial(self._context, program, e.allocator, e.cap)))
                for e in entrants
            ]
            for trial in trials:
                trial.wait()
            plan = list(turns) or iter(lambda: self._next_turn(trials), 0)
            turns.clear()
            for number, steps in enumerate(plan):
                turns.append(steps)
                for trial in rotated(trials, number):
                    trial.take_turn(steps)
            return {each: trial.outcome for each, trial in zip(entrants, trials, strict=True)}

    def _next_turn(self, trials: list[Trial]) -> int:
        """The steps of the next turn, or 0 if the time is up."""
        running = [trial.outcome for trial in trials if isinstance(trial.outcome, Totals)]
        if not running:
            return 0
        if running[0].steps == 0:
            return 1
        times, wanted = [totals.seconds for totals in running], self._bench.seconds
        if min(times) >= wanted or max(times) >= _LONGEST * wanted:
            return 0
        return max(1, round(_TURN_SECONDS / min(totals.step_seconds for totals in running)))
