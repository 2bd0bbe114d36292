"""Makes one transposed convolution of nearest upsampling and the convolution that reads it, also through a `cat`.

The upsampled map is then never stored, and a 3×3 filter after a factor of 2 multiplies 4 taps for each result, not 9.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tritonops.autograd.blocks import ConvLayer, Norm, block
from tritonops.autograd.convolution.upsampled import spread_filter
from tritonops.autograd.interpolation import interpolate, interpolate_add
from tritonops.autograd.shapes import cat
from tritonops.fusion.graph.effects import Effects
from tritonops.fusion.graph.nodes import (
    arguments,
    become,
    call_before,
    example,
    nodes_in,
    only_user,
    steps,
    with_example,
)
from tritonops.fusion.passes.blocks import conv_block_of, is_convolution_of
from tritonops.fusion.passes.examples import size_hints
from tritonops.fusion.passes.joins import LAUNCH_BYTES, parts_along_channels
from tritonops.geometry import Ints, make_window
from tritonops.offline.gates import floor_seconds

_LARGEST_FACTOR = 8  # up to here, PyTorch's float32 index of the nearest pixel is the exact one


def convolve_without_upsampling(graph: fx.Graph) -> None:
    effects = Effects(graph)
    found = [(node, *use) for node in graph.nodes if (use := _use_of(node, effects))]
    found = list({conv: (node, factors, conv) for node, factors, conv in found}.values())  # one of each `cat`
    for node, factors, conv in found:
        _rewrite(node, factors, conv)


def _factors(node: fx.Node) -> Ints | None:
    """Return how often a nearest interpolation repeats each pixel along each axis, if it does just that."""
    if node.target is not interpolate and (node.target is not interpolate_add or node.args[1] is not None):
        return None
    named: dict[str, Any] = {**arguments(node), **node.kwargs}
    source, like = example(named["input"]), example(node)
    if source is None or like is None or not named.get("mode", "nearest").startswith("nearest"):
        return None
    scales = named.get("scale_factor") or 1
    if nodes_in(scales) or any(scale % 1 for scale in (scales if isinstance(scales, (tuple, list)) else [scales])):
        return None
    before, after = source.shape[2:], like.shape[2:]
    factors = tuple(map(operator.floordiv, size_hints(after), size_hints(before)))
    is_exact = all(statically_known_true(a == b * f) for a, b, f in zip(after, before, factors, strict=True))
    return factors if is_exact and 1 < max(factors) <= _LARGEST_FACTOR else None


def _padding(conv: ConvLayer, taps: Ints) -> tuple[tuple[int, int], ...] | None:
    """Return the padding of the transposed convolution, if there is one."""
    if conv.transposed or conv.groups != 1 or conv.padding_mode != "zeros" or nodes_in(conv.options):
        return None
    window = make_window("conv", taps, taps, conv.stride, conv.padding, conv.dilation)
    sides = [(size - 1 - a, size - 1 - b) for size, a, b in zip(taps, window.before, window.after, strict=True)]
    return tuple(sides) if max(window.stride + window.dilation) == 1 and min(map(min, sides)) >= 0 else None


def _use_of(node: fx.Node, effects: Effects) -> tuple[Ints, fx.Node] | None:
    """Return the factors of an upsampling and the block that reads it, if the two may and should be joined."""
    factors, value = _factors(node), node
    if factors is None or (user := only_user(node)) is None:
        return None
    parts = parts_along_channels(user)
    value, conv = (user, only_user(user)) if parts else (node, user)
    found: Any = conv_block_of(conv)
    if conv is None or not is_convolution_of(conv, value):
        return None
    weight, like, result = example(found.product.weight), example(value), example(conv)
    if weight is None or like is None or result is None or weight.ndim != like.ndim:
        return None
    if any(type(size) is not int for size in (*weight.shape, node.meta["example_value"].shape[1])):
        return None
    if not _padding(found.product, tuple(weight.shape[2:])) or (parts and not _may_part(node, parts, conv)):
        return None
    kept = [arguments(node)["input"], *parts]  # for backward, where PyTorch keeps a copy
    if any(effects.is_written(each, after=node) for each in kept) or effects.obstacle(node, conv):
        return None
    return (factors, conv) if _pays(node, factors, conv, bool(parts)) else None


def _may_part(node: fx.Node, parts: list[fx.Node], conv: fx.Node) -> bool:
    """Whether the block can add the upsampled part's result to that of the other parts, which lie together."""
    found: Any = conv_block_of(conv)
    dtypes = conv.meta.get("product_dtype"), found.input.meta["example_value"].dtype
    is_alike = all(getattr(example(part), "dtype", "") in dtypes and _channels(part) % 8 == 0 for part in parts)
    is_plain = found.residual is None and isinstance(found.norm, Norm | None) and set(conv.kwargs) <= {"channels_last"}
    return len(parts) > 1 and parts.count(node) == 1 and node in (parts[0], parts[-1]) and is_alike and is_plain


