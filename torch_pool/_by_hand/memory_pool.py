"""One fixed slab, split into typed allocations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from torch_pool._by_hand.allocation import Allocation
from torch_pool._by_hand.streams import StreamLike
from torch_pool._by_hand.views import DtypeLike
from torch_pool._core.devices import DeviceLike, resolve
from torch_pool._core.sizes import format_size
from torch_pool._errors import ClosedError, WrongKindError
from torch_pool._loader.extension import native

if TYPE_CHECKING:
    from torch_pool import _native

PoolKind = Literal["device", "host"]

_ALIGNMENT = 512


class MemoryPool:
    """A slab of device memory or of pinned host memory, taken up front. It never grows.

    A device slab comes from the pool that tensors use, under the same budget. The flags are for a
    host slab. It is safe from any thread, and the slab lives as long as any allocation does.
    """

    def __init__(
        self,
        kind: PoolKind = "device",
        size: int | str = "1GiB",
        device: DeviceLike = None,
        *,
        portable: bool = True,
        mapped: bool = True,
        write_combined: bool = False,
    ) -> None:
        if kind not in ("device", "host"):
            raise WrongKindError(f"the kind of a pool is 'device' or 'host', not {kind!r}")
        flags = bool(portable), bool(mapped), bool(write_combined)
        if kind == "device" and flags != (True, True, False):
            raise WrongKindError("portable, mapped and write_combined are for kind='host'")
        self._kind = kind
        self._device = resolve(device)
        self._size = -(-self._device.positive_bytes_of(size) // _ALIGNMENT) * _ALIGNMENT
        slab = self._device.core, self._size, self._device.current_stream()
        pool = native().FixedPool
        self._open: _native.FixedPool | None = (
            pool.on_device(*slab) if kind == "device" else pool.on_host(*slab, *flags)
        )

    @classmethod
    def with_size(
        cls, size: int | str, kind: PoolKind = "device", device: DeviceLike = None, **flags: bool
    ) -> MemoryPool:
        return cls(kind, size, device, **flags)

    @property
    def kind(self) -> PoolKind:
        return self._kind

    @property
    def device(self) -> int:
        """The device's ordinal."""
        return self._device.ordinal

    @property
    def size(self) -> int:
        """In bytes, rounded up to 512, as each allocation is."""
        return self._size

    @property
    def used_bytes(self) -> int:
        return self._core().usage()[0]

    @property
    def free_bytes(self) -> int:
        return self._size - self.used_bytes

    @property
    def largest_free_bytes(self) -> int:
        """The most that one allocation could get now."""
        return self._core().usage()[1]

    def allocate(
        self, count: int, dtype: DtypeLike = "uint8", stream: StreamLike = None
    ) -> Allocation:
        """`count` elements, of whichever kind of memory the pool has, for work on `stream`."""
        return Allocation(self._core().allocate, self._device, self._kind, count, dtype, stream)

    def alloc_device(
        self, count: int, dtype: DtypeLike = "uint8", stream: StreamLike = None
    ) -> Allocation:
        """As `allocate`, for a pool of device memory only."""
        self._require("device")
        return self.allocate(count, dtype, stream)

    def alloc_host(
        self, count: int, dtype: DtypeLike = "uint8", stream: StreamLike = None
    ) -> Allocation:
        """As `allocate`, for a pool of host memory only."""
        self._require("host")
        return self.allocate(count, dtype, stream)

    def close(self) -> None:
        """Allocate no more. The slab is freed with its last allocation."""
        self._open = None

    def __enter__(self) -> MemoryPool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._open is None else f"{format_size(self.used_bytes)} used"
        slab = f"{format_size(self._size)} of {self._kind} memory"
        return f"<MemoryPool: {slab} for {self._device}, {state}>"

    def _core(self) -> _native.FixedPool:
        if (core := self._open) is None:
            raise ClosedError("this MemoryPool is closed")
        return core

    def _require(self, kind: PoolKind) -> None:
        if kind != self._kind:
            raise WrongKindError(f"this pool has {self._kind} memory; call alloc_{self._kind}()")
