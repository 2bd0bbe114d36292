"""Activation functions. The others that ONNX has are expanded from their definitions."""

from __future__ import annotations

from typing import Literal

import torch.nn.functional as F
from torch import Tensor, fx

import tritonops
from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.registry import lower, register


@lower("Relu", place="kernels")
@lower("Sigmoid", place="kernels")
@lower("Tanh", place="kernels")
@lower("HardSwish", place="kernels")
def activation(ctx: NodeContext, x: Value) -> fx.Node:
    return ctx.call(getattr(tritonops, ctx.node.op_type.lower()), x)


@lower("LeakyRelu", place="kernels")
def leaky_relu(ctx: NodeContext, x: Value, *, alpha: float = 0.01) -> fx.Node:
    return ctx.call(tritonops.leaky_relu, x, alpha)


@lower("PRelu", place="kernels")
def prelu(ctx: NodeContext, x: Value, slope: Value) -> fx.Node:
    return ctx.call(tritonops.prelu, x, slope, broadcast=True)


@lower("Gelu", place="kernels")
def gelu(ctx: NodeContext, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> fx.Node:
    return ctx.call(tritonops.gelu, x, approximate=approximate)


@lower("Swish", place="kernels")
def swish(ctx: NodeContext, x: Value, *, alpha: float = 1.0) -> fx.Node:
    if alpha == 1:
        return ctx.call(tritonops.silu, x)
    return ctx.call(tritonops.mul, x, ctx.call(tritonops.sigmoid, ctx.call(tritonops.mul, x, alpha)))


@lower("HardSigmoid", place="kernels")
def hard_sigmoid(ctx: NodeContext, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> fx.Node:
    return ctx.call(tritonops.clamp, ctx.call(tritonops.add, ctx.call(tritonops.mul, x, alpha), beta), 0.0, 1.0)


# The definitions of those below overflow in the branch that is not taken, which would make the gradient NaN.


@register("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@register("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Tensor:
    return gamma * F.elu(x, alpha)


@register("Softplus")
def softplus(x: Tensor) -> Tensor:
    return F.softplus(x, threshold=40)


@register("Mish")
def mish(x: Tensor) -> Tensor:
    return F.mish(x)
