"""Tables: rich on a terminal, and plain when piped."""

import sys
from collections.abc import Sequence


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """When piped, the table is Markdown."""
    if not sys.stdout.isatty():
        print(f"\n### {title}\n\n{markdown_table(header, rows)}", flush=True)
        return
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, title=title, box=box.SIMPLE_HEAD, title_justify="left")
    for row in rows:
        table.add_row(*row)
    Console(markup=False).print(table)


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = (
        f"| {' | '.join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))} |"
        for row in (header, ["-" * width for width in widths], *rows)
    )
    return "\n".join(lines)
