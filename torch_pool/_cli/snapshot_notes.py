"""What the reader of any answer about a snapshot should know of it."""

from typing import Any

from torch_pool._core.sizes import format_size


def about_snapshot(facts: dict[str, Any]) -> list[str]:
    lines = [f"The job held {format_size(facts['peak_reserved_bytes'])} on GPU {facts['device']}."]
    if len(facts["devices"]) > 1:
        lines.append(f"The snapshot has GPUs {facts['devices']}; --device chooses another.")
    if facts["failed_request_bytes"] is not None:
        lines.append(
            f"It ran out of memory asking for {format_size(facts['failed_request_bytes'])}, so the"
            " snapshot cannot show what it would have needed after that."
        )
    if facts["history_entries"] == 0:
        lines.append("The snapshot has no history, so this is its last moment and not its peak.")
    elif facts["blocks_before_history"]:
        lines.append(
            "Its history has wrapped or began late, so an earlier peak would not show. Blocks"
            f" live by then: {facts['blocks_before_history']:,}."
        )
    return lines
