"""A recorded step. What each block is follows from when it was made and when it was freed."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from torch_pool._explaining.explanation import Kind, Owner

if TYPE_CHECKING:
    from torch_pool import _native
    from torch_pool._peaks.sites import Site, Sites

Phase: TypeAlias = Literal["start", "forward", "backward", "optimizer", "no_grad"]
# So many bytes, from one moment until just before another.
Span: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True, kw_only=True)
class Moment:
    """Where a program was. A field is empty if it does not apply."""

    phase: Phase
    module: str = ""
    line: str = ""
    operator: str = ""
    optimizer: str = ""

    def __str__(self) -> str:
        when = {
            "start": "at the start of the block",
            "forward": "in the forward pass",
            "backward": "in the backward pass",
            "optimizer": f"in the step of {self.optimizer}",
            "no_grad": "with gradients off",
        }[self.phase]
        places = [("in", self.operator), ("of", self.module), ("at", self.line)]
        return ", ".join([when, *(f"{word} {place}" for word, place in places if place)])


@dataclass(slots=True, eq=False)
class Block:
    """It is live from the moment `born` until just before the moment `freed`."""

    size: int
    born: int
    freed: int
    made: Moment
    shape: tuple[int, ...]
    dtype: str
    maker: str
    in_operator: bool
    kind: Kind = "temporary"
    earlier: Owner | None = None  # Its owner, if it was live at the start.


class Step:
    """`earlier` has the owner of each block that was live at the start, in the log's order."""

    def __init__(self, log: _native.StepLog, sites: Sites, earlier: list[Owner]) -> None:
        self.live = log.live()
        self.parameter_shapes, self.vocabularies = sites.parameter_shapes, sites.vocabularies
        self._in_backward = log.in_backward()
        edges = itertools.pairwise([*self._in_backward, False])
        # The last moment of each backward pass.
        self.backward_ends = [at for at, (now, then) in enumerate(edges) if now and not then]
        calls, start = log.calls(), Moment(phase="start")
        moments = _moments_of(calls, list(sites.numbers))
        self.blocks: list[Block] = []
        for size, call, born, freed, shape, dtype, maker in log.allocations():
            made, name = (start, "") if call is None else (moments[call], calls[call][0])
            self.blocks.append(Block(size, born, freed, made, shape, dtype, maker, bool(name)))
        self.failed = self.blocks[-1] if log.has_failed() else None
        self.peak_at = self.failed.born if self.failed else self.live.index(max(self.live))
        at_peak = (each.made for each in reversed(self.blocks) if each.born == self.peak_at)
        self.moment = next(at_peak, start)
        for block, owner in zip(self.blocks, earlier, strict=False):
            block.kind, block.earlier = owner.kind, owner
        self.made = self.blocks[len(earlier) :]
        for block in self.made:
            block.kind = self._kind_of(block)

    def at_peak(self) -> list[Block]:
        return [each for each in self.blocks if each.born <= self.peak_at < each.freed]

    def over_time(self, spans: Iterable[Span]) -> list[int]:
        """Their bytes at each moment."""
        changes = [0] * (len(self.live) + 1)
        for start, end, size in spans:
            changes[start] += size
            changes[end] -= size
        return list(itertools.accumulate(changes[:-1]))

    def is_like_a_parameter(self, block: Block) -> bool:
        """So are its gradient, its copy under autocast, and what an optimizer makes for it."""
        return tuple(sorted(block.shape)) in self.parameter_shapes

    def backward_after(self, block: Block) -> int | None:
        """The last moment of the first backward pass that ends after it was made."""
        at = bisect.bisect_left(self.backward_ends, block.born)
        return self.backward_ends[at] if at < len(self.backward_ends) else None

    def _kind_of(self, block: Block) -> Kind:
        end, phase = self.backward_after(block), block.made.phase
        if block is self.failed:
            return "temporary"
        is_kept = block.freed == len(self.live)
        if is_kept and block.in_operator and not block.dtype:
            return "workspace"  # No operator has returned it.
        if phase == "backward":
            return "gradients" if end is not None and block.freed > end else "temporary"
        if phase == "optimizer":
            is_state = is_kept and (self.failed is None or block.made != self.moment)
            return "optimizer" if is_state else "temporary"
        if phase == "forward" and end is None:
            # No backward pass tells what was saved. What outlasts its own place in the code was.
            is_elsewhere = (block.made.module, block.made.line) != (
                self.moment.module,
                self.moment.line,
            )
            return "activations" if is_elsewhere and block.freed > self.peak_at else "temporary"
        if not is_kept and self._in_backward[block.freed]:
            return "activations"
        outlasts_backward = phase == "forward" and end is not None and block.freed > end
        return "variable" if outlasts_backward or (is_kept and not self.failed) else "temporary"


def _moments_of(calls: list[tuple[str, str, int, int, bool]], sites: list[Site]) -> list[Moment]:
    """One for each call. A node of the backward pass is placed where the forward pass made it."""
    forward = [(sequence, site) for _, node, sequence, site, _ in calls if not node]
    moments = []
    for name, node, sequence, number, needs_gradients in calls:
        site, operator = sites[number], name.removeprefix("aten::")
        phase: Phase = "forward" if needs_gradients else "no_grad"
        if site.optimizer and not needs_gradients:
            phase = "optimizer"
        elif node:
            phase, operator = "backward", node.rpartition("::")[2]
            at = bisect.bisect_right(forward, sequence, key=lambda each: each[0])
            # A module that is running is being recomputed, and is the better answer.
            if not site.module and at < len(forward):
                site = sites[forward[at][1]]
        optimizer = site.optimizer if phase == "optimizer" else ""
        moments.append(
            Moment(
                phase=phase,
                module=site.module,
                line=site.line,
                operator=operator,
                optimizer=optimizer,
            )
        )
    return moments
