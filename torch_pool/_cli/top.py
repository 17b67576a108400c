"""`torch-pool top`: who has what on each GPU."""

from __future__ import annotations

import argparse
import json
import sys
import time
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from torch_pool._cli import nvml
from torch_pool._cli.statuses import JobStatus, read_statuses
from torch_pool._cli.terminal import markdown_table
from torch_pool._core.sizes import format_size

if TYPE_CHECKING:
    from rich.console import RenderableType

_HEADER = ("PID", "State", "Live", "Idle", "Reserved", "On host", "Waits for", "Command")
_NO_JOBS = "No torch_pool process of this user has memory on a GPU."
_REFRESH_SECONDS = 0.5


@dataclass(frozen=True)
class Process:
    """The fields of this and of `Report` are the keys of the JSON."""

    pid: int
    command: str
    state: str
    cooperates: bool
    priority: int
    held_bytes: int
    live_bytes: int
    idle_bytes: int
    reserved_bytes: int
    host_bytes: int
    waiting_bytes: int


@dataclass(frozen=True)
class Report:
    uuid: str
    index: int | None
    name: str | None
    capacity_bytes: int
    other_bytes: int | None
    processes: list[Process]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--once", action="store_true", help="print one table, and do not refresh")
    parser.add_argument("--json", action="store_true", help="print the figures once, as JSON")


def run(arguments: argparse.Namespace) -> int:
    if arguments.json:
        print(json.dumps({"gpus": [asdict(report) for report in _survey()]}, indent=2))
    elif not sys.stdout.isatty():
        print("\n\n".join(map(_as_text, _survey())) or _NO_JOBS)
    else:
        _show(refreshes=not arguments.once)
    return 0


def _survey() -> list[Report]:
    statuses = read_statuses()
    gpus = {gpu.uuid: gpu for gpu in nvml.whole_gpus()}
    for status in statuses:
        if status.gpu not in gpus:
            unknown = nvml.Gpu(status.gpu, None, None, status.capacity, None)
            gpus[status.gpu] = nvml.mig_slice(status.gpu) or unknown
    reports = []
    for uuid, gpu in gpus.items():
        jobs = [_process(status) for status in statuses if status.gpu == uuid]
        held = sum(job.held_bytes for job in jobs)
        other = None if gpu.used is None else max(0, gpu.used - held)
        reports.append(Report(uuid, gpu.index, gpu.name, gpu.capacity, other, jobs))
    return reports


def _process(status: JobStatus) -> Process:
    state = status.phase if status.cooperates else "independent"
    return Process(
        pid=status.pid,
        command=status.command,
        state=state if status.answers else "stopped",
        cooperates=status.cooperates,
        priority=status.priority,
        held_bytes=status.held,
        live_bytes=status.live,
        idle_bytes=status.idle,
        reserved_bytes=status.reserved,
        host_bytes=status.on_host,
        waiting_bytes=status.waited_for,
    )


def _title(gpu: Report) -> str:
    name = f"GPU {gpu.uuid if gpu.index is None else gpu.index}"
    other = "unknown" if gpu.other_bytes is None else format_size(gpu.other_bytes)
    about = ", ".join(filter(None, [gpu.name, format_size(gpu.capacity_bytes)]))
    return f"{name} ({about}). Other processes and CUDA itself: {other}"


def _rows(gpu: Report) -> list[list[str]]:
    rows = []
    for job in gpu.processes:
        sizes = (
            job.live_bytes,
            job.idle_bytes,
            job.reserved_bytes,
            job.host_bytes,
            job.waiting_bytes,
        )
        rows.append([str(job.pid), job.state, *map(format_size, sizes), job.command])
    return rows


def _as_text(gpu: Report) -> str:
    return _title(gpu) + (f"\n\n{markdown_table(_HEADER, _rows(gpu))}" if gpu.processes else "")


def _screen(width: int) -> RenderableType:
    """Everything is `Text`, so that brackets and colons in a command stay as they are."""
    from rich import box
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    parts: list[RenderableType] = []
    for gpu in _survey():
        table = Table(*_HEADER, box=box.SIMPLE_HEAD, padding=0)
        for *figures, command in _rows(gpu):
            shown = Text(command)
            shown.truncate(max(12, width - 76), overflow="ellipsis")
            table.add_row(*figures, shown)
        parts += [Text(_title(gpu), "bold"), *([table] if gpu.processes else [])]
    return Group(*parts) if parts else Text(_NO_JOBS)


def _show(refreshes: bool) -> None:
    from rich.console import Console
    from rich.live import Live

    console = Console()
    if not refreshes:
        console.print(_screen(console.width))
        return
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(_screen(console.width), refresh=True)
            time.sleep(_REFRESH_SECONDS)
