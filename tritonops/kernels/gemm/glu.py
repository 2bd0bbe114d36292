"""A matmul whose result is a gated linear unit: one half of its columns times an activation of the other half."""

from __future__ import annotations

import dataclasses

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div
from tritonops.kernels.common.activations import ActivationFunction
from tritonops.kernels.common.indexing import decode_strides, encode_divisors, encode_strides, index_type, unravel
from tritonops.kernels.common.views import contiguous, moved, tile_reach
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.launches import TmaDescriptor
from tritonops.kernels.gemm.matmul_plan import plan_matmul
from tritonops.kernels.gemm.output import Output
from tritonops.kernels.gemm.tiling import Arithmetic, GemmConfig, GemmTile, Work
from tritonops.kernels.gemm.time_model import estimated_seconds
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, spec_of

Tensor = torch.Tensor

_LEAST_DESCRIBED = 2**16  # elements. On Blackwell, the descriptor of a smaller matrix can fault.
_SMALL_TILES = [(64, 64, 4), (128, 64, 8)]  # rows, columns and warps, which leave registers for the operands


@triton.jit
def _load_rows(
    matrix: tl.tensor,
    corner: tl.tuple,
    sizes: tl.tuple,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_TMA: tl.constexpr,
) -> tl.tensor:
    """A block of a contiguous matrix, with zeros beyond its `sizes`."""
    if BY_TMA:
        block = matrix.load([corner[0].to(tl.int32), corner[1].to(tl.int32)])
    else:
        row, column = corner[0] + tl.arange(0, HEIGHT)[:, None], corner[1] + tl.arange(0, WIDTH)[None, :]
        block = tl.load(matrix + row * sizes[1] + column, (row < sizes[0]) & (column < sizes[1]), other=0)
    return block


