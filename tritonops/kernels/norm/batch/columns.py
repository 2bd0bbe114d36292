"""What forward and backward share: the form of a normalization, and the numbers that each column needs."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritonops.geometry import Ints
from tritonops.kernels.common.activations import ActivationSpec, load_vectors
from tritonops.kernels.common.indexing import constants, divide, encode_divisors, encode_sizes
from tritonops.kernels.common.matrix_view import Block, MatrixView, NormTile, load_tile
from tritonops.kernels.common.views import broadcast
from tritonops.runtime import Spec

_SQRT_2 = tl.constexpr(1.4142135623730951)


class NormKind(NamedTuple):
    group: int = 0  # the channels of one sample that share statistics; 0 if each channel's span the batch
    shift: bool = False  # multiply only by powers of two
    activation: ActivationSpec | None = None  # a plan fills this in
    is_gated: bool = False  # whether a batch norm's result is multiplied by a factor for each image

    def row_axes(self, rank: int) -> Ints:
        return tuple(range(2, rank)) if self.group else (0, *range(2, rank))

    def view(self, **specs: Spec | None) -> MatrixView:
        """Return the view of these tensors and of the activation's tiles. They all have one shape."""
        shape, tiles = next(filter(None, specs.values())).shape, self.activation.tiles if self.activation else ()
        named = {f"tile{n}": broadcast(tile, shape) for n, tile in enumerate(tiles)}
        return MatrixView(self.row_axes(len(shape)), **specs, **named)

    def arguments(self, view: MatrixView, tile: NormTile, backward: bool) -> dict[str, Any]:
        """Return the kernel's arguments that follow from the form and its `view`."""
        (function, steps, tiles), arguments = self.activation or (None, (), ()), view.arguments(tile)
        tile_layouts = tuple(arguments.pop(f"tile{n}_layout") for n in range(len(tiles)))
        return arguments | {
            "tile_layouts": tile_layouts,
            "pixels": encode_pixels(view) if self.is_gated else None,
            "STEPS": constants(steps),
            "CHANNELS": next(iter(view.specs.values())).shape[1] if self.group else None,
            "GROUP": max(self.group, 1),
            "ACTIVATION": function and (function.backward if backward else function.forward),
            "SHIFT": self.shift,
        }

    @property
    def variant(self) -> str:
        kind = ("batch", "instance", "group")[min(self.group, 2)]
        return f"{kind} {self.activation}{' shift' * self.shift}{' gated' * self.is_gated}"


# Weight, bias, mean and variance. The last two may both be one (2, sets) tensor that holds the two, or for a GEMM's
# epilogue both be None.
Parameters = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor, torch.Tensor]


def strides_of(parameters: Parameters) -> tuple[Any, ...]:
    return tuple([None if vector is None else vector.stride() for vector in parameters])


def encode_steps(strides: tuple[Any, ...]) -> tuple[Any, ...]:
    """The step along each of the four vectors, and the offset of the first variance."""
    offset = strides[3][0] if len(strides[3] or ()) == 2 else 0
    return *(vector and vector[-1] for vector in strides), *encode_sizes([offset])


def encode_pixels(view: MatrixView) -> tuple[int, int]:
    """Encode the number of a batch norm's rows that belong to one image."""
    return encode_divisors([math.prod(next(iter(view.specs.values())).shape[2:])])[0]


@triton.jit
def load_gate(gate: tl.tensor, pixels: tl.tuple, row: Block, DTYPE: tl.constexpr) -> tl.tensor:
    """Load the factor of each row's image, as one column."""
    return tl.load(gate + divide(row.ids, pixels)[0], row.mask, 0).to(DTYPE)[:, None]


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
def activation_vectors(operands: tl.tuple, STEPS: tl.tuple, column: Block, CHANNELS: tl.constexpr) -> tl.tuple:
    """Load the activation's vectors for a block of columns."""
    return load_vectors(operands, STEPS, column.ids if CHANNELS is None else column.ids % CHANNELS, column.mask)


@triton.jit
def activation_tiles(operands: tl.tuple, layouts: tl.tuple, FIRST: tl.constexpr, row: Block, column: Block) -> tl.tuple:
    """Load the activation's tiles, which are its `operands` from number FIRST on."""
    tiles = ()
    for n in tl.static_range(len(layouts)):
        tiles += (load_tile(operands[FIRST + n], layouts[n], row, column),)
    return tiles
