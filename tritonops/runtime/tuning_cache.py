"""The tuner's winners on disk: one JSON file for each card and Triton version, with an entry for each size class.

It also holds the times of our plans beside cuDNN's and cuBLAS's, which only a model that races them looks at.
A file of the same name in `tuned/`, beside this module, ships with the package. The user's own entries outrank it.
"""

from __future__ import annotations

import fcntl
import functools
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import triton

from tritonops.geometry import Ints
from tritonops.runtime.files import replacing
from tritonops.runtime.targets import Target

FORMAT = 1  # part of each file's name too, so that releases with different formats never overwrite each other
TRITON_VERSION: str = triton.__version__
SHIPPED = Path(__file__).with_name("tuned")
_RENAMED_PLANNERS = {"gather_product": "plan_conv", "wgrad_product": "plan_conv_wgrad"}  # as release 0.1 wrote them


class Winner(NamedTuple):
    """Names one of the candidates that a plan offers, so that a stale or false entry can do no harm."""

    tile: Ints
    box: Ints | None
    splits: int
    portable: bool = False  # it is a candidate of the portable plan
    schedule: str = ""  # as in `GemmConfig`

    def __str__(self) -> str:
        form = "pointers" if self.box is None else f"TMA {'×'.join(map(str, self.box))}".strip()
        how = f" in {self.splits} splits" * (self.splits > 1) + f" ({self.schedule})" * bool(self.schedule)
        return f"{'×'.join(map(str, self.tile[:3]))} by {form}{how}"


class Race(NamedTuple):
    """The microseconds of a pass on our plan, and on the faster library."""

    library: str
    ours: float | None  # None if our values were wrong
    theirs: float | None  # None if no library has the problem


class _Table(NamedTuple):
    winners: dict[str, Winner]
    races: dict[str, Race]

    def part_for(self, entry: Winner | Race) -> dict[str, Any]:
        return self.races if isinstance(entry, Race) else self.winners


def path_for(target: Target) -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = Path(os.environ.get("TRITONOPS_CACHE_DIR") or caches / "tritonops")
    name = f"{target.card or target.name}-triton-{TRITON_VERSION}-v{FORMAT}"
    return folder / (re.sub(r"[^\w.]+", "-", name) + ".json")


def winners(target: Target) -> dict[str, Winner]:
    """Return the target's winners by size class. The files are read once in a process."""
    return _table(path_for(target)).winners


def races(target: Target) -> dict[str, Race]:
    return _table(path_for(target)).races


def reload(target: Target) -> None:
    """Add the entries that other processes have written since."""
    table = _table(path_for(target))
    for known, found in zip(table, _read(path_for(target), warns=False), strict=True):
        known.update(found | known)  # type: ignore[attr-defined, operator]


def keep(target: Target, key: str, entry: Winner | Race, replaces: bool = True) -> None:
    """Add an entry to what the file holds now, which another process may have changed.

    Unless it `replaces`, an entry that the file has stands, here too. So ranks that tune at once make the same choice.
    """
    path = path_for(target)
    _table(path).part_for(entry)[key] = entry
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            stored = _read(path)
            part = stored.part_for(entry)
            _table(path).part_for(entry)[key] = part[key] = entry if replaces else part.get(key, entry)
            parts = {name: {k: each._asdict() for k, each in part.items()} for name, part in stored._asdict().items()}
            with replacing(path) as file:
                file.write(json.dumps({"format": FORMAT, **parts}, sort_keys=True).encode())
    except OSError as error:
        warnings.warn(f"tritonops: tuned plans last only for this process: {error}", stacklevel=2)


@functools.cache
def _table(path: Path) -> _Table:
    shipped, own = _read(SHIPPED / path.name), _read(path)
    return _Table(shipped.winners | own.winners, shipped.races | own.races)


def _read(path: Path, warns: bool = True) -> _Table:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}")
        return _Table(
            {_current_name(key): _winner(**entry) for key, entry in content["winners"].items()},
            {key: _race(**entry) for key, entry in content.get("races", {}).items()},
        )
    except (FileNotFoundError, NotADirectoryError):
        return _Table({}, {})
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        if warns:
            warnings.warn(f"tritonops: ignoring the damaged tuning cache {str(path)!r}: {error!r}", stacklevel=2)
        return _Table({}, {})


def _race(library: Any, ours: Any, theirs: Any) -> Race:
    return Race(str(library), *(None if time is None else float(time) for time in (ours, theirs)))


def _current_name(size_class: str) -> str:
    planner, space, rest = size_class.partition(" ")
    return _RENAMED_PLANNERS.get(planner, planner) + space + rest


def _winner(tile: Any, box: Any, splits: Any, portable: Any, schedule: Any = "") -> Winner:
    """Make a `Winner` from a file's entry. Those of release 0.1 have no schedule."""
    box = None if box is None else tuple(map(int, box))
    return Winner(tuple(map(int, tile)), box, int(splits), bool(portable), str(schedule))
