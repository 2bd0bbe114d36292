"""Padded copies of a stem's input, where each pixel of three channels would need an address and a mask of its own.

For wgrad, the copy also turns the rows of each stride into channels, which is known as space-to-depth. The window along
the last axis is then one run of memory: in ResNet's stem, 7 columns of 2 rows of 4 channels. Neighbouring windows
overlap, which pointers allow and a descriptor does not. So the operands change places: the windows are the dense
convolution's dy, and the real dy is its x. In fprop that would put zeros into the filter, so there the copy only pads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div, dense_strides, next_power_of_2, round_up
from tritonops.kernels.common.indexing import (
    decode_sizes,
    decode_strides,
    encode_divisors,
    encode_sizes,
    encode_strides,
    index_type,
    is_inside,
    offset_of,
    unravel,
    unravel_static,
)
from tritonops.kernels.conv import wgrad_pointers, wgrad_tma_plan
from tritonops.kernels.conv.packing import Packing, Rewritten
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.gemm.launches import Repack
from tritonops.kernels.gemm.output import Output
from tritonops.kernels.gemm.split_k import Terms
from tritonops.kernels.gemm.tf32 import round_to_tf32
from tritonops.kernels.gemm.tiling import GemmConfig, Work, ranked
from tritonops.kernels.gemm.time_model import RATES
from tritonops.runtime import Plan, Spec


@triton.jit
def space_to_depth_kernel(
    packed: tl.tensor,
    x: tl.tensor,
    strides: tl.tuple,
    sizes: tl.tuple,
    before: tl.tuple,
    packed_sizes: tl.tuple,
    count: tl.tuple,
    PIXEL_SHAPE: tl.constexpr,
    CHANNELS: tl.constexpr,
    PIXEL: tl.constexpr,
    ROUND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """BLOCK_M packed pixels. Each holds PIXEL elements, of PIXEL_SHAPE: a block of x's pixels, and their channels."""
    RANK: tl.constexpr = len(before)
    pixel, element = (
        tl.program_id(0).to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None],
        tl.arange(0, BLOCK_N)[None, :],
    )
    place, within = unravel(pixel, packed_sizes), unravel_static(element, PIXEL_SHAPE)[1:]
    limits, padding = decode_sizes(sizes, INDEX), decode_sizes(before, INDEX)
    source, inside = (place[0] + 0 * element,), (place[0] < limits[0]) & (within[RANK] < CHANNELS)
    for a in tl.static_range(RANK):
        source += (place[a + 1] * PIXEL_SHAPE[a] + within[a] - padding[a],)
        inside &= is_inside(source[a + 1], limits[a + 1])
    offsets = offset_of(source + (within[RANK],), decode_strides(strides, INDEX))
    values = round_to_tf32(tl.load(x + tl.where(inside, offsets, 0), inside, other=0), ROUND)
    tl.store(packed + pixel * PIXEL + element, values, (pixel < decode_sizes(count, INDEX)[0]) & (element < PIXEL))


