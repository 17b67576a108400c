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
    if texts := [value for value in values if isinstance(value, str)]:
        return texts[0]
    numbers = [value for value in values if isinstance(value, int | float)]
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
            figures = self._figures(column)
            return _SUMMARIES[row](figures) if figures else None
        values = self.rows[row][column]
        numbers = [value for value in values if isinstance(value, int | float)]
        return statistics.median(numbers) if len(numbers) == len(values) else None

    def coverage(self, column: str) -> str:
        """To follow a summary that leaves out the rows whose runs failed."""
        count = len(self._figures(column))
        return "" if count == len(self.rows) else f" ({count} of {len(self.rows)} ran)"

    def show(self) -> None:
        print_table(self.title, ["", *self.columns], self._cells())

    def markdown(self) -> str:
        return markdown_table(["", *self.columns], self._cells())

    def _figures(self, column: str) -> list[float]:
        return [value for row in self.rows if (value := self.median(row, column)) is not None]

    def _summary(self, name: str, column: str) -> str:
        value = self.median(name, column)
        return "none ran" if value is None else spread([value], self.digits) + self.coverage(column)

    def _cells(self) -> list[list[str]]:
        rows = [
            [name, *(spread(row[column], self.digits) for column in self.columns)]
            for name, row in self.rows.items()
        ]
        return rows + [
            [name, *(self._summary(name, column) for column in self.columns)]
            for name in self.summaries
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
