"""Operators that rearrange a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, fx

import tritonops
from tritonops import geometry
from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.handlers.windows import pairs
from tritonops.onnx_import.registry import lower, register
from tritonops.onnx_import.tensors import with_unsigned


def positive_axes(axes: list[int], rank: int) -> list[int]:
    positive = [axis + rank if axis < 0 else axis for axis in axes]
    if not all(0 <= axis < rank for axis in positive) or len(set(positive)) < len(positive):
        raise OnnxError(f"axes {list(axes)} are repeated, or out of range for {rank} axes")
    return positive


@lower("Identity")
def identity(ctx: NodeContext, x: Value) -> Value:
    return x


@register("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    """Return the shape as a tensor.

    It is needed only if the file does not tell the rank; other shapes stay on the host.
    """
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device=x.device)


@register("Size")
def size_of(x: Tensor) -> Tensor:
    return torch.full((), x.numel(), dtype=torch.int64, device=x.device)


@lower("Reshape", place="kernels")
def reshape(ctx: NodeContext, x: Value, shape: list[int], *, allowzero: int = 0) -> fx.Node:
    """Reshape `x`.

    An axis that only passes through takes its size from `x`, so that the layer before it may get another width.
    """
    if isinstance(shape, list):
        kept = {new: old for new, old in intact_axes(x.sizes, shape).items() if old != x.batch_axis}
        sizes: list[Any] = [ctx.emit.size(x, kept[axis]) if axis in kept else size for axis, size in enumerate(shape)]
        shape = sizes
    return ctx.call(tritonops.reshape, x, shape, **({"allowzero": True} if allowzero else {}))


def intact_axes(sizes: Sequence[int | None] | None, shape: Sequence[Any]) -> dict[int, int]:
    """Find the axes that are neither split nor merged, by the numbers in `shape` that repeat their sizes."""

    def by_extent(sizes: Sequence[Any]) -> dict[tuple[int, int], int]:
        """Index the axes by their size and stride, from the end for as long as those are known."""
        found, stride = {}, 1
        for axis, size in reversed(list(enumerate(sizes))):
            if not isinstance(size, int) or size < 1:
                break
            found[size, stride], stride = axis, stride * size
        return found

    before = by_extent(sizes or ())
    return {axis: before[extent] for extent, axis in by_extent(shape).items() if extent in before and extent[0] > 1}


@register("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if not -x.ndim <= axis <= x.ndim:
        raise OnnxError(f"axis {axis} is out of range for shape {tuple(x.shape)}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@register("Squeeze")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    if not axes:
        return x.squeeze()
    if any(x.shape[axis] != 1 for axis in axes):
        raise OnnxError(f"axes {list(axes)} of shape {tuple(x.shape)} do not all have size 1")
    return x.squeeze(tuple(axes))


@register("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    for axis in sorted(positive_axes(axes, x.ndim + len(axes))):
        x = x.unsqueeze(axis)
    return x


@register("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


@lower("Concat", place="kernels")
def concat(ctx: NodeContext, *inputs: Value, axis: int) -> fx.Node:
    return ctx.call(tritonops.cat, list(inputs), axis)


@lower("Split")
def split_(
    ctx: NodeContext, x: Value, split: list[int] | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[fx.Node]:
    count = len(ctx.types)
    if num_outputs not in (None, count):
        raise OnnxError(f"num_outputs is {num_outputs}, but the node has {count} outputs")
    return ctx.unpack(ctx.call(split_into, x, count, split, axis, uneven=num_outputs is not None))


def split_into(x: Tensor, count: int, sizes: list[int] | None, axis: int, uneven: bool) -> tuple[Tensor, ...]:
    if not sizes:
        each = geometry.ceil_div(x.shape[axis], count)
        sizes = [each] * (count - 1) + [x.shape[axis] - each * (count - 1) if uneven else each]
    if len(sizes) != count:
        raise OnnxError(f"the sizes {list(sizes)} are not one for each of {count} outputs")
    return torch.split(x, list(sizes), axis)


@register("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    if any(size < 0 for size in shape):
        raise OnnxError(f"the shape {list(shape)} has a negative size")
    return x.expand(geometry.broadcast_shapes("Expand", x.shape, shape))


@register("Tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    if len(repeats) != x.ndim:
        raise OnnxError(f"repeats {list(repeats)} are not one for each axis of shape {tuple(x.shape)}")
    return x.repeat(repeats)


@register("Pad")
def pad(
    x: Tensor,
    pads: list[int],
    value: float | None = None,
    axes: list[int] | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    """Pad `x`, or crop it where the padding is negative."""
    axes = positive_axes(axes, x.ndim) if axes else list(range(x.ndim))
    sides = dict(zip(axes, pairs(pads), strict=True))
    if mode == "constant":
        flat = [side for axis in reversed(range(x.ndim)) for side in sides.get(axis, (0, 0))]
        padded = F.pad(x, [max(side, 0) for side in flat], value=value or 0)
        return padded if all(side >= 0 for side in flat) else F.pad(padded, [min(side, 0) for side in flat])
    for axis, (before, after) in sides.items():
        if before != 0 or after != 0:
            x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
            size = x.shape[axis]
            positions = torch.arange(-max(before, 0), size + max(after, 0), device=x.device)
            x = x.index_select(axis, _source_positions(positions, size, mode))
    return x


def _source_positions(positions: Tensor, size: int, mode: str) -> Tensor:
    if mode == "edge" or size <= 1:
        return positions.clamp(0, size - 1)
    if mode == "wrap":
        return positions % size
    return size - 1 - (positions % (2 * size - 2) - (size - 1)).abs()


@register("DepthToSpace")
@with_unsigned
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "CRD":
        return F.pixel_shuffle(x, blocksize)
    n, channels, height, width = x.shape
    blocks = x.reshape(n, blocksize, blocksize, channels // blocksize**2, height, width)
    return blocks.permute(0, 3, 4, 1, 5, 2).reshape(n, channels // blocksize**2, height * blocksize, width * blocksize)


@register("SpaceToDepth")
@with_unsigned
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    y = F.pixel_unshuffle(x, blocksize)
    return y if mode == "CRD" else y.unflatten(1, (x.shape[1], blocksize**2)).transpose(1, 2).flatten(1, 2)


@register("Trilu")
@with_unsigned
def trilu(x: Tensor, k: int | None = None, *, upper: int = 1) -> Tensor:
    return x.triu(k or 0) if upper else x.tril(k or 0)
