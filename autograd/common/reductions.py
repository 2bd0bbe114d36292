"""Reductions that other ops' backward passes use."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tritonops._torch import constant_under_compile
from tritonops.autograd.common.generated import FusedOp
from tritonops.codegen.builder import Builder
from tritonops.codegen.derivatives import sum_to
from tritonops.errors import ArgumentError
from tritonops.geometry import broadcasts_to, surely


def sum_to_shape(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Sum over the axes along which `shape` was broadcast to give `tensor`, in a fixed order. Differentiable.

    The result is `tensor` or a view of it if there is nothing to sum, and contiguous otherwise.
    """
    extra = tensor.dim() - len(shape)
    if not broadcasts_to(shape, tensor.shape):
        raise ArgumentError(f"sum_to_shape: {tuple(shape)} does not broadcast to {tuple(tensor.shape)}")
    spread, target = (tuple([not surely(size == 1) for size in sizes]) for sizes in (tensor.shape, shape))
    if spread == (False,) * extra + target:
        return tensor.view(shape) if extra else tensor
    return FusedOp(_sum_text(tensor.dtype, spread, target), None, (tensor,)).run()[0]


class _Broadcast(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        return tensor.expand(shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensor, _ = inputs
        ctx.shape = tensor.shape

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return sum_to_shape(grad, ctx.shape), None


def broadcast_to(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """`tensor.expand(shape)`, whose gradient our kernel sums."""
    if tensor.ndim == len(shape) and all(surely(own == size) for own, size in zip(tensor.shape, shape, strict=True)):
        return tensor
    return _Broadcast.apply(tensor, shape) if tensor.requires_grad else tensor.expand(shape)


@constant_under_compile
def _sum_text(dtype: torch.dtype, spread: tuple[bool, ...], target: tuple[bool, ...]) -> str:
    return _traced_sum(dtype, spread, target)


@functools.cache
def _traced_sum(dtype: torch.dtype, spread: tuple[bool, ...], target: tuple[bool, ...]) -> str:
    builder = Builder("sum_to_shape")
    return builder.finish([sum_to(builder.tensor(0, dtype, len(spread)), spread, target)]).text
