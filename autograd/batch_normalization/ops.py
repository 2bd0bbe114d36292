"""The batch norm ops."""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd import second_derivatives as second
from tritonops.autograd.common.arguments import empty_like, empty_stats
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names, eager_function, save, saved
from tritonops.autograd.epilogue import derivative_follows_from_y, empty_parameter_gradient, given
from tritonops.codegen.epilogues import for_kernels
from tritonops.kernels.arguments import Maybe, NormArguments
from tritonops.kernels.common.relu_mask import can_mask
from tritonops.kernels.norm.batch.backward import normalize_backward
from tritonops.kernels.norm.batch.columns import NormKind, Parameters
from tritonops.kernels.norm.batch.forward import normalize
from tritonops.kernels.norm.batch.running_stats import Running, move_running
from tritonops.reference import batch_normalization as reference
from tritonops.runtime import Target, poisoned, target_for
from tritonops.runtime.routes import is_plain_call, is_recorded

AS_RELEASED = {"slope": "negative_slope"}  # in the norms' schemas
_FORMS = {shift: NormKind(shift=shift) for shift in (False, True)}


def _normalize(target: Target, y: Tensor, measured: Maybe, norm: NormArguments, **extras: Any) -> None:
    options = norm.eps, for_kernels(norm.activation), measured is not None
    normalize(
        target,
        _FORMS[norm.shift],
        y,
        norm.input,
        norm.residual,
        norm.parameters(measured),
        *options,
        **extras,
        gate=norm.gate,
    )


class Shortcut(NamedTuple):
    """A second batch norm in training, which the residual is yet to go through. Without `stats` there is none."""

    gamma: Annotated[Maybe, "Tensor? shortcut_gamma=None"] = None
    beta: Annotated[Maybe, "Tensor? shortcut_beta=None"] = None
    stats: Annotated[Maybe, "Tensor? shortcut_stats=None"] = None

    def norm(self, input: Tensor, eps: float) -> NormArguments:
        return NormArguments(input, self.gamma, self.beta, None, self.stats, None, None, eps)

    def parameters(self) -> Parameters | None:
        return None if self.stats is None else (self.gamma, self.beta, self.stats, self.stats)


NO_SHORTCUT = Shortcut()


class Update(NamedTuple):
    """Running statistics, and how they move towards those of a batch of `values` values a channel."""

    running_mean: Annotated[Tensor, "Tensor(a!) {}"]
    running_var: Annotated[Tensor, "Tensor(b!) {}"]
    momentum: float
    values: Annotated[int, "SymInt count"]
    unbiased: bool

    @property
    def correction(self) -> float:
        return self.values / (self.values - 1) if self.unbiased else 1.0

    def running(self, batches: Maybe) -> Running:
        return Running(self.running_mean, self.running_var, self.momentum, self.correction, batches)


class BatchNormOp(Operator, name="batch_norm", renamed=AS_RELEASED):
    """activation(gate × normalized input + residual), and the batch's statistics if it had to measure them.

    It normalizes by the frozen `mean` and `var` if they are given, else by the batch's `stats` if those are.
    """

    norm: NormArguments
    takes_slice = True

    def outputs(self) -> tuple[Tensor, Maybe]:
        x, measures = self.norm.input, self.norm.stats is None and self.norm.mean is None
        return empty_like(x), empty_stats(x, x.shape[1]) if measures else None

    def kernels(self, target: Target, results: Any) -> None:
        y, measured = results
        _normalize(target, y, measured, self.norm)

    def reference(self) -> Any:
        return reference.batch_norm(self.norm)

    def setup_context(self, ctx: Any, output: Any) -> None:
        norm, (y, measured) = self.norm, output
        if measured is not None:
            ctx.mark_non_differentiable(measured)
        # The activation's argument is made again from the input. With a residual, y is the better one to read where
        # it will do, since the next layer keeps y anyway.
        reads = norm.residual is not None and norm.activation.name is not None
        reads_y = reads and derivative_follows_from_y(norm.activation)
        residual, stats = norm.residual if reads and not reads_y else None, norm.stats if measured is None else measured
        ctx.set_materialize_grads(False)
        save(ctx, norm._replace(residual=residual, stats=stats), y if reads_y else None)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Maybe, _: Any) -> Gradients:
        if "mean" in needs or "var" in needs:
            raise RuntimeError("batch_norm: there is no gradient for running_mean or running_var; detach them")
        if grad is None:
            return {}
        norm, y = saved(ctx)
        return BatchNormBackwardOp(grad, norm, y, needs).gradients()


