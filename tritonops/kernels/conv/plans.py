"""Which kernels run each pass of a convolution. Specs here have their channels last.

    Problem                       fprop and dgrad              wgrad
    1×1 with stride 1             gemm/matmul.py               gemm/matmul.py
    depthwise                     depthwise.py                 depthwise_wgrad.py
    large, on a GPU with TMA      implicit_gemm_tma.py         wgrad_tma.py
    any other                     implicit_gemm_pointers.py    wgrad_pointers.py

The last row is the textbook implicit GEMM, and the place to start reading. Each kernel of the last two rows comes with
`configs`, which lists the tiles that fit a problem, and `plan`, which gives its arguments. For TMA those two are in a
file that ends in `_plan`. A 1×1 convolution with few channels and a long epilogue may go to gemm/streaming.py.

Before an implicit GEMM, a `Packing` may restate the convolution as one that fills its tiles better, which is then
called the dense one. For most convolutions the two are the same.
"""

from __future__ import annotations

import functools
import math

from tritonops.geometry import round_up
from tritonops.kernels.common.by_image import may_pad
from tritonops.kernels.common.views import contiguous, moved, permuted, split_axis, with_merged_rows, without_axis
from tritonops.kernels.conv import (
    depthwise,
    depthwise_wgrad,
    implicit_gemm_pointers,
    implicit_gemm_tma_plan,
    wgrad_pointers,
    wgrad_tma_plan,
)
from tritonops.kernels.conv.depth_to_space import DepthToSpace, PixelPairs
from tritonops.kernels.conv.implicit_gemm import ImplicitGemm
from tritonops.kernels.conv.packing import packing_for
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.conv.repair import plan_repair
from tritonops.kernels.conv.space_to_depth import Bordered, SpaceToDepth
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.launches import GemmPlan, plan_gemm
from tritonops.kernels.gemm.matmul_plan import MatmulProblem, is_wide, plan_merged
from tritonops.kernels.gemm.output import Output
from tritonops.kernels.gemm.tf32 import TMA_ROUNDS
from tritonops.kernels.gemm.tiling import GemmConfig, Work
from tritonops.runtime import Spec


def _is_pointwise(conv: ConvProblem) -> bool:
    """Whether it is a matmul of pixels by a filter, with channel counts that load 16 bytes at a time."""
    wide = all(count * conv.arithmetic.itemsize % 16 == 0 for count in (conv.channels, conv.filters))
    same_pixels = conv.x_sizes == conv.y_sizes and max(conv.stride) == 1 and not any(conv.before)
    return conv.taps == conv.groups == 1 and wide and same_pixels


def _matrix(weight: Spec) -> Spec:
    """(filters, channels) of a pointwise filter."""
    return permuted(weight, (0, len(weight.shape) - 1))


def _image_by_image(matmul: MatmulProblem, images: int) -> MatmulProblem | None:
    """Make a batch of the images, if a tile could otherwise hold pixels of two, and if padding each costs little."""
    (a, b, output), pixels = matmul, matmul.a.shape[1] // images
    if pixels % 256 == 0 or not may_pad(pixels, 64):
        return None

    def apart(spec: Spec) -> Spec:
        return split_axis(without_axis(spec, 0), 0, (images, pixels))

    return MatmulProblem(apart(a), b._replace(shape=(images, *b.shape[1:])), output.viewed(apart))


def _choose(conv: ConvProblem, pointers: list[GemmConfig], tma: list[GemmConfig], work: Work) -> GemmConfig:
    # Each box is a kernel to compile and each descriptor costs the host time, which a small problem cannot repay.
    configs = pointers[:1]
    if conv.is_large:
        configs = tma + configs if tma else pointers
    return tiling.choose(conv.arithmetic, configs, work)


