"""The batch norm ops."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd import second_derivatives as second
from tritonops.autograd.activations import prelu
from tritonops.autograd.common.arguments import Maybe, empty_like, empty_stats, is_channels_last
from tritonops.autograd.common.operator import Operator, is_plain_call, is_recorded, register
from tritonops.autograd.epilogue import derivative_follows_from_y
from tritonops.autograd.norm_prelu import norm_prelu, suits_norm
from tritonops.kernels.common.relu_mask import can_mask
from tritonops.kernels.norm.batch.backward import normalize_backward
from tritonops.kernels.norm.batch.columns import Form, Parameters
from tritonops.kernels.norm.batch.forward import normalize
from tritonops.kernels.norm.batch.running import Running, move_running
from tritonops.reference import batch_normalization as reference
from tritonops.runtime import Target, poisoned, target_for

_AFFINE = "Tensor input, Tensor? weight, Tensor? bias, Tensor? residual"
_STATISTICS = "Tensor? stats, Tensor? mean, Tensor? var"
_OPTIONS = "float eps, str? activation, float negative_slope, bool fix_gamma, bool shift"


class NormArguments(NamedTuple):
    """Those of `BatchNorm`."""

    input: Tensor
    weight: Maybe
    bias: Maybe
    residual: Maybe
    stats: Any
    mean: Any
    var: Any
    eps: float
    activation: str | None
    slope: float
    fix_gamma: bool
    shift: bool

    def parameters(self, stats: Maybe) -> Parameters:
        return norm_parameters(None if self.fix_gamma else self.weight, self.bias, stats, self.mean, self.var)


class Update(NamedTuple):
    """Running statistics, and how they move towards those of a batch of `count` values a channel."""

    mean: Tensor
    var: Tensor
    momentum: float
    count: int  # type: ignore[assignment]
    unbiased: bool

    def running(self, batches: Maybe = None) -> Running:
        correction = self.count / (self.count - 1) if self.unbiased else 1.0
        return Running(self.mean, self.var, self.momentum, correction, batches)


def norm_parameters(gamma: Maybe, beta: Maybe, stats: Any, mean: Any, var: Any) -> Parameters:
    return (gamma, beta, stats, stats) if mean is None else (gamma, beta, mean, var)


@functools.cache
def _form(activation: str | None, shift: bool) -> Form:
    return Form(0, activation, shift)


def _normalize(target: Target, y: Tensor, measured: Maybe, norm: NormArguments, **extras: Any) -> None:
    form, parameters = _form(norm.activation, norm.shift), norm.parameters(norm.stats if measured is None else measured)
    options = norm.eps, norm.slope, measured is not None
    normalize(target, form, y, norm.input, norm.residual, parameters, *options, **extras)


class BatchNorm(Operator):
    """activation(normalized input + residual), and the batch's statistics if it had to measure them.

    It normalizes by the frozen `mean` and `var` if they are given, else by the batch's `stats` if those are.
    """

    schema = f"batch_norm({_AFFINE}, {_STATISTICS}, {_OPTIONS}) -> (Tensor, Tensor?)"

    @staticmethod
    def outputs(input: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, stats: Maybe, mean: Maybe, *_: Any) -> Any:
        return empty_like(input), empty_stats(input, input.shape[1]) if stats is None and mean is None else None

    @staticmethod
    def kernels(target: Target, results: Any, *args: Any) -> None:
        _normalize(target, results[0], results[1], NormArguments(*args))

    @staticmethod
    def reference(*args: Any) -> Any:
        input, weight, bias, residual, stats, mean, var, eps, activation, slope, fix_gamma, shift = args
        mean_var = (mean, var) if mean is not None else None if stats is None else tuple(stats)
        weight = None if fix_gamma else weight
        return reference.batch_norm(input, weight, bias, residual, mean_var, eps, activation, slope, shift)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        input, weight, bias, residual, stats, mean, var, _, activation, slope = inputs[:10]
        y, measured = output
        if measured is not None:
            ctx.mark_non_differentiable(measured)
            stats = measured
        # The activation's argument is made again from the input. With a residual, y is the better one to read where
        # it will do, since the next layer keeps y anyway.
        if residual is None or activation is None:
            residual = y = None
        elif derivative_follows_from_y(activation, slope):
            residual = None
        else:
            y = None
        ctx.set_materialize_grads(False)
        ctx.options = inputs[7:]
        ctx.save_for_backward(input, weight, bias, residual, y, stats, mean, var)

    @staticmethod
    def backward(ctx: Any, grad: Maybe, _: Any) -> Any:
        if True in ctx.needs_input_grad[5:7]:
            raise RuntimeError("batch_norm: there is no gradient for running_mean or running_var; detach them")
        if grad is None:
            return (None,) * 12
        return *batch_norm_backward(grad, *ctx.saved_tensors, *ctx.options, ctx.needs_input_grad[:4]), *(None,) * 8


class BatchNormBackward(second.Restated):
    """The `wanted` gradients of the input, the weight, the bias and the residual."""

    schema = (
        f"batch_norm_backward(Tensor grad, {_AFFINE}, Tensor? output, {_STATISTICS}, {_OPTIONS}, bool[] wanted) "
        "-> (Tensor?, Tensor?, Tensor?, Tensor?)"
    )
    restated, varying = staticmethod(second.batch_norm_backward), 5

    @staticmethod
    def outputs(grad: Tensor, input: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Any:
        wanted = rest[-1]
        return (
            empty_like(input) if wanted[0] else None,
            torch.empty_like(weight) if wanted[1] else None,
            torch.empty_like(bias) if wanted[2] else None,
            empty_like(input) if wanted[3] else None,
        )

    @staticmethod
    def kernels(target: Target, results: Any, *args: Any) -> None:
        grad, input, weight, bias, residual, y, stats, mean, var, eps, activation, slope, fix_gamma, shift, _ = args
        dx, dweight, dbias, dresidual = results
        gradients = (dx, dresidual, dbias, None, dweight) if fix_gamma else (dx, dresidual, dbias, dweight, None)
        parameters = norm_parameters(None if fix_gamma else weight, bias, stats, mean, var)
        form, kept, frozen = _form(activation, shift), residual if y is None else y, mean is not None
        normalize_backward(target, form, gradients, grad, input, parameters, eps, slope, kept, y is not None, frozen)

    @staticmethod
    def reference(*args: Any) -> Any:
        grad, input, weight, bias, residual, y, stats, mean, var, eps, activation, slope, fix_gamma, shift, wanted = (
            args
        )
        frozen = mean is not None
        mean_var, weight = (mean, var) if frozen else tuple(stats), None if fix_gamma else weight
        dx, dweight, dbias, dresidual = reference.batch_norm_backward(
            grad, input, weight, bias, residual, y, mean_var, eps, activation, slope, shift, frozen, wanted[0]
        )
        return dx, torch.zeros_like(dweight) if fix_gamma else dweight, dbias, dresidual


def batch_norm_backward(grad: Tensor, *args: Any) -> tuple[Maybe, ...]:
    """`BatchNormBackward`. Without an activation the residual's gradient is `grad` itself, and costs nothing."""
    *operands, activation, slope, fix_gamma, shift, (*others, wants_residual) = args
    wanted = (*others, wants_residual and activation is not None)
    grads = _backward(grad, *operands, activation, slope, fix_gamma, shift, wanted) if True in wanted else (None,) * 4
    return (*grads[:3], grad) if wants_residual and activation is None else grads


