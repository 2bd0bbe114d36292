"""The ops behind every convolution. fprop, dgrad and wgrad are each other's derivatives, to any order."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tritonops.autograd.common.arguments import empty, is_channels_last
from tritonops.autograd.common.operator import Operator, plain_target, register
from tritonops.autograd.epilogue import SCHEMA, epilogue_outputs, remember_epilogue, through_epilogue
from tritonops.geometry import Ints, prefers_channels_last
from tritonops.kernels import conv as kernels
from tritonops.kernels.conv import pad as pad_kernels
from tritonops.kernels.conv.gradients import both_gradients
from tritonops.reference import convolution as reference
from tritonops.runtime import target_for

Tensor = torch.Tensor


class Geometry(NamedTuple):
    """The last arguments of `Convolution`."""

    sizes: Ints  # of the result
    stride: Ints
    dilation: Ints
    before: Ints
    groups: int
    transposed: bool
    channels_last: bool


def _plain(source: Tensor, weight: Tensor, alpha: float, sizes: Ints, *rest: Any) -> Tensor:
    return convolution(source, weight, None, None, alpha, 1.0, None, 0.0, False, False, tuple(sizes), *rest)[0]


class Convolution(Operator):
    """fprop with its epilogue or, if `transposed`, dgrad with it. `sizes` are the result's spatial sizes."""

    schema = (
        f"convolution(Tensor input, Tensor weight, {SCHEMA}, SymInt[] sizes, int[] stride, int[] dilation, "
        "SymInt[] before, int groups, bool transposed, bool channels_last) -> (Tensor, Tensor?, Tensor?)"
    )
    kernels = staticmethod(kernels.convolve)
    reference = staticmethod(reference.convolve)

    @staticmethod
    def outputs(input: Tensor, weight: Tensor, *arguments: Any) -> tuple[Any, ...]:
        keep_preactivation, return_stats, sizes, _, _, _, groups, transposed, channels_last = arguments[6:]
        channels = groups * weight.shape[1] if transposed else weight.shape[0]
        y = empty(input, (input.shape[0], channels, *sizes), channels_last)
        return epilogue_outputs(y, 1, keep_preactivation, return_stats)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*remember_convolution(ctx, inputs, output))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        input, weight, at = ctx.saved_tensors
        wants_input, wants_weight = ctx.needs_input_grad[:2]
        target = plain_target(grads[0], input, weight, at) if grads[1] is None else None
        dz, dbias, dresidual = _behind_epilogue(ctx, at, grads, None, target is not None)
        dinput: Tensor | None
        dweight: Tensor | None
        if target and wants_input and wants_weight and dz.numel():
            dinput, dweight = both_gradients(target, dz, input, weight, ctx.alpha, ctx.geometry)
        else:
            dweight = _weight_gradient(ctx, input, dz)
            dinput = _plain(dz, weight, ctx.alpha, *dgrad_geometry(ctx)) if wants_input and dz is not None else None
        return dinput, dweight, dbias, dresidual, *[None] * 13


def remember_convolution(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> tuple[Any, ...]:
    """Like `remember_epilogue`."""
    input, weight = inputs[:2]
    ctx.geometry, ctx.input_shape = inputs[10:], input.shape
    ctx.weight_shape, ctx.weight_strides = weight.shape, weight.stride()
    return remember_epilogue(ctx, inputs, output)


def dgrad_geometry(ctx: Any) -> Geometry:
    _, stride, dilation, before, groups, transposed, channels_last = ctx.geometry
    return Geometry(tuple(ctx.input_shape[2:]), stride, dilation, before, groups, not transposed, channels_last)


def gradients_but_dgrad(
    ctx: Any, input: Tensor, at: Tensor | None, grads: tuple[Any, ...], dbias: Tensor | None = None
) -> tuple[Any, ...]:
    """Of a convolution's preactivation, weight, bias and residual. `dbias` is given if it is known already."""
    dz, dbias, dresidual = _behind_epilogue(ctx, at, grads, dbias)
    return dz, _weight_gradient(ctx, input, dz), dbias, dresidual


def _behind_epilogue(ctx: Any, at: Tensor | None, grads: tuple[Any, ...], dbias: Any, is_plain: bool = False) -> Any:
    (wants_input, wants_weight), dy = ctx.needs_input_grad[:2], grads[0]
    # dgrad and wgrad would each repack a channels-first gradient, so do that once for both.
    repack = wants_input and wants_weight and dy is not None and dy.stride(1) != 1 and ctx.weight_shape[1] > 1
    repack = repack and not dy.is_meta and target_for(dy) is not None
    return through_epilogue(ctx, at, grads, 1, repack, dbias, is_plain)


def _weight_gradient(ctx: Any, input: Tensor, dz: Tensor | None) -> Tensor | None:
    if dz is None or not ctx.needs_input_grad[1]:
        return None
    _, *window, transposed, _ = ctx.geometry
    x, dy = (dz, input) if transposed else (input, dz)
    channels_last = prefers_channels_last(ctx.weight_shape, ctx.weight_strides)
    return convolution_wgrad(x, dy, ctx.alpha, tuple(ctx.weight_shape[2:]), *window, channels_last)


class ConvolutionWgrad(Operator):
    """alpha × the gradient of fprop's weight."""

    schema = (
        "convolution_wgrad(Tensor x, Tensor dy, float alpha, SymInt[] kernel, int[] stride, int[] dilation, "
        "SymInt[] before, int groups, bool channels_last) -> Tensor"
    )
    kernels = staticmethod(kernels.wgrad)
    reference = staticmethod(reference.wgrad)

    @staticmethod
    def outputs(x: Tensor, dy: Tensor, alpha: float, kernel: Ints, *rest: Any) -> Tensor:
        groups, channels_last = rest[-2:]
        return empty(x, (dy.shape[1], x.shape[1] // groups, *kernel), channels_last)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.alpha, ctx.window = inputs[2], inputs[4:8]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        (x, dy), (weight,) = ctx.saved_tensors, grads
        dx = ddy = None
        if ctx.needs_input_grad[0]:
            dx = _plain(dy, weight, ctx.alpha, x.shape[2:], *ctx.window, True, is_channels_last(x))
        if ctx.needs_input_grad[1]:
            ddy = _plain(x, weight, ctx.alpha, dy.shape[2:], *ctx.window, False, is_channels_last(dy))
        return dx, ddy, *[None] * 7


class Border(Operator):
    """Pad the spatial axes in a `mode` other than zeros or, if `fold`, add such a border back onto its originals."""

    schema = "border(Tensor input, int[] before, int[] after, str mode, bool fold, bool channels_last) -> Tensor"
    kernels = staticmethod(pad_kernels.pad)
    reference = staticmethod(reference.border)

    @staticmethod
    def outputs(input: Tensor, before: Ints, after: Ints, mode: str, fold: bool, channels_last: bool) -> Tensor:
        sizes = (size + (-a - b if fold else a + b) for size, a, b in zip(input.shape[2:], before, after, strict=True))
        return empty(input, (*input.shape[:2], *sizes), channels_last)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.reverse = (*inputs[1:4], not inputs[4], is_channels_last(inputs[0]))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return border(grads[0], *ctx.reverse), *[None] * 5


convolution = register(Convolution)
convolution_wgrad = register(ConvolutionWgrad)
border = register(Border)
