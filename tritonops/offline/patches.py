"""Temporary changes to attributes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any


class Patches(contextlib.ExitStack):
    """Undoes its changes on exit, last first."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Give `wrapper` the present attribute as its first argument, so that wrappers stack."""
        bind = functools.partialmethod if isinstance(owner, type) else functools.partial
        self.set(owner, name, bind(wrapper, getattr(owner, name)))
