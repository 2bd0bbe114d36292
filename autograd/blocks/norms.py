"""A norm with no product before it, whose backward is fused with that of its neighbours. The flags are `block`'s.

In a pre-activation network, a convolution makes x, and x goes both to a norm and past it. Backward then takes one pass:
the next convolution's dgrad has made the norm's sums, and the pass that makes dx adds the gradient that went past, and
sums the result for the bias of the convolution before.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.batch_normalization.arguments import check_channel_vectors
from tritonops.autograd.batch_normalization.ops import BatchNormBackwardOp
from tritonops.autograd.blocks.deferred import finished
from tritonops.autograd.blocks.plan import fuses_backward
from tritonops.autograd.common.arguments import empty_like, is_channels_last, needs_gradient
from tritonops.autograd.common.records import Gradients, Names, eager_function, save, saved
from tritonops.autograd.common.slots import slot
from tritonops.autograd.convolution.norm_producer import KeptNorm
from tritonops.autograd.convolution.producer import Producer, ProducerInputs, Saved
from tritonops.autograd.elementwise import add
from tritonops.autograd.epilogue import given
from tritonops.autograd.normalization import (
    checked_group_norm,
    checked_instance_norm,
    group_norm,
    instance_norm_in_layout,
    normalize_groups,
)
from tritonops.autograd.normalization.ops import GroupNormOp, group_norm_gradients
from tritonops.codegen.epilogues import for_kernels
from tritonops.kernels.arguments import IDENTITY, Activation, Maybe, NormArguments
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.kernels.norm.batch.backward import OfInput, normalize_backward
from tritonops.kernels.norm.batch.columns import NormKind
from tritonops.kernels.norm.batch.from_sums import backward_from_sums
from tritonops.runtime import Target, poisoned, target_for
from tritonops.runtime.routes import is_plain_call

FEWEST_PIXELS = 256  # of an image, for a dgrad to sum it. A smaller one is a single launch that works from cache.
_OF_NORM = "weight", "bias", "parameter"


class Source(NamedTuple):
    """A norm's input x, and what takes its gradient: x itself, or a convolution's stand-in for it and its bias."""

    x: Tensor
    input: Maybe
    bias: Maybe = None

    @staticmethod
    def of(input: Any) -> Source | None:
        """Return None unless the backward of a norm of this tensor or `Producer` can be fused."""
        if isinstance(input, Producer):
            kept, (z, _, bias, *_) = input.saved, input.inputs
            is_bias = isinstance(kept, Saved) and not (kept.has_norm or kept.activation.name or input.rows)
            source = Source(input.y, z, bias) if is_bias else None
        else:
            source = Source(input, input) if isinstance(input, Tensor) else None
        return source if source and is_plain_call(source) and fuses_backward(source.x) else None


def link_norm(
    source: Source, kept: KeptNorm, run: Callable[[], tuple[Tensor, Maybe]], defers: bool
) -> tuple[Any, Tensor]:
    """Return the result of the norm that `run` computes with its statistics, and x for its other users."""
    norm = kept.norm
    tensors = source.input, source.bias, norm.weight, norm.bias, norm.activation.parameter
    if not needs_gradient(*tensors):
        return run()[0], source.x
    y, x, stats, *slots = _linked((kept, run, defers and norm.mean is None), *tensors)
    x = x if needs_gradient(source.input, source.bias) else source.x
    if not slots:
        return y, x
    inputs = ProducerInputs(y, norm.weight, norm.bias, activation_parameter=norm.activation.parameter)
    return Producer(y.detach(), (*inputs, *slots), kept._replace(norm=norm._replace(stats=stats))), x


def _forward(ctx: Any, arguments: tuple[KeptNorm, Any, bool], *_: Any) -> tuple[Maybe, ...]:
    (norm, group), run, defers = arguments
    y, stats = run()
    # A producer's y has no history. As a result it gets one, for second derivatives.
    x, stats = norm.input.view_as(norm.input), None if stats is None else stats.detach()
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*given(stats))
    save(ctx, KeptNorm(norm._replace(input=x, stats=stats), group))
    if not defers or y.dtype != x.dtype:
        return y, x, stats
    sums = slot(x, (2, 1, x.shape[1] * (len(x) if group else 1)), accumulator_dtype(x.dtype))
    return y, x, stats, slot(y, y.shape), sums


def _backward(
    ctx: Any, needs: Names, dy: Maybe, skip: Maybe, _: None, behind: Maybe = None, sums: Maybe = None
) -> Gradients:
    """`behind` is a gradient that a dgrad has taken behind the activation, and summed. It adds to what dy gives."""
    wants_dx = "input" in needs or "source_bias" in needs
    grads: Gradients = {"input": skip if wants_dx else None}
    # Without either gradient, the saved tensors may be freed or updated by now.
    kept: Any = None if dy is None and behind is None else saved(ctx)[0]
    if behind is not None:
        grads = _backward_on_kernels(target_for(behind), kept, needs, behind, sums, grads["input"])  # type: ignore[arg-type]
    if dy is not None:
        skip = grads["input"]
        if not torch.is_grad_enabled() and is_plain_call((dy, skip)) and (target := target_for(dy)):
            return _backward_on_kernels(target, kept, needs, dy, None, skip)
        grads = _backward_by_ops(kept, ("input",) * wants_dx + tuple(filter(_OF_NORM.__contains__, needs)), dy)
        if skip is not None:
            grads["input"] = add(grads["input"], skip)  # type: ignore[arg-type]
    if "source_bias" in needs and "source_bias" not in grads and (dx := grads["input"]) is not None:
        grads["source_bias"] = Saved(IDENTITY, y=dx).backward(("beta",), dx)["beta"]
    return grads


def _backward_by_ops(kept: KeptNorm, wanted: Names, grad: Tensor) -> Gradients:
    norm, group = kept
    if group:
        op = GroupNormOp(*norm[:3], norm.input.shape[1] // group, norm.eps, norm.activation, False)
        return group_norm_gradients(grad, op, norm.stats, wanted)
    grads = BatchNormBackwardOp(grad, norm, None, wanted).gradients()
    return {name: grads.get(name) for name in wanted}


def _backward_on_kernels(
    target: Target, kept: KeptNorm, needs: Names, grad: Tensor, sums: Maybe, skip: Maybe
) -> Gradients:
    """With `sums`, `grad` is behind the activation already, and the norm's parameters have their gradients."""
    (norm, group), x = kept, kept.norm.input
    dx = poisoned(empty_like(x)) if "input" in needs or "source_bias" in needs else None
    of_input = OfInput(skip, poisoned(x.new_empty(x.shape[1])) if "source_bias" in needs else None)
    operands, grads = (grad, x, norm.parameters(), norm.eps), {"input": dx, "source_bias": of_input.dbias}
    if sums is not None:
        count = math.prod(x.shape[2:]) * (group or len(x))
        backward_from_sums(
            target, (dx, None, None), *operands, sums.contiguous(), count, of_input=of_input, group=group
        )
        return grads
    dgamma, dbeta, dparameter = vectors = kept.empty_gradients(*(name in needs for name in _OF_NORM))
    results, activation = (dx, None, dbeta, dgamma, None), for_kernels(norm.activation)
    options: Any = {"frozen": norm.mean is not None, "dvectors": given(dparameter), "of_input": of_input}
    normalize_backward(target, NormKind(group), results, *operands, activation, **options)
    return grads | dict(zip(_OF_NORM, vectors, strict=True))


