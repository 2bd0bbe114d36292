"""Operators that read or write the elements at given positions."""

from __future__ import annotations

import math
from typing import Any, Literal

import torch
from torch import Tensor, fx

import tritonops
from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.handlers.shapes import positive_axes
from tritonops.onnx_import.registry import lower, register
from tritonops.onnx_import.tensors import UNSIGNED, from_sortable, sortable, with_unsigned

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _from_start(indices: Tensor, size: int) -> Tensor:
    """Count negative indices from the start."""
    return torch.where(indices < 0, indices + size, indices).long()


@register("Slice")
@with_unsigned
def slice_(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    axes = positive_axes(list(range(len(starts))) if axes is None else axes, x.ndim)
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(starts), strict=True):
        whole = (slice(None),) * axis
        if step < 0:
            # Torch has no negative steps: position p of the axis is position -1 - p of the flipped one.
            start = max(start, -x.shape[axis])
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
        x = x[(*whole, slice(_bounded(start), _bounded(end), step))]
    return x


def _bounded(bound: Any) -> Any:
    """Limit a slice's bound. Exporters write "to the end" as the largest int64, which overflows in torch."""
    return max(min(bound, 2**62), -(2**62)) if isinstance(bound, int) else bound


@lower("Gather")
def gather(ctx: NodeContext, x: Value, indices: Value, *, axis: int = 0) -> fx.Node:
    if indices.host is not None and indices.host.ndim == 0:
        return ctx.call(torch.select, x, axis, indices.host.item())
    return ctx.call(take, x, indices, axis)


@with_unsigned
def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    (axis,) = positive_axes([axis], x.ndim)
    index: Any = (*[slice(None)] * axis, indices.reshape(-1).long())
    taken = x[index]
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@register("GatherElements")
@with_unsigned
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@register("GatherND")
@with_unsigned
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch, inner = math.prod(x.shape[:batch_dims]), indices.shape[batch_dims:-1]
    rows = torch.arange(batch, device=x.device).reshape(batch, 1).expand(batch, math.prod(inner))
    tuples = indices.reshape(batch, math.prod(inner), indices.shape[-1]).long()
    taken = x.reshape(batch, *x.shape[batch_dims:])[(rows, *tuples.unbind(-1))]
    return taken.reshape((*indices.shape[:-1], *taken.shape[2:]))


@register("Scatter")
@register("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    indices, updates = _from_start(indices, x.shape[axis]), updates.to(x.dtype)
    if reduction != "none" and x.dtype == torch.bool:  # which `scatter_reduce` does not take on a GPU
        return scatter_elements(x.int(), indices, updates, axis=axis, reduction=reduction).bool()
    if reduction == "mean" and not x.is_floating_point():
        counts = _scatter(torch.ones_like(x), axis, indices, torch.ones_like(updates), "add")
        return tritonops.div(_scatter(x, axis, indices, updates, "add"), counts, rounding_mode="floor")
    if reduction in ("max", "min"):
        return from_sortable(_scatter(sortable(x), axis, indices, sortable(updates), reduction), x.dtype)
    return _scatter(x, axis, indices, updates, reduction)


@with_unsigned
def _scatter(x: Tensor, axis: int, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@register("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    depth = indices.shape[-1]
    if updates.shape != (*indices.shape[:-1], *x.shape[depth:]):
        raise OnnxError(f"updates {tuple(updates.shape)} do not fit {tuple(x.shape)} at {tuple(indices.shape)}")
    count, width = math.prod(indices.shape[:-1]), math.prod(x.shape[depth:])
    # Looking the rows up, rather than computing them, checks each index against its own axis.
    numbers = torch.arange(math.prod(x.shape[:depth]), device=x.device).reshape(x.shape[:depth])
    rows = numbers[indices.reshape(count, depth).long().unbind(-1)].reshape(-1, 1).expand(count, width)
    table = x.reshape(numbers.numel(), width)
    return scatter_elements(table, rows, updates.reshape(count, width), reduction=reduction).reshape(x.shape)


@register("TensorScatter")
@with_unsigned
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    cache, update = cache.movedim(axis, -1), update.movedim(axis, -1)
    positions = torch.arange(update.shape[-1], device=cache.device)
    if write_indices is not None:
        positions = positions + write_indices.reshape(-1, *[1] * (cache.ndim - 1))
    if mode == "circular":
        positions = positions % cache.shape[-1]
    return cache.scatter(-1, positions.expand(update.shape), update).movedim(-1, axis)


@register("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    positions = condition.nonzero().reshape(-1)
    return take(x.reshape(-1), positions, 0) if axis is None else take(x, positions, axis)


@register("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return (x.bool() if x.dtype in UNSIGNED else x).nonzero().T


@register("OneHot")
def one_hot(indices: Tensor, depth: int, values: Tensor, *, axis: int = -1) -> Tensor:
    depth = int(depth)
    hits = _from_start(indices.long(), depth).unsqueeze(-1) == torch.arange(depth, device=indices.device)
    return _chosen(values, hits).movedim(-1, axis)


@with_unsigned
def _chosen(values: Tensor, hits: Tensor) -> Tensor:
    return torch.where(hits, values[1], values[0])


@register("ReverseSequence")
@with_unsigned
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    x = x.transpose(0, time_axis)
    steps = torch.arange(x.shape[0], device=x.device).unsqueeze(1)
    sources = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return x[sources, torch.arange(x.shape[1], device=x.device)].transpose(0, time_axis)


@register("TopK")
def top_k(x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """Take the top `k` by a stable sort, as among equal elements the one with the lower index must come first."""
    values, indices = sortable(x).sort(dim=axis, descending=bool(largest), stable=True)
    return from_sortable(values.narrow(axis, 0, k), x.dtype), indices.narrow(axis, 0, k)


@register("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    x = x.reshape(-1) if axis is None else x
    _, inverse, counts = torch.unique(sortable(x.detach()), return_inverse=True, return_counts=True, dim=axis)
    positions = torch.arange(inverse.numel(), device=x.device)
    first = torch.zeros_like(counts).scatter_reduce(0, inverse, positions, "amin", include_self=False)
    if not sorted:
        first, order = first.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return take(x, first, axis or 0), first, inverse, counts
