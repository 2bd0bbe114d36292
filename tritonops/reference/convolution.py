"""Convolution and its epilogue in plain PyTorch."""

from __future__ import annotations

import torch

from tritonops.geometry import Ints
from tritonops.kernels.arguments import ConvWindow, Epilogue, Geometry, Maybe
from tritonops.kernels.conv import aten
from tritonops.reference.epilogue import finish

Tensor = torch.Tensor


def convolve(source: Tensor, weight: Tensor, epilogue: Epilogue, geometry: Geometry) -> tuple[Tensor, Tensor, Maybe]:
    sizes, groups, taps = geometry.sizes, geometry.window.groups, (tuple(weight.shape[2:]), *geometry.window.per_axis)
    if geometry.transposed:
        window = aten.window_between(sizes, source.shape[2:], *taps)
        return finish(aten.dgrad(source, weight, sizes, window, groups), 1, epilogue)
    native_bias = epilogue.bias if epilogue.alpha == 1 else None
    product = aten.fprop(source, weight, native_bias, aten.window_between(source.shape[2:], sizes, *taps), groups)
    return finish(product, 1, epilogue if native_bias is None else epilogue._replace(bias=None))


def wgrad(x: Tensor, dy: Tensor, alpha: float, kernel: Ints, window: ConvWindow) -> Tensor:
    dw = aten.wgrad(x, dy, aten.window_between(x.shape[2:], dy.shape[2:], kernel, *window.per_axis), window.groups)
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