_linked = eager_function("_LinkedNorm", ("input", "source_bias", *_OF_NORM), _forward, _backward)


def group_norm_block(
    input: Any,
    num_groups: int,
    weight: Maybe,
    bias: Maybe,
    eps: float,
    activation: str | None,
    slope: float | Tensor,
    *,
    stats: Maybe = None,
    out_dtype: torch.dtype | None = None,
    defer_backward: bool = False,
    return_input: bool = False,
    any_layout: bool = False,
) -> Any:
    """Run a group norm, or with no groups an instance norm that keeps its layout. `input` may be a `Producer`.

    With `any_layout`, a group norm of one spatial axis keeps its layout too.
    """
    if not (isinstance(input, Producer) and Source.of(input)):
        input = finished(input)
    if (source := Source.of(input)) is None and not any_layout:
        if num_groups:
            options: Any = {"activation": activation, "negative_slope": slope, "stats": stats, "out_dtype": out_dtype}
            y = group_norm(input, num_groups, weight, bias, eps, **options)
        else:
            y = instance_norm_in_layout(input, weight, bias, eps, activation, slope, stats)
        return (y, input) if return_input else y
    x, fused = source.x if source else input, Activation(activation, slope)
    if num_groups:
        op = checked_group_norm(x, num_groups, weight, bias, eps, fused, out_dtype)
        op.channels_last |= any_layout and is_channels_last(x)
    else:
        check_channel_vectors("instance_norm", x, weight=weight, bias=bias)
        op = checked_instance_norm(x, weight, bias, eps, fused, is_channels_last(x))
    if source is None:
        y = normalize_groups(op, stats)[0]
        return (y, x) if return_input else y
    norm = NormArguments(x, op.weight, op.bias, None, None, None, None, op.eps, op.activation)
    defers = defer_backward and math.prod(x.shape[2:]) >= FEWEST_PIXELS
    y, again = link_norm(source, KeptNorm(norm, x.shape[1] // op.groups), lambda: normalize_groups(op, stats), defers)
    return (y, again) if return_input else y