class BatchNormBackwardOp(second.Restated, name="batch_norm_backward"):
    """The `wanted` gradients of the input, the weight, the bias, the residual and the activation's parameter."""

    grad: Tensor
    norm: NormArguments
    output: Maybe
    wanted: Names
    constant = "stats", "mean", "var", "output"

    def outputs(self) -> tuple[Maybe, Maybe, Maybe, Maybe, Maybe]:
        x, weight, bias, wanted = self.norm.input, self.norm.weight, self.norm.bias, self.wanted
        return (
            empty_like(x) if "input" in wanted else None,
            torch.empty_like(weight) if "weight" in wanted and weight is not None else None,
            torch.empty_like(bias) if "bias" in wanted and bias is not None else None,
            empty_like(x) if "residual" in wanted else None,
            empty_parameter_gradient(self.norm.activation, "parameter" in wanted),
        )

    def kernels(self, target: Target, results: Any) -> None:
        (dx, dweight, dbias, dresidual, dparameter), norm, y = results, self.norm, self.output
        gradients = (dx, dresidual, dbias, None, dweight) if norm.fix_gamma else (dx, dresidual, dbias, dweight, None)
        operands = self.grad, norm.input, norm.parameters(), norm.eps, for_kernels(norm.activation)
        kept, frozen = norm.residual if y is None else y, norm.mean is not None
        normalize_backward(
            target, _FORMS[norm.shift], gradients, *operands, kept, y is not None, frozen, given(dparameter), norm.gate
        )

    def reference(self) -> Any:
        return reference.batch_norm_backward(self.grad, self.norm, self.output, "input" in self.wanted)

    def restated(self) -> Any:
        return second.batch_norm_backward(self.grad, self.norm, self.output)

    @staticmethod
    def named(results: Any) -> Gradients:
        return dict(zip(_DIFFERENTIABLE, results, strict=True))

    def gradients(self) -> Gradients:
        """Run the op. Without an activation the residual's gradient is `grad` itself, and costs nothing."""
        if "residual" in self.wanted and self.norm.activation.name is None:
            wanted = tuple(name for name in self.wanted if name != "residual")
            others = BatchNormBackwardOp(self.grad, self.norm, self.output, wanted).gradients()
            return others | {"residual": self.grad}
        return {} if set(self.wanted).isdisjoint(_DIFFERENTIABLE) else self.named(self.run())


_DIFFERENTIABLE = "input", "weight", "bias", "residual", "parameter"


class UpdateRunningStatsOp(Operator, name="update_running_stats"):
    """Moves the running statistics, and adds one to `batches`."""

    update: Update
    stats: Annotated[Any, "Tensor {}"]
    batches: Annotated[Maybe, "Tensor(c!)? {}=None"] = None

    def outputs(self) -> None:
        return None

    def kernels(self, target: Target, results: None) -> None:
        move_running(self.update.running(self.batches), self.stats)

    def reference(self) -> None:
        update = self.update
        reference.move_running(update.running_mean, update.running_var, update.momentum, update.correction, self.stats)
        if self.batches is not None:
            self.batches.add_(1)


