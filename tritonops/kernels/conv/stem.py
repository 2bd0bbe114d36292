"""The copy of a stem's input that its fprop would make, for a caller who makes it first and keeps it for wgrad."""

from __future__ import annotations

from typing import NamedTuple

from tritonops.geometry import Ints
from tritonops.kernels.common.views import contiguous, moved
from tritonops.kernels.conv import SWITCHES, problem_of
from tritonops.kernels.conv.packing import Patchify
from tritonops.kernels.conv.space_to_depth import Bordered, plan_border
from tritonops.kernels.gemm.repack import plan_repack
from tritonops.kernels.gemm.tiling import Arithmetic
from tritonops.runtime import Plan, Spec, Target, cached_plan


class Layout(NamedTuple):
    ends: Ints  # of the part of x that is copied
    shift: Ints  # where that starts in the copy
    sizes: Ints
    pitch: int  # of the copy's pixels


@cached_plan
def layout(target: Target, x: Spec, y: Ints, weight: Ints, window: tuple[Ints, ...]) -> Layout:
    """Lay out the copy. y and `weight` are shapes."""
    arithmetic = Arithmetic.of(target, x.dtype, SWITCHES)
    conv = problem_of(arithmetic, x, contiguous(y, x.dtype), contiguous(weight, x.dtype), window)
    is_patchify = Patchify.of(conv) is not None
    if not is_patchify and (bordered := Bordered.of(conv)):
        return Layout(conv.x_ends, conv.before, bordered.dense.x_sizes, conv.x_pixel)
    return Layout(conv.x_sizes, (0,) * conv.rank, conv.x_sizes, conv.channels if is_patchify else conv.x_pixel)


@cached_plan
def plan_copy(target: Target, copy: Spec, x: Spec, before: Ints) -> Plan:
    """Copy (N, C, ...) into a contiguous (N, ..., pitch), where it starts at `before`. All else is zeros."""
    x = moved(x, 1, -1)
    is_bordered = any(before) or copy.shape[:-1] != x.shape[:-1]
    return plan_border(copy, x, before, False) if is_bordered else plan_repack(target, copy, x, None, False)
