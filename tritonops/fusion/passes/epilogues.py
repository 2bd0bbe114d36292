"""Gives each elementwise chain after a convolution, a linear layer or a norm to that layer's kernel.

A block knows a residual and a named activation. This step takes whatever else follows it, as a `Chain`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tritonops.autograd.blocks import LINEAR_AS_CONV_DTYPES, LinearLayer, Norm, block
from tritonops.autograd.chain import Chain
from tritonops.autograd.norm_chain import group_norm_with_chain
from tritonops.autograd.normalization import group_norm, instance_norm
from tritonops.codegen.activations import ACTIVATIONS
from tritonops.codegen.builder import Builder, Value, call
from tritonops.codegen.chain_epilogues import Z, input_at, suits_an_epilogue
from tritonops.codegen.expression import HALVES
from tritonops.errors import ArgumentError
from tritonops.fusion.graph.effects import Effects, is_fresh, mode_regions
from tritonops.fusion.graph.nodes import (
    ELEMENTWISE,
    REDUCTIONS,
    arguments,
    become,
    call_before,
    evaluated,
    example,
    first_argument,
    maker_of,
    name_of,
    nodes_in,
    only_user,
    steps,
)
from tritonops.fusion.passes.backward import results_reached
from tritonops.fusion.passes.blocks import Block, block_of, conv_block_of, is_convolution_of
from tritonops.fusion.passes.deferring import can_hand_on, hand_on
from tritonops.fusion.passes.examples import all_are
from tritonops.fusion.passes.links import is_cast, is_link, only_moves
from tritonops.fusion.passes.normal_form import addends_of
from tritonops.fusion.passes.precision import is_wide, note_narrow, roundings_of
from tritonops.fusion.passes.spelled_out import activation_of
from tritonops.kernels.common.indexing import accumulator_dtype

# Bounds on one epilogue, which keep it in registers. A tile is an operand that varies from pixel to pixel.
_MOST_STEPS, _MOST_OPERANDS, _MOST_TILES = 16, 6, 2
_OF_GROUP_NORM, _ACTIVATION = ("input", "num_groups", "weight", "bias", "eps"), ("activation", "negative_slope")


def fuse_epilogues(graph: fx.Graph) -> None:
    """Merge each block or norm with the chain that alone reads it.

    A chain between a result with other users and a convolution becomes a block of its own, for `share_epilogues`.
    """
    effects = Effects(graph)
    roundings = roundings_of(graph, effects)
    for last in graph.nodes:
        was_wide = is_wide(last, roundings[last])
        dtype = roundings[last] if was_wide else getattr(example(last), "dtype", None)
        if cast := _cast_of_a_sum(last):
            if _ends_a_chain(last) and _take_in(_gathered(last, effects), cast.meta["example_value"].dtype, effects):
                last.meta["example_value"] = cast.meta["example_value"]
                cast.replace_all_uses_with(last)
                graph.erase_node(cast)
        elif _ends_a_chain(last) and _take_in(_gathered(last, effects), dtype, effects) and was_wide:
            note_narrow(last, dtype)


def _cast_of_a_sum(node: fx.Node) -> fx.Node | None:
    """Return the only user of a sum, if that rounds it to half precision, as `y += x` does with a wider x."""
    user, like = only_user(node), example(node)
    if user is None or like is None or not (addends_of(node) and is_cast(user) and like.dtype == torch.float32):
        return None
    result = user.meta["example_value"]
    return user if result.dtype in HALVES and result.requires_grad == like.requires_grad else None


def _ends_a_chain(node: fx.Node) -> bool:
    """Whether its result must be stored. Otherwise the generated kernel of its users does the work at no cost."""
    return _is_step(node) and not all(map(_is_generated, node.users))


def _is_generated(node: fx.Node) -> bool:
    return name_of(node) in ELEMENTWISE | REDUCTIONS or (is_link(node) and not only_moves(node))


def _is_step(node: fx.Node) -> bool:
    if name_of(node) not in ELEMENTWISE or not is_fresh(node) or "onnx_node" in node.meta:  # whose dtypes may change
        return False
    tensors = [example(each) for each in (node, *node.all_input_nodes)]
    if not all(like is not None and like.is_floating_point() and like.layout == torch.strided for like in tensors):
        return False
    is_alike = len({(like.device, accumulator_dtype(like.dtype)) for like in tensors if like is not None}) == 1
    return is_alike and _traced([node], node.all_input_nodes) is not None


def _traced(members: Sequence[fx.Node], inputs: Sequence[fx.Node], first: Block | None = None) -> str | None:
    """Return these steps' text, if they suit an epilogue. z is the first input, before the activation of `first`."""
    builder = Builder("_".join(list(dict.fromkeys(map(name_of, members)))[:4]))
    values: dict[fx.Node, Any] = {node: input_at(builder, place) for place, node in enumerate(inputs, Z)}

    def activated(name: str, z: Value, slope: Any) -> Value:
        return ACTIVATIONS[name].value(z, *[slope] * ACTIVATIONS[name].parameters)

    if first and first.activation:
        values[inputs[0]] = activated(first.activation, values[inputs[0]], values.get(first.slope, first.slope))
    try:
        for node in members:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if (named := activation_of(node)) and not nodes_in(named):  # whose code is shorter than its formula's
                values[node] = activated(named[0], values[first_argument(node)], named[1])
            else:
                values[node] = call(name_of(node), *args, **{key: kwargs[key] for key in kwargs if key != "out"})
    except (ArgumentError, TypeError, IndexError):
        return None
    expression = builder.finish([values[members[-1]]])
    reads_all = expression.operands_read(expression.outputs) == list(range(Z, Z + len(inputs)))
    return expression.text if reads_all and suits_an_epilogue(expression) else None