@triton.jit
def glu_matmul_kernel(
    y: tl.tensor,
    product: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    sizes: tl.tuple,
    tiles: tl.tuple,
    ACTIVATION: tl.constexpr,
    GATES_FIRST: tl.constexpr,
    BY_TMA: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One tile of y, from the same columns of both halves of the weight. Each block of x serves both.

    For backward, it may also store the whole `product`, without the bias.
    """
    m, n, k = decode_strides(sizes, INDEX)
    tl.assume(k > 0)  # a loop that might not run makes ptxas serialise the matmuls
    row_tile, column_tile = unravel(tl.program_id(0), tiles)
    top, left = row_tile.to(INDEX) * BLOCK_M, column_tile.to(INDEX) * BLOCK_N
    first = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    second = first
    for step in range(tl.cdiv(k, BLOCK_K)):
        inner = tl.cast(step, INDEX) * BLOCK_K
        block = _load_rows(x, (top, inner), (m, k), BLOCK_M, BLOCK_K, BY_TMA)
        upper = _load_rows(weight, (left, inner), (2 * n, k), BLOCK_N, BLOCK_K, BY_TMA)
        lower = _load_rows(weight, (n + left, inner), (2 * n, k), BLOCK_N, BLOCK_K, BY_TMA)
        first = tl.dot(block, upper.T, first, input_precision=PRECISION)
        second = tl.dot(block, lower.T, second, input_precision=PRECISION)

    row, column = top + tl.arange(0, BLOCK_M)[:, None], left + tl.arange(0, BLOCK_N)[None, :]
    mask = (row < m) & (column < n)
    STORED: tl.constexpr = y.dtype.element_ty
    if product is not None:
        first, second = first.to(STORED), second.to(STORED)
        tl.store(product + row * 2 * n + column, first, mask)
        tl.store(product + row * 2 * n + n + column, second, mask)
        first, second = first.to(tl.float32), second.to(tl.float32)
    if bias is not None:
        first += tl.load(bias + column, column < n, 0).to(tl.float32)
        second += tl.load(bias + n + column, column < n, 0).to(tl.float32)
    gates, values = (first, second) if GATES_FIRST else (second, first)
    if ACTIVATION is not None:
        gates = ACTIVATION.jit(gates, (0.0,))
    tl.store(y + row * n + column, (values * gates).to(STORED), mask)


@cached_plan
def plan_glu(
    arithmetic: Arithmetic, x: Spec, weight: Spec, activation: ActivationFunction | None, gates_first: bool, keeps: bool
) -> tuple[Plan, tuple[TmaDescriptor, ...]] | None:
    """Plan it for contiguous half-precision matrices, if the estimate is below that of a matmul and a pass.

    It `keeps` the whole product if backward needs that.
    """
    (m, k), n, target = x.shape, weight.shape[0] // 2, arithmetic.target
    if not (x.aligned and weight.aligned and (arithmetic.on_tensor_cores or target.is_interpreter)) or k % 8 or n % 8:
        return None
    by_tma = arithmetic.tma and min(x.numel, weight.numel) >= _LEAST_DESCRIBED and max(m, 2 * n, k) < 2**31
    block_k, y = tiling.block_k_for(arithmetic, k), contiguous((m, n), x.dtype)
    shapes = [(64, 64, 4), (128, 64, 4), (128, 128, 8)] if by_tma and arithmetic.reads_shared_memory else _SMALL_TILES
    tiles = tiling.fitting(arithmetic, [GemmTile(rows, columns, block_k, warps, 2) for rows, columns, warps in shapes])
    configs = [
        GemmConfig(t, ceil_div(m, t.m) * ceil_div(n, t.n), ceil_div(k, t.k), () if by_tma else None, may_split=False)
        for t in tiles
    ]
    traffic = x.bytes + weight.bytes + y.bytes * (3 if keeps else 1)
    if not configs:
        return None
    config = tiling.ranked(arithmetic, configs, Work(traffic, y.numel))[0]
    arguments = {
        "sizes": encode_strides((m, n, k), 8),
        "tiles": encode_divisors([ceil_div(n, config.tile.n)]),
        "ACTIVATION": activation and activation.forward,
        "GATES_FIRST": gates_first,
        "BY_TMA": by_tma,
        "INDEX": index_type(tile_reach(x), tile_reach(weight), 2 * tile_reach(y)),
        **config.arguments(arithmetic),
    }
    variant = ("descriptor" if by_tma else "pointer") + ", keeping" * keeps
    plan = Plan(glu_matmul_kernel, (config.tiles,), arguments, traffic, 4 * y.numel * k, config.issued_flops, variant)
    plan = dataclasses.replace(plan, cycles=config.cycles)
    plain = plan_matmul(arithmetic, x, moved(weight, 0, 1), Output(contiguous((m, 2 * n), x.dtype)))
    apart = plain.main.plan, plain.reduction, dataclasses.replace(plan, bytes=3 * y.bytes, flops=0, cycles=0)
    if estimated_seconds(plan, target) > sum(estimated_seconds(each, target) for each in apart if each):
        return None
    blocks = zip((x, weight), config.tile[:2], strict=True) if by_tma else ()
    return plan, tuple(TmaDescriptor(list(spec.shape), [k, 1], [rows, block_k]) for spec, rows in blocks)


def glu_matmul(
    target: Target,
    y: Tensor,
    product: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: ActivationFunction | None,
    gates_first: bool,
) -> bool:
    """Fill y and any `product`. All are contiguous. Returns False, and does nothing, where two launches do better."""
    arithmetic = Arithmetic.of(target, x.dtype, torch.backends.cuda.matmul)
    if (
        found := plan_glu(arithmetic, spec_of(x), spec_of(weight), activation, gates_first, product is not None)
    ) is None:
        return False
    plan, descriptors = found
    operands = [each.over(tensor) for each, tensor in zip(descriptors, (x, weight), strict=False)] or [x, weight]
    launch(plan, y, product, *operands, bias)
    return True
