"""Memory without a tensor around it."""

from __future__ import annotations

import operator

from torch_pool._by_hand.streams import StreamLike, handle_of
from torch_pool._core.devices import DeviceLike, resolve
from torch_pool._errors import InvalidPointerError
from torch_pool._loader.extension import native


class MemoryManager:
    """Allocates from the pool that tensors use, under the same budget, with or without `enable()`.

    Closing or dropping it frees what it still owns. It is safe from any thread.
    """

    def __init__(self, device: DeviceLike = None) -> None:
        self._device = resolve(device)
        self._core = native().MemoryManager(self._device.core)

    def d_malloc(self, nbytes: int | str, stream: StreamLike = None) -> int:
        """The address of new memory for work on `stream`: by default, PyTorch's current one."""
        size = self._device.positive_bytes_of(nbytes)
        return self._core.allocate(size, handle_of(stream, self._device))

    def d_free(self, address: int) -> None:
        """Take memory back. Work already queued on its stream may still use it."""
        if not 0 <= operator.index(address) < 1 << 64:
            raise InvalidPointerError(f"{address} is not an address")
        self._core.free(address)

    def close(self) -> None:
        self._core.close()

    def __enter__(self) -> MemoryManager:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<MemoryManager on {self._device}>"
