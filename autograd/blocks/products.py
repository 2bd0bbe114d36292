"""Runs a block that has a convolution or a linear layer, by the route that `plan.py` chooses."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tritonops.autograd.batch_normalization.arguments import Norm
from tritonops.autograd.blocks.by_algebra import run_by_algebra, takes_algebra
from tritonops.autograd.blocks.chains import ConvolutionChainOp, for_pixels, run_with_chain, suits_any_kernel
from tritonops.autograd.blocks.deferred import finished
from tritonops.autograd.blocks.plan import (
    ConvBlockPlan,
    LinearLayer,
    Tail,
    can_infer,
    fits,
    is_on_kernels,
    plan_conv_block,
    reads_as_it_is,
    skips_cast,
)
from tritonops.autograd.blocks.tail import run_tail
from tritonops.autograd.common.arguments import FLOAT_DTYPES, checked_activation, dtype_under_autocast
from tritonops.autograd.common.weights import prepared
from tritonops.autograd.convolution.arguments import ConvCall, ConvLayer, checked
from tritonops.autograd.convolution.chained import ChainedConvolution
from tritonops.autograd.convolution.ops import ConvolutionGroupStatsOp, ConvolutionNormOp, ConvolutionOp, FrozenNorm
from tritonops.autograd.convolution.producer import Producer, Shared, as_pixels, as_rows
from tritonops.autograd.convolution.stem import checked_stem
from tritonops.autograd.matmuls import linear
from tritonops.autograd.scaling import Scaling, folded
from tritonops.kernels.arguments import Epilogue
from tritonops.runtime.routes import is_recorded


def conv_block(input: Any, conv: ConvLayer, tail: Tail, channels_last: bool) -> tuple[Any, Tensor]:
    """Return the block's result, and the input for its other users."""
    producer = input if isinstance(input, Producer) and reads_as_it_is(conv, input) else None
    x = producer.y if producer else finished(input, Shared)
    if isinstance(x, Shared):
        return conv_block(x.y, conv, tail._replace(return_input=False), channels_last)[0], x.z
    own = None  # stands for the input in the block's own chain, until the convolution has handed that on
    if tail.chain and any(operand is input for operand in tail.chain.operands):
        own = x.detach().requires_grad_() if producer else x
        tail = tail._replace(chain=tail.chain.with_operand(input, own), return_input=True)
    tail, call = _scaling_as_norm(x, conv, tail), checked_call(x, conv, channels_last, may_copy=producer is None)
    if takes_algebra(call, conv.weight, tail, producer):
        y, again = run_by_algebra(call, conv.weight, tail, producer)
        return y, again if call.input is x else x

    plan, stats = plan_conv_block(x, conv, call, tail, producer is not None), None
    if plan.route == "inference":
        layer = _inference_op(call, tail)
        y = run_with_chain(layer, tail.chain, None, tail.defer_backward)[0] if tail.chain else layer.run()[0]
    elif plan.route == "plain":
        y, _, stats = _convolution_op(call, tail, plan).run()
    else:
        chained = _chained_convolution(conv, call, tail, plan, producer, channels_last)
        if tail.chain and plan.finishes:
            layer = chained.unfolded or ConvolutionNormOp(chained.conv, FrozenNorm())
            handed_on = own if plan.hands_on_input else None
            y, again = run_with_chain(layer, tail.chain, chained, tail.defer_backward, handed_on)
        else:
            y, stats, again = chained.run()
        if plan.hands_on_input:
            x, tail = again, tail._replace(chain=tail.chain and tail.chain.with_operand(own, again))

    y = call.as_asked(y)
    if isinstance(tail.norm, Scaling):
        y = run_tail(tail.norm.applied(y, conv.weight.ndim - 2), None, tail._replace(norm=None))
    elif not plan.finishes:
        y = run_tail(y, stats, tail._replace(norm=None) if plan.route == "folded" else tail)
    return y if tail.norm_groups is None else (y, stats), x


def _convolution_op(call: ConvCall, tail: Tail, plan: ConvBlockPlan) -> ConvolutionOp:
    """Return the convolution with as much of the tail as its epilogue does, but for a norm or a chain."""
    if not plan.finishes:
        return call.op("conv", Epilogue(return_stats=plan.measures))
    op = call.op("conv", Epilogue(None, tail.residual, activation=tail.activation))
    if plan.norm_groups:
        return ConvolutionGroupStatsOp(op.input, op.weight, op.epilogue, op.geometry, plan.norm_groups)
    return op


def _chained_convolution(
    conv: ConvLayer, call: ConvCall, tail: Tail, plan: ConvBlockPlan, producer: Producer | None, channels_last: bool
) -> ChainedConvolution:
    unfolded = None
    if plan.route == "folded":
        unfolded = ConvolutionNormOp(_convolution_op(call, tail, plan), _frozen(tail.norm))
        weight, bias = folded(conv.weight, conv.bias, int(conv.transposed), call.input.dtype, tail.norm)
        conv = conv._replace(weight=weight, bias=bias)
        call = call._replace(weight=_prepared_filter(conv, channels_last), bias=bias)
    op, trained = _convolution_op(call, tail, plan), call.weight
    if skips_cast(conv, call):
        trained, op.weight = conv.weight, call.weight.detach()
    return ChainedConvolution(op, trained, producer, plan.defers, unfolded)


