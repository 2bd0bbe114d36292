"""The convolutions of shapes.csv, which come from real networks."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import Any

from tritonops.bench.convolution import PASSES, Row

__all__ = ["PASSES", "Row", "load_rows"]


def _field(name: str, text: str) -> Any:
    if name in ("family", "name"):
        return text
    if name in ("size", "kernel", "stride", "padding", "dilation"):
        return tuple(map(int, text.split("x")))
    return text == "1" if name == "transposed" else int(text)


def load_rows(match: str = "") -> list[Row]:
    """Return the rows whose name contains `match`, or whose family is `match`."""
    with Path(__file__).with_name("shapes.csv").open() as file:
        rows = [Row(**{name: _field(name, text) for name, text in line.items()}) for line in csv.DictReader(file)]
    return [row for row in rows if row.family == match] or [row for row in rows if match in row.name]
