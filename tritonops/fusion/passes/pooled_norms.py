"""Leaves a batch norm in training to the max pool that alone reads its result, as in ResNet's stem."""

from __future__ import annotations

from typing import Any

from torch import fx

from tritonops.autograd import pooling
from tritonops.autograd.blocks import Norm
from tritonops.autograd.blocks.pooled import max_pool_of_norm
from tritonops.fusion.graph.effects import Effects
from tritonops.fusion.graph.nodes import arguments, become, example, nodes_in, only_user
from tritonops.fusion.passes.blocks import conv_block_of
from tritonops.fusion.passes.examples import all_are

_RANKS = {pooling.max_pool2d: 2, pooling.max_pool3d: 3}


def normalize_in_pools(graph: fx.Graph) -> None:
    """Flag such blocks with `defer_norm`."""
    effects = Effects(graph)
    for node in [node for node in graph.nodes if node.target in _RANKS]:
        named: dict[str, Any] = arguments(node)
        source, options = named["input"], [named[name] for name in ("kernel_size", "stride", "padding", "ceil_mode")]
        found, like = conv_block_of(source), example(source)
        if not (found and isinstance(found.norm, Norm) and found.norm.training is True and found.residual is None):
            continue
        if like is None or like.ndim != 2 + _RANKS[node.target] or source.kwargs != {"channels_last": True}:
            continue
        is_plain = not (named["return_indices"] or nodes_in(options)) and all_are(named["dilation"], 1)
        if is_plain and only_user(source) and not effects.obstacle(source, node):
            source.update_kwarg("defer_norm", True)
            kernel, stride, *rest = options
            become(node, max_pool_of_norm, source, kernel, stride or kernel, *rest)
