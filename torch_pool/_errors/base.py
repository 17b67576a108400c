"""The errors that can be defined without importing PyTorch."""


class Error(RuntimeError):
    """The base of every error of torch_pool."""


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


class MemoryBugError(Error):
    """With `debug=on`: a kernel has written outside a tensor, or two streams race for memory."""


class ClosedError(Error):
    """An object was used after it was closed."""


class DriverError(Error):
    """A call into the CUDA driver failed. The message names it."""
