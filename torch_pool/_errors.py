"""The errors of torch_pool's own calls. A tensor that does not fit raises PyTorch's instead."""

import torch


class Error(RuntimeError):
    """The base of the classes below."""


class OutOfMemoryError(Error, torch.OutOfMemoryError):
    """The device, a `MemoryPool` or the host is full. The fields are those of `OomInfo`."""

    def __init__(
        self,
        message: str,
        *,
        requested: int = 0,
        budget: int | None = None,
        used: int = 0,
        device_free: int = 0,
    ) -> None:
        super().__init__(message)
        self.requested = requested
        self.budget = budget
        self.used = used
        self.device_free = device_free


class BudgetExceeded(OutOfMemoryError):
    """The request would pass the budget."""


class InvalidSizeError(Error, ValueError):
    """A size is zero, negative or too large to be real."""


class InvalidPointerError(Error, ValueError):
    """A pointer is null, unknown or freed already."""


class OutOfBoundsError(Error, ValueError):
    """A copy, an offset or a view leaves its buffer."""


class WrongKindError(Error, TypeError):
    """Memory is not of the kind that the call needs: device, host, pinned or contiguous."""


class PauseError(Error):
    """A pause or resume cannot be done now, or the memory is paused."""


class ClosedError(Error):
    """An object was used after it was closed."""


class DriverError(Error):
    """A call into the CUDA driver failed. The message names it."""
