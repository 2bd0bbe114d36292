"""Softmax and log-softmax over the rows of a `MatrixView`.

Lines that fit in registers are read once. Longer ones are read twice: by one program where there are enough lines to
fill the chip, else in parts, by two launches.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritonops.geometry import ceil_div, next_power_of_2
from tritonops.kernels.common.indexing import accumulator_dtype, widen
from tritonops.kernels.common.matrix_view import (
    TILE,
    Block,
    MatrixView,
    NormTile,
    WarpTile,
    block_of,
    length,
    load_tile,
    store_tile,
)
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, scratch, spec_of

_SHORT_LINE = 256
_THREADS_LINE = 16  # one thread takes such a line whole, and L1 serves its neighbours' strided loads
_LEAST_FLOAT32 = tl.constexpr(torch.finfo(torch.float32).min)
_LEAST_FLOAT64 = tl.constexpr(torch.finfo(torch.float64).min)


@triton.jit
def _logits(x: tl.tensor, layout: tl.tuple, row: Block, column: Block) -> tl.tensor:
    return load_tile(x, layout, row, column, float("-inf"))


@triton.jit
def _join(peaks: tl.tuple, rest: tl.tensor, LOG: tl.constexpr) -> tl.tuple:
    """From tiles of partial maxima, and their Σ exp(x − maximum) − 1, the same two for whole columns.

    The maximum's own 1 is kept out of the sum so that a log-probability near zero keeps its digits.
    """
    highest = peaks[0]
    for piece in tl.static_range(1, len(peaks)):
        highest = tl.maximum(highest, peaks[piece])
    top, total, tops = tl.max(highest, 0), tl.zeros_like(highest), tl.zeros(highest.shape, tl.int32)
    for piece in tl.static_range(len(peaks)):
        below = peaks[piece] - top[None, :]
        terms = (rest + 1) * tl.exp(below)
        if LOG:
            terms, tops = tl.where(below == 0, rest, terms), tops + (below == 0).to(tl.int32)
        total = total + terms if piece else terms
    return top, tl.sum(total, 0) + (tl.sum(tops, 0) - 1 if LOG else -1)


@triton.jit
def _load_parts(
    parts: tl.tensor, column: Block, width: tl.tensor, other: tl.tensor, BLOCK_PARTS: tl.constexpr
) -> tl.tensor:
    part = tl.arange(0, BLOCK_PARTS)[:, None]
    mask = (part < tl.num_programs(1)) & column.mask[None, :]
    return tl.load(parts + part * width + column.ids[None, :], mask, other)


@triton.jit
def _normalized(x: tl.tensor, peak: tl.tensor, rest: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    shifted = x - peak[None, :]
    return shifted - libdevice.log1p(rest)[None, :] if LOG else tl.exp(shifted) * (1 / (1 + rest))[None, :]


@triton.jit
def softmax_kernel(
    y: tl.tensor,
    x: tl.tensor,
    parts: tl.tensor,
    rows: tl.tuple,
    columns: tl.tuple,
    y_layout: tl.tuple,
    x_layout: tl.tuple,
    PIECES: tl.constexpr,
    LOG: tl.constexpr,
    STAGE: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program takes its share of the rows of a block of lines. STAGE is resident, both, reduce or apply.

    Resident lines come in PIECES tiles.
    """
    DTYPE: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    column = block_of(columns, tl.program_id(0), BLOCK_COLUMNS, INDEX)
    width, tiles = length(columns, INDEX), tl.cdiv(length(rows, INDEX), BLOCK_ROWS)
    if STAGE == "resident":
        pieces = ()
        for piece in tl.static_range(PIECES):
            pieces += (_logits(x, x_layout, block_of(rows, tl.full((), piece, INDEX), BLOCK_ROWS, INDEX), column),)
        peak, rest = _join(pieces, 0, LOG)
        for piece in tl.static_range(PIECES):
            row = block_of(rows, tl.full((), piece, INDEX), BLOCK_ROWS, INDEX)
            store_tile(y, y_layout, row, column, _normalized(pieces[piece], peak, rest, LOG))
    else:
        if STAGE == "apply":
            peaks = _load_parts(parts, column, width, float("-inf"), BLOCK_PARTS)
            rests = _load_parts(parts + tl.num_programs(1) * width, column, width, 0, BLOCK_PARTS)
        else:
            # A finite start keeps inf − inf out of lanes that meet nothing but −inf.
            peaks = tl.full(
                (BLOCK_ROWS, BLOCK_COLUMNS), _LEAST_FLOAT64 if tl.float64 == DTYPE else _LEAST_FLOAT32, DTYPE
            )
            rests = tl.zeros_like(peaks) - 1
            for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
                values = _logits(x, x_layout, block_of(rows, tile, BLOCK_ROWS, INDEX), column)
                ratio, higher = tl.exp(-tl.abs(values - peaks)), values > peaks
                peaks, rests = tl.where(higher, values, peaks), tl.where(higher, (rests + 1) * ratio, rests + ratio)
        peak, rest = _join((peaks,), rests, LOG)
        if STAGE == "reduce":
            tl.store(parts + tl.program_id(1) * width + column.ids, peak, column.mask)
            tl.store(parts + (tl.num_programs(1) + tl.program_id(1)) * width + column.ids, rest, column.mask)
        else:
            for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
                row = block_of(rows, tiles - 1 - tile, BLOCK_ROWS, INDEX)  # backwards: the end is still in cache
                store_tile(y, y_layout, row, column, _normalized(_logits(x, x_layout, row, column), peak, rest, LOG))


