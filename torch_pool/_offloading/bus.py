"""What the parts of offloading share: the pool, the device, and the counts of what was moved."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import torch

from torch_pool._core.devices import Device
from torch_pool._loader.extension import native
from torch_pool._offloading.stopwatch import Stopwatch

Storage: TypeAlias = torch.UntypedStorage

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def address_of(storage: Storage) -> int:
    """Unlike `data_ptr()`, it does not count as a write."""
    return native().address_of_storage(storage._cdata)


class Bus:
    """Between one device and the host."""

    def __init__(self, device: Device, where: torch.device) -> None:
        self.pool = native().Offloading(device.core)
        self.where = where
        self.stream = device.current_stream
        self.stopwatch = Stopwatch(where)
        # As in `Overflow::Aside`.
        self.away = 0
        self.sendable = 0
        self.optional = 0
        self.moved = 0  # Bytes either way, since the step began.

    def spare(self) -> int:
        """Tell the pool of the counts. Returns how many more bytes fit on the device."""
        return self.pool.note(self.away, self.sendable, self.optional)

    def is_capturing(self) -> bool:
        return self.where.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def storage_of(self, tensor: Any) -> Storage | None:
        """None unless it is an ordinary tensor of this device."""
        if type(tensor) not in _PLAIN_TYPES or tensor.device != self.where:
            return None
        try:
            storage: Storage = tensor.untyped_storage()
            return storage if address_of(storage) else None
        except RuntimeError:
            return None  # Sparse and wrapped tensors have none.

    def storages_of(self, tensors: Iterable[Any]) -> list[Storage]:
        """Each one once, since views and tied weights share theirs."""
        found = (self.storage_of(tensor) for tensor in tensors)
        return list({each._cdata: each for each in found if each is not None}.values())

    def on_host(self, storages: list[Storage]) -> list[int]:
        """The bytes of each that are in host pages."""
        return self.pool.on_host(list(map(address_of, storages)))

    def not_all_here(self, storages: list[Storage]) -> list[Storage]:
        """Those that are on the host, or partly so."""
        return [each for each, size in zip(storages, self.on_host(storages), strict=True) if size]

    def allocate(self, size: int) -> Storage:
        return torch.empty(size, dtype=torch.uint8, device=self.where).untyped_storage()

    def view(self, storage: Storage, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
        """`layout` is an offset, sizes and strides. Without it, the view covers the storage."""
        return torch.empty(0, dtype=dtype, device=self.where).set_(storage, *layout)
