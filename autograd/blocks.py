"""activation(norm(product(input)) + residual) in the fewest launches: what `ConvNormAct` and the fusion pass call.

A block means what its steps mean in PyTorch, one after the other. Sizes, dtypes and modes are known only at the call,
so that is where it decides how much it can fuse.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd import activations
from tritonops.autograd.batch_normalization.arguments import Norm, NormExtras, batch_norm_arguments, statistics_of_now
from tritonops.autograd.batch_normalization.ops import (
    NormArguments,
    empty_relu_mask,
    run_batch_norm,
    run_with_prelu,
    update_running_stats,
)
from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import (
    FLOAT_DTYPES,
    check_activation,
    dtype_under_autocast,
    empty,
    needs_gradient,
)
from tritonops.autograd.common.exporting import is_onnx_export
from tritonops.autograd.common.operator import is_plain_call, is_recorded
from tritonops.autograd.common.weights import prepared
from tritonops.autograd.convolution.arguments import ConvCall, ConvLayer, checked
from tritonops.autograd.convolution.chained import Unfolded, chained_convolution
from tritonops.autograd.convolution.ops import ConvolutionNorm, convolution_norm, run_convolution
from tritonops.autograd.convolution.producer import Producer, Saved, as_pixels, as_rows
from tritonops.autograd.elementwise import add
from tritonops.autograd.epilogue import EpilogueArguments, derivative_follows_from_y
from tritonops.autograd.fused import fuse
from tritonops.autograd.matmuls import linear
from tritonops.autograd.scaling import Affine, Scaling, folded, may_fold
from tritonops.autograd.shapes import cat
from tritonops.geometry import broadcasts_to
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.runtime import poisoned, spec_of, target_for

# Where a linear layer may run as a 1×1 convolution. In float32 the two have different switches for TF32.
LINEAR_AS_CONV_DTYPES = (torch.float16, torch.bfloat16, torch.float64)


class LinearLayer(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


class Branch(NamedTuple):
    """The arguments of a block without a residual."""

    input: Tensor
    product: ConvLayer
    norm: Norm | Scaling | None = None
    activation: str | None = None
    slope: float = 0.01


class _Tail(NamedTuple):
    """The steps of a block after its product."""

    norm: Any  # a `Norm`, a `Scaling` or None
    residual: Any
    activation: str | None
    slope: Any
    norm_groups: int | None = None
    defer_norm: bool = False


def block(
    input: Any,
    product: ConvLayer | LinearLayer | None = None,
    norm: Norm | Scaling | None = None,
    residual: Any = None,
    activation: str | None = None,
    slope: float = 0.01,
    *,
    channels_last: bool = False,
    defer_backward: bool = False,
    return_input: bool = False,
    defer_norm: bool = False,
    norm_groups: int | None = None,
) -> Any:
    """`residual` is anything that could be added. `channels_last` forces that layout on a convolution's result.
    After a norm in training, `slope` may be PReLU's tensor. After a product, `norm` may be a `Scaling`.

    Three flags fuse a block with the next. None suits a value that is written to, or whose own gradient is wanted.

    - `defer_backward`: the result may be a `Producer`, which only the `input` of a block with a product can take. That
      block's dgrad then applies this one's activation's derivative, and makes the sums for its norm or bias.
    - `return_input`: the result is `(result, input)`. Every other user of the input must take the second in its place.
      Their gradient is then added in dgrad's epilogue.
    - `defer_norm`: the result may be the `NormArguments` of a norm that is yet to be applied, which only the `residual`
      of a block can take. That block's norm then applies both in one pass.

    With `norm_groups`, a convolution's result is `(y, stats)`, for a group norm of y; 0 stands for an instance norm.
    `stats` is None where that norm had better measure them itself.
    """
    check_activation("block", activation)
    tail = _Tail(norm, residual, activation, slope, norm_groups, defer_norm)
    is_chained = (defer_backward or isinstance(input, Producer) or isinstance(norm, Scaling)) and not return_input
    if is_onnx_export():
        y = _exported_block(input, product, tail)
        result: Any = y if norm_groups is None else (y, None)
    elif isinstance(product, ConvLayer):
        result, input = _conv_block(input, product, tail, channels_last, defer_backward, return_input)
    elif product and is_chained and _can_run_as_conv(input, product, tail):
        result = _linear_as_conv(input, product, tail, defer_backward)
    else:
        input = input.result() if isinstance(input, Producer) else input
        result = _linear_block(input, product, tail) if product else _run_tail(input, None, tail, defer_backward)
    return (result, input) if return_input else result


def _exported_block(y: Tensor, product: ConvLayer | LinearLayer | None, tail: _Tail) -> Tensor:
    if isinstance(product, ConvLayer):
        y = exporting.convolve("conv", None, y, product)
    elif product is not None:
        y = torch.nn.functional.linear(y, *product)
    if isinstance(tail.norm, Scaling):
        y = tail.norm.applied(y, product.weight.ndim - 2)  # type: ignore[union-attr]
    elif isinstance(norm := tail.norm, Norm):
        y = torch.nn.functional.batch_norm(y, *norm[:5], norm.momentum or 0.0, norm.eps)
    return _run_tail(y, None, tail._replace(norm=None))


def _conv_block(
    input: Any, conv: ConvLayer, tail: _Tail, channels_last: bool, defer_backward: bool, return_input: bool
) -> tuple[Any, Tensor]:
    """The result, and the input for its other users."""
    producer = input if isinstance(input, Producer) and _reads_as_it_is(conv, input) else None
    if isinstance(input, Producer):
        input = input.y if producer else input.result()
    tail, unfolded = _scaling_as_norm(input, conv, tail), None
    if tail.norm and _folds_norm(input, conv, tail.norm, producer is not None or needs_gradient(tail.residual)):
        with torch.no_grad():
            unfolded = Unfolded(*_prepared(conv, channels_last)[:2], tail.norm)
        weight, bias = folded(conv.weight, conv.bias, int(conv.transposed), dtype_under_autocast(input), tail.norm)
        conv, tail = conv._replace(weight=weight, bias=bias), tail._replace(norm=None)
    call = _checked(input, conv, channels_last)
    fits = _fits(tail.residual, call.shape, call.input)
    if tail.norm and fits and producer is None and _can_infer(call, tail):
        return convolution_norm(*_inference_arguments(call, tail))[0], input

    in_epilogue, fuses = fits and tail.norm is None, call.is_batched and math.prod(call.shape) > 0
    if in_epilogue:
        arguments = call.arguments(
            "conv", EpilogueArguments(tail.residual, activation=tail.activation, slope=tail.slope)
        )
    else:
        measures = bool(tail.norm and tail.norm.training and fuses and _is_on_kernels(call.input))
        arguments = call.arguments("conv", EpilogueArguments(return_stats=measures))

    if in_epilogue and fuses and (groups := _groups_to_measure(call, tail.norm_groups)):
        arguments = *arguments, groups

    can_fuse = fuses and _fuses_backward(call.input)
    fuses = can_fuse and (defer_backward or return_input)
    defers = fuses and defer_backward and in_epilogue and bool(tail.activation or needs_gradient(call.bias))
    defers = defers and (producer is not None or needs_gradient(*arguments[:4]))
    # A cast or a padded copy puts another op between this convolution and its input.
    adds_skip = fuses and return_input and call.input is input and input.requires_grad
    # As an input of the same node, the weight gets its gradient straight in its own dtype and layout.
    skips_cast = can_fuse and call.weight is not conv.weight and needs_gradient(conv.weight)
    if producer or defers or adds_skip or skips_cast or unfolded:
        weight = conv.weight if skips_cast else call.weight
        arguments = (arguments[0], call.weight.detach(), *arguments[2:]) if skips_cast else arguments
        y, stats, x = chained_convolution(arguments, weight, producer, defers, unfolded)
        input = x if producer or adds_skip else input
    else:
        y, _, stats = run_convolution(arguments)
    if isinstance(tail.norm, Scaling):
        y, tail = tail.norm.applied(y, y.ndim - 2), tail._replace(norm=None)
    y = call.as_asked(y) if in_epilogue else _run_tail(call.as_asked(y), stats, tail, defer_backward)
    return y if tail.norm_groups is None else (y, stats), input


def _scaling_as_norm(x: Tensor, conv: ConvLayer, tail: _Tail) -> _Tail:
    """Make a frozen norm of a `Scaling`, where our kernels can store its result in the convolution's dtype."""
    if not isinstance(tail.norm, Scaling) or is_recorded() or x.ndim != conv.weight.ndim or not _is_on_kernels(x):
        return tail
    dtype = dtype_under_autocast(x)
    return tail._replace(norm=tail.norm.as_norm(dtype)) if tail.norm.result_dtype(dtype) == dtype else tail


