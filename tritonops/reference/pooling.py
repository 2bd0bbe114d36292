"""Pooling in plain PyTorch: by ATen's own pools where they can, else one axis at a time. No window means adaptive."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from tritonops.geometry import Ints, Window
from tritonops.reference.batch_normalization import widened

aten = torch.ops.aten
Tensor = torch.Tensor


def _positions(window: Window | None, axis: int, size: int, outputs: int) -> Tensor:
    """[outputs, taps]: the input that each tap reads. An adaptive window's spare taps lie beyond the end."""
    output = torch.arange(outputs, device="cpu")[:, None]
    if window is not None:
        kernel, stride, dilation, before, _ = (field[axis] for field in window)
        return output * stride - before + torch.arange(kernel, device="cpu") * dilation
    positions = output * size // max(outputs, 1) + torch.arange(size // max(outputs, 1) + 2, device="cpu")
    return positions.where(positions * outputs < (output + 1) * size, size)


def _taps(window: Window | None, axis: int, size: int, outputs: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For each tap along one axis, the outputs for which it lies in the input, and the inputs that it reads."""
    for position in _positions(window, axis, size, outputs).T:
        (output,) = ((position >= 0) & (position < size)).nonzero(as_tuple=True)
        yield output, position[output]


def _along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector.view(-1, *[1] * (rank - 1 - axis))


def _tap_counts(window: Window | None, sizes: Ints, outputs: Ints, with_padding: bool) -> Tensor:
    counts = []
    for axis, size in enumerate(sizes):
        low, high = (-window.before[axis], size + window.after[axis]) if window and with_padding else (0, size)
        positions = _positions(window, axis, size, outputs[axis])
        counts.append(_along(((positions >= low) & (positions < high)).sum(1), axis, len(sizes)))
    return functools.reduce(torch.mul, counts)


def _native_ceil_mode(window: Window, sizes: Ints, outputs: Ints) -> bool | None:
    """The ceil_mode with which ATen, padding both ends by `before`, has the same windows; None if neither does."""
    fits = all(2 * pad <= k and k <= n for pad, k, n in zip(window.before, window.kernel, sizes, strict=True))
    if len(sizes) > 3 or not fits or _can_be_empty(window):
        return None
    even = window._replace(after=window.before)
    return next((mode for mode in (False, True) if even.output_sizes(sizes, mode) == outputs), None)


def _native(name: str, tensors: tuple[Tensor, ...], axes: tuple[Ints, ...], *options: Any) -> Any:
    """Call one of ATen's pools, which exist for 2 and 3 axes. `axes` is kernel, stride, padding and dilation."""
    if tensors[0].ndim > 3:
        return getattr(aten, name.format(tensors[0].ndim - 2))(*tensors, *axes, *options)
    lifted = tuple((neutral, *field) for neutral, field in zip((1, 1, 0, 1), axes, strict=False))
    results = _native(name, tuple(tensor.unsqueeze(2) for tensor in tensors), lifted, *options)
    return tuple(result.squeeze(2) for result in results) if isinstance(results, tuple) else results.squeeze(2)


def max_pool(x: Tensor, outputs: Ints, window: Window | None) -> tuple[Tensor, Tensor]:
    """The maxima and their indices in the plane: -1 for a window with no tap in the input."""
    sizes, rank = tuple(x.shape[2:]), x.ndim - 2
    if x.numel() and math.prod(outputs):
        if window is None and rank <= 3 and x.is_floating_point():
            return _native("adaptive_max_pool{}d", (x,), (outputs,))
        if window and (ceil_mode := _native_ceil_mode(window, sizes, outputs)) is not None:
            axes = (window.kernel, window.stride, window.before, window.dilation)
            return _native("max_pool{}d_with_indices", (x,), axes, ceil_mode)
    least = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    indices = torch.arange(math.prod(sizes), device="cpu").view(sizes).expand(x.shape)
    for axis in reversed(range(rank)):  # the last axis first, so that ties go by the order of the plane
        values, labels = x.movedim(2 + axis, 0), indices.movedim(2 + axis, 0)
        best = values.new_full((outputs[axis], *values.shape[1:]), least)
        best_index = labels.new_full(best.shape, -1)
        for output, source in _taps(window, axis, sizes[axis], outputs[axis]):
            value = values[source]
            better = (value > best[output]) | value.isnan() | (best_index[output] < 0)
            best[output], best_index[output] = (
                value.where(better, best[output]),
                labels[source].where(better, best_index[output]),
            )
        x, indices = best.movedim(0, 2 + axis), best_index.movedim(0, 2 + axis)
    return x, indices


def _starts(window: Window, outputs: Ints) -> list[Tensor]:
    return [_along(_positions(window, axis, 0, count)[:, 0], axis, len(outputs)) for axis, count in enumerate(outputs)]


def _looked_up(table: Tensor, indices: Tensor) -> Tensor:
    """table[indices], walked in the order of memory."""
    if indices.is_contiguous():
        return table.index_select(0, indices.flatten()).view(indices.shape)
    return _looked_up(table, indices.movedim(1, -1).contiguous()).movedim(-1, 1)


def taps_of(indices: Tensor, sizes: Ints, window: Window) -> Tensor:
    """Indices in the plane as uint8 numbers of taps.

    A tap's number is linear in its coordinates, so it is the element's number less the window's, modulo 256.
    """
    elements = corners = torch.zeros((), dtype=torch.int64, device="cpu")
    for axis, start in enumerate(_starts(window, indices.shape[2:])):
        kernel, dilation = window.kernel[axis], window.dilation[axis]
        elements = elements[..., None] * kernel + torch.arange(sizes[axis], device="cpu") // dilation
        corners = corners * kernel + start // dilation
    if _can_be_empty(window):
        indices = indices.clamp(min=0)
    return _looked_up(elements.flatten().byte(), indices).sub_(corners.byte())


def _can_be_empty(window: Window | None) -> bool:
    """Whether the taps of a window may all miss the input."""
    return window is not None and max(window.dilation) > 1 and any(window.before + window.after)


def _indices_of(taps: Tensor, sizes: Ints, window: Window) -> Tensor:
    corners = offsets = torch.zeros((), dtype=torch.int64, device="cpu")
    for axis, start in enumerate(_starts(window, taps.shape[2:])):
        steps = torch.arange(window.kernel[axis], device="cpu") * window.dilation[axis]
        corners, offsets = corners * sizes[axis] + start, offsets[..., None] * sizes[axis] + steps
    return _looked_up(F.pad(offsets.flatten(), (0, 256)), taps.int()).add_(corners)


def _masked_indices(argmax: Tensor, sizes: Ints, window: Window | None) -> tuple[Tensor, Tensor | None]:
    """Indices in the plane, and, if there can be any, the windows with no tap in the input. Those get index 0."""
    indices = _indices_of(argmax, sizes, window) if window and argmax.dtype == torch.uint8 else argmax
    if not _can_be_empty(window):
        return indices, None
    empty = _tap_counts(window, sizes, argmax.shape[2:], with_padding=False) == 0
    return indices.masked_fill(empty, 0), empty


def at_argmax(x: Tensor, argmax: Tensor, window: Window | None) -> Tensor:
    if not argmax.numel():
        return x.new_empty(argmax.shape)
    indices, empty = _masked_indices(argmax, tuple(x.shape[2:]), window)
    y = x.flatten(2).gather(2, indices.flatten(2)).view(argmax.shape)
    return y if empty is None else y.masked_fill(empty, 0)


def max_pool_backward(grad: Tensor, argmax: Tensor, dx: Tensor, window: Window | None) -> Tensor:
    """`argmax` are indices or taps. `dx` gives only the shape and the layout."""
    if not grad.numel():
        return dx.zero_()
    indices, empty = _masked_indices(argmax, tuple(dx.shape[2:]), window)
    grad = grad if empty is None else grad.masked_fill(empty, 0)
    # This one sends gradients to indices without asking about the window.
    planes = [tensor.flatten(2).unsqueeze(2) for tensor in (widened(grad), widened(dx), indices)]
    return aten.adaptive_max_pool2d_backward(*planes).view(dx.shape)


def _window_sums(x: Tensor, window: Window | None, sizes: Ints, outputs: Ints, transposed: bool = False) -> Tensor:
    for axis, (size, count) in enumerate(zip(sizes, outputs, strict=True)):
        values = x.movedim(2 + axis, 0)
        sums = values.new_zeros(size if transposed else count, *values.shape[1:])
        for output, source in _taps(window, axis, size, count):
            sums.index_add_(0, *((source, values[output]) if transposed else (output, values[source])))
        x = sums.movedim(0, 2 + axis)
    return x


def _native_average(window: Window | None, sizes: Ints, outputs: Ints, with_padding: bool) -> tuple[Any, ...] | None:
    """The axes and ceil_mode of ATen's average over the same windows with the same divisors, if there is one."""
    if window is None or max(window.dilation) > 1 or (with_padding and window.before != window.after):
        return None
    ceil_mode = _native_ceil_mode(window, sizes, outputs)
    return None if ceil_mode is None else ((window.kernel, window.stride, window.before), ceil_mode)


def avg_pool(x: Tensor, outputs: Ints, window: Window | None, with_padding: bool, divisor: int | None) -> Tensor:
    x, sizes = widened(x), tuple(x.shape[2:])
    if window is None and math.prod(outputs) == 1:
        return x.sum(list(range(2, x.ndim)), keepdim=True) / (divisor or math.prod(sizes))
    if x.numel() and window is None and len(sizes) <= 3:
        return getattr(F, f"adaptive_avg_pool{len(sizes)}d")(x, outputs)
    if x.numel() and (native := _native_average(window, sizes, outputs, with_padding)):
        return _native("avg_pool{}d", (x,), *native, with_padding, divisor)
    counts = divisor or _tap_counts(window, sizes, outputs, with_padding).clamp(min=1)
    return _window_sums(x, window, sizes, outputs) / counts


def avg_pool_backward(
    grad: Tensor, dx: Tensor, window: Window | None, with_padding: bool, divisor: int | None
) -> Tensor:
    """`dx` gives only the shape and the layout."""
    grad, sizes, outputs = widened(grad), tuple(dx.shape[2:]), tuple(grad.shape[2:])
    if window is None and math.prod(outputs) == 1:
        return (grad / (divisor or math.prod(sizes))).expand(dx.shape)
    if dx.numel() and (native := _native_average(window, sizes, outputs, with_padding)):
        return _native("avg_pool{}d_backward", (grad, widened(dx)), *native, with_padding, divisor)
    counts = divisor or _tap_counts(window, sizes, outputs, with_padding).clamp(min=1)
    return _window_sums(grad / counts, window, sizes, outputs, transposed=True)


def _lp_scale(x: Tensor, outputs: Ints, window: Window | None, absolute: bool) -> Tensor | int:
    """What turns an average, the padding counted, into the sum that an Lp pool takes the root of."""
    if window is None:
        return math.prod(x.shape[2:])
    return _tap_counts(window, x.shape[2:], outputs, with_padding=True) if absolute else math.prod(window.kernel)


def lp_pool(x: Tensor, outputs: Ints, window: Window | None, power: float, absolute: bool) -> Tensor:
    terms = (widened(x).abs() if absolute else widened(x)) ** power
    return (avg_pool(terms, outputs, window, True, None) * _lp_scale(x, outputs, window, absolute)) ** (1 / power)


def lp_pool_backward(grad: Tensor, y: Tensor, x: Tensor, window: Window | None, power: float, absolute: bool) -> Tensor:
    grad, y, x = widened(grad), widened(y), widened(x)
    shares = (grad * y ** (1 - power)).masked_fill_(y == 0, 0) * _lp_scale(x, y.shape[2:], window, absolute)
    slope = (x.sign() * x.abs() ** (power - 1)).masked_fill_(x == 0, 0) if absolute else x ** (power - 1)
    return avg_pool_backward(shares, x, window, True, None) * slope
