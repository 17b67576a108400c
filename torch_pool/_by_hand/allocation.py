"""Typed memory from a `MemoryPool` or a `CudaContext`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from torch_pool._by_hand import views
from torch_pool._by_hand.device_ptr import DevicePtr
from torch_pool._by_hand.host_span import HostMemoryOwner
from torch_pool._by_hand.stream_use import StreamUse
from torch_pool._by_hand.streams import StreamLike, handle_of
from torch_pool._core.devices import Device
from torch_pool._errors import ClosedError, InvalidPointerError, WrongKindError

if TYPE_CHECKING:
    import numpy
    import torch

    from torch_pool import _native

Kind = Literal["device", "host", "unified"]


class Allocation(HostMemoryOwner):
    """`count` elements of `dtype`. It is safe from any thread.

    Its memory is freed when it and all its views have gone. `deallocate()` lets go of it early.
    """

    def __init__(
        self,
        allocate: Callable[[int, int], _native.DevicePtr],
        device: Device,
        kind: Kind,
        count: int,
        dtype: views.DtypeLike,
        stream: StreamLike,
    ) -> None:
        self._dtype = views.dtype_of(dtype)
        self._nbytes = views.bytes_for(count, self._dtype)
        self._kind = kind
        self._device = device
        # Empty once freed. `list.pop` is atomic, so only one of two racing frees succeeds.
        self._cores = [allocate(self._nbytes, handle_of(stream, device))]
        self._exported: list[StreamUse] = []

    @property
    def ptr(self) -> int:
        return self._core().address

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def count(self) -> int:
        return self._nbytes // self._dtype.itemsize

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def kind(self) -> Kind:
        return self._kind

    @property
    def device(self) -> int:
        """The device's ordinal."""
        return self._device.ordinal

    def deallocate(self) -> None:
        """Let go of the memory. A view that still exists keeps it until that goes too."""
        try:
            self._cores.pop()
        except IndexError:
            raise InvalidPointerError("this allocation was freed already") from None

    def device_ptr(self) -> DevicePtr:
        """A pointer that shares the memory, for copies and offsets."""
        self._refuse("host", "a DevicePtr")
        return DevicePtr(self._core().moved_by(0), self._device)

    def as_tensor(self, shape: views.Shape = None) -> torch.Tensor:
        """A tensor over the memory: on the CPU for host memory, and otherwise on the GPU."""
        view = views.host_tensor if self._kind == "host" else views.device_tensor
        return view(self._core(), self._device, self._dtype, shape)

    def numpy(self, shape: views.Shape = None) -> numpy.typing.NDArray[Any]:
        """An array over host or unified memory."""
        self._refuse("device", "a NumPy array")
        return views.host_tensor(self._core(), self._device, self._dtype, shape).numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = self.numpy()
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._kind == "host":
            raise AttributeError("host memory has no __cuda_array_interface__")
        core = self._core()
        views.require_gpu(self._device)
        # A library that reads the interface keeps only this object alive, not a view. So keep a
        # reference here, which `deallocate` does not drop.
        if not self._exported:
            self._exported.append(StreamUse(core, self._device))
        return views.cuda_array_interface(self._exported[0], self._dtype)

    def __dlpack__(self, **options: Any) -> Any:
        if self._kind == "host":
            return self.as_tensor().__dlpack__(**options)
        return views.device_capsule(self._core(), self._device, self._dtype, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.as_tensor().__dlpack_device__()

    def __len__(self) -> int:
        return self.count

    def __enter__(self) -> Allocation:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cores.clear()

    def __repr__(self) -> str:
        place = f"at {self.ptr:#x}" if self._cores else "freed"
        return f"<Allocation: {self.count} of {self._dtype} in {self._kind} memory, {place}>"

    def _core(self) -> _native.DevicePtr:
        for core in self._cores:
            return core
        raise ClosedError("this allocation was freed")

    def _host_view(self) -> memoryview:
        self._refuse("device", "the host's end of a copy")
        return memoryview(self._core().moved_by(0))

    def _refuse(self, kind: Kind, use: str) -> None:
        if self._kind == kind:
            raise WrongKindError(f"{kind} memory cannot be {use}")
