"""`exclude=`: the modules that stay on PyTorch's kernels."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable
from typing import Any

from torch import nn

from tritonops.errors import ArgumentError

Pattern = str | type[nn.Module]


def _matches(pattern: Pattern, name: str, module: nn.Module) -> bool:
    return fnmatch.fnmatchcase(name, pattern) if isinstance(pattern, str) else isinstance(module, pattern)


def checked_patterns(op: str, exclude: Any, model: nn.Module | None) -> tuple[Pattern, ...]:
    """One pattern or several. Each name or glob must match a module of `model`."""
    patterns = tuple(exclude) if isinstance(exclude, Iterable) and not isinstance(exclude, str) else (exclude,)
    for pattern in patterns:
        if not isinstance(pattern, str):
            if not (isinstance(pattern, type) and issubclass(pattern, nn.Module)):
                raise TypeError(f"{op}: exclude takes names, glob patterns and module classes, got {pattern!r}")
        elif model is None:
            raise ArgumentError(f"{op}: exclude has the name {pattern!r}, but a function was compiled, not a module")
        elif not any(_matches(pattern, *named) for named in model.named_modules(remove_duplicate=False)):
            names = ", ".join(name for name, _ in model.named_children())
            raise ArgumentError(f"{op}: exclude has {pattern!r}, which matches no module; the children are: {names}")
    return patterns


def excluded_modules(model: nn.Module, patterns: tuple[Pattern, ...]) -> set[int]:
    """The ids of the modules that match, with all below them."""
    named = model.named_modules(remove_duplicate=False) if patterns else ()
    found = [module for name, module in named if any(_matches(pattern, name, module) for pattern in patterns)]
    return {id(inner) for module in found for inner in module.modules()}
