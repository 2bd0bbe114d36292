"""A per-channel scale and shift after a convolution or a linear layer: a layer scale, or a frozen batch norm.

Forward applies them to the float32 accumulator. For backward they are folded into the weight and bias, by one generated
kernel each way. What autograd sees is then a plain layer, which stores no activation and makes no pass for the scale.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.batch_normalization.arguments import Norm, statistics_of_now
from tritonops.autograd.fused import fuse
from tritonops.kernels.arguments import Maybe
from tritonops.kernels.common.indexing import accumulator_dtype

SCALES, SHIFTS = ("mul", "div"), ("add", "sub")


class Affine(Norm):
    """A frozen norm without statistics, which only multiplies by its weight and adds its bias."""

    def with_statistics(self) -> Norm:
        mean, var = _neutral_statistics(self.weight.detach())  # type: ignore[union-attr]
        return Norm(mean, var, self.weight, self.bias, eps=self.eps)


class Scaling(NamedTuple):
    """What a block takes in place of a norm: scales and then shifts, each with one number for each channel."""

    ops: tuple[str, ...]
    vectors: tuple[Tensor, ...]
    may_narrow: bool = False  # whether the result may keep the layer's dtype where the vectors have a wider one

    @property
    def training(self) -> bool:
        return False

    def result_dtype(self, dtype: torch.dtype) -> torch.dtype:
        dtypes = (vector.dtype for vector in self.vectors)
        return dtype if self.may_narrow else functools.reduce(torch.promote_types, dtypes, dtype)

    def as_norm(self, dtype: torch.dtype) -> Affine:
        """Merge the steps into one scale and one shift, for a result in `dtype`."""
        wide, vectors = accumulator_dtype(dtype), [vector.reshape(-1) for vector in self.vectors]
        if self.ops not in (("mul",), ("mul", "add")) or any(vector.dtype not in (dtype, wide) for vector in vectors):
            vectors = _scale_and_shift(wide, self.ops, *vectors)
        return Affine(None, None, *vectors, eps=0.0)  # type: ignore[arg-type, misc]

    def applied(self, y: Tensor, trailing_axes: int) -> Tensor:
        """Apply the steps in a pass of their own, to a `y` with this many axes after its channels."""
        vectors = [vector.reshape(-1, *[1] * trailing_axes) for vector in self.vectors]
        return _applied(y, self.result_dtype(y.dtype), self.ops, *vectors)


@fuse
def _applied(y: Any, dtype: torch.dtype, ops: tuple[str, ...], *vectors: Any) -> Any:
    for op, vector in zip(ops, vectors, strict=True):
        y = getattr(torch, op)(y, vector)
    return y.to(dtype)


@fuse
def _scale_and_shift(dtype: torch.dtype, ops: tuple[str, ...], *vectors: Any) -> list[Any]:
    count, like = sum(op in SCALES for op in ops), vectors[0].to(dtype)
    scale = _applied(like.ones_like(), dtype, ops[:count], *vectors[:count])
    return [scale, _applied(like.zeros_like(), dtype, ops[count:], *vectors[count:])] if ops[count:] else [scale]


@fuse
def _neutral_statistics(like: Any) -> tuple[Any, Any]:
    return like.zeros_like(), like.ones_like()


def may_fold(weight: Tensor, dtype: torch.dtype, is_large: bool) -> bool:
    """Whether a fold pays. Unless the activations outweigh the weight (`is_large`), only a cast makes it free.

    float16 lacks the range: a weight times 1e-6 would be zero there, and stop every gradient.
    """
    return dtype != torch.float16 and (is_large or weight.dtype != dtype)


@fuse
def _fold(weight: Any, bias: Any, dtype: torch.dtype, eps: float, mean: Any, var: Any, scale: Any, shift: Any) -> Any:
    wide = accumulator_dtype(dtype)
    if mean is not None:
        rstd = (var.to(wide) + eps).rsqrt()
        scale, bias = rstd if scale is None else rstd * scale, -mean if bias is None else bias - mean
    bias = None if bias is None else bias * scale
    bias = bias if shift is None else shift if bias is None else bias + shift
    return [each.to(dtype) for each in (weight * scale, bias) if each is not None]


def folded(weight: Tensor, bias: Maybe, axis: int, dtype: torch.dtype, norm: Norm) -> tuple[Tensor, Maybe]:
    """Fold a frozen norm into a layer's weight and bias, in `dtype`. The weight's `axis` has the channels."""
    shape = (-1, *[1] * (weight.ndim - 1 - axis))
    bias, *vectors = (
        each if each is None else each.reshape(shape) for each in (bias, *statistics_of_now(norm).vectors)
    )
    weight, *shift = _fold(weight, bias, dtype, norm.eps, *vectors)
    return weight, shift[0].reshape(-1) if shift else None
