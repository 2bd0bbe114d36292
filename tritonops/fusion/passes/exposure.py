"""Keeps no input or result for backward that PyTorch does not, since the caller may write to it, as in `x += model(x)`.

A fused op may keep other tensors than its steps would: a convolution the input of the pad that it has taken in, a chain
its operands, a leaky ReLU its result. Where the caller can reach such a tensor, the op gets a copy of its own.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from tritonops.autograd.activations import prelu
from tritonops.autograd.blocks import Norm
from tritonops.autograd.epilogue import derivative_follows_from_y
from tritonops.autograd.normalization import group_norm, instance_norm, layer_norm, local_response_norm
from tritonops.codegen.derivatives import FROM_THEIR_RESULT
from tritonops.fusion.graph.effects import Effects, is_in_place, mode_regions
from tritonops.fusion.graph.nodes import (
    ELEMENTWISE,
    LP_POOLS,
    REDUCTIONS,
    call_after,
    example,
    first_argument,
    name_of,
    nodes_in,
    only_user,
    with_example,
)
from tritonops.fusion.passes.blocks import Block, block_of
from tritonops.fusion.passes.examples import Memories, memories, memories_of
from tritonops.fusion.passes.links import is_link, only_moves
from tritonops.kernels.arguments import Activation
from tritonops.runtime.operands import tensors_in

_LINEAR = frozenset({"add", "sub", "rsub", "neg", "sum", "mean"})
_KEEP_THEIR_INPUT = LP_POOLS | {local_response_norm, layer_norm, group_norm, instance_norm}


def private(tensor: Tensor) -> Tensor:
    """Return a copy that backward can count on, or the tensor itself if gradients are off."""
    return tensor.clone() if torch.is_grad_enabled() else tensor


def private_copy(value: fx.Node, after: fx.Node) -> fx.Node:
    return with_example(call_after(after, private, value), example(value))


def _is_tracked(*values: Any) -> bool:
    return any(getattr(example(node), "requires_grad", False) for node in nodes_in(values))


def writable_memories(graph: fx.Graph) -> Memories:
    """Find the inputs and results that PyTorch's backward does not read. Call it before the graph changes."""
    inputs = [node for node in graph.find_nodes(op="placeholder") if not isinstance(example(node), torch.nn.Parameter)]
    reachable = memories(inputs, graph.output_node().args)
    near = [node for node in graph.nodes if _is_tracked(node) and reachable & memories(node, node.all_input_nodes)]
    for node in near:
        # Autograd refuses to show what has been written to since. That then counts as not kept, which is safe.
        with contextlib.suppress(RuntimeError):
            reachable -= memories_of(list(_saved_by(node)))
    return reachable


def _saved_by(node: fx.Node) -> Iterator[Any]:
    """Yield what autograd has saved on the way from the examples of its operands to its own."""
    own = node.meta["example_value"]
    earlier = tensors_in([source.meta.get("example_value") for source in node.all_input_nodes])
    seen, waiting = {None, *(tensor.grad_fn for tensor in earlier if tensor is not own)}, [own.grad_fn]
    while waiting:
        if (step := waiting.pop()) not in seen:
            seen.add(step)
            waiting += [below for below, _ in step.next_functions]
            yield from (getattr(step, name) for name in _names_of_saved(step.__class__))


@functools.cache
def _names_of_saved(kind: type) -> list[str]:
    if hasattr(kind, "saved_tensors"):  # of a Function that is written in Python
        return ["saved_tensors"]
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


def copy_writable_tensors(graph: fx.Graph, writable: Memories) -> None:
    """Copy each writable tensor that a fused op would keep."""
    if not writable:
        return
    kept: dict[fx.Node, list[fx.Node]] = {}
    for node in reversed(graph.nodes):
        # A chain computes a value again, from all that it is made of.
        is_recomputed = _is_link(node) and all(map(_is_link, node.users))
        is_recomputed = is_recomputed and any(node in kept[user] for user in node.users)
        kept[node] = node.all_input_nodes if is_recomputed else _kept_operands(node) if _is_tracked(node) else []
    uses = [(node, source) for node in reversed(kept) for source in kept[node] if writable & memories(source)]
    if uses:
        effects, region, copies = Effects(graph), mode_regions(graph), dict[Any, fx.Node]()
        for node, source in uses:
            key = source, node if effects.is_written(source) else region[node]  # one copy serves all that it can
            if key not in copies:
                copies[key] = private_copy(source, node.prev)
            node.replace_input_with(source, copies[key])
    for node in kept:
        if (found := block_of(node)) and _keeps_its_result(found) and _is_tracked(node) and writable & memories(node):
            copy = private_copy(node, node)
            node.replace_all_uses_with(copy, functools.partial(operator.is_not, copy))


def _is_link(node: fx.Node) -> bool:
    return (name_of(node) in ELEMENTWISE or name_of(node) in REDUCTIONS or is_link(node)) and not is_in_place(node)


def _kept_operands(node: fx.Node) -> list[fx.Node]:
    """Return the operands whose values its backward may read."""
    name, dtype = name_of(node), node.meta["example_value"].dtype
    if is_in_place(node):  # It stays PyTorch's, and a copy would take the write.
        return []
    if found := block_of(node):
        is_padded = getattr(found.product, "padding_mode", "zeros") != "zeros"  # into a copy
        reads_input = not found.product or (_is_tracked(found.product.weight, found.norm) and not is_padded)
        input = found.input if reads_input else None
        reads_residual = found.norm and not _follows_from_y(found)
        return _not_cast(node.meta.get("product_dtype") or dtype, input) + nodes_in(reads_residual and found.residual)
    if name in ("mul", "matmul") and len(node.args) == 2:
        factors = [factor for factor, other in (node.args, node.args[::-1]) if _is_tracked(other)]
        return list(dict.fromkeys(nodes_in(factors) if name == "mul" else _not_cast(dtype, factors)))
    if name == "div" and len(node.args) == 2 and not _is_tracked(node.args[1]):
        return nodes_in(node.args[1])
    if name in FROM_THEIR_RESULT and not any(map(_is_link, node.users)):  # if it is a whole chain
        return [source for source in node.all_input_nodes if _is_link(source) and only_user(source)]
    if _is_link(node):
        return [] if name in _LINEAR or only_moves(node) else node.all_input_nodes
    if node.target is prelu:
        return _not_cast(dtype, first_argument(node))
    return nodes_in(first_argument(node)) if node.target in _KEEP_THEIR_INPUT else []


def _not_cast(dtype: torch.dtype, operands: Any) -> list[fx.Node]:
    """Return the operands that have this dtype. For any other, backward keeps autocast's copy."""
    return [node for node in nodes_in(operands) if getattr(example(node), "dtype", dtype) == dtype]


def _follows_from_y(found: Block) -> bool:
    return not isinstance(found.slope, fx.Node) and derivative_follows_from_y(Activation(found.activation, found.slope))


def _keeps_its_result(found: Block) -> bool:
    """Whether backward reads the block's result. A norm by the batch reads its input, unless it has a residual."""
    is_by_batch = isinstance(found.norm, Norm) and found.norm.training is True
    return bool(found.activation) and _follows_from_y(found) and not (is_by_batch and found.residual is None)
