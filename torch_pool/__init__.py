"""A CUDA allocator for PyTorch that moves idle pages to where they are needed."""

import typing as _typing

from torch_pool._devices import SimulatedDevice
from torch_pool._enable import enable, is_enabled
from torch_pool._enable import enable_from_environment as _enable_from_environment
from torch_pool._guard import GuardStats, MemoryGuard, OomInfo, Registration, guard
from torch_pool._manager import MemoryManager
from torch_pool._pressure import Pressure
from torch_pool._reservation import MemoryReservation, reserve
from torch_pool._scopes import plain_memory
from torch_pool._stats import Stats, stats, summary
from torch_pool._tracking import TrackedScope, track

__version__ = "0.1.0"
__all__ = [
    "BudgetExceeded",
    "ClosedError",
    "DriverError",
    "Error",
    "GuardStats",
    "InvalidPointerError",
    "InvalidSizeError",
    "MemoryGuard",
    "MemoryManager",
    "MemoryReservation",
    "OomInfo",
    "OutOfMemoryError",
    "Pressure",
    "Registration",
    "SimulatedDevice",
    "Stats",
    "TrackedScope",
    "enable",
    "guard",
    "is_enabled",
    "plain_memory",
    "reserve",
    "stats",
    "summary",
    "track",
]

if _typing.TYPE_CHECKING:
    from torch_pool._errors import (
        BudgetExceeded,
        ClosedError,
        DriverError,
        Error,
        InvalidPointerError,
        InvalidSizeError,
        OutOfMemoryError,
    )
else:

    def __getattr__(name: str) -> object:
        """The errors derive from PyTorch's, and importing this package must not import that."""
        if name not in __all__:
            raise AttributeError(f"module 'torch_pool' has no attribute {name!r}")
        from torch_pool import _errors

        return getattr(_errors, name)


# PyTorch's entry point does this too, but not from a checkout or with autoloading turned off.
_enable_from_environment()
