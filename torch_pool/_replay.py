"""The `replay` command."""

import argparse
import json
from typing import Any

from torch_pool._extension import missing_cuda, native
from torch_pool._settings import parse_assignments, to_native
from torch_pool._sizes import GIB, format_size, parse_size
from torch_pool._stats import Stats, format_stats
from torch_pool._traces import read_trace

SIMULATED_CAPACITY = 80 * GIB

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
    trace, result = _replay(arguments)
    stats = Stats(device=0, **result.stats)
    pages = {name: getattr(stats, f"pages_{name}") for name in (*_PAGE_COSTS, "moved")}
    report = {
        "fits": result.out_of_memory is None,
        "simulated": arguments.simulate,
        "events": len(trace),
        "events_replayed": result.events,
        "peak_live_bytes": trace.peak_live,
        "peak_live_and_pending_bytes": result.peak_live_and_pending,
        "peak_reserved_bytes": stats.peak_held_bytes,
        "pages": pages,
        "modelled_driver_ms": sum(pages[name] * cost for name, cost in _PAGE_COSTS.items()) / 1000,
        "driver_calls_by_step": result.driver_calls_by_step,
        "stream_waits": stats.stream_waits,
        "host_waits": stats.host_waits,
        "error": result.out_of_memory,
    }
    print(json.dumps(report) if arguments.json else _describe(arguments.trace, report, stats))
    return 0


def _replay(arguments: argparse.Namespace) -> tuple[Any, Any]:
    settings = parse_assignments(arguments.set)
    capacity = None if arguments.capacity is None else parse_size(arguments.capacity)
    if not 0 <= arguments.lag < 1 << 32 or (arguments.lag and not arguments.simulate):
        raise ValueError("--lag takes a count from zero up, and needs --simulate")
    if not arguments.simulate and (reason := missing_cuda()):
        raise ValueError(f"{reason}. Add --simulate to replay without a GPU.")
    parse = native().Trace
    try:
        trace = parse(read_trace(arguments.trace))
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{arguments.trace}: {error}") from error
    if arguments.simulate:
        size = capacity.of(SIMULATED_CAPACITY) if capacity else SIMULATED_CAPACITY
        return trace, native().simulate(trace, size, to_native(settings), arguments.lag)
    limit = capacity.of(native().capacity(0)) if capacity else None
    return trace, native().replay(trace, 0, to_native(settings), limit)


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
