"""Following references from variables to tensors, without running any of the program's code."""

import gc
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch._C._autograd import SavedTensor
from torch.utils.checkpoint import _CheckpointFrame

from torch_pool._core.objects import referents_of
from torch_pool._explaining.places import Place
from torch_pool._explaining.roots import Root

_CONTAINERS = (list, tuple, dict, set, frozenset, deque, BaseException)
# Each module has a dozen tables for hooks, which are nearly always empty.
_TABLES = {id(dict), id(OrderedDict), id(set)}


@dataclass
class Found:
    """What one search met, nearest first. A tensor may be in several places."""

    tensors: dict[Place, list[Any]] = field(default_factory=dict)  # Bare storages too.
    modules: list[tuple[torch.nn.Module, Place]] = field(default_factory=list)
    # The place of each optimizer's state, and the name of its class.
    optimizers: dict[Place, str] = field(default_factory=dict)


def attributes_of(item: object) -> dict[str, Any]:
    """Unlike `vars`, it runs no property and no `__getattribute__` of the object's class."""
    for base in type(item).__mro__:
        getter = base.__dict__.get("__dict__")
        if isinstance(getter, GetSetDescriptorType | MemberDescriptorType):
            attributes = getter.__get__(item)
            return attributes if type(attributes) is dict else {}
    return {}


def _slots_of(item: object) -> Iterator[tuple[str, object]]:
    for base in type(item).__mro__:
        if "__slots__" not in base.__dict__:
            continue
        for name, getter in list(base.__dict__.items()):
            if isinstance(getter, MemberDescriptorType):
                try:
                    yield name, getter.__get__(item)
                except AttributeError:
                    continue  # It has no value yet.


class Walk:
    """A breadth-first search, so that each object gets its shortest name. It enters each once."""

    def __init__(self, boundaries: Iterable[object]) -> None:
        # The values keep the objects alive, so that no id is used again during the search.
        self._seen: dict[int, object] = {id(each): each for each in boundaries}
        self._visitors: dict[int, Callable[[Any, Place], None]] = {}
        self._queue: deque[Root] = deque()
        self._found = Found()

    def search(self, roots: Iterable[Root]) -> Found:
        self._found, queue, visitors = Found(), self._queue, self._visitors
        queue.extend(roots)
        while queue:
            item, place = queue.popleft()
            kind = type(item)
            visit = visitors.get(id(kind)) or visitors.setdefault(id(kind), self._visitor(kind))
            visit(item, place)
        found, self._found = self._found, Found()
        return found

    def close(self) -> None:
        """Let go of everything now. The visitors form a cycle, which only the collector ends."""
        self._seen.clear()
        self._visitors.clear()

    def _visitor(self, kind: type) -> Callable[[Any, Place], None]:
        if kind is torch.Tensor:
            return self._tensor
        visitors: list[tuple[Any, Callable[[Any, Place], None]]] = [
            ((torch.Tensor, torch.UntypedStorage), self._subclass),
            (torch.nn.Module, self._module),
            (torch.optim.Optimizer, self._optimizer),
            (_CheckpointFrame, self._checkpoint),
            (_CONTAINERS, self._container),
            (FunctionType, self._function),
            (ModuleType, lambda item, place: None),
            (type, self._class),
        ]
        return next((visit for base, visit in visitors if issubclass(kind, base)), self._object)

    def _enter(self, item: object) -> bool:
        if id(item) in self._seen:
            return False
        self._seen[id(item)] = item
        return True

    def _follow(self, item: object, place: Place) -> None:
        """Queue all that `item` refers to, under one name."""
        seen, queue = self._seen, self._queue
        for each in referents_of(item):
            if id(each) not in seen:
                queue.append((each, place))

    def _follow_named(self, named: Iterable[tuple[object, object]], place: Place) -> None:
        for name, value in list(named):
            if gc.is_tracked(value) and (id(type(value)) not in _TABLES or value):
                has_name = type(name) is str and not place.is_closed
                self._queue.append((value, place.attribute(str(name)) if has_name else place))

    def _tensor(self, item: object, place: Place) -> None:
        self._found.tensors.setdefault(place, []).append(item)

    def _subclass(self, item: object, place: Place) -> None:
        """It may keep its data in other tensors."""
        self._tensor(item, place)
        if (type(item) is not torch.nn.Parameter or vars(item)) and self._enter(item):
            inner = [*attributes_of(item).values(), *(value for _, value in _slots_of(item))]
            self._queue.extend((each, place) for each in inner if gc.is_tracked(each))

    def _container(self, item: object, place: Place) -> None:
        if self._enter(item):
            self._follow(item, place if place.is_closed else place.as_container(type(item)))

    def _object(self, item: object, place: Place) -> None:
        if not gc.is_tracked(item) or not self._enter(item):
            return
        if not place.is_closed:
            attributes = attributes_of(item)
            if self._enter(attributes):
                self._follow_named(attributes.items(), place)
            self._follow_named(_slots_of(item), place)
        self._follow(item, place)

    def _module(self, item: torch.nn.Module, place: Place) -> None:
        if id(item) in self._seen:
            return
        self._found.modules.append((item, place))
        if (children := attributes_of(item).get("_modules")) and self._enter(children):
            self._follow_named(children.items(), place)
        self._object(item, place)

    def _optimizer(self, item: torch.optim.Optimizer, place: Place) -> None:
        # Only the values are state. The keys are the parameters.
        if (state := attributes_of(item).get("state")) is not None and self._enter(state):
            own = replace(place, container="state")
            self._found.optimizers[own] = type(item).__name__
            self._queue.append((list(state.values()), own))
        self._object(item, place)

    def _checkpoint(self, item: object, place: Place) -> None:
        """Newer releases of PyTorch wrap its inputs in objects that the collector cannot enter.

        Such a wrapper is opened only here. One in a variable may have outlived its graph.
        """
        if id(item) in self._seen:
            return
        inputs = attributes_of(item).get("saved_args", ())
        wrapped: list[Any] = [each for each in inputs if type(each) is SavedTensor]
        self._queue.extend((each.data, place) for each in wrapped)
        self._object(item, place)

    def _function(self, item: FunctionType, place: Place) -> None:
        if not self._enter(item):
            return
        scope = f" in the closure of {item.__name__}()"
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            self._follow(cell, place if place.trap else Place(name, scope))
        for part in (item.__defaults__, item.__kwdefaults__):
            if part:
                self._queue.append((part, place))
        self._follow_named(item.__dict__.items(), place)

    def _class(self, item: type, place: Place) -> None:
        if self._enter(item):
            attributes = vars(type)["__dict__"].__get__(item)
            self._follow_named(attributes.items(), Place(vars(type)["__name__"].__get__(item)))
