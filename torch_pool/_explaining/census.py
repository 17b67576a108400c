"""Giving each live tensor to one owner."""

import gc
from collections import Counter
from contextlib import closing
from types import FrameType
from typing import Any

import torch

from torch_pool._core.objects import instances_of
from torch_pool._explaining.explanation import Kind
from torch_pool._explaining.graphs import Graphs, gradients_of, node_of
from torch_pool._explaining.models import models_among
from torch_pool._explaining.places import Place
from torch_pool._explaining.roots import Roots
from torch_pool._explaining.tally import Tally
from torch_pool._explaining.walk import Found, Walk

_UNREACHABLE = Place("tensors that no variable reaches", trap="unreachable")
# The collector cannot see this cycle: a weight holds its gradient, whose graph holds the weight.
_IN_CYCLES = Place("weights that backward(create_graph=True) tied to their gradients", trap="cycle")


def tally_on(device: torch.device, frames: list[FrameType]) -> Tally:
    # The collector would run finalizers in mid-search, and go over the search's own lists often.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with torch._C.DisableTorchFunction():
            return _search(device, frames)
    finally:
        if was_collecting:
            gc.enable()


def _search(device: torch.device, frames: list[FrameType]) -> Tally:
    tensors = instances_of(torch.Tensor)
    roots = Roots(frames)
    with closing(Walk(roots.boundaries())) as walk:
        census = _Census(Tally(device), walk)
        for group in roots.in_order():
            census.count(walk.search(group))
            tensors = census.left_over(tensors)
            # The collector does not list the objects that `gc.freeze` has set aside.
            if not tensors and not gc.get_freeze_count():
                break
        in_cycles = [each for each in tensors if any(map(node_of, gradients_of([each])))]
        census.count(Found({_IN_CYCLES: in_cycles}))
        census.count(Found({_UNREACHABLE: tensors}))
        return census.tally


class _Census:
    """Models claim first, then optimizers, then variables, and last the graphs behind those."""

    def __init__(self, tally: Tally, walk: Walk) -> None:
        self.tally = tally
        self._walk = walk
        self._graphs = Graphs()
        self._originals: dict[tuple[object, ...], str] = {}
        self._met: set[int] = set()

    def count(self, found: Found) -> None:
        self._count_models(found)
        for place, kind in found.optimizers.items():
            self._claim(
                "optimizer", "the state of", place, found.tensors.get(place, []), f"of class {kind}"
            )
        # The loop's variable names the last entry of a list too. The list should have it.
        places = sorted(found.tensors.items(), key=lambda item: -len(item[1]))
        totals: Counter[str] = Counter()
        for place, tensors in places:
            totals[place.name] += len(tensors)
            self._met.update(map(id, tensors))
        for place, tensors in places:
            self._claim("variable", "", place, tensors, place.describe(totals[place.name]))
        for place, tensors in places:
            kept = self._kept_behind(tensors)
            detail = place.describe(totals[place.name])
            self._claim("graph", "the autograd graph behind", place, kept, detail)
            self._count_gradients(place, gradients_of(tensors))

    def left_over(self, tensors: list[Any]) -> list[Any]:
        """Those that might still bring an owner some bytes."""
        unmet = (tensor for tensor in tensors if id(tensor) not in self._met)
        return [each for each in unmet if node_of(each) or not self.tally.has_all([each])]

    def _count_models(self, found: Found) -> None:
        models = [(model, gradients_of(model.tensors)) for model in models_among(found.modules)]
        # Of two that are alike, the one that is being trained is the original.
        for model, gradients in sorted(models, key=lambda pair: not pair[1]):
            name, kind = model.place.name, type(model.root).__name__
            original = self._originals.setdefault(model.likeness(), name)
            if original == name:
                self._claim(
                    "parameters",
                    "the parameters of",
                    model.place,
                    model.tensors,
                    f"of class {kind}",
                )
            else:
                detail = f"a second {kind} like {original}"
                self._claim("copy", "the parameters of", model.place, model.tensors, detail)
            self._count_gradients(model.place, gradients)

    def _count_gradients(self, place: Place, gradients: list[Any]) -> None:
        self._claim("gradients", "the gradients of", place, gradients)
        what = "the autograd graph that create_graph=True left behind the gradients of"
        self._claim("cycle", what, place, self._kept_behind(gradients))

    def _claim(
        self, kind: Kind, what: str, place: Place, tensors: list[Any], detail: str = ""
    ) -> None:
        if place.trap:
            self.tally.claim(place.trap, place.name, tensors)
        else:
            self.tally.claim(kind, f"{what} {place.name}".lstrip(), tensors, detail)

    def _kept_behind(self, tensors: list[Any]) -> list[Any]:
        """What their graphs keep. That may have graphs of its own, as a checkpoint's inputs do."""
        place, kept = Place("", container="list"), []
        while tensors:
            found = self._walk.search((each, place) for each in self._graphs.kept_behind(tensors))
            tensors = [tensor for group in found.tensors.values() for tensor in group]
            kept += tensors
        self._met.update(map(id, kept))
        return kept
