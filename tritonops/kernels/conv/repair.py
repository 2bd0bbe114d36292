"""Keeps a NaN or an infinity from results that never read it, where a `Packing` has put zeros into the filter.

Zero times either is NaN. So the epilogue of such a form raises a flag on the device if it meets a NaN, and the kernel
here then computes the layer again as it was asked for. While the flag is down, that kernel exits at once.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl

from tritonops.geometry import ceil_div, next_power_of_2
from tritonops.kernels.common.dependent_launch import dependent_launch, wait_for_predecessor
from tritonops.kernels.common.indexing import (
    decode_sizes,
    decode_strides,
    encode_divisors,
    encode_sizes,
    encode_strides,
    index_type,
    is_inside,
    offset_of,
    unravel,
    widen,
)
from tritonops.kernels.common.tile_io import TileIndex
from tritonops.kernels.conv.implicit_gemm import ImplicitGemm
from tritonops.kernels.gemm.epilogue import channel_of, channel_terms, finish_tile, merge_sums, no_sums, store_part
from tritonops.kernels.gemm.launches import Repair
from tritonops.kernels.gemm.output import Epilogue, Extras, Output
from tritonops.kernels.gemm.tiling import zero_accumulator
from tritonops.runtime import Plan, Spec, register_limit

_BLOCK_M, _BLOCK_K = 32, tl.constexpr(16)


@triton.jit
def lower_flag_kernel(flag: tl.tensor) -> None:
    tl.store(flag, 0)


@triton.jit
def _pixel_read(pixel: tl.tuple, mask: tl.tensor, tap: tl.tuple, window: tl.tuple, DGRAD: tl.constexpr) -> tl.tuple:
    """The source's pixel that each of the result's reads at this tap, and whether there is one."""
    sizes, stride, dilation, before = window
    read = (tl.where(mask, pixel[0], 0),)
    for a in tl.static_range(len(tap)):
        if DGRAD:
            shifted = pixel[a + 1] + before[a] - tap[a] * dilation[a]
            coordinate = shifted // stride[a]
            mask &= coordinate * stride[a] == shifted
        else:
            coordinate = pixel[a + 1] * stride[a] + tap[a] * dilation[a] - before[a]
        mask &= is_inside(coordinate, sizes[a])
        read += (tl.where(mask, coordinate, 0),)
    return read, mask


@triton.jit
def _add_tap(
    acc: tl.tensor,
    pixels: tl.tensor,
    inside: tl.tensor,
    filters: tl.tensor,
    at: TileIndex,
    channels: tl.tuple,
    steps: tl.tuple,
    GROUPED: tl.constexpr,
) -> tl.tensor:
    """`pixels` points at each row's first channel, and `filters` at the first filter's.

    `channels` has how many each group sums and gives. `steps` has the strides of the source's channels, and then the
    weight's for a channel summed, a channel given and a group.
    """
    summed, given = channels
    source_step, summed_step, given_step, group_step = steps
    group = at.columns[0] // given
    filters += group * group_step + at.columns[0] % given * given_step
    if GROUPED:
        for c in range(summed):
            offsets = ((group * summed + c) * source_step)[None, :]
            values = tl.load(pixels[:, None] + offsets, inside[:, None] & at.column_mask[None, :], other=0)
            acc += widen(values) * widen(tl.load(filters + c * summed_step, at.column_mask, other=0))[None, :]
    else:
        for first in range(0, summed, _BLOCK_K):
            c = first + tl.arange(0, _BLOCK_K)
            left = tl.load(pixels[:, None] + c[None, :] * source_step, inside[:, None] & (c < summed)[None, :], other=0)
            exists = (c < summed)[:, None] & at.column_mask[None, :]
            right = tl.load(filters[None, :] + c[:, None] * summed_step, exists, other=0)
            acc = tl.dot(left, right, acc, input_precision="ieee", out_dtype=acc.dtype)
    return acc


@triton.jit
def conv_repair(
    y: tl.tensor,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    slope: tl.float64,
    source: tl.tensor,
    weight: tl.tensor,
    flag: tl.tensor,
    epilogue: Epilogue,
    source_strides: tl.tuple,
    tap_strides: tl.tuple,
    steps: tl.tuple,
    channels: tl.tuple,
    result_sizes: tl.tuple,
    kernel: tl.tuple,
    window: tl.tuple,
    counts: tl.tuple,
    DGRAD: tl.constexpr,
    GROUPED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Each program takes parts in turn. A part is BLOCK_N channels of an equal share of the pixels.

    There are as many shares as the first launch had tiles of rows, so that it writes all their sums again.
    """
    wait_for_predecessor(PDL)
    if tl.load(flag) != 0:
        pixel_count, shares, width, taps = decode_sizes(counts, INDEX)
        geometry, column_tiles = (), tl.cdiv(width, BLOCK_N)
        for each in tl.static_range(len(window)):
            geometry += (decode_sizes(window[each], INDEX),)
        for part in range(tl.program_id(0), shares * column_tiles, tl.num_programs(0)):
            share, column = part // column_tiles, part % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
            begin = (share.to(tl.int64) * pixel_count // shares).to(INDEX)
            end = ((share.to(tl.int64) + 1) * pixel_count // shares).to(INDEX)
            channel = channel_of(column, column < width, epilogue)
            terms = channel_terms(
                channel, share, extras, epilogue, zero_accumulator(1, 1, source.dtype.element_ty).dtype, INDEX
            )
            sums = no_sums(terms, extras, epilogue)
            for top in range(begin, end, BLOCK_M):
                row = top + tl.arange(0, BLOCK_M)
                at = TileIndex(unravel(row, result_sizes), row < end, (column,), column < width)
                acc = zero_accumulator(BLOCK_M, BLOCK_N, source.dtype.element_ty)
                for number in range(taps):
                    tap = unravel(number, kernel)[1:]
                    read, inside = _pixel_read(at.rows, at.row_mask, tap, geometry, DGRAD)
                    pixels = source + offset_of(read, decode_strides(source_strides, INDEX))
                    filters = weight + offset_of(tap, decode_sizes(tap_strides, INDEX))
                    group_sizes, group_steps = decode_sizes(channels, INDEX), decode_sizes(steps, INDEX)
                    acc = _add_tap(acc, pixels, inside, filters, at, group_sizes, group_steps, GROUPED)
                of_tile = finish_tile(acc, at, terms, y, extras, (alpha, beta, slope), epilogue, INDEX)
                sums = merge_sums(sums, of_tile, extras, epilogue)
            store_part(sums, share, channel, extras, epilogue)


def plan_repair(gemm: ImplicitGemm, source: Spec, weight: Spec, output: Output, row_tiles: int) -> Repair:
    """For the convolution that was asked for, on the caller's own tensors. Their channels are last."""
    conv, target = gemm.conv, gemm.conv.arithmetic.target
    pixels, width = conv.batch * math.prod(gemm.sizes), conv.groups * gemm.out_channels
    shares = row_tiles if output.reduces else ceil_div(pixels, _BLOCK_M)
    block_n = min(max(next_power_of_2(width), 16), 32)
    of_filter, *of_taps, of_channel = weight.strides
    of_weight = (of_filter, of_channel) if gemm.dgrad else (of_channel, of_filter)
    coordinates = max(gemm.sizes) * max(conv.stride) + max(conv.kernel) * max(conv.dilation) + max(conv.before)
    overhang = 1 + ceil_div(32, min(width, conv.groups * gemm.in_channels))  # of masked channels, in whole tensors
    arguments = {
        "epilogue": output.epilogue(target, 1 + conv.rank),
        "source_strides": encode_strides(source.strides[:-1]),
        "tap_strides": encode_sizes(of_taps),
        "steps": encode_sizes((source.strides[-1], *of_weight, conv.filters * of_filter)),
        "channels": encode_sizes((gemm.in_channels, gemm.out_channels)),
        "result_sizes": encode_divisors(gemm.sizes),
        "kernel": encode_divisors(conv.kernel),
        "window": tuple(map(encode_sizes, (gemm.source_sizes, conv.stride, conv.dilation, conv.before))),
        "counts": encode_sizes((pixels, shares, width, conv.taps)),
        "DGRAD": gemm.dgrad,
        "GROUPED": conv.groups > 1,
        "BLOCK_M": _BLOCK_M,
        "BLOCK_N": block_n,
        "INDEX": index_type(overhang * source.span, overhang * weight.span, output.reach, coordinates),
        "num_stages": 1,
        **register_limit(target, 255),
        **dependent_launch(target),
    }
    programs = min(shares * ceil_div(width, block_n), 4 * target.multiprocessors)
    variant = ("dgrad" if gemm.dgrad else "fprop") + ", grouped" * (conv.groups > 1)
    return Repair(_LOWERING, Plan(conv_repair, (programs,), arguments, bytes=4, variant=variant))


_LOWERING = Plan(lower_flag_kernel, (1,), {"num_warps": 1}, bytes=4)
