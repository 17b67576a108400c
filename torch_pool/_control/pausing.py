"""Moving memory between the device and the host while it keeps its addresses."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch_pool._core.devices import Device, DeviceLike, resolve
from torch_pool._core.sizes import format_size, parse_duration
from torch_pool._loader.extension import native


@contextmanager
def region(tag: str) -> Iterator[None]:
    """Put this thread's new tensors, and the graphs that it captures, in the region `tag`.

    `pause(tag)` and `resume(tag)` act on them. The innermost region wins.
    """
    if tag is None:
        raise TypeError("a region needs a tag, such as 'kv_cache'")
    before = native().exchange_region(_checked(tag))
    try:
        yield
    finally:
        native().exchange_region(before)


def pause(tag: str | None = None, *, keep: bool = True, device: DeviceLike = None) -> int:
    """Give the pages of a region, or all of them, back to the device. Returns how many bytes.

    Tensors keep their addresses. With `keep`, they can still be read and written, slowly. Without
    it, an operator that touches one before `resume` raises `PauseError`.

    Raises:
        PauseError: for an unknown tag, a second pause, a capture under way or a tensor that
            another process still holds.
        OutOfMemoryError: if the host has no room for the contents.
    """
    tag, target = _checked(tag), _target(device)
    released, unmovable = target.core.pause(tag, bool(keep), target.current_stream())
    if unmovable:
        warnings.warn(
            f"{format_size(unmovable)} stays on {target}: memory from plain_memory() or from a"
            " MemPool's own allocator cannot be paused",
            stacklevel=2,
        )
    return released


def resume(
    tag: str | None = None,
    *,
    free_host_memory: bool = False,
    timeout: float | str = 0,
    device: DeviceLike = None,
) -> int:
    """Bring a region back at the same addresses, or all that is paused. Returns how many bytes.

    It waits for room for up to `timeout` seconds. The host memory that held the contents is kept
    for the next pause, unless `free_host_memory`.

    Raises:
        OutOfMemoryError: if it does not fit. It stays paused, and may be tried again.
        PauseError: for an unknown tag, if it is not paused, or during a capture.
    """
    tag, target = _checked(tag), _target(device)
    taken = target.core.resume(tag, parse_duration(timeout), target.current_stream())
    if free_host_memory:
        target.core.release_pause_memory()
    return taken


def unspill(device: DeviceLike = None) -> int:
    """Move spilled and offloaded tensors back, as far as they fit. Returns how many bytes.

    It waits for the device. Other threads stand still while the pages change.
    """
    target = resolve(device)
    target.warn_unless_enabled("tensors are not covered by unspill()", stacklevel=2)
    return target.core.unspill(target.current_stream())


def _checked(tag: str | None) -> str | None:
    if tag is not None and not isinstance(tag, str):
        raise TypeError(f"a tag is a string such as 'kv_cache', not {tag!r}")
    return tag


def _target(device: DeviceLike) -> Device:
    target = resolve(device)
    target.warn_unless_enabled("tensors are neither paused nor resumed", stacklevel=3)
    return target
