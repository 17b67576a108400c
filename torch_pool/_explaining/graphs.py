"""What autograd keeps: gradients, and the tensors that graphs have saved for a backward pass."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch_pool._explaining.walk import attributes_of


def node_of(tensor: Any) -> Any:
    try:
        return getattr(tensor, "grad_fn", None)  # A bare storage has none.
    except RuntimeError:
        return None  # It is a view whose base was changed in a way that autograd forbids.


def gradients_of(tensors: Iterable[Any]) -> list[Any]:
    gradients = []
    for tensor in tensors:
        try:
            # Asking any other tensor gives a warning.
            if getattr(tensor, "is_leaf", False) or getattr(tensor, "retains_grad", False):
                gradients.append(tensor.grad)
        except RuntimeError:
            continue  # As in `node_of`.
    return [each for each in gradients if each is not None]


class Graphs:
    """Goes over each node once, however many tensors lead to it."""

    def __init__(self) -> None:
        self._seen: set[object] = {None}
        self._saved_names: dict[type, list[str]] = {}

    def kept_behind(self, tensors: Iterable[Any]) -> Iterator[object]:
        """The tensors that their graphs keep, and other objects that may lead to more."""
        nodes = list(map(node_of, tensors))
        while nodes:
            if (node := nodes.pop()) in self._seen:
                continue
            self._seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            yield from (each for each in self._saved_by(node) if each is not None)
            yield from list(attributes_of(node).values())  # What a custom function put on `ctx`.
            if type(node).__name__ == "AccumulateGrad":
                yield node.variable

    def _saved_by(self, node: Any) -> Iterator[object]:
        """Nothing is unpacked, since that could run a checkpoint again or copy to the GPU."""
        if (kind := type(node)) not in self._saved_names:
            self._saved_names[kind] = [name for name in dir(kind) if name.startswith("_raw_saved_")]
        for name in self._saved_names[kind]:
            try:
                saved = getattr(node, name)
            except RuntimeError:
                continue  # A backward pass has freed it.
            for each in saved if isinstance(saved, tuple) else (saved,):
                yield each.data
                yield each.unpack_hook
