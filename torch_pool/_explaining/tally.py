"""Counting each storage once, for the first owner that claims it."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from torch_pool._explaining.explanation import Kind, Owner

_BY_ROW, _BY_COLUMN = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: (*_BY_ROW, "values"),
    torch.sparse_bsr: (*_BY_ROW, "values"),
    torch.sparse_csc: (*_BY_COLUMN, "values"),
    torch.sparse_bsc: (*_BY_COLUMN, "values"),
}


class Tally:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._claimed: dict[int, tuple[torch.UntypedStorage, tuple[Kind, str]]] = {}  # By address.
        self._counted: dict[int, object] = {}  # Kept, so that no id is used again.
        self._owners: dict[tuple[Kind, str], Owner] = {}

    def claim(self, kind: Kind, name: str, tensors: Iterable[Any], detail: str = "") -> None:
        size = count = 0
        for tensor in tensors:
            if id(tensor) in self._counted:
                continue
            self._counted[id(tensor)] = tensor
            for address, storage in self._storages(tensor):
                if address not in self._claimed:
                    self._claimed[address] = storage, (kind, name)
                    size, count = size + storage.nbytes(), count + 1
        if size:
            known = self._owners.get((kind, name))
            known = known or Owner(kind=kind, name=name, bytes=0, tensors=0, detail=detail)
            self._owners[kind, name] = replace(
                known, bytes=known.bytes + size, tensors=known.tensors + count
            )

    def has_all(self, tensors: Iterable[Any]) -> bool:
        parts = (part for tensor in tensors for part in self._storages(tensor))
        return all(address in self._claimed for address, _ in parts)

    def unclaimed(self, blocks: Iterable[tuple[int, int]]) -> list[int]:
        """The sizes of those blocks, each from a start to an end, that hold no claimed storage."""
        claimed = sorted(self._claimed)
        return [
            end - start
            for start, end in blocks
            if bisect_left(claimed, start) == bisect_left(claimed, end)
        ]

    def owners(self) -> list[Owner]:
        return list(self._owners.values())

    def claims(self) -> list[tuple[torch.UntypedStorage, Owner]]:
        return [(storage, self._owners[key]) for storage, key in self._claimed.values()]

    def _storages(self, item: Any) -> Iterator[tuple[int, torch.UntypedStorage]]:
        """Each that has bytes on the device, with its address."""
        if item.device != self._device:
            return
        try:
            if type(item) is torch.UntypedStorage:
                item = torch.empty(0, dtype=torch.uint8, device=item.device).set_(item)
            if parts := _SPARSE_PARTS.get(item.layout):
                for part in parts:
                    yield from self._storages(getattr(item, part)())
                return
            # `data_ptr` would copy a tensor that is cloned lazily, and fetch an offloaded one.
            address = torch._C._data_address(item)  # type: ignore[attr-defined]
            storage = torch.Tensor.untyped_storage(item)
        except RuntimeError:
            return  # It has no storage of its own, as inside `torch.func`.
        if address and storage.nbytes():
            yield address, storage
