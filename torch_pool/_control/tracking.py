"""The memory that one part of a program uses."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch_pool._core.devices import Device, DeviceLike, resolve
from torch_pool._core.enabled import require_enabled
from torch_pool._core.sizes import format_size


class TrackedScope:
    """The bytes live on a device, from every thread, since `track()` began.

    The figures follow the device while the block runs, and stand still after it.
    """

    def __init__(self, name: str, device: Device) -> None:
        self.name = name
        self._core = device.core
        self._id = self._core.open_scope()
        self._final: tuple[int, int, int] | None = None

    @property
    def current_bytes(self) -> int:
        return self._read()[1]

    @property
    def peak_bytes(self) -> int:
        return self._read()[2]

    @property
    def change_bytes(self) -> int:
        """The bytes live now, less those live at the start."""
        start, current, _ = self._read()
        return current - start

    def __repr__(self) -> str:
        start, current, peak = self._read()
        change = "-+"[current >= start] + format_size(abs(current - start))
        return f"<{self.name}: {change}, now {format_size(current)}, peak {format_size(peak)}>"

    def _read(self) -> tuple[int, int, int]:
        return self._final or self._core.read_scope(self._id)

    def _close(self) -> None:
        self._final = self._read()
        self._core.close_scope(self._id)


@contextmanager
def track(name: str = "scope", device: DeviceLike = None) -> Iterator[TrackedScope]:
    """Measure a block. Scopes nest, and leave PyTorch's own peaks alone."""
    target = resolve(device)
    if not target.is_simulated:
        require_enabled()
    scope = TrackedScope(name, target)
    try:
        yield scope
    finally:
        scope._close()
