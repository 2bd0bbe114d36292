"""The activations, with the arguments of their equivalents in `torch` and `torch.nn.functional`."""

from __future__ import annotations

import functools

import torch

from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import autocast, check_tensors
from tritonops.autograd.common.exporting import exported_as
from tritonops.autograd.common.generated import define, require_number
from tritonops.codegen.builder import FUNCTIONS, Value, call
from tritonops.errors import ArgumentError
from tritonops.geometry import broadcasts_to

Relu, _relu = define("relu", "input", FUNCTIONS["relu"], saves_input=False)
Relu6, _relu6 = define("relu6", "input", FUNCTIONS["relu6"])
Silu, _silu = define("silu", "input", FUNCTIONS["silu"])
Hardswish, _hardswish = define("hardswish", "input", FUNCTIONS["hardswish"])
Sigmoid, _sigmoid = define("sigmoid", "input", FUNCTIONS["sigmoid"])
Tanh, _tanh = define("tanh", "input", FUNCTIONS["tanh"])
LeakyRelu, _leaky_relu = define("leaky_relu", "input", FUNCTIONS["leaky_relu"])
Gelu, _gelu = define("gelu", "input", FUNCTIONS["gelu"])
GeluTanh, _gelu_tanh = define("gelu_tanh", "input", functools.partial(FUNCTIONS["gelu"], approximate="tanh"))
Prelu, _prelu = define("prelu", "input weight", FUNCTIONS["broadcast_prelu"])


def relu(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """max(input, 0)."""
    return _relu(input, inplace=inplace)


def relu6(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """min(max(input, 0), 6)."""
    return _relu6(input, inplace=inplace)


def silu(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """input × sigmoid(input)."""
    return _silu(input, inplace=inplace)


def hardswish(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """input × relu6(input + 3) / 6."""
    return _hardswish(input, inplace=inplace)


def sigmoid(input: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """1 / (1 + exp(−input))."""
    return _sigmoid(input, out=out)


def tanh(input: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """The hyperbolic tangent."""
    return _tanh(input, out=out)


def leaky_relu(input: torch.Tensor, negative_slope: float = 0.01, inplace: bool = False) -> torch.Tensor:
    """input where it is positive, and negative_slope × input elsewhere."""
    slope = require_number("leaky_relu", "negative_slope", negative_slope)
    return _leaky_relu(input, slope, inplace=inplace)


def gelu(input: torch.Tensor, approximate: str = "none") -> torch.Tensor:
    """input × Φ(input), with the normal distribution's Φ, or with approximate="tanh" an estimate of it."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"gelu: approximate argument must be either none or tanh, got {approximate!r}")
    return _gelu(input) if approximate == "none" else _gelu_tanh(input)


@exported_as(exporting.prelu)
def prelu(input: torch.Tensor, weight: torch.Tensor, *, broadcast: bool = False) -> torch.Tensor:
    """input where it is positive, and weight × input elsewhere.

    `weight` is one slope, or one for each channel. With `broadcast` it is broadcast against the trailing axes of
    `input` instead, as in ONNX.
    """
    if isinstance(input, Value):
        return call("broadcast_prelu" if broadcast else "prelu", input, weight)
    check_tensors("prelu", input=input, weight=weight)
    input, weight = autocast(input, weight)
    if weight.dtype != input.dtype:
        raise ArgumentError(f"prelu: weight must have the dtype of input, {input.dtype}, got {weight.dtype}")
    if broadcast:
        if not broadcasts_to(weight.shape, input.shape):
            raise _bad_weight("must broadcast to the shape of input", input, weight)
        return _prelu(input, weight)
    if weight.dim() > 1 or (weight.numel() != 1 and (input.dim() < 2 or weight.numel() != input.shape[1])):
        raise _bad_weight("must be a scalar, or a vector with one slope or one for each channel", input, weight)
    return _prelu(input, weight.view(() if weight.numel() == 1 else (weight.numel(),) + (1,) * (input.dim() - 2)))


def _bad_weight(rule: str, input: torch.Tensor, weight: torch.Tensor) -> ArgumentError:
    return ArgumentError(f"prelu: weight {rule}, got {tuple(weight.shape)} for an input of shape {tuple(input.shape)}")
