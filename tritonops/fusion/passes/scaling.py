"""Folds a per-channel scale and shift, however it is spelled, into the weight and bias of the product before it.

That covers a frozen batch norm written as arithmetic, and a layer scale. `autograd/scaling.py` does the folding.
"""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

from torch import fx

from tritonops.autograd.blocks import ConvLayer
from tritonops.autograd.interpolation import interpolate, interpolate_add
from tritonops.autograd.scaling import SCALES, SHIFTS, fold_steps, may_fold
from tritonops.fusion.graph.effects import Effects, is_in_place
from tritonops.fusion.graph.nodes import (
    SIZE_READS,
    arguments,
    become,
    example,
    is_ours,
    name_of,
    only_user,
    permutation_of,
    steps,
)
from tritonops.fusion.passes.blocks import Block, block_of
from tritonops.fusion.passes.normal_form import activation_of, addends_of


class _Step(NamedTuple):
    node: fx.Node
    op: str  # a scale, a shift, or "permute"
    vector: Any = None


def fold_scales(graph: fx.Graph) -> None:
    _drop_unit_scales(graph)
    effects, casts = Effects(graph), set()
    for node in list(graph.nodes):
        found = block_of(node)
        if found and found.product and found[2:5] == (None, None, None) and (run := _run_after(node, found, effects)):
            casts |= _fold(node, found, run)
        elif node.target is interpolate:
            casts |= _interpolate_narrow(node, effects)
    for node in list(graph.nodes):
        if not casts.isdisjoint(node.all_input_nodes):
            _read_narrow(node, casts, effects)
    for cast in casts:
        if not cast.users:
            graph.erase_node(cast)


def _drop_unit_scales(graph: fx.Graph) -> None:
    """Such as `output_scale_factor` in diffusers' blocks, where nothing could tell the copy from the original."""
    for node in graph.nodes:
        if name_of(node) not in SCALES or node.kwargs or len(node.args) != 2 or is_in_place(node):
            continue
        source: Any = node.args[0]
        factor = node.args[1]
        like = example(source)
        is_unit = type(factor) in (int, float) and factor == 1 and like is not None and like.is_floating_point()
        if is_unit and only_user(source) and addends_of(source):  # a sum is fresh, and keeps nothing for backward
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _run_after(node: fx.Node, found: Block, effects: Effects) -> list[_Step]:
    """The steps to fold. Permutations may lie among them, as in ConvNeXt."""
    product: Any = found.product
    weight, like, is_conv = example(product.weight), example(node), isinstance(product, ConvLayer)
    if weight is None or like is None or weight.ndim < 2 or (is_conv and product.transposed and product.groups != 1):
        return []
    if not like.is_floating_point() or (product.bias is not None and getattr(example(product.bias), "ndim", 0) != 1):
        return []
    run: list[_Step] = []
    value, axis = node, like.ndim - (weight.ndim - 1 if is_conv else 1)
    while (user := only_user(value)) and effects.may_keep(user):
        if order := permutation_of(user, like.ndim):
            step, axis = _Step(user, "permute"), order.index(axis)
        elif vector := _vector_of(user, value, axis):
            step = _Step(user, name_of(user), vector)
        else:
            break
        run.append(step)
        value = user
    while run and run[-1].op == "permute":
        run.pop()
    scales = [example(step.vector) for step in run if step.op in SCALES]
    if not scales or not may_fold(weight, like.dtype, scales, _count(like) >= _count(weight)):
        return []
    return [] if effects.obstacle(node, run[-1].node, [step.node for step in run]) else run


def _count(like: Any) -> int:
    """Of elements, without making Dynamo guard on the sizes."""
    return math.prod(size if isinstance(size, int) else size.node.hint or 2 for size in like.shape)


def _vector_of(node: fx.Node, value: fx.Node, axis: int) -> fx.Node | None:
    """The other operand, if `node` combines `value` with one number for each channel."""
    op, operands = name_of(node), node.args
    if op not in SCALES + SHIFTS or is_in_place(node) or node.kwargs or len(operands) != 2:
        return None
    other: Any = operands[0] if operands[1] is value and op in ("mul", "add") else operands[1]
    vector, like = example(other), example(value)
    if other is value or vector is None or like is None or not like.ndim - axis <= vector.ndim <= like.ndim:
        return None
    wanted = [like.shape[axis] if each == axis else 1 for each in range(like.ndim - vector.ndim, like.ndim)]
    fits = all(isinstance(a, int) and isinstance(b, int) and a == b for a, b in zip(vector.shape, wanted, strict=True))
    return other if fits and vector.is_floating_point() else None


