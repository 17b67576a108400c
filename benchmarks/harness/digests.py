"""The docs' tables that gather single figures from several stored ones."""

from benchmarks.harness.allocators import CACHING, EXPANDABLE, POOL
from benchmarks.harness.tables import Table
from torch_pool._cli.terminal import markdown_table

_RATIO, _MEAN = "{:.3f}", "geometric mean"
_NS, _US, _MS, _GIB = "{:,.0f} ns", "{:,.0f} µs", "{:,.1f} ms", "{:.2f} GiB"

# A row has a label, the key of a stored table, the start of one of its rows, and a format.
DIGESTS = {
    "headline": [
        ("Memory held over memory used, mean of 7 traces", "held", "mean", "{:.2f}"),
        ("Memory held over memory used, mean of 27 programs", "wide_held", "mean", "{:.2f}"),
        ("Memory held over memory used, worst of 27 programs", "wide_held", "worst", "{:.2f}"),
        ("Step time over stock, mean of 27 programs", "wide_time", _MEAN, "{:.2f}"),
        ("Step time over stock, slowest of 27 programs", "wide_time", "worst", _RATIO),
        ("Step time over stock, with 2% of memory to spare", "wide_capped_time", _MEAN, "{:.2f}"),
        ("Largest GPT-2 batch in 16 GiB at 80% speed, with `offload`", "fast_batch", "", "{:.0f}"),
        ("Time for an allocation from the cache", "hit", "median", _NS),
    ],
    "programs": [
        ("Step time, geometric mean", "wide_time", _MEAN, _RATIO),
        ("Step time, worst", "wide_time", "worst", _RATIO),
        ("Held over live, mean", "wide_held", "mean", _RATIO),
        ("Held over live, worst", "wide_held", "worst", _RATIO),
        ("Capped step time, geometric mean", "wide_capped_time", _MEAN, _RATIO),
        ("Capped step time, worst", "wide_capped_time", "worst", _RATIO),
        ("Hard patterns: step time, geometric mean", "patterns_time", _MEAN, _RATIO),
        ("Hard patterns: step time, worst", "patterns_time", "worst", _RATIO),
    ],
    "limits": [
        ("A step with no cap", "capped", "No cap", _MS),
        ("Capped at 1.2 times live", "capped", "1.2 ", _MS),
        ("Capped at 1.02 times live", "capped", "1.02 ", _MS),
        ("Largest batch in 16 GiB", "batch", "", "{:.0f}"),
        ("7 GiB from 1 GiB pieces, GPU busy", "scenarios", "7 GiB", _MS),
        ("7 GiB from 14 MiB pieces", "scenarios", "1,100", _MS),
        ("Held after 6 GiB on each of two streams", "scenarios", "6 GiB", _GIB),
        ("Taking 12 GiB and emptying the cache", "scenarios", "Allocate three", _MS),
    ],
    "calls": [
        ("A hit", "hit", "median", _NS),
        ("A hit among a million blocks", "blocks", "1,000,000", _NS),
        ("A hit with 8 threads", "threads", "8 threads: wall", _NS),
        ("Mean call of a first replay", "cold", "median", _NS),
        ("Mean call of a second replay", "warm", "median", _NS),
        ("The same for `offload_streams`", "warm", "offload_streams", _NS),
        ("A fresh 20 MiB beside 100,000 free blocks", "misses", "100,000", _US),
        ("A fresh 32 GiB", "stall", "Taking", _MS),
        ("Another thread's longest hit meanwhile", "stall", "The longest", _MS),
    ],
}


def _cell(table: Table, start: str, column: str, form: str) -> str:
    if column not in table.columns:
        return "1"  # A table of ratios to the caching allocator has no column for it.
    row = next(each for each in (*table.rows, *table.summaries) if each.startswith(start))
    if (value := table.median(row, column)) is None:
        return "out of memory"
    return form.format(value) + (table.coverage(column) if row in table.summaries else "")


def digest(name: str, tables: dict[str, Table]) -> str:
    """In Markdown. It leaves out the rows that have no stored result."""
    rows = [
        [label, *(_cell(tables[key], start, each, form) for each in (CACHING, EXPANDABLE, POOL))]
        for label, key, start, form in DIGESTS[name]
        if key in tables
    ]
    return markdown_table(["", "Stock allocator", f"`{EXPANDABLE}`", POOL], rows)
