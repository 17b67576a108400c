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


def _members(module: torch.nn.Module, name: str) -> list[Any]:
    """A module whose constructor failed may lack the table."""
    table = attributes_of(module).get(name, {})
    return [member for _, member in list(table.items()) if member is not None]


def _parts(root: torch.nn.Module) -> Iterator[torch.nn.Module]:
    seen, waiting = set(), [root]
    while waiting:
        if id(module := waiting.pop()) not in seen:
            seen.add(id(module))
            waiting += _members(module, "_modules")
            yield module


def models_among(modules: list[tuple[torch.nn.Module, Place]]) -> list[Model]:
    """The modules that are part of no other."""
    children = {id(child) for module, _ in modules for child in _members(module, "_modules")}
    models = [Model(module, place) for module, place in modules if id(module) not in children]
    for model in models:
        for part in _parts(model.root):
            members = (*_members(part, "_parameters"), *_members(part, "_buffers"))
            model.tensors += [each for each in members if not torch.nn.parameter.is_lazy(each)]
    return models
