"""A model's weights, grouped by the module that is running when they are used."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

import torch

from torch_pool._offloading.bus import Bus
from torch_pool._offloading.staging import Staged

# They read a few rows of a large table, so that is best left where it is.
_TABLES = (torch.nn.Embedding, torch.nn.EmbeddingBag)


def _version_of(weight: torch.Tensor) -> int:
    return 0 if weight.is_inference() else weight._version


class Layer:
    """A module, with those inside it that are never called themselves."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._modules = [weakref.ref(module)]
        self.is_checked = False  # Whether a use of its copies has been compared with the originals.
        # Its weights change without PyTorch's knowledge, as through `.data`.
        self.changes_unseen = False

    def include(self, modules: list[torch.nn.Module]) -> None:
        self._modules[1:] = map(weakref.ref, modules)

    def _alive(self) -> Iterator[torch.nn.Module]:
        return (module for each in self._modules if (module := each()) is not None)

    def weights(self) -> list[torch.Tensor]:
        tables = (each._parameters for each in self._alive() if not isinstance(each, _TABLES))
        return [weight for table in tables for weight in table.values() if weight is not None]

    def may_change(self) -> bool:
        """If so, its copies are made when it is called, and written back when it returns."""
        is_training = any(module.training for module in self._alive())
        return self.changes_unseen or (
            is_training and any(weight.requires_grad for weight in self.weights())
        )


class Copies:
    """Those of one layer's weights that are on the host, on their way to the device or there."""

    def __init__(self, bus: Bus, layer: Layer, busy: set[int], most: int) -> None:
        """It leaves the `busy` storages alone, and all of them if they are more than `most`."""
        self.layer, self._stopwatch = layer, bus.stopwatch
        self._weights = layer.weights()
        self._versions = list(map(_version_of, self._weights))
        storages = [each for each in bus.storages_of(self._weights) if each._cdata not in busy]
        away = bus.not_all_here(storages)
        is_small = sum(each.nbytes() for each in away) <= most
        self.staged = [Staged(bus, each) for each in away] if is_small else []
        self.size = sum(each.size for each in self.staged)

    def _has_changed(self) -> bool:
        return list(map(_version_of, self._weights)) != self._versions

    def _is_found_to_differ(self) -> bool:
        """Only the first use is compared, because that reads the weights over the bus again."""
        if self.layer.is_checked or self.layer.may_change():
            return False
        self.layer.changes_unseen = any(each.differs() for each in self.staged)
        return self.layer.changes_unseen

    def is_stale(self) -> bool:
        """For copies that were made ahead."""
        return self._has_changed() or self._is_found_to_differ()

    def enter(self) -> None:
        if self.staged:
            with self._stopwatch.waiting():
                for each in self.staged:
                    each.enter()

    def leave(self, is_sure_to_change: bool = False) -> None:
        write_back = True
        try:
            write_back = is_sure_to_change or self._has_changed() or self.layer.may_change()
            write_back = write_back or self._is_found_to_differ()
            self.layer.is_checked = self.layer.is_checked or bool(self.staged)
        except torch.OutOfMemoryError:
            write_back = True  # There was no room to compare them.
        finally:
            for each in self.staged:
                each.leave(write_back)
            if write_back and self.staged:
                with self._stopwatch.waiting():
                    for each in self.staged:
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
