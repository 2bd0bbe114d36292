"""Symbolic sizes. Reading one from a tensor makes a second user of that tensor, which would keep it from fusing."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from tritonops._torch.compiler import PythonReferenceAnalysis, sympy_interp
from tritonops.fusion.graph.nodes import name_of

# The parts of a size's formula that can be written as nodes, by the names of their classes in SymPy and PyTorch.
_STEPS = {"Add", "Mul", "Pow", "PowByNatural", "FloorDiv", "CleanDiv", "Mod", "PythonMod", "Min", "Max"}
_STEPS |= {"IntTrueDiv", "FloatTrueDiv", "ToFloat", "FloorToInt", "CeilToInt", "TruncToInt"}


def _rounding(function: Any) -> Any:
    return staticmethod(lambda size, _: size.tracer.create_proxy("call_function", function, (size,), {}))


class _AsNodes(PythonReferenceAnalysis):
    """Writes a formula's steps as nodes, also those at which PyTorch's class cannot take a proxy."""

    int_truediv: Any = staticmethod(operator.truediv)
    floor_to_int, ceil_to_int, trunc_to_int = map(_rounding, (math.floor, math.ceil, math.trunc))


def _can_be_computed(formula: Any, symbols: Collection[Any]) -> bool:
    if formula in symbols or formula.is_Number:
        return True
    return type(formula).__name__ in _STEPS and all(_can_be_computed(part, symbols) for part in formula.args)


def sizes_before(node: fx.Node, sizes: Sequence[Any]) -> list[Any] | None:
    """Return each size as an int, or as a new node that computes it from the inputs. None if one cannot be."""
    tracer = fx.proxy.GraphAppendingTracer(node.graph)
    inputs = [(each.meta.get("example_value"), each) for each in node.graph.find_nodes(op="placeholder")]
    symbols = {size.node.expr: fx.Proxy(each, tracer) for size, each in inputs if isinstance(size, torch.SymInt)}
    results = []
    for size in sizes:
        if isinstance(size, torch.SymInt) and not _can_be_computed(size.node.expr, symbols):
            return None
        with node.graph.inserting_before(node):
            value = size if isinstance(size, int) else sympy_interp(_AsNodes, symbols, size.node.expr)
        if isinstance(value, fx.Proxy):
            value.node.meta.setdefault("example_value", size)
        results.append(value.node if isinstance(value, fx.Proxy) else int(value))
    return results


def compute_sizes_from_inputs(graph: fx.Graph) -> None:
    for node in graph.nodes:
        value = node.meta.get("example_value")
        if name_of(node) not in ("size", "shape", "numel") or not isinstance(value, (torch.SymInt, torch.Size)):
            continue
        if sizes := sizes_before(node, value if isinstance(value, torch.Size) else [value]):
            function, operand = (torch.Size, sizes) if isinstance(value, torch.Size) else (torch.sym_int, sizes[0])
            node.op, node.target, node.args, node.kwargs = "call_function", function, (operand,), {}