def _groups_to_measure(call: ConvCall, groups: int | None) -> int:
    """0 for none. An instance norm of small images is one launch that measures from cache, and cannot be bettered."""
    channels = call.shape[1]
    if groups is None or is_recorded() or not _is_on_kernels(call.input) or channels % (groups := groups or channels):
        return 0
    return groups if groups < channels or math.prod(call.shape[2:]) >= 4096 else 0


def _prepared(conv: ConvLayer, channels_last: bool) -> ConvLayer:
    """A filter's layout would also decide the result's, so it changes only where that is channels-last anyway."""
    return conv._replace(weight=prepared(conv.weight, channels_last and conv.groups == 1), bias=prepared(conv.bias))


def _checked(input: Tensor, conv: ConvLayer, channels_last: bool) -> ConvCall:
    op = "conv_transpose" if conv.transposed else "conv"
    return checked(op, None, input, _prepared(conv, channels_last), channels_last)


def _reads_as_it_is(conv: ConvLayer, producer: Producer) -> bool:
    """Whether no cast, padded copy or change of shape lies between the two."""
    y, is_padded = producer.y, conv.padding_mode != "zeros"
    return not is_padded and producer.rows is None and y.ndim == conv.weight.ndim and y.dtype == dtype_under_autocast(y)


def _is_on_kernels(tensor: Tensor) -> bool:
    """A traced call is taken to be, since only PyTorch's own CPU ops gain nothing from fusion."""
    return not is_plain_call((tensor,)) or target_for(tensor) is not None


