"""A stem reads a copy of its input with a border of zeros, since each pixel of three channels would need its own mask.

wgrad also takes the rows of each stride as channels, which is known as space-to-depth. A window is then a few runs of
that copy: in ResNet's stem, 2 rows of 8 columns of 4 channels. Neighbouring windows overlap, which pointers allow and a
descriptor does not. So the operands change places: the windows are the dense convolution's dy, and the real dy its x.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div, dense_strides, round_up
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
)
from tritonops.kernels.common.views import contiguous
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
def border_kernel(
    packed: tl.tensor,
    x: tl.tensor,
    strides: tl.tuple,
    sizes: tl.tuple,
    before: tl.tuple,
    packed_sizes: tl.tuple,
    count: tl.tuple,
    CHANNELS: tl.constexpr,
    PITCH: tl.constexpr,
    ROUND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """BLOCK_M pixels of the copy, each with PITCH channels."""
    pixel, channel = tl.program_id(0).to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, PITCH)[None, :]
    place, limits, padding = unravel(pixel, packed_sizes), decode_sizes(sizes, INDEX), decode_sizes(before, INDEX)
    source, inside = (place[0],), (place[0] < limits[0]) & (channel < CHANNELS)
    for a in tl.static_range(len(before)):
        source += (place[a + 1] - padding[a],)
        inside &= is_inside(source[a + 1], limits[a + 1])
    offsets = offset_of(source + (channel,), decode_strides(strides, INDEX))
    values = round_to_tf32(tl.load(x + tl.where(inside, offsets, 0), inside, other=0), ROUND)
    tl.store(packed + pixel * PITCH + channel, values, pixel < decode_sizes(count, INDEX)[0])


def plan_border(packed: Spec, x: Spec, before: Ints, rounds: bool) -> Plan:
    """Copy x into the contiguous `packed`, where it starts at `before`. The pitch of its pixels is a power of two."""
    (_, *sizes, pitch), rows = packed.shape, 4096 // packed.shape[-1]
    count, image = packed.numel // pitch, sum(map(operator.mul, sizes, x.strides[1:]))
    arguments = {
        "strides": encode_strides(x.strides),
        "sizes": encode_sizes(x.shape[:-1]),
        "before": encode_sizes(before),
        "packed_sizes": encode_divisors(sizes),
        "count": encode_sizes([count]),
        "CHANNELS": x.shape[-1],
        "PITCH": pitch,
        "ROUND": rounds,
        "BLOCK_M": rows,
        "INDEX": index_type(packed.numel, ceil_div(count + rows, math.prod(sizes)) * x.strides[0] + x.span + image),
    }
    return Plan(border_kernel, (ceil_div(count, rows),), arguments, x.bytes + packed.bytes)


def _bordered_sizes(conv: ConvProblem) -> Ints:
    """The padded input in whole strides and rows of whole 16 bytes. A spare row keeps wgrad inside a view of it."""
    *sizes, width = map(round_up, conv.x_sizes_read, conv.stride)
    return (*sizes[:-1], sizes[-1] + 1, round_up(width, 2)) if sizes else (round_up(width, 2) + 2,)


def _bordered(conv: ConvProblem, x: Spec, pitch: int) -> Repack:
    packed = contiguous((conv.batch, *_bordered_sizes(conv), pitch), conv.arithmetic.dtype)
    x = x._replace(shape=(conv.batch, *conv.x_ends, x.shape[-1]))  # wgrad would spread a NaN from the unread pixels
    return Repack(plan_border(packed, x, conv.before, conv.arithmetic.rounds), packed.numel, packed.dtype)


class Bordered(Packing):
    """For fprop. The copy that pads a stem's channels also writes its padding, so that no load needs a mask."""

    @classmethod
    def of(cls, conv: ConvProblem) -> Bordered | None:
        if conv.groups > 1 or conv.channels > 3 or conv.pitch(conv.channels) == conv.channels or not conv.is_huge:
            return None
        bordered = cls(conv, conv._replace(x_sizes=_bordered_sizes(conv), before=(0,) * conv.rank))
        return bordered if bordered.pays and bordered.dense != conv else None

    @property
    def pays(self) -> bool:
        """Whether the padding is a small part of the copy."""
        conv = self.asked
        return math.prod(conv.x_sizes_read) <= 1.25 * math.prod(conv.x_sizes) or conv.arithmetic.as_large

    def activation(self, spec: Spec, channels: int) -> Repack | None:
        return _bordered(self.asked, spec, self.dense.x_pixel)


