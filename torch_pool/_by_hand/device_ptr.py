"""Reference-counted pointers to device memory."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from torch_pool._by_hand import views
from torch_pool._by_hand.host_span import host_span, require_plain_bytes
from torch_pool._by_hand.stream_use import StreamUse
from torch_pool._by_hand.streams import StreamLike, handle_of
from torch_pool._core.devices import Device, DeviceLike, resolve
from torch_pool._errors import InvalidSizeError, OutOfBoundsError, WrongKindError
from torch_pool._loader.extension import native

if TYPE_CHECKING:
    import torch

    from torch_pool import _native

_CUDA_IN_DLPACK = 2


class DevicePtr:
    """A place in a buffer, which is freed when its last pointer or view goes.

    `alloc` and `from_tensor` make one. It is safe from any thread. `stream=` is PyTorch's current
    stream by default.
    """

    def __init__(
        self, core: _native.DevicePtr, device: Device, lender: torch.Tensor | None = None
    ) -> None:
        if not isinstance(core, native().DevicePtr):
            raise TypeError("make a DevicePtr with DevicePtr.alloc() or DevicePtr.from_tensor()")
        self._core = core
        self._device = device
        self._lender = lender  # The tensor that `from_tensor` was given.
        self._exported = StreamUse(core, device, lender)  # For the CUDA array interface.

    @classmethod
    def alloc(
        cls, nbytes: int | str, device: DeviceLike = None, stream: StreamLike = None
    ) -> DevicePtr:
        """New memory from the pool that tensors use, for work on `stream`."""
        target = resolve(device)
        size, handle = target.positive_bytes_of(nbytes), handle_of(stream, target)
        return cls(native().DevicePtr.allocate(target.core, size, handle, None), target)

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> DevicePtr:
        """The bytes of a contiguous CUDA tensor, whose storage it keeps alive."""
        import torch

        if not isinstance(tensor, torch.Tensor) or not tensor.is_cuda:
            found = getattr(tensor, "device", type(tensor).__name__)
            raise WrongKindError(f"expected a tensor on a GPU, not {found}")
        require_plain_bytes(tensor)
        if tensor.nbytes == 0:
            raise InvalidSizeError("the tensor is empty")
        device = resolve(tensor.device)
        place = (tensor.data_ptr(), tensor.nbytes, device.current_stream())
        core = native().DevicePtr.borrow(device.core, *place, tensor.untyped_storage())
        return cls(core, device, tensor.detach())

    @property
    def device(self) -> int:
        """The device's ordinal."""
        return self._device.ordinal

    @property
    def ptr(self) -> int:
        return self._core.address

    @property
    def nbytes(self) -> int:
        """From this pointer to the end of the buffer."""
        return self._core.size

    @property
    def shared_count(self) -> int:
        """The pointers, views and queued copies that keep the buffer alive."""
        return self._core.shared_count()

    def offset_bytes(self, n: int) -> DevicePtr:
        """A pointer `n` bytes further on in the same buffer, or further back if it is negative."""
        if abs(operator.index(n)) >= 1 << 62:
            raise OutOfBoundsError(f"a step of {n} bytes leaves any buffer")
        return DevicePtr(self._core.moved_by(n), self._device, self._lender)

    def copy_linear_from_host(self, buffer: object, stream: StreamLike = None) -> None:
        """Copy all of `buffer` here, and wait. It may be bytes, an array or a CPU tensor."""
        self._core.copy_from_host(host_span(buffer), handle_of(stream, self._device), True)

    def copy_linear_to_host(self, buffer: object, stream: StreamLike = None) -> None:
        """Fill all of `buffer` from here, and wait."""
        span = host_span(buffer, writable=True)
        self._core.copy_to_host(span, handle_of(stream, self._device), True)

    def copy_linear_from_host_async(self, buffer: object, stream: StreamLike = None) -> None:
        """Queue the copy from pinned memory. Both ends stay alive until it is done."""
        self._core.copy_from_host(host_span(buffer), handle_of(stream, self._device), False)

    def copy_linear_to_host_async(self, buffer: object, stream: StreamLike = None) -> None:
        """Queue the copy to pinned memory. Both ends stay alive until it is done."""
        span = host_span(buffer, writable=True)
        self._core.copy_to_host(span, handle_of(stream, self._device), False)

    def copy_linear_from_device(
        self, other: DevicePtr, nbytes: int | str | None = None, stream: StreamLike = None
    ) -> None:
        """Queue a copy of `nbytes` from `other`: by default, all that it has."""
        if not isinstance(other, DevicePtr):
            raise TypeError(f"expected a DevicePtr, not {type(other).__name__}")
        size = self._device.positive_bytes_of(other.nbytes if nbytes is None else nbytes)
        streams = handle_of(stream, self._device), other._device.current_stream()
        self._core.copy_from_device(other._core, size, *streams)

    def as_tensor(
        self, dtype: views.DtypeLike = "uint8", shape: views.Shape = None
    ) -> torch.Tensor:
        """A tensor over these bytes, which keeps them alive. By default it covers all that fit."""
        return views.device_tensor(
            self._core, self._device, views.dtype_of(dtype), shape, self._lender
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return views.cuda_array_interface(self._exported, views.dtype_of("uint8"))

    def __dlpack__(self, **options: Any) -> Any:
        dtype = views.dtype_of("uint8")
        return views.device_capsule(self._core, self._device, dtype, options, self._lender)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA_IN_DLPACK, self.device

    def __copy__(self) -> DevicePtr:
        return self.offset_bytes(0)

    def __deepcopy__(self, memo: object) -> DevicePtr:
        return self.offset_bytes(0)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DevicePtr):
            return NotImplemented
        return self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        offset = self._core.offset
        place = f"{self.ptr - offset:#x} + {offset}"
        return f"<DevicePtr: {place} of {self.nbytes + offset} bytes, on {self._device}>"

    def _identity(self) -> tuple[object, ...]:
        return self._device, self.ptr, self._core.offset, self.nbytes
