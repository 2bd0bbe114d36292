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

_RANKS = {pooling.max_pool2d: 2, pooling.max_pool3d: 3}


def normalize_in_pools(graph: fx.Graph) -> None:
    """Flag such blocks with `defer_norm`. This comes after the layouts."""
    pools = [node for node in graph.nodes if node.target in _RANKS]
    effects = Effects(graph) if pools else None
    for node in pools:
        named: dict[str, Any] = arguments(node)
        source, options = named["input"], [named[name] for name in ("kernel_size", "stride", "padding", "ceil_mode")]
        found, like = conv_block_of(source), example(source)
        if not (found and isinstance(found.norm, Norm) and found.norm.training is True and found.residual is None):
            continue
        is_plain = not (named["return_indices"] or nodes_in(options)) and named["dilation"] in (
            1,
            (1,) * _RANKS[node.target],
        )
        is_batched = (
            like is not None and like.ndim == 2 + _RANKS[node.target] and source.kwargs == {"channels_last": True}
        )
        if is_plain and is_batched and only_user(source) and effects and not effects.obstacle(source, node):
            source.update_kwarg("defer_norm", True)
            kernel, stride, *rest = options
            become(node, max_pool_of_norm, source, kernel, stride or kernel, *rest)