@triton.jit
def _gradient(grad: tl.tensor, y: tl.tensor, total: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    return grad - tl.exp(y) * total[None, :] if LOG else y * (grad - total[None, :])


@triton.jit
def softmax_backward_kernel(
    dx: tl.tensor,
    grad: tl.tensor,
    y: tl.tensor,
    parts: tl.tensor,
    rows: tl.tuple,
    columns: tl.tuple,
    dx_layout: tl.tuple,
    grad_layout: tl.tuple,
    y_layout: tl.tuple,
    PIECES: tl.constexpr,
    LOG: tl.constexpr,
    STAGE: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """As `softmax_kernel`. Each line needs one sum: of grad × y, or for LOG of grad."""
    column = block_of(columns, tl.program_id(0), BLOCK_COLUMNS, INDEX)
    width, tiles = length(columns, INDEX), tl.cdiv(length(rows, INDEX), BLOCK_ROWS)
    if STAGE == "resident":
        pieces = ()
        for piece in tl.static_range(PIECES):
            row = block_of(rows, tl.full((), piece, INDEX), BLOCK_ROWS, INDEX)
            g, result = load_tile(grad, grad_layout, row, column), load_tile(y, y_layout, row, column)
            pieces, terms = pieces + ((g, result),), g if LOG else g * result
            if piece == 0:
                totals = terms
            else:
                totals += terms
        total = tl.sum(totals, 0)
        for piece in tl.static_range(PIECES):
            row = block_of(rows, tl.full((), piece, INDEX), BLOCK_ROWS, INDEX)
            store_tile(dx, dx_layout, row, column, _gradient(pieces[piece][0], pieces[piece][1], total, LOG))
    else:
        if STAGE == "apply":
            totals = _load_parts(parts, column, width, 0, BLOCK_PARTS)
        else:
            totals = widen(tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), grad.dtype.element_ty))
            for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
                row = block_of(rows, tile, BLOCK_ROWS, INDEX)
                g = load_tile(grad, grad_layout, row, column)
                totals += g if LOG else g * load_tile(y, y_layout, row, column)
        total = tl.sum(totals, 0)
        if STAGE == "reduce":
            tl.store(parts + tl.program_id(1) * width + column.ids, total, column.mask)
        else:
            for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
                row = block_of(rows, tiles - 1 - tile, BLOCK_ROWS, INDEX)
                g, result = load_tile(grad, grad_layout, row, column), load_tile(y, y_layout, row, column)
                store_tile(dx, dx_layout, row, column, _gradient(g, result, total, LOG))


class _SoftmaxPlans(NamedTuple):
    stages: tuple[Plan, ...]
    parts: tuple[int, ...] | None


def _piece(target: Target, view: MatrixView, backward: bool) -> NormTile | None:
    """A tile of which a few cover a short line, so that each thread holds several of its values and sums them alone."""
    if (
        view.along_rows
        and view.rows.count <= _THREADS_LINE
        and view.along_columns
        and not (backward or target.is_interpreter)
    ):
        return NormTile(1, view.tile_elements // 8)
    if view.along_rows:
        return None if backward else view.short_rows_tile(target, _SHORT_LINE)
    if target.is_interpreter or view.rows.count > _SHORT_LINE:
        return None
    height = max(next_power_of_2(view.rows.count) // (4 if backward else 8), 1)
    if 1 < height <= 8:
        return WarpTile(height, view.tile_elements // 16 // height)
    return NormTile(height, view.tile_elements // 2 // height)


@cached_plan
def _plans(target: Target, axis: int, log: bool, *specs: Spec) -> _SoftmaxPlans:
    backward = len(specs) == 3
    names = ("dx", "grad", "y") if backward else ("y", "x")
    view = MatrixView([axis] if specs[0].shape else [], **dict(zip(names, specs, strict=True)))
    resident = view.resident_tile(target, 4 * TILE)
    short = _piece(target, view, backward)
    tile = short or resident or view.streaming_tile(target)
    pieces = ceil_div(view.rows.count, tile.rows) if short else 1
    block_parts = max(min(TILE // tile.columns, 512), 1)  # each program of the second launch joins them as one tile
    splits = 1 if resident else min(view.splits(target, tile), block_parts)
    read = view.bytes - specs[0].bytes

    def plan(stage: str) -> Plan:
        return Plan(
            softmax_backward_kernel if backward else softmax_kernel,
            (ceil_div(view.columns.count, tile.columns), splits),
            view.arguments(tile) | {"PIECES": pieces, "LOG": log, "STAGE": stage, "BLOCK_PARTS": block_parts},
            bytes={"reduce": read, "both": read + view.bytes}.get(stage, view.bytes),
            flops=4 * view.numel,
            variant=f"{stage}{' log' * log}{' in pieces' * bool(short)}",
        )

    if splits == 1:
        return _SoftmaxPlans((plan("resident" if resident else "both"),), None)
    return _SoftmaxPlans((plan("reduce"), plan("apply")), (1 if backward else 2, splits, view.columns.count))


def softmax(target: Target, axis: int, log: bool, *tensors: torch.Tensor) -> None:
    """Fill the first of `tensors`, which are (y, x) or, for the gradient, (dx, grad, y)."""
    result = tensors[0]
    if result.numel():
        plans = _plans(target, axis, log, *map(spec_of, tensors))
        parts = scratch(result, plans.parts, accumulator_dtype(result.dtype)) if plans.parts else None
        for plan in plans.stages:
            launch(plan, *tensors, parts)
