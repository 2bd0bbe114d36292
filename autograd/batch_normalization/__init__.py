"""Batch norm, with a fused residual and activation."""

from __future__ import annotations

import torch
from torch import Tensor

from tritonops.autograd.batch_normalization.arguments import Norm, NormExtras, batch_norm_arguments
from tritonops.autograd.batch_normalization.ops import run_batch_norm
from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import autocast
from tritonops.autograd.common.exporting import exported_as
from tritonops.kernels.arguments import Activation, Maybe
from tritonops.replay.stage import Stage, stage_for_repeated
from tritonops.runtime import modes
from tritonops.runtime.routes import PLAIN_TYPES, is_recorded


@exported_as(exporting.batch_norm)
def _normalize(op: str, input: Tensor, norm: Norm, extras: NormExtras, fix_gamma: bool) -> Tensor:
    if isinstance(input, Tensor) and input.ndim == 1 and not len(input):  # to PyTorch, no samples of no channels
        return _normalize(op, input.view(0, 0), norm, extras._replace(residual=None, stats=None), fix_gamma).view(0)
    if stage := _stage_of(op, input, norm, extras, fix_gamma):
        return stage((input,), *norm.vectors)
    y, _ = run_batch_norm(*batch_norm_arguments(op, input, norm, extras, fix_gamma))
    return autocast(y)[0] if extras.activation.is_prelu else y


def _stage_of(op: str, input: Tensor, norm: Norm, extras: NormExtras, fix_gamma: bool) -> Stage | None:
    """Return a stage that replays the launches of a plain call in training that keeps coming, which saves host time."""
    if is_recorded() or type(input) not in PLAIN_TYPES or not (input.is_cuda or modes.modes):
        return None
    options, (residual, activation, stats) = (norm.training, norm.momentum, norm.eps, norm.unbiased), extras
    is_plain = norm.training is True and residual is None and stats is None and activation.name in (None, "relu")
    has_numbers = type(norm.momentum) is type(norm.eps) is type(activation.slope) is float
    if not (is_plain and has_numbers and input.requires_grad and torch.is_grad_enabled()):
        return None

    def function(input: Tensor, mean: Maybe, var: Maybe, weight: Maybe, bias: Maybe) -> Tensor:
        given = Norm(mean, var, weight, bias, *options)
        return run_batch_norm(*batch_norm_arguments(op, input, given, extras, fix_gamma))[0]

    return stage_for_repeated((op, input.shape, options, activation, fix_gamma), function)


def batch_norm(
    input: Tensor,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe = None,
    bias: Maybe = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float | Tensor = 0.01,
    residual: Maybe = None,
    stats: Maybe = None,
    fix_gamma: bool = False,
    unbiased_running_var: bool = True,
) -> Tensor:
    """Normalize each channel over the batch, and compute `activation(norm(input) + residual)` in the same op.

    It adds the keywords from `activation` on to `torch.nn.functional.batch_norm`. Channels-last input gives a
    channels-last result, at rank 3 too.

    A vector of the wrong length, or a training batch with one value for each channel, raises before the running
    statistics change. An empty batch leaves them as they are. If they change between a forward in evaluation mode and
    its backward, the backward raises. :doc:`ops` counts the launches and the passes over the tensor.

    Args:
        input: A floating-point tensor of shape `(N, C, ...)`.
        running_mean, running_var: Vectors of C elements, which training updates in place and evaluation normalizes by.
            In training both may be `None`.
        weight, bias: Vectors of C elements that scale and shift the normalized input. These and the running statistics
            may be float32 beside a half-precision input.
        training: Whether to normalize by the statistics of this batch.
        momentum: The share that this batch gets in the updated running statistics.
        eps: The number that is added to the variance before its square root is taken.
        activation, negative_slope: An activation and its parameter, as in :func:`conv`.
        residual: A tensor of the input's dtype that broadcasts to the input's shape.
        stats: The mean and biased variance of `input`, of shape `(2, C)`, from the `return_stats` of :func:`conv` or
            :func:`linear`. Training then skips its own pass to measure them, and the gradient still accounts for their
            dependence on `input`. Evaluation ignores them.
        fix_gamma: Whether to take `weight` as 1. The tensor is left as it is, and its gradient is zero.
        unbiased_running_var: If false, the biased variance is averaged into `running_var`, as in ONNX.

    Example:
        >>> x = torch.tensor([[1.0], [3.0]])
        >>> tritonops.batch_norm(x, None, None, training=True, eps=1e-12, activation="relu")
        tensor([[0.],
                [1.]])
    """
    norm = Norm(running_mean, running_var, weight, bias, training, momentum, eps, unbiased_running_var)
    extras = NormExtras(residual, Activation(activation, negative_slope), stats)
    return _normalize("batch_norm", input, norm, extras, fix_gamma)


def shift_batch_norm(
    input: Tensor,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe = None,
    bias: Maybe = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float | Tensor = 0.01,
    residual: Maybe = None,
    fix_gamma: bool = False,
    unbiased_running_var: bool = True,
) -> Tensor:
    """Compute a batch norm for binary networks, in which every multiplication is by a power of two.

    Let `p(v) = sign(v) × 2 ** round(log2(abs(v)))` and `c = input − mean`. The variance is taken as
    `var = mean(c × p(c))`, and the running variance follows that. The norm is
    `c × p(1 / sqrt(var + eps)) × p(weight) + bias`.

    Gradients take the derivative of `p` as 1, and there is no second derivative. Training makes one more pass over the
    tensor than :func:`batch_norm` does.

    Args:
        input, running_mean, running_var, weight, bias, training, momentum, eps: As in :func:`batch_norm`.
        activation, negative_slope, residual, fix_gamma, unbiased_running_var: As in :func:`batch_norm`.

    Example:
        >>> tritonops.shift_batch_norm(torch.tensor([[0.0], [6.0]]), None, None, training=True)
        tensor([[-0.7500],
                [ 0.7500]])
    """
    norm = Norm(running_mean, running_var, weight, bias, training, momentum, eps, unbiased_running_var)
    extras = NormExtras(residual, Activation(activation, negative_slope))
    return _normalize("shift_batch_norm", input, norm, extras, fix_gamma)
