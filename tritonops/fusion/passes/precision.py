"""Decides which values that autocast makes float32 may be stored in half precision.

Such a value must go on to convolutions and linear layers, which would round it anyway. On the way it may pass through
activations, pools, residual sums and ops that only move values.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from tritonops.autograd.interpolation import interpolate
from tritonops.autograd.normalization import group_norm, layer_norm
from tritonops.autograd.randomness import dropout
from tritonops.codegen.expression import HALVES
from tritonops.fusion.graph.effects import Effects, is_in_place
from tritonops.fusion.graph.nodes import (
    MAX_AND_AVG_POOLS,
    SIZE_READS,
    arguments,
    evaluated,
    example,
    first_argument,
    name_of,
    nodes_in,
    with_example,
)
from tritonops.fusion.passes.blocks import block_of, is_product_of
from tritonops.fusion.passes.examples import size_hints
from tritonops.fusion.passes.normal_form import addends_of
from tritonops.fusion.passes.spelled_out import activation_of

NORMS = (layer_norm, group_norm)

# They only move values, so rounding before them or after them is the same.
_VIEWS = frozenset({"permute", "transpose", "movedim", "flatten", "unflatten", "reshape", "squeeze", "unsqueeze"})
_MOVES = _VIEWS | {"cat", "contiguous", "view", "getitem", "pad", "roll", "flip", "pixel_shuffle", "pixel_unshuffle"}

# For a value that may be stored narrow, the dtype to which all that it leads to would round it.
Roundings = dict[fx.Node, torch.dtype | None]


def roundings_of(graph: fx.Graph, effects: Effects) -> Roundings:
    """Find the values that may be stored narrow. None leads to a norm, which would magnify its rounding."""
    roundings: Roundings = {}

    def rounding_by(user: fx.Node, value: fx.Node) -> torch.dtype | None:
        if block_of(user):
            return user.meta.get("product_dtype") if is_product_of(user, value) else None
        return _before(user, value, roundings[user]) if passes_on(user) else None

    for node in reversed(graph.nodes):
        dtypes = {rounding_by(user, node) for user in node.users if name_of(user) not in SIZE_READS - {"dtype"}}
        roundings[node] = dtypes.pop() if len(dtypes) == 1 and not effects.is_written(node) else None
    return roundings


def _before(user: fx.Node, value: fx.Node, dtype: torch.dtype | None) -> torch.dtype | None:
    """Return the dtype that will do for a value, if `dtype` will for the result of its `user`.

    A mean may fit in float16 where its terms do not. If a product reads those too, they overflow in PyTorch as well.
    """
    is_averaged = dtype == torch.float16 and "avg_pool" in name_of(user)
    return None if is_averaged and not any(is_product_of(each, value) for each in value.users) else dtype


def _moves(node: fx.Node) -> bool:
    name, rest = name_of(node), nodes_in((node.args[1:], node.kwargs))
    if name == "view" and getattr(example(node), "dtype", None) != getattr(example(node.args[0]), "dtype", None):
        return False
    is_pure = example(node) is not None and not is_in_place(node) and node.kwargs.get("out") is None
    return name in _MOVES and is_pure and (name == "cat" or all(example(each) is None for each in rest))


def passes_on(node: fx.Node) -> bool:
    """Whether it is an activation, a pool, a dropout, a drop path or a residual sum, or only moves values."""
    like = example(node)
    if like is None or is_in_place(node) or node.kwargs.get("out") is not None:
        return False
    if addends := addends_of(node):
        shapes = {size_hints(each.shape) if each is not None else None for each in map(example, addends)}
        return shapes == {size_hints(like.shape)}
    if _is_drop_path(node):
        return True
    if node.target is interpolate:
        return arguments(node)["mode"].startswith("nearest")
    if activation := activation_of(node):  # one such as Snake would magnify the rounding
        return not nodes_in(activation)
    return _moves(node) or node.target in MAX_AND_AVG_POOLS or node.target is dropout


def _is_drop_path(node: fx.Node) -> bool:
    """Whether it multiplies by a mask that `bernoulli_` has drawn, and perhaps `div_` has scaled."""
    for mask in node.all_input_nodes if name_of(node) == "mul" else ():
        drawn = first_argument(mask) if name_of(mask) == "div" and len(mask.all_input_nodes) == 1 else mask
        if isinstance(drawn, fx.Node) and name_of(drawn) == "bernoulli":
            return True
    return False


def is_wide(node: fx.Node, rounding: torch.dtype | None) -> bool:
    """Whether it is float32, and may be stored in half precision."""
    return rounding in HALVES and getattr(example(node), "dtype", None) == torch.float32


def narrow_norm(node: fx.Node, dtype: Any) -> None:
    """Have a layer or group norm store its result in `dtype`."""
    node.update_kwarg("out_dtype", dtype)
    note_narrow(node, dtype)


def narrow_readers(value: fx.Node, users: list[fx.Node], effects: Effects) -> tuple[torch.dtype | None, list[fx.Node]]:
    """Find the users of a float32 value that would round it anyway, with no sum on the way, and their dtype."""

    def rounding_by(user: fx.Node, value: fx.Node) -> torch.dtype | None:
        if is_product_of(user, value):
            return user.meta.get("product_dtype")
        if not passes_on(user) or addends_of(user) or effects.is_written(user):
            return None
        dtypes = {rounding_by(later, user) for later in user.users}
        return _before(user, value, dtypes.pop()) if len(dtypes) == 1 else None

    found = {user: dtype for user in users if is_wide(value, dtype := rounding_by(user, value))}
    dtype = next(iter(found.values()), None)
    return dtype, [user for user in found if found[user] == dtype]


def note_narrow(value: fx.Node, dtype: Any) -> None:
    """Correct the examples from a value that is now stored in `dtype` to the products that read it."""
    waiting = [_noted_as(value, dtype)]
    while waiting:
        for user in waiting.pop().users:
            sources = [like for like in map(example, user.all_input_nodes) if like is not None]
            if is_wide(user, dtype) and passes_on(user) and all(like.dtype == dtype for like in sources):
                waiting.append(_noted_as(user, dtype))


def _noted_as(node: fx.Node, dtype: torch.dtype) -> fx.Node:
    """Give the node's example another dtype. That of a view is taken again, so that it still shares its memory."""
    source = example(first_argument(node)) if _moves(node) else None
    if source is not None and source.dtype == dtype and name_of(node) in (*_VIEWS, "view", "getitem"):
        return evaluated(node)
    return with_example(node, node.meta["example_value"].to(dtype))
