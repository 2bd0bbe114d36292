"""The batch norm of z = a Wᵀ, from small matrices, so that z is never stored. It pays where z is wider than a.

a has n rows, with mean m and covariance S. g is the gradient behind the activation, and b is a vector.

    mean = W m      var = rowsum((W S) ∘ W)      alpha = gamma × rstd
    G = gᵀ a − (Σ g) mᵀ      dgamma = rstd × rowsum(G ∘ W)      b = −alpha × rstd × dgamma / n
    dW = alpha G + n b (W S)      da = g (alpha W) + a M + c,  with M = Wᵀ b W and c = −mean(g) (alpha W) − m M

The large products are a wgrad, and one dgrad over K = [g, a]. Here are the pass over a for its moments, and three
small kernels.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div, next_power_of_2
from tritonops.kernels.common.indexing import accumulator_dtype, decode_strides, encode_strides, index_type, widen
from tritonops.kernels.common.partial_sums import add_parts
from tritonops.kernels.common.views import moved, tile_reach, with_merged_rows
from tritonops.kernels.gemm.time_model import RATES, estimated_seconds
from tritonops.kernels.norm.batch.running_stats import Running, update_running
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, scratch, spec_of

Tensor = torch.Tensor

_WIDEST = 256  # channels of a. One program holds a whole row of M.
_FILTERS = 16  # that one program of a small kernel takes
_MULTIPLY_ADDS = 512  # in a cycle, of a dot with few rows


@triton.jit
def _rows(
    a: tl.tensor, pitch: tl.tensor, row: tl.tensor, rows: tl.tensor, channel: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    return tl.load(a + row[:, None] * pitch + channel[None, :], (row < rows)[:, None] & (channel < C)[None, :], 0)


@triton.jit
def _pivot(sample: tl.tensor) -> tl.tensor:
    """Return what to take from each channel, so that a large mean does not cancel its variance.

    That is the mean of a sample of rows if most of them lie within a factor of two of it, since the difference is then
    exact. Otherwise it is zero.
    """
    mean = tl.sum(widen(sample), 0) / sample.shape[0]
    centered = widen(sample) - mean[None, :]
    return tl.where(mean * mean * sample.shape[0] > 4 * tl.sum(centered * centered, 0), mean, 0).to(sample.dtype)


@triton.jit
def moments_kernel(
    partials: tl.tensor,
    a: tl.tensor,
    sizes: tl.tuple,
    C: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program sums a tile of (a − pivot)ᵀ (a − pivot) over its share of the rows.

    Each share has a (C + 2, C) part. Its last two rows hold Σ (a − pivot), and in the first part the pivot.
    """
    rows, pitch = decode_strides(sizes, INDEX)
    left, right = (
        tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C),
        tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C),
    )
    lane, share = tl.arange(0, BLOCK_ROWS).to(INDEX), tl.program_id(2)
    sampled = lane * (rows // BLOCK_ROWS) + lane * (rows % BLOCK_ROWS) // BLOCK_ROWS
    pivots = (_pivot(_rows(a, pitch, sampled, rows, left, C)), _pivot(_rows(a, pitch, sampled, rows, right, C)))
    products = widen(tl.zeros((BLOCK_C, BLOCK_C), a.dtype.element_ty))
    total = widen(tl.zeros((BLOCK_ROWS, BLOCK_C), a.dtype.element_ty))
    for top in range(share.to(INDEX) * BLOCK_ROWS, rows, tl.num_programs(2) * BLOCK_ROWS):
        row = top + lane
        block = tl.where((row < rows)[:, None], _rows(a, pitch, row, rows, right, C) - pivots[1][None, :], 0)
        other = block if C <= BLOCK_C else _rows(a, pitch, row, rows, left, C) - pivots[0][None, :]
        products += tl.dot(other.T, block, input_precision="ieee", out_dtype=products.dtype)
        total += widen(block)
    part, exists = partials + share * ((C + 2) * C) + right, right < C
    tl.store(part[None, :] + left[:, None] * C, products, (left < C)[:, None] & exists[None, :])
    exists &= tl.program_id(0) == 0
    tl.store(part + C * C, tl.sum(total, 0), exists)
    tl.store(part + (C + 1) * C, tl.where(share == 0, widen(pivots[1]), 0), exists)


@triton.jit
def _block(matrix: tl.tensor, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """Return the pointers to a block of a contiguous (ROWS, C) matrix, and their mask."""
    return matrix + row[:, None] * C + column[None, :], (row < ROWS)[:, None] & (column < C)[None, :]


@triton.jit
def _load(matrix: tl.tensor, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    pointers, mask = _block(matrix, row, column, ROWS, C)
    return tl.load(pointers, mask, 0)


@triton.jit
def _store(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, values: tl.tensor, ROWS: tl.constexpr, C: tl.constexpr
) -> None:
    pointers, mask = _block(matrix, row, column, ROWS, C)
    tl.store(pointers, values, mask)


@triton.jit
def _factors(gamma: tl.tensor, var: tl.tensor, eps: tl.tensor, k: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """Return rstd and alpha."""
    rstd = 1 / tl.sqrt(var + eps.to(var.dtype))
    return rstd, rstd if gamma is None else rstd * tl.load(gamma + k, k < K, 0).to(var.dtype)


@triton.jit
def algebra_stats_kernel(
    stats: tl.tensor,
    spread: tl.tensor,
    scaled: tl.tensor,
    input_mean: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    gamma: tl.tensor,
    running: tl.tuple,
    momentum: tl.float64,
    correction: tl.float64,
    eps: tl.float64,
    count: tl.float64,
    K: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program makes the statistics of BLOCK_K filters, and their rows of `spread` = W S and `scaled` = alpha W."""
    WIDE: tl.constexpr = stats.dtype.element_ty
    k, channel, n = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_C), count.to(WIDE)
    offset = tl.load(moments + C * C + channel, channel < C, 0) / n  # of the mean from the pivot
    ws = tl.zeros((BLOCK_K, BLOCK_C), WIDE)
    for first in range(0, C, STEP):
        inner = first + tl.arange(0, STEP)
        sums = tl.load(moments + C * C + inner, inner < C, 0)
        covariance = _load(moments, inner, channel, C, C) - sums[:, None] * offset[None, :]
        ws = tl.dot(_load(weight, k, inner, K, C).to(WIDE), covariance, ws, input_precision=PRECISION, out_dtype=WIDE)
    ws, w = ws * (1 / n), _load(weight, k, channel, K, C).to(WIDE)
    m = offset + tl.load(moments + (C + 1) * C + channel, channel < C, 0)
    mean, var = tl.sum(w * m[None, :], 1), tl.sum(w * ws, 1)
    var = tl.where(var < 0, 0, var)
    tl.store(stats + k, mean, k < K)
    tl.store(stats + K + k, var, k < K)
    if running is not None:
        update_running(running, k, k < K, mean, var, momentum, correction)
    _store(spread, k, channel, ws, K, C)
    _store(scaled, k, channel, w * _factors(gamma, var, eps, k, K)[1][:, None], K, C)
    tl.store(input_mean + channel, m, (channel < C) & (tl.program_id(0) == 0))


@triton.jit
def algebra_gradients_kernel(
    pull: tl.tensor,
    dweight: tl.tensor,
    dgamma: tl.tensor,
    dbeta: tl.tensor,
    products: tl.tensor,
    sums: tl.tensor,
    stats: tl.tensor,
    spread: tl.tensor,
    input_mean: tl.tensor,
    weight: tl.tensor,
    gamma: tl.tensor,
    eps: tl.float64,
    count: tl.float64,
    K: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """One program makes dW, dgamma, dbeta and `pull` = b for BLOCK_K filters. `products` is gᵀ a, and `sums` is Σ g."""
    k, channel = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_C)
    total, m = tl.load(sums + k, k < K, 0), tl.load(input_mean + channel, channel < C, 0)
    centered = _load(products, k, channel, K, C) - total[:, None] * m[None, :]
    rstd, alpha = _factors(gamma, tl.load(stats + K + k, k < K, 1), eps, k, K)
    along = rstd * tl.sum(centered * _load(weight, k, channel, K, C).to(m.dtype), 1)
    nb = -alpha * rstd * along
    tl.store(pull + k, nb / count.to(m.dtype), k < K)
    if dgamma is not None:
        tl.store(dgamma + k, along, k < K)
    if dbeta is not None:
        tl.store(dbeta + k, total, k < K)
    if dweight is not None:
        _store(dweight, k, channel, alpha[:, None] * centered + nb[:, None] * _load(spread, k, channel, K, C), K, C)


@triton.jit
def algebra_correction_kernel(
    matrix: tl.tensor,
    constant: tl.tensor,
    pull: tl.tensor,
    sums: tl.tensor,
    input_mean: tl.tensor,
    weight: tl.tensor,
    scaled: tl.tensor,
    count: tl.float64,
    K: tl.constexpr,
    C: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program makes some rows of M and c. c is made of the rounded matrices, so that the means cancel exactly."""
    WIDE: tl.constexpr = constant.dtype.element_ty
    row, channel = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_C)
    acc, of_sums = tl.zeros((BLOCK_ROWS, BLOCK_C), WIDE), tl.zeros((STEP, BLOCK_ROWS), WIDE)
    for first in range(0, K, STEP):
        k = first + tl.arange(0, STEP)
        pulled = _load(weight, k, row, K, C) * tl.load(pull + k, k < K, 0)[:, None]
        whole = _load(weight, k, channel, K, C)
        acc = tl.dot(pulled.to(whole.dtype).T, whole, acc, input_precision="ieee", out_dtype=WIDE)
        of_sums += _load(scaled, k, row, K, C) * tl.load(sums + k, k < K, 0)[:, None]
    rounded = acc.to(matrix.dtype.element_ty)
    _store(matrix, row, channel, rounded, C, C)
    of_mean = tl.sum(rounded * tl.load(input_mean + channel, channel < C, 0)[None, :], 1)
    tl.store(constant + row, -of_mean - tl.sum(of_sums, 0) / count.to(WIDE), row < C)


class _Plans(NamedTuple):
    moments: Plan
    stats: Plan
    gradients: Plan
    correction: Plan


def as_matrix(a: Spec) -> Spec | None:
    """View (N, C, ...) as (rows, C), if the kernels here can take it."""
    (matrix,) = with_merged_rows(moved(a, 1, -1), least=0)
    is_wide = len(matrix.shape) == 2 and matrix.aligned and matrix.strides[1] == 1 and matrix.strides[0] % 8 == 0
    return matrix if is_wide and a.shape[1] <= _WIDEST and a.shape[1] % 8 == 0 else None


@cached_plan
def _plans(target: Target, a: Spec, filters: int) -> _Plans:
    matrix: Any = as_matrix(a)
    (rows, channels), wide, narrow = matrix.shape, accumulator_dtype(a.dtype).itemsize, a.dtype.itemsize
    width = max(next_power_of_2(channels), 16)
    # A wider tile would need two warpgroups, between which Triton does not guard an operand that registers have made.
    tile, step = (
        (width, 256) if target.is_interpreter else (min(width, 128 // narrow), 128 // narrow * (1 + (width < 64)))
    )
    tiles, area = ceil_div(channels, tile), filters * channels
    shares = min(2 * target.multiprocessors // tiles**2, rows // (8 * step)) or 1
    of_moments = {
        "sizes": (*encode_strides([rows]), *encode_strides(matrix.strides[:1], 8)),
        "C": channels,
        "BLOCK_ROWS": step,
        "BLOCK_C": tile,
        "INDEX": index_type(tile_reach(matrix) + 4 * shares * step * matrix.strides[0]),
        "num_stages": 3,
    }
    traffic = a.bytes + shares * (channels + 2) * channels * wide
    moments = Plan(moments_kernel, (tiles, tiles, shares), of_moments, traffic, 2 * rows * channels**2)
    # Each value that it loads goes into shared memory and out of it twice.
    through_shared = 4 * a.bytes * (2 * tiles if tiles > 1 else 1.25) / RATES.shared_bytes
    moments = _taking(moments, max(through_shared, traffic / RATES.dram_bytes) / target.multiprocessors)

    block = min(next_power_of_2(filters), 256) if target.is_interpreter else _FILTERS
    sizes, grid = (
        {"K": filters, "C": channels, "BLOCK_C": width, "num_warps": 8 if width > 64 else 4},
        ceil_div(filters, block),
    )
    # Three products in TF32 are as accurate as one in float32.
    precision = "tf32x3" if target.capability >= 80 and wide == 4 else "ieee"
    of_stats = sizes | {
        "BLOCK_K": block,
        "STEP": min(width, max(64 // narrow, 16)),
        "PRECISION": precision,
        "num_stages": 2,
    }
    traffic = (channels + 2) * channels * wide + area * (2 * narrow + wide)
    stats = Plan(algebra_stats_kernel, (grid,), of_stats, traffic, 2 * area * channels)
    gradients = Plan(algebra_gradients_kernel, (grid,), sizes | {"BLOCK_K": block}, area * (3 * wide + narrow))
    of_correction = sizes | {
        "BLOCK_ROWS": _FILTERS,
        "STEP": 128 // narrow,
        "num_stages": 2 if target.backend == "hip" else 3,
    }
    traffic = (2 * area + channels**2) * narrow
    correction = Plan(
        algebra_correction_kernel, (ceil_div(channels, _FILTERS),), of_correction, traffic, 2 * area * channels
    )
    # Each of their few programs reads a whole matrix from L2.
    stats = _taking(stats, width**2 * max(3 * _FILTERS / _MULTIPLY_ADDS, wide / RATES.l2_bytes))
    return _Plans(moments, stats, gradients, _taking(correction, area * narrow / RATES.l2_bytes))


def _taking(plan: Plan, cycles: float) -> Plan:
    return dataclasses.replace(plan, cycles=RATES.program_latency + cycles)


def added_seconds(target: Target, a: Spec, filters: int) -> float:
    """Estimate the time of the launches here, and of the sum of the moments' parts."""
    plans = _plans(target, a, filters)
    parts = dataclasses.replace(plans.gradients, bytes=plans.moments.bytes - a.bytes)
    return sum(estimated_seconds(plan, target) for plan in (*plans, parts))


class Summary(NamedTuple):
    """What the forward leaves: z's (2, K) statistics, W S, alpha W in the dtype of W, and the mean of a."""

    stats: Tensor
    spread: Tensor
    scaled: Tensor
    input_mean: Tensor


def summarize(target: Target, a: Tensor, weight: Tensor, gamma: Any, eps: float, running: Running | None) -> Summary:
    """Measure the statistics of z. The weight and gamma are contiguous."""
    (filters, channels), wide = weight.shape[:2], accumulator_dtype(a.dtype)
    plans = _plans(target, spec_of(a), filters)
    partials = scratch(a, (1, plans.moments.grid[2], (channels + 2) * channels), wide)
    launch(plans.moments, partials, a)
    moments = partials if partials.shape[1] == 1 else add_parts(target, partials, ())
    forms = ((2, filters), wide), (weight.shape, wide), (weight.shape, a.dtype), ((channels,), wide)
    summary = Summary(*[scratch(a, *form) for form in forms])
    vectors, *numbers = running.operands() if running else (None, 0.0, 0.0)
    launch(plans.stats, *summary, moments, weight, gamma, vectors, *numbers, eps, float(a.numel() // channels))
    return summary


def finish_gradients(
    target: Target,
    results: tuple[Any, ...],
    a: Tensor,
    weight: Tensor,
    gamma: Any,
    eps: float,
    summary: Summary,
    products: Tensor,
    sums: Tensor,
) -> None:
    """Fill those of dW, dgamma, dbeta, M and c that are not None, from `products` = gᵀ a and `sums` = Σ g."""
    (*gradients, matrix, constant), (stats, spread, scaled, input_mean) = results, summary
    plans, count = _plans(target, spec_of(a), len(weight)), float(a.numel() // a.shape[1])
    pull = scratch(a, sums.shape, sums.dtype)
    launch(plans.gradients, pull, *gradients, products, sums, stats, spread, input_mean, weight, gamma, eps, count)
    if matrix is not None:
        launch(plans.correction, matrix, constant, pull, sums, input_mean, weight, scaled, count)
