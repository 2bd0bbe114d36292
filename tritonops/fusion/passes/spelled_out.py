"""Activations that exporters, and older models, write as several elementwise steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, cast

from torch import fx

from tritonops.autograd import activations
from tritonops.codegen.ties import share_at_a_tie
from tritonops.fusion.graph.effects import Effects, is_in_place
from tritonops.fusion.graph.nodes import become, example, is_number, name_of, nodes_in, only_user
from tritonops.fusion.passes.normal_form import activation_of, addends_of

# What is left of a product when its factor x is taken away: (function of x, the number that multiplies it).
Cofactor = tuple[Callable[..., Any], float]


def name_activations(graph: fx.Graph, effects: Effects) -> None:
    """x × sigmoid(x) is silu, x × (1 + erf(x / √2)) / 2 is gelu, and x × hardsigmoid(x) is hardswish."""
    for node in graph.nodes:
        if name_of(node) not in ("mul", "div") or not effects.may_keep(node):
            continue
        match = _Match()
        factors, scale = match.factors(node, is_root=True)
        for x, other in (factors, factors[::-1]) if len(factors) == 2 == len(nodes_in(factors)) else ():
            attempt = _Match(match.members)
            function, needed = attempt.cofactor(other, x) or (None, 0.0)
            is_float = (like := example(x)) is None or like.is_floating_point()
            if function is None or not is_float or not is_number(scale, needed):
                continue
            inner = sorted(attempt.members - {node})
            if not any(effects.obstacle(member, node, inner) for member in inner):
                become(node, function, x)
                effects.absorb(node, inner)
                node.meta["steps"] = [function.__name__]
                break


def _is_flat_at_its_bounds(clamp: fx.Node) -> bool:
    """Whether its gradient there is zero, as in hardswish. ONNX defines no gradient."""
    return "onnx_node" in clamp.meta or share_at_a_tie("clamp_min", 1) == 0


class _Match:
    """Collects the nodes that a pattern has gone through. Each has one user, so all can be erased."""

    def __init__(self, members: set[fx.Node] | None = None) -> None:
        self.members = set(members or ())

    def enters(self, value: Any, name: str, is_root: bool = False) -> bool:
        if not isinstance(value, fx.Node) or name_of(value) != name or is_in_place(value):
            return False
        if not (is_root or only_user(value)):
            return False
        self.members.add(value)
        return True

    def factors(self, value: Any, is_root: bool = False, depth: int = 3) -> tuple[list[Any], float]:
        """A product, as its tensors and the product of its numbers."""
        if is_number(value):
            return [], value
        if depth and isinstance(value, fx.Node) and len(value.args) == 2 and not value.kwargs:
            left, right = cast(tuple[Any, Any], value.args)
            if self.enters(value, "mul", is_root):
                (some, a), (more, b) = (self.factors(side, depth=depth - 1) for side in (left, right))
                return some + more, a * b
            if is_number(right) and right and self.enters(value, "div", is_root):
                some, a = self.factors(left, depth=depth - 1)
                return some, a / right
        return [value], 1.0

    def shifted(self, value: Any, by: float) -> Any:
        """a, if `value` is a + `by`."""
        a, b = (addends_of(value) if isinstance(value, fx.Node) else None) or (None, None)
        found = a if is_number(b, by) else b if is_number(a, by) else None
        return found if found is not None and self.enters(value, "add") else None

    def is_multiple(self, value: Any, x: fx.Node, scale: float) -> bool:
        factors, found = self.factors(value, depth=1)
        return factors == [x] and is_number(found, scale)

    def cofactor(self, value: fx.Node, x: fx.Node) -> Cofactor | None:
        operand = value.args[0] if value.args else None
        if operand is x and self.enters(value, "sigmoid"):
            return activations.silu, 1.0
        if operand is x and self.enters(value, "hardsigmoid"):
            return activations.hardswish, 1.0
        if activation_of(value) == ("relu6", 0.01) and self.enters(value, name_of(value)):
            return (activations.hardswish, 1 / 6) if self.shifted(operand, 3) is x else None
        if value.args[1:] == (0, 1) and _is_flat_at_its_bounds(value) and self.enters(value, "clamp"):
            return (activations.hardswish, 1.0) if self.is_multiple(self.shifted(operand, 0.5), x, 1 / 6) else None
        erf = self.shifted(value, 1)
        if self.enters(erf, "erf") and erf.args and self.is_multiple(erf.args[0], x, math.sqrt(0.5)):
            return activations.gelu, 0.5
        return None
