"""A model's weights, grouped by the module that is running when they are used."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import torch

from torch_pool._offloading.bus import Bus
from torch_pool._offloading.staging import Watched

# They read a few rows of a large table, so that is best left where it is.
_TABLES = (torch.nn.Embedding, torch.nn.EmbeddingBag)


class Layer:
    """A module, with those inside it that are never called themselves."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._modules = [weakref.ref(module)]
        # Whether its last call touched its weights. Custom and compiled kernels do, even to read.
        self.touches_weights = False

    def include(self, modules: list[torch.nn.Module]) -> None:
        self._modules[1:] = map(weakref.ref, modules)

    def _alive(self) -> Iterator[torch.nn.Module]:
        return (module for each in self._modules if (module := each()) is not None)

    def weights(self) -> list[torch.Tensor]:
        tables = (each._parameters for each in self._alive() if not isinstance(each, _TABLES))
        return [weight for table in tables for weight in table.values() if weight is not None]


class Copies:
    """Those of one layer's weights that are on the host, on their way to the device or there."""

    def __init__(self, bus: Bus, layer: Layer, busy: set[int], most: int) -> None:
        """It leaves the `busy` storages alone, and all of them if they are more than `most`."""
        self.layer, self._stopwatch = layer, bus.stopwatch
        storages = [each for each in bus.storages_of(layer.weights()) if each._cdata not in busy]
        away = bus.not_all_here(storages)
        is_small = sum(each.nbytes() for each in away) <= most
        self.staged = [Watched(bus, each) for each in away] if is_small else []
        self.size = sum(each.size for each in self.staged)

    def is_touched(self) -> bool:
        """Whether the job may have written to any of the weights since they were copied."""
        return any(each.watch.is_touched() for each in self.staged)

    def _keep_spares(self) -> None:
        with contextlib.suppress(torch.OutOfMemoryError):
            for each in self.staged:
                each.keep_spare()
                self.size += each.size

    def enter(self) -> None:
        if not self.staged:
            return
        with self._stopwatch.waiting():
            if self.layer.touches_weights:
                self._keep_spares()
            for each in self.staged:
                each.enter()

    def leave(self) -> None:
        changed = self.staged  # In case Ctrl-C cuts the comparison short.
        try:
            self.layer.touches_weights = self.is_touched()
            changed = [each for each in self.staged if each.has_changed()]
        finally:
            for each in self.staged:
                each.leave(write_back=each in changed)
            if changed:
                with self._stopwatch.waiting():
                    for each in changed:
                        each.wait()


def group(model: torch.nn.Module, layers: dict[int, Layer], called: set[int] | None) -> None:
    """Give each module that is `called`, or every one, a layer under its `id`."""

    def silent_in(module: torch.nn.Module) -> list[torch.nn.Module]:
        children = [each for each in module.children() if not is_called(each)]
        return [*children, *(inner for each in children for inner in silent_in(each))]

    def is_called(module: torch.nn.Module) -> bool:
        return called is None or id(module) in called

    known = dict(layers)
    layers.clear()
    for module in filter(is_called, model.modules()):
        layer = known.get(id(module))
        if layer is None or next(layer._alive(), None) is not module:
            layer = Layer(module)
        layer.include(silent_in(module))
        if layer.weights():
            layers[id(module)] = layer