def _cycles(conv: ConvProblem, configs: list[GemmConfig], packed_bytes: int) -> float:
    """The estimate for the best of `configs`, after a copy that writes these bytes and reads about as many."""
    best = ranked(conv.arithmetic, configs, Work(conv.bytes, conv.taps * conv.channels * conv.filters))
    copy = 2 * packed_bytes / (RATES.dram_bytes * conv.arithmetic.target.multiprocessors)
    return best[0].cycles + copy if best else math.inf


@dataclass(frozen=True)
class SpaceToDepth(Packing):
    """For wgrad. A window at row h meets dy at row h − tap, so the dense convolution has a dilation of −1."""

    pitch: int  # of the copy's pixels

    @classmethod
    def of(cls, conv: ConvProblem) -> SpaceToDepth | None:
        plain = conv.groups == max(conv.dilation) == 1 and conv.arithmetic.tma and conv.is_huge
        if not plain or conv.channels > 8:
            return None
        *block, stride = conv.stride
        pitch = 4 if conv.channels <= 4 and stride % 2 == 0 else 8  # so that windows start on 16 bytes
        run, taps = round_up(conv.kernel[-1] * pitch, 8), (*map(ceil_div, conv.kernel, block), 1)
        sizes = conv.y_sizes, tuple(size + count - 1 for size, count in zip(conv.y_sizes, taps, strict=True))
        geometry = taps, (1,) * conv.rank, (-1,) * conv.rank, (0,) * conv.rank
        copy = contiguous((conv.batch, *_bordered_sizes(conv), pitch), conv.arithmetic.dtype)
        image, *steps, _ = copy.strides
        strides = image, *map(operator.mul, steps, conv.stride), *steps[:-1], 1
        windows = Spec((conv.batch, *sizes[1], *block, run), strides, copy.dtype)
        dense = ConvProblem(conv.arithmetic, conv.batch, 1, conv.filters, math.prod(block) * run, *sizes, *geometry)
        dense = dense._replace(windows=windows)

        as_it_is = wgrad_pointers.configs(conv) + wgrad_tma_plan.configs(conv, False)
        padded = conv.x_bytes * conv.x_pixel // conv.channels if conv.x_pixel > conv.channels else 0
        to_beat = math.inf if conv.arithmetic.as_large else _cycles(conv, as_it_is, padded)
        pays = _cycles(dense, wgrad_tma_plan.configs(dense, False), dense.y_bytes) < to_beat
        return cls(conv, dense, pitch) if pays else None

    def windows(self, x: Spec) -> Repack:
        """x may be such a copy already. Whatever lies between its pixels reaches only terms that nobody adds."""
        copy = contiguous((x.shape[0], *_bordered_sizes(self.asked), self.pitch), self.asked.arithmetic.dtype)
        if x._replace(shape=(*x.shape[:-1], self.pitch)) == copy and not any(self.asked.before):
            return Repack(None, x.span, x.dtype)
        return _bordered(self.asked, x, self.pitch)

    def weight_gradient(self, output: Output) -> tuple[Output, Rewritten]:
        asked, block = self.asked, self.asked.stride[:-1]
        run = self.dense.filters // math.prod(block)

        def filters_back(partials: Spec) -> Terms:
            split, element, *taps, _, filter = partials.strides
            within = [element * step for step in dense_strides((*block, run))]
            shape = (partials.shape[0], asked.filters, *self.dense.kernel[:-1], asked.kernel[-1], *block, 1)
            strides = (split, filter, *taps, element * self.pitch, *within[:-1], 0, element)
            return Terms(partials._replace(shape=(*shape, asked.channels), strides=strides), block=(*block, 1))

        return output, (self.dense_weight_shape, filters_back)
