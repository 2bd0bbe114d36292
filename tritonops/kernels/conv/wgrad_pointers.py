"""wgrad as a split-K implicit GEMM that loads through pointers. It serves every GPU and shape."""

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
from tritonops.kernels.common.tile_io import TileIndex
from tritonops.kernels.common.views import moved
from tritonops.kernels.conv.implicit_gemm import ImplicitGemm
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.epilogue import apply_epilogue
from tritonops.kernels.gemm.launches import MainLaunch
from tritonops.kernels.gemm.output import Epilogue, Extras, Output
from tritonops.kernels.gemm.tf32 import rounding_dot
from tritonops.kernels.gemm.tiling import GemmConfig, zero_accumulator
from tritonops.runtime import Plan


@triton.jit
def _interleaved(SIZE: tl.constexpr) -> tl.tensor:
    """0, 4, 8, ..., then 1, 5, 9, ..., and so on."""
    index = tl.arange(0, SIZE)
    return index % (SIZE // 4) * 4 + index // (SIZE // 4)


@triton.jit
def _along_k(block: tl.tensor) -> tl.tensor:
    """Put the interleaved rows of a [K, N] block in order, and interleave its columns. No value changes threads.

    Hopper reads a TF32 right operand only if it runs along K, so the block is transposed through shared memory.
    In this order a thread stores 16 bytes at a time, and neighbouring threads meet different banks.
    """
    K: tl.constexpr = block.shape[0]
    N: tl.constexpr = block.shape[1]
    return block.reshape(4, K // 4, N // 4, 4).permute(1, 0, 3, 2).reshape(K, N)


@triton.jit
def conv_wgrad_pointers(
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
    X_PIXEL: tl.constexpr,
    DY_PIXEL: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """BLOCK_M of a filter's (taps..., channel) by BLOCK_N filters of one group, summed over one split of the pixels."""
    RANK: tl.constexpr = len(axes)
    PITCH: tl.constexpr = FILTER_SHAPE[RANK]
    _, group, row_tile, column_tile = unravel_static(tl.program_id(0), PROGRAMS)
    element = unravel_static(row_tile * BLOCK_M + tl.arange(0, BLOCK_M), FILTER_SHAPE)  # (overhang, taps..., channel)
    column = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    sizes, padding = decode_sizes(x_sizes, INDEX), decode_sizes(before, INDEX)
    pixel_count, steps = decode_sizes(counts, INDEX)
    tl.assume(steps > 0)  # a loop that might not run makes ptxas serialise the matmuls

    acc = zero_accumulator(BLOCK_M, BLOCK_N, x.dtype.element_ty)
    for step in range(steps):
        first = (tl.program_id(1) * steps + step) * BLOCK_K
        pixel = first + tl.arange(0, BLOCK_K)
        position, mask = unravel(pixel, y_sizes), pixel < pixel_count
        inside, source = (element[0] == 0)[:, None] & mask[None, :], tl.where(mask, position[0], 0)[None, :]
        for a in tl.static_range(RANK):
            reach = element[a + 1] * axes[a].step - padding[a]
            coordinate = reach[:, None] + (position[a + 1] * axes[a].jump)[None, :]
            inside &= is_inside(coordinate, sizes[a])
            source = source * sizes[a] + coordinate
        # Masked lanes stay inside the tensor: a masked load at a negative offset can fault.
        offsets = tl.where(inside, source, 0) * X_PIXEL + (group * PITCH + element[RANK + 1])[:, None]
        patches = tl.load(x + offsets, inside, other=0)

        if INTERLEAVE:
            pixel = first + _interleaved(BLOCK_K)
        offsets = pixel[:, None] * DY_PIXEL + (group * FILTER_PITCH + column)[None, :]
        grads = tl.load(dy + offsets, (pixel < pixel_count)[:, None] & (column < FILTER_PITCH)[None, :], other=0)
        # Rounding also takes the patches through registers, where the tensor cores accept them in any order.
        acc = rounding_dot(patches, _along_k(grads) if INTERLEAVE else grads, acc, (INTERLEAVE, INTERLEAVE), PRECISION)

    if INTERLEAVE:
        column = column_tile * BLOCK_N + _interleaved(BLOCK_N)
    row_mask = (element[0] == 0) & (element[RANK + 1] < CHANNELS)
    at = TileIndex(element[1:], row_mask, (group * FILTERS + column,), column < FILTERS)
    apply_epilogue(acc, 0, at, dw, extras, (alpha, beta, slope), epilogue, INDEX)


def interleaves(conv: ConvProblem) -> bool:
    """Whether the kernel transposes dy itself. Triton would copy both operands 4 bytes at a time, into few banks."""
    return conv.arithmetic.rounds and conv.arithmetic.target.capability == 90 and conv.is_large


def configs(conv: ConvProblem, narrow_stores: bool = False) -> list[GemmConfig]:
    """`narrow_stores` says that dw's channels are not contiguous. Those of the partial sums always are."""
    elements, pixels = conv.taps * conv.pitch(conv.channels), conv.batch * math.prod(conv.y_sizes)
    found = []
    for tile in tiling.pointer_tiles(conv.arithmetic, elements, conv.filters, 2**20):
        if conv.arithmetic.target.is_interpreter:
            tile = tile._replace(k=min(triton.next_power_of_2(max(pixels, 1)), 2**19 // max(tile.m, tile.n)))
        elif tile.n >= 128 and not conv.arithmetic.target.has_tma:
            tile = tile._replace(k=min(tile.k, 32))  # older chips hold the operands in registers too
        elif interleaves(conv):
            tile = tile._replace(warps=4)  # each step waits for its dot, and only another program can fill that time
        tiles = conv.groups * ceil_div(elements, tile.m) * ceil_div(conv.filters, tile.n)
        is_tight = interleaves(conv) and tile.per_thread > 64  # no registers are left for narrow stores
        if not (is_tight and conv.channels % 4):
            steps = ceil_div(pixels, tile.k)
            found.append(GemmConfig(tile, tiles, steps, must_split=is_tight and narrow_stores, left_along_k=False))
    if conv.pitch(conv.channels) * conv.arithmetic.itemsize < 16:
        # Each 8 bytes have an address and a mask of their own. The count is read from the code of two stems.
        return [each._replace(load_instructions=13 * (conv.rank + 2)) for each in found]
    return found


def plan(conv: ConvProblem, config: GemmConfig, output: Output) -> MainLaunch:
    tile, pitch, filter_pitch = config.tile, conv.pitch(conv.channels), conv.pitch(conv.filters)
    pixels, steps = conv.batch * math.prod(conv.y_sizes), max(ceil_div(int(config.steps), config.splits), 1)
    arguments = {
        "epilogue": output.viewed(lambda spec: moved(spec, 0, -1)).epilogue(
            conv.arithmetic.target, conv.rank + 1, math.gcd(pitch, tile.m)
        ),
        "x_sizes": encode_sizes(conv.x_sizes),
        "y_sizes": encode_divisors(conv.y_sizes),
        "before": encode_sizes(conv.before),
        "counts": encode_sizes((pixels, steps)),
        "axes": constants(conv.axes()),
        # How many groups, tiles of rows and tiles of columns lie along the grid's first axis. Its second is split-K.
        "PROGRAMS": (conv.groups, ceil_div(conv.taps * pitch, tile.m), ceil_div(conv.filters, tile.n)),
        "FILTER_SHAPE": (*conv.kernel, pitch),
        "CHANNELS": conv.channels,
        "FILTERS": conv.filters,
        "FILTER_PITCH": filter_pitch,
        "INTERLEAVE": interleaves(conv),
        "X_PIXEL": conv.x_pixel,
        "DY_PIXEL": conv.y_pixel,
        "INDEX": index_type(ImplicitGemm.of(conv, dgrad=False).reach, pixels * conv.y_pixel, output.reach),
        **config.arguments(conv.arithmetic),
    }
    issued = config._replace(steps=steps * config.splits).issued_flops
    grid, traffic = (config.tiles, config.splits), conv.x_bytes + conv.y_bytes + output.bytes
    variant = "interleaving" * interleaves(conv)
    return MainLaunch(Plan(conv_wgrad_pointers, grid, arguments, traffic, conv.flops, issued, variant))
