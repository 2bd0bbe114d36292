"""Gives a per-channel scale and shift to the block of the product before them, and stores narrow what may be.

That covers a frozen batch norm written as arithmetic, and a layer scale. Under autocast, a float32 scale makes
PyTorch's result float32, and so may a norm, an interpolation or Snake. `precision` says where half precision will do.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import fx

from tritonops.autograd.blocks import LINEAR_AS_CONV_DTYPES, ConvLayer
from tritonops.autograd.interpolation import interpolate, interpolate_add
from tritonops.autograd.scaling import SCALES, SHIFTS, Scaling
from tritonops.fusion.graph.effects import Effects, is_in_place, mode_regions
from tritonops.fusion.graph.nodes import (
    arguments,
    become,
    example,
    name_of,
    only_user,
    permutation_of,
    steps,
)
from tritonops.fusion.passes.blocks import Block, block_of
from tritonops.fusion.passes.normal_form import addends_of
from tritonops.fusion.passes.precision import (
    NORMS,
    Roundings,
    is_wide,
    narrow_norm,
    note_narrow,
    roundings_of,
)
from tritonops.fusion.passes.spelled_out import name_activation


class _Step(NamedTuple):
    node: fx.Node
    op: str  # a scale, a shift, or "permute"
    vector: Any = None


def fuse_scales(graph: fx.Graph) -> None:
    _drop_unit_scales(graph)
    effects = Effects(graph)
    roundings = roundings_of(graph, effects)
    for node in list(graph.nodes):
        found = block_of(node)
        if found and found.product and not found.has_tail and (run := _run_after(node, found, effects)):
            _take_in(node, run, roundings)
        elif node.target is interpolate and example(node) is not None:
            _interpolate_narrow(node, roundings)
        elif node.target in NORMS and is_wide(node, roundings[node]):
            narrow_norm(node, roundings[node])
        elif roundings[node] and name_activation(node, effects, roundings[node]):
            note_narrow(node, roundings[node])


def _drop_unit_scales(graph: fx.Graph) -> None:
    """Erase each scale of a sum by exactly 1, such as `output_scale_factor` in diffusers' blocks."""
    region = mode_regions(graph)
    for node in graph.nodes:
        if name_of(node) not in SCALES or node.kwargs or len(node.args) != 2 or is_in_place(node):
            continue
        source: Any = node.args[0]
        factor = node.args[1]
        like = example(source)
        is_unit = type(factor) in (int, float) and factor == 1 and like is not None and like.is_floating_point()
        # A sum is fresh, and keeps nothing for backward.
        if is_unit and only_user(source) and addends_of(source) and region[source] == region[node]:
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _run_after(node: fx.Node, found: Block, effects: Effects) -> list[_Step]:
    """Return the scales and then shifts that follow a product. Permutations may lie among them, as in ConvNeXt.

    A shift before a scale is not taken: moved behind an infinite scale, it would give NaN.
    """
    product: Any = found.product
    weight, like, is_conv = example(product.weight), example(node), isinstance(product, ConvLayer)
    if weight is None or like is None or weight.ndim < 2 or not (is_conv or like.dtype in LINEAR_AS_CONV_DTYPES):
        return []
    run: list[_Step] = []
    value, axis, allowed = node, like.ndim - (weight.ndim - 1 if is_conv else 1), list(SCALES)
    while (user := only_user(value)) and effects.may_keep(user):
        if order := permutation_of(user, like.ndim):
            step, axis = _Step(user, "permute"), order.index(axis)
        elif name_of(user) in allowed and (vector := _vector_of(user, value, axis)):
            step = _Step(user, name_of(user), vector)
            allowed = [*SCALES, *SHIFTS] if step.op in SCALES else list(SHIFTS)
        else:
            break
        run.append(step)
        value = user
    while run and run[-1].op == "permute":
        run.pop()
    return [] if not run or effects.obstacle(node, run[-1].node, [step.node for step in run]) else run


def _vector_of(node: fx.Node, value: fx.Node, axis: int) -> fx.Node | None:
    """Return the other operand, if `node` combines `value` with one number for each channel."""
    op, operands = name_of(node), node.args
    if is_in_place(node) or node.kwargs or len(operands) != 2:
        return None
    other: Any = operands[0] if operands[1] is value and op in ("mul", "add") else operands[1]
    vector, like = example(other), example(value)
    if other is value or vector is None or like is None or not like.ndim - axis <= vector.ndim <= like.ndim:
        return None
    wanted = [like.shape[axis] if each == axis else 1 for each in range(like.ndim - vector.ndim, like.ndim)]
    fits = all(isinstance(a, int) and isinstance(b, int) and a == b for a, b in zip(vector.shape, wanted, strict=True))
    return other if fits and vector.is_floating_point() else None


def _take_in(node: fx.Node, run: list[_Step], roundings: Roundings) -> None:
    """Give the steps to the product, in the last one's place."""
    last, dtype = run[-1].node, node.meta["example_value"].dtype
    is_widened = last.meta["example_value"].dtype != dtype
    if is_widened and roundings[last] != dtype:  # a chain writes it wide, together with what follows
        return
    ops, vectors = zip(*[(step.op, step.vector) for step in run if step.vector], strict=True)
    node.update_arg(2, Scaling(ops, vectors, is_widened))
    node.meta["steps"] = [*steps(node), *ops]
    value, wide = node, last.meta["example_value"]
    last.prepend(node)
    for step in run:
        if step.op == "permute":
            last.prepend(step.node)
            step.node.update_arg(0, value)
            value = step.node
    # The result takes over the last step's memory and history, which say whether the caller can reach it.
    for step in reversed(run):
        if order := permutation_of(step.node, wide.ndim):
            step.node.meta["example_value"] = wide.to(dtype)
            wide = wide.permute(*sorted(range(wide.ndim), key=order.__getitem__))
    node.meta["example_value"] = wide.to(dtype)
    last.replace_all_uses_with(value)
    for step in reversed(run):
        if step.vector:
            node.graph.erase_node(step.node)
    if is_widened:
        note_narrow(value, dtype)


def _interpolate_narrow(node: fx.Node, roundings: Roundings) -> None:
    """Do without autocast's wide copy of the input, if the result may be narrow."""
    options = arguments(node)
    input = options.pop("input")
    dtype = getattr(example(input), "dtype", None)
    is_widened = dtype != node.meta["example_value"].dtype
    if is_widened and (dtype is None or roundings[node] != dtype):
        return
    become(node, interpolate_add, input, None, **options)
    if is_widened:
        note_narrow(node, dtype)
