"""Loading pixels by TMA. One load copies a box of [images, positions..., channels] through a tensor descriptor.

What lies outside the tensor arrives as zeros, at negative coordinates too, so padding and dilation cost no masks.
A stride needs one descriptor for each of its remainders that a tap reads, as x[:, a::2, b::2].
"""

from __future__ import annotations

import itertools
import math

import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div, dense_strides
from tritonops.kernels.conv.implicit_gemm import ImplicitGemm
from tritonops.kernels.conv.problem import Axis, ConvProblem
from tritonops.kernels.gemm.launches import TmaDescriptor
from tritonops.offline import gates

# Triton 3.6 cannot launch a descriptor inside a tuple, so a kernel has an argument for each that it may need.
MOST_DESCRIPTORS = 8


def descriptor_count(axes: tuple[Axis, ...]) -> int:
    return math.prod(axis.period for axis in axes)


def is_describable(gemm: ImplicitGemm) -> bool:
    """Descriptors have five axes at most, strides of whole 16 bytes, and are never empty."""
    conv, sizes, axes = gemm.conv, gemm.source_sizes, gemm.axes
    return (
        conv.arithmetic.tma
        and conv.rank <= 3
        and gemm.pitch * conv.arithmetic.itemsize % 16 == 0
        and descriptor_count(axes) <= MOST_DESCRIPTORS
        and all(size >= axis.jump for size, axis in zip(sizes, axes, strict=True))
        and max(conv.batch, *sizes, *conv.before) < 2**29
        and not any(each and each.may_fault(conv.arithmetic) for each in source_descriptors(gemm, ()))
    )


def box_counts(sizes: Ints, box: Ints) -> Ints:
    return tuple(ceil_div(size, edge) for size, edge in zip(sizes, box, strict=True))


def box_shapes(sizes: Ints, pixels: int) -> list[Ints]:
    """Boxes of `pixels` over (batch, positions...), from within one image to one pixel of many images.

    A box that spans the batch wastes nothing on small or odd images. Each shape is a kernel to compile, so the list
    is short: the edges are as equal as they can be, and no longer than the image needs.
    """
    shapes = []
    for images in (pixels // 4**level for level in range(5) if pixels >= 4**level):
        box = [1] * (len(sizes) - 1)
        while images * math.prod(box) < pixels:
            growing = [axis for axis, edge in enumerate(box) if edge < sizes[axis + 1]] or range(len(box))
            box[min(reversed(growing), key=box.__getitem__)] *= 2
        shapes.append((images, *box))
    if shapes[-1][0] > 1 and sizes[0] == 1:
        shapes.append((1, *shapes[-1][1:-1], 2 * shapes[-1][-1]))
    return shapes[::-1]


def snug_shapes(conv: ConvProblem, sizes: Ints, pixels: int) -> list[Ints]:
    """`box_shapes`; and, if all of those hang far over the edges of a problem that is worth it, one more.

    A batch that is a power of two gets the best box of any, since it seldom changes. Other batches tend to come in
    streams of many sizes, so they share the even boxes that lie between those of `box_shapes`.
    """
    shapes = box_shapes(sizes, pixels)

    def covered(box: Ints) -> int:
        return math.prod(box_counts(sizes, box)) * pixels

    if conv.is_huge and min(map(covered, shapes)) > gates.MOST_WASTE * math.prod(sizes):
        edges = [2**power for power in range(pixels.bit_length())]
        others = [box for box in itertools.product(edges, repeat=len(sizes)) if math.prod(box) == pixels]
        if sizes[0].bit_count() > 1:
            others = [box for box in others if list(box[1:]) == sorted(box[1:]) and box[-1] <= 2 * box[1]]
        shapes.append(min(others, key=covered))
    return shapes


def source_descriptors(gemm: ImplicitGemm, block: Ints) -> tuple[TmaDescriptor | None, ...]:
    """The descriptors of a packed source, in the order that `select_descriptor` counts them."""
    conv, sizes, axes, channels = gemm.conv, gemm.source_sizes, gemm.axes, gemm.conv.groups * gemm.pitch
    batch_stride, *strides, _ = dense_strides((conv.batch, *sizes, gemm.pixel))
    if not gemm.dgrad:  # A box of wgrad that hangs over would multiply the unread pixels by zero, and one may be NaN.
        sizes = tuple(min(size, max(end, axis.jump)) for size, end, axis in zip(sizes, conv.x_ends, axes, strict=True))
    descriptors = []
    for taps in itertools.product(*(range(axis.period) for axis in axes)):
        shape, steps, offset = [conv.batch], [batch_stride], 0
        for tap, axis, before, size, stride in zip(taps, axes, conv.before, sizes, strides, strict=True):
            remainder = (tap * axis.step - before) % axis.jump
            shape.append(ceil_div(size - remainder, axis.jump))
            steps.append(stride * axis.jump)
            offset += remainder * stride
        descriptors.append(TmaDescriptor([*shape, channels], [*steps, 1], list(block), offset))
    return (*descriptors, *[None] * (MOST_DESCRIPTORS - len(descriptors)))


@triton.jit
def select_descriptor(descriptors: tl.tuple, tap: tl.tuple, axes: tl.tuple, COUNT: tl.constexpr) -> tl.tensor:
    """Of the first COUNT descriptors, that of the stride's remainder which this tap reads."""
    number = 0
    for a in tl.static_range(len(axes)):
        number = number * axes[a].period + (tap[a].to(tl.uint32) % axes[a].period).to(tl.int32)
    chosen = descriptors[0]
    for other in tl.static_range(1, COUNT):
        if number == other:
            chosen = descriptors[other]
    return chosen


@triton.jit
def floor_divide(value: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """Triton's // truncates toward zero."""
    if DIVISOR == 2:
        value >>= 1
    elif DIVISOR > 1:
        value = tl.where(value < 0, value - (DIVISOR - 1), value) // DIVISOR
    return value
