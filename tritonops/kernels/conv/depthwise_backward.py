"""The dgrad and the wgrad of a small depthwise filter as one kernel, where its input is x = activation(norm(z)).

Both multiply the same values of dy: dgrad by the filter, and wgrad by x. The kernel needs z anyway to begin the
backward of the layer before, as `gemm/epilogue.py` does, and makes x again from it. So wgrad reads nothing of its own.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div
from tritonops.kernels.common.activations import ActivationSpec
from tritonops.kernels.common.indexing import (
    accumulator_dtype,
    decode_sizes,
    encode_sizes,
    index_type,
    unravel,
    unravel_static,
)
from tritonops.kernels.common.matrix_view import Block
from tritonops.kernels.common.tile_io import Layout, TileIndex, layout_of, load_tile, store_tile
from tritonops.kernels.common.views import contiguous, moved, without_axis
from tritonops.kernels.conv import SWITCHES, NormAct, Operands, problem_of
from tritonops.kernels.conv.depthwise_blocks import (
    add_products,
    block_pixel,
    filled,
    load_row,
    load_taps,
    replaced,
    unpacked,
)
from tritonops.kernels.conv.register_blocking import Cut, RegisterBlocking, with_a_row, with_rows
from tritonops.kernels.gemm.epilogue import apply_epilogue
from tritonops.kernels.gemm.launches import GemmPlan, MainLaunch, Repack, plan_gemm
from tritonops.kernels.gemm.output import Epilogue, Extras, Output
from tritonops.kernels.gemm.tiling import Arithmetic, zero_accumulator
from tritonops.kernels.norm.batch.columns import column_terms, encode_steps, load_stats
from tritonops.runtime import Plan, Spec, Target, cached_plan, register_limit, scratch, spec_of

Tensor = torch.Tensor

_MOST_TAPS = 9  # a thread keeps a sum for each tap and each of its channels


class Input(NamedTuple):
    """How the convolution's input is made of z. The `layer` may lack a norm."""

    z: Tensor
    layer: NormAct
    is_activated: bool  # z is the input itself, and the activation's derivative can be taken from that


