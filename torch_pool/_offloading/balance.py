"""Trades activations for optimizer state, once a forward pass spends its time waiting for the bus.

Activations cross for free while kernels run. Beyond that they cost two crossings, one after the
other. Optimizer state is never free, but goes both ways at once, so it costs little more than one.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from torch_pool._offloading.stopwatch import Spans, have_passed, milliseconds_of

# Nothing is traded until a forward pass has waited for this share of its time.
_WAITING = 1 / 4
# A smaller share of the room is not worth a swap.
_LEAST_TRADE = 1 / 32
_MOST_STEPS = 256
# The host may be some passes ahead of the device. And for some after a swap, moving pages makes
# the kernels seem slower than they are.
_MOST_PASSES = 8


class Balance:
    def __init__(self) -> None:
        self._passes: deque[tuple[int, Any, Spans]] = deque(maxlen=_MOST_PASSES)
        self._rate = 0.0  # The most bytes a millisecond that a pass has sent.
        self._working: deque[float] = deque(maxlen=_MOST_PASSES)  # Their times without the waits.
        self._has_waited = False
        self._wanted: deque[int] = deque([0], maxlen=2)  # In the latest steps.
        self._traded = 0

    def note_pass(self, sent: int, start: Any, waits: Spans) -> None:
        """`start` and `waits` are the stopwatch's marks in a forward pass that went as planned."""
        if waits:
            self._passes.append((sent, start, waits))

    def trade(self, activations: int, state: int, room: int) -> int:
        """Call once a step. Returns how much of `state` should go in place of `activations`."""
        self._learn()
        excess = activations - int(self._rate * min(self._working)) if self._has_waited else 0
        self._wanted.append(max(0, min(excess, state)))
        wanted = min(self._wanted)
        if abs(wanted - self._traded) > _LEAST_TRADE * room or not self._wanted[-1]:
            if wanted < self._traded:
                # State costs every step its time, so a job whose batches vary should keep it.
                steps = min(4 * len(self._wanted), _MOST_STEPS)
                self._wanted = deque(self._wanted, maxlen=steps)
            self._traded = wanted
        return min(self._traded, activations, state)

    def _learn(self) -> None:
        while self._passes:
            sent, start, waits = self._passes[0]
            if not (start.query() and have_passed(waits)):
                return
            self._passes.popleft()
            whole = start.elapsed_time(waits[-1][1])
            waited = milliseconds_of(waits)
            self._rate = max(self._rate, sent / whole if whole > 0 else 0)
            self._working.append(whole - waited)
            self._has_waited |= waited > _WAITING * whole
