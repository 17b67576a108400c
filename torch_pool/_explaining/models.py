"""Which modules form a model, and which model is a copy of another."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_pool._explaining.places import Place
from torch_pool._explaining.walk import attributes_of


@dataclass
class Model:
    root: torch.nn.Module
    place: Place
    tensors: list[Any] = field(default_factory=list)  # Its parameters and buffers.

    def likeness(self) -> tuple[object, ...]:
        """Equal for a model and its copy."""
        return id(type(self.root)), *(tensor.shape for tensor in self.tensors)


def _members(attributes: dict[str, Any], name: str) -> list[Any]:
    """A module whose constructor failed may lack the table."""
    if not (table := attributes.get(name)):
        return []
    return [member for _, member in list(table.items()) if member is not None]


def _parts(root: torch.nn.Module) -> Iterator[dict[str, Any]]:
    """The attributes of each module in it."""
    seen, waiting = set(), [root]
    while waiting:
        if id(module := waiting.pop()) not in seen:
            seen.add(id(module))
            attributes = attributes_of(module)
            waiting += _members(attributes, "_modules")
            yield attributes


def models_among(modules: list[tuple[torch.nn.Module, Place]]) -> list[Model]:
    """The modules that are part of no other."""
    tables = (_members(attributes_of(module), "_modules") for module, _ in modules)
    children = {id(child) for table in tables for child in table}
    models = [Model(module, place) for module, place in modules if id(module) not in children]
    for model in models:
        for part in _parts(model.root):
            model.tensors += _members(part, "_parameters") + _members(part, "_buffers")
        model.tensors = [each for each in model.tensors if not torch.nn.parameter.is_lazy(each)]
    return models
