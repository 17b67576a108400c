"""Runs layers whose weights are on the host, by fetching each ahead of its call."""

from __future__ import annotations

import contextlib
import functools
import threading

import torch

from torch_pool._offloading.bus import Bus
from torch_pool._offloading.layers import Copies, Layer
from torch_pool._offloading.saved import nodes_of
from torch_pool._offloading.shield import is_in_backward, unseen

# Copies that wait for their layers take about this share of the room, and one layer at most that.
_AHEAD_SHARE = 1 / 16
_LAYER_SHARE = 1 / 4
# A pass may skip so many layers and still count as following the order of the last one.
_MOST_SKIPPED = 64


class Streamer:
    """A *sweep* is one call of a model, or one backward pass. No copy outlasts its sweep, because
    the job may change the weights in any way between two."""

    def __init__(self, bus: Bus, lock: threading.RLock) -> None:
        self._bus, self._lock = bus, lock
        self.busy: set[int] = set()  # The storages that point at their copies.
        self.most = 0  # The most bytes of copies at once, since the step began.
        self._room = 0
        self._open: list[Copies] = []
        self._ahead: dict[int, Copies] = {}  # By their places in the order.
        self._order: list[Layer] = []
        self._next_use = self._next_fetch = 0
        self._used: list[Layer] | None = None  # None between sweeps.
        self._forward: list[Layer] = []  # The layers that a backward pass has yet to come to.
        self._last_backward: list[Layer] = []
        self._is_backward = False
        self._is_stopped = False
        self._abandoned: list[Copies] = []

    def begin(self, order: list[Layer]) -> None:
        """`order` is a guess at the layers' calls."""
        self.end()
        self._order, self._used = order, []
        self._next_use = self._next_fetch = 0
        self._room = self._bus.pool.measure_room()

    def end(self) -> list[Layer]:
        """Returns the layers that were called, in order."""
        while self._open:
            self._close()
        self._ahead.clear()
        used, self._used = self._used or [], None
        if self._is_backward:
            self._last_backward, self._forward, self._is_backward = used, [], False
        return used

    def stop(self) -> None:
        """For good, because several threads run models at once.

        Another thread may have launched a kernel on a copy that is open, so those are never freed.
        """
        self._is_stopped = True
        self._abandoned += self._open
        self._ahead.clear()
        if self._open:
            self._bus.pool.synchronize()

    def enter(self, layer: Layer) -> None:
        if self._is_stopped:
            return
        if is_in_backward():
            self._follow_backward(layer)
        if self._used is None:
            return
        self._used.append(layer)
        copies = self._fetched(layer)
        with contextlib.suppress(torch.OutOfMemoryError):
            if copies is None or copies.is_touched() or self._overlaps_open(copies):
                copies = None  # Its memory goes before the new copies take theirs.
                copies = self._fetch(layer)
            copies.enter()
            self._open.append(copies)
            self.busy |= {each.storage._cdata for each in copies.staged}
            self._fetch_ahead()

    def leave(self, layer: Layer, output: object) -> None:
        if not self._open or self._open[-1].layer is not layer:
            return
        self._close()
        if torch.is_grad_enabled() and not is_in_backward() and (nodes := nodes_of(output)):
            self._forward.append(layer)
            nodes[0].register_prehook(functools.partial(self._before_backward, layer))

    def close_step(self) -> None:
        self.end()
        self._forward.clear()
        self.most = 0

    def _before_backward(self, layer: Layer, gradients: object) -> None:
        with self._lock:
            if not self._bus.is_capturing():
                unseen(self.enter, layer)

    def _follow_backward(self, layer: Layer) -> None:
        """Nothing says when a layer's part of a backward pass ends, but the start of the next."""
        if not self._is_backward:
            is_as_before = self._last_backward[:1] == [layer]
            self.begin(self._last_backward if is_as_before else self._forward[::-1])
            self._is_backward = True
            torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)
        while self._open:
            self._close()

    def _after_backward(self) -> None:
        with self._lock:
            unseen(self.end)

    def _close(self) -> None:
        copies = self._open.pop()
        self.busy -= {each.storage._cdata for each in copies.staged}
        copies.leave()

    def _overlaps_open(self, copies: Copies) -> bool:
        return any(each.storage._cdata in self.busy for each in copies.staged)

    def _fetch(self, layer: Layer) -> Copies:
        return Copies(self._bus, layer, self.busy, int(self._room * _LAYER_SHARE))

    def _fetched(self, layer: Layer) -> Copies | None:
        """Move on to the layer's place in the order. Returns its copies, if they were made."""
        try:
            place = self._order.index(layer, self._next_use, self._next_use + _MOST_SKIPPED)
        except ValueError:
            if layer not in self._order:
                return None
            place = self._next_fetch = self._order.index(layer)
            self._ahead.clear()
        self._next_use, self._next_fetch = place + 1, max(self._next_fetch, place + 1)
        copies = self._ahead.pop(place, None)
        for skipped in [each for each in self._ahead if each < place]:
            del self._ahead[skipped]
        return copies

    def _fetch_ahead(self) -> None:
        ahead = sum(each.size for each in self._ahead.values())
        while ahead < self._room * _AHEAD_SHARE and self._next_fetch < len(self._order):
            place, layer = self._next_fetch, self._order[self._next_fetch]
            self._next_fetch += 1
            if (copies := self._fetch(layer)).size:
                self._ahead[place] = copies
                ahead += copies.size
        self.most = max(self.most, ahead + sum(each.size for each in self._open))
