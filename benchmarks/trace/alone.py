"""The shipped traces on a pool of their own, on the GPU or the simulated device."""

from typing import Any

from benchmarks.harness.allocators import POOL
from benchmarks.harness.bench import Bench
from benchmarks.harness.tables import Runs, Table, Tables
from torch_pool._cli.replay import Conditions, replay
from torch_pool._core.sizes import MIB, Size, format_size
from torch_pool._tracing.jobs import SHIPPED, load

_CAP = 1.025


def _ratio(report: dict[str, Any]) -> str:
    return f"{report['peak_reserved_bytes'] / report['peak_live_bytes']:.3f}"


def table(simulate: bool) -> Table:
    rows: dict[str, dict[str, Runs]] = {}
    for name in SHIPPED:
        job = load(name)
        default, _ = replay(job, Conditions(simulate))
        small, _ = replay(job, Conditions(simulate, settings={"page_size": 2 * MIB}))
        cap = Size(int(_CAP * default["peak_live_bytes"]))
        tight, _ = replay(job, Conditions(simulate, cap))
        waits = f"{tight['host_waits']} host waits" if tight["fits"] else None
        rows[name] = {
            "Peak live": [format_size(default["peak_live_bytes"])],
            "Held / live": [_ratio(default)],
            "With 2 MiB pages": [_ratio(small)],
            f"Cap of {_CAP}": [waits],
            "Modelled driver ms": [default["modelled_driver_ms"]],
            "Driver calls after step 6": [sum(default["driver_calls_by_step"][6:])],
        }
    return Table(f"torch_pool alone, on {'a simulated device' if simulate else 'the GPU'}", rows)


def run(bench: Bench) -> Tables:
    measured = bench.team.call(POOL, table, False)
    measured.machine = bench.conditions(1)
    yield "alone", measured
