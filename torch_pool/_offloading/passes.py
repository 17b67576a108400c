"""Foretells a forward and backward pass from an earlier one of the same model.

A pass is looked at in *checks*, each after the same number of calls of modules.
"""

from __future__ import annotations

from dataclasses import dataclass, field

# What the last checks of a pass find is in use at its peak, so sending it would gain nothing.
_EARLY_SHARE = 0.85
# So much of a pass is searched before its size is trusted.
_LEAST_SEARCHED = 1 / 16
# A pass that is smaller than this share of the earlier one says little about the next large one.
_COMPARABLE = 0.75


def last_early_check(checks: int) -> float:
    return _EARLY_SHARE * checks - 1


@dataclass
class Pass:
    """Bytes count from the need at its start."""

    saved: list[int] = field(default_factory=list)  # Up to each check, as far as it was searched.
    peaks: list[int] = field(default_factory=list)  # Of the need, from each check to the next.
    early: int = 0  # All that it saved early enough to be sent.


class Forecast:
    """A larger batch saves more from its first layer on, which gives the scale of the whole."""

    def __init__(self, like: Pass) -> None:
        self.like, self._peak = like, max(like.peaks, default=0)
        self.scale: float | None = None

    def learn(self, check: int, saved: int) -> None:
        if check < len(self.like.saved) and self.like.saved[check] > 0:
            self.scale = saved / self.like.saved[check]

    def is_trusted_at(self, check: int) -> bool:
        return self.scale is not None and check >= _LEAST_SEARCHED * len(self.like.peaks)

    def peak(self) -> int:
        return int((self.scale or 0) * self._peak)

    def peak_after(self, check: int) -> int:
        """Until the next check."""
        peaks = self.like.peaks
        return int((self.scale or 0) * peaks[check]) if check + 1 < len(peaks) else self.peak()

    def early(self) -> int:
        return int((self.scale or 0) * self.like.early)

    def is_better_than(self, later: Pass) -> bool:
        """Whether the earlier pass should go on being the one to foretell from."""
        was_cut_short = len(later.peaks) < _COMPARABLE * len(self.like.peaks)
        return was_cut_short or (self.scale is not None and self.scale < _COMPARABLE)
