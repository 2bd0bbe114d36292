"""`fuse`: a Python function of tensors as one generated kernel."""

from __future__ import annotations

import functools
import numbers
import sys
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tritonops import _torch
from tritonops._torch import constant_under_compile
from tritonops.autograd.common.exporting import is_onnx_export
from tritonops.autograd.common.generated import FusedOp, as_number, draw_seed
from tritonops.autograd.common.guarding import guard_on
from tritonops.codegen.binding import bind
from tritonops.codegen.builder import Value
from tritonops.codegen.expression import parse
from tritonops.codegen.plans import program_for
from tritonops.codegen.tracing import Traced, is_ours, outside_state, trace
from tritonops.codegen.views import taken
from tritonops.runtime import target_for
from tritonops.runtime.targets import TARGETS

# Dynamo can hand a string to `_traced` and guard on it, where it cannot an object.
_BY_TOKEN: weakref.WeakValueDictionary[str, FusedFunction] = weakref.WeakValueDictionary()


class FusedFunction:
    """The op that :func:`tritonops.fuse` returns. Call it as you would call the original function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._fused_function = function
        self._traces: dict[Any, Traced] = {}
        self._token = uuid.uuid4().hex
        _BY_TOKEN[self._token] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_nested = any(isinstance(value, Value) for value in (*args, *kwargs.values()))
        if is_nested or is_onnx_export():
            return self._fused_function(*args, **kwargs)
        (text, form, is_random, _), tensors, scalars = self._prepare(args, kwargs)
        if is_random:
            tensors.append(draw_seed(_device_of(tensors)))
        results = FusedOp(text, tuple(scalars) or None, tuple(tensors)).run()
        return results[0] if form == "tensor" else list(results) if form == "list" else results

    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """Return the Triton code that a call with these arguments launches. CPU tensors get the code for an H100."""
        (text, _, is_random, _), tensors, scalars = self._prepare(args, kwargs)
        if is_random:
            tensors.append(torch.empty((), dtype=torch.int64, device=_device_of(tensors)))
        binding = bind(parse(text), (*tensors, *scalars))
        chosen = None if binding.device.type == "meta" else target_for(torch.empty(0, device=binding.device))
        steps = program_for(binding, chosen or TARGETS["sm_90"]).steps
        return "\n\n".join(step.source for step in steps if step.source)

    def _prepare(self, args: Any, kwargs: dict[str, Any]) -> tuple[Traced, list[torch.Tensor], list[Any]]:
        values = (*args, *kwargs.values())
        tensors, scalars = [], []
        signature: list[tuple[Any, ...]] = []
        for value in values:
            if isinstance(value, torch.Tensor):
                tensors.append(value)
                signature.append(("tensor", value.dtype, value.dim()))
            elif isinstance(value, (numbers.Real, torch.SymInt, torch.SymFloat)) and not isinstance(value, bool):
                scalars.append(as_number("fuse", value, values))
                is_float = isinstance(scalars[-1], (float, torch.SymFloat))
                signature.append(("number", torch.float64 if is_float else torch.int64))
            else:
                signature.append(("constant", value))
        traced = _traced(self._token, tuple(signature), tuple(kwargs))
        if views := traced[3]:
            tensors = tensors + [taken(view, tensors, scalars) for view in views]
        return traced, tensors, scalars

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self._fused_function, "__qualname__", "")
        is_decorated = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_decorated else (fuse, (self._fused_function,))


def _device_of(tensors: list[torch.Tensor]) -> torch.device:
    """A CPU tensor without axes may stand beside tensors on a GPU."""
    return ([tensor for tensor in tensors if not tensor.is_cpu] or tensors)[0].device


@constant_under_compile
def _traced(token: str, signature: tuple[Any, ...], keywords: tuple[str, ...]) -> Traced:
    traced = _current_trace(token, signature, keywords)
    if _torch.TracingContext.try_get() and not is_ours(_BY_TOKEN[token]._fused_function):
        text = "a fused function reads something that has changed"
        guard_on(lambda _: token in _BY_TOKEN and _current_trace(token, signature, keywords) == traced, text)
    return traced


def _current_trace(token: str, signature: tuple[Any, ...], keywords: tuple[str, ...]) -> Traced:
    owner = _BY_TOKEN[token]
    state = outside_state(owner._fused_function, [entry[1] for entry in signature if entry[0] == "constant"])
    key = (signature, keywords, torch.get_default_dtype(), state)
    try:
        traced = owner._traces.get(key)
    except TypeError as error:
        raise TypeError(f"fuse: an argument must be a tensor, a number or a hashable constant; {error}") from None
    if traced is None:
        traced = trace(owner._fused_function, signature, keywords)
        if state is not None:
            owner._traces[key] = traced
    return traced


def fuse(function: Callable[..., Any]) -> FusedFunction:
    """Turn a function of tensors and numbers into a differentiable op that runs as one generated kernel.

    The function is traced for each combination of dtypes, ranks and constant arguments, and again when anything else
    that it reads has changed. Pass a number that changes often as an argument, because each value of any other number
    is compiled into a kernel of its own. Half-precision values are held in float32 from the load to the store, so a
    chain rounds once where eager PyTorch rounds at each step. Reductions over different axes, or a long one over
    few rows, take more than one launch. :doc:`fuse` lists what the function may contain.

    Args:
        function: A function made of operators, PyTorch's elementwise functions and reductions, and views of its
            arguments. It returns a tensor, or a tuple or list of tensors.

    Returns:
        A callable with the arguments of `function`. A call raises :class:`FusionError` if it meets an operation that
        cannot be fused.

    Example:
        >>> centered = tritonops.fuse(lambda x, scale: (x - x.mean(-1, keepdim=True)) * scale)
        >>> centered(torch.tensor([1.0, 3.0]), 2)
        tensor([-2.,  2.])
    """
    if not callable(function):
        raise TypeError(f"fuse: function must be callable, got {type(function).__name__}")
    return FusedFunction(function)
