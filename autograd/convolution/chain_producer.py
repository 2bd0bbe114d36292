"""A convolution that runs the backward of the chain before it, as `producer.py` does for a norm and an activation.

dgrad's epilogue computes the chain's gradients. It stores those that are as large as z, and sums the others.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.chain import Chain, for_kernels, kind_of, name_at, positions_in
from tritonops.autograd.common.arguments import empty, is_channels_last, needs_gradient
from tritonops.autograd.common.generated import FusedOp
from tritonops.autograd.common.records import Gradients, Names
from tritonops.autograd.convolution.producer import Dgrad, Producer, ProducerInputs
from tritonops.autograd.elementwise import add, sub
from tritonops.autograd.epilogue import given
from tritonops.codegen.builder import Builder
from tritonops.codegen.chain_epilogues import DIRECT, GRAD, Y, Z, backward_of, gradients_of, reads_of, replayed
from tritonops.codegen.derivatives import sum_to
from tritonops.codegen.expression import parse
from tritonops.geometry import Ints
from tritonops.kernels import conv
from tritonops.kernels.arguments import Maybe
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.kernels.common.partial_sums import add_parts
from tritonops.kernels.gemm.output import Dact
from tritonops.runtime import poisoned

Form = tuple[Ints, torch.dtype]  # a tensor's shape and dtype


def chain_producer(chain: Chain, y: Tensor, z: Tensor, bias: Maybe, wide: Maybe = None) -> Producer:
    """Leave the backward of y = chain(z) to its consumer. If the gradients do not read z, then z need have no values.

    If the chain `narrows`, y is a copy of its `wide` result.
    """
    values, reads = (y, z, *chain.operands), chain.reads
    forms = tuple([(tuple(each.shape), each.dtype) for each in values[1:]])
    tensors: Any = tuple([each if place in reads else None for place, each in enumerate(values, Y)])
    direct_to, shared = (Z, z) if chain.shares_z else (Y, wide) if chain.narrows else (0, None)
    kept = KeptChain(chain.text, forms, is_channels_last(y), direct_to, bias, tensors)
    return Producer(y, (*ProducerInputs(z, beta=bias), *chain.operands, *given(wide)), kept, shared=shared)


def dgrad_can_finish(chain: Chain, shape: Ints) -> bool:
    """Whether each gradient is a sum for each channel or as large as z. The registers hold two of the second kind."""
    others = [each for each in chain.operands if needs_gradient(each) and kind_of(each.shape, len(shape)) != "vector"]
    return len(others) < 2 and all(each.numel() == math.prod(shape) for each in others)


class KeptChain(NamedTuple):
    """What is `Kept` of a chain. Its gradients are named "input" for z, "beta" and the operands' indices.

    "beta" is the bias of the layer that made z: z includes its value, but passes it no gradient.
    """

    text: str
    forms: Any  # the `Form` of z and of each operand
    channels_last: bool
    direct_to: int  # the position of the value that has other users, Y or Z; or 0
    bias: Maybe
    tensors: tuple[Tensor, ...]  # y, z and the operands, with None for each that is not read

    def form(self, position: int) -> Form:
        return self.forms[position - Z]

    def inputs(self, wanted: Ints, direct: Maybe) -> dict[int, Tensor]:
        """Return by position all that the `wanted` gradients read, but for the incoming one."""
        reads = reads_of(self.text, wanted)
        found = {place: tensor for place, tensor in enumerate(self.tensors, Y) if place in reads}
        return found if direct is None else found | {DIRECT: direct}

    def backward(self, needs: Names, dy: Maybe, direct: Maybe = None) -> Gradients:
        """Compute the gradients in one generated pass, which has derivatives."""
        if dy is None and direct is None:
            return {}
        if dy is None and self.direct_to == Y:
            dy, direct = direct, None
        wanted = (Z,) if dy is None else positions_in(needs)
        inputs: dict[int, Any] = {DIRECT: direct} if dy is None else {GRAD: dy, **self.inputs(wanted, direct)}
        if Z in inputs and self.bias is not None and torch.is_grad_enabled():
            # This adds zero, so that a second derivative reaches the bias.
            inputs[Z] = add(inputs[Z], sub(self.bias, self.bias.detach()).view(self._bias_form[0]))
        goals = [(name_at(place), index, self.form(place)) for index, place in enumerate(wanted)]
        goals = [goal for goal in (*goals, ("beta", 0, self._bias_form)) if goal[0] in needs]
        grads = _gradients(
            self.text, wanted, 0 if direct is None else self.direct_to, inputs, [goal[1:] for goal in goals]
        )
        named: Gradients = {name: grad for (name, *_), grad in zip(goals, grads, strict=True)}
        return named | {"beta": named["beta"].view(-1)} if "beta" in named else named  # type: ignore[union-attr]

    def with_dgrad(self, needs: Names, dgrad: Dgrad, direct: Maybe = None) -> Gradients | None:
        if (target := dgrad.target(direct)) is None:
            return None
        like, (shape, dtype), (_, *wanted) = dgrad.dy, self.form(Z), positions_in(needs)

        def new(dtype: torch.dtype) -> Tensor:
            return poisoned(empty(like, shape, self.channels_last, dtype))

        dz, direct_to = new(dtype), 0 if direct is None else self.direct_to
        grads: dict[Any, Any] = {"input": dz}
        summed, stored = list[int](), list[int]()
        for place in wanted:
            own_shape, own_dtype = self.form(place)
            first, own = gradients_of(self.text, (Z, place), direct_to).outputs
            if kind_of(own_shape, len(shape)) == "vector":
                summed.append(place)
                grads[name_at(place)] = poisoned(like.new_empty(own_shape, dtype=own_dtype))
            elif first == own and own_dtype == dtype:
                grads[name_at(place)] = dz
            else:
                stored.append(place)
                grads[name_at(place)] = new(own_dtype)
        dvectors, results = (tuple([grads[name_at(place)] for place in places]) for places in (summed, stored))

        inputs = self.inputs(order := (Z, *summed, *stored), direct)
        # The plan leaves room for one tensor that lies as dz does, which the kernel reads as it would a preactivation.
        alike = [place for place in (Z, Y, DIRECT) if place in inputs and _is_like(inputs[place], dz)]
        place, at = (alike[0], inputs.pop(alike[0])) if alike else (-1, None)
        dtypes = tuple([result.dtype for result in results])
        generate = functools.partial(backward_of, self.text, order, direct_to, saved=place, stored=dtypes)
        layer = conv.NormAct(for_kernels(generate, inputs, len(shape))._replace(results=results))
        count = 1 if "beta" in needs or dvectors else 0
        sums = conv.dgrad_with_dact(target, dz, dgrad.operands, dgrad.skip, layer, Dact(at), count, dvectors)
        if "beta" in needs and sums is not None:
            grads["beta"] = poisoned(dz.new_empty(shape[1], dtype=getattr(self.bias, "dtype", None)))
            add_parts(target, sums, (grads["beta"],))
        for place in wanted:
            if (grad := grads[name_at(place)]).ndim != len(own_shape := self.form(place)[0]):  # in a batch of one
                grads[name_at(place)] = grad.view(own_shape)
        return {name: grad for name, grad in grads.items() if name in needs}

    @property
    def _bias_form(self) -> Form:
        shape, dtype = self.form(Z)
        return (shape[1], *[1] * (len(shape) - 2)), dtype if self.bias is None else self.bias.dtype


def _is_like(tensor: Tensor, dz: Tensor) -> bool:
    return (tensor.dtype, tensor.stride()) == (dz.dtype, dz.stride()) and not tensor.data_ptr() % 16


def _spread(shape: Sequence[int]) -> tuple[bool, ...]:
    return tuple([size != 1 for size in shape])


def _gradients(
    text: str, wanted: Ints, direct_to: int, inputs: Mapping[int, Any], goals: list[tuple[int, Form]]
) -> list[Tensor]:
    """For each goal, sum one of the `wanted` gradients to a form. The first input has the shape of z."""
    signature = tuple([(place, each.dtype, each.ndim) for place, each in inputs.items()])
    targets = tuple([(index, _spread(shape), dtype) for index, (shape, dtype) in goals])
    tensors = tuple(inputs.values())
    program, sources = _gradient_program(text, wanted, direct_to, signature, _spread(tensors[0].shape), targets)
    values = tensors + (FusedOp(program, None, tensors).run() if program else ())
    return [values[source] for source in sources]


@functools.lru_cache(maxsize=1024)
def _gradient_program(
    text: str,
    wanted: Ints,
    direct_to: int,
    signature: tuple[Any, ...],
    spread: tuple[bool, ...],
    targets: tuple[Any, ...],
) -> tuple[str, Ints]:
    """Return an expression's text, and the index of each target among its operands and then its results."""
    builder = Builder(f"{parse(text).name}_backward")
    inputs = {place: builder.tensor(index, dtype, rank) for index, (place, dtype, rank) in enumerate(signature)}
    wide = accumulator_dtype(signature[0][1])
    each = replayed(gradients_of(text, wanted, direct_to), inputs, wide) if GRAD in inputs else [inputs[DIRECT]]
    computed: dict[int, Any] = {}
    sources = []
    for index, target, dtype in targets:
        value = sum_to(builder.convert(each[index], wide), spread, target)
        origin = builder.nodes[value.node.args[0]] if value.node.op == "convert" else value.node
        if origin.op == "tensor" and origin.dtype == dtype:  # a gradient that is handed on as it came
            sources.append(origin.attribute)
        else:
            value = builder.convert(value, dtype)
            computed.setdefault(value.index, value)
            sources.append(len(signature) + list(computed).index(value.index))
    return builder.finish(list(computed.values())).text if computed else "", tuple(sources)
