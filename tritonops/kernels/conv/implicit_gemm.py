"""fprop and dgrad as an implicit GEMM: M is pixels, N is output channels, and K is taps × input channels.

The TMA kernel swaps M and N. This file has what the two kernels share: the packed problem, and the loop over taps.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div
from tritonops.kernels.common.indexing import constants, encode_sizes
from tritonops.kernels.conv.problem import Axis, ConvProblem
from tritonops.kernels.gemm.output import Output
from tritonops.kernels.gemm.tiling import GemmConfig
from tritonops.runtime import Plan


class ImplicitGemm(NamedTuple):
    """fprop or dgrad on packed operands.

    The source is (batch, sizes..., groups × pitch). The weight is (groups × out_channels, taps, pitch) or, if
    `k_outer`, (groups × in_channels, taps, pitch of out_channels), so that the same memory serves fprop and dgrad.
    """

    conv: ConvProblem
    axes: tuple[Axis, ...]
    source_sizes: Ints  # of x for fprop, and of dy for dgrad
    sizes: Ints  # of the result
    in_channels: int  # channels that each group sums over
    out_channels: int  # channels that each group gives
    dgrad: bool
    k_outer: bool

    @classmethod
    def of(cls, conv: ConvProblem, dgrad: bool) -> ImplicitGemm:
        if not dgrad:
            k_outer = conv.arithmetic.needs_k_outer(conv.flops // 2)
            return cls(conv, conv.axes(), conv.x_sizes, conv.y_sizes, conv.channels, conv.filters, False, k_outer)
        # Tensor cores read a transposed block of 16-bit weights for free, but not one of TF32.
        k_outer = conv.arithmetic.precision != "tf32"
        return cls(conv, conv.axes(dgrad), conv.y_sizes, conv.x_sizes, conv.filters, conv.channels, True, k_outer)

    @property
    def transposes_weight(self) -> bool:
        return self.dgrad != self.k_outer

    @property
    def result_shape(self) -> Ints:
        return (self.conv.batch, *self.sizes, self.conv.groups * self.out_channels)

    @property
    def pitch(self) -> int:
        return self.conv.pitch(self.in_channels)

    @property
    def pixel(self) -> int:
        """The stride from one pixel of the source to the next."""
        return self.conv.y_pixel if self.dgrad else self.conv.x_pixel

    @property
    def weight_shape(self) -> Ints:
        """For one group."""
        major, minor = (self.in_channels, self.out_channels) if self.k_outer else (self.out_channels, self.in_channels)
        return major, self.conv.taps, self.conv.pitch(minor)

    @property
    def operand_bytes(self) -> int:
        return (self.conv.y_bytes if self.dgrad else self.conv.x_bytes) + self.conv.weight_bytes

    @property
    def phases(self) -> Ints:
        return tuple(axis.phases for axis in self.axes)

    @property
    def positions(self) -> Ints:
        """The sizes of the largest phase."""
        return tuple(ceil_div(size, phases) for size, phases in zip(self.sizes, self.phases, strict=True))

    @property
    def reach(self) -> int:
        """A bound on offsets into either operand, padding included."""
        conv = self.conv
        padded = (
            size + abs(axis.step) * axis.kernel + before + axis.jump * positions
            for size, axis, before, positions in zip(
                self.source_sizes, self.axes, conv.before, self.positions, strict=True
            )
        )
        image = self.pixel * math.prod(self.source_sizes)
        overhang = self.pixel * math.prod(padded)
        return max(conv.batch * image, overhang, conv.groups * math.prod(self.weight_shape))

    def store_run(self, pixels: int) -> int:
        """How many neighbouring pixels a channels-first store may join. A small problem shares the kernel for one."""
        return pixels if self.phases[-1] == 1 and self.conv.is_huge else 1

    def launch_plan(self, kernel: Any, config: GemmConfig, output: Output, arguments: dict[str, Any]) -> Plan:
        """Add what both forms take to the `arguments` of one."""
        conv = self.conv
        shared = {
            "source_sizes": encode_sizes(self.source_sizes),
            "result_sizes": encode_sizes((conv.batch, *self.sizes)),
            "before": encode_sizes(conv.before),
            "axes": constants(self.axes),
            "PITCH": self.pitch,
            "OUT_CHANNELS": self.out_channels,
            "WEIGHT_SHAPE": self.weight_shape,
            "K_OUTER": self.k_outer,
            "SPLIT": config.splits > 1,
            **config.arguments(conv.arithmetic),
        }
        traffic = self.operand_bytes + output.bytes
        variant = "dgrad" if self.dgrad else "fprop"
        variant += ", strided" * (max(conv.stride) > 1) + ", split" * (config.splits > 1)
        variant += ", rounding" * any(arguments.get("ROUND", ())) + ", all phases" * (
            arguments.get("PHASE_COUNT", 1) > 1
        )
        variant += ", unpadded" * (not arguments.get("PADDED", True))
        variant += ", sharing rows" * (config.tile.taps > 1) + ", persistent" * (config.programs > 0)
        grid = (config.programs or config.tiles, config.splits)
        return Plan(kernel, grid, shared | arguments, traffic, conv.flops, config.issued_flops, variant)


class Taps(NamedTuple):
    """The taps that one program loops over, with an entry for each axis."""

    first: tl.tuple
    count: tl.tuple
    origin: tl.tuple


@triton.jit
def phase_taps(phases: tl.tuple, before: tl.tuple, axes: tl.tuple) -> Taps:
    firsts, counts, origins = (), (), ()
    for a in tl.static_range(len(axes)):
        first, count, shifted = 0, axes[a].kernel, phases[a] + before[a]
        if axes[a].step > 0:
            origin = -before[a]
        elif axes[a].phases == 1:
            origin = before[a]
        else:
            # Solve first × dilation ≡ shifted (mod stride). No tap does, unless their common factor divides shifted.
            common = axes[a].phases // axes[a].tap_step
            first = shifted // common % axes[a].tap_step * axes[a].inverse % axes[a].tap_step
            count = tl.where(shifted % common == 0, tl.cdiv(count - first, axes[a].tap_step), 0)
            origin = (shifted - first * axes[a].dilation) // axes[a].phases
        firsts, counts, origins = firsts + (first,), counts + (count,), origins + (origin,)
    return Taps(firsts, counts, origins)


@triton.jit
def tap_number(first: tl.tuple, counters: tl.tuple, axes: tl.tuple) -> tl.tensor:
    """The flat index in the filter of the tap that these counters stand for."""
    tap = 0
    for a in tl.static_range(len(axes)):
        tap = tap * axes[a].kernel + first[a] + counters[a] * axes[a].tap_step
    return tap


@triton.jit
def share_of_steps(limits: tl.tuple, SPLIT: tl.constexpr) -> tl.tuple:
    """This program's part of a loop nest with these limits: how many steps, and the counters at the first."""
    steps, start, counters = 1, 0, ()
    for level in tl.static_range(len(limits)):
        steps *= limits[level]
    if SPLIT:
        share = tl.cdiv(steps, tl.num_programs(1))
        start = tl.program_id(1) * share
        steps = tl.minimum(share, steps - start)
    for level in tl.static_range(len(limits) - 1, -1, -1):
        limit = tl.maximum(limits[level], 1)
        counters = (start % limit,) + counters
        start //= limit
    return steps, counters


@triton.jit
def place_in_result(position: tl.tuple, phases: tl.tuple, sizes: tl.tuple, axes: tl.tuple) -> tl.tuple:
    """Where a phase's (image, position...) lies in the result, and whether that is inside it."""
    pixel, mask = (position[0],), position[0] < sizes[0]
    for a in tl.static_range(len(axes)):
        coordinate = position[a + 1] * axes[a].phases + phases[a]
        pixel += (coordinate,)
        mask &= coordinate < sizes[a + 1]
    return pixel, mask
