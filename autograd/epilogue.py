"""The checks, the results and the backward of the epilogue that convolutions and matmuls share.

Both ops give (y, preactivation, stats).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.common.arguments import check_activation, empty, empty_stats, is_channels_last
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names, save, saved
from tritonops.autograd.common.reductions import sum_to_shape
from tritonops.autograd.elementwise import add, mul
from tritonops.autograd.fused import fuse
from tritonops.codegen.derivatives import THIRD_DERIVATIVES
from tritonops.errors import ArgumentError
from tritonops.geometry import broadcasts_to, holds
from tritonops.kernels.arguments import IDENTITY, Activation, Epilogue, Maybe
from tritonops.kernels.gemm import epilogue_backward as kernels
from tritonops.reference import epilogue as reference
from tritonops.runtime import Target

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)

Results = tuple[Tensor, Maybe, Maybe]


def derivative_follows_from_y(activation: str | None, slope: float) -> bool:
    """Whether backward needs only y. A piecewise linear activation puts y on the same piece as its argument."""
    return activation in (None, "relu", "relu6") or (activation == "leaky_relu" and slope >= 0)


def checked_epilogue(op: str, shape: Sequence[int], dtype: torch.dtype, given: Epilogue, bias: Maybe) -> Epilogue:
    """Check a caller's epilogue for a result of this shape, and return it as the op takes it, with this bias."""
    residual, alpha, beta, activation = given.residual, given.alpha, given.beta, given.activation
    name, slope = activation.name, activation.slope
    check_activation(op, name)
    if residual is not None:
        if not broadcasts_to(residual.shape, shape):
            raise ArgumentError(
                f"{op}: residual has shape {tuple(residual.shape)}, which does not broadcast to {tuple(shape)}"
            )
        if residual.dtype != dtype:
            raise ArgumentError(f"{op}: residual has dtype {residual.dtype}; it must be the input's, {dtype}")
    if not (isinstance(alpha, _NUMBERS) and isinstance(beta, _NUMBERS) and isinstance(slope, _NUMBERS)):
        named = {"alpha": alpha, "beta": beta, "negative_slope": slope}
        wrong = next(key for key, value in named.items() if not isinstance(value, _NUMBERS))
        raise TypeError(f"{op}: {wrong} must be a Python number, got {type(named[wrong]).__name__}")
    if given.return_stats and not holds(math.prod(shape) > 0):
        raise ArgumentError(f"{op}: return_stats needs a result with elements, got shape {tuple(shape)}")
    keep = torch.is_grad_enabled() and not derivative_follows_from_y(name, activation.slope)
    activation = activation if type(slope) is float else activation._replace(slope=float(slope))
    return Epilogue(bias, residual, float(alpha), float(beta), activation, keep, bool(given.return_stats))


def epilogue_outputs(y: Tensor, channel_axis: int, epilogue: Epilogue) -> Results:
    preactivation = y.new_empty_strided(y.shape, y.stride()) if epilogue.keep_preactivation else None
    return y, preactivation, empty_stats(y, y.shape[channel_axis]) if epilogue.return_stats else None


