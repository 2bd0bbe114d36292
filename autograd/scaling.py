"""A per-channel scale and shift after a convolution or a linear layer, folded into its weight and bias.

What is left is a plain layer, whose epilogue can take the residual and the activation, and whose backward makes no pass
for the scale. The fold is one generated kernel each way, the size of the weight. Under autocast it is the cast as well.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops.autograd.batch_normalization.arguments import Norm
from tritonops.autograd.common.arguments import Maybe
from tritonops.autograd.fused import fuse

SCALES, SHIFTS = ("mul", "div"), ("add", "sub")


def may_fold(weight: Tensor, dtype: torch.dtype, scales: Sequence[Maybe], is_large: bool) -> bool:
    """`is_large` says that the activations outweigh the weight. If they do not, only a cast makes the fold free."""
    # A learnt scale may start at 1e-6. In float16 the scaled weight would be zero, and stop every gradient.
    may_vanish = dtype == torch.float16 and any(scale is not None and scale.requires_grad for scale in scales)
    return not may_vanish and (is_large or weight.dtype != dtype)


@fuse
def _fold(weight: Any, bias: Any, dtype: torch.dtype, ops: tuple[str, ...], *vectors: Any) -> list[Any]:
    for op, vector in zip(ops, vectors, strict=True):
        if vector is None:
            continue
        if op in SCALES:
            weight = getattr(torch, op)(weight, vector)
        if bias is not None:
            bias = getattr(torch, op)(bias, vector)
        elif op in SHIFTS:
            bias = vector if op == "add" else -vector
    return [each.to(dtype) for each in (weight, bias) if each is not None]


@fuse
def _fold_norm(weight: Any, bias: Any, dtype: torch.dtype, eps: float, mean: Any, var: Any, *affine: Any) -> list[Any]:
    return _fold(weight, bias, dtype, ("sub", "mul", "mul", "add"), mean, (var + eps).rsqrt(), *affine)


def _along(weight: Tensor, axis: int, vectors: Sequence[Maybe]) -> list[Maybe]:
    """Each vector in the shape in which it multiplies the weight's `axis`."""
    return [vector if vector is None else vector.reshape(-1, *[1] * (weight.ndim - 1 - axis)) for vector in vectors]


def fold_steps(
    weight: Tensor, bias: Maybe, axis: int, dtype: torch.dtype, ops: tuple[str, ...], *vectors: Tensor
) -> tuple[Tensor, Maybe]:
    """The weight and bias, in `dtype`, of the layer and `ops` in one. The weight's `axis` has the result's channels."""
    bias, *operands = _along(weight, axis, (bias, *vectors))
    weight, *shift = _fold(weight, bias, dtype, ops, *operands)
    return weight, shift[0].reshape(-1) if shift else None


def fold_norm(weight: Tensor, bias: Maybe, axis: int, dtype: torch.dtype, norm: Norm) -> tuple[Tensor, Tensor]:
    """The same for a batch norm with frozen statistics."""
    bias, *vectors = _along(weight, axis, (bias, *norm[:4]))
    weight, shift = _fold_norm(weight, bias, dtype, norm.eps, *vectors)
    return weight, shift.reshape(-1)
