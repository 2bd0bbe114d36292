"""Sampling at computed positions, and the operators of object detectors."""

from __future__ import annotations

import itertools
import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops import geometry
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.handlers._windows import pairs
from tritonops.onnx_import.registry import register


@register("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    dtype = torch.promote_types(x.dtype, grid.dtype)
    return F.grid_sample(x.to(dtype), grid.to(dtype), name, padding_mode, bool(align_corners)).to(x.dtype)


def _tap_positions(window: geometry.Window, sizes: geometry.Ints, device: torch.device) -> list[Tensor]:
    """For each axis, the input position of every tap of every output, as a tensor of shape (*kernel, *sizes)."""
    grids = torch.meshgrid([torch.arange(n, device=device) for n in (*window.kernel, *sizes)], indexing="ij")
    return [
        grids[axis] * window.dilation[axis] + grids[len(sizes) + axis] * window.stride[axis] - window.before[axis]
        for axis in range(len(sizes))
    ]


@register("Col2Im")
def col2im(
    columns: Tensor,
    image_shape: list[int],
    block_shape: list[int],
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    window = geometry.make_window(
        "Col2Im", image_shape, block_shape, strides or 1, pairs(pads or [0, 0]), dilations or 1
    )
    positions = _tap_positions(window, window.output_sizes(image_shape), columns.device)
    index, inside = torch.zeros_like(positions[0]), torch.ones_like(positions[0], dtype=torch.bool)
    for position, size in zip(positions, image_shape, strict=True):
        index, inside = index * size + position, inside & (position >= 0) & (position < size)
    # What falls on the padding goes to one extra element, which is dropped.
    index = torch.where(inside, index, math.prod(image_shape)).reshape(-1)
    columns = columns.reshape(columns.shape[0], columns.shape[1] // math.prod(block_shape), index.numel())
    image = columns.new_zeros(*columns.shape[:2], math.prod(image_shape) + 1).index_add(2, index, columns)
    return image[..., :-1].unflatten(2, image_shape)


def _sample(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Bilinear samples of (N, C, H, W) at pixel coordinates of shape (N, taps, outputs), with zeros outside."""
    n, channels, height, width = images.shape
    terms = []
    for row, column in itertools.product((rows.floor(), rows.floor() + 1), (columns.floor(), columns.floor() + 1)):
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        weight = (1 - (rows - row).abs()) * (1 - (columns - column).abs()) * inside
        index = ((row.long() * width + column.long()) * inside).reshape(n, 1, -1).expand(n, channels, -1)
        terms.append(images.flatten(2).gather(2, index).unflatten(2, rows.shape[1:]) * weight.unsqueeze(1))
    return sum(terms[1:], terms[0])


@register("DeformConv")
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    offset_group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    if x.ndim != 4:
        raise OnnxError(f"DeformConv is supported for images, but its input has shape {tuple(x.shape)}")
    n, sizes, taps = x.shape[0], tuple(offset.shape[2:]), math.prod(weight.shape[2:])
    padding = pairs(pads or [0, 0])
    window = geometry.make_window("DeformConv", x.shape[2:], weight.shape[2:], strides or 1, padding, dilations or 1)
    offset = offset.reshape(n * offset_group, taps, 2, -1)
    rows, columns = (base.reshape(taps, -1) for base in _tap_positions(window, sizes, x.device))
    samples = _sample(x.reshape(n * offset_group, -1, *x.shape[2:]), rows + offset[:, :, 0], columns + offset[:, :, 1])
    if mask is not None:
        samples = samples * mask.reshape(n * offset_group, 1, taps, -1)
    filters = weight.reshape(group, weight.shape[0] // group, -1)
    y = (filters @ samples.reshape(n, group, filters.shape[2], -1)).reshape(n, weight.shape[0], *sizes)
    return y if bias is None else y + bias.reshape(-1, 1, 1)


@register("RoiAlign", since=10)
def roi_align_10(x: Tensor, rois: Tensor, images: Tensor, **attributes: float) -> Tensor:
    return roi_align(x, rois, images, coordinate_transformation_mode="output_half_pixel", **attributes)  # type: ignore[arg-type]


@register("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    shifted = coordinate_transformation_mode == "half_pixel"
    regions = [x.new_zeros(0, x.shape[1], output_height, output_width)]
    boxes = (rois.float() * spatial_scale - 0.5 * shifted).tolist()
    for image, (left, top, right, bottom) in zip(images.tolist(), boxes, strict=True):
        rows, row_weights = _bin_taps(top, bottom, output_height, sampling_ratio, shifted, x, 2)
        columns, column_weights = _bin_taps(left, right, output_width, sampling_ratio, shifted, x, 3)
        terms = x[image][:, rows][..., columns] * row_weights[:, :, None, None] * column_weights
        # In ONNX the maximum is over the weighted corners, not over the interpolated samples.
        pooled = terms.amax((2, 4)) if mode == "max" else terms.mean((2, 4)) * 4
        regions.append(pooled.unsqueeze(0))
    return torch.cat(regions)


def _bin_taps(
    start: float, end: float, bins: int, ratio: int, shifted: bool, x: Tensor, axis: int
) -> tuple[Tensor, Tensor]:
    """Along one axis, the two neighbours of each sample of each bin, and their weights: both (bins, 2 × samples)."""
    step, size = (end - start if shifted else max(end - start, 1)) / bins, x.shape[axis]
    samples = ratio or math.ceil(step)
    count = max(samples, 1)
    position = start + (torch.arange(bins * count, device=x.device).reshape(bins, count) + 0.5) * step / count
    inside = (position >= -1) & (position <= size) & (samples > 0)
    position = position.clamp(0, size - 1)
    low = position.floor()
    weights = torch.cat([(1 - (position - low)) * inside, (position - low) * inside], 1)
    return torch.cat([low, (low + 1).clamp(max=size - 1)], 1).long(), weights.to(x.dtype)


@register("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: int | None = None,
    iou_threshold: float | None = None,
    score_threshold: float | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Tensor:
    """Each choice depends on the one before, so this runs on the CPU."""
    device, boxes, scores = boxes.device, boxes.detach().float().cpu(), scores.detach().float().cpu()
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = torch.minimum(first, second), torch.maximum(first, second)
    areas, chosen = (high - low).prod(-1), []
    for image, classes in enumerate(scores):
        for label, row in enumerate(classes):
            order = row.argsort(descending=True, stable=True)
            order = order if score_threshold is None else order[row[order] > score_threshold]
            for _ in range(min(limit or 0, len(order))):
                if len(order) == 0:
                    break
                best, order = order[0], order[1:]
                chosen.append([image, label, int(best)])
                sides = high[image, order].minimum(high[image, best]) - low[image, order].maximum(low[image, best])
                overlap = sides.clamp(min=0).prod(-1)
                order = order[~(overlap / (areas[image, order] + areas[image, best] - overlap) > (iou_threshold or 0))]
    return torch.tensor(chosen, dtype=torch.int64, device=device).reshape(-1, 3)
