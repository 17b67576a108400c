"""Chooses which weights and optimizer state are on the host, and has the pool put them there."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from torch_pool._offloading.bus import Bus, Storage, address_of
from torch_pool._offloading.models import Model, Models
from torch_pool._offloading.optimizers import Optimizers
from torch_pool._offloading.shield import others_are_busy

# Shares of the room. A smaller change of plan is not worth a wait for the device.
_TOLERANCE = 1 / 128
# The search for new models is slow, so it is repeated only once the job has grown by this much.
_NEWS = 1 / 16
# Cold bytes are counted anew once the need between steps has changed by about this much.
_ROUGHLY = 4 << 20


@dataclass
class Cold:
    """Storages in the order in which they leave the device."""

    idle: list[Storage]  # Nothing waits for these.
    state: list[Storage]  # Of the optimizers that step.
    running: list[Storage]  # Of the models that they train, or that run beside those.

    def all(self) -> list[Storage]:
        return [*self.idle, *self.state, *self.running]


class Placement:
    def __init__(
        self, bus: Bus, models: Models, optimizers: Optimizers, busy: Callable[[], set[int]]
    ) -> None:
        """`busy` gives the storages that must be left alone."""
        self._bus, self._models, self._optimizers, self._busy = bus, models, optimizers, busy
        self.changes = 0  # Counts the times that memory may have moved.
        self.seconds = 0.0  # Spent on that, since the step began.
        # While the job trains: its last step's number, and the models' time when that began.
        self.training_since: tuple[int, int] | None = None
        self.search_again()
        self._last_plan: tuple[int, object] = (0, None)

    def search_again(self) -> None:
        # The models' time at the last search, and the need that calls for the next.
        self._searched = (-1, 0.0)
        self._sizes: tuple[object, int, int] = (None, 0, 0)

    def cold(self) -> Cold:
        self._search()
        bus, optimizers = self._bus, self._optimizers
        step, time = self.training_since or (None, None)
        stepping = [] if step is None else optimizers.stepped_since(step)
        groups = [group for each in stepping for group in each.param_groups]
        trained = bus.storages_of(weight for group in groups for weight in group["params"])
        is_trained = {each._cdata for each in trained}
        idle = [
            optimizers.state_of(
                [each for each in optimizers.stepped_since() if each not in stepping]
            )
        ]
        running: list[list[Storage]] = []
        for model in self._models.ranked():
            storages = model.storages(bus)
            was_called = time is not None and model.was_called_after(time)
            # The calls of a compiled model may be hidden.
            is_used = was_called or any(each._cdata in is_trained for each in storages)
            (running if is_used else idle).append(storages)
        # What several have in common is as warm as the warmest of them.
        seen = self._busy()
        kinds = [
            self._unseen(each, seen) for each in (running, [optimizers.state_of(stepping)], idle)
        ]
        return Cold(*reversed(kinds))

    def cold_sizes(self) -> tuple[int, int]:
        """Those of `idle` and `state`. Listing them is slow, and one step is much like the last."""
        step, time = self.training_since or (0, 0)
        called = [each.was_called_after(time) for each in self._models.ranked()]
        stepping = list(map(id, self._optimizers.stepped_since(step)))
        need = self._bus.pool.need() // _ROUGHLY
        if self._sizes[0] != (key := (self._models.changes, called, stepping, need)):
            cold = self.cold()
            self._sizes = key, _size_of(cold.idle), _size_of(cold.state)
        return self._sizes[1:]

    @staticmethod
    def _unseen(groups: list[list[Storage]], seen: set[int]) -> list[Storage]:
        kept = []
        for group in reversed(groups):
            kept.append([each for each in group if each._cdata not in seen])
            seen |= {each._cdata for each in group}
        return [each for group in reversed(kept) for each in group]

    def _search(self) -> None:
        need = self._bus.pool.need() - self._bus.away - self._bus.sendable
        last_time, last_need = self._searched
        if self._models.time != last_time and need > last_need:
            self._searched = (self._models.time, need + _NEWS * self._bus.pool.measure_room())
            for optimizer in self._models.discover():
                self._optimizers.add(optimizer)

    def has_host_bytes(self, model: Model) -> bool:
        when = (self.changes, self._bus.pool.host_bytes())
        if model.checked[0] != when:
            model.checked = (
                when,
                when[1] > 0 and any(self._bus.on_host(model.storages(self._bus))),
            )
        return model.checked[1]

    def arrange(self, size: int) -> None:
        """Leave the coldest `size` bytes on the host, and bring the rest back."""
        pool = self._bus.pool
        on_host, (last_size, last_state) = pool.host_bytes(), self._last_plan
        is_near = abs(size - last_size) <= _TOLERANCE * pool.measure_room()
        is_same = is_near and bool(size) == bool(last_size) and last_state == self._state()
        if not is_same and (size or on_host):
            cold = self.cold().all() if size else []
            if self._swap(lambda: pool.arrange(_addresses(cold), size, self._bus.stream())) is None:
                return
            self._last_plan = (size, self._state())

    def _state(self) -> object:
        is_training = self.training_since is not None
        return self._bus.pool.host_bytes(), self._models.changes, is_training

    def demote(self, storages: list[Storage], size: int) -> int:
        """Returns the bytes moved."""
        bus = self._bus
        if sum(bus.on_host(storages)) >= _size_of(storages):
            return 0
        return self._swap(lambda: bus.pool.demote(_addresses(storages), size, bus.stream())) or 0

    def demote_any(self, size: int) -> int:
        return self._swap(lambda: self._bus.pool.demote_any(size, self._bus.stream())) or 0

    def _swap(self, move: Callable[[], int]) -> int | None:
        """None if this is no moment for it. The long wait for the device lets other threads run."""
        if others_are_busy() or not self._bus.pool.synchronize() or others_are_busy():
            return None
        start = time.perf_counter()
        moved = move()
        self.seconds += time.perf_counter() - start
        self.changes += 1
        self._bus.moved += moved
        self._bus.pool.shrink_to_budget(self._bus.stream())
        return moved


def _size_of(storages: list[Storage]) -> int:
    return sum(each.nbytes() for each in storages)


def _addresses(storages: list[Storage]) -> list[int]:
    return list(map(address_of, storages))
