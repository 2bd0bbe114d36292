"""The checks, the results and the backward of the epilogue that convolutions and matmuls share.

Both ops give (y, preactivation, stats).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.common.arguments import checked_activation, empty, empty_stats, is_channels_last
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import AddedDtype, Gradients, Names, save, saved
from tritonops.autograd.common.reductions import sum_to_shape
from tritonops.autograd.elementwise import add, mul
from tritonops.autograd.fused import fuse
from tritonops.codegen.activations import ACTIVATIONS
from tritonops.codegen.derivatives import elementwise_gradients
from tritonops.codegen.epilogues import for_kernels
from tritonops.errors import ArgumentError
from tritonops.geometry import broadcasts_to, holds
from tritonops.kernels.arguments import IDENTITY, Activation, Epilogue, Maybe
from tritonops.kernels.gemm import epilogue_backward as kernels
from tritonops.reference import epilogue as reference
from tritonops.reference.activations import parameters_of
from tritonops.runtime import Target

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)

Results = tuple[Tensor, Maybe, Maybe]


def derivative_follows_from_y(activation: Activation) -> bool:
    """Whether backward needs only y. A rising piecewise linear activation puts y on the same piece as its argument."""
    if activation.name is None:
        return True
    definition = ACTIVATIONS[activation.name]
    is_rising = not definition.parameters or (not activation.has_tensor and activation.slope >= 0)
    return definition.is_piecewise_linear and is_rising


def checked_epilogue(
    op: str, shape: Sequence[int], channels: int, like: Tensor, asked: Epilogue, bias: Maybe
) -> Epilogue:
    """Check a caller's epilogue for a result of this shape, and return it as the op takes it, with this bias."""
    residual, alpha, beta, dtype = asked.residual, asked.alpha, asked.beta, like.dtype
    activation = checked_activation(op, asked.activation, like, channels)
    if residual is not None:
        if not broadcasts_to(residual.shape, shape):
            raise ArgumentError(
                f"{op}: residual has shape {tuple(residual.shape)}, which does not broadcast to {tuple(shape)}"
            )
        if residual.dtype != dtype:
            raise ArgumentError(f"{op}: residual has dtype {residual.dtype}; it must be the input's, {dtype}")
    if not (isinstance(alpha, _NUMBERS) and isinstance(beta, _NUMBERS)):
        named = {"alpha": alpha, "beta": beta}
        wrong = next(key for key, value in named.items() if not isinstance(value, _NUMBERS))
        raise TypeError(f"{op}: {wrong} must be a Python number, got {type(named[wrong]).__name__}")
    if asked.return_stats and not holds(math.prod(shape) > 0):
        raise ArgumentError(f"{op}: return_stats needs a result with elements, got shape {tuple(shape)}")
    keep = torch.is_grad_enabled() and not derivative_follows_from_y(activation)
    return Epilogue(bias, residual, float(alpha), float(beta), activation, keep, bool(asked.return_stats))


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
        at = y if activation.name and derivative_follows_from_y(activation) else preactivation
        ctx.kept_nothing = bool(activation.name) and at is None  # It was traced with gradients off.
        return KeptEpilogue(at, epilogue.alpha, epilogue.beta, activation, None if residual is None else residual.shape)

    def backward(
        self, needs: Names, dy: Maybe, dz: Maybe, channel_axis: int, repack: bool = False, sums: bool = True
    ) -> tuple[Maybe, Gradients]:
        """Return the whole gradient of the preactivation z, and those of the epilogue's own tensors.

        `dz` is what reaches z directly, from a second derivative or a fused dgrad. `repack` asks for a channels-last
        result. Without `sums`, the bias is left to the caller.
        """
        at, activation, wants_bias = self.at, self.activation, sums and "bias" in needs
        grads: Gradients = {}
        if dy is not None and activation.name and at is None:
            raise RuntimeError(
                f"this {activation.name} was traced with gradients off, and kept nothing for its derivative"
            )
        if dz is not None:
            if dy is not None:
                dy, grads["parameter"] = behind_activation(dy, at, activation, channel_axis)
            dy, at, activation = dz if dy is None else add(dz, dy), None, IDENTITY
        if dy is None:
            return None, {}
        wants_dz, wants_parameter = bool(activation.name or repack), bool(activation.name) and "parameter" in needs
        if wants_dz or wants_bias:
            channels_last = repack or (at is not None and channel_axis == 1 and is_channels_last(at))
            op = EpilogueBackwardOp(
                dy, at, activation, channel_axis, wants_dz, wants_bias, wants_parameter, channels_last
            )
            dz, grads["bias"], dparameter = op.run()
            dy = dy if dz is None else dz
            grads.setdefault("parameter", dparameter)
        if "residual" in needs:
            dresidual = sum_to_shape(dy, self.residual_shape)
            grads["residual"] = dresidual if self.beta == 1 else mul(dresidual, self.beta)
        return dy, {name: grad for name, grad in grads.items() if name in needs}


