"""The ops behind every convolution. fprop, dgrad and wgrad are each other's derivatives, to any order.

`register`, at the end, makes a function of each class. An op has no `forward` to read: its `outputs` allocates the
results, and its `kernels` fill them or, for CPU tensors, its `reference` does. dgrad has no op of its own, since it is
a transposed convolution.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import conv_flop_count, flop_registry

from tritonops.autograd.common.arguments import Maybe, empty, empty_stats, is_channels_last
from tritonops.autograd.common.operator import Operator, register
from tritonops.autograd.convolution.producer import Saved, dgrad_with_dact, producer_backward
from tritonops.autograd.epilogue import (
    SCHEMA,
    EpilogueArguments,
    epilogue_outputs,
    needed_operands,
    remember_epilogue,
    through_epilogue,
)
from tritonops.geometry import Ints, prefers_channels_last
from tritonops.kernels import conv as kernels
from tritonops.kernels.conv import pad as pad_kernels
from tritonops.reference import convolution as reference
from tritonops.reference.batch_normalization import widened
from tritonops.reference.epilogue import finish
from tritonops.runtime import Target, target_for


class Geometry(NamedTuple):
    """The last arguments of `Convolution`."""

    sizes: Ints  # of the result
    stride: Ints
    dilation: Ints
    before: Ints  # the padding at the start of each axis; that at its end follows from `sizes`
    groups: int
    transposed: bool
    channels_last: bool


_GEOMETRY = (
    "SymInt[] sizes, int[] stride, int[] dilation, SymInt[] before, int groups, bool transposed, bool channels_last"
)


def _empty_result(input: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    channels = geometry.groups * weight.shape[1] if geometry.transposed else weight.shape[0]
    return empty(input, (input.shape[0], channels, *geometry.sizes), geometry.channels_last)


def _flops(input: Any, weight: Any, *arguments: Any, out_shape: Any) -> int:
    geometry = Geometry(*arguments[-7:])
    return conv_flop_count(input, weight, [input[0], 0, *geometry.sizes], geometry.transposed)


def _bare_conv(source: Tensor, weight: Tensor, alpha: float, geometry: tuple[Any, ...], skip: Maybe = None) -> Tensor:
    """alpha × (fprop or, for a transposed geometry, dgrad) + skip."""
    return convolution(source, weight, None, *EpilogueArguments(skip, alpha), *geometry)[0]


class Convolution(Operator):
    """fprop with its epilogue or, if `transposed`, dgrad with it. `sizes` are the result's spatial sizes."""

    schema = f"convolution(Tensor input, Tensor weight, {SCHEMA}, {_GEOMETRY}) -> (Tensor, Tensor?, Tensor?)"
    kernels = staticmethod(kernels.convolve)
    reference = staticmethod(reference.convolve)
    flops = staticmethod(_flops)

    @staticmethod
    def outputs(input: Tensor, weight: Tensor, bias: Maybe, *arguments: Any) -> tuple[Any, ...]:
        epilogue, geometry = EpilogueArguments(*arguments[:7]), Geometry(*arguments[7:])
        return epilogue_outputs(_empty_result(input, weight, geometry), 1, epilogue)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*needed_operands(inputs), remember_convolution(ctx, inputs, output))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return *convolution_backward(ctx, grads), *[None] * 8


class ConvolutionGroupStats(Convolution):
    """`Convolution`, whose statistics are (2, N × norm_groups): what a group norm of its result needs."""

    schema = Convolution.schema.replace("convolution(", "convolution_group_stats(").replace(
        ") ->", ", SymInt norm_groups) ->"
    )
    kernels = staticmethod(kernels.convolve_and_measure_groups)  # type: ignore[assignment]

    @staticmethod
    def outputs(input: Tensor, weight: Tensor, bias: Maybe, *arguments: Any) -> tuple[Any, ...]:
        y, preactivation, _ = Convolution.outputs(input, weight, bias, *arguments[:-1])
        return y, preactivation, empty_stats(y, y.shape[0] * arguments[-1])

    @staticmethod
    def reference(*arguments: Any) -> tuple[Any, ...]:
        y, preactivation, _ = reference.convolve(*arguments[:-1])
        variance, mean = torch.var_mean(widened(y).reshape(len(y) * arguments[-1], -1), 1, correction=0)
        return y, preactivation, torch.stack((mean, variance))

    @staticmethod
    def flops(*arguments: Any, out_shape: Any) -> int:
        return _flops(*arguments[:-1], out_shape=out_shape)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return *convolution_backward(ctx, grads), *[None] * 9