def plan_implicit_gemm(conv: ConvProblem, source: Spec, weight: Spec, output: Output, dgrad: bool) -> GemmPlan:
    """fprop of x, or dgrad of dy."""
    if _is_pointwise(conv):
        matmul = MatmulProblem.merged(source, _matrix(weight) if dgrad else moved(_matrix(weight), 0, 1), output)
        *images, pixels, _ = matmul.a.shape
        # Channels-first, each image is a matmul of its own, which pays unless its last tile is mostly empty.
        snug = images == [1] or (len(images) == 1 and round_up(pixels, 128) <= 1.15 * pixels)
        suits = is_wide(matmul.a) and is_wide(matmul.b) and (conv.is_large or matmul.a.strides[-1] == 1)
        if (snug and suits) or output.more_k:
            if output.sums_by_image and images == [1] and (apart := _image_by_image(matmul, conv.batch)):
                plan = plan_merged(conv.arithmetic, apart)
                return plan if plan.reduction else plan._replace(main=plan.main._replace(by_image=True))
            plan = plan_merged(conv.arithmetic, matmul)
            rows = (plan.reduction or plan.main.plan).arguments["BLOCK_M"]
            return plan._replace(main=plan.main._replace(by_image=math.prod(conv.y_sizes) % rows == 0))
    assert not output.more_k, "only a matmul takes more K"
    packing = packing_for(conv)
    if packing is None:
        return depthwise.plan(conv, source, weight, output, dgrad)
    if packing.dense is conv:
        packing = DepthToSpace.of(conv, dgrad) or PixelPairs.of(conv, dgrad, output.y, *output.tiles) or packing
    if packing.dense is conv and not dgrad:
        packing = Bordered.of(conv) or packing
    packing = packing.reading(dy=source) if packing.gemm(dgrad).dgrad else packing.reading(x=source)

    gemm, asked, output = packing.gemm(dgrad), output, packing.output(output)
    rewritten = packing.result(output, gemm)  # if not None, the GEMM writes scratch that a second launch unpacks
    written = Output(contiguous(gemm.result_shape, output.y.dtype)) if rewritten else output
    configs = implicit_gemm_pointers.configs(gemm, written), implicit_gemm_tma_plan.configs(gemm, written)
    config = _choose(packing.dense, *configs, Work(gemm.operand_bytes + written.bytes, written.y.numel))
    arithmetic, by_tma = conv.arithmetic, config.box is not None
    to_round = arithmetic.rounds and conv.is_large and not (by_tma and TMA_ROUNDS)  # which spares the main loop
    repacks = packing.activation(source, gemm.in_channels), packing.weight(weight, gemm, to_round)
    rounds = tuple(arithmetic.rounds and repack is None for repack in repacks)
    plan_main = implicit_gemm_tma_plan.plan if by_tma else functools.partial(implicit_gemm_pointers.plan, rounds=rounds)
    plan = plan_gemm(
        arithmetic.target, functools.partial(plan_main, gemm, config), output, config.splits, repacks, rewritten
    )
    if packing.inserts_zeros:
        plan = plan._replace(
            repair=plan_repair(ImplicitGemm.of(conv, dgrad), source, weight, asked, plan.main.row_tiles)
        )
    return plan.doing(conv.flops, config)


def plan_wgrad(conv: ConvProblem, x: Spec, dy: Spec, output: Output) -> GemmPlan:
    """The plan is run on x, then dy."""
    if _is_pointwise(conv) and not wgrad_pointers.needs_dy_along_k(conv):
        a, b = with_merged_rows(x, dy, least=0)
        if len(a.shape) == 2 and is_wide(a) and is_wide(b):
            transposed = output.viewed(lambda spec: moved(_matrix(spec), 0, 1))
            return plan_merged(conv.arithmetic, MatmulProblem.merged(moved(a, 0, 1), b, transposed), is_wgrad=True)
    packing = packing_for(conv)
    if packing is None:
        return depthwise_wgrad.plan(conv, x, dy, output)
    planes = wgrad_pointers.Planes.of(packing.dense, dy)
    if packing.dense is conv and conv.arithmetic.itemsize == 2:
        packing = SpaceToDepth.of(conv) or PixelPairs.of(conv, False) or packing
    elif packing.dense is conv and wgrad_pointers.needs_dy_along_k(conv) and not planes:
        packing = PixelPairs.of(conv, False) or packing
    if swaps := isinstance(packing, SpaceToDepth):
        packing = packing.reading(x=dy)
        repacks = packing.activation(dy, conv.filters), packing.windows(x)
    else:
        packing = packing.reading(x, dy)
        of_dy = planes.repack if planes else packing.activation(dy, packing.dense.filters)
        repacks = packing.activation(x, packing.dense.channels), of_dy

    dense, size = packing.dense, math.prod(packing.dense_weight_shape)
    output, rewritten = packing.weight_gradient(output)
    narrow_stores = not rewritten and output.y.strides[-1] != 1
    by_tma = wgrad_tma_plan.configs(dense, narrow_stores)
    by_tma += [] if rewritten or narrow_stores else list(wgrad_tma_plan.with_tails(dense, by_tma))
    by_pointers = [] if swaps else wgrad_pointers.configs(dense, narrow_stores, planes)
    config = _choose(dense, by_pointers, by_tma, Work(dense.bytes, size))
    plan_main = functools.partial(wgrad_pointers.plan, dense, config, planes=planes)
    if config.box is not None:
        plan_main = functools.partial(wgrad_tma_plan.plan, dense, config)
    if config.whole:
        plan = wgrad_tma_plan.plan_with_tail(dense, config, output)
    else:
        plan = plan_gemm(conv.arithmetic.target, plan_main, output, config.splits, rewritten=rewritten)
    return plan._replace(repacks=repacks, swaps=swaps).doing(conv.flops, config)
