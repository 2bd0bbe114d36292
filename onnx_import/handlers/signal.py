"""Fourier transforms. ONNX keeps a complex number's two parts along a last axis of size 2."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.handlers.shapes import positive_axes
from tritonops.onnx_import.registry import lower, register


def _numbers(x: Tensor) -> Tensor:
    if x.shape[-1] not in (1, 2):
        raise OnnxError(f"a signal's last axis must have size 1 (real) or 2 (complex), got shape {tuple(x.shape)}")
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


@lower("DFT")
def dft_(
    ctx: NodeContext,
    x: Value,
    length: int | None = None,
    axis: int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> fx.Node:
    axis = axis if axis is not None else -2 if ctx.opset >= 20 else 1
    return ctx.call(dft, x, length, axis, bool(inverse), bool(onesided))


def dft(x: Tensor, length: int | None, axis: int, inverse: bool, onesided: bool) -> Tensor:
    (axis,) = positive_axes([axis], x.ndim)
    if inverse and onesided:
        return torch.fft.irfft(_numbers(x), length, axis).unsqueeze(-1).to(x.dtype)
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(_numbers(x), length, axis).resolve_conj()).to(x.dtype)


@register("STFT")
def stft(x: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: int = 1) -> Tensor:
    if length is None:
        length = x.shape[1] if window is None else window.shape[0]
    frames = (x.unsqueeze(-1) if x.ndim == 2 else x).unfold(1, length, step)
    frames = frames if window is None else frames.double() * window
    # In float32 a faint bin can cancel to exactly 0, and models take its phase as atan(imaginary / real).
    return dft(frames.transpose(-1, -2).double(), None, -2, inverse=False, onesided=bool(onesided)).to(x.dtype)


@lower("MelWeightMatrix")
def mel_weight_matrix_(
    ctx: NodeContext, bins: int, length: int, rate: int, low: float, high: float, *, output_datatype: int = 1
) -> fx.Node:
    return ctx.call(mel_weight_matrix, bins, length, rate, low, high, **ctx.options(output_datatype))


def mel_weight_matrix(
    bins: int, length: int, rate: int, low: float, high: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Make triangles whose corners are evenly spaced in mel, and moved down to whole frequency bins.

    A corner's bin can hang on the last bit of a power, so the corners are found on the CPU for every device.
    """
    low_mel, high_mel = 2595 * torch.log10(1 + torch.tensor([low, high], dtype=torch.float64, device="cpu") / 700)
    mels = low_mel + torch.arange(bins + 2, device="cpu") * (high_mel - low_mel) / (bins + 2)
    corners = ((length + 1) * 700 * (10 ** (mels / 2595) - 1) / rate).floor().to(device)
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    frequency = torch.arange(length // 2 + 1, device=device).unsqueeze(1)
    slopes = torch.where(
        frequency < centre, (frequency - left) / (centre - left), (right - frequency) / (right - centre)
    )
    return torch.where(frequency == centre, 1, slopes.nan_to_num(0, 0, 0).clamp(min=0)).to(dtype)
