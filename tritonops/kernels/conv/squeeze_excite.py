"""The convolutions on either side of a squeeze-excite, which in inference leave it no pass of its own over the map.

The one before makes the means in its epilogue. The 1×1 convolution after it multiplies its input by the gate.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from tritonops.geometry import merge_axes
from tritonops.kernels.arguments import Epilogue, Maybe
from tritonops.kernels.common.activations import NO_ACTIVATION
from tritonops.kernels.common.indexing import accumulator_dtype, encode_sizes
from tritonops.kernels.common.partial_sums import add_parts_by_image
from tritonops.kernels.conv import SWITCHES, NormAct, Operands, extras_of, output_of
from tritonops.kernels.gemm import gated
from tritonops.kernels.gemm.launches import GemmPlan
from tritonops.kernels.gemm.matmul_plan import is_wide
from tritonops.kernels.gemm.output import Output
from tritonops.kernels.gemm.tiling import Arithmetic
from tritonops.kernels.gemm.time_model import estimated_seconds
from tritonops.kernels.gemm.trials import raced
from tritonops.kernels.norm.squeeze_excite import Map, MapForm, excite, excite_plan, squeeze
from tritonops.runtime import Spec, Target, cached_plan, poisoned, scratch, spec_of

Tensor = torch.Tensor


@cached_plan
def _gated_plan(arithmetic: Arithmetic, x: Spec, weight: Spec, output: Output, plain: float) -> GemmPlan | None:
    """Plan a 1×1 convolution that multiplies by the gate, if that beats a pass for it and the `plain` seconds."""
    output, target = output.broadcast(), arithmetic.target
    specs = x, output.y, *output.tiles
    sizes, steps = merge_axes(x.shape[2:], *(spec.strides[2:] for spec in specs))
    if len(sizes) != 1:
        return None
    rows, *others = (
        spec._replace(shape=(spec.shape[0], *sizes, spec.shape[1]), strides=(spec.strides[0], *step, spec.strides[1]))
        for spec, step in zip(specs, steps, strict=True)
    )
    matrix = weight._replace(shape=weight.shape[:2], strides=weight.strides[:2])
    is_whole = x.shape[1] * arithmetic.itemsize % 16 == 0
    if not (is_whole and all(spec.strides[-1] == 1 and is_wide(spec) for spec in (rows, matrix))):
        return None
    plan = gated.plan(arithmetic, rows, matrix, output.with_specs(others))
    apart = plain + estimated_seconds(excite_plan(target, MapForm(x), None, x, None, None), target)
    return plan if plan and (target.is_interpreter or estimated_seconds(plan.main.plan, target) < apart) else None


@raced
def convolve(
    target: Target, y: Tensor, means: Maybe, operands: Operands, gate: Maybe, epilogue: Epilogue, layer: NormAct
) -> None:
    """Fill y, and the `means` of its planes if they are wanted, from the source times the `gate` if there is one.

    Both of those are contiguous. Where no kernel can take one in, it gets a pass of its own.
    """
    x, weight, (stride, _, before), transposed, _ = operands
    same_pixels = x.shape[2:] == y.shape[2:] and max(stride) == 1 and not any(before)
    is_pointwise = same_pixels and not transposed and weight.shape[1:].numel() == weight.shape[1] == x.shape[1]
    apart = operands if gate is None else operands._replace(source=poisoned(torch.empty_like(x)))

    def planned(pools: bool) -> tuple[GemmPlan, bool]:
        output = output_of(y, epilogue, layer, pools)._replace(sums_by_image=pools and len(y) > 1)
        plain = apart.plan(target, output)
        if gate is None or not is_pointwise or plain.library:
            return plain, False
        seconds = sum(estimated_seconds(each, target) for each in (plain.main.plan, plain.reduction) if each)
        fused = _gated_plan(Arithmetic.of(target, x.dtype, SWITCHES), spec_of(x), spec_of(weight), output, seconds)
        return fused or plain, fused is not None

    pools = means is not None and len(y) < 2**16
    gemm, takes_gate = planned(pools)
    if pools and len(y) > 1 and not gemm.main.by_image:
        pools, (gemm, takes_gate) = False, planned(False)
    source: Any = (x, gate) if takes_gate else apart.source
    if gate is not None and not takes_gate:
        excite(target, source, None, Map(x), gate, None, NO_ACTIVATION)
    extras = extras_of(epilogue, layer)
    parts: Any = means
    if pools:
        if gemm.main.row_tiles > len(y):
            parts = scratch(y, (len(y), gemm.main.row_tiles // len(y), y.shape[1]), accumulator_dtype(y.dtype))
        extras = extras._replace(means=(parts, encode_sizes([math.prod(y.shape[2:])])))
    gemm.run(target, y, source, weight, extras, epilogue.alpha, epilogue.beta, layer.activation.slope)
    if means is not None and not pools:
        squeeze(target, means, Map(y))
    elif means is not None and parts is not means:
        add_parts_by_image(target, parts, means)
