"""An elementwise chain as the activation of a hand-written kernel: its formula, its gradients and their Triton code.

A chain is an expression of z and further operands. It is traced in float64 and without axes, so one text serves every
dtype and rank. It runs in the accumulator's dtype, and rounds only its result.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch

from tritonops.codegen import epilogues
from tritonops.codegen.activations import ACTIVATIONS
from tritonops.codegen.builder import Builder, Value
from tritonops.codegen.derivatives import elementwise_gradients
from tritonops.codegen.expression import Expression, Node, parse
from tritonops.geometry import Ints
from tritonops.kernels.common.activations import ActivationFunction

# The positions of the operands, in a chain and in its gradients. DIRECT is what z or y gets from its other users.
GRAD, DIRECT, Y, Z, FIRST_OPERAND = range(5)

# Their code has no branch, for which an epilogue has no registers. They are continuous, so z need not be rounded first.
_OPS = frozenset({
    "tensor", "constant", "add", "sub", "mul", "div", "neg", "abs", "exp", "rsqrt", "sin", "cos", "minimum", "maximum",
    "clamp", "clamp_min", "clamp_max", "where", "lt", "le", "gt", "ge", "lerp", "hardsigmoid", *ACTIVATIONS,
})  # fmt: skip


def input_at(builder: Builder, position: int) -> Value:
    return builder.tensor(position, torch.float64, 0)


def suits_an_epilogue(expression: Expression) -> bool:
    return all(node.op in _OPS and node.dtype in (torch.float64, torch.bool) for node in expression.nodes)


def replayed(expression: Expression, inputs: Mapping[int, Value], dtype: torch.dtype) -> list[Value]:
    """Take the steps of a chain, or of its gradients, on these values and in this dtype."""
    builder, values = next(iter(inputs.values())).builder, dict[int, Value]()
    for index in expression.cone(expression.outputs):
        node = expression.nodes[index]
        own, args = dtype if node.dtype.is_floating_point else node.dtype, [values[arg] for arg in node.reads]
        if node.op == "tensor":
            values[index] = builder.convert(inputs[node.attribute], own)
        elif node.op == "constant":
            values[index] = builder.add(node._replace(dtype=own), is_number=True)
        else:
            values[index] = args[0] if node.op == "expand" else builder.derive(node.op, args, own, node.attribute)
    return [values[index] for index in expression.outputs]


@functools.lru_cache(maxsize=1024)
def gradients_of(text: str, wanted: Ints, direct_to: int = 0, from_y: bool = True) -> Expression:
    """Return the gradients of the inputs at the positions `wanted`, for each element. The first must be Z.

    `direct_to` is Y or Z, if that value has a DIRECT gradient too.
    """
    chain = parse(text)
    builder = Builder(chain.name)
    grad = input_at(builder, GRAD) + input_at(builder, DIRECT) if direct_to == Y else input_at(builder, GRAD)
    inputs = {position: input_at(builder, position) for position in chain.operands_read(chain.outputs)}
    (y,) = replayed(chain, inputs, torch.float64)
    dz, *others = elementwise_gradients(grad, y, *[inputs[position] for position in wanted])
    outputs = [dz + input_at(builder, DIRECT) if direct_to == Z else dz, *others]
    if from_y and y.node.op == "relu":  # its result tells its derivative, and the next layer keeps that anyway
        builder.nodes[y.index] = Node("tensor", (), torch.float64, 0, Y)
    return builder.finish(outputs)


@functools.lru_cache(maxsize=1024)
def reads_of(text: str, wanted: Ints, from_y: bool = True) -> frozenset[int]:
    """Return the positions whose values those gradients need."""
    gradients = gradients_of(text, wanted, from_y=from_y)
    return frozenset(gradients.operands_read(gradients.outputs))


def is_handed_on(text: str, position: int) -> bool:
    """Whether an operand's gradient is the incoming one, as for a residual that is added last."""
    gradients = gradients_of(text, (Z, position))
    return gradients.nodes[gradients.outputs[1]].op == "tensor"


def _inputs(order: Ints, **named: int) -> dict[int, str]:
    parameters = {position: epilogues.parameter(place) for place, position in enumerate(order)}
    return parameters | {position: name for name, position in named.items()}


@functools.lru_cache(maxsize=1024)
def forward_of(
    text: str, order: Ints, z_dtype: torch.dtype | None = None, wide: torch.dtype | None = None
) -> ActivationFunction:
    """Generate a chain whose parameters are the operands at the positions `order`.

    With a `z_dtype` it stores z too, and with `wide` its result once more in that dtype.
    """
    chain = parse(text)
    function = epilogues.forward_function(chain, _inputs(order, z=Z), z_dtype, wide is not None)
    is_long = epilogues.is_long(chain)
    return ActivationFunction(function, function, None, is_long, is_long, tuple(filter(None, (z_dtype, wide))))


@functools.lru_cache(maxsize=1024)
def backward_of(
    text: str,
    wanted: Ints,
    direct_to: int,
    order: Ints,
    saved: int,
    stored: tuple[torch.dtype, ...] = (),
    from_y: bool = True,
) -> ActivationFunction:
    """Generate `gradients_of`. The kernel gives it the input at `saved` as z, and stores the last results whole."""
    gradients = gradients_of(text, wanted, direct_to, from_y)
    function = epilogues.backward_function(gradients, _inputs(order, grad=GRAD, z=saved), len(wanted) - len(stored))
    return ActivationFunction(function, function, function, True, epilogues.is_long(gradients), stored)
