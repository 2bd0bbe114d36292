"""Spares group, instance and layer norms a pass over their input or their result."""

from __future__ import annotations

from torch import fx

from tritonops.autograd.blocks.norms import group_norm_block
from tritonops.autograd.norm_chain import group_norm_with_chain
from tritonops.autograd.normalization import group_norm, instance_norm, instance_norm_in_layout
from tritonops.fusion.graph.effects import Effects
from tritonops.fusion.graph.nodes import arguments, as_pair, maker_of, nodes_in
from tritonops.fusion.passes.blocks import conv_block_of, is_product_of
from tritonops.fusion.passes.precision import NORMS, is_wide, narrow_norm

_BY_IMAGE = (group_norm, instance_norm, instance_norm_in_layout, group_norm_with_chain, group_norm_block)


def measure_in_convolutions(graph: fx.Graph) -> None:
    """Give each group or instance norm its statistics from the epilogue of the convolution that makes its input."""
    effects = Effects(graph)
    for node in graph.nodes:
        named = arguments(node) if node.target in _BY_IMAGE else {}
        if not named or named["stats"] is not None or named.get("use_input_stats", True) is not True:
            continue
        value, conv = named["input"], maker_of(named["input"])
        found, groups = conv_block_of(conv), named.get("num_groups", 0)
        if not found or found.norm or "norm_groups" in conv.kwargs or effects.is_written(value) or nodes_in(groups):
            continue
        conv.update_kwarg("norm_groups", groups)
        node.update_kwarg("stats", as_pair(value)[1])


def skip_autocast_of_norms(graph: fx.Graph) -> None:
    """Store in half precision each norm that only products read, now that it has taken in any activation."""
    for node in graph.nodes:
        if node.target in NORMS and node.users:
            dtype = next(iter(node.users)).meta.get("product_dtype")
            casts = (is_product_of(user, node) and user.meta.get("product_dtype") == dtype for user in node.users)
            if is_wide(node, dtype) and all(casts):
                narrow_norm(node, dtype)
