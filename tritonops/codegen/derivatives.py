"""The backward pass of an expression, as another expression, which recomputes whatever it needs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tritonops.codegen.builder import Builder, Value
from tritonops.codegen.expression import CONVERSIONS, INPUTS, Expression, Node
from tritonops.codegen.functions import where
from tritonops.codegen.ties import shared_as_in_pytorch
from tritonops.geometry import Ints, axis_order
from tritonops.runtime import cached_plan

Rule = Callable[..., Any]  # (gradient, result, *arguments) -> the gradient of each argument, before it is summed


def _zeros(g: Value, y: Value, *args: Value) -> list[Value]:
    return [g.zeros_like() for _ in args]


def _shared(g: Any, a: Any, b: Any, loses: Any) -> Value:
    return where(loses, 0, where(a == b, g * 0.5, g))


def _clamp(name: str) -> Rule:
    return lambda g, y, *operands: shared_as_in_pytorch(name, g, *operands)


def _atan2(g: Any, y: Any, a: Any, b: Any) -> list[Value]:
    square = a * a + b * b
    scaled = where(square == 0, 0, g / where(square == 0, 1, square))
    return [scaled * b, -scaled * a]


def _extreme(g: Any, y: Any, x: Any) -> list[Value]:
    is_extreme = x == y
    return [g / g.builder.reduce("sum", is_extreme.to(g.dtype), y.node.attribute) * is_extreme]


def _m2(g: Any, y: Any, x: Any) -> list[Value]:
    dims = y.node.attribute
    return [2 * g * (x - g.builder.reduce("sum", x, dims) / g.builder.count(x, dims))]


def _inverse(order: Ints) -> Ints:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("trunc_divide", "floor_divide", "sign", "floor", "ceil", "trunc", "round"), _zeros),
    **dict.fromkeys((*CONVERSIONS, "expand", "stochastic_round", "kept"), lambda g, y, *args: [g]),
    "add": lambda g, y, a, b: [g, g],
    "sub": lambda g, y, a, b: [g, -g],
    "mul": lambda g, y, a, b: [g * b, g * a],
    "div": lambda g, y, a, b: [g / b, -g * (y / b)],
    "fmod": lambda g, y, a, b: [g, -g * g.builder.apply("trunc_divide", a, b)],
    "remainder": lambda g, y, a, b: [g, -g * (a // b)],
    "pow": lambda g, y, a, b: [
        where(b == 0, 0, g * (b * a ** (b - 1))),
        g * where((a == 0) & (b >= 0), 0, y * a.log()),
    ],
    "neg": lambda g, y, x: [-g],
    "abs": lambda g, y, x: [g * x.sign()],
    "sqrt": lambda g, y, x: [g / (2 * y)],
    "rsqrt": lambda g, y, x: [-0.5 * g * y**3],
    "exp": lambda g, y, x: [g * y],
    "exp2": lambda g, y, x: [g * y * math.log(2)],
    "expm1": lambda g, y, x: [g * (y + 1)],
    "log": lambda g, y, x: [g / x],
    "log2": lambda g, y, x: [g / (x * math.log(2))],
    "log10": lambda g, y, x: [g / (x * math.log(10))],
    "log1p": lambda g, y, x: [g / (x + 1)],
    "logit": lambda g, y, x: [where((x < 0) | (x > 1), math.nan, g / (x * (1 - x)))],
    "logaddexp": lambda g, y, a, b: [g / (1 + (b - a).exp()), g / (1 + (a - b).exp())],
    "erf": lambda g, y, x: [g * (2 / math.sqrt(math.pi)) * (-x * x).exp()],
    "erfc": lambda g, y, x: [g * (-2 / math.sqrt(math.pi)) * (-x * x).exp()],
    "erfinv": lambda g, y, x: [g * (math.sqrt(math.pi) / 2) * (y * y).exp()],
    "lerp": lambda g, y, a, b, weight: [g * (1 - weight), g * weight, g * (b - a)],
    "hardsigmoid": lambda g, y, x: [where(x.abs() < 3, g * (1 / 6), 0)],
    "hypot": lambda g, y, a, b: [g * (a / y), g * (b / y)],
    "copysign": lambda g, y, a, b: [where(a == 0, 0, g * (y / a)), g.zeros_like()],
    "sin": lambda g, y, x: [g * x.cos()],
    "cos": lambda g, y, x: [-g * x.sin()],
    "tan": lambda g, y, x: [g * (1 + y * y)],
    "asin": lambda g, y, x: [g * (1 - x * x).rsqrt()],
    "acos": lambda g, y, x: [-g * (1 - x * x).rsqrt()],
    "atan": lambda g, y, x: [g / (1 + x * x)],
    "atan2": _atan2,
    "sinh": lambda g, y, x: [g * x.cosh()],
    "cosh": lambda g, y, x: [g * x.sinh()],
    "asinh": lambda g, y, x: [g * (x * x + 1).rsqrt()],
    "acosh": lambda g, y, x: [g * (x * x - 1).rsqrt()],
    "atanh": lambda g, y, x: [g / (1 - x * x)],
    "relu": lambda g, y, x: [g.builder.apply("relu_backward", g, y)],
    "sigmoid": lambda g, y, x: [g * (1 - y) * y],
    "tanh": lambda g, y, x: [g * (1 - y * y)],
    "minimum": lambda g, y, a, b: [_shared(g, a, b, a > b), _shared(g, a, b, a < b)],
    "maximum": lambda g, y, a, b: [_shared(g, a, b, a < b), _shared(g, a, b, a > b)],
    **{name: _clamp(name) for name in ("clamp", "clamp_min", "clamp_max", "fmin", "fmax")},
    "prelu": lambda g, y, x, slope: [where(x > 0, g, g * slope), where(x > 0, 0, g * x)],
    "where": lambda g, y, condition, a, b: [None, where(condition, g, 0), where(condition, 0, g)],
    "sum": lambda g, y, x: [g.builder.expand(g, x)],
    "amax": _extreme,
    "amin": _extreme,
    "m2": _m2,
    "credit": lambda g, y, value, x, indices: [None, where(g.builder.index(x, y.node.attribute) == indices, g, 0)],
    "straight_through": lambda g, y, value, x: [None, g],
    "squeeze": lambda g, y, x: [g.builder.unsqueeze(g, y.node.attribute)],
    "unsqueeze": lambda g, y, x: [g.builder.squeeze(g, y.node.attribute)],
    "permute": lambda g, y, x: [g.builder.derive("permute", [g], g.dtype, _inverse(y.node.attribute))],
}
FROM_THEIR_RESULT = ("relu", "sigmoid", "tanh", "exp")  # these rules read y, and not x


def elementwise_gradients(grad: Value, result: Value, *inputs: Value) -> list[Value]:
    """Return the gradient of each input for each element of `result`, with no sum over a broadcast."""
    builder, found, stops = grad.builder, {result.index: grad}, [value.index for value in inputs]
    for index in range(result.index, min(stops), -1):
        node = builder.nodes[index]
        if index in found and index not in stops and node.op in RULES and node.dtype.is_floating_point:
            values = (Value(builder, each, is_number=False) for each in (index, *node.args))
            for arg, part in zip(node.args, RULES[node.op](found[index], *values), strict=False):
                if part is not None:
                    found[arg] = found[arg] + part if arg in found else part
    return [found[index] if index in found else grad.zeros_like() for index in stops]


class Pattern(NamedTuple):
    """All that a derivative knows of a call's shapes and strides."""

    spread: tuple[tuple[bool, ...], ...]  # for each dim of each node, whether its size is other than 1
    channels_last: bool
    operands: int


