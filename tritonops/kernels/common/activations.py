"""How a kernel takes an activation, and the short pieces of mathematics that activations are made of.

`codegen/activations.py` defines the activations. After a short reduction an epilogue is most of a kernel's
instructions, so the float32 forms here are the shortest that keep float32's accuracy, and have no branch. float64 uses
the textbook formulas.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritonops.geometry import Ints
from tritonops.runtime import Spec


class NamedFunction(str):
    """A jit function as a kernel's constant. It is its own name, since Triton's hooks write constants as JSON."""

    jit: Any

    @classmethod
    def of(cls, jit: Any) -> NamedFunction:
        named = cls(jit.__name__)
        named.jit = jit
        return named


@dataclasses.dataclass(frozen=True, eq=False)
class ActivationFunction:
    """A generated pair of jit functions of float32 or float64 tiles.

    Their `parameters` are a tuple: the activation's vectors, its tiles, its values for each image, and the number
    `slope`. In a GEMM, either function may return further `results` after its usual ones.
    """

    name: str
    forward: NamedFunction  # (z, parameters) -> y
    backward: NamedFunction | None  # (grad, z, parameters, exists) -> the gradients of z and the parameters
    is_long: bool  # whether it takes many instructions for each value
    is_heavy: bool = False  # whether it needs more registers than any of PyTorch's activations
    results: tuple[torch.dtype, ...] = ()  # of further tensors that it fills, with the strides of y
    masks: bool = False  # whether the kernel also fills a `relu_mask`


class ActivationSpec(NamedTuple):
    """All that a plan may know about an activation."""

    function: ActivationFunction
    steps: Ints = ()  # the stride of each vector, which has a value for each channel; 0 if it has one for all
    tiles: tuple[Spec, ...] = ()  # tensors that broadcast to the result, such as one with a value for each sample

    def __str__(self) -> str:
        return self.function.name + " of a vector" * len(self.steps) + " of a tile" * len(self.tiles)


class KernelActivation(NamedTuple):
    """An activation at a launch, or with no `spec` the identity."""

    spec: ActivationSpec | None = None
    slope: float = 0.0
    operands: tuple[torch.Tensor, ...] | None = None  # its vectors, then its tiles
    of_images: tuple[torch.Tensor, ...] = ()  # contiguous vectors with a value for each image; only a GEMM takes them
    results: tuple[torch.Tensor, ...] = ()
    relu_mask: torch.Tensor | None = None

    def masking(self, relu_mask: torch.Tensor) -> KernelActivation:
        """Have a GEMM also fill a mask of its dense result."""
        assert self.spec is not None
        return self._replace(spec=self.spec._replace(function=_masking(self.spec.function)), relu_mask=relu_mask)


@functools.cache
def _masking(function: ActivationFunction) -> ActivationFunction:
    return dataclasses.replace(function, masks=True)


NO_ACTIVATION = KernelActivation()


@triton.jit
def load_vectors(operands: tl.tuple, STEPS: tl.tuple, channel: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Load each of an activation's vectors as one row. Outside the channels it is 1, by which a formula may divide."""
    vectors = ()
    for n in tl.static_range(len(STEPS)):
        vectors += (tl.load(operands[n] + channel.to(tl.int64) * STEPS[n], mask, 1)[None, :],)
    return vectors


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
# sin(r) / r − 1 for |r| ≤ π / 2, from the 8th power of r down to the 2nd. It is a minimax fit.
_SINE = tl.constexpr((2.6083159809786594e-06, -0.0001981069071916863, 0.008333078585565090, -0.16666659712791443))
# π in three parts. A whole number below 8,192 times either of the first two is exact.
_PI = tl.constexpr((3.140625, 0.0009675025939941406, 1.5099579909783764e-07))


