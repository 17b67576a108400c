"""A copy on the device of a storage that is on the host, which its tensors use for a while."""

from __future__ import annotations

import torch

from torch_pool._loader.extension import native
from torch_pool._offloading.bus import Bus, Storage


class Staged:
    """Making one starts the copy. The storage keeps its own addresses except between `enter` and
    `leave`, so whatever touches it at any other time is slow, but right."""

    def __init__(self, bus: Bus, storage: Storage) -> None:
        self._bus, self.storage = bus, storage
        self.size, self._home = storage.nbytes(), storage.data_ptr()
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

    def differs(self) -> bool:
        """Whether the copy and the original hold other bytes. It waits for the device."""
        self.wait()
        dtype = torch.uint8 if self.size % 8 else torch.int64
        return not torch.equal(
            self._bus.view(self.storage, dtype), self._bus.view(self._other, dtype)
        )
