"""The plan of a matmul."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from tritonops.geometry import Ints, broadcast_strides, ceil_div, merge_axes, round_up
from tritonops.kernels.arguments import Epilogue
from tritonops.kernels.common.activations import KernelActivation
from tritonops.kernels.common.indexing import encode_divisors, encode_sizes, encode_strides, index_type
from tritonops.kernels.common.views import contiguous, moved, narrowed, tile_reach
from tritonops.kernels.gemm import streaming, tiling
from tritonops.kernels.gemm.launches import GemmPlan, MainLaunch, Repack, TmaDescriptor, plan_gemm
from tritonops.kernels.gemm.matmul import matmul_kernel
from tritonops.kernels.gemm.output import Extras, Output
from tritonops.kernels.gemm.tf32 import TMA_ROUNDS
from tritonops.kernels.gemm.tiling import Arithmetic, GemmConfig, GemmTile, Work
from tritonops.kernels.gemm.trials import raced
from tritonops.kernels.gemm.tuner import tunable_plan
from tritonops.runtime import Plan, Spec, Target, spec_of

Tensor = torch.Tensor

_SHORT_REDUCTION = 16  # steps; up to here a tile's first loads and its stores are worth overlapping
# In multiply-adds. Below the first, encoding descriptors would cost the host more than they save the GPU.
_WORTH_TMA = 2**27
_WORTH_A_REPACK = 2**30
_TMA_TILES = (64, 64, 4), (128, 64, 4), (64, 128, 4), (128, 128, 4), (64, 256, 4), (128, 256, 8), (256, 128, 8)


class MatmulProblem(NamedTuple):
    """(batch..., m, k) @ (batch..., k, n), with as few batch axes as the strides allow, and at least one."""

    a: Spec
    b: Spec
    output: Output

    @classmethod
    def merged(cls, a: Spec, b: Spec, output: Output) -> MatmulProblem:
        """Batch axes that `b` is broadcast along join the rows where they can, which makes a linear layer 2-D."""
        *leading, n = output.y.shape
        k, rank = a.shape[-1], len(output.y.shape)
        specs = (a, b, *output.specs)
        strides = [list(broadcast_strides(spec.shape, spec.strides, rank)[:-1]) for spec in specs]
        strides[1][-1] = 0
        sizes, steps = merge_axes(leading, *strides)
        if not sizes or steps[1][-1]:
            sizes, steps = (*sizes, 1), tuple((*step, 0) for step in steps)
        if len(sizes) == 1:
            sizes, steps = (1, *sizes), tuple((0, *step) for step in steps)
        widths = (k, *[n] * (len(specs) - 1))
        a, b, *others = (
            spec._replace(shape=(*sizes, width), strides=(*step, spec.strides[-1]))
            for spec, step, width in zip(specs, steps, widths, strict=True)
        )
        b = b._replace(shape=(*sizes[:-1], k, n), strides=(*steps[1][:-1], *specs[1].strides[-2:]))
        return cls(a, b, output.with_specs(others))


def is_wide(matrix: Spec) -> bool:
    """Whether one of the last two axes is contiguous and all other strides are whole 16 bytes."""
    pitches = list(matrix.strides)
    unit = -1 if pitches[-1] == 1 else -2
    return matrix.aligned and pitches.pop(unit) == 1 and not any(p * matrix.dtype.itemsize % 16 for p in pitches)


def _loads_wide(matrix: Spec) -> bool:
    """By pointers, the mask must also end on a whole 16 bytes along the contiguous axis."""
    return is_wide(matrix) and matrix.shape[-1 if matrix.strides[-1] == 1 else -2] * matrix.dtype.itemsize % 16 == 0


def _is_describable(arithmetic: Arithmetic, matrix: Spec, inner: int) -> bool:
    # For 32-bit operands, the tensor cores read only blocks whose reduction axis is the contiguous one.
    oriented = arithmetic.itemsize == 2 or matrix.strides[inner] == 1
    wide = is_wide(matrix) and all(matrix.strides[-2:])
    return oriented and wide and not _descriptor(matrix, ())[1].may_fault(arithmetic)


def _repacked(arithmetic: Arithmetic, matrix: Spec, inner: int) -> tuple[Spec, Repack]:
    """With the axis `inner` contiguous and padded to whole 16 bytes."""
    source = moved(matrix if matrix.strides[0] else narrowed(matrix, 0, 1), inner, -1)
    *shape, length = source.shape
    packed = contiguous((*shape, round_up(length, 16 // matrix.dtype.itemsize)), matrix.dtype)
    strides = moved(packed, -1, inner).strides
    view = Spec(matrix.shape, (matrix.strides[0] and strides[0], *strides[1:]), matrix.dtype)
    return view, Repack.of(arithmetic, packed, source)


def _descriptor(matrix: Spec, block: Ints) -> tuple[str, TmaDescriptor]:
    (batch, *shape), (batch_stride, *strides), form = matrix.shape, matrix.strides, "descriptor"
    if strides[1] != 1:
        shape, strides, block, form = shape[::-1], strides[::-1], block[::-1], "transposed descriptor"
    batch, batch_stride = (batch, batch_stride) if batch_stride else (1, shape[0] * strides[0])
    return form, TmaDescriptor([batch, *shape], [batch_stride, *strides], [1, *block])


def _can_stream(arithmetic: Arithmetic, a: Spec, b: Spec, output: Output) -> bool:
    """Only on Hopper do the tensor cores read b from shared memory and leave the result in registers."""
    by_rows = all(spec.strides[-1] == 1 and _loads_wide(spec) for spec in (a, *output.specs))
    suits = arithmetic.target.capability == 90 and arithmetic.itemsize == 2 and output.y.shape[0] == 1
    return suits and by_rows and _loads_wide(b) and not (output.only_stores or output.sums_by_image)


def plan_merged(arithmetic: Arithmetic, problem: MatmulProblem, is_wgrad: bool = False) -> GemmPlan:
    """A wgrad's loop does not round to TF32: its bias reaches no further layer."""
    target, (a, b, output) = arithmetic.target, problem
    (*batch, m, n), k = output.y.shape, a.shape[-1]
    work = output.y.numel * k
    worthwhile = work >= _WORTH_TMA or arithmetic.as_large
    tma = arithmetic.tma and len(batch) == 1 and worthwhile and max(*batch, m, n, k) < 2**31
    rounds, worth_repacks = arithmetic.rounds and not is_wgrad, tma and work >= _WORTH_A_REPACK and min(m, n) >= 256
    repacks: list[Repack | None] = [None, None]
    if worth_repacks and not _is_describable(arithmetic, a, -1):
        a, repacks[0] = _repacked(arithmetic, a, -1)
    tma = tma and _is_describable(arithmetic, a, -1)
    takes_b = tma and _is_describable(arithmetic, b, -2)
    if (worth_repacks and not takes_b) or (rounds and worthwhile and not (takes_b and TMA_ROUNDS)):
        b, repacks[1] = _repacked(arithmetic, b, -2)
    elif arithmetic.needs_k_outer(work) and b.strides[-2] == 1 and min(k, n) > 1:
        b, repacks[1] = _repacked(arithmetic, b, -1)
    tma = tma and _is_describable(arithmetic, b, -2)
    in_loop = tuple(rounds and not tma and repack is None for repack in repacks)

    wide = _loads_wide(a) and _loads_wide(b)
    lean = wide and _loads_wide(output.y) and not output.has_dact
    # By pointers, such an epilogue has its addresses to hold too. After so few steps, a smaller tile costs little.
    most = 32 if output.is_tight and k <= 128 else output.most_per_thread
    tiles = tiling.pointer_tiles(arithmetic, m, n, k, not output.only_stores, most, lean)
    if not arithmetic.dtype.is_floating_point and not target.is_interpreter:
        tiles = [GemmTile(32, 32, 8)]
    elif not (arithmetic.on_cuda_cores or wide):
        tiles = [tiles[0]._replace(k=min(tiles[0].k, 32))]  # narrow loads take many registers
    if tma:
        block_k = tiling.block_k_for(arithmetic, k)
        tiles = tiling.fitting(arithmetic, (GemmTile(m, n, block_k, warps) for m, n, warps in _TMA_TILES))
        if not output.only_stores and k <= _SHORT_REDUCTION * tiles[0].k:
            # Such an epilogue is most of the work, and here only a second program can hide it.
            tiles = [tile for tile in tiles if tile.warps == 4]
        elif output.norm:  # with its factors, the tallest tile spills on Triton 3.6
            tiles = [tile for tile in tiles if tile.m <= 128]
        if output.is_heavy or output.is_tight:
            tiles = [tile for tile in tiles if tile.per_thread <= 64]
        elif not (arithmetic.reads_shared_memory or output.only_stores):
            tiles = [tile._replace(warps=8) if tile.per_thread > 64 else tile for tile in tiles]
    box, matrices = () if tma else None, math.prod(batch)
    more = n if output.more_k else 0
    configs = [
        GemmConfig(t, matrices * ceil_div(m, t.m) * ceil_div(n, t.n), ceil_div(k, t.k) + ceil_div(more, t.k), box)
        for t in tiles
    ]
    configs = [config._replace(may_split=not more) for config in configs]
    if tma and _can_stream(arithmetic, a, b, output):
        configs += streaming.configs(arithmetic, k, output)
    traffic = a.bytes + b.bytes + output.bytes
    config = tiling.choose(arithmetic, configs, Work(traffic, output.y.numel))
    plan_main = functools.partial(_plan_main, arithmetic, a, b, config, in_loop)
    if config.schedule == "streaming":
        plan_main = functools.partial(streaming.plan, arithmetic, a, b, config)
    gemm = plan_gemm(target, plan_main, output, config.splits, (repacks[0], repacks[1]))
    return gemm.doing(2 * output.y.numel * (k + more), config)


