"""Draws a step's live bytes over time."""

import os

from torch_pool._core.figures import drawing_to
from torch_pool._core.sizes import GIB, MIB, format_size
from torch_pool._peaks.step import Step

# From the bottom up. Whatever else is live comes on top.
_BANDS = {
    "parameters": ("weights", "#0072b2"),
    "optimizer": ("optimizer state", "#56b4e9"),
    "gradients": ("gradients", "#009e73"),
    "activations": ("saved activations", "#e69f00"),
    "temporary": ("temporaries", "#d55e00"),
}


def draw(step: Step, path: str | os.PathLike[str]) -> None:
    bands = {
        band: step.over_time((b.born, b.freed, b.size) for b in step.blocks if b.kind == kind)
        for kind, band in _BANDS.items()
    }
    rest = [
        max(0, live - sum(parts)) for live, *parts in zip(step.live, *bands.values(), strict=True)
    ]
    bands = {
        key: sizes for key, sizes in (bands | {("other", "#bbbbbb"): rest}).items() if any(sizes)
    }
    peak = step.live[step.peak_at]
    unit, unit_name = (GIB, "GiB") if peak >= GIB else (MIB, "MiB")
    with drawing_to(path, 4.5) as figure:
        axes = figure.subplots()
        axes.set(xlabel="allocations and frees", ylabel=f"{unit_name} live")
        axes.set_title(f"The peak is {format_size(peak)}", loc="left")
        # A peak may last one moment, which is too narrow for its band to show.
        total = [size / unit for size in step.live]
        axes.plot(total, color="black", linewidth=0.4, drawstyle="steps-post")
        axes.plot(step.peak_at, peak / unit, "o", color="black")
        axes.margins(x=0)
        if bands:
            names, colours = zip(*bands, strict=True)
            heights = ([size / unit for size in sizes] for sizes in bands.values())
            axes.stackplot(
                range(len(step.live)), *heights, labels=names, colors=colours, step="post"
            )
            figure.legend(loc="outside right upper", reverse=True)
