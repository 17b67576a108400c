"""Results as Markdown tables, which read well in a terminal too."""

import statistics
from collections.abc import Sequence


def spread(values: Sequence[float | None], digits: int) -> str:
    """The median, and the range of the runs where it shows. None stands for out of memory."""
    numbers = [value for value in values if value is not None]
    if len(numbers) < len(values):
        return "out of memory"
    low, middle, high = (
        f"{value:,.{digits}f}" for value in (min(numbers), statistics.median(numbers), max(numbers))
    )
    return middle if low == high else f"{middle} ({low} to {high})"


def show(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n### {title}\n")
    for row in (header, ["-" * width for width in widths], *rows):
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"| {' | '.join(cells)} |", flush=True)
