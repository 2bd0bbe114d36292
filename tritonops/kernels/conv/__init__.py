"""Convolution at any rank: fprop, dgrad and wgrad. The three are each other's derivatives."""

from __future__ import annotations

import torch

from tritonops.geometry import Ints
from tritonops.kernels.conv.plans import plan_gather, plan_wgrad
from tritonops.kernels.conv.problem import Conv
from tritonops.kernels.epilogue import Output
from tritonops.kernels.product import Product
from tritonops.kernels.tiling import Arithmetic
from tritonops.kernels.views import moved
from tritonops.runtime import Spec, Target, cached_plan, spec_of

Tensor = torch.Tensor

_SWITCHES = torch.backends.cudnn.conv  # type: ignore[attr-defined]


def _channels_last(spec: Spec) -> Spec:
    return moved(spec, 1, -1)


def _conv(arithmetic: Arithmetic, x: Spec, y: Spec, weight: Spec, window: tuple[Ints, ...]) -> Conv:
    (batch, total, *x_sizes), (filters, channels, *kernel) = x.shape, weight.shape
    groups = total // channels
    sizes = tuple(x_sizes), tuple(y.shape[2:]), tuple(kernel)
    return Conv(arithmetic, batch, groups, channels, filters // groups, *sizes, *window)


@cached_plan
def _plan_gather(
    arithmetic: Arithmetic, source: Spec, weight: Spec, output: Output, window: tuple[Ints, ...], dgrad: bool
) -> Product:
    conv = _conv(arithmetic, *((output.y, source) if dgrad else (source, output.y)), weight, window)
    output = output.broadcast().viewed(_channels_last)
    return plan_gather(conv, _channels_last(source), _channels_last(weight), output, dgrad)


@cached_plan
def _plan_wgrad(arithmetic: Arithmetic, x: Spec, dy: Spec, dw: Spec, window: tuple[Ints, ...]) -> Product:
    conv = _conv(arithmetic, x, dy, dw, window)
    return plan_wgrad(conv, _channels_last(x), _channels_last(dy), Output(_channels_last(dw)))


def convolve(
    target: Target,
    results: tuple[Tensor, Tensor | None, Tensor | None],
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | None,
    slope: float,
    keep_preactivation: bool,
    return_stats: bool,
    sizes: Ints,
    stride: Ints,
    dilation: Ints,
    before: Ints,
    groups: int,
    transposed: bool,
    channels_last: bool,
) -> None:
    """fprop, or, if `transposed`, dgrad."""
    if not results[0].numel():
        return
    arithmetic = Arithmetic.of(target, source.dtype, _SWITCHES)
    output = Output(spec_of(results[0]), spec_of(residual), spec_of(bias), activation, keep_preactivation, return_stats)
    product = _plan_gather(arithmetic, spec_of(source), spec_of(weight), output, (stride, dilation, before), transposed)
    product.run(target, results, source, weight, bias, residual, alpha, beta, slope)


def wgrad(
    target: Target,
    dw: Tensor,
    x: Tensor,
    dy: Tensor,
    alpha: float,
    kernel: Ints,
    stride: Ints,
    dilation: Ints,
    before: Ints,
    groups: int,
    channels_last: bool,
) -> None:
    arithmetic = Arithmetic.of(target, x.dtype, _SWITCHES)
    product = _plan_wgrad(arithmetic, spec_of(x), spec_of(dy), spec_of(dw), (stride, dilation, before))
    product.run(target, (dw, None, None), x, dy, alpha=alpha)
