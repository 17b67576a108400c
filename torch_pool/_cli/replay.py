"""The `replay` command."""

from __future__ import annotations

import argparse
import itertools
import json
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torch_pool._cli.snapshot_notes import about_snapshot
from torch_pool._cli.terminal import print_table
from torch_pool._control.stats import (
    Stats,
    format_activity,
    format_memory,
    format_time,
    memory_rows,
)
from torch_pool._core.gpus import missing_cuda
from torch_pool._core.settings import FOR_THE_PROCESS, parse_assignments, to_native
from torch_pool._core.sizes import GIB, MIB, Size, format_size, parse_limit
from torch_pool._loader.extension import native
from torch_pool._loader.progress import progress
from torch_pool._tracing import jobs
from torch_pool._tracing.jobs import Job

if TYPE_CHECKING:
    from torch_pool import _native

_SIMULATED_CAPACITY = 80 * GIB
_LARGEST_CAPACITY = 8 << 40
_PAGE = 2 * MIB
# A replay looks at the host's memory after so many reports of progress, and leaves it so much.
_CALLS_PER_LOOK = 8
_SPARE = 128 * MIB
_NOT_FOR_A_REPLAY = {"reserve", "on_oom", "oom_timeout", "trace", *FOR_THE_PROCESS}
_NOT_FOR_A_REPLAY |= {"offload", "recompute", "cooperate", "priority"}

# Microseconds for each page, measured on an H100: see docs/benchmarks.md.
_PAGE_COSTS = {"created": 13, "mapped": 32, "unmapped": 21, "released": 15}


@dataclass(frozen=True)
class Conditions:
    """Where and how a job is replayed."""

    simulate: bool = True
    capacity: Size | None = None
    settings: Mapping[str, object] = field(default_factory=dict)
    lag: int = 0

    def __post_init__(self) -> None:
        if unusable := sorted(self.settings.keys() & _NOT_FOR_A_REPLAY):
            raise ValueError(f"{unusable[0]} has no meaning in a replay")
        if not 0 <= self.lag < 1 << 32 or (self.lag and not self.simulate):
            raise ValueError("--lag takes a count from zero up, and needs --simulate")

    def play(
        self, job: Job, label: str = "Replaying", portrays: bool = False
    ) -> _native.ReplayResult:
        """The native result of one replay, on a pool of its own."""
        with progress(label) as show:
            calls = itertools.count(1)

            def advance(done: int) -> None:
                show(done, len(job.trace))
                # Each live block takes memory, and the kernel would end the process silently.
                if next(calls) % _CALLS_PER_LOOK == 0 and native().available_host_memory() < _SPARE:
                    raise MemoryError

            if not self.simulate:
                settings = to_native({"budget": self.capacity, **self.settings})
                return native().replay(job.trace, 0, settings, advance)
            size, settings = self.simulated_capacity(job), to_native(self.settings)
            return native().simulate(job.trace, size, settings, self.lag, advance, portrays)

    def simulated_capacity(self, job: Job) -> int:
        if self.capacity:
            return self.capacity.of(_SIMULATED_CAPACITY)
        if job.snapshot is None:
            return _SIMULATED_CAPACITY
        # A snapshot may come from a larger card, so it gets room.
        return min(max(_SIMULATED_CAPACITY, 2 * job.trace.peak_live), _LARGEST_CAPACITY)


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "trace", metavar="TRACE", help="a trace file, a PyTorch snapshot, or a shipped trace's name"
    )
    parser.add_argument("--capacity", metavar="SIZE", help="the most memory to hold: 20GiB, 80%%")
    parser.add_argument(
        "--set", metavar="NAME=VALUE", action="append", default=[], help="change a setting"
    )
    parser.add_argument(
        "--lag", metavar="N", type=int, default=0, help="keep simulated streams N kernels behind"
    )
    parser.add_argument("--device", metavar="N", type=int, help="which GPU of a snapshot")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument("--simulate", action="store_true", help="use a simulated device, no GPU")
    parser.add_argument("--smallest", action="store_true", help="find the least capacity that fits")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def conditions_from(arguments: argparse.Namespace, simulate: bool) -> Conditions:
    try:
        capacity = None if arguments.capacity is None else parse_limit(arguments.capacity)
    except ValueError as error:
        raise ValueError(f"--capacity: {error}") from None
    return Conditions(simulate, capacity, parse_assignments(arguments.set), arguments.lag)


def run(arguments: argparse.Namespace) -> int:
    lack = None if arguments.simulate else missing_cuda()
    job = None if lack and not jobs.exists(arguments.trace) else _load(arguments)
    if job is None or (lack and job.snapshot is None):
        raise ValueError(f"{lack}. Add --simulate to replay without a GPU.")
    conditions = conditions_from(arguments, arguments.simulate or job.snapshot is not None)
    report, stats = replay(job, conditions)
    if arguments.smallest or job.snapshot is not None:
        report["smallest_capacity_bytes"] = smallest_capacity(job, conditions)
    if arguments.json:
        print(json.dumps(report))
        return 0
    print(*_findings(job.name, report), sep="\n")
    if sys.stdout.isatty():
        print_table("", ["", "now", "peak", ""], memory_rows(stats))
    else:
        print(format_memory(stats))
    print(format_activity(stats))
    modelled = f"modelled driver time: {report['modelled_driver_ms']:,.1f} ms"
    print(modelled if conditions.simulate else format_time(stats))
    return 0


