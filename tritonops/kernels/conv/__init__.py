"""Convolution at any rank: fprop, dgrad and wgrad. The three are each other's derivatives.

Each function here turns its tensors into `Spec`s (shape, strides and dtype), looks up the plan for those, and runs it.
`plans.py` makes a plan, and says which kernel it names. `GemmPlan.run` in `gemm/launches.py` launches it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tritonops.geometry import Ints
from tritonops.kernels.arguments import ConvWindow, Epilogue, Maybe
from tritonops.kernels.common.activations import NO_ACTIVATION, KernelActivation
from tritonops.kernels.common.indexing import accumulator_dtype, encode_sizes
from tritonops.kernels.common.partial_sums import add_parts, add_vector_parts
from tritonops.kernels.common.views import moved
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.gemm.epilogue_backward import epilogue_backward
from tritonops.kernels.gemm.launches import GemmPlan
from tritonops.kernels.gemm.output import Dact, Extras, Output
from tritonops.kernels.gemm.tiling import Arithmetic
from tritonops.kernels.gemm.trials import raced
from tritonops.kernels.gemm.tuner import tunable_plan
from tritonops.kernels.norm.batch.columns import Parameters, strides_of
from tritonops.kernels.norm.batch.from_sums import sums_in_a_pass
from tritonops.kernels.norm.statistics import column_statistics, statistics_plan
from tritonops.runtime import Spec, Target, cached_plan, scratch, spec_of

Tensor = torch.Tensor

# Where PyTorch says whether a float32 convolution may use TF32.
SWITCHES = torch.backends.cudnn.conv  # type: ignore[attr-defined]


def _channels_last(spec: Spec) -> Spec:
    return moved(spec, 1, -1)


def problem_of(arithmetic: Arithmetic, x: Spec, y: Spec, weight: Spec, window: tuple[Ints, ...]) -> ConvProblem:
    (batch, total, *x_sizes), (filters, channels, *kernel) = x.shape, weight.shape
    groups = total // channels
    sizes, (stride, dilation, before) = (tuple(x_sizes), tuple(y.shape[2:]), tuple(kernel)), window
    return ConvProblem(arithmetic, batch, groups, channels, filters // groups, *sizes, stride, dilation, before)


@tunable_plan
def plan_conv(
    arithmetic: Arithmetic, source: Spec, weight: Spec, output: Output, window: tuple[Ints, ...], dgrad: bool
) -> GemmPlan:
    from tritonops.kernels.conv.plans import plan_implicit_gemm  # on first use, as for every large family of kernels

    conv = problem_of(arithmetic, *((output.y, source) if dgrad else (source, output.y)), weight, window)
    output = output.broadcast().viewed(_channels_last)
    return plan_implicit_gemm(conv, _channels_last(source), _channels_last(weight), output, dgrad)


@tunable_plan
def plan_conv_wgrad(arithmetic: Arithmetic, x: Spec, dy: Spec, dw: Output, window: tuple[Ints, ...]) -> GemmPlan:
    from tritonops.kernels.conv.plans import plan_wgrad

    conv = problem_of(arithmetic, x, dy, dw.y, window)
    return plan_wgrad(conv, _channels_last(x), _channels_last(dy), dw.viewed(_channels_last))


class Operands(NamedTuple):
    """The operands of fprop or, if `transposed`, of dgrad."""

    source: Tensor  # x for fprop, and dy for dgrad
    weight: Tensor
    window: tuple[Ints, ...]  # stride, dilation, and the padding before
    transposed: bool
    more_k: Any = ()  # a `MoreK`, for a 1×1 convolution without stride whose channels are whole 16 bytes

    def plan(self, target: Target, output: Output) -> GemmPlan:
        source, weight, window, transposed, more_k = self
        output = output._replace(more_k=spec_of(more_k.source)) if more_k else output
        arithmetic = Arithmetic.of(target, weight.dtype, SWITCHES)
        return plan_conv(arithmetic, spec_of(source), spec_of(weight), output, window, transposed)


class NormAct(NamedTuple):
    """An activation, after a batch norm if there is a `norm`."""

    activation: KernelActivation = NO_ACTIVATION
    norm: Parameters | None = None
    eps: float = 0.0

    @property
    def planned_norm(self) -> tuple[float, tuple[Any, ...]] | None:
        return self.norm and (self.eps, strides_of(self.norm))


def output_of(y: Tensor, epilogue: Epilogue, layer: NormAct, reduces: bool) -> Output:
    forms = spec_of(y), spec_of(epilogue.residual), spec_of(epilogue.bias)
    output = Output(*forms, layer.activation.spec, epilogue.keep_preactivation, reduces, layer.planned_norm)
    return _by_image(output) if layer.activation.of_images else output


def extras_of(epilogue: Epilogue, layer: NormAct, preactivation: Maybe = None, more_k: Any = ()) -> Extras:
    tensors = epilogue.bias, epilogue.residual, preactivation, None, layer.norm, None, None, *layer.activation[2:]
    return Extras(*tensors, more_k=more_k)


def _by_image(output: Output) -> Output:
    y = output.y
    return output._replace(image_stride=y.strides[0] if y.shape[0] > 1 else y.span)


@raced
def convolve(
    target: Target, results: tuple[Any, ...], operands: Operands, epilogue: Epilogue, layer: NormAct, group: int = 0
) -> None:
    """Fill y, the preactivation and the statistics of fprop or dgrad. The norm of `layer` comes before the residual.

    With a `group`, the statistics are those of a group norm with so many channels in each group.
    """
    y, preactivation, stats = results
    if not y.numel():
        return
    output = output_of(y, epilogue, layer, stats is not None)
    gemm = operands.plan(target, output._replace(sums_by_image=True) if group and len(y) > 1 else output)
    if group and len(y) > 1 and not (gemm.main.by_image and len(y) < 2**16):  # A tile may hold pixels of two images.
        convolve(target, (y, preactivation, None), operands, epilogue, layer)
        column_statistics(target, _statistics_plan(target, output.y, tuple(range(2, y.ndim))), y, stats, group)
        return
    numbers = epilogue.alpha, epilogue.beta, layer.activation.slope
    extras = extras_of(epilogue, layer, preactivation, operands.more_k)
    gemm.run(target, y, operands.source, operands.weight, extras, *numbers, stats, group)


_statistics_plan = cached_plan(statistics_plan)


@raced
def dgrad_with_dact(
    target: Target,
    dz: Tensor,
    operands: Operands,
    skip: Maybe,
    layer: NormAct,
    dact: Dact,
    sums: int,
    dvectors: tuple[Tensor, ...] = (),
    group: int = 0,
) -> Maybe:
    """Fill dz = (dgrad + skip) × the derivative of `layer`'s activation. Returns its first `sums` sums for each tile.

    `dvectors` get the gradients of the activation's vectors. They need the first sum, by which a NaN is noticed.
    With a `group` of so many channels the norm is a group norm, and each image has an equal run of the tiles.
    """
    activation, sums = layer.activation, max(sums, 1 if dvectors else 0)
    masks = dact.saved is not None and dact.saved.dtype == torch.uint8
    tensors = sum(tensor is not None for tensor in (dact.saved, dact.unnormalized, dact.shortcut)) - masks
    output = Output(
        spec_of(dz), spec_of(skip), None, activation.spec, False, sums > 0, layer.planned_norm, tensors, masks
    )
    output = output._replace(sums_by_image=True) if group and len(dz) > 1 else output
    is_by_image = activation.of_images or dact.gate is not None
    gemm, parts = operands.plan(target, _by_image(output) if is_by_image else output), None
    if output.sums_by_image and not (gemm.main.by_image and len(dz) < 2**15):  # A tile may hold pixels of two images.
        convolve(target, (dz, None, None), operands, Epilogue(residual=skip), NormAct())
        return sums_in_a_pass(target, dz, dact.unnormalized, layer.norm, layer.eps, activation, group, dvectors)
    if group:
        dact = dact._replace(groups=encode_sizes((gemm.main.row_tiles // len(dz), group)))
    if sums:
        shape, dtype = (gemm.main.row_tiles, dz.shape[1]), accumulator_dtype(dz.dtype)
        parts = scratch(dz, (sums, *shape), dtype)
        first, *others = parts.unbind()
        named = dict(zip(("scale_sums", "shortcut_sums"), others, strict=False))
        dact = dact._replace(bias_sums=first, vector_sums=tuple(others[2:]), **named)
    if dvectors:
        dact = dact._replace(vector_sums=tuple(scratch(dz, shape, dtype) for _ in dvectors))
    _, slope, *of_activation = activation
    extras = Extras(None, skip, None, None, layer.norm, dact, None, *of_activation, more_k=operands.more_k)
    gemm.run(target, dz, operands.source, operands.weight, extras, slope=slope)
    if dvectors:
        add_vector_parts(target, dact.vector_sums, dvectors)
    return parts


@raced
def wgrad(
    target: Target, dw: Tensor, x: Tensor, dy: Tensor, alpha: float, window: ConvWindow, dbias: Maybe = None
) -> None:
    """Compute dw = alpha × wgrad. The filter's size and groups are read from dw.

    `dbias` is the sum of dy. That takes a pass of its own, unless the kernel has dy in registers anyway.
    """
    arithmetic = Arithmetic.of(target, x.dtype, SWITCHES)
    gemm = plan_conv_wgrad(arithmetic, spec_of(x), spec_of(dy), Output(spec_of(dw)), window.per_axis)
    parts = None
    if dbias is not None and gemm.main.sums_dy:
        parts = scratch(dy, (1, gemm.main.plan.grid[1], len(dbias)), accumulator_dtype(dy.dtype))
    elif dbias is not None:
        epilogue_backward(target, dy, 1, dbias=dbias)
    gemm.run(target, dw, x, dy, alpha=alpha, dy_sums=parts)
    if parts is not None:
        add_parts(target, parts, (dbias,))
