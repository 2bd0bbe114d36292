"""The filter of the transposed convolution that equals nearest upsampling followed by a convolution.

Upsampling repeats each pixel, so the taps that read copies of one pixel may be added up first. With a factor of 2,
three taps (a, b, c) become (c, b + c, a + b, a), of which each result uses only two. The gradient of the three taps is
the same sum over the gradients of the four.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div
from tritonops.kernels.common.indexing import (
    decode_sizes,
    decode_strides,
    encode_sizes,
    encode_strides,
    index_type,
    offset_of,
    unravel_static,
    widen,
)
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, spec_of


@triton.jit
def spread_filter_kernel(
    y: tl.tensor,
    x: tl.tensor,
    channels: tl.tuple,
    y_strides: tl.tuple,
    x_strides: tl.tuple,
    Y_TAPS: tl.constexpr,
    X_TAPS: tl.constexpr,
    FACTORS: tl.constexpr,
    Y_COUNT: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program writes all taps of a square of channels: y[a, b, j] = Σ x[b, a, last − j + d] over d < factor.

    `last` is the last tap of the shorter filter. The taps of a square share cache lines, so memory is read once.
    """
    rows, columns = decode_sizes(channels, INDEX)
    row = (tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK))[:, None]
    column = (tl.program_id(1).to(INDEX) * BLOCK + tl.arange(0, BLOCK))[None, :]
    mask = (row < rows) & (column < columns)
    y_steps, x_steps = decode_strides(y_strides, INDEX), decode_strides(x_strides, INDEX)
    y += row * y_steps[0] + column * y_steps[1]
    x += column * x_steps[0] + row * x_steps[1]
    for number in range(Y_COUNT):
        tap = unravel_static(number, Y_TAPS)[1:]
        total = widen(tl.zeros((BLOCK, BLOCK), x.dtype.element_ty))
        for term in range(TERMS):
            shift, source, exists = unravel_static(term, FACTORS)[1:], (), mask
            for a in tl.static_range(len(FACTORS)):
                place = min(Y_TAPS[a], X_TAPS[a]) - 1 - tap[a] + shift[a]
                exists &= (place >= 0) & (place < X_TAPS[a])
                source += (tl.maximum(place, 0),)
            total += widen(tl.load(x + offset_of(source, x_steps[2:]), exists, 0))
        tl.store(y + offset_of(tap, y_steps[2:]), total, mask)


@cached_plan
def _plan(target: Target, y: Spec, x: Spec) -> Plan:
    y_taps, x_taps = tuple(y.shape[2:]), tuple(x.shape[2:])
    factors: Ints = tuple(abs(a - b) + 1 for a, b in zip(y_taps, x_taps, strict=True))
    block = 128 if target.is_interpreter else 16
    overhang = (block * sum(spec.strides[:2]) + 2 * spec.span for spec in (y, x))
    arguments = {
        "channels": encode_sizes(y.shape[:2]),
        "y_strides": encode_strides(y.strides),
        "x_strides": encode_strides(x.strides),
        **{"Y_TAPS": y_taps, "X_TAPS": x_taps, "FACTORS": factors},
        **{"Y_COUNT": math.prod(y_taps), "TERMS": math.prod(factors), "BLOCK": block, "INDEX": index_type(*overhang)},
        "num_warps": 8,
    }
    grid = ceil_div(y.shape[0], block), ceil_div(y.shape[1], block)
    flops = min(y.numel, x.numel) * math.prod(factors)
    return Plan(spread_filter_kernel, grid, arguments, y.bytes + x.bytes, flops, variant=f"{x_taps} to {y_taps}")


def spread_filter(target: Target, y: torch.Tensor, x: torch.Tensor) -> None:
    """Fill y, which has the channel axes of x in the other order. The factors follow from their numbers of taps."""
    launch(_plan(target, spec_of(y), spec_of(x)), y, x)
