"""One storage that autograd has saved, on its way to the host and back."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import torch

from torch_pool._offloading.bus import Bus, Storage, address_of
from torch_pool._offloading.watching import Watch

if TYPE_CHECKING:
    from torch_pool import _native


class Activation:
    """It lives as long as the graph has a stand-in for it, and keeps the bus's counts true."""

    def __init__(self, bus: Bus, storage: Storage, version: int, check: int, largest: int) -> None:
        self._bus, self._version = bus, version
        self.size, self.check = storage.nbytes(), check
        self.largest = max(largest, self.size)  # Of those that were saved up to this one.
        self.storage: Storage | None = storage
        self._original = weakref.ref(storage)
        self._parcel: _native.Parcel | None = None
        self._watch: Watch | None = None  # On the original, until the parcel is known to be true.
        self._arrival: _native.Transfer | None = None
        self._is_early = self._is_awaited = False

    def __del__(self) -> None:
        self._count(-1)
        self.storage = self._watch = self._arrival = None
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

    def is_of(self, storage: Storage, version: int) -> bool:
        return self._original() is storage and self._version == version

    def mark(self, is_early: bool) -> None:
        self._count(-1)
        self._is_early = is_early
        self._count(1)

    def send(self) -> bool:
        """Start a copy to the host, unless there is one. False if it is gone, or cannot go."""
        bus = self._bus
        if self.storage is None or self.storage.nbytes() != self.size:
            return False
        if self._parcel is None:
            self._parcel = bus.pool.send(address_of(self.storage), self.size, bus.stream())
            self._watch = Watch(self.storage) if self._parcel else None
            bus.moved += self.size if self._parcel else 0
        return self._parcel is not None

    def release(self) -> bool:
        """Let go of its device memory, with `settle`. The current stream waits for the copy."""
        bus = self._bus
        if self.storage is None or self._parcel is None:
            return False
        bus.pool.await_sent(self._parcel, address_of(self.storage), bus.stream())
        self._arrival = None
        self._become(None)
        return True

    def settle(self) -> bool:
        """Finish a release. False while the job holds the original, and so may yet write to it."""
        if self._watch is None or self.storage is not None:
            return True
        if torch._C._storage_Use_Count(self._watch.storage._cdata) > 1:
            return False
        if self._watch.is_touched():
            self._become(self._watch.storage)
            self._parcel = None
            if self.send():
                self.release()
        self._watch = None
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
            self._is_awaited = False
            bus.moved += self.size
        self._become(storage)
        bus.spare()
        return storage

    def take(self) -> Storage:
        """For use on the current stream."""
        storage = self.fetch()
        if self._arrival is not None:
            start = None if self._is_awaited else self._bus.stopwatch.mark()
            self._arrival.join(self._bus.stream())
            self._bus.stopwatch.add_since(start)
            self._is_awaited = True
        return storage