class Derivative(NamedTuple):
    """Slots number the forward's operands, then its results, then their gradients, then the results of `expression`."""

    expression: Expression | None  # None if each gradient is one that came in
    tensors: Ints  # the slots of its operands, with the numbers after the tensors
    numbers: Ints
    shape_only: frozenset[int]  # tensors whose values it never reads
    gradients: dict[int, int]  # for an operand of the forward, the slot of its gradient
    from_results: bool
    constant: Ints = ()  # the places of the forward's results that no wanted operand reaches


@cached_plan
def derivative(expression: Expression, pattern: Pattern, wanted: Ints) -> Derivative:
    """The gradients of the operands `wanted`, from the results alone if that is possible, as for relu."""
    given = tuple(range(len(expression.outputs)))
    frugal = partial_derivative(expression, pattern, wanted, given, True)
    if all(slot >= pattern.operands or slot in frugal.shape_only for slot in frugal.tensors):
        return frugal
    return partial_derivative(expression, pattern, wanted, given, False)


@cached_plan
def partial_derivative(
    expression: Expression, pattern: Pattern, wanted: Ints, given: Ints, from_results: bool
) -> Derivative:
    """The same, where only the results `given` have a gradient."""
    builder, nodes, outputs = Builder(f"{expression.name}_backward"), expression.nodes, expression.outputs
    values: list[Value] = []
    flows: list[bool] = []  # whether a node's gradient is of use
    for index, node in enumerate(nodes):
        if node.op == "index" and node.attribute is None:  # the backward's operands may lie in another order
            node = node._replace(attribute=axis_order(node.rank, pattern.channels_last))
        values.append(builder.add(node._replace(args=tuple(values[arg].index for arg in node.args))))
        if index in outputs and (node.op == "kept" or (from_results and node.op in FROM_THEIR_RESULT)):
            values[-1] = builder.tensor(pattern.operands + outputs.index(index), node.dtype, node.rank)
        sources = node.args[1:2] if node.op in ("credit", "straight_through") else node.reads
        reached = node.attribute in wanted if node.op == "tensor" else any(flows[arg] for arg in sources)
        flows.append(reached and node.dtype.is_floating_point and node.op != "detach")

    gradients: dict[int, Value] = {}

    def accumulate(index: int, gradient: Value) -> None:
        gradients[index] = gradients[index] + gradient if index in gradients else gradient

    for position in given:
        if flows[index := outputs[position]]:
            slot = pattern.operands + len(outputs) + position
            gradient, node = builder.tensor(slot, nodes[index].dtype, nodes[index].rank), nodes[index]
            if node.op != "concat":
                accumulate(index, gradient)
                continue
            for place, arg in enumerate(node.args):
                if flows[arg]:
                    attribute = node.attribute[0], place, len(node.args), 0
                    accumulate(arg, builder.derive("chunk", [gradient], node.dtype, attribute))
    for index in reversed(range(len(nodes))):
        node = nodes[index]
        if index not in gradients or node.op in ("tensor", "chunk"):
            continue
        if node.op not in RULES:
            raise NotImplementedError(f"{expression.name}: tritonops has no derivative of {node.op}")
        parts = RULES[node.op](gradients[index], values[index], *(values[arg] for arg in node.args))
        for arg, part in zip(node.args, parts, strict=False):
            if flows[arg] and part is not None:
                if node.op not in ("squeeze", "unsqueeze", "permute"):
                    part = sum_to(part, pattern.spread[index], pattern.spread[arg])
                accumulate(arg, builder.convert(part, nodes[arg].dtype))
    found = {nodes[index].attribute: value for index, value in gradients.items() if nodes[index].op == "tensor"}
    chunks = [index for index in gradients if nodes[index].op == "chunk"]
    for whole in dict.fromkeys(nodes[index].args[0] for index in chunks):
        own = [index for index in chunks if nodes[index].args[0] == whole]
        parts, (dim, _, count, _) = {nodes[i].attribute[1]: gradients[i] for i in own}, nodes[own[0]].attribute
        found[nodes[whole].attribute] = _joined(parts, dim, count, is_broadcast=not pattern.spread[whole][dim])
    constant = tuple(place for place, index in enumerate(outputs) if not flows[index])
    return _packed(builder, found, pattern.operands + 2 * len(outputs), from_results)._replace(constant=constant)


