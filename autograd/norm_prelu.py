"""Batch, group or instance norm followed by PReLU, as one op each way. `groups` is 0 for batch norm in training."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd import second_derivatives as second
from tritonops.autograd.common.arguments import dtype_under_autocast, empty, empty_stats, is_channels_last
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names, save, saved
from tritonops.kernels.arguments import Maybe, SymInt
from tritonops.kernels.norm.batch.backward import normalize_backward
from tritonops.kernels.norm.batch.columns import Form
from tritonops.kernels.norm.batch.forward import normalize
from tritonops.reference import normalization as reference
from tritonops.runtime import Target


def suits_norm(input: Tensor, slopes: Tensor) -> bool:
    """Whether PReLU by these slopes keeps the input's dtype. If it raises or casts, `prelu` must do it."""
    fits = input.numel() > 0 and slopes.ndim <= 1 and slopes.numel() in (1, input.shape[1])
    return (
        fits
        and slopes.device == input.device
        and input.dtype == dtype_under_autocast(input) == dtype_under_autocast(slopes)
    )


class PreluOperands(NamedTuple):
    """The tensors of prelu(normalized input + residual) that get gradients."""

    input: Tensor
    weight: Maybe
    bias: Maybe
    residual: Maybe
    slopes: Tensor

    def form(self, groups: int) -> Form:
        step = self.slopes.stride(0) if self.slopes.numel() > 1 else 0
        return Form(self.input.shape[1] // groups if groups else 0, "leaky_relu", slope_step=step)


class NormPreluOp(Operator, name="norm_prelu"):
    """prelu(normalized input + residual), and the input's statistics unless they are given as `stats`."""

    operands: PreluOperands
    stats: Maybe
    groups: SymInt
    eps: float
    channels_last: bool

    def outputs(self) -> tuple[Tensor, Maybe]:
        x = self.operands.input
        sets = x.shape[0] * self.groups if self.groups else x.shape[1]
        return empty(x, x.shape, self.channels_last), empty_stats(x, sets) if self.stats is None else None

    def kernels(self, target: Target, results: Any) -> None:
        (y, measured), (x, weight, bias, residual, slopes) = results, self.operands
        form, stats = self.operands.form(self.groups), measured if self.stats is None else self.stats
        parameters = weight, bias, stats, stats
        normalize(target, form, y, x, residual, parameters, self.eps, measure=self.stats is None, slopes=slopes)

    def reference(self) -> Any:
        return reference.norm_prelu(*self.operands, self.groups, self.eps)

    def setup_context(self, ctx: Any, output: Any) -> None:
        (_, measured), ctx.groups, ctx.eps = output, self.groups, self.eps
        if measured is not None:
            ctx.mark_non_differentiable(measured)
        ctx.set_materialize_grads(False)
        save(ctx, self.operands, self.stats if measured is None else measured)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Maybe, _: Any) -> Gradients:
        if grad is None:
            return {}
        (operands, stats), wanted = saved(ctx), tuple(name for name in needs if name != "stats")
        if torch.is_grad_enabled():
            return second.norm_prelu_backward(grad, operands._asdict(), ctx.groups, ctx.eps, wanted)
        results = _NormPreluBackwardOp(grad, operands, stats, ctx.groups, ctx.eps, wanted).run()
        return dict(zip(PreluOperands._fields, results, strict=True))


class _NormPreluBackwardOp(Operator, name="norm_prelu_backward"):
    grad: Tensor
    operands: PreluOperands
    stats: Tensor
    groups: SymInt
    eps: float
    wanted: Names

    def outputs(self) -> tuple[Maybe, Maybe, Maybe, Maybe, Maybe]:
        layout, pairs = is_channels_last(self.operands.input), self.operands._asdict().items()
        return tuple(empty(t, t.shape, layout) if name in self.wanted else None for name, t in pairs)  # type: ignore[return-value]

    def kernels(self, target: Target, results: Any) -> None:
        (dx, dweight, dbias, dresidual, dslopes), (x, weight, bias, residual, slopes) = results, self.operands
        form, gradients = self.operands.form(self.groups), (dx, dresidual, dbias, dweight, None)
        operands = self.grad, x, (weight, bias, self.stats, self.stats)
        normalize_backward(target, form, gradients, *operands, self.eps, saved=residual, slopes=(slopes, dslopes))

    def reference(self) -> Any:
        return reference.norm_prelu_backward(self.grad, self.operands, self.stats, self.groups, self.eps)
