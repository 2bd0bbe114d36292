"""Global pooling: each plane is a column of a `MatrixView`, which many threads, or many programs, reduce together."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div
from tritonops.kernels.common.indexing import accumulator_dtype, decode_sizes, encode_sizes, load_or
from tritonops.kernels.common.matrix_view import (
    MatrixView,
    block_of,
    broadcast_spec,
    length,
    load_columns,
    load_tile,
    store_tile,
    tile_mask,
    tile_offsets,
)
from tritonops.kernels.pooling.reductions import (
    Reduction,
    combine,
    comparable,
    finish,
    share,
    term,
    times_term_derivative,
)
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, scratch

_MOST_PARTS = 512  # they are merged as one tile


@triton.jit
def _reduce_rows(total: tl.tensor, best_at: tl.tensor, beyond: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """Join a tile of partial results, by the rules of `combine`. No argmax reaches `beyond`."""
    if KIND == "max":
        last_nan = tl.max(tl.where(total != total, best_at, -1), 0)
        result = tl.max(total, 0).to(total.dtype)
        index = tl.min(tl.where(total == result[None, :], best_at, beyond), 0)
        if total.dtype.is_floating():
            result, index = tl.where(last_nan >= 0, float("nan"), result), tl.where(last_nan >= 0, last_nan, index)
    else:
        result, index = tl.sum(total, 0), beyond
    return result, index


@triton.jit
def _plane_divisor(count: tl.tensor, number: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "avg_fixed":
        count = number
    elif KIND != "avg" and KIND != "avg_inside":
        count = tl.full((), 1, tl.int32)
    return count


@triton.jit
def global_pool_kernel(
    y: tl.tensor,
    x: tl.tensor,
    argmax: tl.tensor,
    number: tl.float64,
    rows: tl.tuple,
    columns: tl.tuple,
    x_layout: tl.tuple,
    FINAL: tl.constexpr,
    NEUTRAL: tl.constexpr,
    KIND: tl.constexpr,
    POWER: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program reduces its share of a block of planes: all of them if FINAL, else into one row of parts."""
    count = length(rows, INDEX)
    column = block_of(columns, tl.program_id(0), BLOCK_COLUMNS, INDEX)
    total = comparable(tl.full((BLOCK_ROWS, BLOCK_COLUMNS), NEUTRAL, x.dtype.element_ty))
    best_at = tl.broadcast_to(block_of(rows, tl.program_id(1), BLOCK_ROWS, INDEX).ids[:, None], total.shape)
    for tile in range(tl.program_id(1), tl.cdiv(count, BLOCK_ROWS), tl.num_programs(1)):
        row = block_of(rows, tile, BLOCK_ROWS, INDEX)
        mask = tile_mask(row, column)
        value = term(load_or(x + tile_offsets(x_layout, row, column), mask, NEUTRAL), number, KIND, POWER)
        if POWER is None:  # zero to a negative power is not zero
            value = tl.where(mask, value, 0)
        total, best_at = combine(total, best_at, value, row.ids[:, None], KIND, argmax is not None)
    result, index = _reduce_rows(total, best_at, count, KIND)
    if FINAL:
        result = finish(result, _plane_divisor(count, number, KIND), number, KIND, POWER)
    place = tl.program_id(1) * length(columns, INDEX) + column.ids
    tl.store(y + place, result, column.mask)
    if argmax is not None:
        tl.store(argmax + place, index, column.mask)


