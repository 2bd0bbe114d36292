"""In inference, makes one kernel of a 1×1 convolution, its shortcut's or the layer norm before it, and the next one."""

from __future__ import annotations

from typing import Any

from torch import fx

from tritonops.autograd.blocks import Norm
from tritonops.autograd.blocks.stacked import ChannelNorm, stacked_blocks
from tritonops.autograd.chain import Chain
from tritonops.autograd.normalization import layer_norm
from tritonops.fusion.graph.effects import Effects, is_fresh
from tritonops.fusion.graph.nodes import (
    arguments,
    as_pair,
    become,
    example,
    first_argument,
    name_of,
    nodes_in,
    only_user,
    permutation_of,
    reads_once,
    with_example,
)
from tritonops.fusion.passes.blocks import conv_block_of, is_convolution_of
from tritonops.fusion.passes.deferring import is_deferred
from tritonops.fusion.passes.examples import all_are
from tritonops.kernels.gemm.stacked import MOST_OUTPUTS

_MOST_INPUTS = 384  # channels of a block and its shortcut together, which wait in shared memory


def stack_pointwise_blocks(graph: fx.Graph) -> None:
    """Make one call of such blocks around a wide result."""
    effects = Effects(graph)
    for node in list(graph.nodes):
        found: Any = conv_block_of(node)
        if not (filters := _pointwise_filters(node)) or filters[0] <= filters[1] or filters[1] > _MOST_INPUTS:
            continue
        shortcut = found.residual if _is_shortcut(found.residual, node, _MOST_INPUTS - filters[1], effects) else None
        members = [shortcut, node] if shortcut else [node]
        second = min(node.users, default=None)
        if second and _follows(second, node) and not any(effects.obstacle(each, second, members) for each in members):
            members.append(second)
        if len(members) == 1:
            continue
        last, others = members[-1], [user for user in node.users if user not in members] * (members[-1] is not node)
        layers: list[Any] = [
            None if shortcut and part is shortcut else part for each in members for part in each.args[1:]
        ]
        shortcut_input, caster = shortcut.args[0] if shortcut else None, None if others else _casting_user(last)
        layers[-2] = layers[-2]._replace(narrows=True) if caster else layers[-2]
        norm = None if shortcut else _norm_before(node, last, effects)
        become(last, stacked_blocks, found.input, *layers, shortcut_input=shortcut_input, returns_hidden=bool(others))
        if norm:
            last.update_kwarg("input_norm", ChannelNorm(*map(arguments(norm).get, ChannelNorm._fields)))  # type: ignore[arg-type]
            found.input.update_arg(0, first_argument(norm))
            members.insert(0, norm)
        if others:
            _, hidden = as_pair(last, example(node))
            node.replace_all_uses_with(hidden)
        elif caster:
            narrow, y = as_pair(last, last)
            narrow.replace_all_uses_with(y)
            caster.update_arg(0, with_example(narrow, y.meta["example_value"].to(caster.meta["product_dtype"])))
        effects.absorb(last, members[:-1])
        effects = Effects(graph) if others or caster else effects


def _norm_before(node: fx.Node, last: fx.Node, effects: Effects) -> fx.Node | None:
    """Return the layer norm of the channels that this block alone reads, if it keeps its dtype and may wait."""
    view: Any = node.args[0]
    norm, rank = first_argument(view), node.meta["example_value"].ndim
    if permutation_of(view, rank) != [0, rank - 1, *range(1, rank - 1)] or norm.target is not layer_norm:
        return None
    dtypes = {getattr(example(each), "dtype", None) for each in (norm, first_argument(norm))}
    is_plain = dtypes == {node.meta.get("product_dtype")} and len(arguments(norm)["normalized_shape"]) == 1
    is_private = only_user(norm) and only_user(view) and reads_once(node, view)
    return norm if is_plain and is_private and not effects.obstacle(norm, last) else None


def _casting_user(node: fx.Node) -> fx.Node | None:
    """Return a convolution that would cast the wide result of this block's chain, if nothing else could change it."""
    chain, dtype = node.args[4], node.meta.get("product_dtype")
    users = [user for user in node.users if conv_block_of(user) and user.args[0] is node]
    is_wide = isinstance(chain, Chain) and chain.dtype != dtype and all(map(is_fresh, node.users))
    return next((user for user in users if user.meta.get("product_dtype") == dtype), None) if is_wide else None


def _pointwise_filters(node: Any, may_stride: bool = False, may_chain: bool = False) -> tuple[int, int] | None:
    """Return the filters and channels of a block that is a 1×1 convolution with a short, frozen tail."""
    found: Any = None if getattr(node, "_erased", True) else conv_block_of(node)
    weight = found and example(found.product.weight)
    if weight is None or node.kwargs != {"channels_last": True} or "slot" in node.meta or example(node) is None:
        return None
    if is_deferred(found.input):
        return None
    _, _, stride, padding, _, groups, padding_mode, transposed, _ = found.product
    is_plain = groups == 1 and padding_mode == "zeros" and not transposed and all_are(padding, 0)
    is_frozen = not isinstance(found.norm, fx.Node) and not (isinstance(found.norm, Norm) and found.norm.training)
    is_short = (may_chain or not isinstance(found.activation, Chain)) and not nodes_in((found.slope, stride))
    if not (is_plain and is_frozen and is_short and (may_stride or all_are(stride, 1))):
        return None
    # A norm after it takes its statistics from a block's epilogue.
    is_measured = any("norm" in name_of(user) and "layer" not in name_of(user) for user in node.users)
    is_known = all(type(size) is int for size in weight.shape) and all_are(weight.shape[2:], 1)
    return (weight.shape[0], weight.shape[1]) if is_known and not is_measured else None


def _is_shortcut(value: Any, node: fx.Node, most_channels: int, effects: Effects) -> bool:
    filters, found = _pointwise_filters(value, may_stride=True), conv_block_of(value)
    if not (filters and found and filters[1] <= most_channels) or found.residual is not None or found.activation:
        return False
    return bool(only_user(value)) and reads_once(node, value) and not effects.obstacle(value, node)


def _follows(second: fx.Node, node: fx.Node) -> bool:
    """Whether `second` is a narrow 1×1 convolution of `node`, whose other users can all wait for it."""
    filters = _pointwise_filters(second, may_chain=True)
    takes_it = filters is not None and is_convolution_of(second, node)
    return takes_it and filters[0] <= MOST_OUTPUTS and all(map(is_fresh, node.users))  # type: ignore[index]
