"""The activations that ops fuse, with their derivatives, in plain PyTorch."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from tritonops.codegen.activations import ACTIVATIONS
from tritonops.codegen.binding import bind
from tritonops.codegen.formula import Formula
from tritonops.kernels.arguments import Activation, Maybe
from tritonops.reference.expressions import evaluate


def activate(z: Tensor, activation: Activation, channel_axis: int = 1) -> Tensor:
    if activation.name is None:
        return z
    function, parameters = ACTIVATIONS[activation.name].function, parameters_of(activation, z.ndim, channel_axis)
    if not activation.has_tensor:
        return function(z, *parameters)
    if activation.is_prelu:
        return torch.prelu(z.movedim(channel_axis, 1), parameters[0].flatten().to(z.dtype)).movedim(1, channel_axis)
    return function(z.to(torch.promote_types(z.dtype, torch.float32)), *parameters).to(z.dtype)


def behind_activation(grad: Tensor, z: Tensor, activation: Activation, channel_axis: int = 1) -> tuple[Tensor, Maybe]:
    """Return the gradient of z, and that of the activation's parameter if it is a tensor."""
    name, parameter = activation.name, activation.parameter
    if name is None:
        return grad, None
    operands, by_aten = (grad, z, *parameters_of(activation, z.ndim, channel_axis)), ACTIVATIONS[name].aten_backward
    if parameter is None and by_aten:
        return by_aten(*operands), None
    dz = evaluate(bind(_gradient_formula(name, 0), operands), operands)[0]
    if parameter is None:
        return dz, None
    each = evaluate(bind(_gradient_formula(name, 1), operands), operands)[0]
    return dz, each.sum_to_size(operands[-1].shape).view(parameter.shape)


def parameters_of(activation: Activation, rank: int, channel_axis: int) -> list:
    """Return what follows z among the arguments of the activation's function. A tensor lies along the channels."""
    value = activation.value
    if isinstance(value, Tensor):
        value = value.reshape(-1, *[1] * (rank - 1 - channel_axis % rank))
    return [value] * ACTIVATIONS[activation.name or ""].parameters


@functools.cache
def _gradient_formula(name: str, which: int) -> Formula:
    return Formula(name, lambda *operands: ACTIVATIONS[name].gradients(*operands)[which])
