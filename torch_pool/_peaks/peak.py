"""The answer that `explain_peak()` gives, and how it prints."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

from torch_pool._core.sizes import format_size
from torch_pool._errors import Error
from torch_pool._explaining.explanation import ROWS, Explanation, Owner
from torch_pool._peaks.causes import Families, cause_of
from torch_pool._peaks.picture import draw
from torch_pool._peaks.remedies import Remedy, remedies_for
from torch_pool._peaks.rows import owners_at_peak
from torch_pool._peaks.step import Moment, Step


class Peak:
    """The moment of a block of code at which most was live. It keeps no tensor alive."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._read: Callable[[], Step] | None = None

    @functools.cached_property
    def _step(self) -> Step:
        if self._read is None:
            raise Error("the peak is known only after the `with` block has ended")
        return self._read()

    @functools.cached_property
    def _families(self) -> Families:
        return Families.of(self._step)

    @property
    def live_bytes(self) -> int:
        """It includes a request that failed."""
        return self._step.live[self._step.peak_at]

    @property
    def ran_out(self) -> bool:
        return self._step.failed is not None

    @property
    def moment(self) -> Moment:
        return self._step.moment

    @property
    def cause(self) -> str:
        return cause_of(self._step, self._families)[0]

    @property
    def owners(self) -> tuple[Owner, ...]:
        return owners_at_peak(self._step)

    @property
    def remedies(self) -> tuple[Remedy, ...]:
        return remedies_for(self._step, self._families)

    def format(self, rows: int | None = ROWS) -> str:
        """The text that `print` shows, with at most so many owners. None shows all."""
        if not self.live_bytes:
            return f"Nothing was live on {self.device}."
        cause, size = cause_of(self._step, self._families)
        lines = [
            f"{cause[0].upper()}{cause[1:]}: {format_size(size)} of the"
            f" {format_size(self.live_bytes)} at the peak on {self.device}.",
            f"{'Memory ran out' if self.ran_out else 'The peak came'} {self.moment}.",
            "",
            *Explanation(device=self.device, owners=self.owners)._table_lines(rows),
        ]
        for best in self.remedies[:1]:
            so_far = " of what the block got to" if self.ran_out else ""
            lines += [
                "",
                f"{best.advice}. That saves about {format_size(best.saved_bytes)}{so_far}.",
            ]
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the live bytes through the block, by kind, as .png, .svg or .pdf."""
        draw(self._step, path)

    def __repr__(self) -> str:
        return self.format() if self._read else f"<the peak on {self.device}, not yet known>"
