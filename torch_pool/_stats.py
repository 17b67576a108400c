"""Statistics, for programs and for people."""

from __future__ import annotations

from dataclasses import dataclass

from torch_pool._devices import DeviceLike, SimulatedDevice, index_of, resolve
from torch_pool._enable import require_enabled
from torch_pool._extension import native
from torch_pool._sizes import format_size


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


def stats(device: DeviceLike = None) -> Stats:
    """The statistics of a device's pool: by default, the current device's."""
    if isinstance(device, SimulatedDevice):
        return Stats(device=0, **resolve(device).core.stats())
    require_enabled()
    index = index_of(device)
    return Stats(device=index, **native().stats(index))


def summary(device: DeviceLike = None) -> str:
    """The same statistics as a table to print."""
    current = stats(device)
    where = resolve(device) if isinstance(device, SimulatedDevice) else f"GPU {current.device}"
    return f"torch_pool on {where}\n{format_stats(current)}"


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
