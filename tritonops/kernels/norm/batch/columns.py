"""What forward and backward share: the form of a normalization, and the numbers that each column needs."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritonops.geometry import Ints
from tritonops.kernels.common.indexing import encode_sizes
from tritonops.kernels.common.matrix_view import Block
from tritonops.runtime import Spec

_SQRT_2 = tl.constexpr(1.4142135623730951)


class Form(NamedTuple):
    group: int = 0  # the channels of one sample that share statistics; 0 if each channel's span the batch
    activation: str | None = None
    shift: bool = False  # multiply only by powers of two
    slope_step: int | None = None  # for PReLU, the stride of its slopes; 0 if there is one for all

    def row_axes(self, rank: int) -> Ints:
        return tuple(range(2, rank)) if self.group else (0, *range(2, rank))

    def arguments(self, x: Spec) -> dict[str, Any]:
        return {
            "CHANNELS": x.shape[1] if self.group else None,
            "GROUP": max(self.group, 1),
            "ACTIVATION": self.activation,
            "SHIFT": self.shift,
            "SLOPE_STEP": self.slope_step,
        }

    @property
    def variant(self) -> str:
        kind = ("batch", "instance", "group")[min(self.group, 2)]
        return f"{kind} {self.activation}{' shift' * self.shift}{' slopes' * (self.slope_step is not None)}"


# Weight, bias, mean and variance. The last two may both be one (2, sets) tensor that holds the two, or for a GEMM's
# epilogue both be None.
Parameters = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor, torch.Tensor]


def strides_of(parameters: Parameters) -> tuple[Any, ...]:
    return tuple([None if vector is None else vector.stride() for vector in parameters])


def encode_steps(strides: tuple[Any, ...]) -> tuple[Any, ...]:
    """The step along each of the four vectors, and the offset of the first variance."""
    offset = strides[3][0] if len(strides[3] or ()) == 2 else 0
    return *(vector and vector[-1] for vector in strides), *encode_sizes([offset])


@triton.jit
def nearest_power_of_2(value: tl.tensor) -> tl.tensor:
    """sign(v) × 2^round(log2 |v|): the exponent of v × √2, with its fraction cleared."""
    raised = value * _SQRT_2
    if value.dtype == tl.float64:
        power = (raised.to(tl.int64, bitcast=True) >> 52 << 52).to(tl.float64, bitcast=True)
    else:
        power = (raised.to(tl.int32, bitcast=True) >> 23 << 23).to(tl.float32, bitcast=True)
    return tl.where(value != value, value, power)


@triton.jit
def stats_pointers(parameters: tl.tuple, steps: tl.tuple, column: Block, GROUP: tl.constexpr) -> tl.tuple:
    index = (column.ids // GROUP).to(tl.int64)
    _, _, mean, var = parameters
    _, _, mean_step, var_step, var_offset = steps
    return mean + index * mean_step, var + (var_offset >> 2) + index * var_step


@triton.jit
def load_stats(
    parameters: tl.tuple, steps: tl.tuple, column: Block, GROUP: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    mean, var = stats_pointers(parameters, steps, column, GROUP)
    return tl.load(mean, column.mask, 0).to(DTYPE), tl.load(var, column.mask, 1).to(DTYPE)


@triton.jit
def column_terms(
    parameters: tl.tuple,
    steps: tl.tuple,
    column: Block,
    var: tl.tensor,
    eps: tl.tensor,
    CHANNELS: tl.constexpr,
    SHIFT: tl.constexpr,
) -> tl.tuple:
    """Gamma, beta and 1 / sqrt(var + eps) for a block of columns, as the normalization multiplies by them."""
    weight, bias, _, _ = parameters
    weight_step, bias_step, _, _, _ = steps
    channel = column.ids
    if CHANNELS is not None:
        channel %= CHANNELS
    gamma, beta = tl.full(var.shape, 1, var.dtype), tl.zeros_like(var)
    if weight is not None:
        gamma = tl.load(weight + channel.to(tl.int64) * weight_step, column.mask, 0).to(var.dtype)
    if bias is not None:
        beta = tl.load(bias + channel.to(tl.int64) * bias_step, column.mask, 0).to(var.dtype)
    rstd = 1 / tl.sqrt(var + eps.to(var.dtype))
    if SHIFT:
        gamma, rstd = nearest_power_of_2(gamma), nearest_power_of_2(rstd)
    return gamma, beta, rstd


@triton.jit
def load_slopes(slopes: tl.tensor, column: Block, CHANNELS: tl.constexpr, SLOPE_STEP: tl.constexpr) -> tl.tensor:
    """PReLU's slope for each column, as a row."""
    channel = column.ids if CHANNELS is None else column.ids % CHANNELS
    return tl.load(slopes + channel.to(tl.int64) * SLOPE_STEP, column.mask, 0)[None, :]
