"""The blocks that were live at the peak, added up into the rows of a table."""

import re
from collections import defaultdict
from dataclasses import replace

from torch_pool._explaining.explanation import UNATTRIBUTED, Owner
from torch_pool._peaks.step import Block, Step

# Numbered layers share a row.
_NUMBER = re.compile(r"\.\d+(?=\.|$)")


def owners_at_peak(step: Step) -> tuple[Owner, ...]:
    """Largest first."""
    rows: dict[Owner, list[Block]] = defaultdict(list)
    for block in step.at_peak():
        rows[block.earlier or _row_of(step, block)].append(block)
    owners = [_filled(row, blocks) for row, blocks in rows.items()]
    if (rest := step.live[step.peak_at] - sum(each.bytes for each in owners)) > 0:
        owners.append(replace(UNATTRIBUTED, bytes=rest))
    return tuple(sorted(owners, key=lambda each: -each.bytes))


def shape_of(block: Block) -> str:
    return f"{block.dtype.lower()} {list(block.shape)}" if block.dtype else ""


def _row_of(step: Step, block: Block) -> Owner:
    made = block.made
    place = f"`{_NUMBER.sub('[*]', made.module)}`" if made.module else made.line
    of_operator = f"of {made.operator}" if made.operator else "between operators"
    if block is step.failed:
        name = "the request that failed"
    elif block.kind == "workspace":
        name = "workspaces that libraries such as cuBLAS keep"
    elif block.kind == "gradients":
        name = "the gradients that this block made"
    elif made.phase == "optimizer":
        what = (
            "new state" if block.kind == "optimizer" else f"temporaries {of_operator} in the step"
        )
        name = f"{what} of {made.optimizer}"
    else:
        kinds = {"activations": "activations saved", "variable": "results kept"}
        what = kinds.get(block.kind, f"temporaries {of_operator}")
        name = f"{what} {'in' if made.module else 'at'} {place}" if place else what
    return Owner(kind=block.kind, name=name, bytes=0, tensors=0)


def _filled(row: Owner, blocks: list[Block]) -> Owner:
    size, shape = sum(each.size for each in blocks), shape_of(max(blocks, key=lambda b: b.size))
    is_alike = all(shape_of(each) == shape for each in blocks)
    detail = row.detail or (shape if is_alike or not shape else f"up to {shape}")
    return replace(row, bytes=size, tensors=len(blocks), detail=detail)
