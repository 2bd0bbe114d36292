"""The tiles and splits that suit `wgrad_tma`, and its arguments."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Iterator

import torch

from tritonops.geometry import ceil_div, merge_axes, next_power_of_2
from tritonops.kernels.common.indexing import constants, encode_divisors, encode_sizes, encode_strides, index_type
from tritonops.kernels.common.views import contiguous, moved
from tritonops.kernels.conv import tma
from tritonops.kernels.conv.implicit_gemm import ImplicitGemm
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.conv.wgrad_tma import conv_wgrad_tma
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.launches import GemmPlan, MainLaunch
from tritonops.kernels.gemm.output import Output
from tritonops.kernels.gemm.split_k import Terms, plan_split_k_reduction
from tritonops.kernels.gemm.tiling import GemmConfig, GemmTile
from tritonops.runtime import Plan


def _tiles(conv: ConvProblem) -> list[GemmTile]:
    columns = min(max(next_power_of_2(conv.channels), 16), 256)
    tiles = []
    for rows, warps in [(64, 4)] + [(128, 8), (128, 4), (256, 8)] * (conv.filters > 64):
        if (rows, warps) == (128, 4) and conv.arithmetic.target.capability >= 120:
            continue  # Its tensor cores take both operands from registers, and four warps have no room for those.
        for width in (columns, columns // 2, columns // 4):
            # As many taps as divide the filter, and as a thread's accumulators hold beside its addresses of dy.
            held = {(128, 128, 8): 192, (64, 32, 4): 144, (64, 16, 4): 144}.get((rows, width, warps), 128)
            most = held * 32 * warps // (rows * width)
            most = min(most, 1 if rows > 16 * warps else 9 if held == 144 else 5)
            most = most if width >= min(columns, 64) else 0
            taps = max((count for count in (1, 3, 4, 5, 9) if count <= most and conv.taps % count == 0), default=0)
            tiles += [GemmTile(rows, width, 64, warps, taps)] * (taps > 0)
    return tiling.fitting(conv.arithmetic, tiles)


def configs(conv: ConvProblem, narrow_stores: bool) -> list[GemmConfig]:
    """With `narrow_stores` each element of dw needs an address of its own, and 128 of those spill."""
    # Both operands are transposed blocks, which tensor cores read only of 16-bit types.
    if conv.arithmetic.itemsize != 2 or not (
        tma.is_describable(ImplicitGemm.of(conv, dgrad=False)) and conv.pitch(conv.filters) % 8 == 0 and conv.batch
    ):
        return []
    sizes = (conv.batch, *conv.y_sizes)
    box = min(tma.snug_shapes(conv, sizes, 64), key=lambda shape: math.prod(tma.box_counts(sizes, shape)))
    steps = math.prod(tma.box_counts(sizes, box))
    found = [GemmConfig(tile, math.prod(_programs(conv, tile)), steps, box) for tile in _tiles(conv)]
    return [each._replace(must_split=narrow_stores and each.tile.per_thread >= 128 * each.tile.dots) for each in found]


def _programs(conv: ConvProblem, tile: GemmTile) -> tuple[int, ...]:
    return conv.groups, ceil_div(conv.filters, tile.m), ceil_div(conv.channels, tile.n), conv.taps // tile.dots


def with_tails(conv: ConvProblem, configs: list[GemmConfig]) -> Iterator[GemmConfig]:
    """Where a few tiles would make a wave of their own, the GPU shares out the steps of those alone, as in stream-K."""
    slots = conv.arithmetic.target.multiprocessors
    for config in configs:
        per_tap = math.prod(_programs(conv, config.tile)[:-1])
        whole = min(config.tiles // slots * slots // per_tap * per_tap, config.tiles - per_tap)
        splits = 2 if conv.arithmetic.as_large else min(slots // (config.tiles - whole), int(config.steps) // 4)
        if whole and splits > 1:
            yield config._replace(whole=whole, splits=splits, may_split=False)


def plan_with_tail(conv: ConvProblem, config: GemmConfig, output: Output) -> GemmPlan:
    """The reduction sees dw as (filters, taps, channels), and only as far as the taps that are split."""
    (filters, *kernel, channels), (filter_stride, *strides, channel_stride) = output.y.shape, output.y.strides
    taps = conv.taps * (config.tiles - config.whole) // config.tiles
    tap_stride = merge_axes(kernel, strides)[1][0][-1]
    tail = output.y._replace(shape=(filters, taps, channels), strides=(filter_stride, tap_stride, channel_stride))
    partials = contiguous((config.splits, taps, filters, channels), torch.float32)
    reduction, _ = plan_split_k_reduction(conv.arithmetic.target, Output(tail), Terms(moved(partials, 1, 2)))
    main = plan(conv, config, output)
    both = dataclasses.replace(main.plan, bytes=main.plan.bytes - tail.bytes + partials.bytes)
    return GemmPlan(main._replace(plan=both, has_tail=True), workspace=partials, reduction=reduction)


def plan(conv: ConvProblem, config: GemmConfig, output: Output) -> MainLaunch:
    tile, box, axes = config.tile, config.box or (), conv.axes()
    pitches = conv.pitch(conv.channels), conv.pitch(conv.filters)
    steps, counts = ceil_div(int(config.steps), config.splits), tma.box_counts(conv.y_sizes, box[1:])
    dy = conv.windows or contiguous((conv.batch, *conv.y_sizes, conv.y_pixel), conv.arithmetic.dtype)
    # The last box, of the last split, may lie beyond dy on every axis.
    reach = dy.span + tile.m + sum(map(operator.mul, box, dy.strides)) + config.splits * box[0] * dy.strides[0]
    x = tma.source_descriptors(ImplicitGemm.of(conv, dgrad=False), (*box, tile.n))
    programs, grid, tail = _programs(conv, tile), (config.tiles, config.splits), None
    if config.whole:
        per_tap = math.prod(programs[:-1])
        tail = config.whole // per_tap, (config.tiles - config.whole) // per_tap
        programs, grid = (*programs[:-1], 1), (per_tap, tail[0] + tail[1] * config.splits)
    arguments = {
        **({} if tail else {"partials": None}),
        "epilogue": output.epilogue(conv.arithmetic.target, 1),
        "y_sizes": encode_sizes(dy.shape[: len(box)]),
        "y_strides": encode_strides(dy.strides, 8),
        "box_counts": encode_divisors(counts),
        "before": encode_sizes(conv.before),
        "counts": encode_sizes((int(config.steps) if tail else steps, *counts)),
        "share": encode_sizes([steps]),
        "axes": constants(axes),
        "SOURCES": tma.descriptor_count(axes),
        "BOX": box,
        "PROGRAMS": programs,
        "KERNEL": conv.kernel,
        "PITCHES": pitches,
        "DY_PIXEL": dy.strides[conv.rank],
        "WINDOW": conv.windows and dy.shape[len(box) :],
        "CHANNELS": conv.channels,
        "FILTERS": conv.filters,
        "TAPS": tile.dots,
        "TAIL": tail,
        "INDEX": index_type(output.reach, reach),
        **config.arguments(conv.arithmetic),
    }
    split = config._replace(tiles=config.tiles - config.whole, steps=steps * config.splits)
    issued = config._replace(tiles=config.whole).issued_flops + split.issued_flops
    variant = "several taps" * (tile.dots > 1) + ", strided" * (max(conv.stride) > 1) + ", with a tail" * bool(tail)
    variant += ", space to depth" * bool(conv.windows)
    traffic = conv.x_bytes + conv.y_bytes + output.bytes
    main = Plan(conv_wgrad_tma, grid, arguments, traffic, conv.flops, issued, variant)
    return MainLaunch(main, descriptors=(x, ()))
