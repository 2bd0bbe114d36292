"""Batch, group or instance norm followed by PReLU, as one op each way. `groups` is 0 for batch norm in training."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritonops.autograd import second_derivatives as second
from tritonops.autograd.common.arguments import Maybe, dtype_under_autocast, empty, empty_stats, is_channels_last
from tritonops.autograd.common.operator import Operator, register
from tritonops.kernels.norm.batch.backward import normalize_backward
from tritonops.kernels.norm.batch.columns import Form
from tritonops.kernels.norm.batch.forward import normalize
from tritonops.reference import normalization as reference
from tritonops.runtime import Target

_OPERANDS = "Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor slopes"


def suits_norm(input: Tensor, slopes: Tensor) -> bool:
    """Whether PReLU by these slopes keeps the input's dtype. If it raises or casts, `prelu` must do it."""
    fits = input.numel() > 0 and slopes.ndim <= 1 and slopes.numel() in (1, input.shape[1])
    return (
        fits
        and slopes.device == input.device
        and input.dtype == dtype_under_autocast(input) == dtype_under_autocast(slopes)
    )


def _form(input: Tensor, slopes: Tensor, groups: int) -> Form:
    step = slopes.stride(0) if slopes.numel() > 1 else 0
    return Form(input.shape[1] // groups if groups else 0, "leaky_relu", slope_step=step)


class NormPrelu(Operator):
    """prelu(normalized input + residual), and the input's statistics unless they are given as `stats`."""

    schema = (
        f"norm_prelu({_OPERANDS}, Tensor? stats, SymInt groups, float eps, bool channels_last) -> (Tensor, Tensor?)"
    )
    reference = staticmethod(reference.norm_prelu)

    @staticmethod
    def outputs(input: Tensor, *arguments: Any) -> tuple[Tensor, Maybe]:
        stats, groups, _, channels_last = arguments[4:]
        measured = empty_stats(input, input.shape[0] * groups if groups else input.shape[1]) if stats is None else None
        return empty(input, input.shape, channels_last), measured

    @staticmethod
    def kernels(target: Target, results: Any, input: Tensor, *arguments: Any) -> None:
        (y, measured), (weight, bias, residual, slopes, stats, groups, eps, _) = results, arguments
        parameters = (weight, bias, *[measured if stats is None else stats] * 2)
        form = _form(input, slopes, groups)
        normalize(target, form, y, input, residual, parameters, eps, measure=stats is None, slopes=slopes)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        stats, ctx.groups, ctx.eps = inputs[5:8]
        if stats is None:
            ctx.mark_non_differentiable(stats := output[1])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[:5], stats)

    @staticmethod
    def backward(ctx: Any, grad: Maybe, _: Any) -> Any:
        if grad is None:
            return (None,) * 9
        (*operands, stats), wanted = ctx.saved_tensors, ctx.needs_input_grad[:5]
        if torch.is_grad_enabled():
            return *second.norm_prelu_backward(grad, operands, ctx.groups, ctx.eps, wanted), *[None] * 4
        return *_backward(grad, *operands, stats, ctx.groups, ctx.eps, wanted), *[None] * 4


class _NormPreluBackward(Operator):
    schema = (
        f"norm_prelu_backward(Tensor grad, {_OPERANDS}, Tensor stats, SymInt groups, float eps, bool[] wanted) "
        "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)"
    )
    reference = staticmethod(reference.norm_prelu_backward)

    @staticmethod
    def outputs(grad: Tensor, *arguments: Any) -> tuple[Maybe, ...]:
        layout = is_channels_last(arguments[0])
        pairs = zip(arguments[:5], arguments[-1], strict=True)
        return tuple(empty(like, like.shape, layout) if wanted else None for like, wanted in pairs)

    @staticmethod
    def kernels(target: Target, results: Any, grad: Tensor, *arguments: Any) -> None:
        dx, dweight, dbias, dresidual, dslopes = results
        input, weight, bias, residual, slopes, stats, groups, eps, _ = arguments
        form, gradients = _form(input, slopes, groups), (dx, dresidual, dbias, dweight, None)
        parameters = weight, bias, stats, stats
        normalize_backward(
            target, form, gradients, grad, input, parameters, eps, saved=residual, slopes=(slopes, dslopes)
        )


norm_prelu = register(NormPrelu)
_backward = register(_NormPreluBackward)