class _UpdateRunningStats(Operator):
    schema = (
        "update_running_stats(Tensor(a!) running_mean, Tensor(b!) running_var, float momentum, SymInt count, "
        "bool unbiased, Tensor stats, Tensor(c!)? batches=None) -> ()"
    )

    @staticmethod
    def outputs(*_: Any) -> None:
        return None

    @staticmethod
    def kernels(target: Target, results: None, *args: Any) -> None:
        move_running(Update(*args[:5]).running(*args[6:]), args[5])

    @staticmethod
    def reference(*args: Any) -> None:
        reference.move_running(*Update(*args[:5]).running()[:4], args[5])
        if (batches := (*args, None)[6]) is not None:
            batches.add_(1)


class _UpdateExtras(NamedTuple):
    """The last arguments of `_BatchNormAndUpdate`. The dispatcher leaves out those that have their defaults."""

    batches: Maybe
    measured: Maybe
    relu_mask: Maybe = None
    shortcut_gamma: Maybe = None
    shortcut_beta: Maybe = None
    shortcut_stats: Maybe = None


class _BatchNormAndUpdate(Operator):
    """`BatchNorm` in training, whose last launch also moves the running statistics and adds one to `batches`.

    It fills `measured` if there are no `stats`, and `relu_mask` with a bit for each result that is not ≤ 0. PyTorch
    gives no derivative to an op that writes to an argument. With the last three, the residual is normalized too.
    """

    schema = (
        f"batch_norm_and_update({_AFFINE}, {_STATISTICS}, {_OPTIONS}, Tensor(a!) running_mean, Tensor(b!) running_var, "
        "float momentum, SymInt count, bool unbiased, Tensor(c!)? batches, Tensor(d!)? measured, "
        "Tensor(e!)? relu_mask=None, Tensor? shortcut_gamma=None, Tensor? shortcut_beta=None, "
        "Tensor? shortcut_stats=None) -> Tensor"
    )

    @staticmethod
    def outputs(input: Tensor, *_: Any) -> Tensor:
        return empty_like(input)

    @staticmethod
    def kernels(target: Target, y: Tensor, *args: Any) -> None:
        norm, update, extras = NormArguments(*args[:12]), Update(*args[12:17]), _UpdateExtras(*args[17:])
        stats = extras.shortcut_stats
        shortcut = None if stats is None else (extras.shortcut_gamma, extras.shortcut_beta, stats, stats)
        running = update.running(extras.batches)
        _normalize(target, y, extras.measured, norm, running=running, relu_mask=extras.relu_mask, shortcut=shortcut)

    @staticmethod
    def reference(*args: Any) -> Tensor:
        norm, update, extras = NormArguments(*args[:12]), Update(*args[12:17]), _UpdateExtras(*args[17:])
        if extras.shortcut_stats is not None:
            operands = extras.shortcut_gamma, extras.shortcut_beta, None, extras.shortcut_stats, None, None
            shortcut, _ = BatchNorm.reference(norm.residual, *operands, norm.eps, None, 0.0, False, False)
            norm = norm._replace(residual=shortcut)
        y, stats = BatchNorm.reference(*norm)
        if (mask := extras.relu_mask) is not None:
            mask.copy_((~(y.movedim(1, -1).reshape(-1, 8) <= 0) * 2 ** torch.arange(8, device=y.device)).sum(1))
        stats = norm.stats if extras.measured is None else extras.measured.copy_(stats)
        _UpdateRunningStats.reference(*update, stats, extras.batches)
        return y


