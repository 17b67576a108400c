"""Measures the time that a job's kernels wait for copies, without making the host wait."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

# The host may be some steps ahead of the device.
_MOST_STEPS = 8


class Stopwatch:
    def __init__(self, where: torch.device) -> None:
        self._where = where
        self._marks: list[tuple[Any, Any]] = []
        self._steps: deque[list[tuple[Any, Any]]] = deque(maxlen=_MOST_STEPS)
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
    def waiting(self, also: list[tuple[Any, Any]] | None = None) -> Iterator[None]:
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
        while self._steps and all(end.query() for _, end in self._steps[0]):
            self._seconds = (
                sum(start.elapsed_time(end) for start, end in self._steps.popleft()) / 1000
            )
        return self._seconds
