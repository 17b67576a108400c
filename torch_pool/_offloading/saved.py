"""Finds the tensors that autograd has saved, and puts stand-ins in their places.

PyTorch's default saved-tensor hooks would make `torch.func` raise, and would have to nest under the
user's own. So each new part of the graph is searched instead, and a tensor that has hooks already,
as under checkpointing, is left alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_pool._offloading.bus import Bus, Storage, address_of

_PREFIX = "_raw_saved_"
# A smaller tensor is not worth the time that its hooks take.
SMALLEST = 1 << 20


def nodes_of(output: object) -> list[Any]:
    """The graph's nodes that made a module's output."""
    if isinstance(output, torch.Tensor):
        return [] if (node := output.grad_fn) is None else [node]
    parts = output.values() if isinstance(output, dict) else output
    if not isinstance(output, dict | tuple | list):
        return []
    return [node for part in parts for node in nodes_of(part)]  # type: ignore[attr-defined]


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith(_PREFIX)]


class Search:
    """Goes over each node of one forward pass once. It keeps none of them alive."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._first = torch._C._autograd._get_sequence_nr()
        self._seen: set[int] = set()

    def new_behind(self, output: object) -> list[tuple[Any, Storage]]:
        """The saved tensors that are worth offloading, each with its storage, earliest first."""
        nodes, found = nodes_of(output), []
        while nodes:
            number = (node := nodes.pop())._sequence_nr()
            if number < self._first or number in self._seen:
                continue
            self._seen.add(number)
            nodes += [each for each, _ in node.next_functions if each is not None]
            for name in _saved_names(type(node)):  # type: ignore[arg-type]
                found += [(number, *each) for each in self._saved_as(node, name)]
        return [(slot, storage) for _, slot, storage in sorted(found, key=lambda each: each[0])]

    def _saved_as(self, node: Any, name: str) -> Iterator[tuple[Any, Storage]]:
        try:
            slots = getattr(node, name)
            for slot in slots if isinstance(slots, tuple) else (slots,):
                if slot.unpack_hook is not None:
                    continue
                storage = self._storage_of(slot.data)
                if storage is not None and _is_unchanged(slot.data, node, name):
                    yield slot, storage
        except RuntimeError:
            return  # A backward pass has freed it, or it was changed in place.

    def _storage_of(self, tensor: Any) -> Storage | None:
        storage = self._bus.storage_of(tensor)
        if storage is None or storage.nbytes() < SMALLEST:
            return None
        is_weight = torch.nn.Parameter in (type(tensor), type(tensor._base))
        is_special = tensor.is_conj() or tensor.is_neg() or tensor.is_nested or tensor.is_quantized
        if is_weight or is_special or not self._bus.pool.can_send(address_of(storage)):
            return None
        return storage


def _is_unchanged(tensor: torch.Tensor, node: Any, name: str) -> bool:
    """Hooks end PyTorch's own check for changes in place, so it has its say now, and may raise."""
    if tensor._version == 0:
        return True
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return False  # Asking a custom function could clear what it has saved.
    getattr(node, name.replace(_PREFIX, "_saved_"))
    return True


class StandIn:
    """All that is needed to make a saved tensor again, but its memory."""

    __slots__ = ("_bus", "_fetch", "_layout", "_version", "_witness")

    def __init__(self, bus: Bus, fetch: Callable[[], Storage], tensor: torch.Tensor) -> None:
        self._bus, self._fetch = bus, fetch
        self._layout = (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
        self._version = tensor._version
        # It shares the tensor's count of changes in place, and none of its memory.
        self._witness = tensor.detach()
        self._witness.data = tensor.new_empty(0)

    def tensor(self) -> torch.Tensor:
        if (version := self._witness._version) != self._version:
            dtype, _, shape, _ = self._layout
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an"
                f" inplace operation: [{dtype} {list(shape)}] is at version {version}; expected"
                f" version {self._version} instead."
            )
        return self._bus.view(self._fetch(), *self._layout)
