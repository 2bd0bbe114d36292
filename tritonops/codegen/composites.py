"""PyTorch's elementwise functions that are a line of mathematics in terms of others."""

from __future__ import annotations

import math
from typing import Any

import torch

from tritonops.codegen.builder import FUNCTIONS, FusionError, Value, builder_of, call
from tritonops.codegen.functions import fusable, pow_, refuse_inplace, where


@fusable
def hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Value:
    refuse_inplace("hardtanh", inplace)
    return where(input <= min_val, min_val, where(input >= max_val, max_val, input))


@fusable
def hardsigmoid(input: Any, inplace: bool = False) -> Value:
    refuse_inplace("hardsigmoid", inplace)
    return builder_of(input).apply("hardsigmoid", input)


@fusable
def elu(input: Any, alpha: Any = 1.0, inplace: bool = False) -> Value:
    refuse_inplace("elu", inplace)
    return where(input <= 0, alpha * where(input <= 0, input, 0).expm1(), input)


@fusable
def softplus(input: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Value:
    linear = input * beta > threshold
    return where(linear, input, where(linear, 0, input * beta).exp().log1p() / beta)


@fusable
def mish(input: Any, inplace: bool = False) -> Value:
    refuse_inplace("mish", inplace)
    return input * softplus(input).tanh()


@fusable
def celu(input: Any, alpha: Any = 1.0, inplace: bool = False) -> Value:
    refuse_inplace("celu", inplace)
    return where(input <= 0, alpha * (where(input <= 0, input, 0) / alpha).expm1(), input)


@fusable
def selu(input: Any, inplace: bool = False) -> Value:
    refuse_inplace("selu", inplace)
    return elu(input, 1.6732632423543772) * 1.0507009873554805


@fusable
def softshrink(input: Any, lambd: Any = 0.5) -> Value:
    if not isinstance(lambd, Value) and lambd < 0:
        raise FusionError(f"fuse: softshrink takes a lambd of at least 0, got {lambd}")
    return where(input.abs() <= lambd, 0, input - lambd * input.sign())


@fusable
def threshold(input: Any, threshold: Any, value: Any, inplace: bool = False) -> Value:
    refuse_inplace("threshold", inplace)
    return where(input <= threshold, value, input)


@fusable
def logit(input: Any, eps: Any = None) -> Value:
    if eps is not None:  # unlike in clamp, the lower bound wins if the two cross
        input = where(input < eps, eps, where(input > 1 - eps, 1 - eps, input))
    return builder_of(input).apply("logit", input)


@fusable
def nan_to_num(input: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if not input.dtype.is_floating_point:
        return input.clone()
    limits = torch.finfo(input.dtype)
    high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    finite = where(input == math.inf, high, where(input == -math.inf, low, input))
    return where(input.isnan(), 0 if nan is None else nan, finite)


FUNCTIONS |= {
    "square": lambda input: pow_(input, 2),
    "reciprocal": lambda input: 1 / input,
    "rsub": lambda input, other, alpha=None: call("sub", other, input, alpha),
    "addcmul": lambda input, tensor1, tensor2, value=1: input + value * tensor1 * tensor2,
    "addcdiv": lambda input, tensor1, tensor2, value=1: input + value * tensor1 / tensor2,
    "lerp": lambda input, end, weight: builder_of(input, end, weight).apply("lerp", input, end, weight),
    "frac": lambda input: input - input.trunc(),
    "isnan": lambda input: input != input,
    "isinf": lambda input: input.abs() == math.inf if input.dtype.is_floating_point else input != input,
    "isfinite": lambda input: input.abs() < math.inf if input.dtype.is_floating_point else input == input,
    "log_sigmoid": lambda input: -softplus(-input, threshold=40),
    "softsign": lambda input: input / (1 + input.abs()),
    "tanhshrink": lambda input: input - input.tanh(),
    "heaviside": lambda input, values: where(input == 0, values, (input > 0).to(input.dtype)),
}
FUNCTIONS["_threshold"] = threshold  # the name under which torch.nn.functional defines it
