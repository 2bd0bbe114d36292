"""The backward of the epilogue in one pass over the gradient: dact, and the sums for the bias and the activation."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div
from tritonops.kernels.common.activations import NO_ACTIVATION, ActivationSpec, KernelActivation, load_vectors
from tritonops.kernels.common.indexing import (
    accumulator_dtype,
    constants,
    decode_sizes,
    encode_divisors,
    encode_sizes,
    index_type,
    unravel,
    widen,
)
from tritonops.kernels.common.partial_sums import add_each, add_vector_parts
from tritonops.kernels.common.tile_io import Layout, TileIndex, layout_of, load_tile, runs_along_rows, store_tile
from tritonops.kernels.common.views import broadcast, contiguous, moved, tile_reach, with_merged_rows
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
    operands: tl.tuple,
    vector_sums: tl.tuple,
    slope: tl.float64,
    dy_layout: Layout,
    z_layout: Layout,
    dz_layout: Layout,
    tile_layouts: tl.tuple,
    row_sizes: tl.tuple,
    counts: tl.tuple,
    STEPS: tl.tuple,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program takes BLOCK_N channels of one split of the rows. `z`, `dz` and `partials` may each be None."""
    COLUMN_TILES: tl.constexpr = (CHANNELS + BLOCK_N - 1) // BLOCK_N
    split = (tl.program_id(0) // COLUMN_TILES).to(INDEX)
    channel = tl.program_id(0) % COLUMN_TILES * BLOCK_N + tl.arange(0, BLOCK_N)
    columns, column_mask = (channel,), channel < CHANNELS
    row_count, steps = decode_sizes(counts, INDEX)
    total = widen(tl.zeros((BLOCK_M, BLOCK_N), dy.dtype.element_ty))
    vectors, vector_totals = load_vectors(operands, STEPS, channel, column_mask), (total,) * len(vector_sums)
    for step in range(steps):
        row = (split * steps + step) * BLOCK_M + tl.arange(0, BLOCK_M)
        at = TileIndex(unravel(row, row_sizes), row < row_count, columns, column_mask)
        grad = widen(load_tile(dy, dy_layout, at, INDEX))
        if ACTIVATION is not None:
            saved = widen(load_tile(z, z_layout, at, INDEX))
            parameters = vectors
            for n in tl.static_range(len(tile_layouts)):
                parameters += (load_tile(operands[len(STEPS) + n], tile_layouts[n], at, INDEX),)
            grads = ACTIVATION.jit(grad, saved, parameters + (slope,), at.row_mask[:, None])
            grad, vector_totals = grads[0], add_each(vector_totals, grads, 1)
        if dz is not None:
            store_tile(dz, dz_layout, grad, at, INDEX)
        total += grad
    if partials is not None:
        tl.store(partials + split * CHANNELS + channel, tl.sum(total, 0), column_mask)
    for n in tl.static_range(len(vector_sums)):
        tl.store(vector_sums[n] + split * CHANNELS + channel, tl.sum(vector_totals[n], 0), column_mask)


@cached_plan
def _plan(
    target: Target, tensors: tuple[Spec, ...], channel_axis: int, activation: ActivationSpec | None, sums: bool
) -> tuple[Plan, Spec, Plan]:
    function, steps, tiles = activation or (None, (), ())
    specs = [moved(broadcast(spec, tensors[0].shape), channel_axis, -1) for spec in (*tensors, *tiles)]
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
        "tile_layouts": tuple(layout_of(spec, len(sizes), rows) for spec in specs[3:]),
        "row_sizes": encode_divisors(sizes[1:]),
        "counts": encode_sizes((count, per_split)),
        "STEPS": constants(steps),
        "ACTIVATION": function and function.backward,
        "CHANNELS": channels,
        "BLOCK_M": rows,
        "BLOCK_N": columns,
        "INDEX": index_type(count, splits * channels, *(spec.span + tile_reach(spec) for spec in specs)),
    }
    moved_bytes = tensors[0].bytes + sum(spec.bytes for spec in (*tensors[1:], *tiles) if spec is not tensors[0])
    variant = str(activation) + ", sums" * sums
    main = Plan(epilogue_backward_kernel, (splits * column_tiles,), arguments, moved_bytes, variant=variant)
    partials = contiguous((splits, 1, channels), accumulator_dtype(specs[0].dtype))
    return (
        main,
        partials,
        plan_split_k_reduction(target, Output(contiguous((1, channels), specs[0].dtype)), Terms(partials))[0],
    )


def epilogue_backward(
    target: Target,
    dy: Tensor,
    channel_axis: int,
    z: Tensor | None = None,
    activation: KernelActivation = NO_ACTIVATION,
    dz: Tensor | None = None,
    dbias: Tensor | None = None,
    dvectors: tuple[Tensor, ...] = (),
) -> None:
    """Fill those that are given of dz = dy × the activation's derivative at z, its sum, and the vectors' gradients."""
    if not dy.shape[channel_axis]:
        return
    first = spec_of(dy)
    specs, sums = (first, spec_of(z) or first, spec_of(dz) or first), dbias is not None or bool(dvectors)
    main, partial_sums, reduction = _plan(target, specs, channel_axis, activation.spec, sums)
    partials = None if dbias is None else scratch(dy, partial_sums.shape, partial_sums.dtype)
    vector_sums = tuple([scratch(dy, partial_sums.shape, partial_sums.dtype) for _ in dvectors])
    launch(main, dy, z, dz, partials, activation.operands, vector_sums, activation.slope)
    if dbias is not None:
        launch(reduction, dbias, NO_EXTRAS, 1.0, 1.0, 0.0, partials)
    add_vector_parts(target, vector_sums, dvectors)
