"""Makes one generated kernel of each chain of elementwise operations and reductions."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tritonops._torch import pytree
from tritonops.autograd.fused import fuse
from tritonops.codegen import builder
from tritonops.codegen.expression import DTYPES, HALVES
from tritonops.errors import ArgumentError
from tritonops.fusion.graph.autocast import is_widened
from tritonops.fusion.graph.effects import Effects, is_fresh
from tritonops.fusion.graph.nodes import (
    ELEMENTWISE,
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
from tritonops.runtime.autocast import rules_of
from tritonops.runtime.routes import is_exporting_inference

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


def _call(step: _Step, values: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of a step, with the values in its slots."""
    args = tuple([_filled(arg, values) for arg in step.args])
    return args, {key: _filled(arg, values) for key, arg in step.kwargs.items()}


def _run(chain: Sequence[_Step], operands: Sequence[Any]) -> Tensor:
    """Take the steps one by one, on PyTorch's kernels."""
    values = list(operands)
    for step in chain:
        args, kwargs = _call(step, values)
        values.append(step.function(*args, **kwargs))
    return values[-1]


def _expression(chain: Sequence[_Step], operands: Sequence[Any], autocast_device: str | None) -> Any:
    """Take the steps on the generator's values, with the casts that autocast makes on that device."""
    values = list(operands)
    for step in chain:
        args, kwargs = _call(step, values)
        if autocast_device and _is_widened(step, values, autocast_device):
            args, kwargs = pytree.tree_map_only(_is_half, lambda value: value.float(), (args, kwargs))
        if step.name == "rdiv":
            values.append(builder.call("div", *args[::-1]))
        elif step.function is Tensor.where:
            values.append(args[0].where(*args[1:], **kwargs))
        else:
            values.append(builder.call(step.name, *args, **kwargs))
    return values[-1]


def _is_half(value: Any) -> bool:
    return isinstance(value, builder.Value) and value.dtype in HALVES


def _is_widened(step: _Step, values: list[Any], device: str) -> bool:
    call = _call(step, values)
    return pytree.tree_any(_is_half, call) and is_widened(step.function, *call, device)


def _chain_function(chain: Sequence[_Step]) -> Callable[..., Tensor]:
    """Return a function that runs the chain as one kernel.

    It takes the steps one by one for a tracer, on a CPU, where that is quicker, and if the generator refuses.
    """

    def expression(autocast: tuple[str, str] | None, *operands: Any) -> Any:
        return _expression(chain, operands, autocast and autocast[0])

    def run_chain(*operands: Any) -> Tensor:
        is_eager = not torch.compiler.is_compiling() and _EAGER_TYPES.issuperset(map(type, operands))
        if (is_eager or is_exporting_inference()) and not refusals:
            device = "cuda" if any(isinstance(each, Tensor) and each.is_cuda for each in operands) else "cpu"
            if device == "cuda" or modes.modes or not is_eager:
                try:
                    return kernel((device, rules_of[device]) if torch.is_autocast_enabled(device) else None, *operands)
                except (ArgumentError, TypeError, IndexError) as error:
                    result = _run(chain, operands)  # raises, if the fault lies with the operands
                    refusals.append(str(error))
                    return result
        return _run(chain, operands)

    expression.__name__ = "_".join(list(dict.fromkeys(step.name for step in chain))[:4])
    run_chain.__name__ = run_chain.__qualname__ = f"chain_{expression.__name__}"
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
    """Replace each chain with one call. It has one result, so a value that anything else reads stays a tensor."""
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
    """Return the chain that ends in `last`, in order. Later nodes are judged first, so all users of each have been."""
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
