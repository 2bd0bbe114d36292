"""wgrad as a split-K implicit GEMM that loads by TMA, on sm_90 and later."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from tritonops.geometry import ceil_div, next_power_of_2
from tritonops.kernels.common.indexing import (
    advance,
    constants,
    decode_sizes,
    encode_divisors,
    encode_sizes,
    index_type,
    unravel,
    unravel_static,
)
from tritonops.kernels.common.tile_io import TileIndex
from tritonops.kernels.conv import tma
from tritonops.kernels.conv.implicit_gemm import ImplicitGemm
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.conv.tma import floor_divide, select_descriptor
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.epilogue import Epilogue, Extras, Output, apply_epilogue
from tritonops.kernels.gemm.launches import MainLaunch
from tritonops.kernels.gemm.tiling import GemmConfig, GemmTile, zero_accumulator
from tritonops.runtime import Plan


@triton.jit
def _pixel_number(pixel: tl.tuple, sizes: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    number = pixel[0].to(INDEX)
    for a in tl.static_range(1, len(pixel)):
        number = number * sizes[a] + pixel[a]
    return number


@triton.jit
def conv_wgrad_tma(
    dw: tl.tensor,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    slope: tl.float64,
    x_0: tl.tensor,
    x_1: tl.tensor,
    x_2: tl.tensor,
    x_3: tl.tensor,
    x_4: tl.tensor,
    x_5: tl.tensor,
    x_6: tl.tensor,
    x_7: tl.tensor,
    dy: tl.tensor,
    epilogue: Epilogue,
    y_sizes: tl.tuple,
    box_counts: tl.tuple,
    before: tl.tuple,
    counts: tl.tuple,
    axes: tl.tuple,
    SOURCES: tl.constexpr,
    BOX: tl.constexpr,
    PROGRAMS: tl.constexpr,
    KERNEL: tl.constexpr,
    PITCHES: tl.constexpr,
    DY_PIXEL: tl.constexpr,
    CHANNELS: tl.constexpr,
    FILTERS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """BLOCK_M filters by BLOCK_N channels of one group, for TAPS taps, summed over one split of the boxes of pixels.

    The taps share each box of dy, which keeps a layer with few channels from waiting on loads. x comes by TMA and dy
    by pointers, as a plain matrix. A box of dy would need a reshape, Triton takes a reshaped left operand through
    registers, and ptxas then overwrites those while a matmul still reads them (triton-lang/triton#9433).
    """
    RANK: tl.constexpr = len(axes)
    _, group, row_tile, column_tile, tap_tile = unravel_static(tl.program_id(0), PROGRAMS)
    first_filter, first_channel = row_tile * BLOCK_M, column_tile * BLOCK_N
    padding = decode_sizes(before, tl.int32)
    taps, sources, shifts, accs = (), (), (), ()
    for t in tl.static_range(TAPS):
        tap, shift = unravel_static(tap_tile * TAPS + t, KERNEL)[1:], (0,)
        for a in tl.static_range(RANK):
            shift += (floor_divide(tap[a] * axes[a].step - padding[a], axes[a].jump),)
        sources += (select_descriptor((x_0, x_1, x_2, x_3, x_4, x_5, x_6, x_7), tap, axes, SOURCES),)
        taps, shifts = taps + (tap,), shifts + (shift,)
        accs += (zero_accumulator(BLOCK_M, BLOCK_N, dy.dtype.element_ty),)

    # Where each pixel of a box lies in dy, counted from the box's corner.
    sizes, within = decode_sizes(y_sizes, tl.int32), unravel_static(tl.arange(0, BLOCK_K), BOX)[1:]
    row, column = first_filter + tl.arange(0, BLOCK_M), first_channel + tl.arange(0, BLOCK_N)
    offsets = _pixel_number(within, sizes, INDEX)[:, None] * DY_PIXEL + (group * PITCHES[1] + row)[None, :]
    in_group = ((row < PITCHES[1]) | (PITCHES[1] % BLOCK_M == 0))[None, :]

    # The last split may run past the last image, where boxes are all zeros.
    limits = decode_sizes(counts, tl.int32)  # (steps, boxes along each spatial axis...)
    box = unravel(tl.program_id(1) * limits[0], box_counts)
    tl.assume(limits[0] > 0)  # a loop that might not run makes ptxas serialise the matmuls
    for _ in range(limits[0]):
        corner, inside = (), in_group
        for a in tl.static_range(RANK + 1):
            corner += (box[a] * BOX[a],)
            inside &= (within[a] < sizes[a] - corner[a])[:, None]
        grads = tl.load(dy + _pixel_number(corner, sizes, INDEX) * DY_PIXEL + offsets, inside, other=0).T
        summed = ()
        for t in tl.static_range(TAPS):
            start = ()
            for a in tl.static_range(RANK + 1):
                start += (corner[a] + shifts[t][a],)
            pixels = sources[t].load(start + (group * PITCHES[0] + first_channel,)).reshape(BLOCK_K, BLOCK_N)
            summed += (tl.dot(grads, pixels, accs[t], input_precision=PRECISION),)
        accs, box = summed, advance(box, limits)

    for t in tl.static_range(TAPS):
        at = TileIndex((group * FILTERS + row,), row < FILTERS, taps[t] + (column,), column < CHANNELS)
        apply_epilogue(accs[t], 0, at, dw, extras, (alpha, beta, slope), epilogue, INDEX)


def _tiles(conv: ConvProblem) -> list[GemmTile]:
    columns = min(max(next_power_of_2(conv.channels), 32), 256)
    tiles = []
    for rows, warps in [(64, 4)] + [(128, 8), (128, 4), (256, 8)] * (conv.filters > 64):
        for width in (columns, columns // 2, columns // 4):
            # As many taps as divide the filter, and as a thread's accumulators hold beside its addresses of dy.
            held = 192 if (rows, width, warps) == (128, 128, 8) else 128
            most = min(held * 32 * warps // (rows * width), 5 if rows == 16 * warps else 1)
            most = most if width >= min(columns, 64) else 0
            taps = max((count for count in (1, 3, 4, 5) if count <= most and conv.taps % count == 0), default=0)
            tiles += [GemmTile(rows, width, 64, warps, taps)] * (taps > 0)
    return tiling.fitting(conv.arithmetic, tiles)


def configs(conv: ConvProblem, narrow_stores: bool) -> list[GemmConfig]:
    """With `narrow_stores` each element of dw needs an address of its own, and 128 of those spill."""
    # Both operands are transposed blocks, which tensor cores read only of 16-bit types.
    if conv.arithmetic.itemsize != 2 or not (
        tma.is_describable(ImplicitGemm.of(conv, dgrad=False)) and conv.pitch(conv.filters) % 8 == 0 and conv.batch
    ):
        return []
    sizes = (conv.batch, *conv.y_sizes)
    box = min(tma.snug_shapes(conv, sizes, 64), key=lambda shape: math.prod(tma.box_counts(sizes, shape)))
    steps = math.prod(tma.box_counts(sizes, box))
    found = [GemmConfig(tile, math.prod(_programs(conv, tile)), steps, box) for tile in _tiles(conv)]
    return [each._replace(must_split=narrow_stores and each.tile.per_thread >= 128 * each.tile.dots) for each in found]


def _programs(conv: ConvProblem, tile: GemmTile) -> tuple[int, ...]:
    return conv.groups, ceil_div(conv.filters, tile.m), ceil_div(conv.channels, tile.n), conv.taps // tile.dots


def plan(conv: ConvProblem, config: GemmConfig, output: Output) -> MainLaunch:
    tile, box, axes = config.tile, config.box or (), conv.axes()
    pitches = conv.pitch(conv.channels), conv.pitch(conv.filters)
    steps, counts = ceil_div(int(config.steps), config.splits), tma.box_counts(conv.y_sizes, box[1:])
    y_shape = (conv.batch, *conv.y_sizes, conv.y_pixel)
    # The last box, of the last split, may lie beyond dy on every axis.
    reach = math.prod(size + edge for size, edge in zip(y_shape, (*box, tile.m), strict=True))
    reach += config.splits * box[0] * math.prod(y_shape[1:])
    x = tma.source_descriptors(ImplicitGemm.of(conv, dgrad=False), (*box, tile.n))
    arguments = {
        "epilogue": output.epilogue(1),
        "y_sizes": encode_sizes(y_shape[:-1]),
        "box_counts": encode_divisors(counts),
        "before": encode_sizes(conv.before),
        "counts": encode_sizes((steps, *counts)),
        "axes": constants(axes),
        "SOURCES": tma.descriptor_count(axes),
        "BOX": box,
        "PROGRAMS": _programs(conv, tile),
        "KERNEL": conv.kernel,
        "PITCHES": pitches,
        "DY_PIXEL": conv.y_pixel,
        "CHANNELS": conv.channels,
        "FILTERS": conv.filters,
        "TAPS": tile.dots,
        "INDEX": index_type(output.reach, reach),
        **config.arguments(conv.arithmetic),
    }
    issued = config._replace(steps=steps * config.splits).issued_flops
    variant = "several taps" * (tile.dots > 1) + ", strided" * (max(conv.stride) > 1)
    grid, traffic = (config.tiles, config.splits), conv.x_bytes + conv.y_bytes + output.bytes
    main = Plan(conv_wgrad_tma, grid, arguments, traffic, conv.flops, issued, variant)
    return MainLaunch(main, descriptors=(x, ()))
