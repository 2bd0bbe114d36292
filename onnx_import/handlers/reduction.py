"""Reductions and running sums."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

import tritonops
from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.handlers.shapes import positive_axes
from tritonops.onnx_import.registry import lower, register
from tritonops.onnx_import.tensors import FLOATS, divided, from_sortable, sortable, with_unsigned

# Each reduces the given axes, of which there is at least one, and keeps them.
Reducer = Callable[[Tensor, list[int]], Tensor]


def _real(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x.double()


@with_unsigned
def _sum(x: Tensor, axes: list[int]) -> Tensor:
    return x.sum(axes, keepdim=True)


def _average(x: Tensor, axes: list[int]) -> Tensor:
    """Average exactly. A mean of integers is truncated, so it may not fall one bit short, as `mean` does on a GPU."""
    return divided(_sum(_real(x), axes), math.prod([x.shape[axis] for axis in axes]))


@with_unsigned
def _prod(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x


def _extreme(x: Tensor, axes: list[int], largest: bool) -> Tensor:
    if all(x.shape[axis] != 0 for axis in axes):
        return from_sortable((torch.amax if largest else torch.amin)(sortable(x), axes, keepdim=True), x.dtype)
    if x.is_floating_point():
        bounds: tuple[float, float] = (-math.inf, math.inf)
    else:
        bounds = (0, 1) if x.dtype == torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return x.new_full([1 if axis in axes else size for axis, size in enumerate(x.shape)], bounds[not largest])


def _reduction(name: str, reducer: Reducer) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        axes = positive_axes(axes, x.ndim) if axes else [] if noop_with_empty_axes else list(range(x.ndim))
        if not axes:  # what the operator does besides reducing, such as squaring, is still done
            return reducer(x.unsqueeze(0), [0]).squeeze(0).to(x.dtype)
        result = reducer(x, axes).to(x.dtype)
        return result if keepdims else result.squeeze(tuple(axes))

    reduce.__name__ = reduce.__qualname__ = f"reduce_{name.lower()}"
    return register(f"Reduce{name}")(reduce)


reduce_sum = _reduction("Sum", _sum)
_reduction("Prod", _prod)
reduce_max = _reduction("Max", lambda x, axes: _extreme(x, axes, largest=True))
_reduction("Min", lambda x, axes: _extreme(x, axes, largest=False))
_reduction("L1", lambda x, axes: _sum(x.abs() if x.dtype.is_signed else x, axes))
_reduction("L2", lambda x, axes: torch.linalg.vector_norm(_real(x), 2, axes, keepdim=True))
_reduction("SumSquare", with_unsigned(lambda x, axes: _sum(x * x, axes)))
_reduction("LogSum", lambda x, axes: _sum(_real(x), axes).log())
_reduction("LogSumExp", lambda x, axes: _real(x).logsumexp(axes, keepdim=True))
_mean = _reduction("Mean", _average)


@lower("ReduceMean")
def reduce_mean(
    ctx: NodeContext, x: Value, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> fx.Node:
    """Take a mean. Over the axes of an image or a volume, this is how exporters write a global average pool."""
    if x.element_type not in FLOATS or not isinstance(axes, list) or not axes or not all(type(a) is int for a in axes):
        return ctx.call(_mean, x, axes, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes)
    if x.rank and x.rank > 3 and sorted(positive_axes(axes, x.rank)) == list(range(2, x.rank)):
        ctx.place = "kernels"
        pooled = ctx.call(tritonops.global_avg_pool, x)
        return pooled if keepdims else ctx.call(torch.flatten, pooled, 1)
    return ctx.call(torch.mean, x, axes, bool(keepdims))


def log_softmax_axis(shifted: fx.Node | None, log: fx.Node | None) -> int | None:
    """Return the axis, if `shifted - log` is a log-softmax as ONNX's definition spells it out.

    That is z - log(sum(exp(z))) with z = x - max(x). Step by step, the sum rounds a tiny log-probability to 0.
    """

    def operand(node: Any, function: Callable[..., Any], index: int = 0) -> Any:
        return node.args[index] if isinstance(node, fx.Node) and node.target is function else None

    def kept_axes(node: fx.Node) -> Any:
        return node.kwargs.get("keepdims", 1) and (node.args[1] if len(node.args) > 1 else node.kwargs.get("axes"))

    total, largest = operand(log, torch.log), operand(shifted, tritonops.sub, 1)
    x = operand(largest, reduce_max)
    if (
        x is None
        or x is not operand(shifted, tritonops.sub)
        or operand(operand(total, reduce_sum), torch.exp) is not shifted
    ):
        return None
    axes = kept_axes(total)
    single = isinstance(axes, list) and len(axes) == 1 and isinstance(axes[0], int)
    return axes[0] if single and axes == kept_axes(largest) else None


def _position(find: Callable[..., Tensor], x: Tensor, axis: int, keepdims: int, last: int) -> Tensor:
    x = sortable(x)
    if last:
        return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
    return find(x, axis, bool(keepdims))


@register("ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _position(torch.argmax, x, axis, keepdims, select_last_index)


@register("ArgMin")
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _position(torch.argmin, x, axis, keepdims, select_last_index)


def _running(scan: Callable[..., Tensor], neutral: int, x: Tensor, axis: int, exclusive: int, reverse: int) -> Tensor:
    x = x.flip(axis) if reverse else x
    if exclusive and x.shape[axis] > 0:
        first = torch.full_like(x.narrow(axis, 0, 1), neutral)
        x = torch.cat([first, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    # On a GPU the running result has the tensor's own type, and in float16 a sum of ones stalls at 2048.
    result = scan(_real(x) if x.is_floating_point() else x, axis).to(x.dtype)
    return result.flip(axis) if reverse else result


@register("CumSum")
@with_unsigned
def cum_sum(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(torch.cumsum, 0, x, axis, exclusive, reverse)


@register("CumProd")
@with_unsigned
def cum_prod(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(torch.cumprod, 1, x, axis, exclusive, reverse)
