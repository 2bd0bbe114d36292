"""Writing a file whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO


def permissions(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode) & 0o777


def create(path: Path, mode: int | None) -> IO[bytes]:
    """Open a file that must not exist yet, with exactly the permissions `mode`, or else the usual ones."""
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o666 if mode is None else mode))  # noqa: SIM115
    if mode is not None:
        with contextlib.suppress(PermissionError):  # some file systems have no permissions
            os.fchmod(file.fileno(), mode)  # the umask has no say in it
    return file


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a new file that takes the place of `path` once it is whole.

    A link at `path` is replaced, not followed. The new file has the permissions of the one that `path` leads to from
    the start, so that private contents are never readable. A folder, a pipe or a device is refused.
    """
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {str(path)!r}: its folder does not exist")
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write {str(path)!r}: it is a pipe or a device, not a plain file")
    mode = permissions(path) if path.exists() else None
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with create(temporary, mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:  # A full disk names no file, and nobody knows the temporary one.
        if error.strerror and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)
