"""What stands between a call and its kernels: a compiler, a transform, a dispatch mode, a trace, or nothing."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _get_current_dispatch_mode_stack

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_OPTION_TYPES = frozenset({type(None), bool, int, float, str, tuple})

open_traces: list[Any] = []  # in any thread; while it is empty, a launch need not look for one


class PassiveMode(TorchDispatchMode):
    """A mode that only watches PyTorch's own ops, and so must not change the route that ours take."""


def current_trace() -> Any:
    """Return the `replay.trace.Trace` that takes this thread's launches, or None.

    Autograd hands its threads the caller's dispatch modes, so backward finds it too.
    """
    mode = _get_current_dispatch_mode() if open_traces else None
    return mode if mode in open_traces else None


def is_plain_call(args: tuple[Any, ...]) -> bool:
    """Whether nothing traces or transforms a call on `args`, so that it may skip PyTorch's dispatcher."""
    if torch.compiler.is_compiling() or is_transformed():
        return False
    for arg in args:
        kind = type(arg)
        if kind in _OPTION_TYPES:  # `isinstance` is slow to say no
            continue
        if kind not in PLAIN_TYPES:
            if isinstance(arg, torch.Tensor):
                return False
        elif arg.is_meta or arg.is_neg() or arg._is_zerotensor() or not torch._C._has_storage(arg):
            return False
    if torch._C._len_torch_dispatch_stack():
        return all(isinstance(mode, PassiveMode) for mode in _get_current_dispatch_mode_stack())
    return not torch._C._get_tracing_state()


def is_recorded() -> bool:
    """Whether this call's ops are recorded or transformed one by one, so that each needs a derivative of its own.

    AOTAutograd does not count: it follows a `torch.autograd.Function` through its forward and its backward.
    """
    is_traced = torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting() or torch._C._get_tracing_state()
    return bool(is_traced) or is_transformed()


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
