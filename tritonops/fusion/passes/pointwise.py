"""Turns linear layers between a block's permutations into 1×1 convolutions, as in ConvNeXt.

In `x + mlp(h).permute(0, 3, 1, 2)` the permutation hides the addition from the last layer's epilogue, and that layer
from the next convolution's dgrad. The same matmuls, as convolutions of the permuted h, fuse with both.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from tritonops.autograd.blocks import LINEAR_AS_CONV_DTYPES, ConvLayer, LinearLayer, block
from tritonops.autograd.scaling import SCALES, SHIFTS, Scaling
from tritonops.fusion.graph.effects import Effects, is_fresh, mode_regions
from tritonops.fusion.graph.nodes import (
    ELEMENTWISE,
    become,
    call_before,
    evaluated,
    example,
    name_of,
    only_user,
    permutation_of,
)
from tritonops.fusion.passes.blocks import block_of


def convolve_before_permutations(graph: fx.Graph) -> None:
    effects, region = Effects(graph), mode_regions(graph)
    for node in list(graph.nodes):
        like, total = example(node), only_user(node)
        if like is None or not 3 <= like.ndim <= 5 or total is None:
            continue
        order = [0, like.ndim - 1, *range(1, like.ndim - 1)]
        # An imported graph's examples have no strides, and their dtype may yet change.
        if name_of(total) not in ELEMENTWISE or permutation_of(node, like.ndim) != order or "onnx_node" in node.meta:
            continue
        if any(type(size) is int and size == 0 for size in like.shape):  # which a convolution would refuse
            continue
        scales: list[tuple[fx.Node, fx.Node]] = []
        layers: list[fx.Node] = []
        source: Any = node.args[0]
        while operands := _scaled(source):
            scales.append((source, operands[0]))
            source = operands[1]
        dtype = getattr(example(source), "dtype", None)
        while dtype in LINEAR_AS_CONV_DTYPES and _is_pointwise(source, dtype):
            layers.append(source)
            source = source.args[0]
        if layers and example(source) is not None and not effects.is_written(node) and region[node] == region[total]:
            layers[-1].update_arg(0, evaluated(call_before(layers[-1], "permute", source, order)))
            for layer in layers:
                found: Any = block_of(layer)
                input, (weight, bias), *rest = found
                shape = *weight.meta["example_value"].shape, *[1] * (like.ndim - 2)
                filters = evaluated(call_before(layer, "view", weight, shape))
                become(layer, block, input, ConvLayer(filters, bias), *rest, channels_last=True)
            for step, vector in scales:
                column = call_before(step, "view", vector, (-1, *[1] * (like.ndim - 2)))
                step.replace_input_with(vector, evaluated(column))
            for step in (*layers, *dict(scales)):
                step.meta["example_value"] = step.meta["example_value"].permute(order)
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def _scaled(node: fx.Node) -> list[fx.Node] | None:
    """For a scale or shift along the last axis that no block has taken in, return the vector and the map."""
    if name_of(node) not in (*SCALES, *SHIFTS) or not (is_fresh(node) and only_user(node)) or node.kwargs:
        return None
    operands = sorted(node.all_input_nodes, key=lambda each: getattr(example(each), "ndim", 0))
    shapes = [str(getattr(example(each), "shape", None)) for each in operands]
    shape = node.meta["example_value"].shape
    return operands if shapes == [str(shape[-1:]), str(shape)] else None


def _is_pointwise(node: fx.Node, dtype: torch.dtype | None) -> bool:
    """Whether it is a linear block with one user, whose widths suit the convolution's matmul."""
    found = block_of(node)
    if not (found and isinstance(found.product, LinearLayer) and found.residual is None and only_user(node)):
        return False
    if found.norm and not isinstance(found.norm, Scaling):
        return False
    weight, bias = map(example, found.product)
    fits = weight is not None and weight.ndim == 2 and all(type(n) is int and n and n % 8 == 0 for n in weight.shape)
    fits = fits and (found.product.bias is None or (bias is not None and bias.shape == weight.shape[:1]))  # type: ignore[union-attr]
    return fits and getattr(example(node), "dtype", None) == dtype