def _gathered(last: fx.Node, effects: Effects) -> list[fx.Node]:
    """Return in order the steps that lead only to `last`. Later nodes are judged first, so a node's users have been."""
    members, waiting = [last], set(last.all_input_nodes)
    while waiting and len(members) <= _MOST_STEPS:
        waiting.remove(node := max(waiting))
        if set(members).issuperset(node.users) and _is_step(node) and not effects.obstacle(node, last, members):
            members.append(node)
            waiting.update(node.all_input_nodes)
    return members[::-1]


def _take_in(members: list[fx.Node], dtype: Any, effects: Effects) -> bool:
    """Make one call of these steps and the latest layer that they read. Returns whether there was one."""
    last = members[-1]
    inputs = list(dict.fromkeys(each for node in members for each in node.all_input_nodes if each not in members))
    if len(members) > _MOST_STEPS or len(inputs) > 1 + _MOST_OPERANDS or not all(map(effects.may_keep, members)):
        return False
    for source in sorted(inputs, reverse=True):
        norm, operands = _group_norm_of(source), [each for each in inputs if each is not source]
        found = block_of(source) or (norm and Block(norm["input"], None, norm, None, *map(norm.get, _ACTIVATION)))
        if not (found and _can_take_a_chain(source, found, last, operands)):
            continue
        text = _traced(members, [source, *operands, *nodes_in(found.slope)], found)
        chain: Any = text and Chain(text, tuple(operands), dtype)  # type: ignore[arg-type]
        if chain and set(members).issuperset(source.users) and not effects.obstacle(source, last, members):
            columns = [_along_channels(slopes, last) for slopes in nodes_in(found.slope)]
            chain = chain._replace(operands=(*operands, *columns))
            if norm:
                become(last, group_norm_with_chain, *map(norm.get, _OF_GROUP_NORM), chain)
            else:
                become(last, block, *found._replace(activation=chain, slope=0.0), **source.kwargs)
            last.meta["product_dtype"] = source.meta.get("product_dtype")
            effects.absorb(last, [source, *members[:-1]])
            return True
        if chain and _may_share(source, last, members):
            become(last, block, *Block(source, activation=chain))
            effects.absorb(last, members[:-1])
            return True
    return False


def _along_channels(slopes: fx.Node, user: fx.Node) -> fx.Node:
    """Return a view of PReLU's slopes that broadcasts along axis 1 of its user."""
    return evaluated(call_before(user, "view", slopes, (-1, *[1] * (user.meta["example_value"].ndim - 2))))


def _group_norm_of(node: fx.Node) -> dict[str, Any]:
    """Return the arguments of a group norm, or of an instance norm without running statistics as one of 0 groups."""
    named = arguments(node) if node.target in (group_norm, instance_norm) else {}
    is_plain = named.get("use_input_stats", True) is True and not (named.get("running_mean") or named.get("stats"))
    return {"num_groups": 0} | named if named and is_plain and not nodes_in(named["eps"]) else {}


