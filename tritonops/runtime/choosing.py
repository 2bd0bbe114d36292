"""Who chooses the plan of a GEMM, where the estimate and the tuning cache do not. `kernels/gemm/tuner.py` asks here.

A chooser is a hashable function from a `GemmProblem` to its plan.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol


class Chooser(Protocol):
    def __call__(self, problem: Any, /) -> Any: ...


class _Thread(threading.local):
    chooser: Chooser | None = None  # of the model that is running, or that ran the forward of this backward
    running_pass: Callable[..., Any] | None = None  # a `functools.partial` of the call that wants the plan


thread = _Thread()
overrides: list[Chooser] = []  # for threads without a chooser, as the modes are; the innermost is last


@contextlib.contextmanager
def choosing_by(chooser: Chooser | None) -> Iterator[None]:
    """Let `chooser` plan this thread's GEMMs, and those of their backward."""
    outer, thread.chooser = thread.chooser, chooser
    try:
        yield
    finally:
        thread.chooser = outer
