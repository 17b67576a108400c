"""Keeps the latest results, and writes the docs' tables, their plot and the README's from them."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from benchmarks.harness.allocators import POOL
from benchmarks.harness.digests import DIGESTS, digest
from benchmarks.harness.tables import Table
from torch_pool._core.figures import drawing_to

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "benchmarks/results.json"
PAGES = (ROOT / "docs/benchmarks.md", ROOT / "README.md")

_SLOT = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_COLOURS = ("#999999", "#e69f00", "#cc79a7", "#009e73")


def load() -> dict[str, Table]:
    stored = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    return {key: Table(**fields) for key, fields in stored.items()}


def store(key: str, table: Table) -> None:
    """Add or replace one table. The file has a line for each, and six digits of a figure."""
    lines = []
    for name, each in (load() | {key: table}).items():
        text = json.dumps(dataclasses.asdict(each))
        rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.6g}"))
        lines.append(f"{json.dumps(name)}: {json.dumps(rounded)}")
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def filled_in(page: str, tables: dict[str, Table]) -> str:
    """The page, with what lies between each `<!-- key -->` and `<!-- end -->` written anew.

    The place of a table that has no stored result is left empty.
    """

    def content(key: str) -> str:
        if key in DIGESTS:
            return digest(key, tables)
        table = tables[key]
        return f"{table.title}:\n\n{table.markdown()}\n\n*Measured on {table.machine}.*"

    def fill(slot: re.Match[str]) -> str:
        is_stored = slot[2] in (*tables, *DIGESTS)
        return f"{slot[1]}{content(slot[2])}\n{slot[3]}" if is_stored else slot[1] + slot[3]

    return _SLOT.sub(fill, page)


def write_docs() -> None:
    tables = load()
    for page in PAGES:
        page.write_text(filled_in(page.read_text(), tables))
    _plot(tables, ROOT / "docs/benchmarks.png")
    with drawing_to(ROOT / "docs/recomputing.png", 3.2) as figure:
        _draw_recomputing(tables["recomputing"], figure)


def _plot(tables: dict[str, Table], output: Path) -> None:
    with drawing_to(output, 5) as figure:
        _draw(tables, figure)


def _draw(tables: dict[str, Table], figure: Any) -> None:
    panels = [tables[key] for key in ("held", "hit", "capped")]
    for axes, table in zip(figure.subplots(1, 3), panels, strict=True):
        height = 0.8 / len(table.columns)
        for at, column in enumerate(table.columns):
            values = [table.median(row, column) for row in table.rows]
            places = [number + at * height for number in range(len(values))]
            colour = "#0072b2" if column == POOL else _COLOURS[at]
            bars = axes.barh(places, [v or 0 for v in values], height, color=colour, label=column)
            texts = ["out of memory" if v is None else f"{v:,.{table.digits}f}" for v in values]
            axes.bar_label(bars, texts, fontsize=6, padding=2)
        axes.set_yticks([n + 0.4 - height / 2 for n in range(len(table.rows))], list(table.rows))
        axes.set_title(
            table.title.replace(" an allocation or free that hits", " a hit"), fontsize=10
        )
        axes.margins(x=0.15, y=0.01)
        axes.invert_yaxis()
        axes.tick_params(labelsize=8)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)


def _draw_recomputing(table: Table, figure: Any) -> None:
    """A panel for each of the first jobs. A rival has no point where it does not fit."""
    ratios: dict[str, list[str]] = {}
    for row in table.rows:
        job, _, ratio = row.partition(": ")
        ratios.setdefault(job, []).append(ratio)
    for axes, job in zip(figure.subplots(1, 5, sharey=True), ratios, strict=False):
        for column, colour in zip(table.columns, ("#0072b2", *_COLOURS[1:]), strict=False):
            times = {float(each): table.median(f"{job}: {each}", column) for each in ratios[job]}
            points = {ratio: time for ratio, time in times.items() if time is not None}
            axes.plot(
                list(points), list(points.values()), "o-", color=colour, label=column.strip("`")
            )
        axes.axhline(1, color=_COLOURS[0], linewidth=0.8)
        axes.set_xticks(list(times), ratios[job])
        axes.set_title(job, fontsize=10)
    figure.axes[0].set_ylabel("Step time over no budget")
    figure.axes[2].set_xlabel("Memory needed over the budget")
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
