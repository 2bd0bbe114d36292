"""Spares group, instance and layer norms a pass over their input or their result. These steps come last."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from tritonops.autograd.normalization import group_norm, instance_norm, instance_norm_in_layout, layer_norm
from tritonops.fusion.graph.effects import Effects
from tritonops.fusion.graph.nodes import arguments, call_after, example, nodes_in
from tritonops.fusion.passes.backward import maker_of
from tritonops.fusion.passes.blocks import block_of, conv_block_of

_BY_IMAGE = (group_norm, instance_norm, instance_norm_in_layout)


def measure_in_convolutions(graph: fx.Graph, effects: Effects) -> None:
    """Give each group or instance norm its statistics from the epilogue of the convolution that makes its input."""
    for node in graph.nodes:
        named = arguments(node) if node.target in (*_BY_IMAGE, _without_autocast(group_norm)) else {}
        if not named or named["stats"] is not None or named.get("use_input_stats", True) is not True:
            continue
        value, conv = named["input"], maker_of(named["input"])
        found, groups = conv_block_of(conv), named.get("num_groups", 0)
        if not found or found.norm or "norm_groups" in conv.kwargs or effects.is_written(value) or nodes_in(groups):
            continue
        conv.update_kwarg("norm_groups", groups)
        stats, y = (call_after(value, operator.getitem, value, index) for index in (1, 0))
        value.replace_all_uses_with(y, lambda user, own=(stats, y): user not in own)
        node.update_kwarg("stats", stats)


def skip_autocast_of_norms(graph: fx.Graph) -> None:
    """Turn autocast off for each norm whose result only products read.

    On a GPU it would copy the input to float32, and the products would copy the result back. The kernels compute in
    float32 anyway.
    """
    for node in graph.nodes:
        if node.target not in (group_norm, layer_norm) or (like := example(node)) is None:
            continue
        narrow = getattr(example(arguments(node)["input"]), "dtype", like.dtype)
        if narrow != like.dtype and all(_casts_to(narrow, user, node) for user in node.users):
            node.target = _without_autocast(node.target)


def _casts_to(dtype: torch.dtype, user: fx.Node, value: fx.Node) -> bool:
    found = block_of(user)
    if not (found and found.product and found.input is value) or user.kwargs.get("return_input"):
        return False
    return nodes_in(user.args).count(value) == 1 and user.meta.get("product_dtype") == dtype


@functools.cache
def _without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.autocast("cuda", enabled=False)(function)
