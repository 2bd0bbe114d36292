"""Lets the batch norms of a dense block share their statistics. `blocks/dense.py` says how."""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterator
from typing import Any

from torch import fx

from tritonops.autograd.blocks import Norm
from tritonops.autograd.blocks.dense import joined_statistics, measured, norm_from_statistics
from tritonops.fusion.graph.effects import Effects, is_fresh, mode_regions, written_by
from tritonops.fusion.graph.nodes import become, call_after, example, nodes_in, only_user
from tritonops.fusion.passes.backward import results_reached, return_input
from tritonops.fusion.passes.blocks import block_of
from tritonops.fusion.passes.examples import Memories, memories
from tritonops.fusion.passes.exposure import private
from tritonops.fusion.passes.joins import is_input_of, parts_along_channels


def _is_plain_norm(node: fx.Node) -> bool:
    """Whether it is a batch norm in training of a map, with at most an activation that has no tensor."""
    found: Any = block_of(node)
    if not found or found.product or found.residual is not None or any(node.kwargs.values()):
        return False
    norm, is_named = found.norm, isinstance(found.activation, str | None) and not nodes_in(found.slope)
    is_by_batch = isinstance(norm, Norm) and norm.training is True and norm.gate is None and not nodes_in(norm.eps)
    return is_by_batch and is_named and getattr(example(found.input), "ndim", 0) > 2


def _parts(value: fx.Node) -> list[fx.Node]:
    """Return the parts of a `cat` along channels, if each has its rank and dtype."""
    parts = parts_along_channels(value)
    forms = {None if like is None else (like.ndim, like.dtype) for like in map(example, (value, *parts))}
    return parts if len(forms) == 1 else []


def _leaves(value: fx.Node) -> Iterator[fx.Node]:
    yield from (leaf for part in _parts(value) for leaf in _leaves(part)) if _parts(value) else [value]


def share_statistics(graph: fx.Graph, writable: Memories) -> None:
    """Measure once each value that several batch norms read as part of a `cat`. This precedes `chain_gradients`."""
    norms = {node: set(_leaves(node.args[0])) for node in graph.nodes if _is_plain_norm(node)}
    readers = collections.Counter(leaf for leaves in norms.values() for leaf in leaves)
    joined = {leaf for leaves in norms.values() if len(leaves) > 1 for leaf in leaves}
    norms = {node: leaves for node, leaves in norms.items() if any(readers[each] > 1 for each in leaves & joined)}
    if not norms:
        return
    effects, region, results = Effects(graph), mode_regions(graph), results_reached(graph)
    known: dict[
        fx.Node, tuple[fx.Node, fx.Node]
    ] = {}  # for a value, the same as its measuring gives it, and statistics

    def is_steady(value: fx.Node, norm: fx.Node) -> bool:
        is_returned = any(user.op == "output" for user in value.users)  # then its own gradient may be asked for
        is_alike = region[value] == region[norm] and not (is_returned and _parts(value))
        return is_alike and not effects.is_written(value) and all(is_steady(part, norm) for part in _parts(value))

    def measure(value: fx.Node, before: fx.Node) -> tuple[fx.Node, fx.Node]:
        if value not in known and (parts := _parts(value)):
            parts, statistics = zip(*[measure(part, value) for part in parts], strict=True)  # type: ignore[assignment]
            value.args, value.kwargs = (list(parts), 1), {}
            known[value] = value, _without_example(call_after(value, joined_statistics, *statistics))
        elif value not in known:
            known[value] = _measured(value, before, writable)
        return known[value] if known[value][1] < before else _measured(value, before, writable)

    for node in [node for node in norms if is_steady(node.args[0], node)]:
        found: Any = block_of(node)
        (x, statistics), consumer = measure(found.input, node), only_user(node)
        defers = is_input_of(consumer, node) and region[consumer] == region[node] and "channels_last" in consumer.kwargs  # type: ignore[index, union-attr]
        # Or the backward of another head would run through this layer, which may be spent or updated by then.
        later = [user for user in found.input.users if user > node and user in results]
        is_ahead = all(not results[user] & ~results[node] and region[user] == region[node] for user in later)
        node.meta["writes"], node.meta["is_ahead"], users = written_by(node), is_ahead, list(node.users)
        rest = found.norm, found.activation, found.slope
        become(node, norm_from_statistics, x, statistics, *rest, defers=defers, shares=False)
        y, handed_on = _items(node, node)
        for user in users:
            user.replace_input_with(node, y)
        if is_ahead:
            known[found.input] = x, handed_on


def _measured(value: fx.Node, before: fx.Node, writable: Memories) -> tuple[fx.Node, fx.Node]:
    """Measure a value. Backward then reads it, where PyTorch's reads only the copy in a `cat`."""
    if writable & memories(value):
        value, original = call_after(before.prev, private, value), value
        value.meta["example_value"] = original.meta["example_value"]
    return _items(call_after(before.prev, measured, value), value)


def _without_example(node: fx.Node) -> fx.Node:
    node.meta["example_value"] = None  # it is no tensor
    return node


def _items(pair: fx.Node, like: fx.Node) -> tuple[fx.Node, fx.Node]:
    """Return the nodes of a call's two results: a value like this one, and statistics."""
    statistics, value = (call_after(pair, operator.getitem, pair, index) for index in (1, 0))
    value.meta["example_value"] = like.meta["example_value"]
    return value, _without_example(statistics)


def hand_on_normalized_values(graph: fx.Graph) -> None:
    """Let the convolution after such a norm hand the norm's input on to its later users, and so add their gradient."""
    for node in reversed(graph.find_nodes(op="call_function", target=norm_from_statistics)):
        if not (node.kwargs["defers"] and node.meta["is_ahead"]):
            continue
        x: Any = node.args[0]
        consumer: Any = only_user(next(user for user in node.users if user.args[1] == 0))
        later = [user for user in x.users if user > consumer and is_fresh(user)]
        if later:
            node.update_kwarg("shares", True)
            again = return_input(consumer, x)
            for user in later:
                user.replace_input_with(x, again)