def _fold(node: fx.Node, found: Block, run: list[_Step]) -> set[fx.Node]:
    """The product moves to the last step's place. Returns the cast to that step's dtype, if one is needed."""
    product: Any = found.product
    last, narrow, graph = run[-1].node, node.meta["example_value"].dtype, node.graph
    ops, vectors = zip(*[step[1:] for step in run if step.vector], strict=True)
    axis = int(getattr(product, "transposed", False))
    with graph.inserting_before(last):
        both = graph.call_function(fold_steps, (product.weight, product.bias, axis, narrow, ops, *vectors))
        has_bias = product.bias is not None or not set(ops).isdisjoint(SHIFTS)
        weight, bias = (graph.call_function(operator.getitem, (both, index)) for index in range(2))
    weight.meta["example_value"] = product.weight.meta["example_value"].to(narrow)
    bias.meta["example_value"] = weight.meta["example_value"].new_empty(weight.meta["example_value"].shape[axis])
    node.update_arg(1, product._replace(weight=weight, bias=bias if has_bias else None))
    node.meta["steps"] = [*steps(node), *ops]
    value = node
    last.prepend(node)
    for step in run:
        if step.op == "permute":
            last.prepend(step.node)
            step.node.update_arg(0, value)
            value = step.node
            value.meta["example_value"] = value.meta["example_value"].to(narrow)
    wide = last.meta["example_value"].dtype
    casts = set() if wide == narrow else {value := _widened(value, wide)}
    last.replace_all_uses_with(value)
    for step in reversed(run):
        if step.vector:
            graph.erase_node(step.node)
    if not has_bias:
        graph.erase_node(bias)
    return casts


def _interpolate_narrow(node: fx.Node, effects: Effects) -> set[fx.Node]:
    """On a GPU, autocast widens an interpolation's input. The cast may as well follow it."""
    options = arguments(node)
    input = options.pop("input")
    source, like = example(input), example(node)
    if source is None or like is None:
        return set()
    become(node, interpolate_add, input, None, **options)
    return set() if source.dtype == like.dtype else _narrowed(node, source.dtype, effects)


def _narrowed(node: fx.Node, dtype: Any, effects: Effects) -> set[fx.Node]:
    """Note that `node` now gives `dtype`, and cast it back for its users. Returns the cast, if they may do without."""
    like = node.meta["example_value"]
    node.meta["example_value"] = like.to(dtype)
    cast = _widened(node, like.dtype)
    node.replace_all_uses_with(cast, lambda user: user is not cast)
    return set() if effects.is_written(node) else {cast}  # a write would reach only the wide copy


def _widened(node: fx.Node, dtype: Any) -> fx.Node:
    with node.graph.inserting_after(node):
        cast = node.graph.call_method("to", (node, dtype))
    cast.meta["example_value"] = node.meta["example_value"].to(dtype)
    return cast


def _read_narrow(node: fx.Node, casts: set[fx.Node], effects: Effects) -> None:
    """Under autocast a float32 scale widens a half-precision result. Do without that copy for as long as possible.

    A sum with another half-precision tensor stays in half precision, as it does after `torch.nn.BatchNorm2d`. A sum
    with a tensor that was float32 in its own right stays float32.
    """
    inputs = [source for source in node.all_input_nodes if source in casts]
    narrow = {cast.args[0].meta["example_value"].dtype for cast in inputs}  # type: ignore[union-attr]
    like, found, name = example(node), block_of(node), name_of(node)
    others = [example(source) for source in node.all_input_nodes if source not in casts]
    if len(narrow) > 1 or is_in_place(node):
        return
    is_moved = is_ours(node) and name.startswith(("max_pool", "cat", "interpolate_add"))
    stays_narrow = like is not None and all(other is None or other.dtype in narrow for other in others)
    stays_narrow = (
        stays_narrow and bool(activation_of(node) or addends_of(node) or is_moved) and "out" not in node.kwargs
    )
    if like is None:
        is_unchanged = name in SIZE_READS - {"dtype"}
    elif found:
        is_unchanged = bool(found.product) and inputs == [found.input] and like.dtype in narrow
    else:  # the other operand widens it anyway
        is_unchanged = name in SCALES + SHIFTS and any(
            t is not None and t.ndim and t.dtype == like.dtype for t in others
        )
    if like is not None and name == "new_empty":  # as for stochastic depth
        node.update_kwarg("dtype", like.dtype)
    elif not (stays_narrow or is_unchanged):
        return
    for cast in inputs:
        node.replace_input_with(cast, cast.args[0])  # type: ignore[arg-type]
    if stays_narrow:
        casts |= _narrowed(node, narrow.pop(), effects)
