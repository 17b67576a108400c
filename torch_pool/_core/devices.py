"""What `device=` may be, and the simulated device."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from torch_pool import _errors
from torch_pool._core.enabled import is_enabled
from torch_pool._core.gpus import gpu_count, missing_cuda
from torch_pool._core.settings import parse_settings, to_native
from torch_pool._core.sizes import TOO_LARGE, format_size, parse_limit, parse_size
from torch_pool._errors import InvalidSizeError
from torch_pool._loader.extension import native

if TYPE_CHECKING:
    import torch

    from torch_pool import _native

DeviceLike: TypeAlias = "int | str | torch.device | SimulatedDevice | None"


@dataclass(eq=False)
class Device:
    """One GPU or simulated device. There is one such object for each."""

    core: _native.Guard  # It owns the pool.
    ordinal: int = 0
    is_simulated: bool = False
    guard: Any = None  # Its `MemoryGuard`, from the first call of `guard()` on.

    def current_stream(self) -> int:
        return 0 if self.is_simulated else native().current_stream(self.ordinal)

    def configure(self, settings: Mapping[str, object]) -> None:
        """`settings` are parsed already."""
        self.core.configure(to_native(settings), self.current_stream())
        if "trace" in settings:
            self.core.trace_to(cast("str | None", settings["trace"]))

    def warn_unless_enabled(self, consequence: str, stacklevel: int) -> None:
        """For a call that is meant to affect tensors. A simulated device has none."""
        if not self.is_simulated and not is_enabled():
            warnings.warn(
                f"{consequence}, because torch_pool is not enabled; call torch_pool.enable() first",
                stacklevel=stacklevel + 1,
            )

    def bytes_of(self, size: object) -> int:
        return parse_size(size).of(self.core.capacity)

    def positive_bytes_of(self, size: object) -> int:
        if type(size) is int and 0 < size < TOO_LARGE:
            return size
        try:
            count = self.bytes_of(size)
        except ValueError as error:
            raise InvalidSizeError(str(error)) from None
        if count == 0:
            raise InvalidSizeError("the size must be more than zero")
        return count

    def positive_limit_of(self, size: object) -> int:
        """The same, but it refuses a number without a unit that is too small to be meant."""
        try:
            return self.positive_bytes_of(parse_limit(size).of(self.core.capacity))
        except ValueError as error:
            raise InvalidSizeError(str(error)) from None

    def __str__(self) -> str:
        return "a simulated device" if self.is_simulated else f"GPU {self.ordinal}"


class SimulatedDevice:
    """A device without a GPU, for testing. It runs the same pool, and costs hardly any RAM.

    Pass it as `device=`, and allocate on it with `MemoryManager`. Its streams are any integers, and
    finish their work at once. It takes the same settings as `enable()`. Those of one size that are
    made with `cooperate=True` are a single device, in all of this user's processes.
    """

    def __init__(self, capacity: int | str, **settings: object) -> None:
        size = parse_limit(capacity).bytes
        if size == 0:
            raise ValueError(f"a simulated device needs a size such as 16GiB, not {capacity!r}")
        parsed = parse_settings(settings)
        is_shared = parsed.get("cooperate")
        self._driver = native().shared_sim_driver(size) if is_shared else native().SimDriver(size)
        self._device = Device(self._driver.guard(), is_simulated=True)
        self._device.configure(parsed)

    @property
    def capacity(self) -> int:
        return self._device.core.capacity

    @property
    def free_bytes(self) -> int:
        """What another process could take now."""
        return self._driver.free_memory()

    @property
    def neighbour_bytes(self) -> int:
        """What an imagined other process holds. Setting it raises if too little is free."""
        return self._driver.neighbour()

    @neighbour_bytes.setter
    def neighbour_bytes(self, size: int | str) -> None:
        wanted = self._device.bytes_of(size)
        if not self._driver.set_neighbour(wanted):
            free = self.free_bytes
            raise _errors.OutOfMemoryError(
                f"the neighbour cannot hold {format_size(wanted)}: {format_size(free)} is free",
                requested=wanted,
                device_free=free,
            )

    def __repr__(self) -> str:
        return f"SimulatedDevice({format_size(self.capacity)!r})"


def resolve(device: DeviceLike) -> Device:
    if isinstance(device, SimulatedDevice):
        return device._device
    if type(device) is int and device in _GPUS:
        return _GPUS[device]
    if reason := missing_cuda():
        raise RuntimeError(f"{reason}. To go without a GPU, pass device=SimulatedDevice('16GiB').")
    return _gpu(index_of(device))


def index_of(device: int | str | torch.device | None) -> int:
    """None stands for the current device."""
    import torch

    if not isinstance(device, int):
        parsed = torch.device("cuda" if device is None else device)
        if parsed.type != "cuda":
            raise ValueError(f"torch_pool manages CUDA devices, not {parsed}")
        index: int | None = parsed.index
        if index is None:
            return torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        device = index
    if not 0 <= device < (count := gpu_count()):
        raise ValueError(f"there is no GPU {device}: this process sees {count}")
    return device


_GPUS: dict[int, Device] = {}


def _gpu(index: int) -> Device:
    return _GPUS.get(index) or _GPUS.setdefault(index, Device(native().guard(index), index))
