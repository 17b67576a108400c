"""What a benchmark is given: the command line's choices, and workers that start on first use."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property

from benchmarks.harness import device, workers
from benchmarks.programs.program import Program


@dataclass
class Bench:
    rounds: int
    allocators: list[str]
    program_names: list[str] | None
    includes_held_out: bool
    capped_rounds: int
    seconds: float
    extra_rounds: int = 0
    _team: workers.Workers | None = field(default=None, init=False)
    _running: ExitStack = field(default_factory=ExitStack, init=False)

    @cached_property
    def _machine(self) -> str:
        return device.describe()

    def conditions(self, rounds: int, most: int = 0) -> str:
        count = f"{rounds} to {most}" if most > rounds else str(rounds)
        return f"{self._machine}, in {count} round{'s' * (count != '1')}"

    @property
    def team(self) -> workers.Workers:
        if self._team is None:
            self._team = self._running.enter_context(workers.start(self.allocators, self.rounds))
        return self._team

    def chosen(self, programs: Sequence[Program]) -> list[Program]:
        if self.program_names:
            return [each for each in programs if each.name in self.program_names]
        return [each for each in programs if self.includes_held_out or not each.is_held_out]

    def close(self) -> None:
        """End the workers, which gives their memory back. The next use of `team` starts others."""
        self._team = None
        self._running.close()
