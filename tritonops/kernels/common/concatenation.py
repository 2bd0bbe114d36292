"""cat: copy each input into its slice of the result, all in one launch."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from tritonops.geometry import ceil_div, merge_axes, next_power_of_2
from tritonops.kernels.common.indexing import (
    decode_sizes,
    decode_strides,
    encode_divisors,
    encode_sizes,
    encode_strides,
    index_type,
    offset_of,
    unravel,
)
from tritonops.runtime import Plan, Spec, Target, cached_plan

_TILE = 2048
# A launch's arguments must fit in 4 KiB: 64 inputs with the usual two merged axes, fewer with more.
_ARGUMENT_BUDGET = 192
_Piece = collections.namedtuple("_Piece", "counts sizes x_strides y_strides")


@triton.jit
def _copy_tile(
    y: tl.tensor, x: tl.tensor, piece: _Piece, WIDTH: tl.constexpr, TILE: tl.constexpr, INDEX: tl.constexpr
) -> None:
    """If this program is one of the input's, copy its tile. It divides once for each vector of WIDTH elements."""
    first_program, last_program, vectors, start = decode_sizes(piece.counts, INDEX)
    program = tl.program_id(0).to(INDEX)
    if (program >= first_program) & (program < last_program):
        vector = (program - first_program) * (TILE // WIDTH) + tl.arange(0, TILE // WIDTH)[:, None]
        mask = vector < vectors
        at = unravel(tl.minimum(vector, vectors - 1), piece.sizes)
        lane = tl.arange(0, WIDTH)[None, :]
        value = tl.load(x + offset_of(at, decode_strides(piece.x_strides, INDEX)) + lane, mask)
        if value.dtype != y.dtype.element_ty and y.dtype.element_ty.is_bf16():
            value = value.to(tl.float32)
        tl.store(y + start * WIDTH + offset_of(at, decode_strides(piece.y_strides, INDEX)) + lane, value, mask)


@triton.jit
def cat_kernel(
    y: tl.tensor, inputs: tl.tuple, pieces: tl.tuple, WIDTHS: tl.constexpr, TILE: tl.constexpr, INDEX: tl.constexpr
) -> None:
    """One program copies one tile of one input, walking it in the order in which the result lies in memory."""
    for position in tl.static_range(len(inputs)):
        _copy_tile(y, inputs[position], pieces[position], WIDTHS[position], TILE, INDEX)


@cached_plan
def plan_cat(y: Spec, inputs: tuple[Spec, ...], dim: int, target: Target) -> list[tuple[Plan, slice]]:
    """The launches, each with the inputs that it takes. None of `inputs` is empty."""
    order = sorted(range(len(y.shape)), key=lambda axis: -y.strides[axis])
    layouts: list[Any] = []  # each input, where its slice starts, its merged sizes, and its and the result's strides
    start = 0
    for x in inputs:
        sizes, strides = merge_axes(*([values[axis] for axis in order] for values in (x.shape, x.strides, y.strides)))
        layouts.append((x, start, sizes or (1,), *(steps or (1,) for steps in strides)))
        start += x.shape[dim] * y.strides[dim]
    count = _ARGUMENT_BUDGET // (1 + max(2, *(len(layout[2]) for layout in layouts)))
    batches = [slice(first, first + count) for first in range(0, len(inputs), count)]
    return [(_plan_batch(y, layouts[batch], target), batch) for batch in batches]


def _plan_batch(y: Spec, layouts: Sequence[Any], target: Target) -> Plan:
    largest = max(x.numel for x, *_ in layouts)
    tile = min(max(next_power_of_2(largest), 16), 2**18) if target.is_interpreter else _TILE
    pieces, widths, programs = [], [], 0
    for x, start, sizes, *strides in layouts:
        contiguous = x.aligned and all(steps[-1] == 1 for steps in strides)
        width = (
            math.gcd(16 // x.dtype.itemsize, start, sizes[-1], *strides[0][:-1], *strides[1][:-1]) if contiguous else 1
        )
        first, programs = programs, programs + ceil_div(x.numel, tile)
        counts = encode_sizes((first, programs, x.numel // width, start // width))
        divisors = encode_divisors((*sizes[:-1], sizes[-1] // width)[1:])
        encoded = (encode_strides((*steps[:-1], steps[-1] * width), width) for steps in strides)
        pieces.append(_Piece(counts, divisors, *encoded))
        widths.append(width)
    index = index_type(y.span, *(x.span for x, *_ in layouts))
    return Plan(
        cat_kernel,
        (programs,),
        {"pieces": tuple(pieces), "WIDTHS": tuple(widths), "TILE": tile, "INDEX": index},
        bytes=sum(x.bytes + x.numel * y.dtype.itemsize for x, *_ in layouts),
        variant=f"{sorted({(str(x.dtype), len(sizes)) for x, _, sizes, *_ in layouts})} to {y.dtype}, {index}",
    )
