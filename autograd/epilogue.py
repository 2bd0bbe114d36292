"""What convolutions and matmuls share: the arguments, results and backward of their epilogue.

Both ops take (left, right, bias, *EpilogueArguments, ...), and give (y, preactivation, stats).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.common.arguments import check_activation, empty, empty_stats, is_channels_last
from tritonops.autograd.common.operator import Operator, register
from tritonops.autograd.common.reductions import sum_to_shape
from tritonops.autograd.elementwise import add, mul
from tritonops.autograd.fused import fuse
from tritonops.codegen.derivatives import THIRD_DERIVATIVES
from tritonops.errors import ArgumentError
from tritonops.geometry import broadcasts_to, holds
from tritonops.kernels.gemm import epilogue_backward as kernels
from tritonops.reference import epilogue as reference

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)

SCHEMA = (
    "Tensor? bias, Tensor? residual, float alpha, float beta, str? activation, float slope, "
    "bool keep_preactivation, bool return_stats"
)


def derivative_follows_from_y(activation: str | None, slope: float) -> bool:
    """Piecewise linear activations put y on the same piece as their argument, so backward needs nothing more."""
    return activation in (None, "relu", "relu6") or (activation == "leaky_relu" and slope >= 0)


class EpilogueArguments(NamedTuple):
    """y = activation(alpha × GEMM + bias + beta × residual)."""

    residual: Tensor | None = None
    alpha: float = 1.0
    beta: float = 1.0
    activation: str | None = None
    slope: float = 0.0
    keep_preactivation: bool = False
    return_stats: bool = False


def checked_epilogue(op: str, shape: Sequence[int], dtype: torch.dtype, given: EpilogueArguments) -> EpilogueArguments:
    """A caller's epilogue for a result of this shape, as the op takes it."""
    residual, alpha, beta, activation, slope, _, return_stats = given
    check_activation(op, activation)
    if residual is not None:
        if not broadcasts_to(residual.shape, shape):
            raise ArgumentError(
                f"{op}: residual has shape {tuple(residual.shape)}, which does not broadcast to {tuple(shape)}"
            )
        if residual.dtype != dtype:
            raise ArgumentError(f"{op}: residual has dtype {residual.dtype}; it must be the input's, {dtype}")
    if not (isinstance(alpha, _NUMBERS) and isinstance(beta, _NUMBERS) and isinstance(slope, _NUMBERS)):
        named = {"alpha": alpha, "beta": beta, "negative_slope": slope}
        name = next(name for name, value in named.items() if not isinstance(value, _NUMBERS))
        raise TypeError(f"{op}: {name} must be a Python number, got {type(named[name]).__name__}")
    if return_stats and not holds(math.prod(shape) > 0):
        raise ArgumentError(f"{op}: return_stats needs a result with elements, got shape {tuple(shape)}")
    keep = torch.is_grad_enabled() and not derivative_follows_from_y(activation, slope)
    return EpilogueArguments(residual, float(alpha), float(beta), activation, float(slope), keep, bool(return_stats))


def epilogue_outputs(y: Tensor, channel_axis: int, epilogue: EpilogueArguments) -> tuple[Any, ...]:
    preactivation = y.new_empty_strided(y.shape, y.stride()) if epilogue.keep_preactivation else None
    return y, preactivation, empty_stats(y, y.shape[channel_axis]) if epilogue.return_stats else None


def needed_operands(inputs: tuple[Any, ...]) -> tuple[Tensor | None, Tensor | None]:
    """Left and right, each only if the other's gradient is needed."""
    left, right = inputs[:2]
    return left if right.requires_grad else None, right if left.requires_grad else None


