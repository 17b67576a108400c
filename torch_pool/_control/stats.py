"""Statistics, for programs and for people."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch_pool._core.devices import Device, DeviceLike, SimulatedDevice, index_of, resolve
from torch_pool._core.enabled import require_enabled
from torch_pool._core.sizes import format_size
from torch_pool._loader.extension import native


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
    spilled_bytes: int = 0
    peak_spilled_bytes: int = 0
    paused_bytes: int = 0
    host_bytes: int = 0
    ignored_driver_errors: int = 0
    driver_microseconds: int = 0
    inherited_bytes: int = 0
    offloaded_weight_bytes: int = 0
    offloaded_optimizer_bytes: int = 0
    offloaded_activation_bytes: int = 0
    offload_step_bytes: int = 0
    offload_step_microseconds: int = 0
    offload_step_spilled_bytes: int = 0
    offload_step_fetched_bytes: int = 0
    offload_step_in_place_bytes: int = 0
    offload_step_in_place_microseconds: int = 0
    offload_step_in_place_operator: str = ""
    offload_remedy: str = ""
    dropped_bytes: int = 0
    recompute_step_bytes: int = 0
    recompute_step_microseconds: int = 0


def stats(device: DeviceLike = None) -> Stats:
    """The statistics of a device's pool: by default, the current device's."""
    if isinstance(device, SimulatedDevice):
        return Stats(device=0, **_fields_of(resolve(device)))
    require_enabled()
    index = index_of(device)
    fields: dict[str, Any] = (
        _fields_of(resolve(index)) if native().is_started() else native().no_stats()
    )
    return Stats(device=index, **fields)


def _fields_of(device: Device) -> dict[str, Any]:
    return device.core.stats() | native().offload_stats(device.core)


def summary(device: DeviceLike = None) -> str:
    """The same statistics as a table to print."""
    current = stats(device)
    where = resolve(device) if isinstance(device, SimulatedDevice) else f"GPU {current.device}"
    parts = (format_memory(current), format_activity(current), format_time(current))
    return "\n".join([f"torch_pool on {where}", *parts])


def memory_rows(s: Stats) -> list[tuple[str, str, str, str]]:
    """A name, the size now and at its peak, and a meaning."""
    rows = [
        ("live", s.live_bytes, s.peak_live_bytes, "in tensors"),
        ("pending", s.pending_bytes, s.peak_pending_bytes, "freed, waiting on other streams"),
        ("stranded", s.stranded_bytes, s.peak_stranded_bytes, "free, in partly used pages"),
        ("held", s.held_bytes, s.peak_held_bytes, "taken from the device"),
    ]
    if s.peak_spilled_bytes:
        rows.append(("spilled", s.spilled_bytes, s.peak_spilled_bytes, "in host pages"))
    table = [(name, format_size(now), format_size(peak), text) for name, now, peak, text in rows]
    if s.paused_bytes:
        table.append(("paused", format_size(s.paused_bytes), "", "what resume() needs"))
    if s.inherited_bytes:
        table.append(("inherited", format_size(s.inherited_bytes), "", "from before enable()"))
    offloaded = [
        (s.offloaded_weight_bytes, "weights"),
        (s.offloaded_optimizer_bytes, "optimizer state"),
        (s.offloaded_activation_bytes, "saved activations, in the last step"),
    ]
    table += [("offloaded", format_size(size), "", text) for size, text in offloaded if size]
    if s.dropped_bytes:
        text = "saved activations that were made again, in the last step"
        table.append(("dropped", format_size(s.dropped_bytes), "", text))
    return table


def format_activity(s: Stats) -> str:
    return (
        f"pages: {s.pages_created:,} created, {s.pages_moved:,} moved,"
        f" {s.pages_released:,} released\n"
        f"driver calls: {s.driver_calls:,}; waits: {s.stream_waits:,} on the GPU,"
        f" {s.host_waits:,} on the host"
    ) + (f"\ndriver errors ignored: {s.ignored_driver_errors:,}" if s.ignored_driver_errors else "")


def format_memory(s: Stats) -> str:
    rows = (f"{name:<9}{now:>13}{peak:>13}  {text}" for name, now, peak, text in memory_rows(s))
    return "\n".join([f"{'now':>22}{'peak':>13}", *rows])


def format_time(s: Stats) -> str:
    lines = [f"time in driver calls: {s.driver_microseconds / 1000:,.1f} ms"]
    if s.offload_step_bytes or s.offload_step_microseconds:
        sent = s.offload_step_bytes - s.offload_step_fetched_bytes
        lines.append(
            f"copied in the last step: {format_size(s.offload_step_fetched_bytes)} fetched,"
            f" {format_size(sent)} sent, {s.offload_step_microseconds / 1000:,.1f} ms of waiting"
        )
    if s.recompute_step_bytes:
        lines.append(
            f"recomputed in the last step: {format_size(s.recompute_step_bytes)}"
            f" in {s.recompute_step_microseconds / 1000:,.1f} ms"
        )
    if s.offload_step_in_place_bytes:
        lines.append(
            f"used on the host in the last step: {format_size(s.offload_step_in_place_bytes)}"
            f" in {s.offload_step_in_place_microseconds / 1000:,.1f} ms,"
            f" above all by {s.offload_step_in_place_operator}"
        )
    if s.offload_step_spilled_bytes:
        lines.append(f"spilled in the last step: {format_size(s.offload_step_spilled_bytes)}")
    return "\n".join([*lines, s.offload_remedy]).rstrip()
