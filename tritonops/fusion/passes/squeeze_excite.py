"""Finds each map that is multiplied by a gate after its own spatial mean was taken, whatever lies between the two."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from tritonops.autograd import pooling
from tritonops.autograd.blocks import block
from tritonops.autograd.blocks.squeeze_excite import excite_map, squeeze_map
from tritonops.fusion.graph.effects import Effects, is_in_place
from tritonops.fusion.graph.nodes import (
    ELEMENTWISE,
    arguments,
    become,
    bound,
    call_before,
    evaluated,
    example,
    first_argument,
    is_number,
    is_ours,
    is_tensor,
    maker_of,
    name_of,
    nodes_in,
    only_user,
    steps,
)
from tritonops.fusion.passes.blocks import block_of, conv_block_of, is_convolution_of
from tritonops.fusion.passes.examples import Memories, all_are, memories, per_axis, size_hints, surely_equal
from tritonops.fusion.passes.normal_form import addends_of
from tritonops.fusion.passes.replacements import suits_kernels
from tritonops.fusion.passes.spelled_out import activation_of


class _Mean(NamedTuple):
    """The calls that take the mean of each plane of `map`, which has the shape (N, C) and then so many `ones`."""

    map: fx.Node
    nodes: list[fx.Node]
    ones: int | None


def fuse_squeeze_excites(graph: fx.Graph, writable: Memories) -> None:
    """Make a squeeze of each such mean, and an excite of the product with the sum and the activation that follow it."""
    means = [mean for mean in map(_mean_of, graph.nodes) if mean]
    inner = {node for mean in means for node in mean.nodes[:-1]}
    means = [mean for mean in means if mean.nodes[-1] not in inner]
    effects = Effects(graph)
    for mean in means:
        if not effects.is_written(mean.map) and (product := _product_with(mean, effects)):
            if _is_affine(mean, product):
                _pool_first(mean)
            else:
                _fuse(mean, product, effects, writable)
            effects = Effects(graph)


def _rank(node: Any) -> int | None:
    like = example(node)
    return like.ndim if like is not None else getattr(getattr(node, "meta", {}).get("onnx_value"), "rank", None)


def _mean_arguments(
    input: Any, dim: Any = None, keepdim: Any = False, *, axis: Any = None, keepdims: Any = False
) -> None: ...


def _mean_of(node: fx.Node) -> _Mean | None:
    source = first_argument(node)
    if not isinstance(source, fx.Node) or not _is_mean_of_planes(node, source):
        return None
    like, result, rank = example(source), example(node), _rank(node)
    if like is not None and not (result is not None and result.dtype == like.dtype and suits_kernels(like)):
        return None
    if rank is None and node.target is not pooling.global_avg_pool:
        return None
    nodes = [node]
    while only_user(source) and _keeps_means(source):
        nodes, source = [source, *nodes], first_argument(source)
    return _Mean(source, nodes, None if rank is None else rank - 2)


def _keeps_means(node: fx.Node) -> bool:
    """Whether each plane of its result has the mean of that of its input: it reshapes them, or averages some axes."""
    like, whole = example(node), example(first_argument(node))
    if like is None or whole is None or whole.ndim < 3 or whole.dtype != like.dtype:
        return False
    if name_of(node) in ("view", "reshape", "flatten"):
        return surely_equal(whole.shape[:2], like.shape[:2])
    return min(_averaged_axes(node, whole.ndim), default=0) >= 2


def _averaged_axes(node: fx.Node, rank: int) -> list[int]:
    named = bound(_mean_arguments, node) if name_of(node) == "mean" else None
    axes = named and (named["axis"] if named["dim"] is None else named["dim"])
    if axes is None or len(node.all_input_nodes) > 1:
        return []
    return sorted(axis % rank for axis in per_axis(axes, 1))


def _is_mean_of_planes(node: fx.Node, source: fx.Node) -> bool:
    name, rank, like, result = name_of(node), _rank(source) or 0, example(source), example(node)
    if name == "mean":
        return rank > 2 and _averaged_axes(node, rank) == list(range(2, rank))
    if node.target is pooling.global_avg_pool:
        return True
    if "avg_pool" not in name or not is_ours(node) or like is None or result is None:
        return False
    is_batched = rank > 2 and (name.endswith("pool") or rank == 2 + int(name[-2]))
    if not is_batched or not all_are(result.shape[2:], 1):
        return False
    if name.startswith("adaptive"):
        return True
    named: Any = fx.node.map_arg(arguments(node), lambda size: size.meta.get("example_value"))
    window, padding = (per_axis(named[key], rank - 2) for key in ("kernel_size", "padding"))
    is_plain = all_are(padding, 0) and named.get("divisor_override") is None
    return is_plain and surely_equal(window, like.shape[2:])


def _other_factor(node: fx.Node, value: fx.Node) -> Any:
    """Return what `node` multiplies `value` by, if it is such a product."""
    is_product = name_of(node) == "mul" and not is_in_place(node) and len(node.args) == 2 and not node.kwargs
    return node.args[node.args[0] is value] if is_product and node.args.count(value) == 1 else None


def _unexpanded(gate: Any, product: fx.Node) -> Any:
    is_expanded = isinstance(gate, fx.Node) and name_of(gate) in ("expand", "expand_as") and only_user(gate) is product
    return gate.args[0] if is_expanded else gate


def _keeps_form(node: fx.Node, a: fx.Node) -> bool:
    """Whether its result has the shape and the dtype of `a`, for all that the examples tell."""
    like, result = example(a), example(node)
    return like is None or (
        result is not None and result.dtype == like.dtype and surely_equal(result.shape, like.shape)
    )


def _is_flat(factor: Any, a: fx.Node) -> bool:
    """Whether the examples show it to be the same all over each plane of `a`."""
    like, own = example(a), example(factor)
    if like is None or own is None:
        return False
    sizes = own.shape[max(own.ndim + 2 - like.ndim, 0) :]
    return (own.dtype, own.device) == (like.dtype, like.device) and all_are(sizes, 1)


def _follows(node: Any, source: fx.Node) -> bool:
    """Whether `node` is computed from `source`."""
    seen, waiting = {node}, nodes_in(node)
    while waiting:
        later = [each for each in waiting.pop().all_input_nodes if each not in seen and not each < source]
        seen.update(later)
        waiting += later
    return source in seen


def _product_with(mean: _Mean, effects: Effects) -> fx.Node | None:
    """Return the product of the map and a gate. If other elementwise ops read the map too, a chain does better."""
    a, pool = mean.map, mean.nodes[-1]
    readers = [user for user in a.users if name_of(user) in ELEMENTWISE]
    if len(readers) != 1 or not _keeps_form(product := readers[0], a) or not effects.may_keep(product):
        return None
    gate = _unexpanded(_other_factor(product, a), product)
    if not isinstance(gate, fx.Node) or not _follows(gate, pool) or effects.obstacle(mean.nodes[0], product):
        return None
    sizes = getattr(gate.meta.get("onnx_value"), "sizes", None) or ()
    may_be_flat = example(a) is None and all(size in (1, None) for size in sizes[2:])
    return product if may_be_flat or _is_flat(gate, a) else None


def _is_affine(mean: _Mean, product: fx.Node) -> bool:
    """Whether the map is a frozen affine function of each pixel of a narrower one, and no convolution follows."""
    found, like = conv_block_of(mean.map), example(mean.map)
    if found is None or like is None or found.residual or found.activation or conv_block_of(_reader_of(product)):
        return False
    conv: Any = found.product
    x, weight = example(found.input), example(conv.weight)
    is_frozen = found.norm is None or getattr(found.norm, "training", None) is False
    if not is_frozen or like.requires_grad or x is None or weight is None:
        return False
    if len(mean.map.users) > 2 or (len(mean.nodes), mean.ones) != (1, x.ndim - 2):
        return False
    is_pointwise = all_are(weight.shape[2:], 1) and all_are(conv.stride, 1) and all_are(conv.padding, 0)
    channels = size_hints((x.shape[1], like.shape[1]))
    return is_pointwise and not conv.transposed and x.ndim == weight.ndim and channels[0] <= channels[1]


def _reader_of(product: fx.Node) -> fx.Node | None:
    user = only_user(product)
    return user if user and first_argument(user) is product else None


def _pool_first(mean: _Mean) -> None:
    """Apply the map's block to the means of its input. The product is then all that reads the map, and its epilogue."""
    (pool,), (x, *rest) = mean.nodes, mean.map.args
    like: Any = example(x)
    pooled = call_before(mean.map, pooling.global_avg_pool, x)
    pooled.meta["example_value"] = like.mean(tuple(range(2, like.ndim)), keepdim=True)
    means = call_before(mean.map, block, pooled, *rest)
    means.meta |= mean.map.meta | {"example_value": example(pool)}
    pool.replace_all_uses_with(means)
    pool.graph.erase_node(pool)


