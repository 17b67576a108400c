"""The `plot` command."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch_pool._cli import replay
from torch_pool._core.figures import drawing_to
from torch_pool._core.sizes import GIB, MIB, format_size
from torch_pool._tracing import jobs

if TYPE_CHECKING:
    from torch_pool import _native

LIVE, HELD, ON_HOST = "#0072b2", "#d55e00", "#009e73"
_COLOURS = {"live": LIVE, "pending": "#cc79a7", "free": "#f0b860", "no pages": "#e8e8e8"}
_ROWS = 16
# Unmapped addresses would fill the picture, so a gap is drawn at most this share of the bytes held.
_WIDEST_HOLE = 0.02
# A cap of more than so many times the memory in use would flatten the curves, so it is only named.
_HIGHEST_CAP = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    replay.add_job_arguments(parser)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help=".png, .svg or .pdf")


def run(arguments: argparse.Namespace) -> int:
    with drawing_to(arguments.output, 7.5) as figure:
        job = jobs.load(arguments.trace, arguments.device)
        result = replay.conditions_from(arguments, simulate=True).play(job, portrays=True)
        portrait = result.portrait
        timeline, addresses = figure.subplots(2, 1, height_ratios=(3, 2))
        _draw_timeline(timeline, job, result, portrait)
        _draw_addresses(addresses, portrait["blocks"], fits=result.out_of_memory is None)
    return 0


def _draw_timeline(
    axes: Any, job: jobs.Job, result: _native.ReplayResult, portrait: _native.Portrait
) -> None:
    events, live, held, on_host = zip((0, 0, 0, 0), *portrait["samples"], strict=True)
    highest = max(*live, *held, portrait["failed_request"])
    unit, name = (GIB, "GiB") if highest >= GIB else (MIB, "MiB")
    axes.fill_between(events, [size / unit for size in live], step="pre", color=LIVE, label="live")
    axes.step(events, [size / unit for size in held], color=HELD, label="held by torch_pool")
    if any(on_host):
        axes.step(events, [size / unit for size in on_host], color=ON_HOST, label="on the host")
    cap = portrait["cap"]
    level = [cap / unit] * 2 if cap <= _HIGHEST_CAP * highest else []
    ends = [0, max(events[-1], 1)][: len(level)]
    axes.plot(ends, level, ":", color="black", label=f"cap: {format_size(cap)}")
    if job.snapshot is not None:
        peak = job.snapshot["peak_reserved_bytes"] / unit
        axes.axhline(peak, color="black", linestyle="--", label="most held by the job")
    if steps := portrait["steps"]:
        # Many steps would hide the curves, so those get short ticks.
        height = 1 if len(steps) <= 60 else 0.03
        style = {"colors": "#888888", "linewidth": 0.6, "transform": axes.get_xaxis_transform()}
        axes.vlines(steps, 0, height, label="end of a step", **style)
    at = portrait["peak_event"] + 1
    if result.out_of_memory is None:
        verdict = f"{format_size(max(held))} held for {format_size(max(live))} live"
        axes.plot(at, highest / unit, "v", color="black", label="peak", clip_on=False, zorder=5)
    else:
        verdict = f"out of memory at {format_size(max(held))} held"
        request = portrait["failed_request"]
        span = [live[-1] / unit, (live[-1] + request) / unit]
        label = f"request that failed: {format_size(request)}"
        axes.plot([at, at], span, "-x", color="red", label=label, clip_on=False, zorder=5)
    title = f"{Path(job.name).name}: {verdict} (simulated)"
    axes.set_title(title, loc="left", parse_math=False)
    axes.set(xlabel="event", ylabel=name, xlim=(0, max(events[-1], at)), ylim=(0, None))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _laid_out(blocks: list[tuple[int, int, str]]) -> tuple[list[tuple[int, int, str]], int]:
    """The start, end and state of each bar to draw, and their total length.

    Positions count from zero, and neighbours in the same state become one bar.
    """
    widest = int(_WIDEST_HOLE * sum(size for _, size, _ in blocks))
    pieces: list[tuple[int, int, str]] = []
    at, previous_end = 0, blocks[0][0] if blocks else 0
    for address, size, state in blocks:
        for length, kind in ((min(address - previous_end, widest), "no pages"), (size, state)):
            if length == 0:
                continue
            start = pieces.pop()[0] if pieces and pieces[-1][2] == kind else at
            at += length
            pieces.append((start, at, kind))
        previous_end = address + size
    return pieces, at


def _draw_addresses(axes: Any, blocks: list[tuple[int, int, str]], fits: bool) -> None:
    from matplotlib.patches import Patch

    pieces, total = _laid_out(blocks)
    width = max(-(-total // _ROWS), 1)
    bars: dict[tuple[int, str], list[tuple[int, int]]] = {}
    for start, end, kind in pieces:
        for row in range(start // width, (end - 1) // width + 1):
            low, high = max(start, row * width), min(end, (row + 1) * width)
            bars.setdefault((row, kind), []).append((low - row * width, high - low))
    for (row, kind), spans in bars.items():
        axes.broken_barh(spans, (row, 0.85), facecolors=_COLOURS[kind], linewidth=0)
    moment = "at the peak" if fits else "when memory ran out"
    axes.set_title(f"Addresses {moment}, {format_size(width)} a row", loc="left")
    axes.set(xlim=(0, width), ylim=(_ROWS, 0))
    axes.set_axis_off()
    totals = {kind: sum(size for _, size, state in blocks if state == kind) for kind in _COLOURS}
    labels = {kind: f"{kind}: {format_size(size)}" for kind, size in totals.items() if size}
    labels["no pages"] = "no pages (long runs cut)"
    handles = [Patch(color=_COLOURS[kind], label=label) for kind, label in labels.items()]
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
