"""wgrad as a split-K implicit GEMM that loads through pointers. It serves every GPU and shape."""

from __future__ import annotations

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tritonops.geometry import ceil_div, merge_axes, round_up
from tritonops.kernels.common.indexing import (
    constants,
    decode_sizes,
    decode_strides,
    divide,
    encode_divisors,
    encode_sizes,
    encode_strides,
    index_type,
    is_inside,
    unravel,
    unravel_static,
)
from tritonops.kernels.common.tile_io import TileIndex
from tritonops.kernels.common.views import contiguous, moved
from tritonops.kernels.conv.implicit_gemm import ImplicitGemm
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.epilogue import apply_epilogue
from tritonops.kernels.gemm.launches import MainLaunch, Repack
from tritonops.kernels.gemm.output import Epilogue, Extras, Output
from tritonops.kernels.gemm.tf32 import round_to_tf32, rounding_dot
from tritonops.kernels.gemm.tiling import GemmConfig, GemmTile, zero_accumulator
from tritonops.runtime import Plan, Spec

_WORTH_PLANES = 2304  # elements of a filter. At 1,700, the copy of dy takes as long as the transposes that it saves.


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
    planes: tl.tuple,
    axes: tl.tuple,
    PROGRAMS: tl.constexpr,
    FILTER_SHAPE: tl.constexpr,
    CHANNELS: tl.constexpr,
    FILTERS: tl.constexpr,
    FILTER_PITCH: tl.constexpr,
    X_PIXEL: tl.constexpr,
    DY_PIXEL: tl.constexpr,
    ROUND: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """BLOCK_M of a filter's (taps..., channel) by BLOCK_N filters of one group, summed over one split of the pixels.

    Its rows may come in three blocks, which share each block of dy. dy is channels-last, unless there are `planes`.
    """
    RANK: tl.constexpr = len(axes)
    PITCH: tl.constexpr = FILTER_SHAPE[RANK]
    BLOCKS: tl.constexpr = 1 if BLOCK_M % 3 else 3
    _, group, row_tile, column_tile = unravel_static(tl.program_id(0), PROGRAMS)
    elements, accs = (), ()  # each (overhang, taps..., channel)
    for b in tl.static_range(BLOCKS):
        row = row_tile * BLOCK_M + b * (BLOCK_M // BLOCKS) + tl.arange(0, BLOCK_M // BLOCKS)
        elements += (unravel_static(row, FILTER_SHAPE),)
        accs += (zero_accumulator(BLOCK_M // BLOCKS, BLOCK_N, x.dtype.element_ty),)
    column = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    sizes, padding = decode_sizes(x_sizes, INDEX), decode_sizes(before, INDEX)
    pixel_count, steps = decode_sizes(counts, INDEX)
    tl.assume(steps > 0)  # a loop that might not run makes ptxas serialise the matmuls

    for step in range(steps):
        first = (tl.program_id(1) * steps + step) * BLOCK_K
        pixel = first + tl.arange(0, BLOCK_K)
        if planes is None:
            position, mask = unravel(pixel, y_sizes), pixel < pixel_count
            pixel = first + _interleaved(BLOCK_K) if INTERLEAVE else pixel
            offsets = pixel[:, None] * DY_PIXEL + (group * FILTER_PITCH + column)[None, :]
            grads = tl.load(dy + offsets, (pixel < pixel_count)[:, None] & (column < FILTER_PITCH)[None, :], other=0)
            grads = round_to_tf32(_along_k(grads), True) if INTERLEAVE else grads
        else:  # The pixels that pad a plane are counted too, and lie below its last row.
            image, spot = divide(pixel, y_sizes[0])
            position = (image,) + unravel(spot, y_sizes[1:])
            mask = (pixel < pixel_count) & (position[1] < decode_sizes(planes[0], INDEX)[0])
            image_stride, filter_stride = decode_strides(planes[1], INDEX)
            offsets = (image * image_stride + spot)[:, None] + ((group * FILTERS + column) * filter_stride)[None, :]
            offsets = tl.max_contiguous(tl.multiple_of(offsets, (4, 1)), (4, 1))
            exists = (pixel < pixel_count)[:, None] & (column < FILTERS)[None, :]
            grads = tl.load(dy + offsets, tl.max_constancy(exists, (4, 1)), other=0)

        summed = ()
        for b in tl.static_range(BLOCKS):
            element = elements[b]
            inside, source = (element[0] == 0)[:, None] & mask[None, :], tl.where(mask, position[0], 0)[None, :]
            for a in tl.static_range(RANK):
                reach = element[a + 1] * axes[a].step - padding[a]
                coordinate = reach[:, None] + (position[a + 1] * axes[a].jump)[None, :]
                if BLOCKS > 1:  # With `&`, LLVM packs these masks into one vector, and leaves a stack frame for it.
                    inside = tl.where(inside, is_inside(coordinate, sizes[a]), False)
                else:
                    inside &= is_inside(coordinate, sizes[a])
                source = source * sizes[a] + coordinate
            # Masked lanes stay inside the tensor: a masked load at a negative offset can fault.
            offsets = tl.where(inside, source, 0) * X_PIXEL + (group * PITCH + element[RANK + 1])[:, None]
            patches = tl.load(x + offsets, inside, other=0)
            # Rounding also takes the patches through registers, where the tensor cores accept them in any order.
            summed += (rounding_dot(patches, grads, accs[b], (ROUND, False), PRECISION),)
        accs = summed

    if INTERLEAVE:
        column = column_tile * BLOCK_N + _interleaved(BLOCK_N)
    for b in tl.static_range(BLOCKS):
        row_mask = (elements[b][0] == 0) & (elements[b][RANK + 1] < CHANNELS)
        at = TileIndex(elements[b][1:], row_mask, (group * FILTERS + column,), column < FILTERS)
        apply_epilogue(accs[b], 0, at, dw, extras, (alpha, beta, slope), epilogue, INDEX)


def needs_dy_along_k(conv: ConvProblem) -> bool:
    """Whether dy must come in planes or be interleaved. Triton would copy it 4 bytes at a time, into few banks."""
    return conv.arithmetic.rounds and conv.arithmetic.target.capability == 90 and conv.is_large


class Planes(NamedTuple):
    """dy as (images, filters, pixels), with each plane padded to whole 16 bytes. It then runs along K as it is."""

    spec: Spec
    repack: Repack | None

    @classmethod
    def of(cls, conv: ConvProblem, dy: Spec) -> Planes | None:
        """For a channels-first dy, or for a filter so long that one copy beats a transpose in each of its tiles."""
        if not needs_dy_along_k(conv):
            return None
        sizes, (steps,) = merge_axes(conv.y_sizes, dy.strides[1:-1])
        if len(sizes) != 1 or sizes[0] < 32:
            return None
        given = Spec((conv.batch, dy.shape[-1], *sizes), (dy.strides[0], dy.strides[-1], *steps), dy.dtype, dy.aligned)
        if steps == (1,) and dy.aligned and not any(each % 4 for each in (*sizes, *given.strides[:2])):
            return cls(given, None)
        packed = contiguous((*given.shape[:2], round_up(sizes[0], 4)), dy.dtype)
        pays = steps == (1,) or (conv.is_huge and conv.taps * conv.channels >= _WORTH_PLANES)
        return cls(packed, Repack.of(conv.arithmetic, packed, given)) if pays else None


def _plane(conv: ConvProblem, planes: Planes | None) -> int:
    """How many pixels the loop counts for each image."""
    return planes.spec.shape[-1] if planes else math.prod(conv.y_sizes)


def configs(conv: ConvProblem, narrow_stores: bool = False, planes: Planes | None = None) -> list[GemmConfig]:
    """`narrow_stores` says that dw's channels are not contiguous. Those of the partial sums always are."""
    elements, pixels = conv.taps * conv.pitch(conv.channels), conv.batch * _plane(conv, planes)
    lean = conv.pitch(conv.channels) % 4 == conv.pitch(conv.filters) % 4 == 0
    found, candidates = [], tiling.pointer_tiles(conv.arithmetic, elements, conv.filters, 2**20, lean=lean)
    if needs_dy_along_k(conv) and conv.channels % 4 == 0:  # 3 × 3 taps fill these, and dy is loaded less often
        candidates.append(GemmTile(192, candidates[0].n, candidates[0].k))
    for tile in candidates:
        if conv.arithmetic.target.is_interpreter:
            tile = tile._replace(k=min(triton.next_power_of_2(max(pixels, 1)), 2**19 // max(tile.m, tile.n)))
        elif tile.n >= 128 and not conv.arithmetic.target.has_tma:
            tile = tile._replace(k=min(tile.k, 32))  # older chips hold the operands in registers too
        elif needs_dy_along_k(conv):
            tile = tile._replace(warps=4)  # each step waits for its dot, and only another program can fill that time
        tiles = conv.groups * ceil_div(elements, tile.m) * ceil_div(conv.filters, tile.n)
        is_tight = needs_dy_along_k(conv) and tile.per_thread > 64  # no registers are left for narrow stores
        if not (is_tight and conv.channels % 4):
            config = GemmConfig(tile, tiles, ceil_div(pixels, tile.k), waits=needs_dy_along_k(conv))
            found.append(config._replace(must_split=is_tight and narrow_stores))
    if conv.pitch(conv.channels) * conv.arithmetic.itemsize < 16:
        # Each 8 bytes have an address and a mask of their own. The count is read from the code of two stems.
        return [each._replace(load_instructions=13 * (conv.rank + 2)) for each in found]
    return found


def plan(conv: ConvProblem, config: GemmConfig, output: Output, planes: Planes | None = None) -> MainLaunch:
    tile, pitch, filter_pitch = config.tile, conv.pitch(conv.channels), conv.pitch(conv.filters)
    pixels, steps = conv.batch * _plane(conv, planes), max(ceil_div(int(config.steps), config.splits), 1)
    interleaves, dy_reach = needs_dy_along_k(conv) and not planes, pixels * conv.y_pixel
    if planes:  # the last split may run on for as many steps as there are splits
        dy_reach = planes.spec.span + (config.splits + 1) * planes.spec.strides[0] + tile.n * planes.spec.strides[1]
    arguments = {
        "epilogue": output.viewed(lambda spec: moved(spec, 0, -1)).epilogue(
            conv.arithmetic.target, conv.rank + 1, math.gcd(pitch, tile.m)
        ),
        "x_sizes": encode_sizes(conv.x_sizes),
        "y_sizes": encode_divisors((_plane(conv, planes), *conv.y_sizes[1:]) if planes else conv.y_sizes),
        "before": encode_sizes(conv.before),
        "counts": encode_sizes((pixels, steps)),
        "planes": planes and (encode_sizes(conv.y_sizes[:1]), encode_strides(planes.spec.strides[:2], 4)),
        "axes": constants(conv.axes()),
        # How many groups, tiles of rows and tiles of columns lie along the grid's first axis. Its second is split-K.
        "PROGRAMS": (conv.groups, ceil_div(conv.taps * pitch, tile.m), ceil_div(conv.filters, tile.n)),
        "FILTER_SHAPE": (*conv.kernel, pitch),
        "CHANNELS": conv.channels,
        "FILTERS": conv.filters,
        "FILTER_PITCH": filter_pitch,
        "ROUND": needs_dy_along_k(conv),
        "INTERLEAVE": interleaves,
        "X_PIXEL": conv.x_pixel,
        "DY_PIXEL": conv.y_pixel,
        "INDEX": index_type(ImplicitGemm.of(conv, dgrad=False).reach, dy_reach, output.reach),
        **config.arguments(conv.arithmetic),
    }
    issued = config._replace(steps=steps * config.splits).issued_flops
    grid, traffic = (config.tiles, config.splits), conv.x_bytes + conv.y_bytes + output.bytes
    variant = "planes" if planes else "interleaving" * interleaves
    return MainLaunch(Plan(conv_wgrad_pointers, grid, arguments, traffic, conv.flops, issued, variant))
