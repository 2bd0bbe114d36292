"""A convolution that runs the backward of the chain before it, as `producer.py` does for a norm and an activation.

dgrad's epilogue computes the chain's gradients. It stores those that are as large as z, and sums the others.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from tritonops.autograd.chain import Chain, KeptChain, Shared, for_kernels, kind_of, name_at, positions_in
from tritonops.autograd.common.arguments import empty, needs_gradient
from tritonops.autograd.common.records import Gradients, Names, eager_function, save, saved
from tritonops.autograd.convolution.producer import Producer, ProducerInputs, as_rows
from tritonops.autograd.epilogue import given
from tritonops.codegen.chain_epilogues import DIRECT, Y, Z, backward_of, gradients_of
from tritonops.geometry import Ints
from tritonops.kernels import conv
from tritonops.kernels.arguments import Maybe
from tritonops.kernels.common.partial_sums import add_parts
from tritonops.kernels.gemm.output import Dact
from tritonops.runtime import Target, poisoned


class ChainProducer(Producer):
    """A `Producer` whose `saved` is a `KeptChain`, and whose `inputs` go on with the chain's operands."""

    @staticmethod
    def of(chain: Chain, y: Tensor, z: Tensor, bias: Maybe, wide: Maybe = None) -> ChainProducer:
        """If the chain `narrows`, y is a copy of its `wide` result."""
        inputs: Any = *ProducerInputs(z, beta=bias), *chain.operands, *given(wide)
        kept: Any = KeptChain.of(chain, y, z, bias)
        return ChainProducer(y, inputs, kept)

    @property
    def shared(self) -> Maybe:
        """z or the wide result, which other users take from the consumer, whose backward then gets their gradient."""
        kept: Any = self.saved
        return self.inputs[0 if kept.direct_to == Z else -1] if kept.direct_to else None

    def result(self) -> Any:
        y, z = _as_result(self, *self.inputs)
        return Shared(y, z) if z is not None else y if self.rows is None else as_rows(y, self.rows)


def _keep_result(ctx: Any, producer: ChainProducer, *_: Any) -> tuple[Tensor, Maybe]:
    ctx.set_materialize_grads(False)
    save(ctx, producer.saved)
    y, z = producer.y, producer.shared
    # Unlike a view, these may be written to later.
    return y.detach(), None if z is None else z.detach()


def _own_backward(ctx: Any, needs: Names, dy: Maybe, direct: Maybe) -> Gradients:
    return saved(ctx)[0].backward(needs, dy, direct)


_as_result = eager_function("_ChainResult", ProducerInputs._fields, _keep_result, _own_backward)


def dgrad_can_finish(chain: Chain, shape: Ints) -> bool:
    """Whether each gradient is a sum for each channel or as large as z. The registers hold two of the second kind."""
    others = [each for each in chain.operands if needs_gradient(each) and kind_of(each.shape, len(shape)) != "vector"]
    return len(others) < 2 and all(each.numel() == math.prod(shape) for each in others)


def dgrad_with_chain(
    target: Target, operands: conv.Operands, skip: Maybe, direct: Maybe, kept: KeptChain, needs: Names
) -> Gradients:
    """Return `kept.backward` of (dgrad + skip)."""
    like, (shape, dtype), (_, *wanted) = operands.source, kept.form(Z), positions_in(needs)

    def new(dtype: torch.dtype) -> Tensor:
        return poisoned(empty(like, shape, kept.channels_last, dtype))

    dz, direct_to = new(dtype), 0 if direct is None else kept.direct_to
    grads: dict[Any, Any] = {"input": dz}
    summed, stored = list[int](), list[int]()
    for place in wanted:
        own_shape, own_dtype = kept.form(place)
        first, own = gradients_of(kept.text, (Z, place), direct_to).outputs
        if kind_of(own_shape, len(shape)) == "vector":
            summed.append(place)
            grads[name_at(place)] = poisoned(like.new_empty(own_shape, dtype=own_dtype))
        elif first == own and own_dtype == dtype:
            grads[name_at(place)] = dz
        else:
            stored.append(place)
            grads[name_at(place)] = new(own_dtype)
    dvectors, results = (tuple([grads[name_at(place)] for place in places]) for places in (summed, stored))

    inputs = kept.inputs(order := (Z, *summed, *stored), direct)
    # The plan leaves room for one tensor that lies as dz does, which the kernel reads as it would a preactivation.
    alike = [place for place in (Z, Y, DIRECT) if place in inputs and _is_like(inputs[place], dz)]
    place, at = (alike[0], inputs.pop(alike[0])) if alike else (-1, None)
    dtypes = tuple([result.dtype for result in results])
    generate = functools.partial(backward_of, kept.text, order, direct_to, saved=place, stored=dtypes)
    layer = conv.NormAct(for_kernels(generate, inputs, len(shape))._replace(results=results))
    count = 1 if "beta" in needs or dvectors else 0
    sums = conv.dgrad_with_dact(target, dz, operands, skip, layer, Dact(at), count, dvectors)
    if "beta" in needs and sums is not None:
        grads["beta"] = poisoned(dz.new_empty(shape[1], dtype=getattr(kept.bias, "dtype", None)))
        add_parts(target, sums, (grads["beta"],))
    for place in wanted:
        if (grad := grads[name_at(place)]).ndim != len(own_shape := kept.form(place)[0]):  # in a batch of one
            grads[name_at(place)] = grad.view(own_shape)
    return {name: grad for name, grad in grads.items() if name in needs}


def _is_like(tensor: Tensor, dz: Tensor) -> bool:
    return (tensor.dtype, tensor.stride()) == (dz.dtype, dz.stride()) and not tensor.data_ptr() % 16
