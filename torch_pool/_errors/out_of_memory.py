"""The errors that `except torch.OutOfMemoryError` catches too."""

import torch

from torch_pool._errors.base import Error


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
