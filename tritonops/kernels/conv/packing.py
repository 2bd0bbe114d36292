"""How the operands of a convolution become those of a dense one, in channels-last (NHWC) order.

Most need at most a transposing copy. Three kinds here, and those in `depth_to_space` and `space_to_depth`, are better
solved as another convolution than the one asked for.
Specs here have their channels last: (batch, sizes..., channels) and (filters, taps..., channels).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from tritonops.geometry import Ints, is_dense, round_up
from tritonops.kernels.common.views import contiguous, moved, narrowed, permuted, split_axis, with_axis, without_axis
from tritonops.kernels.conv.implicit_gemm import ImplicitGemm
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.gemm.launches import Repack, Unpacking
from tritonops.kernels.gemm.output import Output
from tritonops.kernels.gemm.split_k import Terms
from tritonops.kernels.gemm.tiling import PARTIAL_SUM_BYTES
from tritonops.kernels.gemm.time_model import RATES
from tritonops.runtime import Spec

Rewritten = tuple[Ints, Unpacking] | None


@dataclass(frozen=True)
class Packing:
    """The plain case: the dense convolution is the one asked for, with few channels padded to a loadable count."""

    asked: ConvProblem
    dense: ConvProblem
    inserts_zeros: ClassVar[bool] = False  # into the filter, where they meet real values

    def gemm(self, dgrad: bool) -> ImplicitGemm:
        return ImplicitGemm.of(self.dense, dgrad)

    def _repack(self, source: Spec, pitch: int, shifts: Ints | None = None, always: bool = False) -> Repack | None:
        is_packed = pitch == source.shape[-1] and source.aligned and is_dense(source.shape, source.strides)
        packed = contiguous((*source.shape[:-1], pitch), self.dense.arithmetic.dtype)
        if is_packed and source.dtype == packed.dtype and not shifts and not always:
            return None
        return Repack.of(self.dense.arithmetic, packed, source, shifts)

    def _gap(self, spec: Spec | None, channels: int) -> int:
        """Of a slice of channels that the kernels can read as it is, such as a `chunk`. 0 for any other tensor."""
        if spec is None or is_dense(spec.shape, spec.strides) or not spec.aligned or channels % 8:
            return 0
        pixel, width = spec.strides[-2], self.dense.groups * channels
        is_slice = width == spec.shape[-1] < pixel and is_dense((*spec.shape[:-1], pixel), spec.strides)
        return pixel - width if is_slice and pixel % 8 == 0 else 0

    def reading(self, x: Spec | None = None, dy: Spec | None = None) -> Self:
        """With the gaps of these operands of the dense convolution."""
        x_gap, y_gap = self._gap(x, self.dense.channels), self._gap(dy, self.dense.filters)
        return replace(self, dense=self.dense._replace(x_gap=x_gap, y_gap=y_gap))

    def activation(self, spec: Spec, channels: int) -> Repack | None:
        """For x or dy, of which the dense convolution has this many channels in a group."""
        groups, pitch = self.dense.groups, self.dense.pitch(channels)
        if self._gap(spec, channels):
            return None
        if pitch == channels:
            return self._repack(spec, spec.shape[-1])
        return self._repack(split_axis(spec, -1, (groups, channels)) if groups > 1 else spec, pitch)

    def _grouped_weight(self, spec: Spec, gemm: ImplicitGemm) -> Spec:
        """(groups, major, taps..., minor), as `ImplicitGemm.weight_shape` orders them."""
        grouped = split_axis(spec, 0, (self.asked.groups, self.asked.filters))
        last = len(grouped.shape) - 1
        return permuted(grouped, (0, last, *range(2, last), 1)) if gemm.transposes_weight else grouped

    def weight(self, spec: Spec, gemm: ImplicitGemm, to_round: bool) -> Repack | None:
        return self._repack(self._grouped_weight(spec, gemm), gemm.weight_shape[2], always=to_round)

    def output(self, output: Output) -> Output:
        """As the epilogue of fprop or dgrad sees it."""
        return output

    def result(self, output: Output, gemm: ImplicitGemm) -> Rewritten:
        """None if the dense convolution's y or dx is the one asked for."""
        return None

    def weight_gradient(self, output: Output) -> tuple[Output, Rewritten]:
        return output, None

    @property
    def dense_weight_shape(self) -> Ints:
        return (self.dense.groups * self.dense.filters, *self.dense.kernel, self.dense.channels)


class Patchify(Packing):
    """Windows that tile the last axis are one tap on a view in which each holds all its channels: 16 × 3 become 48."""

    @classmethod
    def of(cls, conv: ConvProblem) -> Packing | None:
        width = conv.kernel[-1]
        tiled = conv.stride[-1] == width > 1 and conv.x_sizes[-1] == conv.y_sizes[-1] * width
        simple = conv.groups == conv.dilation[-1] == 1 and not conv.before[-1] and conv.arithmetic.precision != "tf32"
        channels = width * conv.channels
        if not (tiled and simple and conv.channels < 32 and conv.pitch(channels) == channels):
            return None
        x_sizes, kernel, stride = (*conv.x_sizes[:-1], conv.y_sizes[-1]), (*conv.kernel[:-1], 1), (*conv.stride[:-1], 1)
        return cls(conv, conv._replace(channels=channels, x_sizes=x_sizes, kernel=kernel, stride=stride))

    def weight(self, spec: Spec, gemm: ImplicitGemm, to_round: bool) -> Repack | None:
        if not gemm.transposes_weight:
            return self._repack(spec, spec.shape[-1])
        last = len(spec.shape) - 1
        return self._repack(permuted(spec, (last - 1, last, *range(1, last - 1), 0)), gemm.weight_shape[2])

    def result(self, output: Output, gemm: ImplicitGemm) -> Rewritten:
        return (gemm.result_shape, _same_memory(output)) if gemm.dgrad else None

    def weight_gradient(self, output: Output) -> tuple[Output, Rewritten]:
        return output, (self.dense_weight_shape, _same_memory(output))