class KeptEpilogue(NamedTuple):
    """What the backward of an epilogue reads."""

    at: Maybe  # y or the preactivation, at which the activation's derivative is taken
    alpha: float
    beta: float
    activation: Activation
    residual_shape: Any

    @staticmethod
    def of(ctx: Any, epilogue: Epilogue, output: Results) -> KeptEpilogue:
        (y, preactivation, stats), activation, residual = output, epilogue.activation, epilogue.residual
        ctx.set_materialize_grads(False)
        if stats is not None:
            ctx.mark_non_differentiable(stats)
        at = y if activation.name and derivative_follows_from_y(activation.name, activation.slope) else preactivation
        return KeptEpilogue(at, epilogue.alpha, epilogue.beta, activation, None if residual is None else residual.shape)

    def backward(
        self, needs: Names, dy: Maybe, dz: Maybe, channel_axis: int, repack: bool = False, sums: bool = True
    ) -> tuple[Maybe, Gradients]:
        """Return the whole gradient of the preactivation z, and those of the epilogue's own tensors.

        `dz` is what reaches z directly, from a second derivative or a fused dgrad. `repack` asks for a channels-last
        result. Without `sums`, the bias is left to the caller.
        """
        at, activation, wants_bias, dbias = self.at, self.activation, sums and "bias" in needs, None
        if dy is not None and activation.name and at is None:
            raise RuntimeError(
                f"this {activation.name} was traced with gradients off, and kept nothing for its derivative"
            )
        if dz is not None:
            dy = dz if dy is None else add(dz, behind_activation(dy, at, activation))
            at, activation = None, IDENTITY
        if dy is None:
            return None, {}
        wants_dz = bool(activation.name or repack)
        if wants_dz or wants_bias:
            channels_last = repack or (at is not None and channel_axis == 1 and is_channels_last(at))
            op = EpilogueBackwardOp(dy, at, activation, 1, channel_axis, wants_dz, wants_bias, channels_last)
            dz, dbias = op.run()
            dy = dy if dz is None else dz
        if "residual" not in needs:
            return dy, {"bias": dbias}
        dresidual = sum_to_shape(dy, self.residual_shape)
        return dy, {"bias": dbias, "residual": dresidual if self.beta == 1 else mul(dresidual, self.beta)}


def behind_activation(grad: Tensor, at: Maybe, activation: Activation, order: int = 1) -> Any:
    """Multiply `grad` by a derivative of the activation, in the layout of `at`."""
    if activation.name is None or at is None:
        return grad
    channels_last = is_channels_last(at)
    dz, _ = EpilogueBackwardOp(
        grad, at, activation, order, 1 if channels_last else -1, True, False, channels_last
    ).run()
    return dz


@fuse
def _times_third_derivative(activation: str, grad: Tensor, dy: Tensor, z: Tensor) -> Tensor:
    return grad * dy * THIRD_DERIVATIVES[activation](z)


class EpilogueBackwardOp(Operator, name="epilogue_backward"):
    """dz = dy × the activation's first or second derivative at z, and the sum of dz for each channel."""

    dy: Tensor
    z: Maybe
    activation: Activation
    order: int
    channel_axis: int
    wants_dz: bool
    wants_sum: bool
    channels_last: bool

    def outputs(self) -> tuple[Maybe, Maybe]:
        dy = self.dy
        dz = empty(dy, dy.shape, self.channels_last) if self.wants_dz else None
        return dz, dy.new_empty((dy.shape[self.channel_axis],)) if self.wants_sum else None

    def kernels(self, target: Target, results: Any) -> None:
        name, slope = self.activation.name, self.activation.slope
        kernels.epilogue_backward(target, results, self.dy, self.z, name, slope, self.order, self.channel_axis)

    def reference(self) -> Any:
        return reference.epilogue_backward(
            self.dy, self.z, self.activation, self.order, self.channel_axis, self.wants_sum
        )

    def setup_context(self, ctx: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)
        save(ctx, self)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Maybe, sum_grad: Maybe) -> Gradients:
        op: EpilogueBackwardOp = saved(ctx)[0]
        dy, z, activation, dz = op.dy, op.z, op.activation, None
        if sum_grad is not None:
            spread = sum_grad.expand(dy.movedim(op.channel_axis, -1).shape).movedim(-1, op.channel_axis)
            grad = spread if grad is None else add(grad, spread)
        if grad is None or z is None:
            return {"dy": grad}
        if "z" in needs and activation.name in THIRD_DERIVATIVES:
            if op.order == 1:
                dz = behind_activation(mul(grad, dy), z, activation, 2)
            else:
                dz = _times_third_derivative(activation.name, grad, dy, z)
        return {"z": dz, "dy": behind_activation(grad, z, activation, op.order)}


EpilogueBackward = EpilogueBackwardOp.function