def _can_take_a_chain(node: fx.Node, found: Block, last: fx.Node, operands: list[fx.Node]) -> bool:
    like, weight = example(node), example(getattr(found.product, "weight", None))
    if like is None or str(like.shape) != str(last.meta["example_value"].shape) or like.ndim < 2:
        return False
    if isinstance(found.activation, Chain) or isinstance(found.norm, fx.Node):
        return False
    is_prelu = found.activation == "leaky_relu" and example(found.slope) is not None and found.slope not in operands
    if nodes_in(found.slope) and not (is_prelu and len(operands) < _MOST_OPERANDS):
        return False
    if weight is None or _is_by_batch(found):  # then the norm's kernels apply it
        return bool(found.norm) and found.residual is None and not getattr(found.norm, "gate", None)
    if isinstance(found.product, LinearLayer):
        is_even = weight.ndim == 2 and all(type(size) is int and size % 8 == 0 for size in weight.shape)
        if isinstance(found.norm, Norm) or like.dtype not in LINEAR_AS_CONV_DTYPES or not is_even:
            return False
    shapes = [each.shape for each in map(example, operands) if each is not None]
    tiles = [shape for shape in shapes if sum(not all_are(size, 1) for size in shape) > 1]
    return len(tiles) + (found.residual is not None) <= _MOST_TILES


def _is_by_batch(found: Block) -> bool:
    return isinstance(found.norm, Norm) and found.norm.training is not False


def _may_share(z: fx.Node, y: fx.Node, members: Sequence[fx.Node]) -> bool:
    """Whether y goes only into a convolution, which comes before all the other users of z and can hand z on to them."""
    found, consumer = conv_block_of(maker_of(z)), only_user(y)
    if found is None or found.activation or _is_by_batch(found) or not (consumer and is_convolution_of(consumer, y)):
        return False
    return all(user > consumer and (is_fresh(user) or block_of(user)) for user in z.users if user not in members)


def share_epilogues(graph: fx.Graph) -> None:
    """Let a convolution store both its result z and a chain of z, as in x + conv(activation(x)).

    The chain's convolution hands z on, so that its dgrad can add their gradient.
    """
    for node in graph.nodes:
        _narrow_for_consumer(node)
    chains = [node for node in graph.nodes if (found := block_of(node)) and _is_only_a_chain(found)]
    if not chains:
        return
    effects, region, results = Effects(graph), mode_regions(graph), results_reached(graph)
    for node in reversed(chains):
        alone: Any = Block(*node.args)
        z, chain = alone.input, alone.activation
        conv, consumer = maker_of(z), only_user(node)
        if consumer is None or not _may_share(z, node, [node]) or conv.kwargs.get("defer_backward"):
            continue
        others, operands = [user for user in z.users if user is not node], nodes_in(chain)
        if not (can_hand_on(consumer, others, results, region) and region[conv] == region[node] == region[consumer]):
            continue
        if any(each > conv or effects.is_written(each) for each in operands):
            continue
        conv.update_arg(Block._fields.index("activation"), chain._replace(shares_z=True))
        conv.update_kwarg("defer_backward", True)
        conv.meta["steps"] = [*steps(conv), *steps(node)]
        consumer.replace_input_with(node, z)
        graph.erase_node(node)
        hand_on(consumer, z, others)


def _narrow_for_consumer(node: fx.Node) -> None:
    """Have a wide result stored narrow too, for a convolution that would cast it and that hands it on to the others."""
    conv, consumer = maker_of(node), only_user(node)
    found: Any = conv_block_of(conv)
    if not (found and isinstance(found.activation, Chain) and consumer and is_convolution_of(consumer, node)):
        return
    dtype = consumer.meta.get("product_dtype")
    is_handed_on = conv.kwargs.get("defer_backward") and consumer.kwargs.get("return_input")
    is_cast = found.activation.dtype != dtype and conv.meta.get("product_dtype") == dtype
    if is_handed_on and is_cast and not _is_by_batch(found):
        conv.update_arg(Block._fields.index("activation"), found.activation._replace(narrows=True))


def _is_only_a_chain(found: Block) -> bool:
    return isinstance(found.activation, Chain) and found.product is None and found.norm is None