def _plan_main(
    arithmetic: Arithmetic, a: Spec, b: Spec, config: GemmConfig, rounds: tuple[bool, ...], output: Output
) -> MainLaunch:
    (*batch, m, n), k, tile = output.y.shape, a.shape[-1], config.tile
    steps, more_steps = max(ceil_div(k, tile.k * config.splits), 1), ceil_div(n, tile.k) if output.more_k else 0
    row_tiles, column_tiles = ceil_div(m, tile.m), ceil_div(n, tile.n)
    band = math.gcd(row_tiles, 8) if column_tiles > 8 else 1
    forms, programs, stages = ("pointer", "pointer"), config.tiles, None
    descriptors: tuple[tuple[TmaDescriptor, ...], tuple[TmaDescriptor, ...]] = ((), ())
    if config.box is not None:
        (a_form, left), (b_form, right) = _descriptor(a, (tile.m, tile.k)), _descriptor(b, (tile.k, tile.n))
        forms, descriptors = (a_form, b_form), ((left,), (right,))
        # A persistent program stores its result through shared memory while the pipeline still holds its own.
        pipeline, room = 3 * tile.loaded * arithmetic.itemsize, arithmetic.target.shared_memory - 2048
        fits = pipeline + tile.area * output.y.dtype.itemsize <= room and output.only_stores
        together = min(tiling.occupancy(arithmetic, config)[1], room // (pipeline + tile.area))
        slots = arithmetic.target.multiprocessors * together
        if fits and steps <= _SHORT_REDUCTION and config.splits == 1 and config.tiles > slots:
            programs, stages = slots, 3
    persistent = programs < config.tiles
    crowded = output.tiles and tile.warps == 8  # in the usual order, the largest tiles spill beside a residual
    # Swapped, a thread holds many rows of one column, and a sum over the rows takes few shuffles.
    swap_ab = config.box is not None and bool(output.reduces or output.dact_reads or crowded)
    slices = output.slices(tile.per_thread) if swap_ab else 1
    width = 16 // arithmetic.itemsize
    arguments = {
        "epilogue": output.epilogue(arithmetic.target, len(batch) + 1, tile.m // slices),
        "a_strides": encode_strides(a.strides, width),
        "b_strides": encode_strides(b.strides, width),
        "more_strides": output.more_k and encode_strides(output.more_k.strides, width),
        "sizes": encode_strides((m, n, k), width),
        "counts": encode_sizes((config.tiles, steps)),
        "band_sizes": encode_divisors((column_tiles, band)),
        "batch_sizes": encode_divisors((*batch[1:], row_tiles)),
        "A_FORM": forms[0],
        "B_FORM": forms[1],
        "PERSISTENT": persistent,
        "SWAP_AB": swap_ab,
        "SLICES": slices,
        "ROUND": rounds,
        "OPERAND": getattr(tl, str(arithmetic.dtype).removeprefix("torch.")),
        "INDEX": index_type(tile_reach(a), tile_reach(b), output.reach, m, k),
        **config.arguments(arithmetic, stages),
    }
    traits = {"persistent": persistent, "swap AB": swap_ab, "rounding": any(rounds)}
    traits |= {"integer": not a.dtype.is_floating_point, "more K": more_steps > 0}
    variant = ", ".join([" @ ".join(forms), *filter(traits.get, traits)])
    issued = config._replace(steps=steps * config.splits + more_steps).issued_flops
    traffic = a.bytes + b.bytes + output.bytes
    plan = Plan(matmul_kernel, (programs, config.splits), arguments, traffic, 2 * output.y.numel * k, issued, variant)
    return MainLaunch(plan, math.prod(batch) * row_tiles, descriptors)


@tunable_plan
def plan_matmul(arithmetic: Arithmetic, a: Spec, b: Spec, output: Output) -> GemmPlan:
    return plan_merged(arithmetic, MatmulProblem.merged(a, b, output.broadcast()))


@raced
def matmul(
    target: Target, results: tuple[Any, ...], a: Tensor, b: Tensor, epilogue: Epilogue, activation: KernelActivation
) -> None:
    """Fill y, the preactivation and the statistics."""
    y, preactivation, stats = results
    if y.numel():
        arithmetic = Arithmetic.of(target, a.dtype, torch.backends.cuda.matmul)
        forms = spec_of(y), spec_of(epilogue.residual), spec_of(epilogue.bias)
        output = Output(*forms, activation.spec, preactivation is not None, stats is not None)
        gemm = plan_matmul(arithmetic, spec_of(a), spec_of(b), output)
        extras = Extras(epilogue.bias, epilogue.residual, preactivation, operands=activation.operands)
        gemm.run(target, y, a, b, extras, epilogue.alpha, epilogue.beta, activation.slope, stats)
