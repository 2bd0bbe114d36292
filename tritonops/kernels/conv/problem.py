"""A convolution as its plans see it."""

from __future__ import annotations

import math
from typing import NamedTuple

from tritonops.geometry import Ints, round_up
from tritonops.kernels.gemm.tiling import Arithmetic
from tritonops.offline import gates
from tritonops.runtime import Spec


class ConvProblem(NamedTuple):
    """Always in the terms of fprop, whichever pass is wanted: x has `channels`, y has `filters`, in each group.

    In CUTLASS's letters, `batch` is N, `channels` C, `filters` K, `x_sizes` (H, W), `y_sizes` (P, Q) and `kernel`
    (R, S). A tap is one of the filter's R × S positions. `before` is the padding at the start of each axis.
    """

    arithmetic: Arithmetic
    batch: int
    groups: int
    channels: int
    filters: int
    x_sizes: Ints
    y_sizes: Ints
    kernel: Ints
    stride: Ints
    dilation: Ints
    before: Ints
    x_gap: int = 0  # elements between one pixel and the next, where x is a slice of a wider tensor's channels
    y_gap: int = 0
    windows: Spec | None = None  # y, if its pixels are overlapping windows: (batch, sizes..., the axes of a window...)

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def flops(self) -> int:
        return 2 * self.batch * math.prod(self.y_sizes) * self.groups * self.filters * self.channels * self.taps

    @property
    def x_sizes_read(self) -> Ints:
        """From the first tap of the first window to the last tap of the last, padding included."""
        axes = zip(self.y_sizes, self.stride, self.kernel, self.dilation, strict=True)
        return tuple((size - 1) * stride + (kernel - 1) * dilation + 1 for size, stride, kernel, dilation in axes)

    @property
    def x_ends(self) -> Ints:
        """The sizes of x without the last pixels, if no window reads them."""
        axes = zip(self.x_sizes, self.x_sizes_read, self.before, strict=True)
        return tuple(min(size, max(read - before, 1)) for size, read, before in axes)

    @property
    def x_bytes(self) -> int:
        """Of the pixels that a tap reads: a stride may be longer than the filter."""
        read = (min(x, y * k) for x, y, k in zip(self.x_sizes, self.y_sizes, self.kernel, strict=True))
        return self.batch * math.prod(read) * self.groups * self.channels * self.arithmetic.itemsize

    @property
    def y_bytes(self) -> int:
        if self.windows:
            return self.windows.bytes
        return self.batch * math.prod(self.y_sizes) * self.groups * self.filters * self.arithmetic.itemsize

    @property
    def weight_bytes(self) -> int:
        return self.groups * self.filters * self.channels * self.taps * self.arithmetic.itemsize

    @property
    def bytes(self) -> int:
        return self.x_bytes + self.y_bytes + self.weight_bytes

    @property
    def is_large(self) -> bool:
        """Whether its floor is above some 2 µs. A smaller problem takes as long as a launch, whatever its tile."""
        return (
            self.flops >= (2e8 if self.arithmetic.on_cuda_cores else 2e9)
            or self.bytes >= 6e6
            or self.arithmetic.as_large
        )

    @property
    def is_huge(self) -> bool:
        """Whether it is worth a kernel of its own, where smaller problems of the same layer share a few."""
        return gates.floor_seconds(self.flops, self.bytes) > gates.LARGE_SECONDS or self.arithmetic.as_large

    def pitch(self, channels: int) -> int:
        """How many channels a packed operand holds for each group. An asynchronous load needs 8 bytes or more."""
        least = 8 // self.arithmetic.itemsize
        return channels if channels % least == 0 else least if channels < least else round_up(channels, 2 * least)

    @property
    def x_pixel(self) -> int:
        """The stride from one pixel of a packed x to the next."""
        return self.groups * self.pitch(self.channels) + self.x_gap

    @property
    def y_pixel(self) -> int:
        return self.groups * self.pitch(self.filters) + self.y_gap

    def axes(self, dgrad: bool = False) -> tuple[Axis, ...]:
        return tuple(Axis.of(*sizes, dgrad) for sizes in zip(self.kernel, self.stride, self.dilation, strict=True))


class Axis(NamedTuple):
    """One spatial axis of fprop or dgrad, both of which read a source through a window.

    Result `position × phases + phase` sums, for j below a count, the source at `position × jump + origin + j × step`
    times tap `first + j × tap_step`. fprop has one phase. dgrad has one for each remainder of the stride, with the
    taps that reach it alone, so it multiplies no inserted zeros. That is CUTLASS's strided dgrad.

    So in fprop `jump` is the stride, `step` the dilation and `origin` minus the padding. In a dgrad of stride 1, `step`
    is minus the dilation, which flips the filter.
    """

    kernel: int
    phases: int
    jump: int
    step: int
    tap_step: int
    dilation: int
    inverse: int  # of -step, modulo tap_step
    period: int  # of fprop: taps this far apart read the same remainder of the stride

    @classmethod
    def of(cls, kernel: int, stride: int, dilation: int, dgrad: bool) -> Axis:
        common = math.gcd(stride, dilation)
        period, step = stride // common, dilation // common
        if dgrad:
            return cls(kernel, stride, 1, -step, period, dilation, pow(step, -1, period), 1)
        return cls(kernel, 1, stride, dilation, 1, dilation, 0, min(period, kernel))

    def taps(self, phase: int, before: int) -> tuple[int, int]:
        """The count and origin of `phase_taps`, for plans."""
        if self.step > 0:
            return self.kernel, -before
        reaching = [tap for tap in range(self.kernel) if (phase + before - tap * self.dilation) % self.phases == 0]
        return len(reaching), (phase + before - min(reaching, default=0) * self.dilation) // self.phases