def _fuse(mean: _Mean, product: fx.Node, effects: Effects, writable: Memories) -> None:
    a, pool = mean.map, mean.nodes[-1]
    factor = _other_factor(product, a)
    gate, members = _unexpanded(factor, product), [product]
    if factor is not gate:
        members.insert(0, factor)

    def following() -> Any:
        """Return the only user of the members, if they may all move there."""
        user = only_user(members[-1])
        is_free = user is not None and _keeps_form(user, a) and effects.may_keep(user) and not is_in_place(user)
        return user if is_free and not any(effects.obstacle(each, user, members) for each in members) else None  # type: ignore[arg-type]

    # Further factors, such as a drop path's, go into the gate.
    while (user := following()) and (is_number(more := _other_factor(user, members[-1])) or _is_flat(more, a)):
        gate = call_before(user, operator.mul, gate, more)
        if example(gate.args[0]) is not None:
            with torch.enable_grad():
                evaluated(gate)
        members.append(user)
    residual: Any = None
    activation: tuple[Any, Any] = None, 0.01
    if (user := following()) and (addends := addends_of(user)) and addends.count(members[-1]) == 1:
        other = addends[addends[0] is members[-1]]
        if is_tensor(other) and getattr(example(other), "dtype", None) == getattr(example(a), "dtype", None):
            residual, members = other, [*members, user]
    is_private = (user := following()) and not writable & memories(user)  # backward may read an activation's result
    if is_private and (found := activation_of(user)) and not nodes_in(found):
        activation, members = found, [*members, user]

    squeezed = call_before(pool, squeeze_map, a, mean.ones)
    squeezed.meta |= {key: pool.meta[key] for key in ("module", "onnx_node") if key in pool.meta}
    squeezed.meta["steps"] = steps(pool)
    become(pool, operator.getitem, squeezed, 0)
    become(members[-1], excite_map, squeezed, gate, residual, *activation)
    effects.absorb(members[-1], members[:-1])
    for earlier in reversed(mean.nodes[:-1]):
        pool.graph.erase_node(earlier)


def share_squeeze_excites(graph: fx.Graph) -> None:
    """Let the blocks on either side take part: the one whose result only the squeeze reads, and the one after."""
    effects = Effects(graph)
    for squeeze in graph.find_nodes(op="call_function", target=squeeze_map):
        source: Any = squeeze.args[0]
        maker, excite = maker_of(source), max(squeeze.users)
        if block_of(maker) and only_user(source) and not effects.obstacle(maker, excite):
            maker.update_kwarg("squeezed", True)
        if (user := only_user(excite)) and is_convolution_of(user, excite):
            excite.update_kwarg("defer_gate", not effects.obstacle(excite, user))