@triton.jit
def global_pool_merge_kernel(
    y: tl.tensor,
    parts: tl.tensor,
    argmax: tl.tensor,
    part_argmax: tl.tensor,
    number: tl.float64,
    sizes: tl.tuple,
    NEUTRAL: tl.constexpr,
    KIND: tl.constexpr,
    POWER: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program joins all the parts of a block of planes."""
    splits, columns, count = decode_sizes(sizes, tl.int64)
    part, column = tl.arange(0, BLOCK_PARTS)[:, None], tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    place, mask = part * columns + column[None, :], (part < splits) & (column < columns)[None, :]
    best_at = place
    if argmax is not None:
        best_at = tl.load(part_argmax + place, mask, count)
    result, index = _reduce_rows(load_or(parts + place, mask, NEUTRAL), best_at, count, KIND)
    tl.store(y + column, finish(result, _plane_divisor(count, number, KIND), number, KIND, POWER), column < columns)
    if argmax is not None:
        tl.store(argmax + column, index, column < columns)


@triton.jit
def global_pool_backward_kernel(
    dx: tl.tensor,
    grad: tl.tensor,
    saved: tl.tensor,
    x: tl.tensor,
    number: tl.float64,
    rows: tl.tuple,
    columns: tl.tuple,
    dx_layout: tl.tuple,
    grad_layout: tl.tuple,
    saved_layout: tl.tuple,
    x_layout: tl.tuple,
    KIND: tl.constexpr,
    POWER: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program spreads the gradients of a block of planes over its share of their elements."""
    count = length(rows, INDEX)
    column = block_of(columns, tl.program_id(0), BLOCK_COLUMNS, INDEX)
    value = load_columns(grad, grad_layout, column)
    kept = value
    if saved is not None:
        kept = load_columns(saved, saved_layout, column)
    part = share(value, kept, _plane_divisor(count, number, KIND), number, KIND, POWER)
    for tile in range(tl.program_id(1), tl.cdiv(count, BLOCK_ROWS), tl.num_programs(1)):
        row = block_of(rows, tile, BLOCK_ROWS, INDEX)
        total = tl.broadcast_to(part[None, :], (BLOCK_ROWS, BLOCK_COLUMNS))
        if KIND == "max":
            total = tl.where(row.ids[:, None] == kept[None, :], total, 0)
        if x is not None:
            total = times_term_derivative(total, load_tile(x, x_layout, row, column), number, KIND, POWER)
        store_tile(dx, dx_layout, row, column, total)


def forward_plan(target: Target, reduction: Reduction, window: None, y: Spec, x: Spec, argmax: Spec | None) -> Plan:
    view = MatrixView(range(2, len(x.shape)), x=x)
    tile = view.streaming_tile(target)
    splits = min(view.splits(target, tile), _MOST_PARTS)
    short = view.short_rows_tile(target, 512)
    if short and view.columns.count >= short.columns * target.multiprocessors:
        tile, splits = short, 1
    arguments = {"FINAL": splits == 1, "NEUTRAL": reduction.neutral(x.dtype)}
    return Plan(
        global_pool_kernel,
        (ceil_div(view.columns.count, tile.columns), splits),
        view.arguments(tile) | reduction.arguments() | arguments,
        bytes=x.bytes + y.bytes + (argmax.bytes if argmax else 0),
        flops=x.numel,
        variant=f"{reduction.variant} {splits == 1} {argmax is None} {x.dtype.is_floating_point}",
    )


@cached_plan
def _merge_plan(first: Plan, count: int, columns: int, tracks: bool) -> Plan:
    splits = first.grid[1]
    block_parts, block_columns = (_MOST_PARTS, 2) if splits > 32 else (32, 32)
    arguments = {name: first.arguments[name] for name in ("number", "NEUTRAL", "KIND", "POWER")}
    arguments |= {"sizes": encode_sizes((splits, columns, count)), "BLOCK_PARTS": block_parts}
    return Plan(
        global_pool_merge_kernel,
        (ceil_div(columns, block_columns),),
        arguments | {"BLOCK_COLUMNS": block_columns},
        bytes=(splits + 1) * columns * (4 + 8 * tracks),
        flops=splits * columns,
        variant=first.variant,
    )


def pool_in_parts(plan: Plan, y: torch.Tensor, x: torch.Tensor, argmax: torch.Tensor | None) -> None:
    """Run a `forward_plan` that splits each plane over programs."""
    shape = (plan.grid[1], y.numel())
    parts = scratch(x, shape, accumulator_dtype(x.dtype) if x.is_floating_point() else x.dtype)
    part_argmax = None if argmax is None else scratch(x, shape, torch.int64)
    launch(plan, parts, x, part_argmax)
    merge = _merge_plan(plan, x.numel() // y.numel(), y.numel(), argmax is not None)
    launch(merge, y, parts, argmax, part_argmax)


def backward_plan(
    target: Target, reduction: Reduction, window: None, dx: Spec, grad: Spec, saved: Spec | None, x: Spec | None
) -> Plan:
    small = {"grad": broadcast_spec(grad, dx.shape), "saved": broadcast_spec(saved, dx.shape)}
    view = MatrixView(range(2, len(dx.shape)), dx=dx, x=x, **small)
    tile = view.streaming_tile(target)
    return Plan(
        global_pool_backward_kernel,
        (ceil_div(view.columns.count, tile.columns), view.elementwise_splits(target, tile)),
        view.arguments(tile) | reduction.arguments(),
        bytes=view.bytes,
        flops=dx.numel,
        variant=reduction.variant,
    )
