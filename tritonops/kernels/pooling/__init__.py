"""Max, average and Lp pooling of any rank. Backward gathers, so it needs no atomics.

Three pairs of kernels share the arithmetic in `reductions`: `unrolled` for ordinary windows, `whole_plane` for global
pools, and `looped` for all others, adaptive ones included.
"""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import torch

from tritonops.geometry import Ints, Window
from tritonops.kernels.pooling.reductions import Reduction
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, spec_of

Maybe = torch.Tensor | None


def is_ordinary(window: Window) -> bool:
    """A row of the window fits in registers, and the number of a tap in one byte."""
    return window.extent[-1] <= 16 and window.stride[-1] <= 16 and math.prod(window.kernel) <= 256


def _choose(
    reduction: Reduction, window: Window | None, sizes: Ints, outputs: Ints
) -> tuple[ModuleType, Reduction, Window | None]:
    """The kernels for a pool, and the simplest way to state it."""
    from tritonops.kernels.pooling import looped, unrolled_plan, whole_plane

    if window is None:
        if all(count == 1 for count in outputs):
            return whole_plane, reduction, None
        # Other ratios stay with the looped kernels, or each new image size would compile a new one.
        if any(
            size not in (count, 2 * count, 4 * count, 8 * count) for size, count in zip(sizes, outputs, strict=True)
        ):
            return looped, reduction, None
        kernel, zeros = tuple(size // count for size, count in zip(sizes, outputs, strict=True)), (0,) * len(sizes)
        window = Window(kernel, kernel, (1,) * len(sizes), zeros, zeros)
    counts_all_taps = reduction.kind == "avg" or (
        reduction.kind == "avg_inside" and not any(window.before + window.after)
    )
    if counts_all_taps and window.output_sizes(sizes) == outputs:
        reduction = Reduction("avg_fixed", float(math.prod(window.kernel)))
    return unrolled_plan if is_ordinary(window) and reduction.is_cheap else looped, reduction, window


@cached_plan
def _forward_plan(
    target: Target, reduction: Reduction, window: Window | None, y: Spec, x: Spec, argmax: Spec | None
) -> Plan:
    family, reduction, window = _choose(reduction, window, x.shape[2:], y.shape[2:])
    return family.forward_plan(target, reduction, window, y, x, argmax)


@cached_plan
def _backward_plan(
    target: Target, reduction: Reduction, window: Window | None, dx: Spec, grad: Spec, *saved: Any
) -> Plan:
    family, reduction, window = _choose(reduction, window, dx.shape[2:], grad.shape[2:])
    return family.backward_plan(target, reduction, window, dx, grad, *saved)


def pool(
    target: Target, reduction: Reduction, window: Window | None, y: torch.Tensor, x: torch.Tensor, argmax: Maybe = None
) -> None:
    """Fill y. Without a `window` the pool is adaptive.

    `argmax` gets where each maximum came from: as uint8 its tap, or as int64 its index in the plane.
    """
    if not y.numel():
        return
    plan = _forward_plan(target, reduction, window, spec_of(y), spec_of(x), spec_of(argmax))
    if len(plan.grid) > 1 and plan.grid[1] > 1:
        from tritonops.kernels.pooling.whole_plane import pool_in_parts

        pool_in_parts(plan, y, x, argmax)
    else:
        launch(plan, y, x, argmax)


def pool_backward(
    target: Target,
    reduction: Reduction,
    window: Window | None,
    dx: torch.Tensor,
    grad: torch.Tensor,
    saved: Maybe = None,
    x: Maybe = None,
) -> None:
    """Fill dx. `saved` is a max pool's argmax or an Lp pool's result; only the latter needs x."""
    if dx.numel():
        plan = _backward_plan(target, reduction, window, spec_of(dx), spec_of(grad), spec_of(saved), spec_of(x))
        launch(plan, dx, grad, saved, x)
