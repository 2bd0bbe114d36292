"""A 1×1 convolution whose input is multiplied by a gate, one factor for each image and channel, as it is loaded."""

from __future__ import annotations

import dataclasses

import triton
import triton.language as tl

from tritonops.geometry import ceil_div
from tritonops.kernels.common.by_image import may_pad
from tritonops.kernels.common.indexing import (
    decode_sizes,
    decode_strides,
    encode_divisors,
    encode_sizes,
    encode_strides,
    index_type,
    unravel,
    widen,
)
from tritonops.kernels.common.tile_io import TileIndex
from tritonops.kernels.common.views import tile_reach
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.epilogue import apply_epilogue
from tritonops.kernels.gemm.launches import GemmPlan, MainLaunch
from tritonops.kernels.gemm.output import Epilogue, Extras, Output
from tritonops.kernels.gemm.tf32 import round_to_tf32
from tritonops.kernels.gemm.tiling import Arithmetic, GemmConfig, Work, zero_accumulator
from tritonops.runtime import Plan, Spec


@triton.jit
def gated_matmul_kernel(
    y: tl.tensor,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    slope: tl.float64,
    gated: tl.tuple,
    weight: tl.tensor,
    epilogue: Epilogue,
    strides: tl.tuple,
    pixels: tl.tuple,
    tiles: tl.tuple,
    CHANNELS: tl.constexpr,
    FILTERS: tl.constexpr,
    ROUND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """BLOCK_M pixels of one image by BLOCK_N filters. `gated` is the input and the contiguous gate."""
    x, gate = gated
    image_stride, pixel_stride, filter_stride = decode_strides(strides, INDEX)
    image, row_tile, column_tile = unravel(tl.program_id(0), tiles)
    image, row = image.to(INDEX), row_tile.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = column_tile.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
    at = TileIndex((image, row), row < decode_sizes(pixels, INDEX)[0], (column,), column < FILTERS)
    x += image * image_stride + row[:, None] * pixel_stride
    weight += column[None, :] * filter_stride

    acc = zero_accumulator(BLOCK_M, BLOCK_N, x.dtype.element_ty)
    for first in range(0, CHANNELS, BLOCK_K):
        channel = first + tl.arange(0, BLOCK_K)
        exists = (channel < CHANNELS) | (CHANNELS % BLOCK_K == 0)
        values = tl.load(x + channel[None, :], at.row_mask[:, None] & exists[None, :], other=0)
        factors = tl.load(gate + image * CHANNELS + channel[None, :], exists[None, :], other=0)
        left = round_to_tf32((widen(values) * widen(factors)).to(values.dtype), ROUND)
        right = round_to_tf32(tl.load(weight + channel[:, None], exists[:, None] & at.column_mask[None, :], 0), ROUND)
        acc = tl.dot(left, right, acc, input_precision=PRECISION, out_dtype=acc.dtype)
        if epilogue.HAS_PTX and acc.dtype == tl.float32:
            # The left operand is in registers. Using the result makes Hopper wait before it overwrites them.
            acc = tl.inline_asm_elementwise("", "=r,0", [acc], tl.float32, True, 1)
    part = tl.program_id(0) // ((FILTERS + BLOCK_N - 1) // BLOCK_N)
    apply_epilogue(acc, part, at, y, extras, (alpha, beta, slope), epilogue, INDEX)


def plan(arithmetic: Arithmetic, x: Spec, weight: Spec, output: Output) -> GemmPlan | None:
    """Plan it for (images, pixels, channels) and (filters, channels), whose rows are contiguous and whole 16 bytes.

    The plan runs on the pair of x and the gate, and on the weight. There is none if the images are too small.
    """
    (images, pixels, channels), filters, target = x.shape, weight.shape[0], arithmetic.target
    tiles = tiling.pointer_tiles(arithmetic, pixels, filters, channels, True, min(output.most_per_thread, 64))
    tiles = [tile if may_pad(pixels, tile.m) or target.is_interpreter else tile._replace(m=64) for tile in tiles]
    configs = [
        GemmConfig(tile, images * ceil_div(pixels, tile.m) * ceil_div(filters, tile.n), ceil_div(channels, tile.k))
        for tile in tiles
        if target.is_interpreter or 2 * pixels > tile.m
    ]
    if not configs:
        return None
    traffic, flops = (
        x.bytes + images * channels * arithmetic.itemsize + weight.bytes + output.bytes,
        2 * x.numel * filters,
    )
    work = Work(traffic, output.y.numel)
    config = tiling.ranked(arithmetic, (config._replace(may_split=False) for config in configs), work)[0]
    row_tiles = ceil_div(pixels, config.tile.m)
    arguments = {
        "epilogue": output.epilogue(target, 2),
        "strides": encode_strides((*x.strides[:2], weight.strides[0]), 16 // arithmetic.itemsize),
        "pixels": encode_sizes([pixels]),
        "tiles": encode_divisors((row_tiles, ceil_div(filters, config.tile.n))),
        "CHANNELS": channels,
        "FILTERS": filters,
        "ROUND": arithmetic.rounds,
        "INDEX": index_type(tile_reach(x), tile_reach(weight), output.reach),
        **config.arguments(arithmetic),
    }
    main = Plan(gated_matmul_kernel, (config.tiles,), arguments, traffic, flops, config.issued_flops)
    return GemmPlan(MainLaunch(dataclasses.replace(main, cycles=config.cycles), images * row_tiles, by_image=True))
