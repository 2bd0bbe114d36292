"""All the launches of one convolution or matmul: repacks, the GEMM, the split-K reduction, the statistics."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonops.geometry import Ints, dense_strides, span
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.kernels.common.views import contiguous, with_axis
from tritonops.kernels.common.welford import merge_welford
from tritonops.kernels.gemm.output import NO_EXTRAS, Extras, Output
from tritonops.kernels.gemm.repack import plan_repack
from tritonops.kernels.gemm.split_k import Terms, plan_split_k_reduction
from tritonops.kernels.gemm.tf32 import TMA_ROUNDS
from tritonops.kernels.gemm.tiling import Arithmetic, GemmConfig
from tritonops.runtime import Plan, Spec, Target, launch, relaunching, scratch

Tensor = torch.Tensor

PADDED = "_tritonops_padded"  # the attribute that `narrowed_from` sets
_UNUSED = 1  # Triton makes a constant of it, and, unlike None, lets a kernel put it in a tuple


@dataclasses.dataclass
class TmaDescriptor:
    """A tensor descriptor, but for its address. Loads through it give zeros outside `shape`."""

    shape: list[int]
    strides: list[int]
    block: list[int]
    offset: int = 0
    _checked: dict[str, Any] | None = None  # the fields of its first descriptor

    def may_fault(self, arithmetic: Arithmetic) -> bool:
        """On Blackwell the driver can encode a small tensor with gaps wrongly (triton-lang/triton#10442).

        Triton 3.6 has no workaround, and later ones apply theirs only to some of the drivers that need it.
        """
        small = span(self.shape, self.strides) * arithmetic.itemsize < 128 * 1024
        return arithmetic.target.capability >= 100 and small and tuple(self.strides) != dense_strides(self.shape)

    def over(self, tensor: Tensor) -> TensorDescriptor:
        if self.offset:
            tensor = tensor.as_strided(self.shape, self.strides, tensor.storage_offset() + self.offset)
        if self._checked is None:
            rounding = {"round_f32_to_tf32": True} if TMA_ROUNDS and tensor.dtype == torch.float32 else {}
            descriptor = TensorDescriptor(tensor, self.shape, self.strides, self.block, **rounding)
            self._checked = vars(descriptor) | {"base": None}
            return descriptor
        return relaunching.descriptor_like(self._checked, tensor)


def narrowed_from(padded: Tensor, channels: int) -> Tensor:
    """View (N, ..., pitch) as (N, channels, ...). Its other channels must hold zeros, so that it needs no repack."""
    view = padded[..., :channels].movedim(-1, 1)
    setattr(view, PADDED, padded)
    return view


class Repack(NamedTuple):
    plan: Plan | None  # None if the operand's own memory will do, gaps and all
    size: int
    dtype: torch.dtype
    only_pads: bool = False  # whether the source lies as the copy would, but for the zeros of its further channels

    @classmethod
    def of(cls, arithmetic: Arithmetic, packed: Spec, source: Spec, shifts: Ints | None = None) -> Repack:
        plan = plan_repack(arithmetic.target, packed, source, shifts, arithmetic.rounds)
        is_alike = (source.strides, source.dtype, source.aligned) == (packed.strides, packed.dtype, True)
        return cls(plan, packed.numel, packed.dtype, is_alike and not (shifts or arithmetic.rounds))

    def run(self, tensor: Tensor) -> Tensor:
        if self.plan is None:
            return tensor.as_strided((self.size,), (1,))
        if self.only_pads and (padded := getattr(tensor, PADDED, None)) is not None:
            return padded
        launch(self.plan, packed := scratch(tensor, (self.size,), self.dtype), tensor)
        return packed


class MainLaunch(NamedTuple):
    """The launch that multiplies. Its kernel takes (y, extras, alpha, beta, slope), then the two operands."""

    plan: Plan
    row_tiles: int = 0  # how many tiles of rows each channel's statistics come in
    # For each operand, its descriptors, with None for a kernel argument that is left empty; or () for a pointer.
    descriptors: tuple[tuple[TmaDescriptor | None, ...], tuple[TmaDescriptor | None, ...]] = ((), ())
    by_image: bool = False  # whether each of those tiles lies within one image, and they come image by image
    sums_dy: bool = False  # whether this wgrad can also write each split's part of the bias's gradient
    result: TmaDescriptor | None = None  # if it stores by TMA
    has_tail: bool = False  # whether it writes most of the result itself, and takes the workspace as a last operand

    def written(self, y: Tensor) -> Tensor | TensorDescriptor:
        return self.result.over(y) if self.result else y


class Repair(NamedTuple):
    """The launches around a convolution that multiplies by inserted zeros. `conv/repair.py` explains them."""

    lowering: Plan
    plan: Plan


class GemmPlan(NamedTuple):
    """The launches in the order of `run`: a repack for each operand that needs one, `main`, `reduction`, `repair`."""

    main: MainLaunch
    repacks: tuple[Repack | None, Repack | None] = (None, None)
    workspace: Spec | None = None  # scratch that `main` writes, if not the result itself
    reduction: Plan | None = None  # adds up the splits in `workspace`, and applies the epilogue
    swaps: bool = False  # whether the caller's two operands change places first
    repair: Repair | None = None
    library: Callable[..., None] | None = None  # cuDNN or cuBLAS and then the epilogue, in place of all these

    def doing(self, flops: int, config: GemmConfig) -> GemmPlan:
        """Note the caller's work, which is all that is useful of a rewritten problem's, and the estimated time."""
        plan = dataclasses.replace(self.main.plan, flops=flops, cycles=config.cycles)
        return self._replace(main=self.main._replace(plan=plan))

    def run(
        self,
        target: Target,
        y: Tensor,
        left: Tensor,
        right: Tensor,
        extras: Extras = NO_EXTRAS,
        alpha: float = 1.0,
        beta: float = 1.0,
        slope: float = 0.0,
        stats: Tensor | None = None,
        group: int = 0,
        dy_sums: Tensor | None = None,
    ) -> None:
        """With a `group`, each image has statistics for each run of that many channels. That needs `main.by_image`.

        `dy_sums` is a last operand, for a plan that has `main.sums_dy`.
        """
        operands: list[Any] = []
        given = (right, left) if self.swaps else (left, right)
        for tensor, repack, descriptors in zip(given, self.repacks, self.main.descriptors, strict=True):
            tensor = repack.run(tensor) if repack else tensor
            operands += [each.over(tensor) if each else _UNUSED for each in descriptors] or [tensor]
        operands += [dy_sums] * self.main.sums_dy
        if stats is not None:
            channels = y.shape[1] if group else stats.shape[1]
            extras = extras._replace(welford=scratch(y, (self.main.row_tiles, 3, channels), stats.dtype))
        flagging = extras
        if self.repair:
            flagging = extras._replace(nan_flag=scratch(y, (1,), torch.int32))
            launch(self.repair.lowering, flagging.nan_flag)
        if self.library:
            self.library(y, extras, alpha, beta, slope, left, right)
        elif self.workspace and self.reduction:
            partials = scratch(y, self.workspace.shape, self.workspace.dtype)
            written, tail = (y, [partials]) if self.main.has_tail else (self.main.written(partials), [])
            # alpha comes first, because float16 scratch might not hold the sum without it.
            launch(self.main.plan, written, NO_EXTRAS, alpha, 1.0, 0.0, *operands, *tail)
            launch(self.reduction, y, flagging, 1.0, beta, slope, partials)
        else:
            launch(self.main.plan, self.main.written(y), flagging, alpha, beta, slope, *operands)
        if self.repair:
            launch(self.repair.plan, y, extras, alpha, beta, slope, left, right, flagging.nan_flag)
        if stats is not None:
            merge_welford(target, extras.welford, stats, *((group, len(y)) if group else ()))


# Reads the terms of the result from the partial sums, which are (splits, ...).
Unpacking = Callable[[Spec], Terms]


def plan_gemm(
    target: Target,
    plan_main: Callable[[Output], MainLaunch],
    output: Output,
    splits: int = 1,
    repacks: tuple[Repack | None, Repack | None] = (None, None),
    rewritten: tuple[Ints, Unpacking] | None = None,
) -> GemmPlan:
    """Let the main launch write `output` itself if it can, and scratch for a split-K reduction if not.

    `rewritten` is for a main launch that solves another problem than the caller's: the shape of its result, and how
    to read the caller's result from that.
    """
    if splits == 1 and not rewritten:
        main = plan_main(output)
        return GemmPlan(main._replace(row_tiles=main.row_tiles * output.pixels), repacks)
    shape, unpack = rewritten or (output.y.shape, Terms)
    one = contiguous(shape, accumulator_dtype(output.y.dtype))
    terms = unpack(with_axis(one, 0, splits, one.numel))
    if math.prod(terms.summed_sizes(output.y)) == 1:  # nothing is left to add, so round now
        one = one._replace(dtype=output.y.dtype)
        terms = terms._replace(spec=terms.spec._replace(dtype=one.dtype))
    main = plan_main(Output(one, split_stride=one.numel, splits=splits))
    reduction, row_tiles = plan_split_k_reduction(target, output, terms)
    by_image = len(output.y.shape) > 2 and math.prod(output.y.shape[1:-1]) % reduction.arguments["BLOCK_M"] == 0
    main = main._replace(row_tiles=row_tiles * output.pixels, by_image=by_image)
    return GemmPlan(main, repacks, contiguous((splits, *shape), one.dtype), reduction)
