"""Lets each product's dgrad, and each norm's last pass, do the work that would follow it in backward."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

from torch import fx

from tritonops.autograd.blocks import LINEAR_AS_CONV_DTYPES, LinearLayer
from tritonops.autograd.blocks.norms import group_norm_block
from tritonops.autograd.blocks.squeeze_excite import excite_map
from tritonops.autograd.chain import Chain
from tritonops.autograd.normalization import group_norm, instance_norm_in_layout
from tritonops.fusion.graph.effects import Effects, is_fresh, mode_regions
from tritonops.fusion.graph.nodes import (
    SIZE_READS,
    arguments,
    become,
    example,
    first_argument,
    name_of,
    nodes_in,
    only_user,
    reads_once,
)
from tritonops.fusion.passes.blocks import block_of, conv_block_of
from tritonops.fusion.passes.deferring import hand_on, takes_as_input

_WITHOUT_GRADIENT = frozenset({
    "detach", "data", "eq", "ne", "lt", "le", "gt", "ge", "argmax", "argmin", "zeros_like", "ones_like", *SIZE_READS,
})  # fmt: skip


def _group_norm_of(node: fx.Node) -> dict[str, Any]:
    """Return the arguments that `group_norm_block` takes in place of this call, or none if it cannot stand in."""
    if node.target not in (group_norm, instance_norm_in_layout, group_norm_block):
        return {}
    named = {"num_groups": 0, **arguments(node)}
    named["slope"] = named.pop("negative_slope", named.get("slope"))
    return {} if named["stats"] or nodes_in(named["num_groups"]) else named


def _normalizes(user: fx.Node, value: fx.Node) -> bool:
    """Whether it is a norm of `value` whose backward can add another gradient, and sum the result."""
    found = block_of(user)
    is_batch_norm = (
        found and found.norm and not (found.product or found.residual or isinstance(found.activation, Chain))
    )
    is_norm = is_batch_norm or _group_norm_of(user)
    return bool(is_norm) and first_argument(user) is value and reads_once(user, value)


def _as_block(node: fx.Node) -> fx.Node:
    """Make a group norm the call that takes a block's flags."""
    if named := _group_norm_of(node):
        operands = [named.pop(name) for name in ("input", "num_groups", "weight", "bias", "eps", "activation", "slope")]
        become(node, group_norm_block, *operands, **{key: value for key, value in named.items() if value})
    return node


def keep_lines_channels_last(graph: fx.Graph) -> None:
    """Let a group norm between 1-D convolutions keep their layout, where PyTorch's turns channels-first."""
    for node in graph.find_nodes(op="call_function", target=group_norm):
        if node.meta.get("any_layout") and getattr(example(node), "ndim", 0) == 3 and _group_norm_of(node):
            _as_block(node).update_kwarg("any_layout", True)


def chain_gradients(graph: fx.Graph) -> None:
    """Flag the blocks whose backward can be fused. A value that leaves the graph needs its own gradient whole."""
    effects = Effects(graph)
    places = {node: place for place, node in enumerate(graph.nodes)}
    readers, region = set(filter(is_fresh, graph.nodes)), mode_regions(graph)
    results = results_reached(graph)

    def count_returning(value: fx.Node, users: list[fx.Node]) -> int:
        """Count the first users that are convolutions or norms that may each hand the value on to the next user."""
        heads = (results[user] if _has_gradient(user) else 0 for user in reversed(users))
        later = list(itertools.accumulate(heads, operator.or_))[::-1]
        for count, user in enumerate(users[:-1]):
            # Or the backward of another head would run through this layer, which may be spent or updated by then.
            hands_on = (conv_block_of(user) and takes_as_input(user, value)) or _normalizes(user, value)
            if later[count] & ~results[user] or not hands_on:
                return count
        return len(users) - 1

    for value in reversed(list(graph.nodes)):
        if not value.users or not readers.issuperset(value.users) or effects.is_written(value):
            continue
        users = sorted(value.users, key=places.__getitem__)
        # A region goes on after a `no_grad` block, so the first user needs a check of its own.
        is_taken = takes_as_input(users[0], value) or _normalizes(users[0], value)
        if not is_taken or not region[value] == region[users[0]] == region[users[-1]]:
            continue
        count = count_returning(value, users)
        if (len(users) == 1 or count) and _has_work_to_defer(value, users[0]):
            _as_block(users[0])
            _as_block(value).update_kwarg("defer_backward", True)
            _defer_shortcut_norm(value, effects)
        handed_on = value
        for place, user in enumerate(users if count else ()):
            user.replace_input_with(value, handed_on)
            handed_on = hand_on(_as_block(user), handed_on) if place < count else handed_on


def _defer_shortcut_norm(node: fx.Node, effects: Effects) -> None:
    """Leave a batch norm whose result is only the residual of another to that one's pass, forward and backward."""
    found: Any = block_of(node)
    shortcut = found and found.norm and found.activation and conv_block_of(found.residual)
    if shortcut and shortcut.norm and not (shortcut.residual or shortcut.activation):
        is_only_residual = only_user(found.residual) and reads_once(node, found.residual)
        if is_only_residual and not effects.obstacle(found.residual, node):
            found.residual.update_kwarg("defer_norm", True)


def note_results_reached(graph: fx.Graph) -> None:
    """Store `results_reached` in the nodes, before a chain such as `x * (y > 0)` hides that y gets no gradient."""
    for node, results in results_reached(graph).items():
        node.meta["results"] = results


def results_reached(graph: fx.Graph) -> dict[fx.Node, int]:
    """Map each node to the results of the graph whose backward gets to it, as a bit for each."""
    places = {node: place for place, node in enumerate(graph.output_node().all_input_nodes)}
    reached: dict[fx.Node, int] = {}
    for node in reversed(graph.nodes):
        masks = [1 << places[node]] if node in places else []
        masks += [reached[user] for user in node.users if user.op != "output" and _has_gradient(user)]
        found = functools.reduce(operator.or_, masks) if masks else 0
        noted = node.meta.get("results", found)
        reached[node] = found if found == noted else found & noted  # equal masks stay one object
    return reached


def _has_gradient(node: fx.Node) -> bool:
    like = example(node)
    is_discrete = like is not None and not (like.is_floating_point() or like.is_complex())
    return not is_discrete and name_of(node) not in _WITHOUT_GRADIENT


def _has_work_to_defer(node: fx.Node, consumer: fx.Node) -> bool:
    found = block_of(node)
    if _normalizes(consumer, node):  # which can only sum a bias's gradient
        return bool(found and conv_block_of(node) and found.product.bias and not (found.norm or found.activation))  # type: ignore[union-attr]
    if found is None:
        return bool(conv_block_of(consumer) and (_group_norm_of(node) or (node.target is excite_map and node.args[3])))
    if conv_block_of(consumer):
        has_work = found.norm or found.activation or (found.product and found.product.bias)
        return bool(has_work) and not isinstance(found.product, LinearLayer)
    # An imported graph's examples may yet change their dtype.
    can_chain = "onnx_node" in node.meta or getattr(example(node), "dtype", None) in (None, *LINEAR_AS_CONV_DTYPES)
    return isinstance(found.product, LinearLayer) and bool(found.activation) and not found.norm and can_chain
