"""Lets the batch norms of a dense block share their statistics. `blocks/dense.py` says how."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

from torch import fx

from tritonops.autograd.blocks import Norm
from tritonops.autograd.blocks.dense import joined_statistics, measured, norm_from_statistics
from tritonops.fusion.graph.effects import Effects, is_fresh, mode_regions, written_by
from tritonops.fusion.graph.nodes import (
    as_pair,
    become,
    call_after,
    call_before,
    example,
    nodes_in,
    only_user,
    with_example,
)
from tritonops.fusion.passes.backward import results_reached
from tritonops.fusion.passes.blocks import block_of, is_convolution_of
from tritonops.fusion.passes.deferring import can_hand_on, hand_on
from tritonops.fusion.passes.examples import Memories, memories
from tritonops.fusion.passes.exposure import private_copy
from tritonops.fusion.passes.joins import parts_along_channels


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
    """Measure once each value that several batch norms read as part of a `cat`."""
    norms = {node: set(_leaves(node.args[0])) for node in graph.nodes if _is_plain_norm(node)}
    readers = collections.Counter(leaf for leaves in norms.values() for leaf in leaves)
    joined = {leaf for leaves in norms.values() if len(leaves) > 1 for leaf in leaves}
    norms = {node: leaves for node, leaves in norms.items() if any(readers[each] > 1 for each in leaves & joined)}
    if not norms:
        return
    effects, region, results = Effects(graph), mode_regions(graph), results_reached(graph)
    # For each value: the same as its measuring gives it, and its statistics.
    known: dict[fx.Node, tuple[fx.Node, fx.Node]] = {}

    def is_steady(value: fx.Node, norm: fx.Node) -> bool:
        is_returned = any(user.op == "output" for user in value.users)  # then its own gradient may be asked for
        is_alike = region[value] == region[norm] and not (is_returned and _parts(value))
        return is_alike and not effects.is_written(value) and all(is_steady(part, norm) for part in _parts(value))

    def measure(value: fx.Node, before: fx.Node) -> tuple[fx.Node, fx.Node]:
        if value not in known and (parts := _parts(value)):
            parts, statistics = zip(*[measure(part, value) for part in parts], strict=True)  # type: ignore[assignment]
            value.args, value.kwargs = (list(parts), 1), {}
            known[value] = value, with_example(call_after(value, joined_statistics, *statistics), None)
        elif value not in known:
            known[value] = _measured(value, before, writable)
        return known[value] if known[value][1] < before else _measured(value, before, writable)

    for node in [node for node in norms if is_steady(node.args[0], node)]:
        found: Any = block_of(node)
        consumer: Any = only_user(node)
        x, statistics = measure(found.input, node)
        defers = is_convolution_of(consumer, node) and region[consumer] == region[node]
        later = [user for user in found.input.users if user > node and user in results]
        node.meta["writes"], node.meta["is_ahead"] = written_by(node), can_hand_on(node, later, results, region)
        flags = {"defer_backward": defers and "channels_last" in consumer.kwargs, "shares": False}
        become(node, norm_from_statistics, x, statistics, found.norm, found.activation, found.slope, **flags)
        _, handed_on = as_pair(node)
        if node.meta["is_ahead"]:
            known[found.input] = x, handed_on


def _measured(value: fx.Node, before: fx.Node, writable: Memories) -> tuple[fx.Node, fx.Node]:
    """Measure a value. Backward then reads it, where PyTorch's reads only the copy in a `cat`."""
    if writable & memories(value):
        value = private_copy(value, before.prev)
    return as_pair(with_example(call_before(before, measured, value), example(value)))


def hand_on_normalized_values(graph: fx.Graph) -> None:
    """Let the convolution after such a norm hand the norm's input on to its later users, and so add their gradient."""
    for node in reversed(graph.find_nodes(op="call_function", target=norm_from_statistics)):
        if not (node.kwargs["defer_backward"] and node.meta["is_ahead"]):
            continue
        x: Any = node.args[0]
        consumer: Any = only_user(next(user for user in node.users if user.args[1] == 0))
        later = [user for user in x.users if user > consumer and is_fresh(user)]
        if later:
            node.update_kwarg("shares", True)
            hand_on(consumer, x, later)
