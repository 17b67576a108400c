"""Types, shapes, and the views that other libraries get of a native pointer."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from torch_pool._by_hand.stream_use import StreamUse
from torch_pool._core.devices import Device
from torch_pool._core.sizes import TOO_LARGE
from torch_pool._errors import (
    InvalidPointerError,
    InvalidSizeError,
    OutOfBoundsError,
    WrongKindError,
)

if TYPE_CHECKING:
    import torch

    from torch_pool import _native

DtypeLike: TypeAlias = "torch.dtype | str | type | Any"  # `Any` stands for `numpy.dtype`.
Shape: TypeAlias = "int | Sequence[int] | None"


def dtype_of(dtype: DtypeLike) -> torch.dtype:
    """PyTorch's type for one of its own, one of NumPy's, or a name such as "float32"."""
    import torch

    if isinstance(dtype, torch.dtype):
        return dtype
    # Python's `float` and `int` mean 64 bits to NumPy and to PyTorch, unlike `torch.float`.
    name = {"float": "float64", "int": "int64", "complex": "complex128"}.get(
        getattr(dtype, "__name__", ""), getattr(dtype, "__name__", str(dtype))
    )
    found = getattr(torch, name, None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"{dtype!r} is not a type of element; use one such as torch.float32")
    return found


def bytes_for(count: int, dtype: torch.dtype) -> int:
    size = operator.index(count) * dtype.itemsize
    if size <= 0:
        raise InvalidSizeError(f"the count must be more than zero, not {count}")
    if size >= TOO_LARGE:
        raise InvalidSizeError(f"{count} elements of {dtype} are more than any device holds")
    return size


def cuda_array_interface(use: StreamUse, dtype: torch.dtype) -> dict[str, Any]:
    """The consumer keeps the object that gave it this, so that object must keep `use`."""
    require_gpu(use.device)
    use.add_likely_streams()
    return _describe(use.core, dtype)


def _describe(core: _native.DevicePtr, dtype: torch.dtype) -> dict[str, Any]:
    import torch

    kinds = {torch.bool: "b", torch.float16: "f", torch.float32: "f", torch.float64: "f"}
    if dtype.is_floating_point or dtype == torch.bool:
        kind = kinds.get(dtype, "V")
    else:
        kind = "c" if dtype.is_complex else "i" if dtype.is_signed else "u"
    return {
        "shape": (core.size // dtype.itemsize,),
        "typestr": f"{'|' if dtype.itemsize == 1 else '<'}{kind}{dtype.itemsize}",
        "data": (core.address if core.size else 0, False),
        "strides": None,
        "stream": core.stream or 1,  # The protocol's number for the default stream.
        "version": 3,
    }


class _TensorSource(StreamUse):
    """The object that a tensor is made from. The tensor keeps it, and so the buffer, alive."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return _describe(self.core, dtype_of("uint8")) | {"stream": None}

    def tensor(self, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
        import torch

        require_gpu(self.device)
        sizes = _checked_shape(self.core, dtype, shape)
        self.add_current_stream()
        raw = torch.as_tensor(self, device=f"cuda:{self.device.ordinal}")
        self.attach_to(raw)
        return _typed(raw, dtype, sizes)


def device_tensor(
    core: _native.DevicePtr,
    device: Device,
    dtype: torch.dtype,
    shape: Shape,
    lender: torch.Tensor | None = None,
) -> torch.Tensor:
    return _TensorSource(core.moved_by(0), device, lender).tensor(dtype, shape)


def device_capsule(
    core: _native.DevicePtr,
    device: Device,
    dtype: torch.dtype,
    options: dict[str, Any],
    lender: torch.Tensor | None = None,
) -> Any:
    """What `__dlpack__(**options)` returns. PyTorch checks the options, and orders the streams."""
    source = _TensorSource(core.moved_by(0), device, lender)
    capsule = source.tensor(dtype, None).__dlpack__(**options)
    source.add_dlpack_stream(options.get("stream"))
    return capsule


def host_tensor(
    core: _native.DevicePtr, device: Device, dtype: torch.dtype, shape: Shape
) -> torch.Tensor:
    import torch

    sizes = _checked_shape(core, dtype, shape)
    core.use_on(device.current_stream())
    return _typed(torch.frombuffer(memoryview(core.moved_by(0)), dtype=torch.uint8), dtype, sizes)


def _typed(raw: torch.Tensor, dtype: torch.dtype, sizes: tuple[int, ...]) -> torch.Tensor:
    return raw[: math.prod(sizes) * dtype.itemsize].view(dtype).view(sizes)


def _checked_shape(core: _native.DevicePtr, dtype: torch.dtype, shape: Shape) -> tuple[int, ...]:
    room = core.size // dtype.itemsize
    given = shape if isinstance(shape, Sequence) else [-1 if shape is None else shape]
    sizes = tuple(map(operator.index, given))
    if sizes.count(-1) == 1 and (others := -math.prod(sizes)) > 0:
        sizes = tuple(room // others if size == -1 else size for size in sizes)
    if any(size <= 0 for size in sizes):
        raise InvalidSizeError(f"the shape {sizes} has a size that is zero or negative")
    if math.prod(sizes) > room:
        raise OutOfBoundsError(f"{sizes} of {dtype} does not fit in {core.size} bytes")
    if core.address % dtype.itemsize:
        raise InvalidPointerError(f"{core.address:#x} is not aligned for {dtype}")
    return sizes


def require_gpu(device: Device) -> None:
    if device.is_simulated:
        raise WrongKindError("other libraries cannot view the memory of a simulated device")
