"""Keeping memory from other processes."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from torch_pool._core.devices import Device, DeviceLike, resolve
from torch_pool._core.sizes import format_size, parse_duration

if TYPE_CHECKING:
    from torch_pool import _native


class MemoryReservation:
    """Physical memory that no other process can take, and that tensors allocate from.

    `reserve()` makes one. It ends at `release()`, at the end of a `with` block, or when dropped.
    """

    def __init__(self, device: Device, size: int, timeout: float) -> None:
        self._device = device
        self._id = device.core.reserve(size, timeout, device.current_stream())
        self._release = weakref.finalize(self, _release, device, self._id)
        self._release.atexit = False  # At exit the driver frees all memory anyway.

    @property
    def reserved_bytes(self) -> int:
        """Zero once released."""
        return self._device.core.reserved(self._id)

    @property
    def device_ordinal(self) -> int:
        return self._device.ordinal

    def release(self) -> None:
        """Give idle memory back, as `empty_cache()` does. Live tensors keep theirs."""
        self._release()

    def __enter__(self) -> MemoryReservation:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        size = format_size(self.reserved_bytes) if self.reserved_bytes else "released"
        return f"<MemoryReservation: {size}, on {self._device}>"


def _release(device: Device, reservation: _native.ReservationId) -> None:
    device.core.release(reservation, device.current_stream())


def reserve(
    size: int | str, device: DeviceLike = None, *, timeout: float | str | None = None
) -> MemoryReservation:
    """Keep `size` bytes in the pool, beyond other reservations, while the result lives.

    What the pool holds already counts. It waits up to `timeout` seconds for free memory.

    Raises:
        OutOfMemoryError: if too little is free. Nothing is taken then.
        BudgetExceeded: if the reservations together would pass the budget.
    """
    target = resolve(device)
    target.warn_unless_enabled("tensors cannot use this reservation", stacklevel=2)
    return MemoryReservation(target, target.positive_limit_of(size), parse_duration(timeout or 0))
