"""A CUDA allocator for PyTorch that moves idle pages to where they are needed."""

import typing as _typing

from torch_pool import _errors
from torch_pool._by_hand.allocation import Allocation
from torch_pool._by_hand.context import ContextFlags, CudaContext
from torch_pool._by_hand.cupy_allocator import cupy_allocator
from torch_pool._by_hand.device_ptr import DevicePtr
from torch_pool._by_hand.manager import MemoryManager
from torch_pool._by_hand.memory_pool import MemoryPool
from torch_pool._by_hand.streams import CudaStream
from torch_pool._control.guard import GuardStats, MemoryGuard, OomInfo, Registration, guard
from torch_pool._control.pausing import pause, region, resume, unspill
from torch_pool._control.pressure import Pressure
from torch_pool._control.reservation import MemoryReservation, reserve
from torch_pool._control.stats import Stats, stats, summary
from torch_pool._control.tracking import TrackedScope, track
from torch_pool._control.turns import turn
from torch_pool._core.devices import SimulatedDevice
from torch_pool._core.enabled import is_enabled
from torch_pool._errors import (
    ClosedError,
    DriverError,
    Error,
    InvalidPointerError,
    InvalidSizeError,
    MemoryBugError,
    OutOfBoundsError,
    PauseError,
    WrongKindError,
)
from torch_pool._explaining.explain import explain
from torch_pool._explaining.explanation import Explanation, Owner
from torch_pool._peaks.batches import largest_batch
from torch_pool._peaks.explain_peak import explain_peak
from torch_pool._peaks.peak import Peak
from torch_pool._peaks.remedies import Remedy
from torch_pool._peaks.step import Moment
from torch_pool._pytorch.enable import enable
from torch_pool._pytorch.enable import enable_from_environment as _enable_from_environment
from torch_pool._pytorch.library_path import library_path
from torch_pool._pytorch.plain_memory import plain_memory
from torch_pool._tracing.recording import mark_step

__version__ = "0.3.0"
__all__ = [
    "Allocation",
    "BudgetExceeded",
    "ClosedError",
    "ContextFlags",
    "CudaContext",
    "CudaStream",
    "DevicePtr",
    "DriverError",
    "Error",
    "Explanation",
    "GuardStats",
    "InvalidPointerError",
    "InvalidSizeError",
    "MemoryBugError",
    "MemoryGuard",
    "MemoryManager",
    "MemoryPool",
    "MemoryReservation",
    "Moment",
    "OomInfo",
    "OutOfBoundsError",
    "OutOfMemoryError",
    "Owner",
    "PauseError",
    "Peak",
    "Pressure",
    "Registration",
    "Remedy",
    "SimulatedDevice",
    "Stats",
    "TrackedScope",
    "WrongKindError",
    "cupy_allocator",
    "enable",
    "explain",
    "explain_peak",
    "guard",
    "is_enabled",
    "largest_batch",
    "library_path",
    "mark_step",
    "pause",
    "plain_memory",
    "region",
    "reserve",
    "resume",
    "stats",
    "summary",
    "track",
    "turn",
    "unspill",
]


def load_ipython_extension(shell: object) -> None:
    """`%load_ext torch_pool` is the same as `enable()`."""
    enable()


if _typing.TYPE_CHECKING:
    from torch_pool._errors import BudgetExceeded, OutOfMemoryError
else:

    def __getattr__(name: str) -> object:
        """The two errors that derive from PyTorch's, so that only their use imports PyTorch."""
        if name not in __all__:
            raise AttributeError(f"module 'torch_pool' has no attribute {name!r}")
        return getattr(_errors, name)


# `import torch` acts on TORCH_POOL too, but only if this package is installed and PyTorch's
# autoloading is on.
_enable_from_environment()
