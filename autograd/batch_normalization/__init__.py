"""Batch norm, with a fused residual and activation."""

from __future__ import annotations

from torch import Tensor

from tritonops.autograd.batch_normalization.arguments import Norm, NormExtras, batch_norm_arguments
from tritonops.autograd.batch_normalization.ops import run_batch_norm, run_with_prelu
from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import Maybe
from tritonops.autograd.common.exporting import exported_as


@exported_as(exporting.batch_norm)
def _normalize(op: str, input: Tensor, norm: Norm, extras: NormExtras, fix_gamma: bool) -> Tensor:
    if isinstance(input, Tensor) and input.ndim == 1 and not len(input):  # to PyTorch, no samples of no channels
        return _normalize(op, input.view(0, 0), norm, extras._replace(residual=None, stats=None), fix_gamma).view(0)
    if extras.is_prelu:
        return run_with_prelu(*batch_norm_arguments(op, input, norm, extras.but_activation(), fix_gamma), extras.slope)
    return run_batch_norm(*batch_norm_arguments(op, input, norm, extras, fix_gamma))[0]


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
    """`torch.nn.functional.batch_norm` for (N, C) and any higher rank, as activation(norm(input) + residual).

    `stats` is the (2, C) mean and biased variance of `input`, from a convolution's or a linear layer's `return_stats`.
    It saves a pass in training, and the gradient is still the whole one. `fix_gamma` takes `weight` as 1 and gives it
    a zero gradient. `unbiased_running_var=False` averages the biased variance into `running_var`, as ONNX does.
    With a tensor as its `negative_slope`, "leaky_relu" is PReLU.

    >>> batch_norm(torch.tensor([[1.0], [3.0]]), None, None, training=True, eps=1e-12, activation="relu")
    tensor([[0.],
            [1.]])
    """
    norm = Norm(running_mean, running_var, weight, bias, training, momentum, eps, unbiased_running_var)
    return _normalize("batch_norm", input, norm, NormExtras(residual, activation, negative_slope, stats), fix_gamma)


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
    """`batch_norm` for binary networks, in which each multiplication is by p(v) = sign(v) × 2^round(log2 |v|).

    With c = input − mean, var = mean(c × p(c)) and the result is c × p(1 / sqrt(var + eps)) × p(weight) + bias.
    Gradients take the derivative of p as 1.
    """
    norm = Norm(running_mean, running_var, weight, bias, training, momentum, eps, unbiased_running_var)
    return _normalize("shift_batch_norm", input, norm, NormExtras(residual, activation, negative_slope), fix_gamma)
