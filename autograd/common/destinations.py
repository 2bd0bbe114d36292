"""The `out=` and `inplace=` arguments of PyTorch's functions.

In eager mode a kernel writes straight to the destination where that is safe. Otherwise the result is copied there.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from tritonops import _torch
from tritonops._torch import shares_memory
from tritonops.autograd.common.arguments import needs_gradient
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import eager_function
from tritonops.codegen.expression import category
from tritonops.errors import ArgumentError
from tritonops.runtime import target_for
from tritonops.runtime.routes import is_plain_call


def into(name: str, op: Operator, out: torch.Tensor) -> torch.Tensor:
    """Write the op's result to `out`. The op's `kernels_into` takes a result with any strides."""
    args = op.layout.tensors(op)
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"{name}: out must be a tensor, got {type(out).__name__}")
    if needs_gradient(out, *args):
        raise ArgumentError(f"{name}: out= does not support autograd, but an argument requires a gradient")
    is_plain = is_plain_call((out, *args))
    result = op.outputs() if is_plain else op.run()
    if out.device != result.device or category(result.dtype) > category(out.dtype):
        raise ArgumentError(
            f"{name}: the result is {result.dtype} on {result.device}, "
            f"which can't be cast to out, {out.dtype} on {out.device}"
        )
    if out.shape != result.shape:
        if any(out is arg for arg in args):
            raise ArgumentError(
                f"{name}: out is an operand of shape {tuple(out.shape)}, but the result's is {tuple(result.shape)}"
            )
        out.resize_(result.shape)
    _check_distinct(name, out)
    if is_plain and out.dtype == result.dtype and _can_overwrite(out, args):
        return _overwrite(op, out)
    return out.copy_(op.run() if is_plain else result)


def in_place(name: str, op: Any, saves_input: bool) -> torch.Tensor:
    """Write the op's result over its first argument. `saves_input` says that its backward reads that argument."""
    input, *others = args = op.flat()
    tracked = needs_gradient(*args)
    _check_distinct(name, input)
    if is_plain_call(args) and _can_overwrite(input, args):
        if not tracked:
            return _overwrite(op, input)
        if not (saves_input or input.is_leaf or _torch.is_view(input)):  # `copy_` knows which of these autograd forbids
            return _in_place_function(op.__class__)(op, *op.layout.tensors(op))
    return input.copy_((op.from_flat(input.clone(), *others) if tracked and saves_input else op).run())


@functools.cache
def _in_place_function(definition: type[Operator]) -> Any:
    def forward(ctx: Any, op: Operator, input: torch.Tensor, *_: Any) -> torch.Tensor:
        ctx.mark_dirty(_overwrite(op, input))
        op.setup_context(ctx, input)
        return input

    return eager_function("_InPlace", definition.layout.tensor_names, forward, definition.backward)


def _check_distinct(name: str, out: torch.Tensor) -> None:
    if out.numel() and any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ArgumentError(
            f"{name}: unsupported operation: more than one element of the written-to tensor refers to a single memory "
            f"location (shape {tuple(out.shape)}, strides {out.stride()}); clone it first"
        )


def _can_overwrite(out: torch.Tensor, args: tuple[Any, ...]) -> bool:
    """Whether kernels serve `out`, and read it, if at all, just where they write it."""
    if target_for(out) is None or (out.is_inference() and not torch.is_inference_mode_enabled()):
        return False
    return not any(isinstance(arg, torch.Tensor) and arg is not out and shares_memory(arg, out) for arg in args)


def _overwrite(op: Any, out: torch.Tensor) -> torch.Tensor:
    op.kernels_into(target_for(out), out)
    torch.autograd.graph.increment_version(out)
    return out