def remember_epilogue(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> Tensor | None:
    """Returns the tensor to save: the one from which the activation's derivative is taken."""
    residual, ctx.alpha, ctx.beta, ctx.activation, ctx.slope = inputs[3:8]
    y, preactivation, stats = output
    ctx.residual_shape = None if residual is None else residual.shape
    ctx.set_materialize_grads(False)
    if stats is not None:
        ctx.mark_non_differentiable(stats)
    return y if ctx.activation and derivative_follows_from_y(ctx.activation, ctx.slope) else preactivation


def through_epilogue(
    ctx: Any, at: Tensor | None, grads: tuple[Any, ...], channel_axis: int, repack: bool = False, sums: bool = True
) -> tuple[Any, Tensor | None, Tensor | None]:
    """The gradients of the preactivation z, the bias and the residual. `repack` asks for the first channels-last.

    `at` is what `remember_epilogue` returned: y or z, at which the activation's derivative is taken.
    Without `sums`, the bias is left to the caller.
    """
    dy, direct, _ = grads  # a second derivative reaches the preactivation directly, and so does a fused dgrad
    activation, (wants_bias, wants_residual) = ctx.activation, ctx.needs_input_grad[2:4]
    wants_bias = wants_bias and sums
    if dy is None and direct is None:
        return None, None, None
    if activation and at is None and dy is not None:
        raise RuntimeError(f"this {activation} was traced with gradients off, and kept nothing for its derivative")
    if direct is not None:
        if dy is not None:
            direct = add(direct, behind_activation(dy, at, activation, ctx.slope))
        dy, at, activation = direct, None, None
    dz = dbias = None
    if activation or repack or wants_bias:
        channels_last = repack or (at is not None and channel_axis == 1 and is_channels_last(at))
        wanted = bool(activation or repack), wants_bias
        dz, dbias = epilogue_backward(dy, at, activation, ctx.slope, 1, channel_axis, *wanted, channels_last)
    dz = dy if dz is None else dz
    if not wants_residual:
        return dz, dbias, None
    dresidual = sum_to_shape(dz, ctx.residual_shape)
    return dz, dbias, dresidual if ctx.beta == 1 else mul(dresidual, ctx.beta)


def behind_activation(grad: Tensor, at: Tensor | None, activation: str | None, slope: float, order: int = 1) -> Tensor:
    """grad × a derivative of the activation, in the layout of `at`."""
    if activation is None or at is None:
        return grad
    channels_last = is_channels_last(at)
    return epilogue_backward(
        grad, at, activation, slope, order, 1 if channels_last else -1, True, False, channels_last
    )[0]


@fuse
def _times_third_derivative(activation: str, grad: Tensor, dy: Tensor, z: Tensor) -> Tensor:
    return grad * dy * THIRD_DERIVATIVES[activation](z)


class EpilogueBackward(Operator):
    """dz = dy × the activation's first or second derivative at z, and the sum of dz for each channel."""

    schema = (
        "epilogue_backward(Tensor dy, Tensor? z, str? activation, float slope, int order, int channel_axis, "
        "bool wants_dz, bool wants_sum, bool channels_last) -> (Tensor?, Tensor?)"
    )
    kernels = staticmethod(kernels.epilogue_backward)
    reference = staticmethod(reference.epilogue_backward)

    @staticmethod
    def outputs(dy: Tensor, *arguments: Any) -> tuple[Tensor | None, Tensor | None]:
        channel_axis, wants_dz, wants_sum, channels_last = arguments[-4:]
        dz = empty(dy, dy.shape, channels_last) if wants_dz else None
        return dz, dy.new_empty((dy.shape[channel_axis],)) if wants_sum else None

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.activation, ctx.slope, ctx.order, ctx.channel_axis = inputs[2:6]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        (dy, z), (grad, sum_grad) = ctx.saved_tensors, grads
        if sum_grad is not None:
            spread = sum_grad.expand(dy.movedim(ctx.channel_axis, -1).shape).movedim(-1, ctx.channel_axis)
            grad = spread if grad is None else add(grad, spread)
        if grad is None or z is None:
            return grad, *[None] * 8

        def times(factor: Tensor, order: int) -> Tensor:
            return behind_activation(factor, z, ctx.activation, ctx.slope, order)

        dz = None
        if ctx.needs_input_grad[1] and ctx.activation in THIRD_DERIVATIVES:
            dz = times(mul(grad, dy), 2) if ctx.order == 1 else _times_third_derivative(ctx.activation, grad, dy, z)
        return times(grad, ctx.order), dz, *[None] * 7


epilogue_backward = register(EpilogueBackward)
