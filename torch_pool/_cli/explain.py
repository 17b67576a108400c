"""The `explain` command."""

import argparse
import json
from typing import Any

from torch_pool._cli.snapshot_notes import about_snapshot
from torch_pool._cli.terminal import print_table
from torch_pool._core.sizes import format_size
from torch_pool._explaining.explanation import WORTH_LEADING
from torch_pool._explaining.source_lines import Share, SourceLines
from torch_pool._tracing import jobs
from torch_pool._tracing.snapshot_reader import Origin

_ROWS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("snapshot", metavar="SNAPSHOT", help="a PyTorch memory snapshot")
    parser.add_argument("--device", metavar="N", type=int, help="which GPU; by default the fullest")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    snapshot = jobs.load_snapshot(arguments.snapshot, arguments.device)
    lines = SourceLines(snapshot)
    at_peak, growing = lines.at_peak(), lines.growing()
    peak = sum(share.bytes for share in at_peak)
    if arguments.json:
        tables = {"at_peak": list(map(_fields, at_peak)), "growing": list(map(_fields, growing))}
        print(json.dumps({"peak_live_bytes": peak, **tables, "snapshot": snapshot.facts}))
        return 0
    print(_opening(peak, at_peak, growing), *about_snapshot(snapshot.facts), sep="\n")
    if at_peak and not any(share.origin.file for share in at_peak):
        print(
            "It has no Python stacks. Call torch.cuda.memory._record_memory_history() at the"
            " job's start to get them."
        )
    for title, shares in (("Live at the peak", at_peak), ("Keeps growing", growing)):
        if shares:
            print_table(title, ["size", "blocks", "allocated at"], _rows(shares))
    return 0


def _fields(share: Share) -> dict[str, Any]:
    return {**share.origin._asdict(), "bytes": share.bytes, "blocks": share.blocks}


def _opening(peak: int, at_peak: list[Share], growing: list[Share]) -> str:
    if not at_peak:
        return "Nothing was live."
    of_peak = f"of the {format_size(peak)} live at the peak"
    if growing and (lead := growing[0]).bytes >= WORTH_LEADING * peak:
        return f"{_name(lead.origin)} keeps growing: {format_size(lead.bytes)} {of_peak}."
    in_model = [share for share in at_peak if share.origin.in_model]
    if in_model and (size := sum(share.bytes for share in in_model)) >= WORTH_LEADING * peak:
        return (
            f"What a forward pass keeps, most at {_name(in_model[0].origin)}: {format_size(size)}"
            f" {of_peak}.\nUse a smaller batch or gradient checkpointing, and evaluate under"
            " torch.no_grad()."
        )
    lead = next((share for share in at_peak if share.origin.file), at_peak[0])
    return f"{_name(lead.origin)}: {format_size(lead.bytes)} {of_peak}."


def _name(origin: Origin) -> str:
    text = f"{origin.file}:{origin.line} in {origin.function}" if origin.file else origin.function
    # The names come from a file, and must not steer the terminal.
    return "".join(each if each.isprintable() else "?" for each in text)


def _rows(shares: list[Share]) -> list[tuple[str, str, str]]:
    rows = [(share.bytes, share.blocks, _name(share.origin)) for share in shares[:_ROWS]]
    if rest := shares[_ROWS:]:
        size, blocks = sum(each.bytes for each in rest), sum(each.blocks for each in rest)
        rows.append((size, blocks, f"{len(rest):,} more"))
    return [(format_size(size), f"{blocks:,}", name) for size, blocks, name in rows]
