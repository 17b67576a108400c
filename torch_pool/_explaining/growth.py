"""Noticing that live memory grows with every step, from its size alone."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from torch_pool._core.sizes import format_size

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


class GrowthWatch:
    """Follows one device. `room` gives the bytes that the job's peak could still rise by."""

    def __init__(self, device: str, room: Callable[[], int]) -> None:
        self._device, self._room = device, room
        self._stretch: list[int] = []
        self._scales: list[_Floors] = []  # Each has stretches twice as long as the one before.
        self._has_warned = False

    def after_step(self, live: int) -> str | None:
        """The warning, once."""
        if self._has_warned:
            return None
        self._stretch.append(live)
        if len(self._stretch) < _SHORTEST_STRETCH:
            return None
        floor, self._stretch = min(self._stretch), []
        for floors in self._end_stretch(floor):
            if warning := self._warning_for(floors):
                self._has_warned = True
                return warning
        return None

    def _end_stretch(self, floor: int) -> list[_Floors]:
        """Returns the scales at which a stretch has ended."""
        for level in itertools.count():
            if level == len(self._scales):
                self._scales.append(_Floors(_SHORTEST_STRETCH << level))
            floors = self._scales[level]
            floors.latest.append(floor)
            floors.count += 1
            if floors.count % 2:
                break
            floor = min(floor, floors.latest[-2])
        return self._scales[: level + 1]

    def _warning_for(self, floors: _Floors) -> str | None:
        if (rate := floors.steady_rate()) is None:
            return None
        lasted, left = _STRETCHES * floors.steps, self._room() / rate
        if lasted < _SHARE_OF_STEPS_LEFT * left and (lasted < _LONG_TREND or left > _LONG_JOB):
            return None
        return (
            f"Live memory on {self._device} has grown by {format_size(round(rate))} a step for"
            f" {lasted:,} steps. At that rate it is full in about {left:,.0f} more."
            " torch_pool.explain() shows what holds it, and the setting growth_warning=off"
            " silences this."
        )