def _channels(node: fx.Node) -> int:
    shape = node.meta["example_value"].shape
    return shape[1] if len(shape) > 2 and type(shape[1]) is int and shape[1] else 1


def _pays(node: fx.Node, factors: Ints, conv: fx.Node, is_part: bool) -> bool:
    """Whether the arithmetic and the traffic that it saves outweigh the larger filter, and a second convolution."""
    weight, result = conv.args[1].weight.meta["example_value"], conv.meta["example_value"]  # type: ignore[union-attr]
    itemsize, trains = (conv.meta.get("product_dtype") or result.dtype).itemsize, result.requires_grad
    results, pairs = math.prod(size_hints(result.shape)), _channels(node) * len(weight)
    taps, spread = (
        math.prod(weight.shape[2:]),
        math.prod(k + f - 1 for k, f in zip(weight.shape[2:], factors, strict=True)),
    )
    flops = 2 * results * _channels(node) * (taps - spread / math.prod(factors)) * (3 if trains else 1)
    saved = math.prod(size_hints(node.meta["example_value"].shape)) * itemsize * (5 if trains else 2)
    added = pairs * (spread - taps) * itemsize * (12 if trains else 1)
    if is_part:
        # In training, its weight's gradient has partial sums of its own, which weigh as much as three launches.
        added += results * itemsize * (4 if trains else 2) + 10 * LAUNCH_BYTES * trains
    return floor_seconds(int(flops), 0) + floor_seconds(0, saved) > floor_seconds(0, int(added))


def _rewrite(node: fx.Node, factors: Ints, conv: fx.Node) -> None:
    found: Any = conv_block_of(conv)
    graph, layer, source = conv.graph, found.product, arguments(node)["input"]
    weight, like = layer.weight.meta["example_value"], conv.meta["example_value"]
    padding = _padding(layer, tuple(weight.shape[2:]))

    def call(like: Any, function: Any, *args: Any) -> Any:
        new = with_example(call_before(conv, function, *args), like)
        new.meta |= {key: conv.meta[key] for key in ("module",) if key in conv.meta}
        return new

    def transposed(weight: fx.Node, factors: Ints, bias: Any) -> ConvLayer:
        filters, channels, *taps = weight.meta["example_value"].shape
        shape = (channels, filters, *(size + factor - 1 for size, factor in zip(taps, factors, strict=True)))
        spread = call(_blank(weight.meta["example_value"], shape), spread_filter, weight, factors)
        return ConvLayer(spread, bias, factors, padding, transposed=True)  # type: ignore[arg-type]

    if found.input is node:
        become(
            conv,
            block,
            *found._replace(input=source, product=transposed(layer.weight, factors, layer.bias)),
            **conv.kwargs,
        )
        conv.meta["steps"] = ["interpolate", *steps(conv)]
        graph.erase_node(node)
        return

    joined, own = found.input, _channels(node)
    parts, dtype = parts_along_channels(joined), conv.meta.get("product_dtype") or like.dtype
    place, others = int(parts[0] is not node), [part for part in parts if part is not node]
    widths = [own, weight.shape[1] - own][:: 1 - 2 * place]
    split = call(weight.split(widths, 1), torch.split, layer.weight, widths, 1)
    weights = [call(split.meta["example_value"][at], operator.getitem, split, at) for at in (place, 1 - place)]
    norm, scale = found.norm, None
    if norm and not norm.training:  # its scale applies to both terms, and its shift to the second
        zeros = call(example(norm.running_mean), _zeros_like, norm.running_mean)
        scale = norm._replace(running_mean=zeros, bias=None)
    first = call(
        _blank(like, like.shape, dtype), block, source, transposed(weights[0], factors, None), scale, None, None, 0.01
    )
    first.meta |= {"steps": ["interpolate", steps(conv)[0]], "product_dtype": dtype}
    if len(others) > 1:
        whole = joined.meta["example_value"]
        others = [call(_blank(whole, (whole.shape[0], widths[1 - place], *whole.shape[2:])), cat, others, 1)]
    second = found._replace(
        input=others[0], product=transposed(weights[1], (1,) * len(factors), layer.bias), residual=first
    )
    if norm and norm.training:  # which must measure the sum
        total = call(_blank(like, like.shape, dtype), block, *second._replace(norm=None, activation=None, slope=0.01))
        total.meta |= {"steps": [steps(conv)[0], "add"], "product_dtype": dtype}
        second, conv.meta["steps"] = found._replace(input=total, product=None), steps(conv)[1:]
    become(conv, block, *second, **(conv.kwargs if second.product else {}))
    graph.erase_node(joined)
    graph.erase_node(node)


def _blank(like: Tensor, shape: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Return an example of this shape, with memory of its own."""
    return like.new_empty(shape, dtype=dtype).requires_grad_(like.requires_grad)


def _zeros_like(vector: Tensor) -> Tensor:
    """A function of ours, so that a stage takes it in, and with frozen weights runs it once."""
    return torch.zeros_like(vector)
