"""Which call may take a value that is left unfinished, and which may hand a value on to its other users."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import fx

from tritonops.autograd.blocks import block
from tritonops.autograd.blocks.deferred import finished
from tritonops.autograd.blocks.glu import glu_block
from tritonops.autograd.blocks.norms import group_norm_block
from tritonops.autograd.blocks.pooled import max_pool_of_norm
from tritonops.autograd.blocks.shuffled import shuffled_block
from tritonops.autograd.blocks.squeeze_excite import squeeze_map
from tritonops.fusion.graph.nodes import (
    as_pair,
    call_after,
    first_argument,
    maker_of,
    nodes_in,
    reads_once,
    with_example,
)
from tritonops.fusion.passes.blocks import block_of, conv_block_of

_FLAGS = "defer_backward", "defer_norm", "defer_gate", "squeezed"
# Each takes any kind of unfinished value as its input, and `block` as its residual too.
_CONSUMERS = block, glu_block, group_norm_block, max_pool_of_norm, shuffled_block, squeeze_map


def is_deferred(value: Any) -> bool:
    """Whether the call that makes it may give something other than a tensor."""
    return any(map(getattr(maker_of(value), "kwargs", {}).get, _FLAGS))


def takes_as_input(user: fx.Node, value: fx.Node) -> bool:
    found = block_of(user)
    takes_it = found is not None and found.product is not None and found.input is value
    # A convolution hands its input on to its own chain, as in x + 0.2 × conv(x).
    others = found._replace(activation=None) if found and conv_block_of(user) else user.args
    return takes_it and nodes_in(others).count(value) == 1


def finish_for_other_users(graph: fx.Graph) -> None:
    """Give a tensor to each user of an unfinished value that could not take it.

    A step flags a call for one consumer, but a later step may replace that or add another. The flag then costs its
    gain, and no more.
    """
    for value in [node for node in graph.nodes if is_deferred(node) and "is_pair" not in node.meta]:
        if others := [user for user in value.users if not _consumes(user, value)]:
            tensor = with_example(call_after(value, finished, value), value)
            for user in others:
                user.replace_input_with(value, tensor)


def _consumes(user: fx.Node, value: fx.Node) -> bool:
    places = first_argument(user), getattr(block_of(user), "residual", None)
    return takes_as_input(user, value) or (user.target in _CONSUMERS and value in places and reads_once(user, value))


def can_hand_on(
    consumer: fx.Node, others: Iterable[fx.Node], results: Mapping[fx.Node, int], region: Mapping[fx.Node, int]
) -> bool:
    """Whether the gradients from a value's `others` users may go through `consumer`.

    They must lead to no result that it does not. Otherwise the backward of another head would run through it, when it
    may be spent or updated.
    """
    return all(not results.get(user, -1) & ~results[consumer] and region[user] == region[consumer] for user in others)


def hand_on(consumer: fx.Node, value: fx.Node, others: Iterable[fx.Node] = ()) -> fx.Node:
    """Have a block return its input too, for these `others` users, whose gradient it then adds. Returns that node."""
    consumer.update_kwarg("return_input", True)
    _, again = as_pair(consumer, value)
    for user in others:
        user.replace_input_with(value, again)
    return again
