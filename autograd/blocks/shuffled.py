"""Pixel shuffle that keeps channels-last, and a convolution that stores its result shuffled.

Channels-last, the r pixels that a shuffle makes side by side are one pixel with r times the channels, so that axis
needs only the filters in another order. The r rows are the phases of a transposed convolution of stride r.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.autograd.blocks import block
from tritonops.autograd.blocks.plan import is_on_kernels
from tritonops.autograd.common.arguments import dtype_under_autocast, is_channels_last
from tritonops.autograd.common.exporting import is_onnx_export
from tritonops.autograd.convolution.arguments import ConvLayer
from tritonops.autograd.shapes import reshape


def pixel_shuffle(input: Tensor, factor: int, inverse: bool = False) -> Tensor:
    """Shuffle a batch of images, or with `inverse` unshuffle it. A channels-last input gives such a result."""
    if is_onnx_export() or not (is_channels_last(input) and is_on_kernels(input)):
        return (F.pixel_unshuffle if inverse else F.pixel_shuffle)(input, factor)
    (batch, channels, height, width), pixels, r = input.shape, input.permute(0, 2, 3, 1), factor
    if inverse:
        blocks = pixels.view(batch, height // r, r, width // r, r, channels).permute(0, 1, 3, 5, 2, 4)
        shape = batch, height // r, width // r, channels * r * r
    else:
        blocks = pixels.view(batch, height, width, channels // (r * r), r, r).permute(0, 1, 4, 2, 5, 3)
        shape = batch, height * r, width * r, channels // (r * r)
    return reshape(blocks, shape, allowzero=True).permute(0, 3, 1, 2)


def shuffled_block(input: Any, conv: ConvLayer, activation: Any, slope: Any, factor: int, **flags: Any) -> Any:
    """Compute `pixel_shuffle(block(...), factor)`, channels-last, in the convolution's launch. `flags` are `block`'s.

    The convolution is a plain one of a batch of images, with a stride of 1 and a pair of paddings for each axis. The
    activation is the same for all channels.
    """
    x, r = input if isinstance(input, Tensor) else input[0], factor  # whatever a block takes begins with its map
    filters, channels, height, width = conv.weight.shape
    sides: Any = conv.padding
    (top, bottom), (left, right) = sides
    # From (c, i, j, channel, row, column) to (channel, [row, i], column, [j, c]), with the rows and columns flipped.
    taps = conv.weight.reshape(filters // (r * r), r, r, channels, height, width).flip(4, 5).permute(3, 4, 1, 5, 2, 0)
    weight = _dense_copy(taps).view(channels, height * r, width, filters // r).permute(0, 3, 1, 2)
    padding = (r * (height - 1 - top), r * (height - 1 - bottom)), (width - 1 - left, width - 1 - right)
    bias = conv.bias
    if bias is not None:  # it differs from row to row, as a residual may
        rows = x.shape[2] + top + bottom - height + 1
        bias = _dense_copy(bias.reshape(-1, r, r).permute(1, 2, 0).expand(rows, -1, -1, -1))
        bias = bias.view(1, rows * r, 1, filters // r).permute(0, 3, 1, 2)
    layer = ConvLayer(weight, None, (r, 1), padding, transposed=True)
    result = block(input, layer, None, bias, activation, slope, **flags | {"channels_last": True})
    return (_widened(result[0], r), result[1]) if flags.get("return_input") else _widened(result, r)


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.to(dtype_under_autocast(tensor), memory_format=torch.contiguous_format, copy=True)


def _widened(value: Any, factor: int) -> Any:
    """View each channels-last pixel as `factor` neighbours, in a tensor or in all the maps of a `Producer`."""
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [_widened(item, factor) for item in value])
    if not isinstance(value, Tensor) or value.ndim != 4:
        return value
    batch, channels, height, width = value.shape
    return value.permute(0, 2, 3, 1).reshape(batch, height, width * factor, channels // factor).permute(0, 3, 1, 2)
