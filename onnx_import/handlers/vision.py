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
from tritonops.onnx_import.handlers.windows import pairs
from tritonops.onnx_import.registry import register
from tritonops.onnx_import.tensors import divided, with_unsigned

_ROI_ELEMENTS = 1 << 22  # gathered at once: enough to keep a GPU busy, and little beside a detector's feature maps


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
    """Return, for each axis, the input position of every tap of every output, in the shape (*kernel, *sizes)."""
    grids = torch.meshgrid([torch.arange(n, device=device) for n in (*window.kernel, *sizes)], indexing="ij")
    return [
        grids[axis] * window.dilation[axis] + grids[len(sizes) + axis] * window.stride[axis] - window.before[axis]
        for axis in range(len(sizes))
    ]


@register("Col2Im")
@with_unsigned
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
    """Sample (N, C, H, W) bilinearly at pixel coordinates of shape (N, taps, outputs), with zeros outside."""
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
    boxes = rois.to(torch.promote_types(rois.dtype, torch.float32)) * spatial_scale - 0.5 * shifted
    starts, extents = boxes[:, :2], (boxes[:, 2:] - boxes[:, :2]).clamp(min=-math.inf if shifted else 1)
    steps = torch.stack([divided(extents[:, 0], output_width), divided(extents[:, 1], output_height)], 1)
    pixels, regions, order = x.permute(0, 2, 3, 1), [], []
    for (across, down), members in _by_samples(steps, sampling_ratio):
        each = 4 * max(across, 1) * max(down, 1) * output_height * output_width * max(x.shape[1], 1)
        for part in members.split(max(_ROI_ELEMENTS // each, 1)):
            columns, column_weights = _bin_taps(starts[part, 0], steps[part, 0], output_width, across, x.shape[3])
            rows, row_weights = _bin_taps(starts[part, 1], steps[part, 1], output_height, down, x.shape[2])
            # Axes: region, row of bins, column of bins, tap down, tap across, channel.
            taps = pixels[images[part, None, None, None, None], rows[:, :, None, :, None], columns[:, None, :, None]]
            weights = (row_weights[:, :, None, :, None] * column_weights[:, None, :, None]).to(x.dtype)
            terms = (taps * weights.unsqueeze(-1)).flatten(3, 4)
            # In ONNX the maximum is over the weighted corners, not over the interpolated samples.
            regions.append(terms.amax(3) if mode == "max" else terms.mean(3) * 4)
            order.append(part)
    return torch.cat(regions)[torch.cat(order).argsort()].permute(0, 3, 1, 2)


def _by_samples(steps: Tensor, ratio: int) -> list[tuple[tuple[int, int], Tensor]]:
    """Return the regions in groups, each with the number of samples across and down a bin.

    Without `ratio` the GPU waits.
    """
    if ratio > 0 or len(steps) == 0:
        return [((ratio, ratio), torch.arange(len(steps), device=steps.device))]
    groups: dict[tuple[int, int], list[int]] = {}
    for index, (across, down) in enumerate(steps.tolist()):
        groups.setdefault((math.ceil(across), math.ceil(down)), []).append(index)
    return [(samples, torch.tensor(members, device=steps.device)) for samples, members in groups.items()]


def _bin_taps(starts: Tensor, steps: Tensor, bins: int, samples: int, size: int) -> tuple[Tensor, Tensor]:
    """Return each sample's two neighbours along one axis, and their weights: both (regions, bins, 2 × samples)."""
    count = max(samples, 1)
    centres = torch.arange(bins * count, dtype=steps.dtype, device=steps.device).reshape(bins, count) + 0.5
    position = starts[:, None, None] + divided(centres, count) * steps[:, None, None]
    inside = (position >= -1) & (position <= size) & (samples > 0)
    position = torch.where(inside, position, 0).clamp(0, size - 1)
    low = position.detach().floor()
    weights = torch.cat([(1 - (position - low)) * inside, (position - low) * inside], 2)
    return torch.cat([low, (low + 1).clamp(max=size - 1)], 2).long(), weights


@register("MaxRoiPool")
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: list[int], spatial_scale: float = 1.0) -> Tensor:
    """Take the maximum of each bin of each region.

    A region is (image, left, top, right, bottom), with both ends included once they are rounded away from 0.
    """
    rois = rois.detach().float().cpu()
    scaled = rois[:, 1:] * spatial_scale
    corners = (scaled.sign() * (scaled.abs() + 0.5).floor()).tolist()
    height, width = pooled_shape
    regions = [x.new_zeros(0, x.shape[1], height, width)]
    for image, (left, top, right, bottom) in zip(rois[:, 0].tolist(), corners, strict=True):
        rows = _bin_maxima(x[int(image)], 1, int(top), int(bottom), height)
        regions.append(_bin_maxima(rows, 2, int(left), int(right), width).unsqueeze(0))
    return torch.cat(regions)


def _bin_maxima(x: Tensor, axis: int, first: int, last: int, bins: int) -> Tensor:
    """Take the maximum of each bin, or 0 if it lies outside.

    The edges are found in float32, as in onnxruntime and torchvision.
    """
    step = torch.tensor(max(last - first + 1, 1), dtype=torch.float32, device="cpu") / bins
    edges = torch.arange(bins + 1, device="cpu") * step
    starts, ends = ((side.long() + first).clamp(0, x.shape[axis]).tolist() for side in (edges.floor(), edges.ceil()))
    parts = [x.narrow(axis, start, end - start) for start, end in zip(starts, ends[1:], strict=False)]
    return torch.stack([part.amax(axis) if part.shape[axis] else part.sum(axis) for part in parts], axis)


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
    """Choose boxes on the CPU, since each choice depends on the one before."""
    device, boxes, scores = boxes.device, boxes.detach().float().cpu(), scores.detach().float().cpu()
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = torch.minimum(first, second), torch.maximum(first, second)
    areas, chosen = (high - low).prod(-1), []
    for image, classes in enumerate(scores):
        for label, row in enumerate(classes):
            order = (torch.ones_like(row) if score_threshold is None else row > score_threshold).nonzero()[:, 0]
            order = order[row[order].argsort(descending=True, stable=True)]
            for _ in range(min(limit or 0, len(order))):
                if len(order) == 0:
                    break
                best, order = order[0], order[1:]
                chosen.append([image, label, int(best)])
                sides = high[image, order].minimum(high[image, best]) - low[image, order].maximum(low[image, best])
                overlap = sides.clamp(min=0).prod(-1)
                order = order[~(overlap / (areas[image, order] + areas[image, best] - overlap) > (iou_threshold or 0))]
    return torch.tensor(chosen, dtype=torch.int64, device=device).reshape(-1, 3)