def behind_activation(grad: Tensor, at: Maybe, activation: Activation, channel_axis: int = 1) -> tuple[Any, Maybe]:
    """Return `grad` times the activation's derivative, in the layout of `at`, and the gradient of its parameter."""
    if activation.name is None or at is None:
        return grad, None
    channels_last, has_tensor = is_channels_last(at), activation.has_tensor
    axis = channel_axis if has_tensor else 1 if channels_last else -1
    dz, _, dparameter = EpilogueBackwardOp(grad, at, activation, axis, True, False, has_tensor, channels_last).run()
    return dz, dparameter


@fuse
def _second_derivatives(name: str, of_dz: Any, of_dparameter: Any, *inputs: Any) -> list[Any]:
    """Differentiate an activation's backward, whose `inputs` are dy, z and the parameter, for each element."""
    pairs = zip((of_dz, of_dparameter), ACTIVATIONS[name].gradients(*inputs), strict=False)
    first, *others = [grad * result for grad, result in pairs if grad is not None]
    total = sum(others, first)
    found = elementwise_gradients(total.ones_like(), total, *inputs)
    return [each.expand_as(inputs[0]) for each, input in zip(found, inputs, strict=True) if not input.is_number]


def given(tensor: Maybe) -> tuple[Tensor, ...]:
    return () if tensor is None else (tensor,)


def empty_parameter_gradient(activation: Activation, is_wanted: bool) -> Maybe:
    parameter = activation.parameter
    return parameter.new_empty(parameter.shape) if is_wanted and parameter is not None else None


class EpilogueBackwardOp(Operator, name="epilogue_backward"):
    """dz = dy × the activation's derivative at z, the sum of dz for each channel, and the parameter's gradient."""

    dy: Tensor
    z: Maybe
    activation: Activation
    channel_axis: int
    wants_dz: bool
    wants_sum: bool
    wants_parameter: bool
    channels_last: bool
    sum_dtype: AddedDtype = None  # if not that of dy

    def outputs(self) -> tuple[Maybe, Maybe, Maybe]:
        dy, dparameter = self.dy, empty_parameter_gradient(self.activation, self.wants_parameter)
        dz = empty(dy, dy.shape, self.channels_last) if self.wants_dz else None
        total = dy.new_empty((dy.shape[self.channel_axis],), dtype=self.sum_dtype) if self.wants_sum else None
        return dz, total, dparameter

    def kernels(self, target: Target, results: Any) -> None:
        (dz, dbias, dparameter), activation = results, for_kernels(self.activation)
        kernels.epilogue_backward(target, self.dy, self.channel_axis, self.z, activation, dz, dbias, given(dparameter))

    def reference(self) -> Any:
        return reference.epilogue_backward(self.dy, self.z, self.activation, self.channel_axis, self.wants_sum)

    def setup_context(self, ctx: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)
        save(ctx, self)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Maybe, sum_grad: Maybe, parameter_grad: Maybe) -> Gradients:
        op: EpilogueBackwardOp = saved(ctx)[0]
        dy, z, axis, activation = op.dy, op.z, op.channel_axis, op.activation
        if sum_grad is not None:
            spread = sum_grad.to(dy.dtype).expand(dy.movedim(axis, -1).shape).movedim(-1, axis)
            grad = spread if grad is None else add(grad, spread)
        if (grad is None and parameter_grad is None) or z is None or activation.name is None:
            return {"dy": grad}
        if grad is not None and ACTIVATIONS[activation.name].is_piecewise_linear and not activation.has_tensor:
            return {"dy": behind_activation(grad, z, activation)[0]}
        parameters = parameters_of(activation, z.ndim, axis)
        along = None if parameter_grad is None else parameter_grad.reshape(parameters[0].shape)
        ddy, dz, *each = _second_derivatives(activation.name, grad, along, dy, z, *parameters)
        if "parameter" not in needs:
            return {"dy": ddy, "z": dz}
        return {"dy": ddy, "z": dz, "parameter": sum_to_shape(each[0], parameters[0].shape).view_as(activation.value)}
