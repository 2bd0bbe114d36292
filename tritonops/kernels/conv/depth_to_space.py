"""Depth-to-space: a result with few channels is computed with a block of pixels as the channels of one pixel.

Three channels fill little of a tile, and each pixel reads the source again for each of its taps. But neighbours read
mostly the same source. So a block's pixels become the channels of one fprop with a longer stride, whose filter holds a
shifted copy of the real one for each of them. That serves dgrad too, where a block spans all phases of the stride.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div, dense_strides, round_up
from tritonops.kernels.common.indexing import (
    constants,
    decode_sizes,
    decode_strides,
    encode_sizes,
    encode_strides,
    index_type,
    offset_of,
    unravel_static,
)
from tritonops.kernels.common.views import narrowed, split_axis
from tritonops.kernels.conv.implicit_gemm import ImplicitGemm
from tritonops.kernels.conv.packing import Packing, Rewritten
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.conv.tma import MOST_DESCRIPTORS
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.launches import Repack
from tritonops.kernels.gemm.output import Output
from tritonops.kernels.gemm.split_k import Terms
from tritonops.kernels.gemm.tf32 import round_to_tf32
from tritonops.kernels.gemm.time_model import RATES
from tritonops.offline import gates
from tritonops.runtime import Plan, Spec

_MOST_CHANNELS = 64  # that a block may make: the rows of the narrowest TMA tile
_WORTH_PAIRS = 10e-6  # seconds of floor. They save some 0.7 of it, and add three launches.
_LEAST_GAIN = 1.5  # by the model, to be worth two more launches


class BlockAxis(NamedTuple):
    """Along one axis, pixel j of a block takes at dense tap u the real tap j × per_pixel + u × per_tap + first."""

    pixels: int
    per_pixel: int
    per_tap: int
    first: int
    kernel: int  # these three are the dense convolution's
    stride: int
    before: int

    @classmethod
    def of(cls, kernel: int, stride: int, before: int, count: int, dgrad: bool) -> BlockAxis:
        """For a block of `count` pixels in fprop, or of `count` strides in dgrad."""
        if not dgrad:
            return cls(count, -stride, 1, 0, kernel + (count - 1) * stride, count * stride, before)
        pixels = count * stride
        behind, ahead = max((kernel - 1 - before) // stride, 0), (pixels - 1 + before) // stride
        return cls(pixels, 1, -stride, before + behind * stride, behind + 1 + ahead, count, behind)


@triton.jit
def depth_to_space_filter_kernel(
    packed: tl.tensor,
    weight: tl.tensor,
    strides: tl.tuple,
    firsts: tl.tuple,
    steps: tl.tuple,
    BLOCK: tl.constexpr,
    PACKED_SHAPE: tl.constexpr,
    WEIGHT_SHAPE: tl.constexpr,
    K_OUTER: tl.constexpr,
    ROUND: tl.constexpr,
    ELEMENTS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """ELEMENTS of the dense filter. Both filters are (channels given, taps..., channels summed).

    With K_OUTER, the dense one has its two kinds of channel the other way round.
    """
    RANK: tl.constexpr = len(steps)
    index = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    element = unravel_static(index, PACKED_SHAPE)  # (overhang, dense channel, dense taps..., channel summed)
    given, summed = (element[RANK + 2], element[1]) if K_OUTER else (element[1], element[RANK + 2])
    place = unravel_static(given, BLOCK)  # (padding, pixel of the block..., channel given)
    first = decode_sizes(firsts, tl.int32)
    source, mask = (place[RANK + 1],), (place[0] == 0) & (summed < WEIGHT_SHAPE[RANK + 1])
    for a in tl.static_range(RANK):
        per_pixel, per_tap = steps[a]
        tap = place[a + 1] * per_pixel + element[a + 2] * per_tap + first[a]
        mask &= (tap >= 0) & (tap < WEIGHT_SHAPE[a + 1])
        source += (tap,)
    offsets = offset_of(source + (summed,), decode_strides(strides, INDEX))
    values = tl.load(weight + tl.where(mask, offsets, 0), mask, other=0)
    tl.store(packed + index, round_to_tf32(values, ROUND), element[0] == 0)


@dataclass(frozen=True)
class DepthToSpace(Packing):
    """For one of fprop and dgrad. The dense convolution is an fprop either way."""

    real: ImplicitGemm
    block_axes: tuple[BlockAxis, ...]
    inserts_zeros = True

    @classmethod
    def of(cls, conv: ConvProblem, dgrad: bool) -> Packing | None:
        real = ImplicitGemm.of(conv, dgrad)
        plain = conv.groups == max(conv.dilation) == 1 and not conv.arithmetic.target.is_interpreter
        if not plain or real.out_channels > 16 or not conv.is_large:
            return None
        candidates = []
        for counts in itertools.product((1, 2, 4, 8), repeat=conv.rank):
            block = cls._in_blocks(real, counts)
            dense = block.dense
            fits = dense.filters <= _MOST_CHANNELS and 2 * dense.weight_bytes <= tiling.PARTIAL_SUM_BYTES
            if fits and math.prod(dense.stride) <= MOST_DESCRIPTORS:
                candidates.append(block)
        best = min(candidates, key=lambda block: block.cycles, default=None)
        as_it_is = tiling.row_cycles(
            conv.arithmetic, real.out_channels, conv.taps * real.pitch / math.prod(real.phases)
        )
        return best if best and _LEAST_GAIN * best.cycles < as_it_is else None

    @classmethod
    def _in_blocks(cls, real: ImplicitGemm, counts: Ints) -> Self:
        conv = real.conv
        axes = zip(conv.kernel, conv.stride, conv.before, counts, strict=True)
        block_axes = tuple(BlockAxis.of(*axis, real.dgrad) for axis in axes)
        pixels, _, _, _, kernel, stride, before = zip(*block_axes, strict=True)
        filters = round_up(math.prod(pixels) * real.out_channels, 8)  # so that stores are wide
        blocks = tuple(map(ceil_div, real.sizes, pixels))
        window = kernel, stride, conv.dilation, before
        dense = ConvProblem(
            conv.arithmetic, conv.batch, 1, real.in_channels, filters, real.source_sizes, blocks, *window
        )
        return cls(conv, dense, real, block_axes)

    @property
    def block(self) -> Ints:
        return tuple(block_axis.pixels for block_axis in self.block_axes)

    @property
    def cycles(self) -> float:
        """For one real pixel, with the pass that puts it in its place. All image sizes share a block."""
        dense = self.dense
        multiplying = tiling.row_cycles(dense.arithmetic, dense.filters, dense.taps * self.real.pitch)
        return (multiplying + 2 * dense.filters * dense.arithmetic.itemsize / RATES.dram_bytes) / math.prod(self.block)

    def gemm(self, dgrad: bool) -> ImplicitGemm:
        return ImplicitGemm.of(self.dense, dgrad=False)

    def weight(self, spec: Spec, gemm: ImplicitGemm, to_round: bool) -> Repack | None:
        real, shape = self.real, (gemm.weight_shape[0], *self.dense.kernel, gemm.weight_shape[2])
        strides = (spec.strides[-1], *spec.strides[1:-1], spec.strides[0]) if real.dgrad else spec.strides
        size, elements = math.prod(shape), 1024
        arguments = {
            "strides": encode_strides(strides),
            "firsts": encode_sizes(block_axis.first for block_axis in self.block_axes),
            "steps": constants(tuple((block_axis.per_pixel, block_axis.per_tap) for block_axis in self.block_axes)),
            "BLOCK": (*self.block, real.out_channels),
            "PACKED_SHAPE": shape,
            "WEIGHT_SHAPE": (real.out_channels, *self.asked.kernel, real.in_channels),
            "K_OUTER": gemm.k_outer,
            "ROUND": self.dense.arithmetic.rounds,
            "ELEMENTS": elements,
            "INDEX": index_type(spec.span * _MOST_CHANNELS),  # a masked lane's tap is up to a block away
        }
        traffic = spec.bytes + self.dense.weight_bytes
        return Repack(
            Plan(depth_to_space_filter_kernel, (ceil_div(size, elements),), arguments, traffic), size, spec.dtype
        )

    def result(self, output: Output, gemm: ImplicitGemm) -> Rewritten:
        def pixels_back(partials: Spec) -> Terms:
            inner = (*self.block, self.real.out_channels)
            shape, strides = (*partials.shape[:-1], *inner), (*partials.strides[:-1], *dense_strides(inner))
            return Terms(partials._replace(shape=shape, strides=strides), block=self.block)

        return gemm.result_shape, pixels_back


class PixelPairs(DepthToSpace):
    """32 channels fill half of a TMA tile, so two neighbours along the last axis make one pixel of 64. Of 16, four do.

    Channels-last, those are the same memory, so no pass has to put them in their places. This serves wgrad too.
    """

    @classmethod
    def of(cls, conv: ConvProblem, dgrad: bool, *results: Spec) -> PixelPairs | None:
        real = ImplicitGemm.of(conv, dgrad)
        plain = conv.groups == max(*conv.dilation, *real.phases) == 1 and conv.arithmetic.tma
        pays = conv.is_huge or gates.floor_seconds(conv.flops, conv.bytes) > _WORTH_PAIRS
        count = 4 if real.out_channels == 16 else 2
        shares_loads = conv.kernel[-1] > conv.stride[-1] and count * math.prod(conv.stride) <= MOST_DESCRIPTORS
        fits = real.out_channels in (16, 24, 32) and real.in_channels % 8 == 0 and real.sizes[-1] % count == 0
        adjacent = all(spec.strides[-2:] == (real.out_channels, 1) for spec in results)
        if not (plain and pays and shares_loads and fits and adjacent):
            return None
        return cls._in_blocks(real, (*[1] * (conv.rank - 1), count))

    def output(self, output: Output) -> Output:
        count = self.block[-1]

        def paired(spec: Spec) -> Spec:
            *outer, width, channels = spec.shape
            return spec._replace(
                shape=(*outer, width // count, count * channels), strides=(*spec.strides[:-2], count * channels, 1)
            )

        return output.viewed(paired)._replace(pixels=count)

    def result(self, output: Output, gemm: ImplicitGemm) -> Rewritten:
        return None

    def weight_gradient(self, output: Output) -> tuple[Output, Rewritten]:
        def all_copies(partials: Spec) -> Terms:
            terms = narrowed(split_axis(partials, 1, (self.block[-1], self.asked.filters)), -2, self.asked.kernel[-1])
            split, pixel, *rest = terms.strides
            return Terms(terms._replace(strides=(split, pixel + self.asked.stride[-1] * rest[-2], *rest)))

        return output, (self.dense_weight_shape, all_copies)
