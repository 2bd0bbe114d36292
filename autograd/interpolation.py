"""Nearest and linear interpolation: alone or with a residual.

An op's `mode` is "nearest", "nearest-exact", "linear" or, with aligned corners, "linear-corners". Its `scales` are the
caller's scale factors, or zeros where the ratio of the sizes counts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import (
    check_dtype,
    check_tensors,
    empty,
    is_channels_last,
    require_tensors,
    widened,
)
from tritonops.autograd.common.exporting import exported_as, is_onnx_export
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names
from tritonops.autograd.common.reductions import sum_to_shape
from tritonops.autograd.elementwise import add
from tritonops.errors import ArgumentError
from tritonops.geometry import PerAxis, broadcasts_to, per_axis
from tritonops.kernels.arguments import Maybe, SymInts
from tritonops.reference import interpolation as reference
from tritonops.runtime import Target

# Each mode of the function, and the number of spatial axes that it insists on.
MODES = {"nearest": None, "nearest-exact": None, "linear": None, "bilinear": 2, "trilinear": 3}


class UnsupportedModeError(ArgumentError, NotImplementedError):
    """PyTorch raises NotImplementedError for a mode that does not suit the input."""


class Resizing(NamedTuple):
    """The arguments that the ops share."""

    sizes: SymInts  # the result's spatial sizes
    scales: tuple[float, ...]
    mode: str
    channels_last: bool

    def undone(self, input: Tensor) -> Resizing:
        return Resizing(tuple(input.shape[2:]), self.scales, self.mode, input.ndim > 3 and is_channels_last(input))

    def result(self, like: Tensor, channels: int) -> Tensor:
        return empty(like, (like.shape[0], channels, *self.sizes), self.channels_last)

    def reference(self, input: Tensor, backward: bool = False) -> Tensor:
        return reference.resize(input, self.sizes, self.scales, self.mode, backward)


def _kernels() -> Any:
    from tritonops.kernels.resize import interpolate  # on first use, to keep `import tritonops` quick

    return interpolate


class InterpolateOp(Operator, name="interpolate"):
    """The input resized, plus a residual that broadcasts to that."""

    input: Tensor
    residual: Maybe
    resizing: Resizing
    takes_slice = True

    def outputs(self) -> Tensor:
        return self.resizing.result(self.input, self.input.shape[1])

    def kernels(self, target: Target, y: Tensor) -> None:
        _kernels().interpolate(target, y, self.input, self.residual, self.resizing.scales, self.resizing.mode)

    def reference(self) -> Tensor:
        y = self.resizing.reference(self.input)
        return y if self.residual is None else y + self.residual

    def setup_context(self, ctx: Any, output: Any) -> None:
        ctx.back = self.resizing.undone(self.input)
        ctx.residual_shape = None if self.residual is None else self.residual.shape

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Tensor) -> Gradients:
        return {
            "residual": sum_to_shape(grad, ctx.residual_shape) if "residual" in needs else None,
            "input": _InterpolateBackwardOp(grad, ctx.back).run() if "input" in needs else None,
        }


class _InterpolateBackwardOp(Operator, name="interpolate_backward"):
    """The transpose of `InterpolateOp`, so each is the other's derivative. `sizes` are those of the forward's input."""

    grad: Tensor
    resizing: Resizing

    def outputs(self) -> Tensor:
        return self.resizing.result(self.grad, self.grad.shape[1])

    def kernels(self, target: Target, dx: Tensor) -> None:
        _kernels().interpolate_backward(target, dx, self.grad, self.resizing.scales, self.resizing.mode)

    def reference(self) -> Tensor:
        return self.resizing.reference(self.grad, backward=True)

    def setup_context(self, ctx: Any, output: Any) -> None:
        ctx.back = self.resizing.undone(self.grad)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Tensor) -> Gradients:
        return {"grad": InterpolateOp(grad, None, ctx.back).run()}


def _checked(
    input: Tensor,
    size: PerAxis | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Resizing:
    op = "interpolate"
    require_tensors(op, input=input)
    check_tensors(op, input=input)
    check_dtype(op, "input", input)
    rank, shape = input.ndim - 2, tuple(input.shape)
    if mode not in MODES or antialias:
        raise UnsupportedModeError(f"{op}: mode must be one of {tuple(MODES)}, without antialias; got {mode!r}")
    if rank < 1 or MODES[mode] not in (None, rank):
        raise UnsupportedModeError(f"{op}: {mode} needs {MODES[mode] or '1 or more'} spatial axes, got shape {shape}")
    if any(size == 0 for size in shape[1:]):
        raise ArgumentError(f"{op}: only the batch of input may be empty, got shape {shape}")
    if align_corners is not None and mode.startswith("nearest"):
        raise ArgumentError(f"{op}: align_corners can only be set with a linear mode, got {mode!r}")
    if (size is None) == (scale_factor is None) or (size is not None and recompute_scale_factor):
        raise ArgumentError(f"{op}: give either size, or scale_factor and perhaps recompute_scale_factor")
    given: Any = scale_factor if size is None else size
    values = tuple(given) if isinstance(given, (tuple, list)) else (given,) * rank
    if len(values) != rank:
        raise ArgumentError(f"{op}: size or scale_factor must have one entry for each of {rank} axes, got {given}")
    scales = (0.0,) * rank
    if size is None:
        if not all(0 < scale < math.inf for scale in values):
            raise ArgumentError(f"{op}: scale_factor must be positive, got {given}")
        scales = scales if recompute_scale_factor else tuple(float(scale) for scale in values)
        values = tuple(
            n * int(s) if s == int(s) else torch.sym_int(n * s) for n, s in zip(shape[2:], values, strict=True)
        )
    mode = mode if mode.startswith("nearest") else "linear-corners" if align_corners else "linear"
    return Resizing(per_axis(op, "size", values, rank), scales, mode, rank > 1 and is_channels_last(input))


def _aten_name(mode: str, rank: int) -> str:
    """The ATen op that `F.interpolate` calls. PyTorch stops at three axes."""
    rank = min(rank, 3)
    kind = mode.replace("-", "_") if mode.startswith("nearest") else ("linear", "bilinear", "trilinear")[rank - 1]
    return f"{'_' * (mode == 'nearest-exact')}upsample_{kind}{rank}d"


@exported_as(exporting.interpolate)
def interpolate(
    input: Tensor,
    size: PerAxis | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the spatial axes of a tensor by nearest or linear interpolation.

    Unlike `torch.nn.functional.interpolate`, it takes any number of spatial axes, but only floating-point input. The
    modes `"bicubic"` and `"area"` raise, and so does `antialias`. Backward uses no atomics, so it is deterministic,
    which PyTorch's linear modes are not on a GPU.

    Forward and backward are one launch each. If more than 64 results read one input element, as after a global pool,
    backward takes one launch for each axis.

    Args:
        input: A tensor of shape `(N, C, *spatial)`.
        size: The spatial sizes of the result, as one int or one for each axis. Give either this or `scale_factor`.
        scale_factor: What to multiply the sizes by, as one number or one for each axis. The products are rounded down.
            An axis that keeps its size is left as it is, whatever its factor.
        mode: `"nearest"`, `"nearest-exact"` or `"linear"` for any number of axes, `"bilinear"` for two, or
            `"trilinear"` for three.
        align_corners: For the linear modes, whether the first and last results lie exactly on the first and last input
            elements.
        recompute_scale_factor: Whether to place the results by the ratio of the sizes instead of by `scale_factor`.
        antialias: Must be false.

    Example:
        >>> tritonops.interpolate(torch.tensor([[[0.0, 4.0]]]), scale_factor=2, mode="linear")
        tensor([[[0., 1., 3., 4.]]])
    """
    resizing = _checked(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    return InterpolateOp(widened(_aten_name(mode, input.ndim - 2), input)[0], None, resizing).run()


def interpolate_add(input: Tensor, residual: Maybe, **options: Any) -> Tensor:
    """Compute `interpolate(input, **options) + residual` for the fusion pass. Autocast does not widen it."""
    if is_onnx_export():
        y = interpolate(input, **options)
    else:
        resizing = _checked(input, **options)
        shape = (*input.shape[:2], *resizing.sizes)
        if residual is not None and _is_like(residual, input) and broadcasts_to(residual.shape, shape):
            return InterpolateOp(input, residual, resizing).run()
        y = InterpolateOp(input, None, resizing).run()
    return y if residual is None else add(y, residual)


def _is_like(tensor: Tensor, other: Tensor) -> bool:
    return (tensor.dtype, tensor.device) == (other.dtype, other.device)
