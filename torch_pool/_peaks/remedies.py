"""What each common change to a job would save, found by taking its blocks out of the record."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from torch_pool._peaks.causes import Families
from torch_pool._peaks.step import Block, Span, Step

Name: TypeAlias = Literal[
    "chunked_loss",
    "fused_attention",
    "fused_optimizer",
    "checkpointing",
    "smaller_batch",
    "offload",
]

_CHUNKS = 16
# The outermost numbered module, such as `Llama.model.layers.3`.
_LAYER = re.compile(r".*?\.\d+(?=\.|$)")
_ADVICE: dict[Name, str] = {
    "chunked_loss": f"Compute the logits and the loss in {_CHUNKS} checkpointed chunks",
    "fused_attention": "Use a fused kernel of scaled_dot_product_attention",
    "fused_optimizer": "Pass fused=True to the optimizer",
    "checkpointing": "Use gradient checkpointing on each layer",
    "smaller_batch": "Halve the batch, with gradient accumulation if it is for training",
    "offload": "Set TORCH_POOL=offload=on, so that idle weights and optimizer state can leave",
}


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """A change to the job, and by how much it would lower the peak if it were the only one."""

    name: Name
    advice: str
    saved_bytes: int


def remedies_for(step: Step, families: Families) -> tuple[Remedy, ...]:
    """Those that save anything, best first. Offloading costs most time, so it comes last."""
    savings: dict[Name, Iterable[Span]] = {
        "chunked_loss": _shrunk(families.logits.blocks, 1 - 1 / _CHUNKS),
        "fused_attention": _shrunk(families.scores.blocks, 1),
        "fused_optimizer": _shrunk(families.update.blocks, 1),
        "checkpointing": _recomputed(step),
        "smaller_batch": _shrunk((each for each in step.made if _follows_batch(step, each)), 1 / 2),
    }
    sizes = {name: _saved_by(step, each) for name, each in savings.items()}
    ranked = sorted(sizes.items(), key=lambda item: -item[1])
    idle = _shrunk((each for each in step.blocks if _is_idle(step, each)), 1)
    return tuple(
        Remedy(name=name, advice=_ADVICE[name], saved_bytes=size)
        for name, size in [*ranked, ("offload", _saved_by(step, idle))]
        if size > 0
    )


def _saved_by(step: Step, savings: Iterable[Span]) -> int:
    """The new peak may be at another moment."""
    saved = step.over_time(savings)
    return max(step.live) - max(live - less for live, less in zip(step.live, saved, strict=True))


def _shrunk(blocks: Iterable[Block], share: float) -> Iterator[Span]:
    return ((each.born, each.freed, int(each.size * share)) for each in blocks)


def _follows_batch(step: Step, block: Block) -> bool:
    is_fixed = block.kind in ("gradients", "workspace") or block.made.phase == "optimizer"
    return not is_fixed and not step.is_like_a_parameter(block)


def _is_idle(step: Step, block: Block) -> bool:
    is_training = bool(step.backward_ends) or step.moment.phase == "forward"
    return block.kind == "optimizer" or (block.kind in ("parameters", "copy") and not is_training)


def _recomputed(step: Step) -> Iterator[Span]:
    """What a layer saved is gone from the end of its call until its part of the backward pass."""
    layers: dict[tuple[str, int | None], list[Block]] = defaultdict(list)
    for block in step.made:
        if block.kind == "activations" and (layer := _LAYER.match(block.made.module)):
            layers[layer[0], step.backward_after(block)].append(block)
    for *dropped, kept in layers.values():  # One stands for the input, which the checkpoint keeps.
        needed_at = min(each.freed for each in (*dropped, kept))
        yield from ((kept.born + 1, max(kept.born + 1, needed_at), each.size) for each in dropped)
