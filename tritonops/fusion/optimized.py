"""`optimize`: a second handle on a model, whose forward runs on fused kernels."""

from __future__ import annotations

import copy
import functools
import itertools
import types
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils import _pytree as pytree

from tritonops.autograd.common.operator import is_transformed
from tritonops.fusion.running import Runner, Swapping, is_tracing
from tritonops.runtime import modes

M = TypeVar("M", bound=nn.Module)


def has_use_for_kernels(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """On a CPU our ops would only call PyTorch's, so unless something watches them the model runs as it is."""
    if modes.modes or (args and getattr(args[0], "is_cuda", False)) or torch._C._len_torch_dispatch_stack():
        return True
    if not torch.cuda.is_initialized():
        return False
    values = itertools.chain(pytree.tree_leaves((args, kwargs)), module.parameters(), module.buffers())
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in values)


@functools.cache
def _optimized_class(base: type[nn.Module]) -> Any:
    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # another tracer is at work, and gets our ops
            with Swapping():
                return base.forward(self, *args, **kwargs)
        if is_tracing() or torch.jit.is_tracing() or not has_use_for_kernels(self, args, kwargs):
            return base.forward(self, *args, **kwargs)
        if is_transformed():
            with Swapping():
                return base.forward(self, *args, **kwargs)
        return runner_of(self).forward(self, args, kwargs)

    members = {
        "__slots__": ("_tritonops_runner",),  # all else is in the `__dict__` that it shares with the original
        "__module__": __name__,
        "__doc__": base.__doc__,
        "forward": forward,
        "_tritonops_base": base,
        "__reduce_ex__": lambda self, protocol: (optimize, (unoptimized(self),)),
        "__copy__": lambda self: optimize(copy.copy(unoptimized(self))),
        "__deepcopy__": lambda self, memo: optimize(copy.deepcopy(unoptimized(self), memo)),
    }
    return types.new_class(base.__name__, (base,), exec_body=lambda namespace: namespace.update(members))


def _sharing(module: nn.Module, kind: Any) -> Any:
    twin = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def unoptimized(module: M) -> M:
    base = getattr(type(module), "_tritonops_base", None)
    return module if base is None else _sharing(module, base)


def runner_of(module: Any) -> Runner:
    try:
        return object.__getattribute__(module, "_tritonops_runner")
    except AttributeError:
        object.__setattr__(module, "_tritonops_runner", Runner())
        return module._tritonops_runner


def optimize(module: M) -> M:
    """`module` on fused kernels.

    The result is an instance of the same class that shares all of `module`'s state: parameters, buffers, submodules,
    hooks and mode. Only its `forward` differs, and `module` itself still runs on PyTorch's kernels. The forward is
    traced at its first call, and again when something that it depends on has changed.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"optimize: module must be a torch.nn.Module, got {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            "optimize: module is TorchScript, which cannot be traced; pass the module that it was made from"
        )
    if "forward" in vars(module):
        raise TypeError(
            f"optimize: this {type(module).__name__}'s forward has been replaced on the instance, as torch.compile "
            "does; optimize the model first, and wrap it afterwards"
        )
    kind: Any = type(module)
    if hasattr(kind, "_tritonops_base"):
        return module
    return _sharing(module, _optimized_class(kind))


optimize.__module__ = "tritonops"  # pickles name it, so they must not depend on where it is kept
