"""For a kernel that does the work of several passes: whether a library has won one of those passes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tritonops import _torch
from tritonops.kernels.racing import Racer
from tritonops.replay.trace import Trace
from tritonops.runtime.choosing import choosing_by, thread


class _Won(Exception):
    pass


def _stop(*_: Any) -> None:
    raise _Won


def library_wins(passes: Callable[[], Any]) -> bool:
    """Plan the passes, which races them if the model asks for that, and launch none of them."""
    if not isinstance(racer := thread.chooser, Racer):
        return False
    if racer.only_lists:  # The caller's trace wants the launches of their trials.
        passes()
        return False
    try:
        with _torch.no_dispatch_modes(), Trace(), choosing_by(racer._replace(witness=_stop)):
            passes()
    except _Won:
        return True
    return False
