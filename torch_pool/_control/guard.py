"""Budgets, recovery from running out, pressure and the watchdog."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch_pool._control.pressure import Listener, Listeners, Pressure
from torch_pool._core import nccl
from torch_pool._core.devices import Device, DeviceLike, resolve
from torch_pool._core.enabled import is_enabled
from torch_pool._core.settings import FOR_THE_PROCESS, parse_settings
from torch_pool._core.sizes import MIB, parse_duration, parse_limit
from torch_pool._loader.extension import native


@dataclass(frozen=True, kw_only=True)
class OomInfo:
    """A request that could not be met. `used` is the bytes that were live or pending."""

    requested: int
    budget: int | None
    used: int
    device_free: int


@dataclass(frozen=True, kw_only=True)
class GuardStats:
    """One device's guard at one moment. docs/statistics.md explains each field."""

    budget: int | None
    reserved_bytes: int
    headroom_bytes: int
    used_bytes: int
    held_bytes: int
    device_free_bytes: int
    pressure: Pressure
    oom_count: int
    hooks_run: int


class Registration:
    """A hook or listener. It stays until `remove()`, or the end of a `with` block."""

    def __init__(self, remove: Callable[[], None]) -> None:
        self._remove = remove

    def remove(self) -> None:
        self._remove()

    def __enter__(self) -> Registration:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class MemoryGuard:
    """Watches over one device's memory. `guard()` returns it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._core = device.core
        self._listeners = Listeners(device.core)

    def configure(self, **settings: object) -> None:
        """Change settings, as `enable()` does, for this device alone."""
        self._configure(settings)

    def _configure(self, settings: dict[str, object]) -> None:
        parsed = parse_settings(settings)
        for name in filter(parsed.__contains__, FOR_THE_PROCESS):
            raise ValueError(f"{name} covers every device; pass that setting to enable()")
        self._device.warn_unless_enabled("tensors are not covered by these settings", stacklevel=3)
        if is_enabled() and not self._device.is_simulated:
            parsed = nccl.registration.make_safe(parsed)
        self._device.configure(parsed)

    @property
    def budget(self) -> int | None:
        """The cap on the bytes held, or None. It is PyTorch's memory fraction, in bytes."""
        return self._core.budget()

    @budget.setter
    def budget(self, size: int | str | None) -> None:
        self._configure({"budget": size})

    @property
    def last_oom(self) -> OomInfo | None:
        """The latest allocation that ended in an error."""
        fields = self._core.last_oom()
        return None if fields is None else OomInfo(**fields)

    @property
    def pressure(self) -> Pressure:
        return self.stats().pressure

    def stats(self) -> GuardStats:
        account = self._core.account()
        fields: dict[str, Any] = {**account, "pressure": Pressure(account["pressure"])}
        return GuardStats(**fields)

    def empty_cache(self) -> None:
        """Give this device's idle memory back, except what is reserved."""
        self._core.trim(self._device.current_stream())

    def release_reservation(self) -> None:
        """End every reservation on this device, that of the `reserve` setting too."""
        self._core.release(None, self._device.current_stream())

    def add_hook(
        self,
        fn: Callable[[], object],
        name: str | None = None,
        priority: int = 0,
        estimated_bytes: int | str = 0,
        overhead_bytes: int | str = 0,
    ) -> Registration:
        """Call `fn()` when a request cannot be met, before the `on_oom` policy.

        Hooks run until the request fits: the highest `priority` first and, among equals, the
        largest `estimated_bytes`. One is skipped unless `overhead_bytes` are free for its own use.

        A hook runs inside an operator, on whichever thread allocates, so it may only drop
        references that it owns. An exception in it becomes a warning.
        """
        _require_callable(fn)
        if not -(1 << 31) <= operator.index(priority) < 1 << 31:
            raise ValueError(f"the priority {priority} does not fit in 32 bits")
        self._device.warn_unless_enabled("tensors are not covered by this hook", stacklevel=2)
        label = name or getattr(fn, "__name__", repr(fn))

        def run() -> None:
            try:
                fn()
            except Exception as error:
                warnings.warn(f"the out-of-memory hook {label!r} raised {error!r}", stacklevel=1)

        sizes = map(self._device.bytes_of, (estimated_bytes, overhead_bytes))
        hook = native().OomHook(run, priority, *sizes)
        self._core.add_hook(hook)
        return Registration(lambda: self._core.remove_hook(hook))

    @contextmanager
    def protect(
        self, save: Callable[[], object], set_aside: int | str | None = None
    ) -> Iterator[None]:
        """Under `on_oom=checkpoint_and_fail`, call `save()` if the block runs out, then raise.

        `set_aside` is kept from the block and freed for `save`. By default it is 256 MiB, or a
        sixteenth of the limit if that is less. An error inside `optimizer.step()` leaves the
        weights half updated, and that is what `save` would see.
        """
        import torch

        _require_callable(save)
        if self._core.policy() != native().OomPolicy.checkpoint_and_fail:
            warnings.warn("protect() does nothing unless on_oom=checkpoint_and_fail", stacklevel=3)
            yield
            return
        if set_aside is None:
            set_aside = min(256 * MIB, (self.budget or self._core.capacity) // 16)
        spare = native().MemoryManager(self._core)
        try:
            if size := self._device.bytes_of(set_aside):
                spare.allocate(size, self._device.current_stream())
            yield
        except torch.OutOfMemoryError:
            spare.close()
            save()
            raise
        finally:
            spare.close()

    def add_listener(self, fn: Listener) -> Registration:
        """Call `fn(pressure)` at each change, in order, on a thread of its own."""
        _require_callable(fn)
        return Registration(self._listeners.add(fn))

    def start_watchdog(self, threshold: int | str, interval: float | str = 0.1) -> None:
        """Every `interval` seconds, see whether the device has less than `threshold` free."""
        seconds = parse_duration(interval)
        if not 0 < seconds <= 86_400:
            raise ValueError(f"the interval must be more than zero and at most a day: {interval!r}")
        self._core.start_watchdog(parse_limit(threshold).of(self._core.capacity), seconds)

    def stop_watchdog(self) -> None:
        self._core.stop_watchdog()

    @property
    def paused(self) -> bool:
        """Whether the watchdog last saw less free memory than its threshold."""
        return self._core.is_paused()

    def wait_if_paused(self, timeout: float | str | None = None) -> bool:
        """Wait while `paused`. Returns False if `timeout` seconds pass first."""
        seconds = math.inf if timeout is None else parse_duration(timeout)
        return self._core.wait_if_paused(seconds)

    def __repr__(self) -> str:
        return f"<MemoryGuard of {self._device}>"


def guard(device: DeviceLike = None) -> MemoryGuard:
    """The guard of a device: by default, the current one."""
    target = resolve(device)
    if target.guard is None:
        target.guard = MemoryGuard(target)
    found: MemoryGuard = target.guard
    return found


def _require_callable(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"expected a function, not {fn!r}")
