"""Statistics, for programs and for people."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch_pool._enable import require_enabled
from torch_pool._extension import native
from torch_pool._sizes import format_size

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class Stats:
    """One device's pool at one moment. docs/statistics.md explains each field."""

    device: int
    live_bytes: int
    peak_live_bytes: int
    held_bytes: int
    peak_held_bytes: int
    pending_bytes: int
    peak_pending_bytes: int
    stranded_bytes: int
    peak_stranded_bytes: int
    pages_created: int
    pages_mapped: int
    pages_unmapped: int
    pages_released: int
    pages_moved: int
    driver_calls: int
    stream_waits: int
    host_waits: int


def stats(device: int | str | torch.device | None = None) -> Stats:
    """The statistics of a device's pool: by default, the current device's."""
    require_enabled()
    index = _index_of(device)
    return Stats(device=index, **native().stats(index))


def summary(device: int | str | torch.device | None = None) -> str:
    """The same statistics as a table to print."""
    current = stats(device)
    return f"torch_pool on GPU {current.device}\n{format_stats(current)}"


def format_stats(s: Stats) -> str:
    rows = [
        ("live", s.live_bytes, s.peak_live_bytes, "in tensors"),
        ("pending", s.pending_bytes, s.peak_pending_bytes, "freed, waiting on other streams"),
        ("stranded", s.stranded_bytes, s.peak_stranded_bytes, "free, in partly used pages"),
        ("held", s.held_bytes, s.peak_held_bytes, "taken from the device"),
    ]
    return "\n".join(
        [
            f"{'now':>22}{'peak':>13}",
            *(
                f"{name:<9}{format_size(now):>13}{format_size(peak):>13}  {meaning}"
                for name, now, peak, meaning in rows
            ),
            f"pages: {s.pages_created:,} created, {s.pages_moved:,} moved,"
            f" {s.pages_released:,} released",
            f"driver calls: {s.driver_calls:,}; waits: {s.stream_waits:,} on the GPU,"
            f" {s.host_waits:,} on the host",
        ]
    )


def _index_of(device: int | str | torch.device | None) -> int:
    import torch

    if not isinstance(device, int):
        parsed = torch.device("cuda" if device is None else device)
        if parsed.type != "cuda":
            raise ValueError(f"torch_pool manages CUDA devices, not {parsed}")
        index: int | None = parsed.index
        if index is None:
            started = torch.cuda.is_initialized()
            return torch.cuda.current_device() if started else 0
        device = index
    if not 0 <= device < torch.cuda.device_count():
        raise ValueError(f"there is no GPU {device}: this process sees {torch.cuda.device_count()}")
    return device
