"""A batch, group or instance norm with a `Chain` as its activation, such as a conditioning scale and shift.

Backward makes z again from the norm's input, so the chain costs no pass of its own either way. An operand's gradient
is one more of the sums that the norm's backward makes for each channel, or for each image and channel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops import _torch
from tritonops.autograd.batch_normalization.ops import BatchNormOp
from tritonops.autograd.chain import Chain, for_kernels, kind_of, name_at, positions_in
from tritonops.autograd.common.arguments import FLOAT_DTYPES, empty, empty_like, empty_stats, is_channels_last
from tritonops.autograd.common.operator import Operator, compute
from tritonops.autograd.common.records import Gradients, Names, eager_function, save, saved
from tritonops.autograd.common.reductions import sum_to_shape
from tritonops.autograd.normalization import group_norm
from tritonops.autograd.normalization.ops import GroupNormOp
from tritonops.codegen.chain_epilogues import FIRST_OPERAND, Z, backward_of, forward_of, is_handed_on, reads_of
from tritonops.geometry import Ints
from tritonops.kernels.arguments import IDENTITY, Maybe, NormArguments
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.kernels.norm.batch.backward import normalize_backward
from tritonops.kernels.norm.batch.columns import NormKind
from tritonops.kernels.norm.batch.forward import normalize
from tritonops.kernels.norm.batch.from_sums import backward_from_sums
from tritonops.kernels.norm.batch.running_stats import Running
from tritonops.runtime import Target, poisoned, target_for
from tritonops.runtime.routes import is_plain_call

_OF_NORM = "input", "weight", "bias"


class _Kept(NamedTuple):
    """What backward reads. With `groups` it is a group norm."""

    norm: NormArguments
    groups: int
    text: str
    dtype: torch.dtype
    forms: Any  # the shape and dtype of each operand
    operands: tuple[Tensor, ...]  # with None for each that is not read

    @property
    def form(self) -> NormKind:
        return NormKind(self.norm.input.shape[1] // self.groups if self.groups else 0)

    def plain_norm(self, x: Tensor, weight: Maybe, bias: Maybe) -> Tensor:
        if self.groups:
            return GroupNormOp(x, weight, bias, self.groups, self.norm.eps, IDENTITY, is_channels_last(x)).run()[0]
        return BatchNormOp(self.norm._replace(input=x, weight=weight, bias=bias)).run()[0]


class _NormChainOp(Operator):
    """The chain's result, and the statistics if it had to measure them. Only plain calls on our kernels reach it."""

    running: Any
    layer: _Kept
    schema, takes_slice = "norm_with_chain", True

    def outputs(self) -> tuple[Tensor, Maybe]:
        x, groups = self.layer.norm.input, self.layer.groups
        stats = None if self.layer.norm.mean_var else empty_stats(x, len(x) * groups or x.shape[1])
        return empty(x, x.shape, is_channels_last(x), self.layer.dtype), stats

    def kernels(self, target: Target, results: Any) -> None:
        (y, measured), layer, norm = results, self.layer, self.layer.norm
        operands = dict(enumerate(layer.operands, FIRST_OPERAND))
        activation = for_kernels(functools.partial(forward_of, layer.text), operands, y.ndim, by_image=False)
        options = norm.eps, activation, measured is not None, self.running
        normalize(target, layer.form, y, norm.input, None, norm.parameters(measured), *options)

    def reference(self) -> tuple[Tensor, Maybe]:
        layer, (x, weight, bias, *_) = self.layer, self.layer.norm
        norm = GroupNormOp(x, weight, bias, layer.groups, layer.norm.eps, IDENTITY, False)
        z, stats = (norm if layer.groups else BatchNormOp(layer.norm)).reference()
        return Chain(layer.text, layer.operands, layer.dtype).evaluated(z), stats


def _is_summed(shape: Ints, rank: int) -> bool:
    """Whether an operand of this shape is the same for all the pixels of an image."""
    return math.prod(shape[max(len(shape) - rank + 2, 0) :]) == 1


def takes_chain(x: Tensor, chain: Chain) -> bool:
    """Whether the kernels of a norm of x can apply the chain, and make the gradients of its operands."""
    if not (is_plain_call((x, *chain.operands)) and target_for(x) and x.numel() and chain.fits(x.shape, x)):
        return False
    shapes = {place: chain.operands[name_at(place)].shape for place in chain.wanted[1:]}
    others = {place: shape for place, shape in shapes.items() if not _is_summed(shape, x.ndim)}
    return all(shape == x.shape and is_handed_on(chain.text, place) for place, shape in others.items())


def normalize_with_chain(norm: NormArguments, chain: Chain, groups: int = 0, running: Running | None = None) -> Tensor:
    """Run a checked norm without residual or activation, if it `takes_chain`."""
    forms = tuple([(tuple(each.shape), each.dtype) for each in chain.operands])
    layer = _Kept(norm, groups, chain.text, chain.dtype, forms, chain.operands)
    state = _NormChainOp(running, layer), reads_of(chain.text, chain.wanted, from_y=False)
    return _apply(state, norm.input, norm.weight, norm.bias, *chain.operands)


