"""The `out=` and `inplace=` arguments of PyTorch's functions.

In eager mode a kernel writes straight to the destination where that is safe. Otherwise the result is copied there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tritonops.autograd.common.arguments import needs_gradient
from tritonops.autograd.common.operator import is_plain_call, shares_memory
from tritonops.codegen.expression import category
from tritonops.errors import ArgumentError
from tritonops.runtime import target_for

Call = Callable[..., torch.Tensor]  # what `register` returned for the definition


def into(op: str, definition: Any, call: Call, args: tuple[Any, ...], out: torch.Tensor) -> torch.Tensor:
    """The op's result, in `out`. The definition's `kernels_into` takes a result with any strides."""
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"{op}: out must be a tensor, got {type(out).__name__}")
    if needs_gradient(out, *args):
        raise ArgumentError(f"{op}: out= does not support autograd, but an argument requires a gradient")
    is_plain = is_plain_call((out, *args))
    result = definition.outputs(*args) if is_plain else call(*args)
    if out.device != result.device or category(result.dtype) > category(out.dtype):
        raise ArgumentError(
            f"{op}: the result is {result.dtype} on {result.device}, "
            f"which can't be cast to out, {out.dtype} on {out.device}"
        )
    if out.shape != result.shape:
        if any(out is arg for arg in args):
            raise ArgumentError(
                f"{op}: out is an operand of shape {tuple(out.shape)}, but the result's is {tuple(result.shape)}"
            )
        out.resize_(result.shape)
    _check_distinct(op, out)
    if is_plain and out.dtype == result.dtype and _can_overwrite(out, args):
        return _overwrite(definition, args, out)
    return out.copy_(call(*args) if is_plain else result)


def in_place(op: str, definition: Any, call: Call, args: tuple[Any, ...], saves_input: bool) -> torch.Tensor:
    """The op's result, written over its first argument. `saves_input`: its backward reads that argument."""
    input, tracked = args[0], needs_gradient(*args)
    _check_distinct(op, input)
    if is_plain_call(args) and _can_overwrite(input, args):
        if not tracked:
            return _overwrite(definition, args, input)
        if not (saves_input or input.is_leaf or input._is_view()):  # `copy_` knows which of these autograd forbids
            return _InPlace.apply(*args, definition)
    return input.copy_(call(input.clone() if tracked and saves_input else input, *args[1:]))


class _InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> torch.Tensor:
        ctx.definition, args = args[-1], args[:-1]
        ctx.mark_dirty(_overwrite(ctx.definition, args, args[0]))
        ctx.definition.setup_context(ctx, args, args[0])
        return args[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return *ctx.definition.backward(ctx, *grads), None


def _check_distinct(op: str, out: torch.Tensor) -> None:
    if out.numel() and any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ArgumentError(
            f"{op}: unsupported operation: more than one element of the written-to tensor refers to a single memory "
            f"location (shape {tuple(out.shape)}, strides {out.stride()}); clone it first"
        )


def _can_overwrite(out: torch.Tensor, args: tuple[Any, ...]) -> bool:
    """Whether kernels serve `out`, and read it, if at all, just where they write it."""
    if target_for(out) is None or (out.is_inference() and not torch.is_inference_mode_enabled()):
        return False
    return not any(isinstance(arg, torch.Tensor) and arg is not out and shares_memory(arg, out) for arg in args)


def _overwrite(definition: Any, args: tuple[Any, ...], out: torch.Tensor) -> torch.Tensor:
    definition.kernels_into(target_for(out), out, *args)
    torch.autograd.graph.increment_version(out)
    return out
