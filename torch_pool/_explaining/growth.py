"""Noticing that live memory grows with every step."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from torch_pool._core.sizes import format_size
from torch_pool._explaining.explanation import Explanation

# Steps are grouped into stretches, and a trend is so many stretches in a row.
_STRETCHES = 5
_SHORTEST_STRETCH = 8
# Growth is steady if its slowest stretch has this share of the speed of its fastest.
_STEADY = 0.6
# A cache looks like a leak until it levels off. So a trend counts only once it has lasted for a
# quarter of the steps that are left, or has lasted long and would end a long job.
_SHARE_OF_STEPS_LEFT = 0.25
_LONG_TREND = 160
_LONG_JOB = 100_000


@dataclass
class _Floors:
    """The least that was live in each of the latest stretches. Batches that vary do not move it."""

    steps: int
    latest: deque[int] = field(default_factory=lambda: deque(maxlen=_STRETCHES))
    count: int = 0

    def steady_rate(self) -> float | None:
        """In bytes a step."""
        rises = [after - before for before, after in itertools.pairwise(self.latest)]
        if len(self.latest) < _STRETCHES or min(rises) <= 0 or min(rises) < _STEADY * max(rises):
            return None
        return sum(rises) / len(rises) / self.steps


@dataclass(frozen=True)
class _Suspicion:
    rate: float
    since: int
    until: int
    before: Explanation


class GrowthWatch:
    """Follows one device. `room` gives the bytes that the job's peak could still rise by."""

    def __init__(self, room: Callable[[], int], explain: Callable[[], Explanation]) -> None:
        self._room, self._explain = room, explain
        self._step = 0
        self._stretch: list[int] = []
        self._scales: list[_Floors] = []  # Each has stretches twice as long as the one before.
        self._suspicion: _Suspicion | None = None
        self._has_warned = False

    def after_step(self, live: int) -> str | None:
        """The warning, once."""
        self._step += 1
        self._stretch.append(live)
        if len(self._stretch) == _SHORTEST_STRETCH:
            self._end_stretch(min(self._stretch))
            self._stretch.clear()
        if self._suspicion is None or self._step < self._suspicion.until:
            return None
        suspicion, self._suspicion = self._suspicion, None
        return self._confirm(suspicion)

    def _end_stretch(self, floor: int) -> None:
        for level in itertools.count():
            if level == len(self._scales):
                self._scales.append(_Floors(_SHORTEST_STRETCH << level))
            floors = self._scales[level]
            floors.latest.append(floor)
            floors.count += 1
            if not self._has_warned and self._suspicion is None:
                self._suspicion = self._suspect(floors)
            if floors.count % 2:
                return
            floor = min(floor, floors.latest[-2])

    def _suspect(self, floors: _Floors) -> _Suspicion | None:
        if (rate := floors.steady_rate()) is None:
            return None
        lasted, left = _STRETCHES * floors.steps, self._room() / rate
        if lasted < _SHARE_OF_STEPS_LEFT * left and (lasted < _LONG_TREND or left > _LONG_JOB):
            return None
        wait = max(1, min(floors.steps, int(left / 2)))
        return _Suspicion(rate, self._step - lasted, self._step + wait, self._explain())

    def _confirm(self, suspicion: _Suspicion) -> str | None:
        grown = [owner for owner in (self._explain() - suspicion.before).owners if owner.bytes > 0]
        if not grown:
            return None
        self._has_warned = True
        # A batch that happens to be larger has no more tensors.
        owner = max(grown, key=lambda each: (each.tensors > 0, each.bytes))
        return (
            f"Live memory on {suspicion.before.device} has grown by"
            f" {format_size(round(suspicion.rate))} a step for {self._step - suspicion.since:,}"
            f" steps. At that rate it is full in about {self._room() / suspicion.rate:,.0f} more."
            f" What grows is {owner}. torch_pool.explain() shows all that is live, and the setting"
            " growth_warning=off silences this."
        )
