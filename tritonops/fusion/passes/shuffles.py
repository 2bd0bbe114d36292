"""Makes a pixel shuffle the way in which the convolution before it stores, or else a copy that keeps channels-last."""

from __future__ import annotations

from typing import Any

from torch import fx

from tritonops.autograd.blocks.shuffled import pixel_shuffle, shuffled_block
from tritonops.autograd.chain import Chain
from tritonops.fusion.graph.effects import Effects, mode_regions
from tritonops.fusion.graph.layouts import restore_layout
from tritonops.fusion.graph.nodes import become, example, first_argument, maker_of, name_of, nodes_in, only_user, steps
from tritonops.fusion.passes.blocks import conv_block_of, is_convolution_of
from tritonops.fusion.passes.examples import size_hints
from tritonops.fusion.passes.spelled_out import activation_of
from tritonops.geometry import make_window

SHUFFLES = ("pixel_shuffle", "pixel_unshuffle")
_FULL_TILE = 64  # channels. With fewer in each row of the result, the transposed convolution wastes what it saves.


def _factor(node: fx.Node) -> int:
    """Return the factor of a shuffle or unshuffle of a batch of float images, and 0 for any other call."""
    like = example(node)
    if name_of(node) not in SHUFFLES or like is None or like.ndim != 4 or not like.is_floating_point():
        return 0
    factor = [*node.args[1:], *node.kwargs.values()][0]
    return factor if node.args and type(factor) is int and factor > 1 and size_hints(like.shape)[1] > 1 else 0


def activate_before_shuffles(graph: fx.Graph) -> None:
    """Move an activation up to the convolution, if it treats all channels alike."""
    for node in [node for node in graph.nodes if _factor(node)]:
        effects = Effects(graph)
        conv: Any = node.args[0]
        found, user = conv_block_of(conv), only_user(node)
        if not found or found.has_tail or user is None or not only_user(conv) or effects.obstacle(node, user):
            continue
        others = [example(source) for source in user.all_input_nodes if source is not node]
        is_activation = (activation_of(user) or name_of(user) == "prelu") and user.args and user.args[0] is node
        is_uniform = all(like is not None and size_hints(like.shape) in ((), (1,)) for like in others)
        if is_activation and is_uniform and example(user) is not None and effects.may_keep(user):
            user.replace_all_uses_with(node)
            user.update_arg(0, conv)
            user.append(node)
            node.update_arg(0, user)
            result, before = user.meta["example_value"], conv.meta["example_value"]
            node.meta["example_value"], user.meta["example_value"] = result, before.to(result.dtype)


def fuse_shuffles(graph: fx.Graph) -> None:
    """Give each shuffle whose result may be channels-last to the convolution before it, or else to our own copy."""
    region = mode_regions(graph)
    for node in [node for node in graph.nodes if _factor(node)]:
        if not node.meta.get("any_layout") or any(user.target is restore_layout for user in node.users):
            continue
        value: Any = first_argument(node)
        conv, factor, is_inverse = maker_of(value), _factor(node), name_of(node) == SHUFFLES[1]
        layer = None if is_inverse or not only_user(value) else _plain_layer(conv, factor)
        if layer is None or region[conv] != region[node]:
            become(node, pixel_shuffle, value, factor, is_inverse)
            continue
        found: Any = conv_block_of(conv)
        defers = is_convolution_of(only_user(node), node) and region[node] == region[next(iter(node.users))]
        flags = conv.kwargs | {"defer_backward": defers}
        become(conv, shuffled_block, found.input, layer, found.activation, found.slope, factor, **flags)
        conv.meta["steps"] = [*steps(conv), "pixel_shuffle"]
        value.meta["example_value"] = node.meta["example_value"]
        node.replace_all_uses_with(value)
        graph.erase_node(node)


def _plain_layer(conv: fx.Node, factor: int) -> Any:
    """Return a block's convolution with its padding spelled out, if `shuffled_block` takes that block."""
    found: Any = conv_block_of(conv)
    if not found or found.norm or found.residual is not None or isinstance(found.activation, Chain):
        return None
    if set(conv.kwargs) - {"channels_last", "return_input"}:
        return None
    layer, weight, slope = found.product, example(found.product.weight), example(found.slope)
    if weight is None or any(type(size) is not int for size in weight.shape) or nodes_in(layer.options):
        return None
    if layer.transposed or layer.groups != 1 or layer.padding_mode != "zeros" or weight.ndim != 4:
        return None
    taps, row = tuple(weight.shape[2:]), len(weight) // factor
    window = make_window("conv", taps, taps, layer.stride, layer.padding, layer.dilation)
    sides = tuple(zip(window.before, window.after, strict=True))
    fits = max(window.stride + window.dilation) == 1 and all(max(pair) < n for pair, n in zip(sides, taps, strict=True))
    is_uniform = slope is None or size_hints(slope.shape) in ((), (1,))
    return layer._replace(padding=sides) if fits and is_uniform and row >= _FULL_TILE and row % 8 == 0 else None