def _joined(parts: dict[int, Value], dim: int, count: int, is_broadcast: bool) -> Value:
    """Return the gradient of a tensor from those of some of its chunks, by their places."""
    some, *others = parts.values()
    if is_broadcast:
        return sum(others, some)
    return some.builder.derive("concat", [parts.get(i, some.zeros_like()) for i in range(count)], some.dtype, (dim,))


def sum_to(value: Value, spread: tuple[bool, ...], target: tuple[bool, ...]) -> Value:
    """Undo a broadcast from the pattern `target` to the pattern `spread`."""
    extra = len(spread) - len(target)
    dims = tuple(dim for dim, wide in enumerate(spread) if wide and (dim < extra or not target[dim - extra]))
    return value.builder.squeeze(value.builder.reduce("sum", value, dims) if dims else value, tuple(range(extra)))


def _packed(builder: Builder, found: dict[int, Value], first_result: int, from_results: bool) -> Derivative:
    """Operands share a gradient only if one `Value` was handed on to both, as PyTorch hands on one tensor."""
    computed = {id(value): value for value in found.values() if value.node.op != "tensor"}
    slots = {key: first_result + place for place, key in enumerate(computed)}
    gradients = {operand: slots.get(id(value), value.node.attribute) for operand, value in found.items()}
    if not computed:
        return Derivative(None, (), (), frozenset(), gradients, from_results)
    expression = builder.finish(list(computed.values()))
    tensors, numbers = (tuple(sorted(node.attribute for node in expression.nodes if node.op == op)) for op in INPUTS)
    shape_only = frozenset(tensors).difference(expression.operands_read(expression.outputs))

    def renumbered(node: Node) -> Node:
        return node._replace(attribute=(tensors + numbers).index(node.attribute)) if node.op in INPUTS else node

    expression = dataclasses.replace(expression, nodes=tuple(map(renumbered, expression.nodes)))
    return Derivative(expression, tensors, numbers, shape_only, gradients, from_results)
