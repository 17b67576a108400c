"""What the host's end of a copy may be."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, Any

from torch_pool._errors import WrongKindError
from torch_pool._loader.extension import native

if TYPE_CHECKING:
    import torch

    from torch_pool import _native


class HostMemoryOwner(abc.ABC):
    """An object of torch_pool's whose bytes a copy may read or write from the host."""

    @abc.abstractmethod
    def _host_view(self) -> memoryview:
        """A view that keeps the bytes alive."""


def require_plain_bytes(tensor: torch.Tensor) -> None:
    import torch

    if tensor.layout != torch.strided or not tensor.is_contiguous():
        raise WrongKindError("the tensor is not contiguous")
    if tensor.is_conj() or tensor.is_neg():
        raise WrongKindError("the tensor's bytes are not its values; resolve its conj or neg bit")


def host_span(buffer: Any, writable: bool = False) -> _native.HostSpan:
    import torch

    if isinstance(buffer, HostMemoryOwner):
        buffer = buffer._host_view()
    if isinstance(buffer, torch.Tensor):
        if buffer.device.type != "cpu":
            raise WrongKindError(f"expected host memory, not a tensor on {buffer.device}")
        require_plain_bytes(buffer)
        return native().HostSpan(buffer.data_ptr(), buffer.nbytes, buffer.untyped_storage())
    try:
        view = memoryview(buffer)
    except TypeError:
        kind = type(buffer).__name__
        raise WrongKindError(f"expected bytes, an array or a CPU tensor, not {kind}") from None
    if not view.c_contiguous or (writable and view.readonly):
        raise WrongKindError(
            f"the buffer is {'read-only' if view.c_contiguous else 'not contiguous'}"
        )
    return native().HostSpan(view)