@triton.jit
def exp(z: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """Return exp(FACTOR × z). `exp2` is one instruction, where `exp` takes more to keep results below 1e-38."""
    return tl.exp(z * FACTOR) if z.dtype.is_fp64() else tl.exp2(z * (FACTOR * _LOG2_E))


@triton.jit
def sigmoid(z: tl.tensor) -> tl.tensor:
    return 1 / (1 + exp(z, -1.0))


@triton.jit
def _reciprocal(value: tl.tensor) -> tl.tensor:
    """Return 1 / value for a positive value, without the range checks of a division."""
    if value.dtype.is_fp64():
        result = 1 / value
    else:
        root = tl.rsqrt(value)
        result = root * root
    return result


@triton.jit
def silu_sigmoid(z: tl.tensor) -> tl.tensor:
    """Return `sigmoid` in half the instructions. It may miss 0.5 at zero, where SiLU is zero anyway."""
    return _reciprocal(1 + exp(z, -1.0))


@triton.jit
def normal_cdf(z: tl.tensor) -> tl.tensor:
    """Return Φ(z). Its tail is 2 to the power of a polynomial, which takes under half the instructions of `erf`."""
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
def tanh(z: tl.tensor) -> tl.tensor:
    """Return tanh(z). libdevice's has a branch for each value, which leaves an epilogue no room in its registers."""
    if z.dtype.is_fp64():
        t = libdevice.tanh(z)
    else:
        square, series = z * z, _TANH_NEAR_ZERO[0]
        for power in tl.static_range(1, 4):
            series = series * square + _TANH_NEAR_ZERO[power]
        t = tl.where(square < 0.36, z * (series * square + 1), 2 / (1 + exp(z, -2.0)) - 1)
    return t


@triton.jit
def clamp_0_6(z: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(z, 0.0, tl.PropagateNan.ALL), 6.0, tl.PropagateNan.ALL)


@triton.jit
def expm1(z: tl.tensor) -> tl.tensor:
    """Return exp(z) − 1 for z ≤ 0. Near zero the difference would cancel, so there it is Taylor's series."""
    if z.dtype.is_fp64():
        result = libdevice.expm1(z)
    else:
        series = z + z * z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z * (1 / 720)))))
        result = tl.where(z > -0.25, series, exp(z, 1.0) - 1)
    return result


@triton.jit
def sine(z: tl.tensor, COSINE: tl.constexpr) -> tl.tensor:
    """Return sin(z) or cos(z), within about one rounding of z. libdevice's need the stack, to be exact for a huge z."""
    if z.dtype.is_fp64():
        result = libdevice.cos(z) if COSINE else libdevice.sin(z)
    else:
        # Adding 1.5 × 2²³ rounds to a whole number of half turns, and leaves its parity in the lowest bit.
        shifted = (z * 0.3183098861837907 + 0.5 if COSINE else z * 0.3183098861837907) + 12582912.0
        half_turns = shifted - 12582912.0 - 0.5 if COSINE else shifted - 12582912.0
        r = z - half_turns * _PI[0] - half_turns * _PI[1] - half_turns * _PI[2]
        r = tl.minimum(tl.maximum(r, -2.0, tl.PropagateNan.ALL), 2.0, tl.PropagateNan.ALL)  # beyond 2²³, it strays
        r = (r.to(tl.uint32, bitcast=True) ^ (shifted.to(tl.uint32, bitcast=True) << 31)).to(tl.float32, bitcast=True)
        square, series = r * r, _SINE[0]
        for power in tl.static_range(1, 4):
            series = series * square + _SINE[power]
        result = r * (series * square + 1)
    return result


@triton.jit
def sigmoid_slope(z: tl.tensor) -> tl.tensor:
    s = sigmoid(z)
    return s * (1 - s)


@triton.jit
def silu_slope(z: tl.tensor) -> tl.tensor:
    s = silu_sigmoid(z)
    return s * (1 + z * (1 - s))


@triton.jit
def gelu_slope(z: tl.tensor) -> tl.tensor:
    return normal_cdf(z) + z * _NORMAL_PEAK * exp(z * z, -0.5)


@triton.jit
def tanh_slope(z: tl.tensor) -> tl.tensor:
    t = tanh(z)
    return 1 - t * t


@triton.jit
def mish_terms(z: tl.tensor) -> tl.tuple:
    """Return tanh(softplus(z)) and Mish's derivative. Beyond 20, Mish is the identity."""
    z = tl.minimum(z, 20.0, tl.PropagateNan.ALL)
    e = exp(z, 1.0)
    share = _reciprocal(e * (e + 2) + 2)
    t = e * (e + 2) * share
    return t, t + z * (4 * (e * share) * ((e + 1) * share))
