"""How far a result lies from the expected one, for the tuner, the doctor and the benchmarks."""

from __future__ import annotations

import math

import torch

# The error allowed in each arithmetic: a few roundings of the result, and the drift of a long sum.
TOLERANCE = {"bf16": 1.6e-2, "fp16": 4e-3, "tf32": 4e-3, "fp32": 2e-4, "fp64": 1e-10}
DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp64": torch.float64,
}


def arithmetic_name(dtype: torch.dtype, tf32: bool = False) -> str:
    return "tf32" if tf32 else next((name for name in DTYPES if DTYPES[name] == dtype), str(dtype))


def relative_error(actual: torch.Tensor, expected: torch.Tensor, pointwise: bool = True) -> float:
    """Return ‖difference‖ / ‖expected‖ or, if `pointwise` and larger, the largest difference over the largest value.

    It is infinite where shapes, integers, NaNs or infinities differ. `pointwise` is unfit for a gradient through a
    kink such as ReLU's: among millions of elements, rounding puts a few on the other side.
    """
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.detach(), expected.detach().to(actual.device)
    if not expected.is_floating_point() or not expected.numel():
        return 0.0 if torch.equal(actual, expected.to(actual.dtype)) else math.inf
    wide = torch.promote_types(expected.dtype, torch.float32)
    actual, expected = actual.to(wide), expected.to(wide)
    if not expected.isfinite().all():
        alike = (expected.isinf() & (actual == expected)) | (expected.isnan() & actual.isnan())
        actual, expected = actual.masked_fill(alike, 0), expected.masked_fill(alike, 0)
    scale = expected.abs().max().item() or 1.0  # dividing by it first keeps the squares in range
    difference = (actual - expected).div_(scale)
    error = difference.norm().item() / max((expected / scale).norm().item(), 1.0)
    if pointwise:
        error = max(error, difference.abs_().max().item())
    return math.inf if math.isnan(error) else error
