"""The activations that convolutions, matmuls and norms fuse, each defined once.

A new one is a function of PyTorch's elementwise ops under `@activation`. Its Triton code, its derivatives, its cost and
the pattern by which `optimize` finds it all follow from that. PyTorch's own activations are primitives instead, with
Triton code that is shorter than their formulas would give.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from tritonops.codegen.builder import FUNCTIONS, Value
from tritonops.codegen.derivatives import RULES, elementwise_gradients
from tritonops.codegen.functions import refuse_inplace, where
from tritonops.codegen.primitives import PRIMITIVES, Primitive, Promotion

aten = torch.ops.aten

Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Definition:
    """An activation: a function of z and of its parameters, each a number or a tensor that broadcasts."""

    name: str
    function: Function  # of tensors, or of the generator's values
    parameters: int = 0
    spellings: tuple[Function, ...] = ()  # other ways in which models write it
    is_piecewise_linear: bool = False  # and its result lies on the same piece as z, unless a slope is negative
    is_long: bool = False  # set for a primitive whose code is many instructions
    aten_backward: Function | None = None  # set for a primitive: (grad, z, parameter) -> the gradient of z

    def value(self, z: Value, *parameters: Value) -> Value:
        """Return the activation of z, as an epilogue computes it."""
        return z.builder.apply(self.name, z, *parameters) if self.aten_backward else self.function(z, *parameters)

    def gradients(self, grad: Value, z: Value, *parameters: Value) -> list[Value]:
        """Return the gradients of z and of the parameters for each element, computed from z."""
        if self.aten_backward:
            return _primitive_gradients(self.name, grad, z, *parameters)
        return elementwise_gradients(grad, self.function(z, *parameters), z, *parameters)


ACTIVATIONS: dict[str, Definition] = {}


def activation(function: Function) -> Function:
    """Let every op with an epilogue fuse `function`, under its name. An op passes it z and one parameter at most."""
    name = function.__name__
    ACTIVATIONS[name] = Definition(name, function, function.__code__.co_argcount - 1)
    FUNCTIONS[name] = lambda z, *parameters: function(z, *parameters).to(z.dtype)
    return function


def _primitive_gradients(name: str, grad: Value, z: Any, *slope: Value) -> list[Value]:
    return [grad.builder.apply(f"{name}_backward", grad, z, *slope), *[where(z > 0, 0, grad * z) for _ in slope]]


def _primitive(
    name: str,
    code: str,
    backward_code: str,
    aten_backward: Function | None = None,
    curvature: Function | None = None,
    promotion: Promotion = Promotion.ARITHMETIC,
    **facts: Any,
) -> None:
    """Define the activation of this name in `torch.nn.functional` by two lines of Triton.

    In `backward_code`, {0} is the gradient and {1} is z. `curvature` is the second derivative. It is a formula, so
    every higher one follows.
    """
    backward, has_slope = f"{name}_backward", "{1}" in code
    facts |= {"is_piecewise_linear": curvature is None, "aten_backward": aten_backward or getattr(aten, backward)}
    ACTIVATIONS[name] = Definition(name, getattr(F, name), int(has_slope), **facts)
    PRIMITIVES.update({name: Primitive(promotion, code), backward: Primitive(promotion, backward_code)})

    def applied(input: Value, inplace: bool = False) -> Value:
        refuse_inplace(name, inplace)
        return input.builder.apply(name, input)

    def second(g: Any, y: Value, incoming: Value, z: Value, *slope: Value) -> list[Value | None]:
        of_z = g * incoming * curvature(z) if curvature else g.zeros_like()
        return [g.builder.apply(backward, g, z, *slope), of_z, *[where(z > 0, 0, g * incoming) for _ in slope]]  # type: ignore[operator]

    FUNCTIONS.setdefault(name, applied)
    RULES.setdefault(name, lambda g, y, *operands: _primitive_gradients(name, g, *operands))
    RULES[backward] = second


def _mish_curvature(z: Any) -> Any:
    s, t = z.sigmoid(), z.softplus().tanh()
    return s * (1 - t * t) * (2 + z * (1 - s - 2 * t * s))


# Where an activation is flat, its gradient is zero whatever comes in, as in PyTorch. NaN passes through.
_primitive(
    "relu",
    "arithmetic.maximum({0}, 0.0)",
    "tl.where({1} <= 0, 0, {0})",
    lambda grad, z: aten.threshold_backward(grad, z, 0),
)
_primitive(
    "leaky_relu",
    "tl.where({0} > 0, {0}, {0} * {1})",
    "tl.where({1} > 0, {0}, {0} * {2})",
    lambda grad, z, slope: aten.leaky_relu_backward(grad, z, slope, False),
)
_primitive(
    "relu6",
    "activations.clamp_0_6({0})",
    "tl.where(({1} <= 0) | ({1} >= 6), 0, {0})",
    lambda grad, z: aten.hardtanh_backward(grad, z, 0, 6),
    spellings=(lambda z: F.hardtanh(z, 0, 6),),
)
_primitive(
    "silu",
    "{0} * activations.silu_sigmoid({0})",
    "{0} * activations.silu_slope({1})",
    curvature=lambda z: (s := z.sigmoid()) * (1 - s) * (2 + z * (1 - 2 * s)),
    spellings=(lambda z: z * z.sigmoid(),),
)
_primitive(
    "gelu",
    "{0} * activations.normal_cdf({0})",
    "{0} * activations.gelu_slope({1})",
    curvature=lambda z: (2 - z * z) * (1 / math.sqrt(2 * math.pi)) * (-0.5 * z * z).exp(),
    spellings=(lambda z: z * (1 + (z / math.sqrt(2)).erf()) / 2,),
    is_long=True,
)
_primitive(
    "sigmoid",
    "activations.sigmoid({0})",
    "{0} * activations.sigmoid_slope({1})",
    lambda grad, z: aten.sigmoid_backward(grad, z.sigmoid()),
    curvature=lambda z: (s := z.sigmoid()) * (1 - s) * (1 - 2 * s),
    promotion=Promotion.FLOATING,
)
_primitive(
    "tanh",
    "activations.tanh({0})",
    "{0} * activations.tanh_slope({1})",
    lambda grad, z: aten.tanh_backward(grad, z.tanh()),
    curvature=lambda z: -2 * (t := z.tanh()) * (1 - t * t),
    promotion=Promotion.FLOATING,
    is_long=True,
)
_primitive(
    "hardswish",
    "{0} * activations.clamp_0_6({0} + 3) * (1 / 6)",
    "tl.where({1} <= -3, 0, tl.where({1} < 3, {0} * ({1} * (1 / 3) + 0.5), {0}))",
    curvature=lambda z: (z.abs() < 3).to(z.dtype) * (1 / 3),
    spellings=(
        lambda z: z * F.hardsigmoid(z),
        lambda z: z * (z + 3).relu6() / 6,
        lambda z: z * (z / 6 + 0.5).clamp(0, 1),
    ),
)
_primitive(
    "elu",
    "tl.where({0} > 0, {0}, activations.expm1(arithmetic.minimum({0}, 0.0)))",
    "{0} * activations.exp(tl.where({1} < 0, {1}, 0), 1.0)",
    lambda grad, z: aten.elu_backward(grad, 1, 1, 1, False, z),
    curvature=lambda z: where(z > 0, 0, z.builder.apply("elu_backward", z.ones_like(), z)),
    is_long=True,
)
_primitive(
    "mish",
    "{0} * activations.mish_terms({0})[0]",
    "{0} * activations.mish_terms({1})[1]",
    curvature=_mish_curvature,
    is_long=True,
)


@activation
def snake(z: Any, alpha: Any) -> Any:
    """Add a ripple whose frequency is alpha, as audio decoders do."""
    return z + (alpha * z).sin() ** 2 / alpha
