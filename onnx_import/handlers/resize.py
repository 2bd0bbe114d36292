"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

import tritonops
from tritonops.onnx_import.building.host import round_to_float32
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.handlers.shapes import positive_axes
from tritonops.onnx_import.registry import register
from tritonops.onnx_import.tensors import divided

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


class _Axis(NamedTuple):
    axis: int
    old: int
    new: int
    scale: float | None  # None if it is exactly new / old
    start: float
    end: float


@register("Upsample")
@register("Resize", since=10)
def upsample(x: Tensor, scales: list[float], *, mode: Literal["nearest", "linear", "bilinear"] = "nearest") -> Tensor:
    """Resize as the opsets before 11 do. Before opset 11 the rounding is not specified; this is onnxruntime's."""
    for rounding, part in (("floor", [max(s, 1) for s in scales]), ("ceil", [min(s, 1) for s in scales])):
        x = resize(
            x,
            scales=part,
            mode="nearest" if mode == "nearest" else "linear",
            coordinate_transformation_mode="asymmetric",
            nearest_mode=rounding,  # type: ignore[arg-type]
        )
    return x


@register("Resize", since=11)
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:
    coordinates = coordinate_transformation_mode
    crop = roi if coordinates == "tf_crop_and_resize" else None
    plan = _plan(x, positive_axes(axes or list(range(x.ndim)), x.ndim), crop, scales, sizes, keep_aspect_ratio_policy)
    if plan and not antialias and _is_plain_interpolation(x, plan, mode, coordinates, nearest_mode):
        wanted = {part.axis: part.new for part in plan}
        size = [wanted.get(axis, x.shape[axis]) for axis in range(2, x.ndim)]
        if mode == "nearest":
            return tritonops.interpolate(x, size, mode="nearest-exact")
        return tritonops.interpolate(x, size, mode="linear", align_corners=coordinates == "align_corners")
    y = x if mode == "nearest" else x.to(torch.promote_types(x.dtype, torch.float32))
    outside = []
    for part in plan:
        source = _source(part, coordinates, x.device)
        if mode == "nearest":
            y = y.index_select(part.axis, _nearest(source, nearest_mode).clamp(0, part.old - 1).long())
        else:
            y = _interpolate(y, part, source, cubic_coeff_a if mode == "cubic" else None, antialias, exclude_outside)
        outside.append(_along((source < 0) | (source > part.old - 1), part.axis, x.ndim) if crop else None)
    for mask in outside:
        y = y if mask is None else y.masked_fill(mask, extrapolation_value)
    if y.dtype != x.dtype and not x.is_floating_point():
        y = y.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return y.to(x.dtype)


def _plan(
    x: Tensor,
    axes: list[int],
    roi: list[float] | None,
    scales: list[float] | None,
    sizes: list[int] | None,
    policy: str,
) -> list[_Axis]:
    """Return the axes that change."""
    if bool(scales) == bool(sizes):
        raise OnnxError("exactly one of scales and sizes must be given")
    old = [x.shape[axis] for axis in axes]
    factors: list[float | None] = [None] * len(axes)
    if scales:
        if min(scales) <= 0:
            raise OnnxError(f"scales must be positive, got {list(scales)}")
        whole = [scale == int(scale) for scale in scales]
        sizes = [n * int(s) if w else int(round_to_float32(n * s)) for n, s, w in zip(old, scales, whole, strict=True)]
        factors = [None if w else scale for scale, w in zip(scales, whole, strict=True)]
    elif sizes and policy != "stretch":
        common = (min if policy == "not_larger" else max)([new / n for new, n in zip(sizes, old, strict=True)])
        sizes, factors = [int(common * n + 0.5) for n in old], [common] * len(axes)
    roi = roi or [0.0] * len(axes) + [1.0] * len(axes)
    parts = zip(axes, old, sizes or (), factors, roi[: len(axes)], roi[len(axes) :], strict=True)
    plan = [_Axis(*part) for part in parts]
    return [part for part in plan if part.old != part.new or part.scale or (part.start, part.end) != (0, 1)]


def _is_plain_interpolation(x: Tensor, plan: list[_Axis], mode: str, coordinates: str, rounding: str) -> bool:
    """Whether `tritonops.interpolate`, which is one pass and keeps the memory format, gives the same."""
    if not (x.ndim >= 3 and x.is_floating_point() and x.numel() > 0):
        return False
    if any(part.axis < 2 or part.scale or part.new <= 1 for part in plan):
        return False
    if mode == "nearest":
        repeats = (coordinates, rounding) in (("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"))
        return repeats and all(part.new % part.old == 0 for part in plan)
    return mode == "linear" and coordinates in ("half_pixel", "pytorch_half_pixel", "align_corners")


def _source(part: _Axis, coordinates: str, device: torch.device) -> Tensor:
    """Return where in the input each position of the output lies."""
    position = torch.arange(part.new, dtype=torch.float64, device=device)
    if coordinates in ("align_corners", "tf_crop_and_resize"):
        if part.new == 1:
            return position + (0 if coordinates == "align_corners" else (part.start + part.end) / 2 * (part.old - 1))
        return part.start * (part.old - 1) + divided(position * (part.end - part.start) * (part.old - 1), part.new - 1)
    if coordinates == "pytorch_half_pixel" and part.new == 1:
        return position
    position = position if coordinates == "asymmetric" else position + 0.5
    source = divided(position * part.old, part.new) if part.scale is None else divided(position, part.scale)
    if coordinates == "half_pixel_symmetric" and part.scale is not None:
        source = source + (part.old - part.new / part.scale) / 2
    return source if coordinates in ("asymmetric", "tf_half_pixel_for_nn") else source - 0.5


def _nearest(source: Tensor, rounding: str) -> Tensor:
    source = source.float()  # a scale is a float32, so finer differences are its rounding error
    if rounding in ("floor", "ceil"):
        return source.floor() if rounding == "floor" else source.ceil()
    return (source - 0.5).ceil() if rounding == "round_prefer_floor" else (source + 0.5).floor()


def _interpolate(x: Tensor, part: _Axis, source: Tensor, a: float | None, antialias: int, exclude: int) -> Tensor:
    """Take a weighted sum of neighbours: linear, or cubic with the coefficient `a`. Antialiasing widens the filter."""
    shrink = min(part.scale or part.new / part.old, 1) if antialias else 1
    reach = math.ceil((1 if a is None else 2) / shrink)
    taps = source.floor() + torch.arange(1 - reach, reach + 1, device=x.device).unsqueeze(1)
    t = (taps - source).abs() * shrink
    if a is None:
        weights = (1 - t).clamp(min=0)
    else:
        weights = torch.where(t <= 1, ((a + 2) * t - (a + 3)) * t * t + 1, (((t - 5) * t + 8) * t - 4) * a * (t < 2))
    if exclude:
        weights = weights * ((taps >= 0) & (taps < part.old))
    weights, taps = (weights / weights.sum(0)).to(x.dtype), taps.clamp(0, part.old - 1).long()
    terms = [x.index_select(part.axis, taps[i]) * _along(weights[i], part.axis, x.ndim) for i in range(2 * reach)]
    return sum(terms[1:], terms[0])


def _along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector.reshape(vector.shape[0], *[1] * (rank - 1 - axis))
