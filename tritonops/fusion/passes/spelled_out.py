"""Recognises activations in a graph, whether they are one call or are spelled out in several elementwise steps.

The steps and each activation's definition are both traced by the generator, and compared as normal forms.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tritonops.autograd.activations import function_named
from tritonops.codegen.activations import ACTIVATIONS, Definition
from tritonops.codegen.builder import Builder, Value, call
from tritonops.codegen.expression import CONVERSIONS
from tritonops.codegen.ties import share_at_a_tie
from tritonops.errors import ArgumentError
from tritonops.fusion.graph.effects import Effects, is_in_place
from tritonops.fusion.graph.nodes import ELEMENTWISE, become, example, first_argument, is_tensor, name_of, only_user

_MOST_STEPS = 8

Form = Any  # a number, the name of an operand, or a tuple of an op and its arguments' forms


def activation_of(node: fx.Node) -> tuple[str, Any] | None:
    """Return the name and the parameter under which an epilogue has this call. The parameter may be a node."""
    operands = node.all_input_nodes
    if not (_is_step(node) and operands and operands[0] is first_argument(node)):
        return None
    return _recognised([node], operands)


def name_activations(graph: fx.Graph) -> None:
    """Make one call of each activation that is spelled out, such as x × sigmoid(x)."""
    effects = Effects(graph)
    for node in graph.nodes:
        name_activation(node, effects)


def name_activation(node: fx.Node, effects: Effects, narrow: torch.dtype | None = None) -> bool:
    """Make one call of the steps that end in `node`, if they are an activation. Returns whether they were.

    An activation keeps the dtype of its input. If the steps widen it, that must be the dtype `narrow`.
    """
    members = _steps_to(node)
    if len(members) < 2 or not effects.may_keep(node):
        return False
    operands = {source: None for member in members for source in member.all_input_nodes if source not in members}
    for order in itertools.permutations(operands) if len(operands) <= 2 else ():
        found = _keeps_its_form(node, order, narrow) and _recognised(members, order)
        if found and not any(effects.obstacle(member, node, members[:-1]) for member in members[:-1]):
            become(node, function_named(found[0]), order[0], *[found[1]] * ACTIVATIONS[found[0]].parameters)
            effects.absorb(node, members[:-1])
            node.meta["steps"] = [found[0]]
            return True
    return False


def _keeps_its_form(node: fx.Node, operands: Sequence[fx.Node], narrow: torch.dtype | None) -> bool:
    x, result = example(operands[0]), example(node)
    if x is None or result is None:
        return len(operands) == 1 and (x is None or x.is_floating_point())
    return x.is_floating_point() and x.dtype in (result.dtype, narrow) and str(x.shape) == str(result.shape)


def _is_step(node: fx.Node) -> bool:
    if name_of(node) not in ELEMENTWISE or is_in_place(node) or node.kwargs.get("out") is not None:
        return False
    # Hardswish has no gradient at the bounds of its clamp. ONNX defines no gradient.
    return name_of(node) != "clamp" or "onnx_node" in node.meta or share_at_a_tie("clamp_min", 1) == 0


def _steps_to(last: fx.Node) -> list[fx.Node]:
    """Return `last`, after the elementwise steps that nothing else uses; or nothing, if those are too many."""
    members = [last] if _is_step(last) else []
    for member in members:
        members += [source for source in member.all_input_nodes if only_user(source) and _is_step(source)]
        if len(members) > _MOST_STEPS:
            return []
    return sorted(members)


def _recognised(members: list[fx.Node], operands: Sequence[fx.Node]) -> tuple[str, Any] | None:
    """Return the activation of the first operand that these steps compute, and its parameter."""
    if len(operands) > 2 or not all(map(is_tensor, operands)):
        return None
    values: dict[fx.Node, Any] = dict(zip(operands, _inputs(), strict=False))
    try:
        for node in members:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if len(members) > 1 and (inner := activation_of(node)) and not ACTIVATIONS[inner[0]].parameters:
                values[node] = ACTIVATIONS[inner[0]].value(values[first_argument(node)])
            else:
                values[node] = call(name_of(node), *args, **{key: kwargs[key] for key in kwargs if key != "out"})
    except (ArgumentError, TypeError, IndexError):
        return None
    form = _form(values[members[-1]])
    if isinstance(form, tuple) and form[0] in ACTIVATIONS and form[1] == "operand 0" and isinstance(form[-1], float):
        return form[0], form[-1]
    for name, definition in ACTIVATIONS.items():
        if definition.parameters == len(operands) - 1 and any(_same(form, each) for each in _forms(definition)):
            return name, operands[1] if definition.parameters else 0.01
    return None


def _inputs() -> list[Value]:
    builder = Builder("activation")
    return [builder.tensor(position, torch.float64, 0) for position in range(2)]


@functools.cache
def _forms(definition: Definition) -> list[Form]:
    ways = (definition.value, definition.function, *definition.spellings)
    return [_form(way(*_inputs()[: 1 + definition.parameters])) for way in ways]


def _form(value: Value) -> Form:
    """Return a normal form, in which the order of addends and factors and the place of a constant do not show."""
    op, attribute = value.node.op, value.node.attribute
    if op in ("tensor", "constant"):
        return f"operand {attribute}" if op == "tensor" else float(attribute)
    args = [_form(Value(value.builder, arg, is_number=False)) for arg in value.node.reads]
    if op in CONVERSIONS and isinstance(args[0], float):
        return args[0]
    if op == "div":
        op, args[1] = "mul", 1 / args[1] if isinstance(args[1], float) and args[1] else ("inverse", args[1])
    if op != "mul":
        return op, *(sorted(args, key=repr) if op == "add" else args)
    factors = [each for arg in args for each in (arg[1:] if isinstance(arg, tuple) and arg[0] == "mul" else [arg])]
    scale = math.prod([each for each in factors if isinstance(each, float)], start=1.0)
    factors = sorted([each for each in factors if not isinstance(each, float)], key=repr)
    return factors[0] if scale == 1 and len(factors) == 1 else ("mul", scale, *factors)


def _same(a: Form, b: Form) -> bool:
    """Whether two forms are equal, with their numbers as nearly so as float32 can hold them."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return math.isclose(a, b, rel_tol=1e-7) if isinstance(a, float) and isinstance(b, float) else a == b
