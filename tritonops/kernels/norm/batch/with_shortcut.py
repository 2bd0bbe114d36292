"""The second half of the backward of y = activation(gate × norm(x) + norm(shortcut)), as in ResNet's downsampling.

Both norms get the same gradient g, so one pass reads it once and writes both results. `backward.py` has the formula.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div
from tritonops.kernels.common.dependent_launch import dependent_launch, wait_for_predecessor
from tritonops.kernels.common.matrix_view import MatrixView, block_of, length, load_tile, store_tile
from tritonops.kernels.norm.batch.columns import (
    NormKind,
    Parameters,
    column_terms,
    encode_pixels,
    encode_steps,
    load_gate,
    load_stats,
    strides_of,
)
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, spec_of

Pair = tuple[torch.Tensor, torch.Tensor]


@triton.jit
def batch_norm_backward_with_shortcut_kernel(
    grad: tl.tensor,
    xs: tl.tuple,
    dxs: tl.tuple,
    parameters: tl.tuple,
    sums: tl.tensor,
    gate: tl.tensor,
    eps: tl.float64,
    count: tl.float64,
    rows: tl.tuple,
    columns: tl.tuple,
    x_layout: tl.tuple,
    pixels: tl.tuple,
    steps: tl.tuple,
    PDL: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program takes its share of the rows, for one block of columns. The tuples have an entry for each norm."""
    wait_for_predecessor(PDL)
    DTYPE: tl.constexpr = sums.dtype.element_ty
    column, terms = block_of(columns, tl.program_id(0), BLOCK_COLUMNS, INDEX), ()
    mean_g = tl.load(sums + column.ids, column.mask, 0) / count.to(DTYPE)
    if gate is not None:
        other_mean_g = tl.load(sums + 3 * length(columns, INDEX) + column.ids, column.mask, 0) / count.to(DTYPE)
    for n in tl.static_range(2):
        mean, var = load_stats(parameters[n], steps[n], column, 1, DTYPE)
        gamma, _, rstd = column_terms(parameters[n], steps[n], column, var, eps, None, False)
        dgamma = tl.load(sums + (1 + n) * length(columns, INDEX) + column.ids, column.mask, 0)
        terms += ((mean[None, :], (gamma * rstd)[None, :], (dgamma * rstd / count.to(DTYPE))[None, :]),)
    tiles = tl.cdiv(length(rows, INDEX), BLOCK_ROWS)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        row = block_of(rows, tiles - 1 - tile, BLOCK_ROWS, INDEX)  # backwards: the end of g is still in cache
        g = load_tile(grad, x_layout, row, column)
        if gate is None:
            gs = (g - mean_g[None, :],) * 2
        else:
            gs = (g * load_gate(gate, pixels, row, DTYPE) - mean_g[None, :], g - other_mean_g[None, :])
        inputs = (load_tile(xs[0], x_layout, row, column), load_tile(xs[1], x_layout, row, column))
        for n in tl.static_range(2):
            store_tile(dxs[n], x_layout, row, column, (gs[n] - (inputs[n] - terms[n][0]) * terms[n][2]) * terms[n][1])


@cached_plan
def _plan(target: Target, x: Spec, strides: tuple[Any, ...]) -> Plan:
    view = MatrixView(NormKind().row_axes(len(x.shape)), x=x)
    tile = view.streaming_tile(target)
    grid = ceil_div(view.columns.count, tile.columns), view.elementwise_splits(target, tile)
    arguments = view.arguments(tile) | {"steps": tuple(map(encode_steps, strides)), **dependent_launch(target)}
    arguments["pixels"] = encode_pixels(view)
    return Plan(batch_norm_backward_with_shortcut_kernel, grid, arguments, 5 * x.bytes, 9 * x.numel, 0, view.variant)


def backward_with_shortcut(
    target: Target,
    dxs: Pair,
    grad: torch.Tensor,
    xs: Pair,
    norms: tuple[Parameters, ...],
    eps: float,
    sums: Any,
    gate: torch.Tensor | None = None,
) -> None:
    """All five large tensors have one layout. `sums` holds the finished Σ g, and then each norm's dgamma.

    With a `gate`, the first sum includes it, and the shortcut's own Σ g comes last.
    """
    plan = _plan(target, spec_of(grad), tuple(map(strides_of, norms)))
    launch(plan, grad, xs, dxs, norms, sums, gate, eps, float(grad.numel() // grad.shape[1]))
