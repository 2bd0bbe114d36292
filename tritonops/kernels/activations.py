"""The activations that kernels fuse, with their derivatives. Values are float32 or float64, and NaN passes through."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice

_SQRT_HALF = tl.constexpr(0.7071067811865476)
_NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 pi)


@triton.jit
def sigmoid(z: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-z))


@triton.jit
def _clamp_0_6(z: tl.tensor) -> tl.tensor:
    return tl.where(z < 0, 0, tl.where(z > 6, 6, z))


@triton.jit
def activate(z: tl.tensor, slope: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """`NAME` is None or one of `tritonops.reference.activations.ACTIVATIONS`. Only leaky_relu reads `slope`."""
    if NAME == "relu":
        z = tl.maximum(z, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif NAME == "leaky_relu":
        z = tl.where(z > 0, z, z * slope.to(z.dtype))
    elif NAME == "relu6":
        z = _clamp_0_6(z)
    elif NAME == "silu":
        z = z * sigmoid(z)
    elif NAME == "gelu":
        z = 0.5 * z * (1 + tl.erf(z * _SQRT_HALF))
    elif NAME == "sigmoid":
        z = sigmoid(z)
    elif NAME == "tanh":
        z = libdevice.tanh(z)
    elif NAME == "hardswish":
        z = z * _clamp_0_6(z + 3) * (1 / 6)
    return z


@triton.jit
def times_derivative(grad: tl.tensor, z: tl.tensor, slope: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """grad × f'(z). Where f is flat the result is zero whatever `grad` holds, as in PyTorch."""
    if NAME == "relu":
        grad = tl.where(z <= 0, 0, grad)
    elif NAME == "leaky_relu":
        grad = tl.where(z > 0, grad, grad * slope.to(z.dtype))
    elif NAME == "relu6":
        grad = tl.where((z <= 0) | (z >= 6), 0, grad)
    elif NAME == "silu":
        s = sigmoid(z)
        grad *= s * (1 + z * (1 - s))
    elif NAME == "gelu":
        grad *= 0.5 * (1 + tl.erf(z * _SQRT_HALF)) + z * _NORMAL_PEAK * tl.exp(-0.5 * z * z)
    elif NAME == "sigmoid":
        s = sigmoid(z)
        grad *= s * (1 - s)
    elif NAME == "tanh":
        t = libdevice.tanh(z)
        grad *= 1 - t * t
    elif NAME == "hardswish":
        grad = tl.where(z <= -3, 0, tl.where(z < 3, grad * (z * (1 / 3) + 0.5), grad))
    return grad


@triton.jit
def second_derivative(z: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "silu":
        s = sigmoid(z)
        curvature = s * (1 - s) * (2 + z * (1 - 2 * s))
    elif NAME == "gelu":
        curvature = (2 - z * z) * _NORMAL_PEAK * tl.exp(-0.5 * z * z)
    elif NAME == "sigmoid":
        s = sigmoid(z)
        curvature = s * (1 - s) * (1 - 2 * s)
    elif NAME == "tanh":
        t = libdevice.tanh(z)
        curvature = -2 * t * (1 - t * t)
    elif NAME == "hardswish":
        curvature = ((z > -3) & (z < 3)).to(z.dtype) * (1 / 3)
    else:
        curvature = tl.zeros_like(z)
    return curvature