def as_one_op(x: Tensor, conv: ConvLayer, tail: Tail, channels_last: bool) -> Any:
    """Return a block as one op without a backward, for a kernel that does more besides. None if it is no such op."""
    tail, call = _scaling_as_norm(x, conv, tail), checked_call(x, conv, channels_last)
    if not (can_infer(call, tail) and fits(tail.residual, call.shape, call.input)):
        return None
    if tail.chain is None:
        return _inference_op(call, tail)
    is_usual = suits_any_kernel(tail.chain, call.shape, call.input)
    return ConvolutionChainOp.of(_inference_op(call, tail), tail.chain, keeps_z=False) if is_usual else None


def _scaling_as_norm(x: Tensor, conv: ConvLayer, tail: Tail) -> Tail:
    """Make a frozen norm of a `Scaling`, where our kernels can store its result in the convolution's dtype."""
    if not isinstance(tail.norm, Scaling) or is_recorded() or x.ndim != conv.weight.ndim or not is_on_kernels(x):
        return tail
    dtype = dtype_under_autocast(x)
    return tail._replace(norm=tail.norm.as_norm(dtype)) if tail.norm.result_dtype(dtype) == dtype else tail


def _prepared_filter(conv: ConvLayer, channels_last: bool) -> Tensor:
    """Cast the filter. Its layout decides the result's, so it changes only where that is channels-last anyway."""
    return prepared(conv.weight, channels_last and conv.groups == 1)


def checked_call(input: Tensor, conv: ConvLayer, channels_last: bool, may_copy: bool = False) -> ConvCall:
    """With `may_copy`, a stem gets a padded copy of its input."""
    cast = conv._replace(weight=_prepared_filter(conv, channels_last), bias=prepared(conv.bias))
    stem = checked_stem(input, cast, channels_last) if may_copy else None
    return stem or checked("conv_transpose" if conv.transposed else "conv", None, input, cast, channels_last)


def _frozen(norm: Norm) -> FrozenNorm:
    return FrozenNorm(norm.weight, norm.bias, norm.running_mean, norm.running_var, float(norm.eps))


def _inference_op(call: ConvCall, tail: Tail) -> ConvolutionNormOp:
    activation = checked_activation("conv", tail.activation, call.input, call.shape[1])
    conv = ConvolutionOp(
        call.input, call.weight, Epilogue(call.bias, tail.residual, 1.0, 1.0, activation), call.geometry
    )
    return ConvolutionNormOp(conv, _frozen(tail.norm) if tail.norm else FrozenNorm())


def linear_as_conv(input: Any, product: LinearLayer, tail: Tail) -> Any:
    rows: Any
    pixels: Any
    if isinstance(input, Producer):
        rows, pixels = input.rows, input._replace(rows=None)
    else:
        rows, pixels = tuple(input.shape[:-1]), as_pixels(input)
    if chain := tail.chain:
        tail = tail._replace(chain=for_pixels(chain, rows, len(pixels.y if isinstance(input, Producer) else pixels)))
        if tail.chain is None:
            return chain.applied(linear_as_conv(input, product, tail._replace(defer_backward=False)))
    if tail.residual is not None:
        tail = tail._replace(residual=as_pixels(tail.residual))
    y, _ = conv_block(pixels, ConvLayer(product.weight.unsqueeze(-1), product.bias), tail, True)
    return y._replace(rows=rows) if isinstance(y, Producer) else as_rows(y, rows)


def linear_block(input: Tensor, product: LinearLayer, tail: Tail) -> Tensor:
    if tail.chain:
        return tail.chain.applied(linear_block(input, product, Tail(tail.norm, tail.residual)))
    (weight, bias), norm, residual, activation = map(prepared, product), tail.norm, tail.residual, tail.activation
    tail = Tail(norm, residual, activation, defer_norm=tail.defer_norm)  # its result is never a `Producer`
    if isinstance(norm, Scaling):
        return run_tail(norm.applied(linear(input, weight, bias), 0), None, tail._replace(norm=None))
    is_cast = input.dtype != dtype_under_autocast(input)
    usual = input.dtype in FLOAT_DTYPES and weight.ndim == 2 and (bias is None or bias.ndim == 1)
    adds = usual and (residual is None or not is_cast) and fits(residual, (*input.shape[:-1], weight.shape[0]), input)
    if adds and norm is None:
        return linear(
            input, weight, bias, residual=residual, activation=activation.name, negative_slope=activation.slope
        )
    # Batch norm's channels are axis 1, and a linear layer's the last.
    if usual and norm and norm.training and input.ndim == 2 and input.shape[0] and weight.shape[0]:
        y, stats = linear(input, weight, bias, return_stats=True)
        return run_tail(y, stats, tail)
    return run_tail(linear(input, weight, bias), None, tail)
