"""Prints JSON, and tables that fit 100 columns, with any control characters escaped."""

import sys
from collections.abc import Iterable, Sequence

import msgspec
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

WIDTH = 100
_NEVER_FOLDED = len("0000:00:00.0")
NO_DAEMON = "No daemon answers, so this is what one would find if it started now."


def print_json(value: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], *, gap: int = 2) -> None:
    """Print a table. A cell that is a list has a line for each item."""
    cells = [list(map(_cell, row)) for row in rows]
    widths = [max(map(_width, column)) for column in zip(map(Text, columns), *cells, strict=True)]
    headers = (
        Column(name, overflow="fold", no_wrap=width <= _NEVER_FOLDED)
        for name, width in zip(columns, widths, strict=True)
    )
    table = Table(
        *headers, box=None, padding=(0, gap, 0, 0), pad_edge=False, show_header=any(columns)
    )
    for row in cells:
        table.add_row(*row)
    console = Console(width=WIDTH, color_system=None)
    with console.capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        print(line.rstrip())


def plain(value: object) -> str:
    """Return the value as text, with what the terminal cannot print escaped."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))
    return text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)


def _width(cell: Text) -> int:
    return max(map(len, cell.plain.split("\n")))


def _cell(value: object) -> Text:
    if value is None:
        return Text("-")
    items = value if isinstance(value, list) else [value]
    return Text("\n".join(map(plain, items)) or "-")
