"""A copy on the device of a storage that is on the host, which its tensors use for a while."""

from __future__ import annotations

import contextlib

import torch

from torch_pool._loader.extension import native
from torch_pool._offloading.bus import Bus, Storage, address_of
from torch_pool._offloading.watching import Watch


class Staged:
    """Making one starts the copy. The storage keeps its own addresses except between `enter` and
    `leave`, so whatever touches it at any other time is slow, but right."""

    def __init__(self, bus: Bus, storage: Storage) -> None:
        self._bus, self.storage = bus, storage
        self.size, self._home = storage.nbytes(), address_of(storage)
        self._other = bus.allocate(self.size)  # The copy, or the original while that is in use.
        self._copy = self._other.data_ptr()
        self._transfer = bus.pool.copy_in(
            self._copy, self._home, self.size, bus.stream(), self._other
        )
        bus.moved += self.size

    def _is_at(self, address: int) -> bool:
        """The job may have resized the storage meanwhile."""
        return self.storage.data_ptr() == address and self.storage.nbytes() == self.size

    def wait(self) -> None:
        """Later work on the current stream waits for the latest copy, either way."""
        self._transfer.join(self._bus.stream())

    def enter(self) -> None:
        self.wait()
        if self._is_at(self._home):
            native().swap_storages(self.storage._cdata, self._other._cdata)

    def leave(self, write_back: bool) -> None:
        """After `write_back`, nothing may touch the storage until `wait`."""
        if not self._is_at(self._copy):
            return
        if write_back:
            self._transfer = self._bus.pool.copy_out(
                self._home, self._copy, self.size, self._bus.stream(), self._other
            )
            self._bus.moved += self.size
        native().swap_storages(self.storage._cdata, self._other._cdata)


class Watched(Staged):
    """A copy that knows whether it is out of date, and whether it has to be written back."""

    def __init__(self, bus: Bus, storage: Storage) -> None:
        self.watch = Watch(storage)
        self._spare: torch.Tensor | None = None
        super().__init__(bus, storage)

    def _words(self, storage: Storage) -> torch.Tensor:
        return self._bus.view(storage, torch.uint8 if self.size % 8 else torch.int64)

    def keep_spare(self) -> None:
        """Call before `enter`. Comparing with a second copy is cheaper than writing back."""
        self.wait()
        self._spare = self._words(self._other).clone()

    def has_changed(self) -> bool:
        """False only if that is sure. With a spare, it may wait for the device."""
        if not self.watch.is_touched():
            return False
        with contextlib.suppress(torch.OutOfMemoryError):
            return self._spare is None or not torch.equal(self._spare, self._words(self.storage))
        return True

    def enter(self) -> None:
        with self.watch.looking_away():
            super().enter()

    def leave(self, write_back: bool) -> None:
        with self.watch.looking_away():
            super().leave(write_back)
