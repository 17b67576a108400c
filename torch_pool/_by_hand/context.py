"""A device's primary context."""

from __future__ import annotations

import enum
import operator
import threading
from datetime import datetime, timezone

from torch_pool._by_hand.allocation import Allocation
from torch_pool._by_hand.streams import CudaStream, StreamLike, wrap_stream
from torch_pool._by_hand.views import DtypeLike
from torch_pool._core.devices import DeviceLike, resolve
from torch_pool._loader.extension import native


class ContextFlags(enum.IntFlag):
    """CUDA's own values: one way for the host to wait, and two flags that are always on."""

    SCHED_AUTO = 0
    SCHED_SPIN = 1
    SCHED_YIELD = 2
    SCHED_BLOCKING_SYNC = 4
    MAP_HOST = 8
    LMEM_RESIZE_TO_MAX = 16


_ALWAYS_ON = ContextFlags.MAP_HOST | ContextFlags.LMEM_RESIZE_TO_MAX
_SCHEDULES = {
    name.removeprefix("SCHED_").lower(): int(flag)
    for name, flag in ContextFlags.__members__.items()
    if name.startswith("SCHED_")
}


def _schedule_in(flags: ContextFlags | int | str | None) -> int | None:
    if flags is None:
        return None
    if isinstance(flags, str):
        schedule = _SCHEDULES.get(flags.strip().lower().replace(" ", "_"))
    else:
        schedule = operator.index(flags) & ~int(_ALWAYS_ON)
    if schedule not in _SCHEDULES.values():
        raise ValueError(
            f"{flags!r} must name one way to wait: ContextFlags, or one of {', '.join(_SCHEDULES)}"
        )
    return schedule


class CudaContext:
    """The primary context of a device: the one that PyTorch uses. It is safe from any thread.

    `flags` sets how the host waits for the device, for the whole process. Without them the context
    stays as it is. A `with` block makes the context current on its thread, and does not close it.
    """

    def __init__(
        self, device: DeviceLike = None, flags: ContextFlags | int | str | None = None
    ) -> None:
        self._device = resolve(device)
        self._core = native().Context(self._device.core, _schedule_in(flags))
        self._created_at = datetime.now(timezone.utc)
        self._streams: list[CudaStream] = []
        self._lock = threading.Lock()

    @property
    def handle(self) -> int:
        """The `CUcontext`."""
        return self._core.handle()

    @property
    def device_id(self) -> int:
        return self._device.ordinal

    @property
    def flags(self) -> ContextFlags:
        """As the driver has them now."""
        return ContextFlags(self._core.schedule()) | _ALWAYS_ON

    @property
    def created_at(self) -> datetime:
        """When this object was made."""
        return self._created_at

    @property
    def streams(self) -> tuple[CudaStream, ...]:
        """Those from `create_stream` that are not destroyed, oldest first."""
        return tuple(stream for stream in self._streams if not stream.destroyed)

    @property
    def closed(self) -> bool:
        return self._core.is_closed()

    @property
    def total_bytes(self) -> int:
        return self._device.core.capacity

    @property
    def free_bytes(self) -> int:
        """What any process could take from the device now."""
        return self._core.free_memory()

    @property
    def used_bytes(self) -> int:
        """What all processes have taken from the device."""
        return self.total_bytes - self.free_bytes

    def create_stream(self, priority: int = 0, non_blocking: bool = True) -> CudaStream:
        """A lower `priority` runs first. The driver clamps it to the device's range."""
        clamped = max(-(1 << 31), min(operator.index(priority), (1 << 31) - 1))
        stream = wrap_stream(self._device, self._core.create_stream(clamped, bool(non_blocking)))
        with self._lock:
            self._streams = [*self.streams, stream]
        return stream

    def synchronize(self) -> None:
        """Wait for all the work on the device."""
        self._core.synchronize()

    def alloc_device(
        self, count: int, dtype: DtypeLike = "uint8", stream: StreamLike = None
    ) -> Allocation:
        """From the pool that tensors use, for work on `stream`."""
        return Allocation(self._core.allocate_device, self._device, "device", count, dtype, stream)

    def alloc_pinned(self, count: int, dtype: DtypeLike = "uint8") -> Allocation:
        """Pinned host memory. Freeing it waits for the device; a host `MemoryPool` does not."""
        return Allocation(self._core.allocate_host, self._device, "host", count, dtype, None)

    def alloc_unified(self, count: int, dtype: DtypeLike = "uint8") -> Allocation:
        """Managed memory, for the host and the device. Freeing it waits for the device."""
        return Allocation(self._core.allocate_unified, self._device, "unified", count, dtype, None)

    def close(self) -> None:
        """Destroy its streams. Its allocations, and PyTorch, go on working."""
        self._core.close()

    def __enter__(self) -> CudaContext:
        self._core.push()
        return self

    def __exit__(self, *exception: object) -> None:
        self._core.pop()

    def __repr__(self) -> str:
        return f"<CudaContext of {self._device}{', closed' if self.closed else ''}>"