def _fuses_backward(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and not is_recorded() and _is_on_kernels(tensor) and tensor.numel() > 0


def _fits(residual: Any, shape: Sequence[int], like: Tensor) -> bool:
    """Whether adding it changes neither the shape nor the dtype."""
    if residual is None:
        return True
    if not isinstance(residual, Tensor) or (residual.dtype, residual.device) != (like.dtype, like.device):
        return False
    return broadcasts_to(residual.shape, shape)


def _can_infer(call: ConvCall, tail: _Tail) -> bool:
    """Whether `ConvolutionNorm` will do."""
    norm, x = tail.norm, call.input
    if (norm and norm.training) or is_recorded() or not (call.is_batched and _is_on_kernels(x)):
        return False
    if needs_gradient(x, call.weight, call.bias, tail.residual, *(norm or ())) or not math.prod(call.shape):
        return False
    return norm is None or _is_frozen(norm, call.shape[1], x.dtype, x.device)


def _is_frozen(norm: Norm | Scaling, channels: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether it has frozen statistics, and suits such an input. If it does not, `batch_norm` says what is wrong."""
    if isinstance(norm, Scaling):
        return False
    dtypes, vectors = (dtype, accumulator_dtype(dtype)), [vector for vector in norm[:4] if vector is not None]
    fit = all(vector.shape == (channels,) and vector.dtype in dtypes and vector.device == device for vector in vectors)
    has_statistics = norm.running_mean is not None and norm.running_var is not None
    return fit and not norm.training and (has_statistics or isinstance(norm, Affine)) and norm.eps >= 0


def _folds_norm(x: Tensor, conv: ConvLayer, norm: Norm, is_tracked: bool) -> bool:
    """For backward, a frozen norm costs least as part of the weight: nothing is stored for it, and no pass is made."""
    weight, bias = conv[:2]
    if norm.training or not _fuses_backward(x) or needs_gradient(*norm[:2]):
        return False
    if not (is_tracked or needs_gradient(x, weight, bias, *norm)) or (conv.transposed and conv.groups != 1):
        return False
    dtype, channels = dtype_under_autocast(x), weight.shape[int(conv.transposed)]
    fit = all(t is None or (dtype_under_autocast(t), t.device) == (dtype, x.device) for t in (weight, bias))
    fit = fit and x.ndim == weight.ndim and (bias is None or bias.shape == (channels,))
    is_large = x.numel() * channels >= weight.numel() * x.shape[1] if fit else False
    return fit and _is_frozen(norm, channels, dtype, x.device) and may_fold(weight, dtype, is_large)


def _inference_arguments(call: ConvCall, tail: _Tail) -> tuple[Any, ...]:
    norm = tail.norm or Norm(None, None)
    of_norm = norm.weight, norm.bias, norm.running_mean, norm.running_var, float(norm.eps)
    operands = call.input, call.weight, call.bias, tail.residual
    return *operands, *of_norm, tail.activation, float(tail.slope), False, *call.geometry


def joined(branches: Sequence[Branch | Tensor], channels_last: bool = False) -> Tensor:
    """`cat` along channels. Where no gradient is needed, each convolution writes straight into the result."""
    parts = [] if is_recorded() else [_checked(*b[:2], channels_last) if isinstance(b, Branch) else b for b in branches]
    tails = [_tail_of(branch) if isinstance(branch, Branch) else None for branch in branches]
    if not (parts and _can_join(parts, tails)):
        results = [
            block(*part[:3], None, *part[3:], channels_last=channels_last) if isinstance(part, Branch) else part
            for part in branches
        ]
        return cat(results, 1)
    first, widths = next(part for part in parts if isinstance(part, ConvCall)), [part.shape[1] for part in parts]
    y = poisoned(empty(first.input, (first.shape[0], sum(widths), *first.shape[2:]), first.geometry.channels_last))
    for part, tail, out in zip(parts, tails, y.split(widths, 1), strict=True):
        if isinstance(part, Tensor):
            cat([part], out=out)
        elif tail and (target := target_for(y)):
            ConvolutionNorm.kernels(target, (out, None), *_inference_arguments(part, tail))
    return y


def _tail_of(branch: Branch) -> _Tail:
    return _scaling_as_norm(branch.input, branch.product, _Tail(branch.norm, None, branch.activation, branch.slope))


def _can_join(parts: list[Any], tails: list[_Tail | None]) -> bool:
    """Whether there is a convolution, none needs a gradient, and the parts fit together as they are."""
    forms = []
    for part, tail in zip(parts, tails, strict=True):
        if tail:
            check_activation("block", tail.activation)
            if not (is_plain_call((*part[:3], *(tail.norm or ()))) and _can_infer(part, tail)):
                return False
        elif not isinstance(part, Tensor) or not is_plain_call((part,)) or needs_gradient(part):
            return False
        like = part.input if tail else part
        forms.append((len(part.shape), *part.shape[:1], *part.shape[2:], like.dtype, like.device))
    return any(tails) and all(form == forms[0] for form in forms)


def _can_run_as_conv(input: Any, product: LinearLayer, tail: _Tail) -> bool:
    """Whether a 1×1 convolution runs the same matmuls. Its backward and a scale can be fused, unlike a matmul's."""
    weight, bias = product
    if isinstance(input, Producer):
        x, rows, width = input.y, input.rows, input.y.shape[1:2]
    else:
        x, rows, width = input, tuple(input.shape[:-1]) if input.is_contiguous() else None, input.shape[-1:]
    gains = _is_on_kernels(x) and not is_recorded() if isinstance(tail.norm, Scaling) else _fuses_backward(x)
    if (
        isinstance(tail.norm, Norm)
        or not (rows and gains and x.numel())
        or not weight.is_contiguous()
        or not weight.numel()
    ):
        return False
    if weight.shape[1:] != width or any(size % 8 for size in weight.shape):
        return False
    if bias is not None and bias.shape != weight.shape[:1]:
        return False
    dtypes = {dtype_under_autocast(tensor) for tensor in (x, weight, bias) if tensor is not None}
    if tail.residual is not None:
        if getattr(tail.residual, "shape", None) != (*rows, weight.shape[0]):
            return False
        dtypes.add(tail.residual.dtype)
    return len(dtypes) == 1 and dtypes.issubset(LINEAR_AS_CONV_DTYPES)


def _linear_as_conv(input: Any, product: LinearLayer, tail: _Tail, defer_backward: bool) -> Any:
    rows: Any
    pixels: Any
    if isinstance(input, Producer):
        rows, pixels = input.rows, input._replace(rows=None)
    else:
        rows, pixels = tuple(input.shape[:-1]), as_pixels(input)
    if tail.residual is not None:
        tail = tail._replace(residual=as_pixels(tail.residual))
    y, _ = _conv_block(pixels, ConvLayer(product.weight.unsqueeze(-1), product.bias), tail, True, defer_backward, False)
    return y._replace(rows=rows) if isinstance(y, Producer) else as_rows(y, rows)


def _linear_block(input: Tensor, product: LinearLayer, tail: _Tail) -> Tensor:
    (weight, bias), (norm, residual, activation, slope) = map(prepared, product), tail[:4]
    if isinstance(norm, Scaling):
        return _run_tail(norm.applied(linear(input, weight, bias), 0), None, tail._replace(norm=None))
    is_cast = input.dtype != dtype_under_autocast(input)
    usual = input.dtype in FLOAT_DTYPES and weight.ndim == 2 and (bias is None or bias.ndim == 1)
    fits = usual and (residual is None or not is_cast) and _fits(residual, (*input.shape[:-1], weight.shape[0]), input)
    if fits and norm is None:
        return linear(input, weight, bias, residual=residual, activation=activation, negative_slope=slope)
    # Batch norm's channels are axis 1, and a linear layer's the last.
    if usual and norm and norm.training and input.ndim == 2 and input.shape[0] and weight.shape[0]:
        y, stats = linear(input, weight, bias, return_stats=True)
        return _run_tail(y, stats, tail)
    return _run_tail(linear(input, weight, bias), None, tail)


def _run_tail(y: Tensor, stats: Tensor | None, tail: _Tail, defer_backward: bool = False) -> Any:
    """The steps that no product's epilogue has done."""
    if isinstance(tail.residual, NormArguments):
        if defer_backward and tail.norm and _takes_shortcut(y, tail.norm, tail):
            return _run_norm(y, stats, tail.norm, tail._replace(residual=tail.residual.input), True, tail.residual)
        tail = tail._replace(residual=run_batch_norm(tail.residual, None)[0])
    norm, residual, activation, slope = tail[:4]
    if norm and _fits(residual, y.shape, y):
        return _run_norm(y, stats, norm, tail, defer_backward)
    if norm:
        y = _run_norm(y, stats, norm, _Tail(norm, None, None, 0.0), False)
    if residual is not None:
        y = add(y, residual)
    if activation == "leaky_relu":
        return activations.prelu(y, slope) if isinstance(slope, Tensor) else activations.leaky_relu(y, slope)
    return getattr(activations, activation, functools.partial(_activate, activation))(y) if activation else y


@fuse
def _activate(name: str, y: Tensor) -> Tensor:
    return getattr(torch.nn.functional, name)(y)


def _takes_shortcut(z: Tensor, norm: Norm, tail: _Tail) -> bool:
    """Whether the two norms are alike: on batches of one form, with one eps, and with every gradient wanted."""
    other: NormArguments = tail.residual
    pairs: Any = (z, other.input), (norm.weight, other.weight), (norm.bias, other.bias)
    is_alike = all(needs_gradient(a) and needs_gradient(b) and spec_of(a) == spec_of(b) for a, b in pairs)
    reads_y = tail.activation and type(tail.slope) is float and derivative_follows_from_y(tail.activation, tail.slope)
    return bool(is_alike and reads_y and norm.training and norm.running_mean is not None and norm.eps == other.eps)


def _run_norm(
    z: Tensor,
    stats: Tensor | None,
    norm: Norm,
    tail: _Tail,
    defer_backward: bool,
    shortcut: NormArguments | None = None,
) -> Any:
    """With a `shortcut`, the residual is that norm's input."""
    if isinstance(norm, Affine):
        norm = norm.with_statistics()
    elif not norm.training and needs_gradient(z, norm.weight, norm.bias, tail.residual):
        norm = statistics_of_now(norm)
    batches = norm.batches if norm.training else None
    if norm.momentum is None:
        norm = norm._replace(momentum=0.0 if batches is None else 1 / (float(batches) + 1))
    extras = NormExtras(tail.residual, tail.activation, tail.slope, stats)
    if extras.is_prelu:
        return run_with_prelu(
            *batch_norm_arguments("batch_norm", z, norm, extras.but_activation()), tail.slope, batches
        )
    call, update = batch_norm_arguments("batch_norm", z, norm, extras)
    if tail.defer_norm and update and stats is not None and _fuses_backward(z) and is_plain_call((z,)):
        update_running_stats(*update, stats, batches)
        return call
    of_shortcut = (shortcut.weight, shortcut.bias, shortcut.stats) if shortcut else (None, None, None)
    inputs = z, call.weight, call.bias, call.residual, *of_shortcut[:2]
    # With a residual, dgrad takes the activation's derivative only from y, which the next layer keeps anyway.
    reads_y = call.residual is not None and call.activation is not None
    defers = defer_backward and (not reads_y or derivative_follows_from_y(call.activation, call.slope))
    # With frozen statistics the norm's backward is one pass already, so only a residual's gradient is a gain.
    defers = defers and (norm.training or (reads_y and not needs_gradient(call.mean, call.var)))
    if not (defers and needs_gradient(*inputs) and _fuses_backward(z)):
        assert shortcut is None  # `_takes_shortcut` implies all of these
        return run_batch_norm(call, update, batches)[0]
    relu_mask = empty_relu_mask(call, update)
    with torch.no_grad():
        y, stats = run_batch_norm(call, update, batches, relu_mask, of_shortcut)
    tensors = z, y if reads_y else None, call.weight, call.bias, stats, call.mean, call.var, relu_mask
    shortcuts = (shortcut.input, *of_shortcut) if shortcut else ()
    return Producer(y, inputs, Saved(call.eps, call.activation, call.slope, *tensors, *shortcuts))
