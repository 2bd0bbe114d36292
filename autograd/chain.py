"""An elementwise chain after a convolution or a norm, such as a scaled residual, a conditioning or Snake.

The kernel that makes z applies the chain in place of an activation. This file has what those kernels' ops share: how
each operand is read, what backward keeps, and the chain and its gradients as passes of their own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.common.arguments import is_channels_last, needs_gradient
from tritonops.autograd.common.generated import FusedOp
from tritonops.autograd.common.records import Gradients, Names
from tritonops.autograd.elementwise import add, sub
from tritonops.autograd.fused import fuse
from tritonops.codegen.builder import Builder
from tritonops.codegen.chain_epilogues import DIRECT, FIRST_OPERAND, GRAD, Y, Z, gradients_of, reads_of, replayed
from tritonops.codegen.derivatives import sum_to
from tritonops.codegen.expression import parse
from tritonops.geometry import Ints, broadcasts_to
from tritonops.kernels.arguments import Maybe
from tritonops.kernels.common.activations import ActivationFunction, ActivationSpec, KernelActivation
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.runtime import spec_of

Form = tuple[Ints, torch.dtype]  # a tensor's shape and dtype


class Chain(NamedTuple):
    """What a block takes in place of an activation: an expression of z and of operands that broadcast to z."""

    text: str
    operands: tuple[Tensor, ...]
    dtype: torch.dtype  # of its result
    shares_z: bool = False  # whether z has other users too
    narrows: bool = False  # whether a convolution would cast its result, which has other users too

    def fits(self, shape: Sequence[int], like: Tensor) -> bool:
        """Whether a kernel that computes a z of this shape, with the dtype and device of `like`, can apply it."""
        wide = accumulator_dtype(like.dtype)
        return accumulator_dtype(self.dtype) == wide and all(
            each.device == like.device and accumulator_dtype(each.dtype) == wide and broadcasts_to(each.shape, shape)
            for each in self.operands
        )

    def with_operand(self, old: Any, new: Tensor) -> Chain:
        return self._replace(operands=tuple([new if each is old else each for each in self.operands]))

    def applied(self, z: Tensor) -> Tensor:
        """Apply it in a pass of its own."""
        return _applied(self.text, self.dtype, z, *self.operands)

    def evaluated(self, z: Tensor) -> Tensor:
        """Apply it in plain PyTorch, or for the backward of an exported program as an op, which has a derivative."""
        (text, *_), tensors, _ = _applied._prepare((self.text, self.dtype, z, *self.operands), {})
        op = FusedOp(text, None, tuple(tensors))
        return (op.run() if needs_gradient(*tensors) else op.reference())[0]

    @property
    def wanted(self) -> Ints:
        """The positions of z, and of the operands that need a gradient."""
        return Z, *[place for place, each in enumerate(self.operands, FIRST_OPERAND) if needs_gradient(each)]

    @property
    def reads(self) -> frozenset[int]:
        """The positions whose values backward needs."""
        return reads_of(self.text, self.wanted)


class Shared(NamedTuple):
    """The results of a block for the product after it, and for the other users: of z, or of a result that `narrows`."""

    y: Tensor
    z: Tensor


@fuse
def _applied(text: str, dtype: torch.dtype, *values: Any) -> Any:
    return replayed(parse(text), dict(enumerate(values, Z)), accumulator_dtype(dtype))[0].to(dtype)


def kind_of(shape: Sequence[int], rank: int) -> Literal["vector", "image", "tile"]:
    """Say whether an operand of a z of this rank varies only along the channels, only along the batch, or otherwise."""
    axes = [axis for axis, size in enumerate(shape, rank - len(shape)) if size != 1]
    return "vector" if axes in ([], [1]) else "image" if axes == [0] else "tile"


def for_kernels(
    generate: Callable[[Ints], ActivationFunction], inputs: Mapping[int, Tensor], rank: int, by_image: bool = True
) -> KernelActivation:
    """Sort a chain's inputs by how a kernel reads them, and `generate` its function for that order of positions."""
    kinds: dict[str, dict[int, Tensor]] = {"vector": {}, "tile": {}, "image": {}}
    for position, tensor in inputs.items():
        kind = kind_of(tensor.shape, rank)
        is_tile = kind == "image" and not (by_image and tensor.is_contiguous())
        kinds["tile" if is_tile else kind][position] = tensor
    vectors, tiles, images = (tuple(each.values()) for each in kinds.values())
    steps = tuple([vector.stride(1 - rank) if vector.numel() > 1 else 0 for vector in vectors])
    function = generate(tuple([position for each in kinds.values() for position in each]))
    spec = ActivationSpec(function, steps, tuple(map(spec_of, tiles)))
    return KernelActivation(spec, 0.0, (*vectors, *tiles) or None, images)


class KeptChain(NamedTuple):
    """What the backward of a chain reads. Its gradients are named "input" for z, "beta" and the operands' indices.

    "beta" is the bias of the layer that made z: z includes its value, but passes it no gradient.
    """

    text: str
    forms: Any  # the `Form` of z and of each operand
    channels_last: bool
    direct_to: int  # the position of the value that has other users, Y or Z; or 0
    bias: Maybe
    tensors: tuple[Tensor, ...]  # y, z and the operands, with None for each that is not read

    @staticmethod
    def of(chain: Chain, y: Tensor, z: Tensor, bias: Maybe = None) -> KeptChain:
        """Keep what the gradients read. If that is not z, then z need have no values."""
        values, reads = (y, z, *chain.operands), chain.reads
        forms = tuple([(tuple(each.shape), each.dtype) for each in values[1:]])
        tensors: Any = tuple([each if place in reads else None for place, each in enumerate(values, Y)])
        direct_to = Z if chain.shares_z else Y if chain.narrows else 0
        return KeptChain(chain.text, forms, is_channels_last(y), direct_to, bias, tensors)

    def form(self, position: int) -> Form:
        return self.forms[position - Z]

    def inputs(self, wanted: Ints, direct: Maybe) -> dict[int, Tensor]:
        """Return by position all that the `wanted` gradients read, but for the incoming one."""
        reads = reads_of(self.text, wanted)
        found = {place: tensor for place, tensor in enumerate(self.tensors, Y) if place in reads}
        return found if direct is None else found | {DIRECT: direct}

    def backward(self, needs: Names, dy: Maybe, direct: Maybe = None) -> Gradients:
        """Compute the gradients in one generated pass, which has derivatives. `direct` is from the other users."""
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

    @property
    def _bias_form(self) -> Form:
        shape, dtype = self.form(Z)
        return (shape[1], *[1] * (len(shape) - 2)), dtype if self.bias is None else self.bias.dtype


def positions_in(needs: Names) -> Ints:
    """Return the positions of z, and of the operands among `needs`."""
    return Z, *[name + FIRST_OPERAND for name in needs if isinstance(name, int)]


def name_at(position: int) -> Any:
    return "input" if position == Z else position - FIRST_OPERAND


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
