"""Text and tables. Nothing here reads markup, so a name from a file is shown as it is."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tritonops.onnx_import.errors import printable

_PIPE_WIDTH = 400  # no terminal to fit: keep each row on one line


def _console() -> Console:
    console = Console(highlight=False)
    return console if console.is_terminal else Console(highlight=False, width=_PIPE_WIDTH)


def say(text: str = "", style: str = "") -> None:
    _console().print(Text(printable(text), style), soft_wrap=True)


def show_table(columns: Sequence[str], rows: Iterable[Sequence[object]], labels: int | None = None) -> None:
    """Print a table. Columns of ints, and those after the first `labels`, are aligned right."""
    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, column in enumerate(columns):
        numeric = any(isinstance(row[index], int) for row in rows) or (labels is not None and index >= labels)
        table.add_column(column, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else printable(str(cell))) for cell in row))
    _console().print(table)
    say()


def shape_text(shape: Sequence[int | str | None] | None) -> str:
    return "?" if shape is None else "(" + ", ".join("?" if size is None else str(size) for size in shape) + ")"
