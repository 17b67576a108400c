"""Sends the earliest saved activations to the host, and fetches them ahead of the backward pass."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from torch_pool._offloading.bus import Bus, Storage
from torch_pool._offloading.saved import Search, StandIn
from torch_pool._offloading.shield import is_in_backward, unseen

if TYPE_CHECKING:
    from torch_pool import _native

# What the last modules of a pass save is in use at its peak, so sending it would gain nothing.
_EARLY_SHARE = 0.85
# A node of the backward pass makes gradients of about the size of what it has saved.
_GRADIENTS_AT_ONCE = 3


@dataclass
class Pass:
    """What one forward and backward pass took. The next one of its model is foretold from it."""

    saved: list[int] = field(default_factory=list)  # The bytes so far, after each module's call.
    rise: int = 0  # Of the need, from its start to its peak.


class _Activation:
    """One saved storage. It lives as long as the graph has a stand-in for it."""

    def __init__(self, bus: Bus, storage: Storage, call: int, largest: int) -> None:
        self._bus = bus
        self.size, self.call = storage.nbytes(), call
        self.largest = max(largest, self.size)  # Of those that were saved up to this one.
        self.storage: Storage | None = storage
        self._original = weakref.ref(storage)
        self._parcel: _native.Parcel | None = None
        self._arrival: _native.Transfer | None = None
        self._is_early = False

    def __del__(self) -> None:
        self._count(-1)
        self.storage = self._arrival = None
        self._bus.spare()

    def _count(self, sign: int) -> None:
        if self.storage is None:
            self._bus.away += sign * self.size
        elif self._is_early:
            self._bus.sendable += sign * self.size

    def _become(self, storage: Storage | None) -> None:
        self._count(-1)
        self.storage = storage
        self._count(1)

    def mark(self, is_early: bool) -> None:
        self._count(-1)
        self._is_early = is_early
        self._count(1)

    def send(self) -> bool:
        """Let go of its device memory. False if it has none, or the host has no room."""
        bus = self._bus
        if self.storage is None or self.storage.nbytes() != self.size:
            return False
        if self._parcel is None:
            self._parcel = bus.pool.send(self.storage.data_ptr(), self.size, bus.stream())
            if self._parcel is None:
                return False
            bus.moved += self.size
        self._arrival = None
        self._become(None)
        bus.spare()
        return True

    def fetch(self) -> Storage:
        """Start to bring it back, unless it is here or the job has kept it alive itself."""
        if self.storage is not None:
            return self.storage
        bus = self._bus
        if (storage := self._original()) is None:
            assert self._parcel is not None
            storage = bus.allocate(self.size)
            self._arrival = bus.pool.fetch(self._parcel, storage.data_ptr(), bus.stream(), storage)
            bus.moved += self.size
        self._become(storage)
        bus.spare()
        return storage

    def take(self) -> Storage:
        """For use on the current stream."""
        storage = self.fetch()
        if self._arrival is not None:
            self._arrival.join(self._bus.stream())
        return storage


class Activations:
    """Those of one device."""

    def __init__(self, bus: Bus, lock: threading.RLock) -> None:
        self._bus, self._lock = bus, lock
        self._alive: weakref.WeakValueDictionary[int, _Activation] = weakref.WeakValueDictionary()
        self._count = 0
        self._away: list[weakref.ref[_Activation]] = []  # The earliest first.
        self._kept_free = 0  # Beside fetches, after they have taken too much.
        self.sent = 0  # The most in one pass, since the step began.
        self._pass: Pass | None = None
        self._start(Pass())

    def _start(self, like: Pass) -> None:
        self._like = like
        self._search = Search(self._bus)
        self._by_storage: dict[int, weakref.ref[_Activation]] = {}
        self._unsent: deque[weakref.ref[_Activation]] = deque()
        self._saved = self._largest = self._gone = 0
        self._has_unpacked = False

    @property
    def is_going_forward(self) -> bool:
        return self._pass is not None and not self._has_unpacked and bool(self._alive)

    def begin(self, like: Pass) -> Pass:
        """Begin a pass like an earlier one. Returns its record, which is whole after `end`."""
        self.end()
        self._start(like)
        self._bus.pool.take_rise()
        self._spare_at_start = self._bus.spare()
        self._pass = Pass()
        return self._pass

    def end(self) -> None:
        if self._pass is not None:
            self._pass.rise = self._bus.pool.take_rise()
        self._pass = None

    def after_module(self, output: object) -> None:
        """Take over what the module has saved, and send as much as the pass will be over."""
        if self._pass is None or self._has_unpacked:
            return
        call = len(self._pass.saved)
        for slot, storage in self._search.new_behind(output):
            take = functools.partial(self._take, self._activation_for(storage, call))
            # The hooks stay with the graph, so they must not hold the activation themselves.
            waiting = [take]
            slot.register_hooks(functools.partial(self._pack, waiting), _unpack)
        self._pass.saved.append(self._saved)
        if call < len(self._like.saved) and self._like.saved[call] > 0:
            # A larger batch saves more from its first layer on.
            rise = self._like.rise * self._saved // self._like.saved[call]
            self._send(rise - self._spare_at_start - self._gone, self._last_early_call())

    def _pack(self, waiting: list[functools.partial[Storage]], tensor: torch.Tensor) -> StandIn:
        return StandIn(self._bus, waiting.pop(), tensor)

    def _activation_for(self, storage: Storage, call: int) -> _Activation:
        known = self._by_storage.get(storage._cdata)
        activation = known and known()
        # One that was sent may have been changed since, or be another at the same address.
        if activation is not None and activation.storage is storage:
            return activation
        activation = _Activation(self._bus, storage, call, self._largest)
        activation.mark(not self._like.saved or call <= self._last_early_call())
        self._bus.spare()
        self._largest = activation.largest
        self._saved += activation.size
        self._count += 1
        self._alive[self._count] = activation
        self._by_storage[storage._cdata] = weakref.ref(activation)
        self._unsent.append(weakref.ref(activation))
        return activation

    def _last_early_call(self) -> float:
        calls = len(self._pass.saved) if self._pass else 0
        return _EARLY_SHARE * max(calls, 0 if self._has_unpacked else len(self._like.saved)) - 1

    def _send(self, size: int, last_call: float) -> int:
        """The earliest that are still here, until `size` bytes have gone. Returns how many did."""
        gone = 0
        while gone < size and self._unsent:
            activation = self._unsent[0]()
            if activation is not None and activation.call > last_call:
                break
            if activation is not None and activation.send():
                gone += activation.size
                self._away.append(self._unsent[0])
            self._unsent.popleft()
        self._gone += gone
        self.sent = max(self.sent, self._gone)
        return gone

    def note_demoted(self, size: int) -> None:
        """That much less has to be sent in this pass."""
        if self._pass is not None:
            self._spare_at_start += size

    def shed(self, size: int, late_too: bool = False) -> bool:
        """Make room at once, for a request that has failed."""
        if not self._has_unpacked and not late_too:
            return self._send(size, self._last_early_call()) > 0
        gone = 0
        for activation in list(self._alive.values()):
            if gone >= size or (activation.call > self._last_early_call() and not late_too):
                break
            if activation.send():
                gone += activation.size
                self._away.append(weakref.ref(activation))
        if self._has_unpacked and gone:
            self._kept_free += size
        return gone > 0

    def _take(self, activation: _Activation) -> Storage:
        with self._lock:
            if self._pass is not None and not self._has_unpacked and is_in_backward():
                self._has_unpacked = True
                for each in list(self._alive.values()):
                    each.mark(each.call <= self._last_early_call())
            storage = activation.take()
            if self._away and is_in_backward():
                self._fetch_ahead(_GRADIENTS_AT_ONCE * activation.largest + self._kept_free)
            return storage

    def _fetch_ahead(self, kept_free: int) -> None:
        """The latest first, as far as there is room."""
        while self._away:
            activation = self._away[-1]()
            if activation is not None and activation.storage is None:
                if activation.size + kept_free > self._bus.spare():
                    return
                self._away.pop()
                activation.fetch()
            else:
                self._away.pop()

    def close_step(self) -> None:
        self.end()
        self.sent = 0
        self._away = [each for each in self._away if each() is not None]
        self._kept_free -= self._kept_free // 64


def _unpack(stand_in: StandIn) -> torch.Tensor:
    return unseen(stand_in.tensor)
