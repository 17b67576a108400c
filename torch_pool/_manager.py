"""Memory without a tensor around it."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from torch_pool._devices import DeviceLike, resolve
from torch_pool._extension import native

if TYPE_CHECKING:
    import torch


class MemoryManager:
    """Allocates from the pool that tensors use, under the same budget, with or without `enable()`.

    Closing or dropping it frees what it still owns. It is safe from any thread.
    """

    def __init__(self, device: DeviceLike = None) -> None:
        self._device = resolve(device)
        self._core = native().MemoryManager(self._device.core)

    def d_malloc(self, nbytes: int | str, stream: torch.cuda.Stream | int | None = None) -> int:
        """The address of new memory for work on `stream`: by default, PyTorch's current one."""
        is_usual = type(nbytes) is int and 0 < nbytes < 1 << 60
        size = nbytes if is_usual else self._device.positive_bytes_of(nbytes)
        return int(self._core.allocate(size, self._handle_of(stream)))

    def d_free(self, address: int) -> None:
        """Take memory back. Work already queued on its stream may still use it."""
        if not 0 <= operator.index(address) < 1 << 64:
            from torch_pool._errors import InvalidPointerError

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

    def _handle_of(self, stream: torch.cuda.Stream | int | None) -> int:
        if stream is None:
            return self._device.current_stream()
        if isinstance(stream, int):
            if not 0 <= stream < 1 << 64:
                raise ValueError(f"{stream} is not the handle of a stream")
            return stream
        if not hasattr(stream, "cuda_stream"):
            raise TypeError(f"expected a torch.cuda.Stream or its handle, not {stream!r}")
        if stream.device.index != self._device.ordinal:
            raise ValueError(f"the stream is on {stream.device}, not on {self._device}")
        return int(stream.cuda_stream)
