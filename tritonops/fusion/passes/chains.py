"""Makes one generated kernel of each chain of elementwise operations and reductions."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tritonops.autograd.fused import fuse
from tritonops.codegen import builder
from tritonops.codegen.expression import DTYPES
from tritonops.errors import ArgumentError
from tritonops.fusion.graph.effects import Effects, is_fresh
from tritonops.fusion.graph.nodes import (
    ELEMENTWISE,
    NEVER_AUTOCAST,
    REDUCTIONS,
    become,
    example,
    is_ours,
    is_tensor,
    name_of,
    spelling,
    steps,
)
from tritonops.fusion.passes.replacements import suits_kernels
from tritonops.runtime import modes

# Bounds on one kernel, which keep it in registers.
_MOST_STEPS = 32
_MOST_OPERANDS = 12
_EAGER_TYPES = frozenset({Tensor, torch.nn.Parameter, int, float, bool})
_DTYPES = tuple(DTYPES.values())


class _Slot:
    """The place of an operand, or of an earlier step's result."""

    def __init__(self, index: int) -> None:
        self.index = index


class _Step(NamedTuple):
    name: str  # the generator's
    function: Callable[..., Any]  # what the graph called
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _filled(argument: Any, values: list[Any]) -> Any:
    return values[argument.index] if isinstance(argument, _Slot) else argument


def _run(chain: Sequence[_Step], operands: Sequence[Any], symbolic: bool) -> Any:
    values = list(operands)
    for name, function, args, kwargs in chain:
        args = tuple([_filled(arg, values) for arg in args])
        kwargs = {key: _filled(arg, values) for key, arg in kwargs.items()}
        if not symbolic:
            values.append(function(*args, **kwargs))
        elif name == "rdiv":
            values.append(builder.call("div", *args[::-1]))
        elif name == "where" and function is Tensor.where:
            values.append(args[0].where(*args[1:], **kwargs))
        else:
            values.append(builder.call(name, *args, **kwargs))
    return values[-1]


def _chain_function(chain: Sequence[_Step]) -> Callable[..., Tensor]:
    """It takes the steps one by one for a tracer, on a CPU, where that is quicker, and if the generator refuses."""

    def expression(*operands: Any) -> Any:
        return _run(chain, operands, symbolic=True)

    def run_chain(*operands: Any) -> Tensor:
        if not (torch.compiler.is_compiling() or refusals) and _EAGER_TYPES.issuperset(map(type, operands)):
            on_gpu = any(isinstance(operand, Tensor) and operand.is_cuda for operand in operands)
            is_cast = follows_autocast and torch.is_autocast_enabled("cuda" if on_gpu else "cpu")
            is_cast = is_cast and any(getattr(operand, "itemsize", 0) == 2 for operand in operands)  # it only widens
            if (on_gpu or modes.modes) and not is_cast:
                try:
                    return kernel(*operands)
                except (ArgumentError, TypeError, IndexError) as error:
                    result = _run(chain, operands, symbolic=False)  # raises, if the fault lies with the operands
                    refusals.append(str(error))
                    return result
        return _run(chain, operands, symbolic=False)

    names = list(dict.fromkeys(step.name for step in chain))
    expression.__name__ = "_".join(names[:4])
    run_chain.__name__ = run_chain.__qualname__ = f"chain_{expression.__name__}"
    follows_autocast = not NEVER_AUTOCAST.issuperset(names)
    kernel = fuse(expression)
    refusals: list[str] = []
    run_chain.refusals = refusals  # type: ignore[attr-defined]
    return run_chain


def _is_link(node: fx.Node) -> bool:
    name = name_of(node)
    if name not in ELEMENTWISE and name not in REDUCTIONS and name != "rdiv":
        return False
    if not is_tensor(node) or not is_fresh(node) or len(node.args) + len(node.kwargs) == (name == "where"):
        return False
    if name == "addcdiv" and len(node.args) > 3:  # an old signature, with the factor second
        return False
    direct = [arg for arg in (*node.args, *node.kwargs.values()) if isinstance(arg, fx.Node)]
    if set(direct) != set(node.all_input_nodes) or (name in REDUCTIONS and len(direct) != 1):
        return False
    result, known = example(node), [example(source) for source in direct]
    if not all(suits_kernels(tensor, _DTYPES) for tensor in (result, *known) if tensor is not None):
        return False
    # Integer division by zero raises in PyTorch, and the CPU's scalars are not worth a launch.
    return result is None or result.is_floating_point() or result.dtype == torch.bool


def _reduced_axes(node: fx.Node) -> Any:
    if name_of(node) not in REDUCTIONS:
        return None
    axes = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", node.kwargs.get("axis"))
    return tuple(axes) if isinstance(axes, (tuple, list)) else (axes,)


def fuse_chains(graph: fx.Graph, effects: Effects) -> None:
    """A chain has one result, so every value that anything else reads stays a tensor of autograd's graph."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    links = set()
    for node in filter(_is_link, graph.nodes):
        if effects.may_keep(node):
            links.add(node)
        else:
            node.meta["reason"] = "a tensor that the kernel would keep for backward may be written to later"
    for last in reversed(graph.nodes):
        if last in links:
            members = _gather(last, links, places, effects)
            links.difference_update(members)
            if len(members) > 1 or not is_ours(last):
                _replace(members, effects)


def _gather(last: fx.Node, links: set[fx.Node], places: dict[fx.Node, int], effects: Effects) -> list[fx.Node]:
    """The chain that ends in `last`, in order. Later nodes are judged first, so all users of each have been."""
    members, axes = {last}, _reduced_axes(last)
    operands = set(last.all_input_nodes)
    waiting = [(-places[node], node) for node in operands]
    heapq.heapify(waiting)
    while waiting and len(members) < _MOST_STEPS:
        _, node = heapq.heappop(waiting)
        if node not in links or not members.issuperset(node.users):
            continue
        own_axes, new = _reduced_axes(node), set(node.all_input_nodes) - operands
        if (axes and own_axes and axes != own_axes) or len(operands) + len(new) > _MOST_OPERANDS + 1:
            continue
        if reason := effects.obstacle(node, last, members):
            node.meta["reason"] = f"not fused with {steps(last)[0]}: {reason}"
            continue
        members.add(node)
        axes, operands = axes or own_axes, (operands | new) - {node}
        for source in new:
            heapq.heappush(waiting, (-places[source], source))
    return sorted(members, key=places.__getitem__)


def _replace(members: list[fx.Node], effects: Effects) -> None:
    operands = list(dict.fromkeys(source for node in members for source in node.all_input_nodes))
    operands = [source for source in operands if source not in members]
    slots = {node: _Slot(index) for index, node in enumerate((*operands, *members))}

    def slot(argument: Any) -> Any:
        if isinstance(argument, list):  # fx's own kind of list, which Dynamo cannot pass on
            return list(argument)
        return slots[argument] if isinstance(argument, fx.Node) else argument

    chain = []
    for node in members:
        function = getattr(Tensor, spelling(node)) if node.op == "call_method" else node.target
        kwargs = {key: slot(value) for key, value in node.kwargs.items() if key != "out"}
        chain.append(_Step(name_of(node), function, tuple(map(slot, node.args)), kwargs))  # type: ignore[arg-type]
    reason = members[-1].meta.get("reason")
    become(members[-1], _chain_function(chain), *operands)
    effects.absorb(members[-1], members[:-1])
    if reason:
        members[-1].meta["reason"] = reason


def is_chain(node: fx.Node) -> bool:
    return hasattr(node.target, "refusals")
