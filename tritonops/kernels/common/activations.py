"""The activations that kernels fuse, with their derivatives. Values are float32 or float64, and NaN passes through.

After a short reduction an epilogue is most of a kernel's instructions, so the float32 forms are the shortest that keep
float32's accuracy.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice

ACTIVATIONS = ("relu", "leaky_relu", "relu6", "silu", "gelu", "sigmoid", "tanh", "hardswish", "elu", "mish")

_SQRT_HALF = tl.constexpr(0.7071067811865476)
_NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 pi)
_LOG2_E = tl.constexpr(1.4426950408889634)
# log2 of the normal distribution's tail beyond a ≥ 0, from the 8th power of a down. It is a minimax fit of the tail's
# absolute error, which is under 2e-8 for every a.
_LOG2_TAIL = tl.constexpr(
    (
        -2.334946e-06,
        3.373778e-05,
        -0.00016129365,
        -0.00019170399,
        0.007126866,
        -0.052533615,
        -0.4591983,
        -1.151106,
        -1.0,
    )
)
# tanh(z) / z − 1 for |z| < 0.6, from the 8th power of z down to the 2nd. It is a minimax fit.
_TANH_NEAR_ZERO = tl.constexpr((0.015640471, -0.0522311, 0.1331352, -0.33332622))


@triton.jit
def _exp(z: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """exp(FACTOR × z). `exp2` is one instruction, where `exp` takes more to keep results below 1e-38."""
    return tl.exp(z * FACTOR) if z.dtype.is_fp64() else tl.exp2(z * (FACTOR * _LOG2_E))


@triton.jit
def sigmoid(z: tl.tensor) -> tl.tensor:
    return 1 / (1 + _exp(z, -1.0))


@triton.jit
def _reciprocal(value: tl.tensor) -> tl.tensor:
    """Of a positive value, without the range checks of a division."""
    if value.dtype.is_fp64():
        result = 1 / value
    else:
        root = tl.rsqrt(value)
        result = root * root
    return result


@triton.jit
def _silu_sigmoid(z: tl.tensor) -> tl.tensor:
    """A shorter `sigmoid`. It may miss 0.5 at zero, where SiLU is zero anyway."""
    return _reciprocal(1 + _exp(z, -1.0))


@triton.jit
def _normal_cdf(z: tl.tensor) -> tl.tensor:
    if z.dtype.is_fp64():
        cdf = 0.5 * (1 + tl.erf(z * _SQRT_HALF))
    else:
        exponent = _LOG2_TAIL[0]
        for power in tl.static_range(1, 9):
            exponent = exponent * tl.abs(z) + _LOG2_TAIL[power]
        tail = tl.exp2(exponent)
        cdf = tl.where(z < 0, tail, 1 - tail)
    return cdf


@triton.jit
def _tanh(z: tl.tensor) -> tl.tensor:
    """libdevice's has a branch for each value, which leaves an epilogue no room in its registers."""
    if z.dtype.is_fp64():
        t = libdevice.tanh(z)
    else:
        square, series = z * z, _TANH_NEAR_ZERO[0]
        for power in tl.static_range(1, 4):
            series = series * square + _TANH_NEAR_ZERO[power]
        t = tl.where(square < 0.36, z * (series * square + 1), 2 / (1 + _exp(z, -2.0)) - 1)
    return t


@triton.jit
def _clamp_0_6(z: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(z, 0.0, tl.PropagateNan.ALL), 6.0, tl.PropagateNan.ALL)


@triton.jit
def _expm1(z: tl.tensor) -> tl.tensor:
    """exp(z) − 1 for z ≤ 0. Near zero the difference would cancel, so there it is Taylor's series."""
    if z.dtype.is_fp64():
        result = libdevice.expm1(z)
    else:
        series = z + z * z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z * (1 / 720)))))
        result = tl.where(z > -0.25, series, _exp(z, 1.0) - 1)
    return result


@triton.jit
def _mish_terms(z: tl.tensor) -> tl.tuple:
    """z up to 20, beyond which Mish is the identity; its exponential; t = tanh(softplus(z)); and t's derivative."""
    z = tl.minimum(z, 20.0, tl.PropagateNan.ALL)
    e = _exp(z, 1.0)
    share = _reciprocal(e * (e + 2) + 2)
    return z, e, e * (e + 2) * share, 4 * (e * share) * ((e + 1) * share)


@triton.jit
def activate(z: tl.tensor, slope: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """`NAME` is None or one of `ACTIVATIONS`. Only leaky_relu reads `slope`."""
    if NAME == "relu":
        z = tl.maximum(z, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif NAME == "leaky_relu":
        z = tl.where(z > 0, z, z * slope.to(z.dtype))
    elif NAME == "relu6":
        z = _clamp_0_6(z)
    elif NAME == "silu":
        z = z * _silu_sigmoid(z)
    elif NAME == "gelu":
        z = z * _normal_cdf(z)
    elif NAME == "sigmoid":
        z = sigmoid(z)
    elif NAME == "tanh":
        z = _tanh(z)
    elif NAME == "hardswish":
        z = z * _clamp_0_6(z + 3) * (1 / 6)
    elif NAME == "elu":
        z = tl.where(z > 0, z, _expm1(tl.minimum(z, 0.0, tl.PropagateNan.ALL)))
    elif NAME == "mish":
        z *= _mish_terms(z)[2]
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
        s = _silu_sigmoid(z)
        grad *= s * (1 + z * (1 - s))
    elif NAME == "gelu":
        grad *= _normal_cdf(z) + z * _NORMAL_PEAK * _exp(z * z, -0.5)
    elif NAME == "sigmoid":
        s = sigmoid(z)
        grad *= s * (1 - s)
    elif NAME == "tanh":
        t = _tanh(z)
        grad *= 1 - t * t
    elif NAME == "hardswish":
        grad = tl.where(z <= -3, 0, tl.where(z < 3, grad * (z * (1 / 3) + 0.5), grad))
    elif NAME == "elu":
        grad *= _exp(tl.minimum(z, 0.0, tl.PropagateNan.ALL), 1.0)
    elif NAME == "mish":
        z, _, t, dt = _mish_terms(z)
        grad *= t + z * dt
    return grad


@triton.jit
def second_derivative(z: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "silu":
        s = sigmoid(z)
        curvature = s * (1 - s) * (2 + z * (1 - 2 * s))
    elif NAME == "gelu":
        curvature = (2 - z * z) * _NORMAL_PEAK * _exp(z * z, -0.5)
    elif NAME == "sigmoid":
        s = sigmoid(z)
        curvature = s * (1 - s) * (1 - 2 * s)
    elif NAME == "tanh":
        t = _tanh(z)
        curvature = -2 * t * (1 - t * t)
    elif NAME == "hardswish":
        curvature = ((z > -3) & (z < 3)).to(z.dtype) * (1 / 3)
    elif NAME == "elu":
        curvature = tl.where(z > 0, 0, _exp(tl.minimum(z, 0.0, tl.PropagateNan.ALL), 1.0))
    elif NAME == "mish":
        z, e, t, dt = _mish_terms(z)
        curvature = dt * (2 + z * (1 - 2 * t * e) / (1 + e))
    else:
        curvature = tl.zeros_like(z)
    return curvature
