"""The `replay` command."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from torch_pool._extension import missing_cuda, native
from torch_pool._settings import parse_assignments, to_native
from torch_pool._sizes import GIB, Size, format_size, parse_size
from torch_pool._stats import Stats, format_stats
from torch_pool._traces import read_trace

_SIMULATED_CAPACITY = 80 * GIB

# Microseconds for each page, measured on an H100: see docs/benchmarks.md.
_PAGE_COSTS = {"created": 13, "mapped": 32, "unmapped": 21, "released": 15}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", metavar="TRACE", help="a trace file, or a shipped trace's name")
    parser.add_argument("--simulate", action="store_true", help="use a simulated device, no GPU")
    parser.add_argument("--capacity", metavar="SIZE", help="the most memory to hold: 20GiB, 80%%")
    parser.add_argument(
        "--set", metavar="NAME=VALUE", action="append", default=[], help="change a setting"
    )
    parser.add_argument(
        "--lag", metavar="N", type=int, default=0, help="keep simulated streams N kernels behind"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    if not 0 <= arguments.lag < 1 << 32 or (arguments.lag and not arguments.simulate):
        raise ValueError("--lag takes a count from zero up, and needs --simulate")
    report, stats = replay(
        arguments.trace,
        simulate=arguments.simulate,
        capacity=None if arguments.capacity is None else parse_size(arguments.capacity),
        settings=parse_assignments(arguments.set),
        lag=arguments.lag,
    )
    print(json.dumps(report) if arguments.json else _describe(arguments.trace, report, stats))
    return 0


def replay(
    name: str,
    *,
    simulate: bool,
    capacity: Size | None = None,
    settings: Mapping[str, object] | None = None,
    lag: int = 0,
) -> tuple[dict[str, Any], Stats]:
    """Replay a trace on a pool of its own. Returns what `--json` prints, and the statistics."""
    if not simulate and (reason := missing_cuda()):
        raise ValueError(f"{reason}. Add --simulate to replay without a GPU.")
    chosen = dict(settings or {})
    if unusable := sorted(chosen.keys() & {"reserve", "on_oom", "oom_timeout"}):
        raise ValueError(f"{unusable[0]} has no meaning in a replay")
    trace = _load(name)
    if simulate:
        size = capacity.of(_SIMULATED_CAPACITY) if capacity else _SIMULATED_CAPACITY
        result = native().simulate(trace, size, to_native(chosen), lag)
    else:
        result = native().replay(trace, 0, to_native({"budget": capacity} | chosen))
    stats = Stats(device=0, **result.stats)
    pages = {kind: getattr(stats, f"pages_{kind}") for kind in (*_PAGE_COSTS, "moved")}
    report = {
        "fits": result.out_of_memory is None,
        "simulated": simulate,
        "events": len(trace),
        "events_replayed": result.events,
        "peak_live_bytes": trace.peak_live,
        "peak_live_and_pending_bytes": result.peak_live_and_pending,
        "peak_reserved_bytes": stats.peak_held_bytes,
        "pages": pages,
        "modelled_driver_ms": sum(pages[kind] * cost for kind, cost in _PAGE_COSTS.items()) / 1000,
        "driver_calls_by_step": result.driver_calls_by_step,
        "stream_waits": stats.stream_waits,
        "host_waits": stats.host_waits,
        "error": result.out_of_memory,
    }
    return report, stats


def _load(name: str) -> Any:
    parse = native().Trace
    try:
        return parse(read_trace(name))
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{name}: {error}") from error


def _describe(name: str, report: dict[str, Any], stats: Stats) -> str:
    where = "a simulated device" if report["simulated"] else "GPU 0"
    live, held = report["peak_live_bytes"], report["peak_reserved_bytes"]
    if report["fits"]:
        verdict = f"fits on {where}: {format_size(held)} held for {format_size(live)} live"
        verdict += f" ({held / live:.3f} times)" if live else ""
    else:
        verdict = (
            f"does not fit on {where}: it needs {format_size(live)} live, and stopped at event"
            f" {report['events_replayed'] + 1:,} of {report['events']:,}\n{report['error']}"
        )
    return f"{name} {verdict}\n{format_stats(stats)}"
