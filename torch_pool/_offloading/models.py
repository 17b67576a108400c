"""The job's models, from the coldest to the warmest."""

from __future__ import annotations

import weakref
from collections import deque

import torch

from torch_pool._core.objects import instances_of
from torch_pool._offloading.bus import Bus, Storage
from torch_pool._offloading.layers import Layer, group
from torch_pool._offloading.passes import Pass

# Swapping two models moves twice the bytes that one call from the host does, and waits for them. So
# a model takes another's place once it has been called this often while the other was not.
_CALLS_WORTH_A_SWAP = 3
# A forward pass is looked at about so many times.
_CHECKS = 64
_GOLDEN_RATIO = 0.618034


class Model:
    """A module that the job calls from outside any other, or that is part of no other."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = weakref.ref(module)
        self.layers: dict[int, Layer] = {}
        self.order: list[Layer] = []  # Of their latest calls.
        self.calls: deque[int] = deque(maxlen=_CALLS_WORTH_A_SWAP)  # The times of its own.
        self.run = self.last_run = 0  # Its calls in a row.
        self.last_pass = Pass()
        self.calls_per_check = max(1, sum(1 for _ in module.modules()) // _CHECKS)
        self.rise = 0  # Of the need, in its latest call.
        self.checked: tuple[object, bool] = (None, False)  # When, and whether any is on the host.
        self._called: set[int] | None = None

    def was_called_after(self, time: int) -> bool:
        return bool(self.calls) and self.calls[-1] > time

    def keep_pass(self, record: Pass) -> None:
        self.last_pass = record

    def prepare_layers(self, module: torch.nn.Module) -> None:
        if not self.layers:
            group(module, self.layers, self._called)
            self.order = list(self.layers.values())

    def note_sweep(self, called: set[int], order: list[Layer]) -> None:
        """`called` has the `id` of each module that ran."""
        self.order = order
        if (module := self.module()) is not None and not called <= (self._called or set()):
            self._called = called | (self._called or set())
            group(module, self.layers, self._called)

    def storages(self, bus: Bus) -> list[Storage]:
        """The coldest first. Any number of them from the start is spread evenly over the model, so
        that each is fetched while others are computed with."""
        if (module := self.module()) is None:
            return []
        layers = [list(each._parameters.values()) for each in module.modules() if each._parameters]
        # Nothing runs before the first layer, and buffers are never fetched.
        places = sorted(range(len(layers)), key=lambda place: -(place * _GOLDEN_RATIO % 1))
        weights = (weight for place in places for weight in layers[place])
        return bus.storages_of([*weights, *module.buffers()])


class Models:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._by_id: dict[int, Model] = {}
        self._ranked: list[Model] = []
        self._latest: Model | None = None
        self.time = 0  # Counts the calls.
        self.changes = 0  # To the ranking.

    def knows(self, module: torch.nn.Module) -> bool:
        model = self._by_id.get(id(module))
        return model is not None and model.module() is module

    def add(self, module: torch.nn.Module) -> Model | None:
        """None if it has no weights on the device."""
        if self.knows(module):
            return self._by_id[id(module)]
        if not any(self._bus.storage_of(each) is not None for each in module.parameters()):
            return None
        self._ranked = [each for each in self._ranked if each.module() is not None]
        self._by_id = {id(each.module()): each for each in self._ranked}
        model = self._by_id[id(module)] = Model(module)
        self._ranked.insert(0, model)
        self.changes += 1
        return model

    def discover(self) -> list[torch.optim.Optimizer]:
        """Add the models that no hook has seen. Returns the optimizers that it came across."""
        found = instances_of(torch.nn.Module, torch.optim.Optimizer)
        # One whose constructor has not run yet has no attributes.
        modules = [each for each in found if "_modules" in vars(each)]
        # The lists are copies, because another thread may be adding to a module.
        inner = {id(child) for each in modules for child in list(each._modules.values())}
        for module in modules:
            if id(module) not in inner:
                self.add(module)
        return [each for each in found if "param_groups" in vars(each)]

    def note_call(self, model: Model) -> None:
        self.time += 1
        model.calls.append(self.time)
        if self._latest is not model:
            model.last_run, model.run = model.run, 0
        self._latest = model
        model.run += 1
        since = model.calls[0] if len(model.calls) == _CALLS_WORTH_A_SWAP else 0
        if model.last_run >= _CALLS_WORTH_A_SWAP:
            since = self.time
        place = self._ranked.index(model)
        above = self._ranked[place + 1 :]
        passed = [each for each in above if not each.calls or each.calls[-1] < since]
        if passed:
            self._ranked[place:] = [*passed, model, *(each for each in above if each not in passed)]
            self.changes += 1

    def ranked(self) -> list[Model]:
        return list(self._ranked)
