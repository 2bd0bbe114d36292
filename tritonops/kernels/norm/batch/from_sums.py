"""The second half of batch norm's backward, where another kernel or other processes have made the two sums."""

from __future__ import annotations

from typing import Any

import torch

from tritonops.kernels.common.activations import NO_ACTIVATION, KernelActivation
from tritonops.kernels.common.partial_sums import add_parts
from tritonops.kernels.norm.batch.backward import sweep_plan
from tritonops.kernels.norm.batch.columns import NormKind, Parameters, strides_of
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, spec_of


@cached_plan
def _plan(target: Target, form: NormKind, grad: Spec, x: Spec, dx: Spec, strides: tuple[Any, ...]) -> Plan:
    view = form.view(grad=grad, x=x, saved=None, dx=dx, dresidual=None)
    flags = {"SUM": False, "PULL": True, "SAVED_IS_OUTPUT": False}
    return sweep_plan(target, form, view, flags, strides, 1, view.streaming_tile(target))


def backward_from_sums(
    target: Target,
    results: tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None],
    grad: torch.Tensor,
    x: torch.Tensor,
    parameters: Parameters,
    eps: float,
    sums: torch.Tensor,
    count: float,
    activation: KernelActivation = NO_ACTIVATION,
    gate: torch.Tensor | None = None,
) -> None:
    """Fill those of dx, dbeta and dgamma that are not None.

    `sums` is a contiguous (2, parts, C) tensor of Σ g and Σ g (x − mean) rstd, over `count` values a channel in all.
    `grad` is g; or with an `activation`, the gradient of activation(normalized x). With a `gate`, g is that
    times the gate.
    """
    dx, dbeta, dgamma = results
    if sums.shape[1] != 1 or dbeta is not None or dgamma is not None:
        sums = add_parts(target, sums, (dbeta, dgamma))
    if dx is not None:
        form = NormKind(activation=activation.spec, is_gated=gate is not None)
        plan = _plan(target, form, spec_of(grad), spec_of(x), spec_of(dx), strides_of(parameters))
        scalars = eps, activation.slope, float(count)
        launch(plan, grad, x, None, dx, None, parameters, sums, (), None, activation.operands, (), gate, *scalars)
