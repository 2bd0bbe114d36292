"""Replaces a model's file and its data file, so that the old model or the new one is whole at every moment."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.files.reading import read_model
from tritonops.onnx_import.files.storage import stored_tensors
from tritonops.runtime.files import create, permissions, replacing


@contextlib.contextmanager
def destination(path: Path, with_data: bool) -> Iterator[tuple[IO[bytes], IO[bytes] | None]]:
    """Open the new file for `path`, and a data file if one is wanted. Neither is more public than what it replaces."""
    old = _own_data_files(path)
    obsolete, new, written = _unshared(path, old), [], None
    try:
        with replacing(path) as file, contextlib.ExitStack() as stack:
            written = os.fstat(file.fileno())
            mode = functools.reduce(operator.and_, map(permissions, old), written.st_mode & 0o777)
            if old:  # weights that were in a private data file may now be in the model's own
                os.fchmod(file.fileno(), mode)
            data = stack.enter_context(_new_data_file(path, mode)) if with_data else None
            new += [Path(data.name)] if data else []
            yield file, data
            if data:
                data.flush()
                os.fsync(data.fileno())
    finally:
        # An interrupt can come just after the rename, so only the folder knows which model is there now.
        is_replaced = written is not None and os.path.lexists(path) and os.path.samestat(path.lstat(), written)
        for each in obsolete if is_replaced else new:
            each.unlink(missing_ok=True)


def _new_data_file(path: Path, mode: int) -> IO[bytes]:
    """Open a data file under a name that no file has, since the model that is about to be replaced needs its own."""
    for attempt in itertools.count():
        with contextlib.suppress(FileExistsError):
            return create(Path(f"{path}.{attempt}.data" if attempt else f"{path}.data"), mode)
    raise AssertionError


def _data_names(path: Path) -> set[str]:
    """Return the data files that the model at `path` refers to. There are none if it is no model."""
    try:
        tensors = stored_tensors(read_model(path)[0])
    except OnnxError:
        return set()
    return {os.path.normpath(entry.value) for t in tensors for entry in t.external_data if entry.key == "location"}


def _own_data_files(path: Path) -> list[Path]:
    """Return the data files of the model at `path` that are named after it, as `save` names them."""
    if path.is_symlink() or not path.is_file():
        return []
    pattern = re.compile(re.escape(path.name) + r"(\.\d+)?\.data")
    names = {name for name in os.listdir(path.parent) if pattern.fullmatch(name)}
    return [path.with_name(name) for name in names and names & _data_names(path) if path.with_name(name).is_file()]


def _unshared(path: Path, data_files: list[Path]) -> list[Path]:
    """Return the data files that no other model in the folder needs, as a backup of the one at `path` would."""
    if not data_files or path.stat().st_nlink > 1:
        return []
    size, needed = path.stat().st_size, set()
    for other in path.parent.iterdir():
        if other.suffix == ".data" or not other.is_file() or other.samefile(path):
            continue
        if (
            ".onnx" in other.name
            or path.name in other.name
            or other.suffix == path.suffix
            or other.stat().st_size == size
        ):
            try:
                needed |= _data_names(other)
            except OSError:
                return []
    return [each for each in data_files if each.name not in needed]
