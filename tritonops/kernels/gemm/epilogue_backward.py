"""The backward of the epilogue in one pass over the gradient: the activation's derivative and the bias's sum."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div
from tritonops.kernels.common.activations import second_derivative, times_derivative
from tritonops.kernels.common.indexing import (
    accumulator_dtype,
    decode_sizes,
    encode_divisors,
    encode_sizes,
    index_type,
    unravel,
    widen,
)
from tritonops.kernels.common.tile_io import Layout, TileIndex, layout_of, load_tile, runs_along_rows, store_tile
from tritonops.kernels.common.views import contiguous, moved, tile_reach, with_merged_rows
from tritonops.kernels.gemm.output import NO_EXTRAS, Output
from tritonops.kernels.gemm.repack import memory_tile
from tritonops.kernels.gemm.split_k import Terms, plan_split_k_reduction
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, scratch, spec_of

Tensor = torch.Tensor


@triton.jit
def epilogue_backward_kernel(
    dy: tl.tensor,
    z: tl.tensor,
    dz: tl.tensor,
    partials: tl.tensor,
    slope: tl.float64,
    dy_layout: Layout,
    z_layout: Layout,
    dz_layout: Layout,
    row_sizes: tl.tuple,
    counts: tl.tuple,
    ACTIVATION: tl.constexpr,
    ORDER: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """BLOCK_N channels over one split of the rows. `z`, `dz` and `partials` are each None if not wanted."""
    COLUMN_TILES: tl.constexpr = (CHANNELS + BLOCK_N - 1) // BLOCK_N
    split = (tl.program_id(0) // COLUMN_TILES).to(INDEX)
    channel = tl.program_id(0) % COLUMN_TILES * BLOCK_N + tl.arange(0, BLOCK_N)
    columns, column_mask = (channel,), channel < CHANNELS
    row_count, steps = decode_sizes(counts, INDEX)
    total = widen(tl.zeros((BLOCK_M, BLOCK_N), dy.dtype.element_ty))
    for step in range(steps):
        row = (split * steps + step) * BLOCK_M + tl.arange(0, BLOCK_M)
        at = TileIndex(unravel(row, row_sizes), row < row_count, columns, column_mask)
        grad = widen(load_tile(dy, dy_layout, at, INDEX))
        if z is not None:
            saved = widen(load_tile(z, z_layout, at, INDEX))
            grad = (
                times_derivative(grad, saved, slope, ACTIVATION)
                if ORDER == 1
                else grad * second_derivative(saved, ACTIVATION)
            )
        if dz is not None:
            store_tile(dz, dz_layout, grad, at, INDEX)
        total += grad
    if partials is not None:
        tl.store(partials + split * CHANNELS + channel, tl.sum(total, 0), column_mask)


@cached_plan
def _plan(
    target: Target, tensors: tuple[Spec, ...], channel_axis: int, activation: str | None, order: int, sums: bool
) -> tuple[Plan, Spec, Plan]:
    specs = [moved(spec, channel_axis, -1) for spec in tensors]
    *shape, channels = specs[0].shape
    specs = with_merged_rows(specs[0]._replace(shape=(*(max(size, 1) for size in shape), channels)), *specs[1:])
    sizes = specs[0].shape[:-1]
    count = math.prod(shape)
    rows, columns = memory_tile(
        target, count, channels, any(runs_along_rows(s.strides, len(sizes)) for s in specs), 2048
    )
    row_tiles, column_tiles = max(ceil_div(count, rows), 1), ceil_div(channels, columns)
    per_split = ceil_div(row_tiles, ceil_div(8 * target.multiprocessors, column_tiles)) if sums else 1
    splits = ceil_div(row_tiles, per_split)
    arguments = {
        **{f"{name}_layout": layout_of(specs[i], len(sizes), rows) for i, name in enumerate(("dy", "z", "dz"))},
        "row_sizes": encode_divisors(sizes[1:]),
        "counts": encode_sizes((count, per_split)),
        "ACTIVATION": activation,
        "ORDER": order,
        "CHANNELS": channels,
        "BLOCK_M": rows,
        "BLOCK_N": columns,
        "INDEX": index_type(count, splits * channels, *(spec.span + tile_reach(spec) for spec in specs)),
    }
    moved_bytes = tensors[0].bytes + sum(spec.bytes for spec in tensors[1:] if spec is not tensors[0])
    variant = f"{activation}, order {order}" + ", sums" * sums
    main = Plan(epilogue_backward_kernel, (splits * column_tiles,), arguments, moved_bytes, variant=variant)
    partials = contiguous((splits, 1, channels), accumulator_dtype(specs[0].dtype))
    return (
        main,
        partials,
        plan_split_k_reduction(target, Output(contiguous((1, channels), specs[0].dtype)), Terms(partials))[0],
    )


def epilogue_backward(
    target: Target,
    results: tuple[Tensor | None, Tensor | None],
    dy: Tensor,
    z: Tensor | None,
    activation: str | None,
    slope: float,
    order: int,
    channel_axis: int,
    *_: bool,
) -> None:
    dz, dbias = results
    if not dy.shape[channel_axis]:
        return
    first = spec_of(dy)
    specs = first, spec_of(z) or first, spec_of(dz) or first
    main, partial_sums, reduction = _plan(target, specs, channel_axis, activation, order, dbias is not None)
    partials = None if dbias is None else scratch(dy, partial_sums.shape, partial_sums.dtype)
    launch(main, dy, z, dz, partials, slope)
    if dbias is not None:
        launch(reduction, dbias, NO_EXTRAS, 1.0, 1.0, 0.0, partials)
