"""Lets Triton's cache of kernels serve from a folder that is read-only, or that has been moved.

Triton notes each kernel's files by their absolute paths, so a moved cache would quietly compile again. And it raises if
it cannot write, be it only for the module that it builds to call the driver.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import FileCacheManager

MENUS = "tritonops-menus"  # the subfolder that marks a cache as filled for serving


def folder() -> Path:
    return Path(triton.knobs.cache.dir)


def is_read_only() -> bool:
    return folder().is_dir() and not os.access(folder(), os.W_OK)


@functools.cache
def _overflow() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tritonops-kernels-")


def writable_folder() -> Path:
    """Return where new kernels go. Beside a read-only cache that is a folder which lasts as long as the process."""
    return Path(_overflow().name) if is_read_only() else folder()


class _PortableCache(FileCacheManager):
    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        if override or dump:
            super().__init__(key, override, dump)
        else:
            self.key, self.cache_dir, self.lock_path = key, str(folder() / key), ""
        self._is_cache = not (override or dump)

    def get_file(self, filename: str) -> str | None:
        if found := super().get_file(filename):
            return found
        is_spilled = self._is_cache and _overflow.cache_info().currsize
        return str(path) if is_spilled and (path := Path(_overflow().name, self.key, filename)).exists() else None

    def get_group(self, filename: str) -> dict[str, str] | None:
        if index := self.get_file(f"__grp__{filename}"):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # a damaged entry is a missing one
                paths = {
                    name: Path(index).with_name(name) for name in json.loads(Path(index).read_bytes())["child_paths"]
                }
                return (
                    {name: str(path) for name, path in paths.items()} if all(map(Path.exists, paths.values())) else None
                )
        return None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        if self._is_cache:
            self.cache_dir = str(writable_folder() / self.key)
            os.makedirs(self.cache_dir, exist_ok=True)
        return super().put(data, filename, binary)


def adopt() -> None:
    """Take over from Triton's own manager if the cache is read-only or was filled for serving. A user's is kept."""
    if triton.knobs.cache.manager_class is None and (is_read_only() or os.path.isdir(folder() / MENUS)):
        triton.knobs.cache.manager_class = _PortableCache
