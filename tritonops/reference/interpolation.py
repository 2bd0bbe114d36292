"""Interpolation in plain PyTorch. ATen serves up to three axes, and any more are taken one at a time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritonops.geometry import Ints
from tritonops.reference.batch_normalization import widened


def _native(x: Tensor, sizes: Ints, scales: tuple[float, ...], mode: str, backward: bool) -> Tensor:
    rank = len(sizes)
    if mode.startswith("linear"):
        name, options = f"upsample_{('', 'bi', 'tri')[rank - 1]}linear{rank}d", [mode == "linear-corners"]
    else:
        name, options = f"upsample_nearest{rank}d" if mode == "nearest" else f"_upsample_nearest_exact{rank}d", []
    shapes: Any = (x.shape[2:], (*x.shape[:2], *sizes)) if backward else (sizes,)
    # ATen's kernels disagree on whether an axis that keeps its size is left as it is. Here it always is.
    given = [scale if scale and a != b else None for scale, a, b in zip(scales, x.shape[2:], sizes, strict=True)]
    return getattr(torch.ops.aten, name + "_backward" * backward).default(x, *shapes, *options, *given)


def resize(x: Tensor, sizes: Ints, scales: tuple[float, ...], mode: str, backward: bool = False) -> Tensor:
    """To these spatial `sizes`: x interpolated or, if `backward`, the gradient x taken back through that."""
    if not x.numel():
        return x.new_zeros(*x.shape[:2], *sizes)
    if len(sizes) <= 3:
        return _native(x if mode.startswith("nearest") and not backward else widened(x), sizes, scales, mode, backward)
    x = widened(x)
    for axis, (size, scale) in enumerate(zip(sizes, scales, strict=True), 2):
        lines = x.movedim(axis, -1)
        x = _native(lines.flatten(0, -3), (size,), (scale,), mode, backward).view(*lines.shape[:-1], size)
        x = x.movedim(-1, axis)
    return x
