"""Keeps activations channels-last between convolutions, and gives PyTorch's layout to whatever could tell."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from tritonops.autograd.blocks.squeeze_excite import excite_map
from tritonops.autograd.chain import Chain
from tritonops.autograd.interpolation import interpolate_add
from tritonops.autograd.norm_chain import group_norm_with_chain
from tritonops.autograd.normalization import group_norm, instance_norm, instance_norm_in_layout
from tritonops.autograd.randomness import dropout
from tritonops.fusion.graph.effects import Effects, is_fresh, mode_regions
from tritonops.fusion.graph.layouts import restore_layout, with_gradient_layout
from tritonops.fusion.graph.nodes import (
    SIZE_READS,
    arguments,
    become,
    call_after,
    call_before,
    example,
    first_argument,
    name_of,
    nodes_in,
    only_user,
    steps,
    with_example,
)
from tritonops.fusion.passes.blocks import block_of, conv_block_of, is_product_of
from tritonops.fusion.passes.chains import is_chain
from tritonops.fusion.passes.examples import size_hints
from tritonops.fusion.passes.exposure import private
from tritonops.geometry import Ints, dense_strides, prefers_channels_last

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
    """Erase each `contiguous()` that only attention reads, or only convolutions, which pick their own layout."""
    effects, region = Effects(graph), mode_regions(graph)
    for node in graph.find_nodes(op="call_method", target="contiguous"):
        blocks = [conv_block_of(user) for user in node.users]
        is_read = blocks and all(found and node not in nodes_in((found.product, found.norm)) for found in blocks)
        if node.kwargs or node.args[1:] or example(node) is None or effects.is_written(node):
            continue
        if (is_read or _only_reorders_heads(node)) and all(region[user] == region[node] for user in node.users):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def _only_reorders_heads(node: fx.Node) -> bool:
    """Whether it copies a product's result for attention, whose kernels take heads and positions in either order."""
    user, source = only_user(node), first_argument(node)
    if not user or user.target is not F.scaled_dot_product_attention or node not in user.args[:3]:
        return False
    like = example(source)
    if like is None or like.ndim != 4 or not _is_dense(like.transpose(1, 2)) or not _reaches_only_products(user):
        return False
    while name_of(source) in ("transpose", "permute", "view", "reshape", "unflatten", "mul") and only_user(source):
        source = first_argument(source)
    return bool(block_of(source) and only_user(source))  # which nobody can overwrite before backward


def _is_dense(like: Tensor) -> bool:
    return size_hints(like.stride()) == dense_strides(size_hints(like.shape))


def _reaches_only_products(value: fx.Node, is_fixed: bool = False) -> bool:
    """Whether only products read it, through calls that cannot tell its layout before it `is_fixed`."""
    passing = VIEWS | {"contiguous"} | ({"view"} if is_fixed else set())
    return all(
        is_product_of(user, value)
        or name_of(user) in SIZE_READS
        or (name_of(user) in passing and _reaches_only_products(user, is_fixed or name_of(user) == "contiguous"))
        for user in value.users
    )


def keep_channels_last(graph: fx.Graph) -> None:
    """Make convolutions channels-last. A value gets PyTorch's layout back at once if any of its users could tell."""
    effects, region = Effects(graph), mode_regions(graph)
    tolerant: dict[fx.Node, bool] = {}
    for node in reversed(graph.nodes):
        # Under `no_grad`, a change of layout passes the gradient on only if it has nothing to copy.
        may_copy = name_of(node) == "contiguous" or (name_of(node) == "to" and "memory_format" in node.kwargs)
        may_cut = may_copy and any(region[source] != region[node] for source in node.all_input_nodes)
        tolerant[node] = not may_cut and _is_tolerant(node, all(tolerant[user] for user in node.users), effects)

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
