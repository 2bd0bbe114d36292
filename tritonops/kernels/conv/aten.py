"""The three passes of a convolution on PyTorch's own kernels, which on a GPU are cuDNN's.

ATen serves up to three axes with even padding, and the rest is built on that.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from tritonops.geometry import Ints, Window, dense_strides, prefers_channels_last

Tensor = torch.Tensor


def window_between(x_sizes: Ints, y_sizes: Ints, kernel: Ints, stride: Ints, dilation: Ints, before: Ints) -> Window:
    """Return the window with even padding if that gives `y_sizes`, or else with the least padding after that does."""
    even = Window(kernel, stride, dilation, before, before)
    if even.output_sizes(x_sizes) == tuple(y_sizes):
        return even
    needed = even._replace(after=(0,) * len(kernel)).transposed_sizes(y_sizes, (0,) * len(kernel))
    return even._replace(after=tuple(need - size for need, size in zip(needed, x_sizes, strict=True)))


def _is_native(window: Window) -> bool:
    return len(window.kernel) <= 3 and window.before == window.after


def _pad(x: Tensor, window: Window, sign: int = 1) -> Tensor:
    sides = [sign * side for pair in zip(window.before[::-1], window.after[::-1], strict=True) for side in pair]
    # Grow first, then cut: F.pad cuts first, and refuses to cut more than there is.
    for widths in ([max(side, 0) for side in sides], [min(side, 0) for side in sides]):
        x = F.pad(x, widths) if any(widths) else x
    return x


def _unpadded(window: Window, first_axis: int = 0) -> Window:
    zeros = (0,) * len(window.kernel)
    return Window(*(values[first_axis:] for values in window._replace(before=zeros, after=zeros)))


def _first_axis_taps(x: Tensor, window: Window) -> Iterator[Tensor]:
    """For each tap along the first spatial axis, the view of x that it reads, as (batch, that axis, channels, ...)."""
    count, step = window.output_sizes(x.shape[2:])[0], window.stride[0]
    for tap in range(window.kernel[0]):
        yield x[:, :, tap * window.dilation[0] :: step][:, :, :count].transpose(1, 2)


def fprop(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    if _is_native(window):
        return torch.convolution(x, weight, bias, window.stride, window.before, window.dilation, False, [0], groups)
    x, window = _pad(x, window), _unpadded(window)
    if _is_native(window):
        return fprop(x, weight, bias, window, groups)
    parts = [
        fprop(view.flatten(0, 1), weight[:, :, tap], None if tap else bias, _unpadded(window, 1), groups)
        for tap, view in enumerate(_first_axis_taps(x, window))
    ]
    return torch.stack(parts).sum(0).unflatten(0, (len(x), window.output_sizes(x.shape[2:])[0])).transpose(1, 2)


def _native_backward(dy: Tensor, x: Tensor, weight: Tensor, window: Window, groups: int, which: int) -> Tensor:
    geometry = (window.stride, window.before, window.dilation, False, [0], groups)
    return torch.ops.aten.convolution_backward(dy, x, weight, None, *geometry, (which == 0, which == 1, False))[which]


def _empty_as(like: Tensor, shape: Ints) -> Tensor:
    """Stand in for the tensor whose gradient is wanted, in the layout that ATen would copy it to."""
    return like.new_empty_strided(shape, dense_strides(shape, prefers_channels_last(like.shape, like.stride())))


def dgrad(dy: Tensor, weight: Tensor, sizes: Ints, window: Window, groups: int) -> Tensor:
    shape = (len(dy), groups * weight.shape[1], *sizes)
    if _is_native(window):
        return _native_backward(dy, _empty_as(dy, shape), weight, window, groups, 0)
    padded = tuple(map(sum, zip(sizes, window.before, window.after, strict=True)))
    if len(sizes) <= 3:
        return _pad(dgrad(dy, weight, padded, _unpadded(window), groups), window, -1)
    dx, planes = dy.new_zeros(*shape[:2], *padded), dy.transpose(1, 2).flatten(0, 1)
    for tap, view in enumerate(_first_axis_taps(dx, _unpadded(window))):
        view += dgrad(planes, weight[:, :, tap], padded[1:], _unpadded(window, 1), groups).reshape(view.shape)
    return _pad(dx, window, -1)


def wgrad(x: Tensor, dy: Tensor, window: Window, groups: int) -> Tensor:
    if _is_native(window):
        weight = _empty_as(x, (dy.shape[1], x.shape[1] // groups, *window.kernel))
        return _native_backward(dy, x, weight, window, groups, 1)
    x, window = _pad(x, window), _unpadded(window)
    if _is_native(window):
        return wgrad(x, dy, window, groups)
    planes = dy.transpose(1, 2).flatten(0, 1)
    parts = [wgrad(view.flatten(0, 1), planes, _unpadded(window, 1), groups) for view in _first_axis_taps(x, window)]
    return torch.stack(parts, 2)
