"""What `stream=` may be, and the streams that a `CudaContext` makes."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, TypeAlias

from torch_pool._core.devices import Device

if TYPE_CHECKING:
    import torch

    from torch_pool import _native

StreamLike: TypeAlias = "torch.cuda.Stream | CudaStream | int | None"


class CudaStream:
    """A stream from `CudaContext.create_stream`. On a GPU it is a `torch.cuda.Stream` too."""

    _core: _native.OwnedStream
    _owner: Device

    @property
    def handle(self) -> int:
        return self._core.handle()

    @property
    def priority(self) -> int:
        """As the driver has it. Lower runs first."""
        return self._core.priority()

    @property
    def non_blocking(self) -> bool:
        """Whether its work is free of the default stream's order."""
        return self._core.non_blocking()

    @property
    def destroyed(self) -> bool:
        return self._core.is_destroyed()

    def synchronize(self) -> None:
        self._core.synchronize()

    def destroy(self) -> None:
        """Give the stream up. Its queued work still runs, and frees that wait for it finish."""
        self._core.destroy()

    def __repr__(self) -> str:
        state = "destroyed" if self.destroyed else hex(self.handle)
        return f"<CudaStream: {state}, on {self._owner}>"


@functools.cache
def _gpu_stream_class() -> Any:
    import torch

    return type("CudaStream", (CudaStream, torch.cuda.ExternalStream), {"__module__": __name__})


def wrap_stream(device: Device, core: _native.OwnedStream) -> CudaStream:
    stream: CudaStream = (
        CudaStream() if device.is_simulated else _gpu_stream_class()(core.handle(), device.ordinal)
    )
    stream._core, stream._owner = core, device
    return stream


def handle_of(stream: StreamLike, device: Device) -> int:
    """None stands for PyTorch's current stream."""
    if stream is None:
        return device.current_stream()
    if isinstance(stream, int):
        if not 0 <= stream < 1 << 64:
            raise ValueError(f"{stream} is not the handle of a stream")
        return stream or device.core.null_stream()
    if isinstance(stream, CudaStream):
        if stream._owner is not device:
            raise ValueError(f"the stream is on {stream._owner}, not on this one, {device}")
        return stream.handle
    if not hasattr(stream, "cuda_stream"):
        raise TypeError(f"expected a torch.cuda.Stream or its handle, not {stream!r}")
    if stream.device.index != device.ordinal:
        raise ValueError(f"the stream is on {stream.device}, not on {device}")
    return int(stream.cuda_stream) or device.core.null_stream()