def _same_memory(output: Output) -> Unpacking:
    return lambda partials: Terms(contiguous((partials.shape[0], *output.y.shape), partials.dtype))


class BlockDiagonal(Packing):
    """Small groups fill a tile only together, as one group whose filter is zero off its diagonal blocks."""

    inserts_zeros = True

    @classmethod
    def of(cls, conv: ConvProblem) -> Packing | None:
        width, widest = max(conv.channels, conv.filters), 64 if conv.arithmetic.on_tensor_cores else 16
        count = max((count for count in range(1, widest // width + 1) if conv.groups % count == 0), default=1)
        if count == 1 or width > 16 or not conv.is_large:
            return None
        return cls(
            conv,
            conv._replace(groups=conv.groups // count, channels=conv.channels * count, filters=conv.filters * count),
        )

    @property
    def _packs(self) -> Ints:
        return self.dense.groups, self.asked.groups // self.dense.groups

    def weight(self, spec: Spec, gemm: ImplicitGemm, to_round: bool) -> Repack | None:
        source = split_axis(self._grouped_weight(spec, gemm), 0, self._packs)
        shifts = (0, -source.shape[-1], *[0] * (len(source.shape) - 2))
        return self._repack(source, gemm.weight_shape[2], shifts)

    def weight_gradient(self, output: Output) -> tuple[Output, Rewritten]:
        blocks = (*self._packs, self.asked.filters)

        def diagonal(partials: Spec) -> Terms:
            view = narrowed(split_axis(partials, 1, blocks), -1, self.asked.channels)
            strides = list(view.strides)
            strides[2] += self.asked.channels
            return Terms(view._replace(strides=tuple(strides)))

        return output.viewed(lambda spec: split_axis(spec, 0, blocks)), (self.dense_weight_shape, diagonal)


class Banded(Packing):
    """A wide depthwise filter on tensor cores.

    Along the last axis, one line of the filter is a banded matrix from x's columns to y's. So the columns serve as
    the channels of a grouped convolution over the other axes, with one group for each real channel.
    """

    inserts_zeros = True

    @classmethod
    def of(cls, conv: ConvProblem) -> Packing | None:
        if conv.rank < 2 or conv.kernel[-1] <= 7 or conv.filters > 1 or conv.dilation[-1] > 1 or not conv.is_large:
            return None
        channels, filters = round_up(conv.x_sizes[-1], 16), round_up(conv.y_sizes[-1], 16)
        others: Any = (
            values[:-1] for values in (conv.x_sizes, conv.y_sizes, conv.kernel, conv.stride, conv.dilation, conv.before)
        )
        dense = ConvProblem(conv.arithmetic, conv.batch, conv.groups, channels, filters, *others)
        banded = cls(conv, dense)
        suits = conv.arithmetic.itemsize == 2 and not conv.arithmetic.target.is_interpreter
        return banded if suits and 2 * dense.weight_bytes <= PARTIAL_SUM_BYTES and banded.pays else None

    @property
    def pays(self) -> bool:
        """By a count of one multiprocessor's cycles.

        The direct kernel spends 60% of 128 lanes on multiply-adds. Narrow tiles keep a third of the tensor cores
        busy, and x, y and the band each cross memory twice more.
        """
        copies = 2 * (self.asked.bytes + self.dense.weight_bytes) / RATES.dram_bytes
        return self.dense.flops / 2 / 700 + copies < self.asked.flops / 2 / 77 or self.asked.arithmetic.as_large

    def activation(self, spec: Spec, channels: int) -> Repack | None:
        return self._repack(moved(spec, -2, -1), channels)

    def weight(self, spec: Spec, gemm: ImplicitGemm, to_round: bool) -> Repack | None:
        # Row o of the band holds tap t in column o × stride + t - before.
        source = with_axis(without_axis(spec, -1), 1, self.dense.filters)
        shifts = (0, -self.asked.stride[-1], *[0] * self.dense.rank, self.asked.before[-1])
        return self._repack(source, self.dense.channels, shifts)

    def result(self, output: Output, gemm: ImplicitGemm) -> Rewritten:
        def columns_back(partials: Spec) -> Terms:
            view = split_axis(partials, -1, (self.dense.groups, gemm.out_channels))
            return Terms(moved(narrowed(view, -1, output.y.shape[-2]), -2, -1))

        return gemm.result_shape, columns_back

    def weight_gradient(self, output: Output) -> tuple[Output, Rewritten]:
        def diagonals(partials: Spec) -> Terms:
            terms = moved(split_axis(partials, 1, (self.dense.groups, self.dense.filters)), 2, 1)
            shifts = (0, self.asked.stride[-1], *[0] * (1 + self.dense.rank), -self.asked.before[-1])
            return Terms(narrowed(terms, 1, self.asked.y_sizes[-1]), shifts)

        return output.viewed(lambda spec: without_axis(spec, -1)), (self.dense_weight_shape, diagonals)


def packing_for(conv: ConvProblem) -> Packing | None:
    """None for a convolution that the depthwise kernels serve."""
    if conv.channels == 1 and conv.filters < 16 and conv.groups >= conv.filters:
        return Banded.of(conv)
    return Patchify.of(conv) or BlockDiagonal.of(conv) or Packing(conv, conv)
