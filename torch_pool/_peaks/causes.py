"""Names the cause of a peak: the largest group of its blocks that a job can do without."""

import math
from collections import Counter
from dataclasses import dataclass

from torch_pool._explaining.explanation import WORTH_LEADING
from torch_pool._peaks.step import Block, Step

# A classifier with fewer classes than this is no language model.
_SMALLEST_VOCABULARY = 4096
_NEEDED = {
    "parameters": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "workspace": "workspaces of libraries",
}


@dataclass(frozen=True)
class Family:
    """Blocks that one change of the program does away with, wherever in the step they are."""

    name: str
    blocks: frozenset[Block]


@dataclass(frozen=True)
class Families:
    logits: Family
    scores: Family
    update: Family

    @classmethod
    def of(cls, step: Step) -> "Families":
        others = [each for each in step.made if each.shape and not step.is_like_a_parameter(each)]
        return cls(_logits(step, others), _scores(others), _update(step))


def _logits(step: Step, blocks: list[Block]) -> Family:
    of_losses = {each.shape[-1] for each in blocks if each.maker == "aten::_log_softmax"}
    words = max(of_losses | step.vocabularies, default=0)
    found = (each for each in blocks if each.shape[-1] == words >= _SMALLEST_VOCABULARY)
    return Family(f"logits over a vocabulary of {words:,}", frozenset(found))


def _scores(blocks: list[Block]) -> Family:
    """Fused attention makes no softmax of its own."""
    softmaxes = [each for each in blocks if each.maker == "aten::_softmax" and len(each.shape) > 2]
    if not softmaxes:
        return Family("", frozenset())
    sizes = {(each.shape[-2:], math.prod(each.shape)) for each in softmaxes}
    found = (each for each in blocks if (each.shape[-2:], math.prod(each.shape)) in sizes)
    largest = list(max(softmaxes, key=lambda each: each.size).shape)
    return Family(f"scores of attention that is not fused, of shape {largest}", frozenset(found))


def _update(step: Step) -> Family:
    found = [b for b in step.made if b.made.phase == "optimizer" and b.kind == "temporary"]
    is_foreach = any(each.made.operator.startswith("_foreach") for each in found)
    name = found[0].made.optimizer if found else ""
    return Family(f"temporaries of {name}'s {'foreach ' * is_foreach}step", frozenset(found))


def cause_of(step: Step, families: Families) -> tuple[str, int]:
    """Its name, and its bytes at the peak."""
    sizes: Counter[str] = Counter()
    avoidable: Counter[str] = Counter()
    for block in step.at_peak():
        family = next((each for each in vars(families).values() if block in each.blocks), None)
        name = family.name if family else _group_of(step, block)
        sizes[name] += block.size
        avoidable[name] += 0 if block.kind in _NEEDED else block.size
    if not sizes:
        return "memory that is not attributed", step.live[step.peak_at]
    name, size = avoidable.most_common(1)[0]
    return (name, size) if size >= WORTH_LEADING * sizes.total() else sizes.most_common(1)[0]


def _group_of(step: Step, block: Block) -> str:
    if block.earlier is not None:
        return str(block.earlier)
    if block is step.failed:
        return "one request that failed"
    if block.kind == "activations":
        if step.failed or step.backward_after(block) is not None:
            return "activations saved for the backward pass"
        return "activations saved for a backward pass that never came, as without torch.no_grad()"
    if block.kind in _NEEDED:
        return _NEEDED[block.kind]
    if block.made.phase == "no_grad" and block.made.module:
        return "temporaries of evaluation, which grow with its batch"
    if block.kind == "variable":
        return f"results kept from {block.made.line}"
    return f"temporaries of the {'backward' if block.made.phase == 'backward' else 'forward'} pass"
