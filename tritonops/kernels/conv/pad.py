"""Padding by reflection, replication or wrapping, and its gradient, which needs no atomics."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div
from tritonops.kernels.common.indexing import (
    decode_sizes,
    encode_divisors,
    encode_sizes,
    index_type,
    unravel,
    unravel_static,
    widen,
)
from tritonops.kernels.common.tile_io import Layout, TileIndex, layout_of, load_tile, runs_along_rows, store_tile
from tritonops.kernels.common.views import moved, tile_reach
from tritonops.kernels.gemm.repack import memory_tile
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, spec_of


@triton.jit
def _original(position: tl.tensor, size: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    """Which element stands at `position`, which is negative or beyond `size` in the padding."""
    if MODE == "reflect":
        original = size - 1 - tl.abs(size - 1 - tl.abs(position))
    elif MODE == "circular":
        original = tl.where(position < 0, position + size, tl.where(position >= size, position - size, position))
    else:
        original = tl.minimum(tl.maximum(position, 0), size - 1)
    return original


@triton.jit
def _copy_of(
    original: tl.tensor, copy: tl.tensor, size: tl.tensor, BEFORE: tl.constexpr, AFTER: tl.constexpr, MODE: tl.constexpr
) -> tl.tuple:
    """Where the element stands for the `copy`th time, and whether it does. Copy 0 is the element itself."""
    if MODE == "reflect":
        position = tl.where(copy == 1, -original, 2 * (size - 1) - original)
    elif MODE == "circular":
        position = tl.where(copy == 1, original - size, original + size)
    else:
        position = tl.where(copy <= BEFORE, -copy, size - 1 + copy - BEFORE) + tl.zeros_like(original)
    in_padding = ((position < 0) & (position >= -BEFORE)) | ((position >= size) & (position < size + AFTER))
    exists = (copy == 0) | (in_padding & (_original(position, size, MODE) == original))
    return tl.where(exists & (copy != 0), position, original), exists


@triton.jit
def pad_kernel(
    result: tl.tensor,
    source: tl.tensor,
    result_layout: Layout,
    source_layout: Layout,
    row_sizes: tl.tuple,
    inner_sizes: tl.tuple,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    MODE: tl.constexpr,
    COPIES: tl.constexpr,
    COPY_COUNT: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A tile of the padded tensor or, given COPIES, of the unpadded one, each element the sum of its copies."""
    row_tile, column_tile = unravel_static(tl.program_id(0), ((CHANNELS + BLOCK_N - 1) // BLOCK_N,))
    channel = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    sizes = decode_sizes(inner_sizes, INDEX)
    pixel = unravel(row_tile.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M), row_sizes)
    mask = pixel[0] < sizes[0]
    total = widen(tl.zeros((BLOCK_M, BLOCK_N), source.dtype.element_ty))
    for number in range(COPY_COUNT):
        read, exists = (pixel[0],), mask
        for a in tl.static_range(len(BEFORE)):
            if COPIES is None:
                read += (_original(pixel[a + 1] - BEFORE[a], sizes[a + 1], MODE),)
            else:
                copy = unravel_static(number, COPIES)[a + 1]
                position, found = _copy_of(pixel[a + 1], copy, sizes[a + 1], BEFORE[a], AFTER[a], MODE)
                read, exists = read + (position + BEFORE[a],), exists & found
        total += load_tile(source, source_layout, TileIndex(read, exists, (channel,), channel < CHANNELS), INDEX)
    store_tile(result, result_layout, total, TileIndex(pixel, mask, (channel,), channel < CHANNELS), INDEX)


@cached_plan
def _plan(target: Target, result: Spec, source: Spec, before: Ints, after: Ints, mode: str, fold: bool) -> Plan:
    specs = moved(result, 1, -1), moved(source, 1, -1)
    *shape, channels = specs[0].shape
    rows, columns = memory_tile(target, math.prod(shape), channels, runs_along_rows(specs[1].strides, len(shape)), 1024)
    copies = tuple(1 + a + b if mode == "replicate" or not a + b else 3 for a, b in zip(before, after, strict=True))
    arguments = {
        "result_layout": layout_of(specs[0], len(shape)),
        "source_layout": layout_of(specs[1], len(shape)),
        "row_sizes": encode_divisors(shape[1:]),
        "inner_sizes": encode_sizes(specs[not fold].shape[:-1]),
        "BEFORE": before,
        "AFTER": after,
        "MODE": mode,
        "COPIES": copies if fold else None,
        "COPY_COUNT": math.prod(copies) if fold else 1,
        "CHANNELS": channels,
        "BLOCK_M": rows,
        "BLOCK_N": columns,
        "INDEX": index_type(*map(tile_reach, specs)),
    }
    grid = (ceil_div(math.prod(shape), rows) * ceil_div(channels, columns),)
    return Plan(pad_kernel, grid, arguments, result.bytes + source.bytes, variant=mode + ", fold" * fold)


def pad(
    target: Target,
    result: torch.Tensor,
    source: torch.Tensor,
    before: Ints,
    after: Ints,
    mode: str,
    fold: bool,
    _: bool,
) -> None:
    launch(_plan(target, spec_of(result), spec_of(source), before, after, mode, fold), result, source)
