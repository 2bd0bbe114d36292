"""Nearest and linear interpolation: alone, with a residual, or straight into a `cat` along channels.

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
    Maybe,
    check_dtype,
    check_tensors,
    empty,
    is_channels_last,
    require_tensors,
    widened,
)
from tritonops.autograd.common.exporting import exported_as, is_onnx_export
from tritonops.autograd.common.operator import Operator, register
from tritonops.autograd.common.reductions import sum_to_shape
from tritonops.autograd.elementwise import add
from tritonops.autograd.shapes import Cat, cat
from tritonops.errors import ArgumentError
from tritonops.geometry import Ints, PerAxis, broadcasts_to, per_axis
from tritonops.reference import interpolation as reference
from tritonops.runtime import Target

# Each mode of the function, and the number of spatial axes that it insists on.
MODES = {"nearest": None, "nearest-exact": None, "linear": None, "bilinear": 2, "trilinear": 3}

_RESIZING = "SymInt[] sizes, float[] scales, str mode, bool channels_last"


class UnsupportedModeError(ArgumentError, NotImplementedError):
    """PyTorch raises NotImplementedError for a mode that does not suit the input."""


class Resizing(NamedTuple):
    """The arguments that the ops share."""

    sizes: Ints  # the result's spatial sizes
    scales: tuple[float, ...]
    mode: str
    channels_last: bool

    def undone(self, input: Tensor) -> Resizing:
        return Resizing(tuple(input.shape[2:]), self.scales, self.mode, input.ndim > 3 and is_channels_last(input))

    def result(self, like: Tensor, channels: int) -> Tensor:
        return empty(like, (like.shape[0], channels, *self.sizes), self.channels_last)


def _kernels() -> Any:
    from tritonops.kernels.resize import interpolate  # on first use, to keep `import tritonops` quick

    return interpolate


class Interpolate(Operator):
    """The input resized, plus a residual that broadcasts to that."""

    schema = f"interpolate(Tensor input, Tensor? residual, {_RESIZING}) -> Tensor"

    @staticmethod
    def outputs(input: Tensor, residual: Maybe, *resizing: Any) -> Tensor:
        return Resizing(*resizing).result(input, input.shape[1])

    @staticmethod
    def kernels(target: Target, y: Tensor, input: Tensor, residual: Maybe, *resizing: Any) -> None:
        _kernels().interpolate(target, y, input, residual, *resizing[1:3])

    @staticmethod
    def reference(input: Tensor, residual: Maybe, *resizing: Any) -> Tensor:
        y = reference.resize(input, *resizing[:3])
        return y if residual is None else y + residual

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        input, residual, *resizing = inputs
        ctx.back, ctx.residual_shape = Resizing(*resizing).undone(input), None if residual is None else residual.shape

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        wants_input, wants_residual = ctx.needs_input_grad[:2]
        dresidual = sum_to_shape(grad, ctx.residual_shape) if wants_residual else None
        return _backward(grad, *ctx.back) if wants_input else None, dresidual, *[None] * 4


class _InterpolateBackward(Operator):
    """The transpose of `Interpolate`, so each is the other's derivative. `sizes` are those of the forward's input."""

    schema = f"interpolate_backward(Tensor grad, {_RESIZING}) -> Tensor"

    @staticmethod
    def outputs(grad: Tensor, *resizing: Any) -> Tensor:
        return Resizing(*resizing).result(grad, grad.shape[1])

    @staticmethod
    def kernels(target: Target, dx: Tensor, grad: Tensor, *resizing: Any) -> None:
        _kernels().interpolate_backward(target, dx, grad, *resizing[1:3])

    @staticmethod
    def reference(grad: Tensor, sizes: Ints, scales: tuple[float, ...], mode: str, _: bool) -> Tensor:
        return reference.resize(grad, sizes, scales, mode, backward=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.back = Resizing(*inputs[1:]).undone(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _forward(grad, None, *ctx.back), *[None] * 4


class _InterpolateCat(Operator):
    """`cat` along channels, of tensors of one dtype. The one at `place` is resized on its way into the result."""

    schema = f"interpolate_cat({_RESIZING}, int place, Tensor[] tensors) -> Tensor"

    @staticmethod
    def outputs(*arguments: Any) -> Tensor:
        return Resizing(*arguments[:4]).result(arguments[5], sum(tensor.shape[1] for tensor in arguments[5:]))

    @staticmethod
    def kernels(target: Target, y: Tensor, *arguments: Any) -> None:
        _, scales, mode, _, place, *tensors = arguments
        groups = tensors[:place], [tensors[place]], tensors[place + 1 :]
        before, own, after = y.split([sum(tensor.shape[1] for tensor in group) for group in groups], 1)
        Cat.kernels(target, before, 1, *groups[0])
        _kernels().interpolate(target, own, tensors[place], None, scales, mode)
        Cat.kernels(target, after, 1, *groups[2])

    @staticmethod
    def reference(sizes: Ints, scales: tuple[float, ...], mode: str, _: bool, place: int, *tensors: Tensor) -> Tensor:
        resized = reference.resize(tensors[place], sizes, scales, mode).to(tensors[place].dtype)
        return torch.cat([*tensors[:place], resized, *tensors[place + 1 :]], 1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.place, *tensors = inputs[4:]
        ctx.back, ctx.widths = Resizing(*inputs[:4]).undone(tensors[ctx.place]), [t.shape[1] for t in tensors]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        pairs = zip(grad.split(ctx.widths, 1), ctx.needs_input_grad[5:], strict=True)
        grads = [view if needed else None for view, needed in pairs]
        if grads[ctx.place] is not None:
            grads[ctx.place] = _backward(grads[ctx.place], *ctx.back)
        return *[None] * 5, *grads


_forward, _backward, _forward_into_cat = map(register, (Interpolate, _InterpolateBackward, _InterpolateCat))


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
    return _forward(widened(_aten_name(mode, input.ndim - 2), input)[0], None, *resizing)


def interpolate_add(input: Tensor, residual: Maybe, **options: Any) -> Tensor:
    """For the fusion pass: `interpolate(input, **options) + residual`, which autocast does not widen."""
    if is_onnx_export():
        y = interpolate(input, **options)
    else:
        resizing = _checked(input, **options)
        shape = (*input.shape[:2], *resizing.sizes)
        if residual is not None and _is_like(residual, input) and broadcasts_to(residual.shape, shape):
            return _forward(input, residual, *resizing)
        y = _forward(input, None, *resizing)
    return y if residual is None else add(y, residual)


def interpolate_cat(tensors: Sequence[Tensor], place: int, **options: Any) -> Tensor:
    """The same for `cat(tensors, 1)`, in which the tensor at `place` is interpolated first."""
    input, others = tensors[place], [*tensors[:place], *tensors[place + 1 :]]
    if not is_onnx_export():
        resizing = _checked(input, **options)
        if all(
            _is_like(t, input) and (*t.shape[:1], *t.shape[2:]) == (input.shape[0], *resizing.sizes) for t in others
        ):
            channels_last = resizing.channels_last and all(map(is_channels_last, others))
            return _forward_into_cat(*resizing[:3], channels_last, place, *tensors)
    return cat([*tensors[:place], interpolate_add(input, None, **options), *tensors[place + 1 :]], 1)


def _is_like(tensor: Tensor, other: Tensor) -> bool:
    return (tensor.dtype, tensor.device) == (other.dtype, other.device)
