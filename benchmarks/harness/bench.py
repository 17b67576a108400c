"""What a benchmark is given: the command line's choices, and workers that start on first use."""

from contextlib import ExitStack
from functools import cached_property

from benchmarks.harness import device, workers


class Bench:
    def __init__(self, rounds: int, allocators: list[str]) -> None:
        self.rounds = rounds
        self.allocators = allocators
        self._team: workers.Workers | None = None
        self._running = ExitStack()

    @cached_property
    def machine(self) -> str:
        return f"{device.describe()}, in {self.rounds} rounds"

    @property
    def team(self) -> workers.Workers:
        if self._team is None:
            self._team = self._running.enter_context(workers.start(self.allocators, self.rounds))
        return self._team

    def close(self) -> None:
        """End the workers, which gives their memory back. The next use of `team` starts others."""
        self._team = None
        self._running.close()