class _BatchNormAndUpdateOp(Operator, name="batch_norm_and_update", renamed=AS_RELEASED):
    """Batch norm in training, whose last launch also moves the running statistics and adds one to `batches`.

    It fills `measured` if there are no `stats`, and `relu_mask` with a bit for each result that is not ≤ 0.
    """

    norm: NormArguments
    update: Update
    batches: Annotated[Maybe, "Tensor(c!)? {}"]
    measured: Annotated[Maybe, "Tensor(d!)? {}"]
    relu_mask: Annotated[Maybe, "Tensor(e!)? {}=None"]
    shortcut: Shortcut
    takes_slice = True

    def outputs(self) -> Tensor:
        return empty_like(self.norm.input)

    def kernels(self, target: Target, y: Tensor) -> None:
        running, shortcut = self.update.running(self.batches), self.shortcut.parameters()
        _normalize(target, y, self.measured, self.norm, running=running, relu_mask=self.relu_mask, shortcut=shortcut)

    def reference(self) -> Tensor:
        norm = self.norm
        if self.shortcut.stats is not None and norm.residual is not None:
            norm = norm._replace(residual=reference.batch_norm(self.shortcut.norm(norm.residual, norm.eps))[0])
        y, stats = reference.batch_norm(norm)
        if (mask := self.relu_mask) is not None:
            mask.copy_((~(y.movedim(1, -1).reshape(-1, 8) <= 0) * 2 ** torch.arange(8, device=y.device)).sum(1))
        stats = norm.stats if self.measured is None else self.measured.copy_(stats)
        UpdateRunningStatsOp(self.update, stats, self.batches).reference()
        return y


def _normalize_and_update(ctx: Any, arguments: tuple[Any, ...], *_: Any) -> Any:
    norm, update, batches, relu_mask, shortcut = arguments
    measured = poisoned(empty_stats(norm.input, norm.input.shape[1])) if norm.stats is None else None
    results = _BatchNormAndUpdateOp(norm, update, batches, measured, relu_mask, shortcut).run(), measured
    BatchNormOp(norm).setup_context(ctx, results)
    return results


# PyTorch gives no derivative to an op that writes to an argument, so this lends it that of `BatchNormOp`.
_updating = eager_function("_UpdatingBatchNorm", _DIFFERENTIABLE, _normalize_and_update, BatchNormOp.backward)


def _is_cpu_inference(norm: NormArguments) -> bool:
    """Whether the reference's result will do as it is. At batch 1, conforming it is much of the time."""
    x = norm.input
    if norm.mean is None or torch.is_grad_enabled() or not is_plain_call(norm) or target_for(x) is not None:
        return False
    dense = x.is_contiguous(memory_format=torch.channels_last) or x.is_contiguous()
    return dense and x.dtype == torch.float32 and x.numel() > 0


def empty_relu_mask(norm: NormArguments, update: Update | None) -> Maybe:
    """Allocate a mask for `run_batch_norm` to fill, if it can and if backward would otherwise read y."""
    x, reads_y = norm.input, norm.activation.name == "relu" and norm.residual is not None
    if reads_y and update is not None and not is_recorded() and can_mask(x):
        return x.new_empty(x.numel() // 8, dtype=torch.uint8)
    return None


def left_to_count(batches: Maybe, update: Update | None, x: Tensor) -> Maybe:
    """Return the counter if the kernel that makes this `update` can add one to it. Otherwise add that now."""
    if batches is None or (update is not None and batches.device == x.device):
        return batches
    batches.add_(1)
    return None


def run_batch_norm(
    norm: NormArguments,
    update: Update | None,
    batches: Maybe = None,
    relu_mask: Maybe = None,
    shortcut: Shortcut = NO_SHORTCUT,
) -> tuple[Tensor, Maybe]:
    """Return the result, and the batch's statistics if it normalizes by them. It also adds one to `batches`.

    A `shortcut` needs an `update`, and gradients off.
    """
    in_one = update is not None and not is_recorded()
    batches = left_to_count(batches, update if in_one else None, norm.input)
    if _is_cpu_inference(norm):
        return reference.batch_norm(norm)[0], None
    if in_one:
        operands = norm.input, norm.weight, norm.bias, norm.residual, norm.activation.parameter
        y, measured = _updating((norm, update, batches, relu_mask, shortcut), *operands)
    else:
        y, measured = BatchNormOp(norm).run()
        if update is not None:
            UpdateRunningStatsOp(update, measured if norm.stats is None else norm.stats.detach()).run()
    return y, measured if norm.stats is None else norm.stats
