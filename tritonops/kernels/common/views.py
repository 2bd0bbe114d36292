"""Views of a Spec: what `permute` and `view` are to a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from tritonops.geometry import ceil_div, dense_strides, merge_axes
from tritonops.runtime import Spec


def contiguous(shape: Sequence[int], dtype: torch.dtype) -> Spec:
    return Spec(tuple(shape), dense_strides(shape), dtype)


def permuted(spec: Spec, order: Sequence[int]) -> Spec:
    shape, strides = (tuple(values[axis] for axis in order) for values in (spec.shape, spec.strides))
    return spec._replace(shape=shape, strides=strides)


def moved(spec: Spec, axis: int, to: int) -> Spec:
    order = list(range(len(spec.shape)))
    order.insert(to % len(order), order.pop(axis))
    return permuted(spec, order)


def split_axis(spec: Spec, axis: int, sizes: Sequence[int]) -> Spec:
    """One axis as several of these sizes."""
    axis %= len(spec.shape)
    strides = (spec.strides[axis] * step for step in dense_strides(sizes))
    return spec._replace(
        shape=(*spec.shape[:axis], *sizes, *spec.shape[axis + 1 :]),
        strides=(*spec.strides[:axis], *strides, *spec.strides[axis + 1 :]),
    )


def narrowed(spec: Spec, axis: int, size: int) -> Spec:
    shape = list(spec.shape)
    shape[axis] = size
    return spec._replace(shape=tuple(shape))


def with_axis(spec: Spec, axis: int, size: int, stride: int = 0) -> Spec:
    """With one more axis, by default an expanded one."""
    return spec._replace(
        shape=(*spec.shape[:axis], size, *spec.shape[axis:]),
        strides=(*spec.strides[:axis], stride, *spec.strides[axis:]),
    )


def without_axis(spec: Spec, axis: int) -> Spec:
    """The first entry along `axis`."""
    axis %= len(spec.shape)
    return permuted(spec, [other for other in range(len(spec.shape)) if other != axis])


def broadcast(spec: Spec, shape: Sequence[int]) -> Spec:
    missing = len(shape) - len(spec.shape)
    kept = zip(spec.shape, shape[missing:], spec.strides, strict=True)
    return spec._replace(shape=tuple(shape), strides=(0,) * missing + tuple(s if a == b else 0 for a, b, s in kept))


def with_merged_rows(*specs: Spec, least: int = 2) -> list[Spec]:
    """Merge all axes but the last as far as every spec allows. With `least` left, a batch of one shares a kernel."""
    sizes, steps = merge_axes(specs[0].shape[:-1], *(spec.strides for spec in specs))
    missing = max(least - len(sizes), 0)
    return [
        spec._replace(shape=(*[1] * missing, *sizes, spec.shape[-1]), strides=(*[0] * missing, *step, spec.strides[-1]))
        for spec, step in zip(specs, steps, strict=True)
    ]


def tile_reach(spec: Spec) -> int:
    """A bound on the offsets of a tile's lanes, masked ones included: 2,048 rows or 256 columns may hang over."""
    inner = (max(math.prod(spec.shape[axis + 1 : -1]), 1) for axis in range(len(spec.shape) - 1))
    rows = (ceil_div(2048, size) * stride for size, stride in zip(inner, spec.strides, strict=False))
    return spec.span + max(rows, default=0) + 256 * spec.strides[-1]
