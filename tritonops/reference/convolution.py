"""Convolution in plain PyTorch. ATen serves up to three axes with even padding; the rest is built on that."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from tritonops.geometry import Ints, Window, dense_strides, prefers_channels_last
from tritonops.kernels.arguments import ConvWindow, Epilogue, Geometry, Maybe
from tritonops.reference.epilogue import finish

Tensor = torch.Tensor


def _window(x_sizes: Ints, y_sizes: Ints, kernel: Ints, stride: Ints, dilation: Ints, before: Ints) -> Window:
    """With even padding if that gives `y_sizes`; else with the least padding after that does."""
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
    return F.pad(F.pad(x, [max(side, 0) for side in sides]), [min(side, 0) for side in sides])


def _unpadded(window: Window, first_axis: int = 0) -> Window:
    zeros = (0,) * len(window.kernel)
    return Window(*(values[first_axis:] for values in window._replace(before=zeros, after=zeros)))


def _first_axis_taps(x: Tensor, window: Window) -> Iterator[Tensor]:
    """For each tap along the first spatial axis, the view of x that it reads, as (batch, that axis, channels, ...)."""
    count, step = window.output_sizes(x.shape[2:])[0], window.stride[0]
    for tap in range(window.kernel[0]):
        yield x[:, :, tap * window.dilation[0] :: step][:, :, :count].transpose(1, 2)


def _fprop(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    if _is_native(window):
        return torch.convolution(x, weight, bias, window.stride, window.before, window.dilation, False, [0], groups)
    x, window = _pad(x, window), _unpadded(window)
    if _is_native(window):
        return _fprop(x, weight, bias, window, groups)
    parts = [
        _fprop(view.flatten(0, 1), weight[:, :, tap], None if tap else bias, _unpadded(window, 1), groups)
        for tap, view in enumerate(_first_axis_taps(x, window))
    ]
    return torch.stack(parts).sum(0).unflatten(0, (len(x), window.output_sizes(x.shape[2:])[0])).transpose(1, 2)


def _native_backward(dy: Tensor, x: Tensor, weight: Tensor, window: Window, groups: int, which: int) -> Tensor:
    geometry = (window.stride, window.before, window.dilation, False, [0], groups)
    return torch.ops.aten.convolution_backward(dy, x, weight, None, *geometry, (which == 0, which == 1, False))[which]


def _dgrad(dy: Tensor, weight: Tensor, sizes: Ints, window: Window, groups: int) -> Tensor:
    shape = (len(dy), groups * weight.shape[1], *sizes)
    if _is_native(window):
        x = dy.new_empty_strided(shape, dense_strides(shape, prefers_channels_last(dy.shape, dy.stride())))
        return _native_backward(dy, x, weight, window, groups, 0)
    padded = tuple(map(sum, zip(sizes, window.before, window.after, strict=True)))
    if len(sizes) <= 3:
        return _pad(_dgrad(dy, weight, padded, _unpadded(window), groups), window, -1)
    dx, planes = dy.new_zeros(*shape[:2], *padded), dy.transpose(1, 2).flatten(0, 1)
    for tap, view in enumerate(_first_axis_taps(dx, _unpadded(window))):
        view += _dgrad(planes, weight[:, :, tap], padded[1:], _unpadded(window, 1), groups).reshape(view.shape)
    return _pad(dx, window, -1)


def _wgrad(x: Tensor, dy: Tensor, window: Window, groups: int) -> Tensor:
    if _is_native(window):
        return _native_backward(
            dy, x, x.new_empty(dy.shape[1], x.shape[1] // groups, *window.kernel), window, groups, 1
        )
    x, window = _pad(x, window), _unpadded(window)
    if _is_native(window):
        return _wgrad(x, dy, window, groups)
    planes = dy.transpose(1, 2).flatten(0, 1)
    parts = [_wgrad(view.flatten(0, 1), planes, _unpadded(window, 1), groups) for view in _first_axis_taps(x, window)]
    return torch.stack(parts, 2)


def convolve(source: Tensor, weight: Tensor, epilogue: Epilogue, geometry: Geometry) -> tuple[Tensor, Tensor, Maybe]:
    sizes, groups, taps = geometry.sizes, geometry.window.groups, (tuple(weight.shape[2:]), *geometry.window.per_axis)
    if geometry.transposed:
        return finish(_dgrad(source, weight, sizes, _window(sizes, source.shape[2:], *taps), groups), 1, epilogue)
    native_bias = epilogue.bias if epilogue.alpha == 1 else None
    product = _fprop(source, weight, native_bias, _window(source.shape[2:], sizes, *taps), groups)
    return finish(product, 1, epilogue if native_bias is None else epilogue._replace(bias=None))


def wgrad(x: Tensor, dy: Tensor, alpha: float, kernel: Ints, window: ConvWindow) -> Tensor:
    dw = _wgrad(x, dy, _window(x.shape[2:], dy.shape[2:], kernel, *window.per_axis), window.groups)
    return dw if alpha == 1 else dw.mul_(alpha)


def pad(source: Tensor, before: Ints, after: Ints, mode: str, fold: bool) -> Tensor:
    for axis, (low, high) in enumerate(zip(before, after, strict=True), 2):
        size = source.shape[axis] - (low + high) * fold
        index = torch.arange(-low, size + high)
        if mode == "reflect":
            index = size - 1 - (size - 1 - index.abs()).abs()
        else:
            index = index % size if mode == "circular" else index.clamp(0, size - 1)
        if fold:
            source = source.new_zeros(*source.shape[:axis], size, *source.shape[axis + 1 :]).index_add_(
                axis, index, source
            )
        else:
            source = source.index_select(axis, index)
    return source
