"""wgrad by pointers: the form for every GPU and shape."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from tritonops.geometry import ceil_div
from tritonops.kernels.common.indexing import (
    constants,
    decode_sizes,
    encode_divisors,
    encode_sizes,
    index_type,
    is_inside,
    unravel,
    unravel_static,
)
from tritonops.kernels.common.views import moved
from tritonops.kernels.conv.implicit_gemm import Gather
from tritonops.kernels.conv.problem import Conv
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.epilogue import Epilogue, Extras, Output, finish
from tritonops.kernels.gemm.launches import Main
from tritonops.kernels.gemm.tiling import Choice, zero_product
from tritonops.runtime import Plan


@triton.jit
def conv_wgrad_by_pointers(
    dw: tl.tensor,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    slope: tl.float64,
    x: tl.tensor,
    dy: tl.tensor,
    epilogue: Epilogue,
    x_sizes: tl.tuple,
    y_sizes: tl.tuple,
    before: tl.tuple,
    counts: tl.tuple,
    axes: tl.tuple,
    PROGRAMS: tl.constexpr,
    FILTER_SHAPE: tl.constexpr,
    CHANNELS: tl.constexpr,
    FILTERS: tl.constexpr,
    FILTER_PITCH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """ROWS of a filter's (taps..., channel) by COLUMNS filters of one group, summed over one split of the pixels."""
    RANK: tl.constexpr = len(axes)
    PITCH: tl.constexpr = FILTER_SHAPE[RANK]
    _, group, row_tile, column_tile = unravel_static(tl.program_id(0), PROGRAMS)
    element = unravel_static(row_tile * ROWS + tl.arange(0, ROWS), FILTER_SHAPE)  # (overhang, taps..., channel)
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    sizes, padding = decode_sizes(x_sizes, INDEX), decode_sizes(before, INDEX)
    pixel_count, steps = decode_sizes(counts, INDEX)
    tl.assume(steps > 0)  # a loop that might not run makes ptxas serialise the matmuls

    product = zero_product(ROWS, COLUMNS, x.dtype.element_ty)
    for step in range(steps):
        pixel = (tl.program_id(1) * steps + step) * DEPTH + tl.arange(0, DEPTH)
        position, live = unravel(pixel, y_sizes), pixel < pixel_count
        inside, source = (element[0] == 0)[:, None] & live[None, :], tl.where(live, position[0], 0)[None, :]
        for a in tl.static_range(RANK):
            reach = element[a + 1] * axes[a].step - padding[a]
            coordinate = reach[:, None] + (position[a + 1] * axes[a].jump)[None, :]
            inside &= is_inside(coordinate, sizes[a])
            source = source * sizes[a] + coordinate
        # Masked lanes stay inside the tensor: a masked load at a negative offset can fault.
        offsets = tl.where(inside, source, 0) * (PROGRAMS[0] * PITCH) + (group * PITCH + element[RANK + 1])[:, None]
        patches = tl.load(x + offsets, inside, other=0)

        offsets = (pixel[:, None] * PROGRAMS[0] + group) * FILTER_PITCH + column[None, :]
        grads = tl.load(dy + offsets, live[:, None] & (column < FILTER_PITCH)[None, :], other=0)
        product = tl.dot(patches, grads, product, input_precision=PRECISION, out_dtype=product.dtype)

    live_rows = (element[0] == 0) & (element[RANK + 1] < CHANNELS)
    filters, scalars = (group * FILTERS + column,), (alpha, beta, slope)
    finish(product, 0, element[1:], live_rows, filters, column < FILTERS, dw, extras, scalars, epilogue, INDEX)


def choices(conv: Conv) -> list[Choice]:
    elements, pixels = conv.taps * conv.pitch(conv.channels), conv.batch * math.prod(conv.y_sizes)
    found = []
    for tile in tiling.pointer_tiles(conv.arithmetic, elements, conv.filters, 2**20):
        if conv.arithmetic.target.is_interpreter:
            tile = tile._replace(
                depth=min(triton.next_power_of_2(max(pixels, 1)), 2**19 // max(tile.rows, tile.columns))
            )
        elif tile.columns >= 128 and not conv.arithmetic.target.has_descriptors:
            tile = tile._replace(depth=min(tile.depth, 32))  # older chips hold the operands in registers too
        tiles = conv.groups * ceil_div(elements, tile.rows) * ceil_div(conv.filters, tile.columns)
        found.append(Choice(tile, tiles, ceil_div(pixels, tile.depth)))
    return found


def plan(conv: Conv, choice: Choice, output: Output) -> Main:
    tile, pitch, filter_pitch = choice.tile, conv.pitch(conv.channels), conv.pitch(conv.filters)
    pixels, steps = conv.batch * math.prod(conv.y_sizes), max(ceil_div(int(choice.steps), choice.splits), 1)
    arguments = {
        "epilogue": output.viewed(lambda spec: moved(spec, 0, -1)).epilogue(conv.rank + 1, math.gcd(pitch, tile.rows)),
        "x_sizes": encode_sizes(conv.x_sizes),
        "y_sizes": encode_divisors(conv.y_sizes),
        "before": encode_sizes(conv.before),
        "counts": encode_sizes((pixels, steps)),
        "axes": constants(conv.axes()),
        "PROGRAMS": (conv.groups, ceil_div(conv.taps * pitch, tile.rows), ceil_div(conv.filters, tile.columns)),
        "FILTER_SHAPE": (*conv.kernel, pitch),
        "CHANNELS": conv.channels,
        "FILTERS": conv.filters,
        "FILTER_PITCH": filter_pitch,
        "INDEX": index_type(Gather.of(conv, dgrad=False).reach, pixels * conv.groups * filter_pitch, output.reach),
        **choice.arguments(conv.arithmetic),
    }
    issued = choice._replace(steps=steps * choice.splits).issued_flops
    grid, traffic = (choice.tiles, choice.splits), conv.x_bytes + conv.y_bytes + output.bytes
    return Main(Plan(conv_wgrad_by_pointers, grid, arguments, traffic, conv.flops, issued))
