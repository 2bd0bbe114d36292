"""What cuDNN and cuBLAS offer for each kind of GEMM."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from tritonops.geometry import Ints, Window, dense_strides, prefers_channels_last
from tritonops.kernels.common.views import contiguous, moved, with_axis
from tritonops.kernels.conv import aten
from tritonops.kernels.gemm.library import Library
from tritonops.kernels.gemm.tuner import GemmProblem
from tritonops.runtime import Spec

Tensor = torch.Tensor

CUDNN, CUBLAS = "cuDNN", "cuBLAS"


def pass_of(problem: GemmProblem) -> str:
    """Return "fprop", "dgrad", "wgrad" or "matmul"; empty for a kind of GEMM that no library has."""
    planner = problem.planner.__name__
    if planner == "plan_conv":
        return "dgrad" if problem.rest[1] else "fprop"
    return {"plan_conv_wgrad": "wgrad", "plan_matmul": "matmul"}.get(planner, "")


def libraries_for(problem: GemmProblem) -> list[Library]:
    which = pass_of(problem)
    if not (which and problem.arithmetic.dtype.is_floating_point and problem.left.numel * problem.right.numel):
        return []
    if problem.output.more_k:  # Large means may yet cancel between its two products, which a library would round first.
        return []
    return [_for_matmul(problem)] if which == "matmul" else list(_for_convolution(problem, which))


def exact_sizes(problem: GemmProblem) -> str:
    """Name what a size class rounds away, but a library's speed turns on: the filter, or the rows' alignment."""
    which = pass_of(problem)
    if which == "matmul":
        return "x".join(str(math.gcd(size, 8)) for size in (problem.left.shape[-2], *problem.right.shape[-2:]))
    return "x".join(map(str, _tensors(problem, which)[1].shape))


def _for_matmul(problem: GemmProblem) -> Library:
    product = contiguous(problem.output.y.shape, problem.arithmetic.dtype)
    view = functools.partial(with_axis, axis=0, size=1) if len(product.shape) < 3 else lambda spec: spec
    return Library(CUBLAS, _matmul, product, view, takes_bias=len(problem.right.shape) == 2)


def _matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return left @ right if bias is None else F.linear(left, right.mT, bias)


def _tensors(problem: GemmProblem, which: str) -> tuple[Spec, Spec, Spec]:
    """Return x, the weight and y, in the terms of fprop."""
    left, right, result = problem.left, problem.right, problem.output.y
    return {"fprop": (left, right, result), "dgrad": (result, right, left), "wgrad": (left, result, right)}[which]


def _for_convolution(problem: GemmProblem, which: str) -> Iterator[Library]:
    x, weight, y = _tensors(problem, which)
    shape, dtype = problem.output.y.shape, problem.arithmetic.dtype
    if len(shape) > 5:
        return
    window = aten.window_between(x.shape[2:], y.shape[2:], tuple(weight.shape[2:]), *problem.rest[0])
    groups = x.shape[1] // weight.shape[1]
    channels_last = any(prefers_channels_last(spec.shape, spec.strides) for spec in (x, y))
    product = Spec(tuple(shape), dense_strides(shape, channels_last), dtype)
    view = functools.partial(moved, axis=1, to=-1)
    yield Library(CUDNN, functools.partial(_convolve, which, window, groups, shape[2:], channels_last), product, view)
    is_pointwise = max(*window.kernel, *window.stride, groups) == 1 and not any((*window.before, *window.after))
    if is_pointwise and channels_last and dtype != torch.float32:  # in float32 the two have different switches for TF32
        yield Library(CUBLAS, functools.partial(_pointwise, which), product, view, takes_bias=which != "wgrad")


def _convolve(
    which: str, window: Window, groups: int, sizes: Ints, channels_last: bool, left: Tensor, right: Tensor
) -> Tensor:
    if len(sizes) == 1:  # as an image of one row, since PyTorch's 1-D form would copy a channels-last tensor
        row = Window(*((first, *rest) for first, rest in zip((1, 1, 1, 0, 0), window, strict=True)))
        return _convolve(which, row, groups, (1, *sizes), channels_last, left[:, :, None], right[:, :, None])[:, :, 0]
    last = torch.channels_last if len(sizes) == 2 else torch.channels_last_3d
    layout: Any = last if channels_last else torch.contiguous_format
    left, right = left.contiguous(memory_format=layout), right.contiguous(memory_format=layout)
    if which == "fprop":
        return aten.fprop(left, right, None, window, groups)
    if which == "dgrad":
        return aten.dgrad(left, right, tuple(sizes), window, groups)
    return aten.wgrad(left, right, window, groups)


def _pointwise(which: str, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute a pass of a 1×1 convolution, which is also how a linear layer runs whose backward is fused."""
    pixels = left.movedim(1, -1)
    if which == "wgrad":
        dw = right.movedim(1, -1).flatten(0, -2).mT @ pixels.flatten(0, -2)
        return dw.view(*dw.shape, *[1] * (left.ndim - 2))
    matrix = right.flatten(1)
    return F.linear(pixels, matrix if which == "fprop" else matrix.mT, bias).movedim(-1, 1)