@triton.jit
def conv_depthwise_backward(
    dw: tl.tensor,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    slope: tl.float64,
    tensors: tl.tuple,
    weight: tl.tensor,
    epilogue: Epilogue,
    source_extent: tl.tuple,
    z_layout: Layout,
    steps: tl.tuple,
    tiles: tl.tuple,
    result_sizes: tl.tuple,
    positions: tl.tuple,
    SOURCE: tl.constexpr,
    KERNEL: tl.constexpr,
    LINES: tl.constexpr,
    LINE_COUNT: tl.constexpr,
    CHANNELS: tl.constexpr,
    EPS: tl.constexpr,
    SLOPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """BLOCK_N channels of a share of the blocks: their g, and the share's parts of dw, of Σ g and of a norm's Σ g c.

    g is the gradient behind the activation, and lies as z does. Each thread keeps sums of its own through the loop.
    """
    COLUMNS: tl.constexpr = SOURCE.walks[-1]
    RESULTS: tl.constexpr = COLUMNS.length
    ALONG: tl.constexpr = COLUMNS.taps
    dy, z, g, sums, norm = tensors
    channel = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    exists = (channel < CHANNELS) | (CHANNELS % BLOCK_N == 0)
    limits, zeros = decode_sizes(result_sizes, INDEX), zero_accumulator(BLOCK_M, BLOCK_N, z.dtype.element_ty)
    column, parameters = Block(channel, exists, (channel,)), (tl.full((), SLOPE, zeros.dtype),)
    if EPS is not None:
        mean, var = load_stats(norm, steps, column, 1, zeros.dtype)
        gamma, shift, rstd = column_terms(norm, steps, column, var, tl.full((), EPS, zeros.dtype), None, False)

    taps, sum_g, sum_gc = filled(zeros, LINE_COUNT, ALONG), zeros, zeros
    for tile in range(tl.program_id(1), decode_sizes(tiles, tl.int32)[0], tl.num_programs(1)):
        position = unravel(tl.cast(tile, INDEX) * BLOCK_M + tl.arange(0, BLOCK_M), positions)
        values, arguments, xs, dxs = (), (), (), (zeros,) * RESULTS
        for r in tl.static_range(RESULTS):
            pixel, inside = block_pixel(position, (0, r), limits, SOURCE)
            values += (load_tile(z, z_layout, TileIndex(pixel, inside, (channel,), exists), INDEX),)
            x = unpacked(values[r])
            if EPS is not None:
                x = (x - mean[None, :]) * (gamma * rstd)[None, :] + shift[None, :]
            arguments += (x,)
            xs += (tl.where(inside[:, None], x if ACTIVATION is None else ACTIVATION.jit(x, parameters), 0),)
        for line in tl.static_range(LINE_COUNT):
            chunk = unravel_static(tl.full((), line, tl.int32), LINES)[1:]
            grads = load_row(dy, source_extent, position, (channel, exists), chunk, SOURCE.walks[-2].offsets[0], SOURCE)
            factors = load_taps(weight + line * ALONG * CHANNELS + channel, exists, ALONG, CHANNELS)
            dxs = add_products(dxs, grads, factors, COLUMNS, False)
            taps = replaced(taps, line, add_products(taps[line], grads, xs, COLUMNS, True))
        for r in tl.static_range(RESULTS):
            pixel, inside = block_pixel(position, (0, r), limits, SOURCE)
            grad, real = dxs[r], inside[:, None]
            if DERIVATIVE is not None:
                grad = DERIVATIVE.jit(grad, arguments[r], parameters, real)[0]
            stored = tl.where(real, grad, 0).to(z.dtype.element_ty)
            store_tile(g, z_layout, stored, TileIndex(pixel, inside, (channel,), exists), INDEX)
            sum_g += unpacked(stored)
            if EPS is not None:
                sum_gc += unpacked(stored) * (unpacked(values[r]) - mean[None, :])

    part = sums + tl.program_id(1) * CHANNELS + channel
    tl.store(part, tl.sum(sum_g, 0), exists)
    if EPS is not None:
        tl.store(part + tl.num_programs(1) * CHANNELS, tl.sum(sum_gc, 0) * rstd, exists)
    for index in tl.static_range(LINE_COUNT * ALONG):
        one = tl.arange(0, 1)
        at = TileIndex(unravel_static(index + one, KERNEL)[1:], one == 0, (channel,), exists)
        summed = tl.sum(taps[index // ALONG][index % ALONG], 0, keep_dims=True)
        apply_epilogue(summed, 0, at, dw, extras, (alpha, beta, slope), epilogue, INDEX)


@cached_plan
def _plan(
    arithmetic: Arithmetic,
    specs: tuple[Spec, ...],
    window: tuple[Ints, ...],
    norm: tuple[float, tuple[Any, ...]] | None,
    activation: ActivationSpec | None,
    slope: float,
    is_activated: bool,
) -> GemmPlan | None:
    conv, target = with_rows(problem_of(arithmetic, specs[0], specs[1], specs[2], window)), arithmetic.target
    z, dy, weight, dw = (with_a_row(moved(spec, 1, -1)) for spec in specs)
    is_wide = conv.groups * arithmetic.itemsize % 16 == 0 and z.strides[-1] == dy.strides[-1] == 1
    is_small = conv.channels == conv.filters == 1 and conv.taps <= _MOST_TAPS and max(conv.dilation) == 1
    if not (is_small and (is_wide or target.is_interpreter)):
        return None
    # Without a stride a block reads more of dy, and leaves a thread registers for only four channels.
    length = 2 if conv.stride[-1] > 1 or arithmetic.itemsize == 8 else 4
    blocking = RegisterBlocking.of(conv, dy, True)._replace(columns=Cut(length, conv.kernel[-1]))
    if blocking.channels_first or length % conv.stride[-1] or conv.kernel[-1] == _MOST_TAPS:
        return None
    blocking = blocking._replace(per_thread=min(blocking.per_thread, 16 // length))
    (rows, columns, _), filters = blocking.tile(), moved(without_axis(weight, -1), 0, -1)
    packed = contiguous(filters.shape, accumulator_dtype(weight.dtype))
    row_tiles, column_tiles = ceil_div(blocking.blocks, rows), ceil_div(conv.groups, columns)
    shares = 1 if target.is_interpreter else max(min(2 * target.multiprocessors // column_tiles, row_tiles), 1)
    function = activation and activation.function

    def plan_main(into: Output) -> MainLaunch:
        arguments = {
            **blocking.arguments(dy),
            "epilogue": into.epilogue(target, conv.rank),
            "result_sizes": encode_sizes(z.shape[:-1]),
            "z_layout": layout_of(z, 1 + conv.rank),
            "steps": norm and encode_steps(norm[1]),
            "tiles": encode_sizes([row_tiles]),
            "LINES": (*conv.kernel[:-1], 1),
            "LINE_COUNT": math.prod(conv.kernel[:-1]),
            "CHANNELS": conv.groups,
            "EPS": norm and norm[0],
            "SLOPE": slope,
            "ACTIVATION": None if is_activated else function and function.forward,
            "DERIVATIVE": function and function.backward,
            "BLOCK_M": rows,
            "BLOCK_N": columns,
            "INDEX": index_type(blocking.reach(z), blocking.reach(dy), into.reach),
            **register_limit(target, 255),
        }
        traffic = (
            dy.bytes + 2 * z.bytes + packed.bytes + into.bytes + (1 + bool(norm)) * shares * packed.bytes // conv.taps
        )
        flops, variant = (
            2 * conv.flops + 8 * z.numel,
            f"{activation}{' of a norm' * bool(norm)}{', strided' * (max(conv.stride) > 1)}",
        )
        main = Plan(conv_depthwise_backward, (column_tiles, shares), arguments, traffic, flops, variant=variant)
        return MainLaunch(main, shares)

    repacks = None, Repack.of(arithmetic._replace(precision="ieee"), packed, filters)
    plan = plan_gemm(target, plan_main, Output(moved(without_axis(dw, -1), 0, -1)), shares, repacks)
    return plan._replace(main=plan.main._replace(row_tiles=shares))


def plan(target: Target, dw: Tensor, operands: Operands, x: Input) -> GemmPlan | None:
    """Plan it for the `operands` of a dgrad, if that is of a depthwise filter which the kernel suits."""
    (dy, weight, window, *_), activation = operands, x.layer.activation
    arithmetic, specs = Arithmetic.of(target, dy.dtype, SWITCHES), tuple(map(spec_of, (x.z, dy, weight, dw)))
    return _plan(arithmetic, specs, window, x.layer.planned_norm, activation.spec, activation.slope, x.is_activated)


def run(target: Target, gemm: GemmPlan, dw: Tensor, g: Tensor, operands: Operands, x: Input) -> Tensor:
    """Fill dw, and g, which has the strides of z. Returns the parts of the sums, as `dgrad_with_dact` does."""
    z, norm = x.z, x.layer.norm
    sums = scratch(z, (2 if norm else 1, gemm.main.row_tiles, z.shape[1]), accumulator_dtype(z.dtype))
    tensors: Any = operands.source, z, g, sums, norm or ()
    gemm.run(target, dw, tensors, operands.weight)
    return sums