def remember_convolution(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> Maybe:
    """Note in `ctx` what backward needs. Returns the tensor from which the activation's derivative is taken."""
    input, weight = inputs[:2]
    ctx.geometry, ctx.input_shape = Geometry(*inputs[10:17]), input.shape
    ctx.weight_shape, ctx.weight_strides, ctx.producer = weight.shape, weight.stride(), None
    ctx.weight_dtype = weight.dtype
    return remember_epilogue(ctx, inputs, output)


def convolution_backward(ctx: Any, grads: tuple[Any, ...], skip: Maybe = None) -> tuple[Maybe, ...]:
    """The backward of every convolution: through its epilogue, then wgrad, then dgrad.

    `grads` are those of y, of z (its value before the activation) and of the statistics. It returns the gradients of
    the input, weight, bias and residual, and of the other five `inputs` of the input's `Producer`.

    Only `chained.py` gives a producer or a `skip`. With a producer, the first gradient is that of the producer's z.
    `skip` is the gradient from the input's other users, which dgrad's epilogue adds.
    """
    needs, dy = ctx.needs_input_grad, grads[0] if grads[1] is None else grads[1]
    if dy is None and ctx.producer is None:  # the saved tensors are not needed, and may be freed or updated by now
        return skip, *[None] * 8
    x, weight, y_or_z, *of_producer = ctx.saved_tensors
    wanted = (needs[0], *needs[4:9])  # without a producer, the last five are numbers or None
    _, *window, transposed, _ = ctx.geometry  # stride, dilation, padding and groups

    # dgrad and wgrad would each repack a channels-first gradient, so do that once for both.
    repack = any(wanted) and needs[1] and dy is not None and dy.stride(1) != 1 and ctx.weight_shape[1] > 1
    repack = repack and not dy.is_meta and target_for(dy) is not None
    # If nothing else needs a pass over dy, wgrad may make the bias's gradient on its way.
    is_first_order = not torch.is_grad_enabled()
    sums_dy = is_first_order and needs[1] and needs[2] and not (ctx.activation or repack or transposed)
    dz, dbias, dresidual = through_epilogue(ctx, y_or_z, grads, 1, repack, sums=not sums_dy)

    dweight = None
    if needs[1] and dz is not None:
        operands, kernel = (dz, x) if transposed else (x, dz), tuple(ctx.weight_shape[2:])
        channels_last = prefers_channels_last(ctx.weight_shape, ctx.weight_strides)
        arguments = *operands, ctx.alpha, kernel, *window, channels_last
        if sums_dy:
            dweight, dbias = convolution_wgrad_as(*arguments, ctx.weight_dtype, True)
        elif is_first_order and ctx.weight_dtype != dz.dtype:
            dweight, _ = convolution_wgrad_as(*arguments, ctx.weight_dtype, False)
        else:
            dweight = convolution_wgrad(*arguments)

    dx = skip
    others: list[Maybe] = [None] * 5
    saved = Saved(*ctx.producer, *of_producer) if of_producer else None
    if saved and dz is not None and is_first_order:
        dx, *others = dgrad_with_dact(dz, weight, skip, *window, not transposed, wanted, *saved)
    elif any(wanted):  # with gradients on, the same steps run as separate ops, which have derivatives
        if dz is not None:
            dgrad = ctx.geometry._replace(sizes=tuple(ctx.input_shape[2:]), transposed=not transposed)
            dx = _bare_conv(dz, weight, ctx.alpha, dgrad, skip)
        if saved and dx is not None:
            dx, *others = producer_backward(dx, saved, wanted)
    return dx, dweight, dbias, dresidual, *others


class ConvolutionNorm(Operator):
    """activation(frozen batch norm of (convolution + bias) + residual), and the activation's argument. No gradient.

    Without a `mean` and a `var`, the norm only multiplies by `gamma` and adds `beta`.
    """

    schema = (
        "convolution_norm(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, Tensor? gamma, Tensor? beta, "
        f"Tensor? mean, Tensor? var, float eps, str? activation, float slope, bool keep_preactivation, {_GEOMETRY}) "
        "-> (Tensor, Tensor?)"
    )
    flops = staticmethod(_flops)

    @staticmethod
    def outputs(input: Tensor, weight: Tensor, *arguments: Any) -> tuple[Any, ...]:
        y = _empty_result(input, weight, Geometry(*arguments[10:]))
        return epilogue_outputs(y, 1, EpilogueArguments(keep_preactivation=arguments[9]))[:2]

    @staticmethod
    def kernels(target: Target, results: Any, input: Tensor, weight: Tensor, *arguments: Any) -> None:
        """y may be a slice of a larger tensor."""
        bias, residual, gamma, beta, mean, var, eps, activation, slope = arguments[:9]
        geometry = Geometry(*arguments[10:])
        window = geometry.stride, geometry.dilation, geometry.before
        norm = None if gamma is None and mean is None else (gamma, beta, mean, var)
        operands = kernels.Operands(input, weight, window, geometry.transposed)
        layer = kernels.NormAct(activation, slope, norm, eps)
        kernels.convolve_normalized(target, results[0], operands, bias, residual, layer, results[1])

    @staticmethod
    def reference(input: Tensor, weight: Tensor, *arguments: Any) -> tuple[Any, ...]:
        bias, residual, gamma, beta, mean, var, eps, activation, slope = arguments[:9]
        z = widened(reference.convolve(input, weight, bias, *EpilogueArguments(), *arguments[10:])[0]).movedim(1, -1)
        z = z if mean is None else (z - mean) * (widened(var) + eps).rsqrt()
        z = (z if gamma is None else z * gamma).movedim(-1, 1)
        y, z, _ = finish(z, 1, beta, *EpilogueArguments(residual, activation=activation, slope=slope))
        return y, z.clone()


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
    def flops(x: Ints, dy: Ints, alpha: float, kernel: Ints, *window: Any, out_shape: Ints) -> int:
        """By PyTorch's own formula, so that the two counts agree even where it overlooks groups."""
        stride, dilation, before, groups, _ = window
        arguments = dy, x, out_shape, None, stride, before, dilation, False, [0], groups, [False, True, False]
        return flop_registry[torch.ops.aten.convolution_backward](*arguments, out_val=(None, out_shape, None))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.alpha, ctx.window = inputs[2], inputs[4:8]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        (x, dy), (weight,) = ctx.saved_tensors, grads
        dx = ddy = None
        if ctx.needs_input_grad[0]:
            dx = _bare_conv(dy, weight, ctx.alpha, (tuple(x.shape[2:]), *ctx.window, True, is_channels_last(x)))
        if ctx.needs_input_grad[1]:
            ddy = _bare_conv(x, weight, ctx.alpha, (tuple(dy.shape[2:]), *ctx.window, False, is_channels_last(dy)))
        return dx, ddy, *[None] * 7


class ConvolutionWgradAs(Operator):
    """`ConvolutionWgrad`, written from the float32 sums straight in the dtype of a weight that autocast has cast.

    With `sums_dy` it gives the bias's gradient too. It has no derivative.
    """

    schema = ConvolutionWgrad.schema.replace("_wgrad(", "_wgrad_as(").replace(
        ") -> Tensor", ", ScalarType dtype, bool sums_dy) -> (Tensor, Tensor?)"
    )

    @staticmethod
    def outputs(x: Tensor, dy: Tensor, alpha: float, kernel: Ints, *rest: Any) -> tuple[Tensor, Maybe]:
        groups, channels_last, dtype, sums_dy = rest[-4:]
        dweight = empty(x, (dy.shape[1], x.shape[1] // groups, *kernel), channels_last, dtype)
        return dweight, dy.new_empty((dy.shape[1],)) if sums_dy else None

    @staticmethod
    def kernels(target: Target, results: Any, *arguments: Any) -> None:
        kernels.wgrad(target, results[0], *arguments, dbias=results[1])

    @staticmethod
    def reference(x: Tensor, dy: Tensor, *arguments: Any) -> tuple[Tensor, Maybe]:
        dbias = widened(dy).sum((0, *range(2, dy.ndim))) if arguments[-1] else None
        return reference.wgrad(x, dy, *arguments[:-2]), dbias

    @staticmethod
    def flops(*arguments: Any, out_shape: Any) -> int:
        return ConvolutionWgrad.flops(*arguments[:-2], out_shape=out_shape[0])


class Border(Operator):
    """Pad the spatial axes in a `mode` other than zeros or, if `fold`, add such padding back onto its originals.

    The op and the class keep the name under which saved programs know them.
    """

    schema = "border(Tensor input, int[] before, int[] after, str mode, bool fold, bool channels_last) -> Tensor"
    kernels = staticmethod(pad_kernels.pad)
    reference = staticmethod(reference.pad)

    @staticmethod
    def outputs(input: Tensor, before: Ints, after: Ints, mode: str, fold: bool, channels_last: bool) -> Tensor:
        sizes = (size + (-a - b if fold else a + b) for size, a, b in zip(input.shape[2:], before, after, strict=True))
        return empty(input, (*input.shape[:2], *sizes), channels_last)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.reverse = (*inputs[1:4], not inputs[4], is_channels_last(inputs[0]))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return pad(grads[0], *ctx.reverse), *[None] * 5


convolution = register(Convolution)
convolution_group_stats = register(ConvolutionGroupStats)
convolution_norm = register(ConvolutionNorm)
convolution_wgrad = register(ConvolutionWgrad)
convolution_wgrad_as = register(ConvolutionWgradAs)
pad = register(Border)


def run_convolution(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """`Convolution`; or with one argument more, `ConvolutionGroupStats`."""
    return convolution(*arguments) if len(arguments) == 17 else convolution_group_stats(*arguments)
