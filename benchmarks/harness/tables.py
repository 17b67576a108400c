"""Measurements as tables."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torch_pool._cli.terminal import markdown_table, print_table

T = TypeVar("T")

# One value for each round. None stands for out of memory, and a text is shown as it is.
Runs = Sequence[float | str | None]

_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "worst": max,
    "mean": statistics.fmean,
    "median": statistics.median,
    "geometric mean": statistics.geometric_mean,
}


def spread(values: Runs, digits: int) -> str:
    """The median, and the range of the runs where it shows."""
    if None in values:
        return "out of memory"
    numbers = [value for value in values if isinstance(value, int | float)]
    if not numbers:
        return str(values[0])
    low, middle, high = (
        f"{value:,.{digits}f}" for value in (min(numbers), statistics.median(numbers), max(numbers))
    )
    return middle if low == high else f"{middle} ({low} to {high})"


@dataclass
class Table:
    title: str
    rows: Mapping[str, Mapping[str, Runs]]
    digits: int = 0
    summaries: list[str] = field(default_factory=list)
    machine: str = ""

    @property
    def columns(self) -> list[str]:
        return list(next(iter(self.rows.values())))

    def median(self, row: str, column: str) -> float | None:
        """Of one cell, or a summary of the medians of a column."""
        if row in self.summaries:
            return _SUMMARIES[row]([self.median(each, column) or 0 for each in self.rows])
        values = self.rows[row][column]
        numbers = [value for value in values if isinstance(value, int | float)]
        return statistics.median(numbers) if len(numbers) == len(values) else None

    def show(self) -> None:
        print_table(self.title, ["", *self.columns], self._cells())

    def markdown(self) -> str:
        return markdown_table(["", *self.columns], self._cells())

    def _cells(self) -> list[list[str]]:
        summaries = {
            name: {column: [self.median(name, column)] for column in self.columns}
            for name in self.summaries
        }
        return [
            [name, *(spread(row[column], self.digits) for column in self.columns)]
            for name, row in {**self.rows, **summaries}.items()
        ]


# What a benchmark yields: each table, with the key of its place in the docs.
Tables = Iterator[tuple[str, Table]]


def tabulate(
    title: str,
    results: Mapping[str, Mapping[str, Sequence[T]]],
    value: Callable[[T], float | str | None],
    digits: int,
    *summaries: str,
) -> Table:
    """A table of one `value` from each result. `results` is by row, then column, then round."""
    rows = {
        row: {column: [value(run) for run in runs] for column, runs in columns.items()}
        for row, columns in results.items()
    }
    return Table(title, rows, digits, list(summaries))


def from_columns(title: str, columns: Mapping[str, list[dict[str, float]]], digits: int) -> Table:
    """A table from runs that each gave a figure for every row."""
    names = next(iter(columns.values()))[0]
    rows = {
        row: {column: [run[row] for run in runs] for column, runs in columns.items()}
        for row in names
    }
    return Table(title, rows, digits)
