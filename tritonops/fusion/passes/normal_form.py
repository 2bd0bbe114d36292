"""Brings graphs from every source to one form: no needless calls or writes, and our functions."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from tritonops import _torch
from tritonops.fusion.graph.effects import is_fresh, is_in_place, is_unknown, mode_regions
from tritonops.fusion.graph.nodes import (
    CASTS,
    NEVER_AUTOCAST,
    SIZE_READS,
    arguments,
    become,
    bound,
    call_before,
    evaluated,
    example,
    first_argument,
    is_augmented,
    is_ours,
    name_of,
    nodes_in,
    spelling,
    with_example,
)
from tritonops.fusion.passes.replacements import attention, replacement_of

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def drop_idle_calls(graph: fx.Graph) -> None:
    """Those that return their input itself, and reads of sizes that nothing uses."""
    for node in reversed(graph.nodes):
        if (name_of(node) in SIZE_READS and not node.users) or node.target is _torch.log_api_usage:
            graph.erase_node(node)
        elif _is_idle(node):
            node.replace_all_uses_with(first_argument(node))
            graph.erase_node(node)


def _is_idle(node: fx.Node) -> bool:
    if name_of(node) in _DROPOUTS:
        named = arguments(node)
        return "training" in named and (named["training"] is False or named["p"] == 0)
    if node.op != "call_method" or node.target not in CASTS or {"copy", "memory_format"} & set(node.kwargs):
        return False
    before, after = example(node.args[0]), example(node)
    if before is None or after is None or any(arg is True for arg in node.args):
        return False
    return (before.dtype, before.device) == (after.dtype, after.device)


def part_allocations(graph: fx.Graph) -> None:
    """`x.new_empty(shape)` becomes `torch.empty`. It reads nothing of x, but as a user would keep x from fusing."""
    for node in graph.find_nodes(op="call_method", target="new_empty"):
        like = example(node)
        if like is not None and not node.kwargs and type(like) is _torch.FakeTensor:
            become(node, torch.empty, *node.args[1:], dtype=like.dtype, device=like.device)


def swap_functions(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.op == "call_method":
            function = getattr(torch.Tensor, node.target, None)
        elif node.op == "call_function":
            function = node.target
        else:
            continue
        if all("example_value" in source.meta for source in node.all_input_nodes):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: source.meta["example_value"])
            if replacement := replacement_of(function, args, kwargs):
                become(node, replacement, *node.args, **node.kwargs)
                if replacement is attention:
                    node.meta["steps"] = ["linear"]


def drop_idle_reshapes(graph: fx.Graph) -> None:
    """Erase each reshape to the same shape, if only calls that make new tensors read it. Snake has one at each end."""
    region = mode_regions(graph)
    for node in reversed(graph.nodes):
        before, after = example(first_argument(node)), example(node)
        if name_of(node) != "reshape" or before is None or after is None or "onnx_node" in node.meta:
            continue
        is_only_read = all(is_fresh(user) and region[user] == region[node] for user in node.users)
        if is_only_read and str(before.shape) == str(after.shape):
            node.replace_all_uses_with(first_argument(node))
            graph.erase_node(node)


def respell_power_iterations(graph: fx.Graph) -> None:
    """Make `w.H` `w.t()` and `normalize(x, out=u)` `u.copy_(normalize(x))`, so that chains can hold a spectral norm."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.matrix_H):
        if (like := example(node)) is not None and not like.is_complex():
            node.op, node.target = "call_method", "t"
    for node in graph.find_nodes(op="call_function", target=F.normalize):
        out, x = node.kwargs.get("out"), first_argument(node)
        like, given = example(out), example(x)
        if like is None or given is None or str(like.shape) != str(given.shape) or like.device != given.device:
            continue
        if like.requires_grad or given.requires_grad or like.dtype not in (given.dtype, torch.float32):
            continue
        wide = x if like.dtype == given.dtype else evaluated(call_before(node, "to", x, like.dtype))
        value = with_example(call_before(node, F.normalize, wide, *node.args[1:]), torch.empty_like(like))
        value.kwargs = {key: each for key, each in node.kwargs.items() if key not in ("input", "out")}
        node.op, node.target, node.args, node.kwargs = "call_method", "copy_", (out, value), {}


