"""Spares group, instance and layer norms a pass over their input or their result. These steps come last."""

from __future__ import annotations

import operator

import torch
from torch import fx

from tritonops.autograd.blocks.norms import group_norm_block
from tritonops.autograd.norm_chain import group_norm_with_chain
from tritonops.autograd.normalization import group_norm, instance_norm, instance_norm_in_layout
from tritonops.fusion.graph.effects import Effects
from tritonops.fusion.graph.nodes import arguments, call_after, nodes_in
from tritonops.fusion.passes.backward import maker_of
from tritonops.fusion.passes.blocks import block_of, conv_block_of
from tritonops.fusion.passes.precision import NORMS, is_wide, narrow_norm

_BY_IMAGE = (group_norm, instance_norm, instance_norm_in_layout, group_norm_with_chain, group_norm_block)


def measure_in_convolutions(graph: fx.Graph, effects: Effects) -> None:
    """Give each group or instance norm its statistics from the epilogue of the convolution that makes its input."""
    for node in graph.nodes:
        named = arguments(node) if node.target in _BY_IMAGE else {}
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
    """Store in half precision each norm that only products read, now that it has taken in any activation."""
    for node in graph.nodes:
        if node.target in NORMS and node.users:
            dtype = next(iter(node.users)).meta.get("product_dtype")
            if is_wide(node, dtype) and all(_casts_to(dtype, user, node) for user in node.users):
                narrow_norm(node, dtype)


def _casts_to(dtype: torch.dtype | None, user: fx.Node, value: fx.Node) -> bool:
    found = block_of(user)
    if not (found and found.product and found.input is value):
        return False
    return nodes_in(user.args).count(value) == 1 and user.meta.get("product_dtype") == dtype
