"""Measures the time that a job's kernels wait for copies, without making the host wait."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

# The host may be some steps ahead of the device.
_MOST_STEPS = 8

Spans = list[tuple[Any, Any]]  # Each from one mark to a later one.


def have_passed(spans: Spans) -> bool:
    """They may be on different streams, so the last need not pass last."""
    return all(end.query() for _, end in spans)


def milliseconds_of(spans: Spans) -> float:
    return float(sum(start.elapsed_time(end) for start, end in spans))


class Stopwatch:
    def __init__(self, where: torch.device) -> None:
        self._where = where
        self._marks: Spans = []
        self._steps: deque[Spans] = deque(maxlen=_MOST_STEPS)
        self._seconds = 0.0

    def mark(self) -> Any:
        """The present point of the current stream."""
        if self._where.type != "cuda":
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._where.index))
        return event

    def add_since(self, mark: Any) -> None:
        if mark is not None:
            self._marks.append((mark, self.mark()))

    @contextlib.contextmanager
    def waiting(self, also: Spans | None = None) -> Iterator[None]:
        """`also` gets the marks too."""
        start = self.mark()
        yield
        self.add_since(start)
        if also is not None and start is not None:
            also.append(self._marks[-1])

    def close_step(self) -> None:
        self._steps.append(self._marks)
        self._marks = []

    def seconds(self) -> float:
        """In the latest step that the device has finished."""
        while self._steps and have_passed(self._steps[0]):
            self._seconds = milliseconds_of(self._steps.popleft()) / 1000
        return self._seconds
