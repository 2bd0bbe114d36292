"""The `out=` and `inplace=` arguments of PyTorch's functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tritonops.codegen.builder import FusionError, Value
from tritonops.errors import ArgumentError


def into(op: str, out: torch.Tensor | None, function: Callable[..., torch.Tensor], *operands: Any) -> torch.Tensor:
    """`function(*operands)`, written to `out` if there is one."""
    if out is None:
        return function(*operands)
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"{op}: out must be a tensor, got {type(out).__name__}")
    tensors: Sequence[torch.Tensor] = [value for value in (out, *operands) if isinstance(value, torch.Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise ArgumentError(f"{op}: out= does not support autograd, but an argument requires a gradient")
    result = function(*operands)
    if out.device != result.device or not torch.can_cast(result.dtype, out.dtype):
        raise ArgumentError(
            f"{op}: the result is {result.dtype} on {result.device}, "
            f"which can't be cast to out, {out.dtype} on {out.device}"
        )
    if out.shape != result.shape:
        if any(out is operand for operand in operands):
            raise ArgumentError(
                f"{op}: out is an operand of shape {tuple(out.shape)}, but the result's is {tuple(result.shape)}"
            )
        out.resize_(result.shape)
    return out.copy_(result)


def in_place(
    op: str, inplace: bool, function: Callable[..., torch.Tensor], input: torch.Tensor, *others: Any, saves: bool = True
) -> torch.Tensor:
    """`function(input, *others)`, written over `input` if asked. `saves`: its backward reads `input`."""
    if not inplace:
        return function(input, *others)
    if isinstance(input, Value):
        raise FusionError(f"fuse: cannot fuse {op} with inplace=True")
    kept = input.clone() if saves and input.requires_grad and torch.is_grad_enabled() else input
    return input.copy_(function(kept, *others))
