"""The activations, with the arguments of their equivalents in `torch` and `torch.nn.functional`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import autocast, check_tensors
from tritonops.autograd.common.exporting import exported_as
from tritonops.autograd.common.generated import define, require_number
from tritonops.autograd.fused import fuse
from tritonops.codegen.activations import ACTIVATIONS
from tritonops.codegen.builder import FUNCTIONS, Value, call
from tritonops.errors import ArgumentError
from tritonops.geometry import broadcasts_to
from tritonops.kernels.arguments import Activation
from tritonops.reference.activations import parameters_of

_relu = define("relu", "input", FUNCTIONS["relu"], saves_input=False)
_relu6 = define("relu6", "input", FUNCTIONS["relu6"])
_silu = define("silu", "input", FUNCTIONS["silu"])
_hardswish = define("hardswish", "input", FUNCTIONS["hardswish"])
_sigmoid = define("sigmoid", "input", FUNCTIONS["sigmoid"])
_tanh = define("tanh", "input", FUNCTIONS["tanh"])
_leaky_relu = define("leaky_relu", "input", FUNCTIONS["leaky_relu"])
_gelu = define("gelu", "input", FUNCTIONS["gelu"])
_gelu_tanh = define("gelu_tanh", "input", functools.partial(FUNCTIONS["gelu"], approximate="tanh"))
_prelu = define("prelu", "input weight", FUNCTIONS["broadcast_prelu"])


def relu(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """Replace the negative elements by zero.

    It does not differ from `torch.nn.functional.relu`.

    Args:
        input: A floating-point or integer tensor.
        inplace: Whether to write the result over `input`.

    Example:
        >>> tritonops.relu(torch.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """
    return _relu(input, inplace=inplace)


def relu6(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """Limit each element to the range from 0 to 6.

    It differs from `torch.nn.functional.relu6` only at NaN. The kernels pass the gradient through there, while
    PyTorch's gradient depends on its code path.

    Args:
        input: A floating-point or integer tensor.
        inplace: Whether to write the result over `input`.

    Example:
        >>> tritonops.relu6(torch.tensor([-1.0, 2.0, 7.0]))
        tensor([0., 2., 6.])
    """
    return _relu6(input, inplace=inplace)


def silu(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """Compute `input × sigmoid(input)` for each element.

    It does not differ from `torch.nn.functional.silu`.

    Args:
        input: A floating-point tensor.
        inplace: Whether to write the result over `input`.

    Example:
        >>> tritonops.silu(torch.tensor([0.0, 1.0]))
        tensor([0.0000, 0.7311])
    """
    return _silu(input, inplace=inplace)


def hardswish(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """Compute `input × relu6(input + 3) / 6` for each element.

    It does not differ from `torch.nn.functional.hardswish`.

    Args:
        input: A floating-point tensor.
        inplace: Whether to write the result over `input`.

    Example:
        >>> tritonops.hardswish(torch.tensor([0.0, 1.5, 4.0]))
        tensor([0.0000, 1.1250, 4.0000])
    """
    return _hardswish(input, inplace=inplace)


def sigmoid(input: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Compute `1 / (1 + exp(−input))` for each element.

    It does not differ from `torch.sigmoid`.

    Args:
        input: A tensor. Integers give a floating-point result.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.sigmoid(torch.tensor([0.0, 2.0]))
        tensor([0.5000, 0.8808])
    """
    return _sigmoid(input, out=out)


def tanh(input: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Compute the hyperbolic tangent of each element.

    It does not differ from `torch.tanh`.

    Args:
        input: A tensor. Integers give a floating-point result.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.tanh(torch.tensor([0.0, 1.0]))
        tensor([0.0000, 0.7616])
    """
    return _tanh(input, out=out)


def leaky_relu(input: torch.Tensor, negative_slope: float = 0.01, inplace: bool = False) -> torch.Tensor:
    """Multiply the negative elements by a slope, and keep the others.

    It does not differ from `torch.nn.functional.leaky_relu`.

    Args:
        input: A floating-point tensor.
        negative_slope: The slope, as a number. Use :func:`prelu` for a tensor of slopes.
        inplace: Whether to write the result over `input`.

    Example:
        >>> tritonops.leaky_relu(torch.tensor([-4.0, 2.0]), 0.5)
        tensor([-2.,  2.])
    """
    slope = require_number("leaky_relu", "negative_slope", negative_slope)
    return _leaky_relu(input, slope, inplace=inplace)


def gelu(input: torch.Tensor, approximate: str = "none") -> torch.Tensor:
    """Compute `input × Φ(input)`, where Φ is the standard normal distribution function.

    It does not differ from `torch.nn.functional.gelu`.

    Args:
        input: A floating-point tensor.
        approximate: `"none"` computes Φ from the error function, and `"tanh"` estimates it with a hyperbolic tangent.

    Example:
        >>> tritonops.gelu(torch.tensor([-1.0, 1.0]))
        tensor([-0.1587,  0.8413])
    """
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"gelu: approximate argument must be either none or tanh, got {approximate!r}")
    return _gelu(input) if approximate == "none" else _gelu_tanh(input)


@exported_as(exporting.prelu)
def prelu(input: torch.Tensor, weight: torch.Tensor, *, broadcast: bool = False) -> torch.Tensor:
    """Multiply the negative elements by slopes that can be trained, and keep the others.

    It adds `broadcast` to `torch.nn.functional.prelu`.

    Args:
        input: A floating-point tensor, whose channels are axis 1.
        weight: One slope, or a vector with one for each channel, in the dtype of `input`.
        broadcast: Whether to broadcast `weight` against the trailing axes of `input` instead, as ONNX does.

    Example:
        >>> tritonops.prelu(torch.tensor([[-4.0, -4.0]]), torch.tensor([0.5, 0.25]))
        tensor([[-2., -1.]])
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


@fuse
def _activate(name: str, *operands: Any) -> torch.Tensor:
    return call(name, *operands) if isinstance(operands[0], Value) else ACTIVATIONS[name].function(*operands)


def activated(input: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Apply a caller's activation in a pass of its own."""
    if activation.name is None:
        return input
    if activation.is_prelu:
        return prelu(input, activation.value)
    parameters = parameters_of(activation, input.ndim, 1)
    if activation.name in OWN_OPS:
        return OWN_OPS[activation.name](input, *parameters)
    return _activate(activation.name, input, *parameters)


@functools.cache
def function_named(name: str) -> Callable[..., torch.Tensor]:
    """Return the function by which a graph calls this activation. Its parameter broadcasts."""

    def function(input: torch.Tensor, *parameters: Any) -> torch.Tensor:
        return _activate(name, input, *parameters)

    function.__name__ = function.__qualname__ = name
    return OWN_OPS.get(name, function)


# The activations that have a public function above, and so an op of their own.
OWN_OPS = {name: globals()[name] for name in ACTIVATIONS if name in globals()}


def _bad_weight(rule: str, input: torch.Tensor, weight: torch.Tensor) -> ArgumentError:
    return ArgumentError(f"prelu: weight {rule}, got {tuple(weight.shape)} for an input of shape {tuple(input.shape)}")