def _padded_copy(conv: ConvProblem, x: Spec, sizes: Ints, pixel_shape: Ints, count: int) -> Repack:
    """`count` packed pixels, in images of these sizes, and in the dtype that the convolution multiplies."""
    pixel, dtype = math.prod(pixel_shape), conv.arithmetic.dtype
    columns = next_power_of_2(pixel)
    rows = max(4096 // columns, 1)
    image = sum(size * edge * stride for size, edge, stride in zip(sizes, pixel_shape, x.strides[1:], strict=False))
    arguments = {
        "strides": encode_strides(x.strides),
        "sizes": encode_sizes(x.shape[:-1]),
        "before": encode_sizes(conv.before),
        "packed_sizes": encode_divisors(sizes),
        "count": encode_sizes([count]),
        "PIXEL_SHAPE": pixel_shape,
        "CHANNELS": conv.channels,
        "PIXEL": pixel,
        "ROUND": conv.arithmetic.rounds,
        "BLOCK_M": rows,
        "BLOCK_N": columns,
        "INDEX": index_type(count * pixel, ceil_div(count + rows, math.prod(sizes)) * x.strides[0] + x.span + image),
    }
    traffic = x.bytes + count * pixel * dtype.itemsize
    return Repack(Plan(space_to_depth_kernel, (ceil_div(count, rows),), arguments, traffic), count * pixel, dtype)


class Bordered(Packing):
    """For fprop. The copy that pads a stem's channels also writes its padding, so that no load needs a mask."""

    @classmethod
    def of(cls, conv: ConvProblem) -> Bordered | None:
        if conv.groups > 1 or conv.channels > 3 or conv.pitch(conv.channels) == conv.channels or not conv.is_huge:
            return None
        bordered = cls(conv, conv._replace(x_sizes=conv.x_sizes_read, before=(0,) * conv.rank))
        return bordered if bordered.pays else None

    @property
    def pays(self) -> bool:
        """Whether the padding is a small part of the copy."""
        return math.prod(self.dense.x_sizes) <= 1.25 * math.prod(self.asked.x_sizes) or self.asked.arithmetic.as_large

    def activation(self, spec: Spec, channels: int) -> Repack | None:
        dense = self.dense
        pixel_shape, count = (*[1] * dense.rank, dense.x_pixel), dense.batch * math.prod(dense.x_sizes)
        return _padded_copy(self.asked, spec, dense.x_sizes, pixel_shape, count)


def _cycles(conv: ConvProblem, configs: list[GemmConfig], packed_bytes: int) -> float:
    """The estimate for the best of `configs`, after a copy that writes these bytes and reads about as many."""
    best = ranked(conv.arithmetic, configs, Work(conv.bytes, conv.taps * conv.channels * conv.filters))
    copy = 2 * packed_bytes / (RATES.dram_bytes * conv.arithmetic.target.multiprocessors)
    return best[0].cycles + copy if best else math.inf


@dataclass(frozen=True)
class SpaceToDepth(Packing):
    """For wgrad. A window at row h meets dy at row h − tap, so the dense convolution has a dilation of −1."""

    pixel_shape: Ints

    @classmethod
    def of(cls, conv: ConvProblem) -> SpaceToDepth | None:
        plain = conv.groups == max(conv.dilation) == 1 and conv.arithmetic.tma and conv.is_huge
        if not plain or conv.channels > 8:
            return None
        *block, stride = conv.stride
        pitch = 4 if conv.channels <= 4 and math.prod(conv.stride) % 2 == 0 else 8  # so that windows start on 16 bytes
        pixel, taps = math.prod(block) * pitch, tuple(map(ceil_div, conv.kernel, conv.stride))
        window, ones = round_up(conv.kernel[-1] * pixel, 8), (1,) * conv.rank
        sizes = conv.y_sizes, tuple(size + count - 1 for size, count in zip(conv.y_sizes, taps, strict=True))
        geometry = (*taps[:-1], 1), ones, (-1,) * conv.rank, (0,) * conv.rank
        dense = ConvProblem(conv.arithmetic, conv.batch, 1, conv.filters, window, *sizes, *geometry)
        dense = dense._replace(y_gap=stride * pixel - window)

        as_it_is = wgrad_pointers.configs(conv) + wgrad_tma_plan.configs(conv, False)
        padded = conv.x_bytes * conv.x_pixel // conv.channels if conv.x_pixel > conv.channels else 0
        to_beat = math.inf if conv.arithmetic.as_large else _cycles(conv, as_it_is, padded)
        pays = _cycles(dense, wgrad_tma_plan.configs(dense, False), dense.y_bytes) < to_beat
        return cls(conv, dense, (*block, 1, pitch)) if pays else None

    def windows(self, x: Spec) -> Repack:
        dense, pixel = self.dense, math.prod(self.pixel_shape)
        sizes = (*dense.y_sizes[:-1], dense.y_sizes[-1] * self.asked.stride[-1])
        count = dense.batch * math.prod(sizes) + ceil_div(dense.filters, pixel)  # the last windows run past the end
        return _padded_copy(self.asked, x, sizes, self.pixel_shape, count)

    def weight_gradient(self, output: Output) -> tuple[Output, Rewritten]:
        def filters_back(partials: Spec) -> Terms:
            split, element, *taps, _, filter = partials.strides
            column, *within = (element * step for step in dense_strides((1, *self.pixel_shape)))
            outer = (partials.shape[0], self.asked.filters, *self.dense.kernel[:-1], self.asked.kernel[-1])
            shape = (*outer, *self.pixel_shape[:-1], self.asked.channels)
            spec = partials._replace(shape=shape, strides=(split, filter, *taps, column, *within))
            return Terms(spec, block=self.pixel_shape[:-1])

        return output, (self.dense_weight_shape, filters_back)