def _load(arguments: argparse.Namespace) -> Job:
    return jobs.load(arguments.trace, arguments.device)


def replay(job: Job, conditions: Conditions) -> tuple[dict[str, Any], Stats]:
    """What `--json` prints, and the statistics."""
    result = conditions.play(job)
    fields: dict[str, Any] = result.stats
    stats = Stats(device=0, **fields)
    pages = {kind: getattr(stats, f"pages_{kind}") for kind in (*_PAGE_COSTS, "moved")}
    report = {
        "fits": result.out_of_memory is None,
        "simulated": conditions.simulate,
        "capacity_bytes": conditions.simulated_capacity(job) if conditions.simulate else None,
        "events": len(job.trace),
        "events_replayed": result.events,
        "cut_short": job.trace.is_cut,
        "peak_live_bytes": job.trace.peak_live,
        "peak_live_and_pending_bytes": result.peak_live_and_pending,
        "peak_reserved_bytes": stats.peak_held_bytes,
        "peak_spilled_bytes": stats.peak_spilled_bytes,
        "pages": pages,
        "modelled_driver_ms": sum(pages[kind] * cost for kind, cost in _PAGE_COSTS.items()) / 1000,
        "driver_calls_by_step": result.driver_calls_by_step,
        "stream_waits": stats.stream_waits,
        "host_waits": stats.host_waits,
        "error": result.out_of_memory and _without_refused_advice(result.out_of_memory),
        "snapshot": job.snapshot,
    }
    return report, stats


def _without_refused_advice(error: str) -> str:
    """The pool writes its message for a job, which has more settings than a replay takes."""
    sentences = re.split(r"(?<=\.) (?=[A-Z])", error)
    return " ".join(s for s in sentences if _NOT_FOR_A_REPLAY.isdisjoint(re.findall(r"\w+", s)))


def smallest_capacity(job: Job, conditions: Conditions) -> int | None:
    """Bisects on a simulated device, to the page. None if no device could be large enough."""
    settings = {name: value for name, value in conditions.settings.items() if name != "budget"}

    def fits(pages: int) -> bool:
        trial = replace(conditions, simulate=True, capacity=Size(pages * _PAGE), settings=settings)
        return trial.play(job, f"Trying {format_size(pages * _PAGE)}").out_of_memory is None

    live = -(-job.trace.peak_live // _PAGE)
    short, step = 0 if settings.get("spill") else max(live - 1, 0), max(live // 128, 1)
    while (short + step) * _PAGE <= _LARGEST_CAPACITY and not fits(short + step):
        short, step = short + step, 2 * step
    enough = short + step
    if enough * _PAGE > _LARGEST_CAPACITY:
        return None
    while enough - short > 1:
        middle = (short + enough) // 2
        short, enough = (short, middle) if fits(middle) else (middle, enough)
    return enough * _PAGE


def _verdict(report: dict[str, Any]) -> str:
    capacity, smallest = report["capacity_bytes"], report.get("smallest_capacity_bytes")
    where = "a simulated device" if report["simulated"] else "GPU 0"
    where += "" if capacity is None else f" of {format_size(capacity)}"
    live, held = report["peak_live_bytes"], report["peak_reserved_bytes"]
    ran_out = report["snapshot"] and report["snapshot"]["failed_request_bytes"] is not None
    need = f"{'at least ' if ran_out else ''}{format_size(smallest)}" if smallest else ""
    opening = f"needs {need} (simulated), and " if need else ""
    if not report["fits"]:
        return (
            f"{opening}does not fit on {where}: it has {format_size(live)} live at its peak, and"
            f" stopped at event {report['events_replayed'] + 1:,} of {report['events']:,}"
            f"\n{report['error']}"
        )
    outcome = "gets past the request that failed" if ran_out else "fits"
    ratio = f" ({held / live:.3f} times)" if live else ""
    sizes = f"{format_size(held)} held for {format_size(live)} live{ratio}"
    return f"{opening}{outcome} on {where}: {sizes}"


def _findings(name: str, report: dict[str, Any]) -> list[str]:
    lines = [f"{name} {_verdict(report)}"]
    if report["snapshot"]:
        lines += about_snapshot(report["snapshot"])
    if report["cut_short"]:
        lines.append("The recording stops before the job's end, which may have needed more.")
    if report.get("smallest_capacity_bytes"):
        lines.append("CUDA's own memory comes on top of what the job needs.")
    return lines
