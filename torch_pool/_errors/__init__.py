"""The errors of torch_pool's own calls. A tensor that does not fit raises PyTorch's instead.

The native module looks them up here by name. `OutOfMemoryError` and `BudgetExceeded` derive from a
class of PyTorch, which `import torch_pool` must not import, so they load at their first use. Write
`_errors.OutOfMemoryError` where it is raised, and do not import it by name.
"""

from typing import TYPE_CHECKING

from torch_pool._errors.base import (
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

__all__ = [
    "BudgetExceeded",
    "ClosedError",
    "DriverError",
    "Error",
    "InvalidPointerError",
    "InvalidSizeError",
    "MemoryBugError",
    "OutOfBoundsError",
    "OutOfMemoryError",
    "PauseError",
    "WrongKindError",
]

if TYPE_CHECKING:
    from torch_pool._errors.out_of_memory import BudgetExceeded, OutOfMemoryError
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from torch_pool._errors import out_of_memory

        return getattr(out_of_memory, name)
