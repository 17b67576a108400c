"""Sends the earliest saved activations to the host, and fetches them ahead of the backward pass.

A copy starts as soon as its tensor is found, but the memory is let go only when the pass needs it.
Both go by counts of bytes and never by a clock, so each step repeats the pool's layout of the last.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable

import torch

from torch_pool._offloading.activation import Activation
from torch_pool._offloading.balance import Balance
from torch_pool._offloading.bus import Bus, Storage
from torch_pool._offloading.leftovers import Leftovers
from torch_pool._offloading.passes import Forecast, Pass, last_early_check
from torch_pool._offloading.saved import Search, StandIn, nodes_of
from torch_pool._offloading.shield import is_in_backward, unseen
from torch_pool._offloading.stopwatch import Spans

# A node of the backward pass makes gradients of about the size of what it has saved.
_GRADIENTS_AT_ONCE = 3
# The search takes the host's time. So it ends when it has found this many times what has to go.
_FOUND_PER_SENT = 1.2
# Nothing is fetched while the backward pass is in so many last checks, where its peak is.
_HEAD = 2

_Queue = deque["weakref.ref[Activation]"]


class _Current:
    """A pass that is under way."""

    def __init__(self, bus: Bus, like: Pass, keep: Callable[[Pass], None]) -> None:
        self.forecast, self.record, self.keep = Forecast(like), Pass(), keep
        self.search: Search | None = Search(bus)
        self.by_storage: dict[int, weakref.ref[Activation]] = {}
        self.unsent: _Queue = deque()
        self.leaving: _Queue = deque()  # Their copies have started.
        self.checks = self.saved = self.largest = self.sent = self.released = 0
        self.unsearched = 0  # An estimate of the early bytes that were saved after the search.
        self.is_backward = self.has_run_short = False
        self.began = bus.stopwatch.mark()
        self.waits: Spans = []
        bus.pool.take_rise()
        self.start = self.need = bus.pool.need()  # At its start, and at the latest check.
        bus.pool.measure_room()
        self.spare = bus.spare()

    def last_early_check(self) -> float:
        foretold = 0 if self.is_backward else len(self.forecast.like.peaks)
        return last_early_check(max(self.checks, foretold))


class Activations:
    """Those of one device."""

    def __init__(self, bus: Bus, lock: threading.RLock) -> None:
        self._bus, self._lock = bus, lock
        self.leftovers, self.balance = Leftovers(bus, lock), Balance()
        self._alive: weakref.WeakValueDictionary[int, Activation] = weakref.WeakValueDictionary()
        self._count = self._shortages = 0
        self._away: _Queue = deque()  # The earliest first.
        self._unsearched = 0  # The part of the bus's sendable bytes that is only an estimate.
        self._kept_free = 0  # Beside fetches, after they have taken too much.
        self._now: _Current | None = None
        self.sent = 0  # The most in one pass, since the step began.

    @property
    def is_going_forward(self) -> bool:
        return self._now is not None and not self._now.is_backward and bool(self._alive)

    def begin(self, like: Pass, keep: Callable[[Pass], None]) -> None:
        """`keep` gets its record, if that is the better one to foretell the next pass from."""
        self._now = _Current(self._bus, like, keep)

    def end(self) -> None:
        now, self._now = self._now, None
        if now is not None:
            self._note_peak(now)
            self._estimate(0)
            if not now.has_run_short:
                self.balance.note_pass(now.released, now.began, now.waits)
            if now.has_run_short or not now.forecast.is_better_than(now.record):
                now.keep(now.record)

    def close_step(self) -> None:
        self.end()
        self._kept_free, self.sent = self._kept_free if self.sent else 0, 0
        self._away = deque(each for each in self._away if each() is not None)

    # The forward pass

    def check(self, output: object) -> None:
        """Call now and then with a module's output."""
        if (now := self._now) is None or now.is_backward:
            return
        self.leftovers.settle()
        self._note_peak(now)
        check, forecast = now.checks, now.forecast
        now.checks += 1
        if now.search is not None:
            self._take_over(now, now.search.new_behind(output), check)
            forecast.learn(check, now.saved)
        wanted = forecast.peak() - now.spare
        self._send(now, wanted - now.sent)
        self._release(now, forecast.peak_after(check) - now.spare - now.released)
        if now.search and forecast.is_trusted_at(check) and now.saved >= _FOUND_PER_SENT * wanted:
            now.search, now.unsearched = None, max(0, forecast.early() - now.saved)
            now.record.early = now.saved + now.unsearched
            self._estimate(now.unsearched)
        is_head = check + _HEAD >= len(forecast.like.peaks)
        if now.search is None and not is_head and (nodes := nodes_of(output)):
            # No stand-in will say that the backward pass has come this far.
            nodes[0].register_prehook(functools.partial(self._passing, weakref.ref(now), check))

    def _note_peak(self, now: _Current) -> None:
        peak = now.need + self._bus.pool.take_rise() - now.start
        now.need = self._bus.pool.need()
        if now.checks:
            now.record.peaks.append(peak)

    def _estimate(self, unsearched: int) -> None:
        self._bus.sendable += unsearched - self._unsearched
        self._unsearched = unsearched
        self._bus.spare()

    def _take_over(self, now: _Current, found: list[tuple[object, Storage]], check: int) -> None:
        for slot, storage in found:
            version = slot.data._version  # type: ignore[attr-defined]
            known = now.by_storage.get(storage._cdata)
            activation = known() if known else None
            if activation is None or not activation.is_of(storage, version):
                activation = Activation(self._bus, storage, version, check, now.largest)
                activation.mark(not now.forecast.like.peaks or check <= now.last_early_check())
                now.largest, now.saved = activation.largest, now.saved + activation.size
                self._count += 1
                self._alive[self._count] = activation
                now.by_storage[storage._cdata] = weakref.ref(activation)
                now.unsent.append(weakref.ref(activation))
            # The hooks stay with the graph, so they must not hold the activation themselves.
            waiting = [functools.partial(self._take, activation)]
            slot.register_hooks(functools.partial(self._pack, waiting), _unpack)  # type: ignore[attr-defined]
        now.record.saved.append(now.saved)
        self._bus.spare()

    def _pack(self, waiting: list[functools.partial[Storage]], tensor: torch.Tensor) -> StandIn:
        return StandIn(self._bus, waiting.pop(), tensor)

    def _send(self, now: _Current, size: int) -> None:
        goal, last = now.sent + size, now.last_early_check()
        while now.sent < goal and now.unsent:
            activation = now.unsent[0]()
            if activation is not None and activation.check > last:
                return
            if activation is not None and activation.send():
                now.sent += activation.size
                now.leaving.append(now.unsent[0])
            now.unsent.popleft()
            self.sent = max(self.sent, now.sent)

    def _release(self, now: _Current, size: int) -> bool:
        before = now.released
        if size > 0 and now.leaving:
            with self._bus.stopwatch.waiting(now.waits):
                while now.released < before + size and now.leaving:
                    activation = now.leaving.popleft()()
                    if activation is not None and self.leftovers.release(activation):
                        now.released += activation.size
                        self._away.append(weakref.ref(activation))
        return now.released > before

    # A request has failed

    def note_demoted(self, size: int) -> None:
        """That much less has to be sent in this pass."""
        if self._now is not None:
            self._now.spare += size

    def shed(self, size: int, late_too: bool = False) -> bool:
        self._shortages += 1
        if (now := self._now) is not None:
            now.has_run_short = True
        if now is not None and not now.is_backward and not late_too:
            self._send(now, size - (now.sent - now.released))
            return self._release(now, size)
        gone, last = 0, now.last_early_check() if now and not late_too else float("inf")
        for activation in list(self._alive.values()):
            if gone < size and activation.check <= last and activation.send():
                gone += activation.size * self.leftovers.release(activation)
                self._away.append(weakref.ref(activation))
        self._kept_free += size if gone and now and now.is_backward else 0
        return gone > 0

    # The backward pass

    def _turn_back(self) -> None:
        if (now := self._now) is None or now.is_backward:
            return
        now.is_backward, last = True, last_early_check(now.checks)
        for each in list(self._alive.values()):
            each.mark(each.check <= last)
        if now.search is not None and last >= 0:
            now.record.early = now.record.saved[int(last)]

    def _passing(self, current: weakref.ref[_Current], check: int, gradients: object) -> None:
        with self._lock:
            if (now := current()) is not None and not self._bus.is_capturing():
                self._turn_back()
                searched, last = len(now.record.saved), now.last_early_check()
                share = min(1, max(0, check - searched) / max(1, last - searched))
                self._estimate(int(share * now.unsearched))
                unseen(self._fetch_ahead, now.largest)

    def _take(self, activation: Activation) -> Storage:
        with self._lock:
            storage = activation.take()
            if is_in_backward():
                self._turn_back()
                self._fetch_ahead(activation.largest)
            return storage

    def _fetch_ahead(self, largest: int) -> None:
        """The latest first, until there is no room, or a fetch has had to send another away."""
        self.leftovers.settle()
        kept_free = _GRADIENTS_AT_ONCE * largest + self._kept_free
        shortages = self._shortages
        while self._away and self._shortages == shortages:
            activation = self._away[-1]()
            is_away = activation is not None and activation.storage is None
            if activation and is_away and activation.size + kept_free > self._bus.spare():
                return
            self._away.pop()
            if activation and is_away:
                activation.fetch()


def _unpack(stand_in: StandIn) -> torch.Tensor:
    return unseen(stand_in.tensor)
