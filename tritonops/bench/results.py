"""The file of results: one JSON object, written whole again as each row comes."""

from __future__ import annotations

import dataclasses
import json
import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tritonops.bench.cases import EAGER, OURS
from tritonops.bench.machine import REHEARSAL, TIMED, UNTIMED
from tritonops.errors import ArgumentError
from tritonops.runtime.files import replacing

FORMAT = 1

Row = dict[str, Any]


def key_of(row: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(row[field] for field in ("suite", "name", "step", "dtype", "layout"))


def title_of(row: Mapping[str, Any]) -> str:
    return " ".join(filter(None, key_of(row)[1:]))


def ratio(row: Row, rival: str, clock: str = "device") -> float | None:
    """Return the rival's time over ours, so that more than 1 is a win."""
    times = row.get("times", {})
    return times[rival][clock] / times[OURS][clock] if rival in times and OURS in times else None


def counted_share(row: Row, rival: str, field: str = "moved") -> float | None:
    """Return our bytes or launches over the rival's, so that less than 1 is a win."""
    theirs = row.get("counted", {}).get(rival, {}).get(field)
    return row[field] / theirs if theirs else None


def lost(row: Row) -> float | None:
    """Return the microseconds that we lose to eager PyTorch in all of a block's places, or if untimed the bytes."""
    times, eager, count = row.get("times", {}), row.get("counted", {}).get(EAGER), len(row.get("places", [""]))
    if OURS in times and EAGER in times:
        return (times[OURS]["device"] - times[EAGER]["device"]) * count
    return (row["moved"] - eager["moved"]) * count if eager else None


def mean_ratio(ratios: Iterable[float | None]) -> float | None:
    known = [each for each in ratios if each is not None]
    return statistics.geometric_mean(known) if known else None


@dataclasses.dataclass
class Results:
    machine: dict[str, Any]
    rows: dict[tuple[str, ...], Row] = dataclasses.field(default_factory=dict)

    @property
    def kind(self) -> str:
        return self.machine["kind"]

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows.values() if "failure" in row]

    def add(self, row: Row) -> None:
        self.rows[key_of(row)] = row

    def write(self, path: Path) -> None:
        rows = ",\n".join(json.dumps(row, ensure_ascii=False) for row in self.rows.values())
        with replacing(path) as file:
            file.write(
                f'{{"format": {FORMAT}, "machine": {json.dumps(self.machine)}, "rows": [\n{rows}\n]}}\n'.encode()
            )

    @classmethod
    def read(cls, path: Path) -> Results:
        try:
            content = json.loads(path.read_bytes())
            if content["format"] != FORMAT:
                raise ValueError(f"its format is {content['format']!r}, and this release reads {FORMAT}")
            results = cls(content["machine"], {key_of(row): row for row in content["rows"]})
            if results.kind not in (TIMED, UNTIMED, REHEARSAL) or not {"card", "versions"} <= results.machine.keys():
                raise ValueError("it does not say what it was made on")
        except (ValueError, LookupError, TypeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ArgumentError(f"{str(path)!r} is not a file of benchmark results: {reason}") from error
        return results
