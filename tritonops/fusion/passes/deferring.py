"""Which call may take a value that is left unfinished, and which may hand a value on to its other users."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import fx

from tritonops.fusion.graph.nodes import as_pair, maker_of, nodes_in
from tritonops.fusion.passes.blocks import block_of, conv_block_of

_FLAGS = "defer_backward", "defer_norm", "defer_gate", "squeezed"


def is_deferred(value: Any) -> bool:
    """Whether the call that makes it may give something other than a tensor."""
    return any(map(getattr(maker_of(value), "kwargs", {}).get, _FLAGS))


def takes_as_input(user: fx.Node, value: fx.Node) -> bool:
    found = block_of(user)
    takes_it = found is not None and found.product is not None and found.input is value
    # A convolution hands its input on to its own chain, as in x + 0.2 × conv(x).
    others = found._replace(activation=None) if found and conv_block_of(user) else user.args
    return takes_it and nodes_in(others).count(value) == 1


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