def _forward(ctx: Any, state: tuple[_NormChainOp, frozenset[int]], *_: Any) -> Tensor:
    op, reads = state
    (y, measured), layer = compute(op), op.layer
    read: Any = tuple([each if place in reads else None for place, each in enumerate(layer.operands, FIRST_OPERAND)])
    save(
        ctx, layer._replace(norm=layer.norm if measured is None else layer.norm._replace(stats=measured), operands=read)
    )
    return y


def _backward(ctx: Any, needs: Names, dy: Tensor) -> Gradients:
    kept: _Kept = saved(ctx)[0]
    if torch.is_grad_enabled() or not is_plain_call((dy,)) or (target := target_for(dy)) is None:
        return _step_by_step(kept, needs, dy)
    norm, x, shapes = kept.norm, kept.norm.input, [shape for shape, _ in kept.forms]
    places = positions_in(needs)[1:]
    summed = tuple([place for place in places if _is_summed(shapes[name_at(place)], x.ndim)])
    by_image = [kind_of(shapes[name_at(place)], x.ndim) != "vector" for place in summed]
    dvectors = tuple(
        _empty_sums(x, each, *kept.forms[name_at(place)]) for place, each in zip(summed, by_image, strict=True)
    )
    reads = reads_of(kept.text, (Z, *summed), from_y=False)
    inputs = {place: each for place, each in enumerate(kept.operands, FIRST_OPERAND) if place in reads}
    generate = functools.partial(backward_of, kept.text, (Z, *summed), False, saved=Z, from_y=False)
    activation = for_kernels(generate, inputs, x.ndim, by_image=False)

    tensors = zip(_OF_NORM, (x, norm.weight, norm.bias), strict=True)
    dx, dweight, dbias = (
        poisoned(empty_like(each)) if name in needs and each is not None else None for name, each in tensors
    )
    backward: Callable[..., None] = functools.partial(
        normalize_backward, target, activation=activation, dvectors=dvectors
    )
    is_frozen, parameters = norm.mean is not None, norm.parameters()
    if kept.groups or not any(by_image):
        backward(kept.form, (dx, None, dbias, dweight, None), dy, x, parameters, norm.eps, frozen=is_frozen)
    else:  # To get sums for each image, the first pass is that of an instance norm with the batch's statistics.
        repeated = (*parameters[:2], *[vector.repeat(len(x)) for vector in norm.mean_var])
        sums = poisoned(empty_stats(x, x.shape[1]))
        gradients = dx if is_frozen else None, None, *sums.unbind(), None
        backward(NormKind(1), gradients, dy, x, repeated, norm.eps, frozen=True)
        results, count = (None if is_frozen else dx, dbias, dweight), x.numel() // x.shape[1]
        backward_from_sums(target, results, dy, x, parameters, norm.eps, sums[:, None], count, activation)
    grads: Gradients = {name_at(place): dy for place in places}
    for place, sums in zip(summed, dvectors, strict=True):
        grads[name_at(place)] = sum_to_shape(sums, shapes[name_at(place)])
    return grads | dict(zip(_OF_NORM, (dx, dweight, dbias), strict=True))


def _empty_sums(x: Tensor, by_image: bool, shape: Ints, dtype: torch.dtype) -> Tensor:
    """Allocate an operand's gradient. One for each image is first summed for each channel of it."""
    sizes = (*x.shape[:2], *[1] * (x.ndim - 2)) if by_image else shape
    return poisoned(x.new_empty(sizes, dtype=dtype if sizes == shape else accumulator_dtype(dtype)))


def _step_by_step(kept: _Kept, needs: Names, dy: Tensor) -> Gradients:
    """Take the gradients of the norm and the chain as separate ops, which have derivatives."""
    norm, create_graph = kept.norm, torch.is_grad_enabled()
    with torch.enable_grad(), _torch.no_autocast():
        values: dict[Any, Any] = dict(zip(_OF_NORM, (norm.input, norm.weight, norm.bias), strict=True))
        for index, (operand, (shape, dtype)) in enumerate(zip(kept.operands, kept.forms, strict=True)):
            values[index] = norm.input.new_zeros((), dtype=dtype).expand(shape) if operand is None else operand
        # An alias gets only its own part of the gradient, even if one of these tensors was made of another.
        values |= {name: values[name].view_as(values[name]).requires_grad_() for name in needs}
        x, weight, bias, *operands = values.values()
        y = Chain(kept.text, tuple(operands), kept.dtype).applied(kept.plain_norm(x, weight, bias))
        grads = torch.autograd.grad(y, [values[name] for name in needs], dy, create_graph=create_graph)
    return dict(zip(needs, grads, strict=True))


_apply = eager_function("_NormWithChain", _OF_NORM, _forward, _backward)


def group_norm_with_chain(
    input: Tensor, num_groups: int, weight: Maybe, bias: Maybe, eps: float, chain: Chain, stats: Maybe = None
) -> Tensor:
    """Apply a chain to a group norm, or with 0 groups to an instance norm. The fusion pass has checked the shapes."""
    groups, dtypes = num_groups or input.shape[1], (input.dtype, accumulator_dtype(input.dtype))
    is_usual = input.dtype in FLOAT_DTYPES and all(each is None or each.dtype in dtypes for each in (weight, bias))
    if is_usual and is_plain_call((weight, bias)) and takes_chain(input, chain):
        return normalize_with_chain(NormArguments(input, weight, bias, None, stats, None, None, eps), chain, groups)
    return chain.applied(group_norm(input, groups, weight, bias, eps, stats=stats))
