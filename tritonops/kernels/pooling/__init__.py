"""Max, average and Lp pooling of any rank. Backward gathers, so it needs no atomics.

Three pairs of kernels share the arithmetic in `reductions`: `unrolled` for ordinary windows, `whole_plane` for global
pools, and `looped` for all others, adaptive ones included.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from tritonops.geometry import Window
from tritonops.kernels.pooling import looped, unrolled, whole_plane
from tritonops.kernels.pooling.reductions import Reduction
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, spec_of

Maybe = torch.Tensor | None


def _family(reduction: Reduction, window: Window | None, pooled: Spec) -> ModuleType:
    if window is None:
        return whole_plane if all(size == 1 for size in pooled.shape[2:]) else looped
    return unrolled if unrolled.is_ordinary(window) and reduction.is_cheap else looped


@cached_plan
def _forward_plan(target: Target, reduction: Reduction, window: Window | None, y: Spec, *specs: Any) -> Plan:
    return _family(reduction, window, y).forward_plan(target, reduction, window, y, *specs)


@cached_plan
def _backward_plan(target: Target, reduction: Reduction, window: Window | None, dx: Spec, *specs: Any) -> Plan:
    return _family(reduction, window, specs[0]).backward_plan(target, reduction, window, dx, *specs)


def pool(
    target: Target, reduction: Reduction, window: Window | None, y: torch.Tensor, x: torch.Tensor, winners: Maybe = None
) -> None:
    """Fill y. Without a `window` the pool is adaptive.

    `winners` gets where each maximum came from: as uint8 its tap, or as int64 its index in the plane.
    """
    if not y.numel():
        return
    plan = _forward_plan(target, reduction, window, spec_of(y), spec_of(x), spec_of(winners))
    if len(plan.grid) > 1 and plan.grid[1] > 1:
        whole_plane.pool_in_parts(plan, y, x, winners, reduction.number)
    else:
        launch(plan, y, x, winners, reduction.number)


def pool_backward(
    target: Target,
    reduction: Reduction,
    window: Window | None,
    dx: torch.Tensor,
    grad: torch.Tensor,
    saved: Maybe = None,
    x: Maybe = None,
) -> None:
    """Fill dx. `saved` is a max pool's winners or an Lp pool's result; only the latter needs x."""
    if dx.numel():
        plan = _backward_plan(target, reduction, window, spec_of(dx), spec_of(grad), spec_of(saved), spec_of(x))
        launch(plan, dx, grad, saved, x, reduction.number)
