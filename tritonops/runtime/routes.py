"""What stands between a call and its kernels: a compiler, a transform, a dispatch mode, a trace, or nothing."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from tritonops import _torch
from tritonops._torch import TorchDispatchMode, current_dispatch_mode, dispatch_modes, has_storage, is_zero_tensor

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_OPTION_TYPES = frozenset({bool, int, float, str, tuple})

open_traces: list[Any] = []  # in any thread; while it is empty, a launch need not look for one


class PassiveMode(TorchDispatchMode):
    """A mode that only watches PyTorch's own ops, and so must not change the route that ours take."""


def current_trace() -> Any:
    """Return the `replay.trace.Trace` that takes this thread's launches, or None.

    Autograd hands its threads the caller's dispatch modes, so backward finds it too.
    """
    mode = current_dispatch_mode() if open_traces else None
    return mode if mode in open_traces else None


def is_plain_call(args: tuple[Any, ...]) -> bool:
    """Whether nothing traces or transforms a call on `args`, so that it may skip PyTorch's dispatcher."""
    if torch.compiler.is_compiling() or is_transformed():
        return False
    for arg in args:
        if arg is None:
            continue
        if type(arg) in PLAIN_TYPES:
            if arg.is_meta or arg.is_neg() or is_zero_tensor(arg) or not has_storage(arg):
                return False
        elif type(arg) not in _OPTION_TYPES and isinstance(arg, torch.Tensor):  # `isinstance` is slow to say no
            return False
    if _torch.count_dispatch_modes():
        return all(isinstance(mode, PassiveMode) for mode in dispatch_modes())
    return not _torch.jit_trace()


def is_recorded() -> bool:
    """Whether this call's ops are recorded or transformed one by one, so that each needs a derivative of its own.

    AOTAutograd does not count: it follows a `torch.autograd.Function` through its forward and its backward.
    """
    is_traced = torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting() or _torch.jit_trace()
    return (bool(is_traced) and not is_exporting_inference()) or is_transformed()


class _Thread(threading.local):
    exports_inference = False


_thread = _Thread()


def is_exporting_inference() -> bool:
    """Whether `torch.export` is recording a fused graph for inference, which takes the ops that it would on a GPU."""
    return not torch.compiler.is_dynamo_compiling() and _thread.exports_inference


@contextlib.contextmanager
def exporting_inference(on: bool = True) -> Iterator[None]:
    outer, _thread.exports_inference = _thread.exports_inference, on
    try:
        yield
    finally:
        _thread.exports_inference = outer


def is_transformed() -> bool:
    return _torch.are_transforms_active() or _torch.is_in_dual_level()
