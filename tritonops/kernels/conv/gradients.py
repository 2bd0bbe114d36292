"""dgrad and wgrad together, for a backward that nothing records. One look-up finds both plans and both results."""

from __future__ import annotations

from typing import Any

import torch

from tritonops.geometry import dense_strides, prefers_channels_last
from tritonops.kernels.conv import SWITCHES, plan_conv, plan_conv_wgrad
from tritonops.kernels.gemm.epilogue import NO_EXTRAS, Output
from tritonops.kernels.gemm.launches import GemmPlan
from tritonops.kernels.gemm.tiling import Arithmetic
from tritonops.kernels.gemm.tuner import follows_tuning
from tritonops.runtime import Spec, Target, poisoned, spec_of

Tensor = torch.Tensor


@follows_tuning
def _plan(
    arithmetic: Arithmetic, dy: Spec, x: Spec, weight: Spec, geometry: tuple[Any, ...]
) -> tuple[Spec, GemmPlan, Spec, GemmPlan, bool]:
    _, stride, dilation, before, _, transposed, channels_last = geometry
    dx = Spec(x.shape, dense_strides(x.shape, channels_last), x.dtype)
    dw = Spec(weight.shape, dense_strides(weight.shape, prefers_channels_last(*weight[:2])), weight.dtype)
    window, operands = (stride, dilation, before), (dy, x) if transposed else (x, dy)
    for_input = plan_conv(arithmetic, dy, weight, Output(dx), window, not transposed)
    return dx, for_input, dw, plan_conv_wgrad(arithmetic, *operands, Output(dw), window), transposed


def both_gradients(
    target: Target, dy: Tensor, x: Tensor, weight: Tensor, alpha: float, geometry: tuple[Any, ...]
) -> tuple[Tensor, Tensor]:
    """dx and dw, for operands with elements. `geometry` is the last arguments of the forward's `convolve`."""
    arithmetic = Arithmetic.of(target, dy.dtype, SWITCHES)
    like_x, for_input, like_weight, for_weight, transposed = _plan(
        arithmetic, spec_of(dy), spec_of(x), spec_of(weight), geometry
    )
    dw = poisoned(dy.new_empty_strided(like_weight.shape, like_weight.strides))
    for_weight.run(target, dw, dy if transposed else x, x if transposed else dy, NO_EXTRAS, alpha)
    dx = poisoned(dy.new_empty_strided(like_x.shape, like_x.strides))
    for_input.run(target, dx, dy, weight, NO_EXTRAS, alpha)
    return dx, dw
