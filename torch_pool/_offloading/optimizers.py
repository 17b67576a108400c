"""The job's optimizers, whose state is cold except during their steps."""

from __future__ import annotations

import weakref

from torch.optim import Optimizer

from torch_pool._offloading.bus import Bus, Storage
from torch_pool._offloading.stepping import PIECE

_NEVER = -1


class Optimizers:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        # The step of the job in which each last stepped.
        self._last_steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def add(self, optimizer: Optimizer) -> None:
        self._last_steps.setdefault(optimizer, _NEVER)

    def note_step(self, optimizer: Optimizer, step: int) -> bool:
        """Returns whether it has stepped in that step of the job already."""
        before = self._last_steps.get(optimizer, _NEVER)
        self._last_steps[optimizer] = step
        return before >= step

    def stepped_since(self, step: int = _NEVER) -> list[Optimizer]:
        return [each for each, last in self._last_steps.items() if last >= step]

    def state_of(self, optimizers: list[Optimizer]) -> list[Storage]:
        """What is too large for one piece of a step comes last."""
        entries = [entry for each in optimizers for entry in list(each.state.values())]
        tables = [entry for entry in entries if isinstance(entry, dict)]
        storages = self._bus.storages_of(value for table in tables for value in table.values())
        return sorted(storages, key=lambda each: each.nbytes() > PIECE)
