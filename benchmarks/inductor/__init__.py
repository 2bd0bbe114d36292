"""The bytes and launches of torch.compile with cuDNN on an H100, counted without a GPU by the rule of `explain`.

A count takes up to minutes, so the suite's are kept in `counts.csv`. `python -m benchmarks.inductor` takes them again.
"""

from __future__ import annotations

import csv
from pathlib import Path

COUNTS = Path(__file__).with_name("counts.csv")


def recorded() -> dict[tuple[str, str], dict[str, str]]:
    """Return the rows of `counts.csv` by model and step."""
    with COUNTS.open(newline="") as file:
        return {(row["model"], row["step"]): row for row in csv.DictReader(file)}
