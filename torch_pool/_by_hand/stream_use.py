"""Keeps a buffer from being reused while a view of it is at work on another stream."""

from __future__ import annotations

import sys
import weakref
from typing import TYPE_CHECKING

from torch_pool._core.devices import Device
from torch_pool._core.enabled import is_enabled

if TYPE_CHECKING:
    import torch

    from torch_pool import _native

# Handles up to this one name the legacy and the per-thread default streams.
_LAST_DEFAULT_HANDLE = 2
_HOLDER = "_torch_pool_stream_use"


class StreamUse:
    """The streams on which the views of one pointer are used. Those views keep this alive.

    `lender` is the tensor whose memory the pointer borrows, if it does. Its allocator frees that
    memory, whichever allocator it is, so that is the one to tell.
    """

    def __init__(
        self, core: _native.DevicePtr, device: Device, lender: torch.Tensor | None = None
    ) -> None:
        self.core = core
        self.device = device
        self._lender = lender
        self._foreign: set[int] = set()

    def attach_to(self, view: torch.Tensor) -> None:
        """Lets a pointer that borrows from `view` in turn find the memory's real owner."""
        setattr(view.untyped_storage(), _HOLDER, weakref.ref(self))

    def add_current_stream(self) -> None:
        self._add(self.device.current_stream())

    def add_dlpack_stream(self, handle: int | None) -> None:
        """`handle` is what the consumer passed to `__dlpack__`. With -1 it names no stream."""
        if handle == -1:
            self.add_likely_streams()
        elif handle is None or handle <= _LAST_DEFAULT_HANDLE:
            self._add(self.device.core.null_stream())
        elif handle != self.device.current_stream():
            stream = _cupy_stream(self.device)
            if getattr(stream, "ptr", None) == handle:
                self._add_foreign(handle, stream)
            elif self._lender is None or is_enabled():
                self._add(handle)
            else:
                self._add_foreign(handle, None)

    def add_likely_streams(self) -> None:
        """For a consumer that names no stream, as with the CUDA array interface.

        The default stream waits for every blocking stream, so it stands for all of Numba's.
        """
        self.add_current_stream()
        self._add(self.device.core.null_stream())
        stream = _cupy_stream(self.device)
        if (handle := getattr(stream, "ptr", 0)) > _LAST_DEFAULT_HANDLE:
            self._add_foreign(handle, stream)

    def _add(self, handle: int) -> None:
        """Tells the allocator. Ours, unlike the stock one, copes with a stream that is gone."""
        self.core.use_on(handle)
        if self._lender is None:
            return
        if holder := getattr(self._lender.untyped_storage(), _HOLDER, None):
            holder()._add(handle)
        else:
            self._lender.record_stream(_torch_stream(handle, self.device))

    def _add_foreign(self, handle: int, owner: object) -> None:
        """For another library's stream, which may be destroyed long before the memory is freed.

        So look at it when the views go instead, and until then keep the object that owns it.
        """
        if handle not in self._foreign:
            self._foreign.add(handle)
            weakref.finalize(self, _keep_for, self.core, handle, owner).atexit = False


def _keep_for(core: _native.DevicePtr, handle: int, owner: object) -> None:
    core.keep_for(handle)


def _torch_stream(handle: int, device: Device) -> torch.cuda.Stream:
    import torch

    if handle == 0:
        return torch.cuda.default_stream(device.ordinal)
    return torch.cuda.ExternalStream(handle, device.ordinal)


def _cupy_stream(device: Device) -> object:
    """CuPy's current stream, if CuPy is in use."""
    cuda = sys.modules.get("cupy.cuda")
    return None if cuda is None else cuda.get_current_stream(device.ordinal)
