"""The job's optimizers, whose state is cold except during their steps."""

from __future__ import annotations

import contextlib
import weakref
from dataclasses import dataclass

import torch

from torch_pool._offloading.bus import Bus, Storage
from torch_pool._offloading.staging import Staged


@dataclass
class _Record:
    last_step: int = -1  # The number of the job's step in which it last stepped.
    rise: int | None = None  # What its own step allocates.


class Optimizers:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._known: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Record]
        self._known = weakref.WeakKeyDictionary()
        self._staged: list[Staged] = []
        self._is_measuring = False

    @property
    def busy(self) -> set[int]:
        """The storages that point at their copies."""
        return {each.storage._cdata for each in self._staged}

    def add(self, optimizer: torch.optim.Optimizer) -> _Record:
        return self._known.setdefault(optimizer, _Record())

    def stepped_since(self, step: int) -> list[torch.optim.Optimizer]:
        return [each for each, record in self._known.items() if record.last_step >= step]

    def all(self) -> list[torch.optim.Optimizer]:
        return list(self._known)

    def state_of(self, optimizers: list[torch.optim.Optimizer]) -> list[Storage]:
        entries = [entry for each in optimizers for entry in list(each.state.values())]
        tables = [entry for entry in entries if isinstance(entry, dict)]
        return self._bus.storages_of(value for table in tables for value in table.values())

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Bring as much state to the device as there is room for.

        That crosses the bus once each way, where the step's many kernels would each cross it. A
        fused step crosses it once anyway, and another library's may keep the addresses.
        """
        bus, rise = self._bus, self.add(optimizer).rise
        self.finish()
        bus.pool.take_rise()
        self._is_measuring = True
        is_fused = any(group.get("fused") for group in optimizer.param_groups)
        if rise is None or is_fused or not type(optimizer).__module__.startswith("torch.optim"):
            return
        if bus.pool.host_bytes() == 0:
            return
        storages, room = self.state_of([optimizer]), bus.spare() - rise
        with contextlib.suppress(torch.OutOfMemoryError):
            for storage, on_host in zip(storages, bus.on_host(storages), strict=True):
                if 2 * on_host > storage.nbytes() and storage.nbytes() <= room:
                    self._set_optional(bus.optional + storage.nbytes())
                    self._staged.append(Staged(bus, storage))
                    room -= storage.nbytes()
        for staged in self._staged:
            staged.enter()
        self._set_optional(sum(each.size for each in self._staged))

    def after_step(self, optimizer: torch.optim.Optimizer, step: int) -> int:
        """Returns the step of the job in which it stepped before."""
        record = self.add(optimizer)
        if self._is_measuring:
            record.rise = self._bus.pool.take_rise()
        self.finish()
        before, record.last_step = record.last_step, step
        return before

    def finish(self) -> None:
        """Also for a step that raised."""
        self._is_measuring = False
        if self._staged:
            while self._staged:
                self._staged.pop().leave(write_back=True)
            self._set_optional(0)

    def _set_optional(self, size: int) -> None:
        self._bus.optional = size
        self._bus.spare()
