"""The shipped traces on a pool of their own, on the GPU or the simulated device."""

from typing import Any

from benchmarks.tables import show
from torch_pool._replay import replay
from torch_pool._sizes import MIB, Size, format_size
from torch_pool._traces import SHIPPED

_CAP = 1.025


def _ratio(report: dict[str, Any]) -> str:
    return f"{report['peak_reserved_bytes'] / report['peak_live_bytes']:.3f}"


def report(simulate: bool) -> None:
    rows = []
    for name in SHIPPED:
        default, _ = replay(name, simulate=simulate)
        small, _ = replay(name, simulate=simulate, settings={"page_size": 2 * MIB})
        cap = Size(int(_CAP * default["peak_live_bytes"]))
        tight, _ = replay(name, simulate=simulate, capacity=cap)
        rows.append(
            [
                name,
                format_size(default["peak_live_bytes"]),
                _ratio(default),
                _ratio(small),
                f"{tight['host_waits']} host waits" if tight["fits"] else "out of memory",
                f"{default['modelled_driver_ms']:.0f}",
                f"{sum(default['driver_calls_by_step'][6:]):,}",
            ]
        )
    header = ["Trace", "Peak live", "Held / live", "With 2 MiB pages", f"Cap of {_CAP}"]
    header += ["Modelled driver ms", "Driver calls after step 6"]
    show(f"torch_pool alone, on {'a simulated device' if simulate else 'the GPU'}", header, rows)
