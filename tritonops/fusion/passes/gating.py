"""Leaves a gate to the matmul next to it.

A gated linear unit goes into the product before it. Where no gradient is needed, a scale for each image and channel, as
in global response normalization, goes into the 1×1 convolution after it.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from tritonops._torch import pytree
from tritonops.autograd.blocks import ConvLayer, LinearLayer, block
from tritonops.autograd.blocks.glu import glu_block
from tritonops.autograd.blocks.squeeze_excite import excite_map
from tritonops.codegen.activations import ACTIVATIONS
from tritonops.codegen.expression import HALVES
from tritonops.fusion.graph.effects import Effects
from tritonops.fusion.graph.nodes import (
    become,
    bound,
    call_before,
    evaluated,
    example,
    first_argument,
    name_of,
    nodes_in,
    only_user,
    permutation_of,
    reads_once,
)
from tritonops.fusion.passes.blocks import Block, block_of, conv_block_of
from tritonops.fusion.passes.examples import size_hints
from tritonops.fusion.passes.links import is_link, is_plain, part_of
from tritonops.fusion.passes.spelled_out import activation_of

_ARITIES = {"add": 2, "sub": 2, "mul": 2, "div": 2, "addcmul": 3}


class Glu(NamedTuple):
    """What a chain does to its first operand. A second is the bias that it has taken from that one."""

    dim: int
    activation: str | None
    gates_first: bool


def _glu(input: Any, dim: int = -1) -> None: ...


def glu_of(members: list[fx.Node]) -> Glu | None:
    """Describe these steps, if they multiply one half of a tensor by an activation of the other."""
    *earlier, last = members
    if name_of(last) == "glu" and not earlier:
        return Glu((bound(_glu, last) or {})["dim"], "sigmoid", False)
    if name_of(last) != "mul" or len(last.all_input_nodes) != 2 or last.kwargs or len(earlier) > 1:
        return None
    gates, values = sorted(last.all_input_nodes, key=lambda node: node not in earlier)
    found = activation_of(gates) if earlier else None
    if earlier and (found is None or ACTIVATIONS[found[0]].parameters):
        return None
    first, second = part_of(first_argument(gates) if earlier else gates), part_of(values)
    if not (first and second) or first[:2] != second[:2] or {first[2:], second[2:]} != {(0, 2), (1, 2)}:
        return None
    return Glu(first[1], found and found[0], first[2] == 0)


def _is_pointwise(node: fx.Node, found: Block) -> bool:
    """Whether its product is a matmul of the channels of a batch."""
    product: Any = found.product
    x, y, weight = example(found.input), example(node), example(getattr(product, "weight", None))
    if x is None or y is None or weight is None or "onnx_node" in node.meta:
        return False
    if isinstance(product, LinearLayer):
        bias_shape = getattr(example(product.bias), "shape", weight.shape[:1])
        return weight.ndim == 2 <= x.ndim and str(bias_shape) == str(weight.shape[:1])
    strides, paddings = (pytree.tree_leaves(each) for each in (product.stride, product.padding))
    keeps_pixels = set(strides) == {1} and set(paddings) <= {0, "valid", "same"}
    is_dense = product.groups == 1 and not product.transposed and x.ndim == weight.ndim
    return keeps_pixels and is_dense and _numel(weight.shape[2:]) == 1


def _numel(shape: Any) -> int:
    return math.prod(size_hints(shape))


def fuse_glus(graph: fx.Graph) -> None:
    """Merge each chain that is a gated linear unit with the product before it."""
    effects = Effects(graph)
    for node in graph.nodes:
        source: Any = node.args[0] if node.meta.get("glu") else None
        found, like = block_of(source), example(source)
        if not (found and like is not None and _is_pointwise(source, found)) or found.has_tail or not only_user(source):
            continue
        glu, is_conv = node.meta["glu"], isinstance(found.product, ConvLayer)
        if like.requires_grad and not is_conv:  # That would take its backward from cuBLAS too, to save one pass.
            continue
        if like.dtype not in HALVES or glu.dim % like.ndim != (1 if is_conv else like.ndim - 1):
            continue
        if source.kwargs.keys() <= {"channels_last"} and not effects.obstacle(source, node):
            product: Any = found.product
            product = product._replace(bias=node.args[1]) if len(node.args) > 1 else product
            become(node, glu_block, found.input, product, glu.activation, glu.gates_first)
            effects.absorb(node, [source])


class _Affine(NamedTuple):
    """scale × map + shift. Each is a node, a number, or a call that is yet to be made, as (function, left, right)."""

    scale: Any
    shift: Any


def _combined(function: Any, left: Any, right: Any) -> Any:
    """Write one step of arithmetic, in which None is a term that is absent."""
    if function in (operator.mul, operator.truediv):
        return None if left is None else right if left == 1 and function is operator.mul else (function, left, right)
    return (
        left if right is None else right if left is None and function is operator.add else (function, left or 0, right)
    )


def _as_affine(value: Any, steps: list[fx.Node], maps: set[fx.Node], is_flat: Any) -> _Affine:
    """Write a value in terms of the `maps` that it is linear in, and collect those and its `steps`.

    The result is of use only if there is one map. A product of two counts as one more.
    """
    if not isinstance(value, fx.Node) or is_flat(value):
        return _Affine(None, value)
    name = name_of(value)
    if len(value.args) != _ARITIES.get(name) or value.kwargs or not is_plain(value) or not only_user(value):
        maps.add(value)
        return _Affine(1, None)
    steps.append(value)
    *addends, left, right = (_as_affine(arg, steps, maps, is_flat) for arg in value.args)
    if name in ("add", "sub"):
        return _Affine(*map(functools.partial(_combined, getattr(operator, name)), left, right))
    left, right = (right, left) if left.scale is None and name != "div" else (left, right)
    if right.scale is not None:
        maps.add(value)
    product = [_combined(operator.truediv if name == "div" else operator.mul, each, right.shift) for each in left]
    return _Affine(*(map(functools.partial(_combined, operator.add), *addends, product) if addends else product))


def _written(before: fx.Node, term: Any) -> Any:
    """Add the calls of a term, with their examples."""
    if not isinstance(term, tuple):
        return term
    return evaluated(call_before(before, term[0], *(_written(before, each) for each in term[1:])))


def scale_inputs(graph: fx.Graph) -> None:
    """Give each 1×1 convolution the scale of its input as a gate, and its shift as bias."""
    effects = Effects(graph)
    for conv in [node for node in graph.nodes if (found := conv_block_of(node)) and _is_pointwise(node, found)]:
        _scale_input(conv, effects)


def _scale_input(conv: fx.Node, effects: Effects) -> None:
    found: Any = block_of(conv)
    x, weight, y = (node.meta["example_value"] for node in (found.input, found.product.weight, conv))
    # A small map does not repay the matmul that makes the bias.
    if y.requires_grad or _numel(x.shape) < 2 * _numel(weight.shape) or not reads_once(conv, found.input):
        return
    if conv.meta.get("product_dtype") == torch.float16:  # It lacks the range: 0 / 1e-6 would become 0 × infinity.
        return
    order = permutation_of(found.input, x.ndim) if only_user(found.input) else None
    last, axes = first_argument(found.input) if order else found.input, order or list(range(x.ndim))

    def spread(term: Any) -> set[int]:
        """Return the axes of the convolution's input along which a term varies."""
        shapes = [size_hints(getattr(example(node), "shape", (2,) * x.ndim)) for node in nodes_in(term)]
        return {axes.index(dim) for shape in shapes for dim, size in enumerate(shape, x.ndim - len(shape)) if size != 1}

    def is_flat(node: fx.Node) -> bool:
        """Terms are added and divided among themselves, which masks and integers would do by other rules."""
        return spread(node) <= {0, 1} and node.meta["example_value"].is_floating_point()

    steps: list[fx.Node] = []
    maps: set[fx.Node] = set()
    scale, shift = _as_affine(last, steps, maps, is_flat)
    if len(maps) != 1 or spread(scale) != spread(last) & {0, 1} or (shift is not None and spread(shift) != {1}):
        return
    (source,), dtype = maps, conv.meta.get("product_dtype")
    is_stored = not (is_link(source) and set(steps).issuperset(source.users))  # or else its chain scales it for free
    is_whole = spread(source) == spread(last) and getattr(example(source), "dtype", 0) == dtype
    if not (nodes_in(scale) and is_stored and is_whole):
        return
    if any(effects.obstacle(step, conv, steps) or effects.is_written(step) for step in steps):
        return

    def as_map(operand: fx.Node) -> fx.Node:
        if missing := x.ndim - operand.meta["example_value"].ndim:
            operand = evaluated(call_before(conv, operator.getitem, operand, (None,) * missing))
        return evaluated(call_before(conv, "permute", operand, order)) if order else operand

    operands, bias = [as_map(each) for each in (source, _written(conv, ("to", scale, dtype)))], found.product.bias
    if shift is not None:
        vector, matrix = _written(conv, ("flatten", shift)), _written(conv, ("flatten", found.product.weight, 1))
        bias = call_before(conv, block, *Block(vector, LinearLayer(matrix, bias)))
        bias.meta |= {"example_value": x.new_empty(weight.shape[:1], dtype=dtype), "steps": ["linear"]}
    gated = call_before(conv, excite_map, *operands, None, None, 0.0)
    gated.update_kwarg("defer_gate", True)
    gated.meta |= {"example_value": torch.empty_like(x, dtype=dtype), "steps": ["mul"]}
    conv.args = tuple(found._replace(input=gated, product=found.product._replace(bias=bias)))
    for node in sorted({found.input, *steps}, reverse=True):
        conv.graph.erase_node(node)
