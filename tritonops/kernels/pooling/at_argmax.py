"""Reading a tensor where a max pool found its maxima: the transpose of that pool's backward."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritonops.geometry import Window, ceil_div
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
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, spec_of


@triton.jit
def at_argmax_kernel(
    y: tl.tensor,
    x: tl.tensor,
    argmax: tl.tensor,
    strides: tl.tuple,
    y_shape: tl.tuple,
    tap_shape: tl.tuple,
    geometry: tl.tuple,
    count: tl.tuple,
    ELEMENTS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """ELEMENTS results. An argmax is a tap of its window; an int64 one, of a window that covers the plane."""
    index = tl.program_id(0).to(INDEX) * ELEMENTS + tl.arange(0, ELEMENTS)
    mask = index < decode_sizes(count, INDEX)[0]
    place = unravel(tl.where(mask, index, 0), y_shape)
    best_at = tl.load(argmax + offset_of(place, decode_strides(strides[2], INDEX)), mask, other=0).to(INDEX)
    taps = unravel(tl.maximum(best_at, 0), tap_shape)
    source, inside = (place[0], place[1]), mask & (best_at >= 0)
    for axis in tl.static_range(len(geometry)):
        size, stride, dilation, before = decode_sizes(geometry[axis], INDEX)
        coordinate = place[axis + 2] * stride + taps[axis + 1] * dilation - before
        inside &= is_inside(coordinate, size)
        source += (tl.where(inside, coordinate, 0),)
    values = tl.load(x + offset_of(source, decode_strides(strides[1], INDEX)), inside, other=0)
    tl.store(y + offset_of(place, decode_strides(strides[0], INDEX)), values, mask)


@cached_plan
def _plan(target: Target, window: Window | None, y: Spec, x: Spec, argmax: Spec) -> Plan:
    sizes, elements = x.shape[2:], 2**14 if target.is_interpreter else 512
    if window is not None and argmax.dtype == torch.uint8:
        taps, geometry = window.kernel, list(zip(sizes, window.stride, window.dilation, window.before, strict=True))
    else:
        taps, geometry = sizes, [(size, 0, 1, 0) for size in sizes]
    arguments = {
        "strides": tuple(encode_strides(spec.strides) for spec in (y, x, argmax)),
        "y_shape": encode_divisors(y.shape[1:]),
        "tap_shape": encode_divisors(taps),
        "geometry": tuple(map(encode_sizes, geometry)),
        "count": encode_sizes([y.numel]),
        "ELEMENTS": elements,
        "INDEX": index_type(y.span, x.span, x.numel, argmax.span),
    }
    return Plan(at_argmax_kernel, (ceil_div(y.numel, elements),), arguments, 2 * y.bytes + argmax.bytes)


def at_argmax(target: Target, window: Window | None, y: torch.Tensor, x: torch.Tensor, argmax: torch.Tensor) -> None:
    """Fill y, with zero for a window that has no tap in the input."""
    if y.numel():
        launch(_plan(target, window, spec_of(y), spec_of(x), spec_of(argmax)), y, x, argmax)