def remove_writes(graph: fx.Graph) -> None:
    """`y.relu_()` becomes `y = y.relu()` where nothing else can see y's memory."""
    places, region = {node: place for place, node in enumerate(graph.nodes)}, mode_regions(graph)
    rewritten = set()
    for node in graph.nodes:
        if not is_in_place(node):
            continue
        target = first_argument(node)
        target.replace_all_uses_with(node, lambda user, node=node: places[user] > places[node])
        is_private = (is_fresh(target) or target in rewritten) and all(
            user is node or is_fresh(user) for user in target.users
        )
        if is_private and region[target] == region[node] and _keeps_its_type(node, target):
            _make_pure(node)
            _round_to_its_type(node, target)
            rewritten |= {node} if node.target == "to" else set()
        else:
            node.meta["reason"] = "it writes in place to memory that other values can see"


def _keeps_its_type(node: fx.Node, target: fx.Node) -> bool:
    """Whether it would give the same values if it were not in place, once they are rounded to its own dtype."""
    name, like = name_of(node), example(target)
    if like is None or not like.is_floating_point() or name in _COMPARISONS:
        return False
    wide = _promoted(node, like.dtype)
    is_sum = name == "add" and wide.is_floating_point and all(each.ndim for each in _operands(node))
    return (name in NEVER_AUTOCAST or name == "dropout") and (wide == like.dtype or is_sum)


def _operands(node: fx.Node) -> list[torch.Tensor]:
    return [like for like in map(example, nodes_in((node.args, node.kwargs))) if like is not None]


def _promoted(node: fx.Node, dtype: torch.dtype) -> torch.dtype:
    return functools.reduce(torch.promote_types, [operand.dtype for operand in _operands(node)], dtype)


def _round_to_its_type(node: fx.Node, target: fx.Node) -> None:
    """Cast the sum that was `y += x` with a wider x, as under autocast a float32 skip connection is."""
    like = target.meta["example_value"]
    if (wide := _promoted(node, like.dtype)) != like.dtype:
        with node.graph.inserting_before(node):
            total = node.graph.node_copy(node)
        total.meta["example_value"] = node.meta["example_value"].to(wide)
        node.op, node.target, node.args, node.kwargs = "call_method", "to", (total, like.dtype), {}
        node.meta.pop("steps", None)


def _make_pure(node: fx.Node) -> None:
    name, named = spelling(node), arguments(node)
    if named.get("inplace"):
        named["inplace"] = False
        node.args, node.kwargs = (named.pop("input"),), named
    elif is_augmented(node):
        become(node, getattr(operator, {"div": "truediv"}.get(name[3:-2], name[3:-2])), *node.args)
    elif node.op == "call_method":
        node.target = name.removesuffix("_")
    else:
        node.target = getattr(F, name_of(node), None) or getattr(torch, name_of(node))


def _add(input: Any, other: Any, alpha: Any = 1) -> None: ...


def addends_of(node: fx.Node) -> tuple[Any, Any] | None:
    named = bound(_add, node) if name_of(node) == "add" and not is_in_place(node) else None
    return (named["input"], named["other"]) if named and named["alpha"] == 1 else None


def note_what_is_left(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if is_unknown(node):
            node.meta.setdefault("reason", "the pass does not know this call")
        elif node.op.startswith("call") and not is_ours(node) and _launches(node):
            node.meta.setdefault("reason", "tritonops has no kernel for this call")


def _launches(node: fx.Node) -> bool:
    """As far as the examples tell."""
    result, sources = example(node), [example(source) for source in node.all_input_nodes]
    if isinstance(several := node.meta.get("example_value"), (tuple, list)) and several:
        result = several[0] if isinstance(several[0], torch.Tensor) else None
    if result is None or getattr(node.target, "namespace", "") == "tritonops":
        return False
    if node.target is operator.getitem and sources[0] is None:  # one of several results
        return False
    return not any(source is not None and _torch.shares_memory(source, result) for source in sources)
