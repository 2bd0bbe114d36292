"""Keeps activations channels-last between convolutions, and gives PyTorch's layout to whatever could tell."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from tritonops.autograd.blocks.squeeze_excite import excite_map
from tritonops.autograd.chain import Chain
from tritonops.autograd.interpolation import interpolate_add
from tritonops.autograd.norm_chain import group_norm_with_chain
from tritonops.autograd.normalization import group_norm, instance_norm, instance_norm_in_layout
from tritonops.autograd.randomness import dropout
from tritonops.fusion.graph.effects import Effects, is_fresh
from tritonops.fusion.graph.layouts import restore_layout, with_gradient_layout
from tritonops.fusion.graph.nodes import (
    SIZE_READS,
    arguments,
    become,
    call_after,
    call_before,
    example,
    name_of,
    nodes_in,
    steps,
    with_example,
)
from tritonops.fusion.passes.blocks import block_of, conv_block_of
from tritonops.fusion.passes.chains import is_chain
from tritonops.fusion.passes.examples import size_hints
from tritonops.fusion.passes.exposure import private
from tritonops.geometry import Ints, prefers_channels_last

# These take any strides, and return views or copies that are as good as each other to a reader.
VIEWS = frozenset({
    "permute", "transpose", "movedim", "t", "T", "mT", "squeeze", "unsqueeze", "expand", "expand_as", "getitem",
    "chunk", "split", "unbind", "narrow", "select", "flatten", "unflatten", "reshape", "reshape_as", "detach",
    "to", "type_as", "float", "half", "bfloat16", "double", "split_and_whole",
})  # fmt: skip
_COPIES = frozenset({"dropout", "dropout2d", "dropout3d", "pixel_shuffle", "pixel_unshuffle", "roll", "flip"})
# The layout of their results does not depend on that of their inputs.
_FIXED = frozenset({"linear", "matmul", "layer_norm", "contiguous"}) | SIZE_READS


def _is_channels_last(like: Tensor) -> bool:
    return prefers_channels_last(size_hints(like.shape), size_hints(like.stride()))


def _order(like: Tensor) -> Ints:
    strides = size_hints(like.stride())
    if _is_channels_last(like):
        return (0, *range(2, like.ndim), 1)
    return tuple(sorted(range(like.ndim), key=lambda axis: -strides[axis]))


def drop_contiguous_calls(graph: fx.Graph) -> None:
    """Erase each `contiguous()` that only convolutions read or add. They take any strides, and pick their layout."""
    effects = Effects(graph)
    for node in graph.find_nodes(op="call_method", target="contiguous"):
        blocks = [conv_block_of(user) for user in node.users]
        is_read = blocks and all(found and node not in nodes_in((found.product, found.norm)) for found in blocks)
        if (
            is_read
            and example(node) is not None
            and not (node.kwargs or node.args[1:])
            and not effects.is_written(node)
        ):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def keep_channels_last(graph: fx.Graph) -> None:
    """Make convolutions channels-last. A value gets PyTorch's layout back at once if any of its users could tell."""
    effects = Effects(graph)
    tolerant: dict[fx.Node, bool] = {}
    for node in reversed(graph.nodes):
        tolerant[node] = _is_tolerant(node, all(tolerant[user] for user in node.users), effects)

    changed: set[fx.Node] = set()
    for node in list(graph.nodes):
        like = example(node)
        stays = all(tolerant[user] for user in node.users) and not effects.is_written(node)
        if like is not None and conv_block_of(node):
            if stays or _is_channels_last(like):
                node.update_kwarg("channels_last", True)
            if _is_channels_last(like):
                continue
        elif stays and (operands := _instance_norm_operands(node)):
            become(node, instance_norm_in_layout, *operands)  # PyTorch's always gives channels-first
        elif not _picks_own_layout(node) and (changed.isdisjoint(node.all_input_nodes) or _has_fixed_layout(node)):
            continue
        node.meta["any_layout"] = True
        if like is None or stays:
            changed.add(node)
        elif like.ndim > 1:
            restored = call_after(node, restore_layout, node, _order(like))
            node.replace_all_uses_with(restored, lambda user, restored=restored: user is not restored)
            restored.meta["example_value"] = like
    if changed or any(node.target is restore_layout for node in graph.nodes):
        _keep_gradient_layouts(graph, effects)


def _keep_gradient_layouts(graph: fx.Graph, effects: Effects) -> None:
    """Keep the layout of each gradient that the caller can ask for: an input's, or a result's that others read."""
    for node in dict.fromkeys([*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes]):
        like, users = example(node), [user for user in node.users if user.op != "output"]
        if isinstance(like, torch.nn.Parameter) or (like is not None and (like.ndim < 3 or not like.requires_grad)):
            continue
        results = [result for result in map(example, users) if result is not None]
        is_tensor = like is not None or "onnx_value" in node.meta
        if users and is_tensor and not effects.is_written(node) and not any(map(_is_channels_last, results)):
            # cuDNN makes a float64 convolution channels-first, whatever its input is.
            always = like is not None and _is_channels_last(like) and all(map(conv_block_of, users))
            kept = with_example(call_before(min(users), with_gradient_layout, node, always), node)
            for user in users:
                user.replace_input_with(node, kept)


def _instance_norm_operands(node: fx.Node) -> list[Any]:
    """Return the arguments of an instance norm without running statistics, and none for any other call."""
    named = arguments(node) if node.target is instance_norm else {}
    if named.get("use_input_stats") is not True or named["running_mean"] or named["running_var"]:
        return []
    return [named[name] for name in ("input", "weight", "bias", "eps", "activation", "negative_slope")]


def _picks_own_layout(node: fx.Node) -> bool:
    """Whether it may differ from PyTorch's even where its operands have PyTorch's layout."""
    if node.meta.get("own_layout") or node.target is excite_map:
        return True
    if node.target is group_norm:  # on a GPU, PyTorch's may turn channels-last into channels-first
        return getattr(example(node), "is_cuda", False)
    if name_of(node) in ("pixel_shuffle", "pixel_unshuffle"):
        return True
    if node.target is interpolate_add:
        return node.args[1] is not None
    found = block_of(node)  # of several operands, another may decide now than did step by step
    if found:
        return found.residual is not None or isinstance(found.activation, Chain)
    return node.target is group_norm_with_chain or (is_chain(node) and len(node.args) > 1 and len(steps(node)) > 1)


def _has_fixed_layout(node: fx.Node) -> bool:
    found = block_of(node)
    return bool(found.product) if found else name_of(node) in _FIXED


def _is_tolerant(node: fx.Node, users_are: bool, effects: Effects) -> bool:
    """Whether nobody could tell by this call that its inputs have another layout."""
    name = name_of(node)
    if name in VIEWS or node.target is private:  # restoring a view would part it from its base
        return users_are and not effects.is_written(node)
    if name in _COPIES or name in _FIXED:
        return not effects.is_written(node) or is_fresh(node)
    is_single = example(node) is not None or "example_value" not in node.meta or is_chain(node)
    return (is_fresh(node) and (is_single or users_are)) or node.target is dropout