_forward = register(BatchNorm)
_backward = register(BatchNormBackward)
update_running_stats = register(_UpdateRunningStats)
_forward_and_update = register(_BatchNormAndUpdate)


class _UpdatingBatchNorm(torch.autograd.Function):
    """Gives `_BatchNormAndUpdate` the derivative of `BatchNorm`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        norm, update, batches, *extras = inputs[-1]
        measured = poisoned(empty_stats(norm.input, norm.input.shape[1])) if norm.stats is None else None
        results = _forward_and_update(*norm, *update, batches, measured, *extras), measured
        BatchNorm.setup_context(ctx, norm, results)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Maybe, _: Any) -> Any:
        return BatchNorm.backward(ctx, grad, None)[:5]


# `Function.apply` only prepares for transforms, and `is_recorded` has ruled those out.
_apply = super(torch.autograd.Function, _UpdatingBatchNorm).apply


def _is_cpu_inference(norm: NormArguments) -> bool:
    """Whether the reference's result will do as it is. At batch 1, conforming it is much of the time."""
    x = norm.input
    if norm.mean is None or torch.is_grad_enabled() or not is_plain_call(norm) or target_for(x) is not None:
        return False
    dense = x.is_contiguous(memory_format=torch.channels_last) or x.is_contiguous()
    return dense and x.dtype == torch.float32 and x.numel() > 0


def empty_relu_mask(norm: NormArguments, update: Update | None) -> Maybe:
    """For `run_batch_norm` to fill, if it can and if backward would otherwise read y."""
    x, reads_y = norm.input, norm.activation == "relu" and norm.residual is not None
    if reads_y and update is not None and not is_recorded() and can_mask(x):
        return x.new_empty(x.numel() // 8, dtype=torch.uint8)
    return None


def run_batch_norm(
    norm: NormArguments,
    update: Update | None,
    batches: Maybe = None,
    relu_mask: Maybe = None,
    shortcut: tuple[Maybe, ...] = (),
) -> tuple[Tensor, Maybe]:
    """The result, and the batch's statistics if it normalizes by them. It also adds one to `batches`.

    `shortcut` is the gamma, beta and statistics that normalize the residual. It needs an `update`, and gradients off.
    """
    in_one = update is not None and not is_recorded()
    if batches is not None and not (in_one and batches.device == norm.input.device):
        batches.add_(1)
        batches = None
    if _is_cpu_inference(norm):
        return BatchNorm.reference(*norm)[0], None
    y, measured = _apply(*norm[:4], (norm, update, batches, relu_mask, *shortcut)) if in_one else _forward(*norm)
    if update is not None and not in_one:
        update_running_stats(*update, measured if norm.stats is None else norm.stats.detach())
    return y, measured if norm.stats is None else norm.stats


def run_with_prelu(norm: NormArguments, update: Update | None, slopes: Tensor, batches: Maybe = None) -> Tensor:
    """`run_batch_norm` without an activation, and then PReLU."""
    if norm.mean is not None or norm.fix_gamma or norm.shift or not suits_norm(norm.input, slopes):
        return prelu(run_batch_norm(norm, update, batches)[0], slopes)
    y, measured = norm_prelu(*norm[:4], slopes, norm.stats, 0, norm.eps, is_channels_last(norm.input))
    if batches is not None:
        batches.add_(1)
    if update is not None:
        update_running_stats(*update, measured if norm.stats is None else norm.stats.detach())
    return y
