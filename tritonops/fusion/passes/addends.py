"""Keeps two tensors' `.grad` from sharing memory, where a fused op hands its own gradient on to an addend.

Autograd makes `.grad` of a gradient that nothing else holds, without a copy. In PyTorch the sum's other branch still
holds it then, and an addend of a lower rank gets a new tensor. A fused op has already finished with that branch.
"""

from __future__ import annotations

import math
from typing import Any

from torch import fx

from tritonops.autograd.interpolation import interpolate_add
from tritonops.fusion.graph.layouts import with_own_gradient
from tritonops.fusion.graph.nodes import call_before, example, only_user, with_example
from tritonops.fusion.passes.blocks import block_of
from tritonops.fusion.passes.examples import Memories, memories, size_hints
from tritonops.fusion.passes.normal_form import addends_of


def separate_gradients(graph: fx.Graph) -> None:
    """Give such addends a copy of their gradient."""
    inputs = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
    leaves = memories([node for node in inputs if getattr(example(node), "is_leaf", False)])
    for node in list(graph.nodes):
        for addend in _addends(node, leaves):
            like, total = example(addend), example(node)
            if like is None or total is None or not like.requires_grad or not only_user(addend):
                continue
            is_whole = math.prod(size_hints(like.shape)) == math.prod(size_hints(total.shape))
            if is_whole and (like.ndim < total.ndim or leaves & memories(addend)):
                node.replace_input_with(addend, with_example(call_before(node, with_own_gradient, addend), like))


def _addends(node: fx.Node, leaves: Memories) -> tuple[Any, ...]:
    """Return the operands that may get this node's gradient as it is, while a fused branch gets it too."""
    if found := block_of(node):
        return () if found.activation else (found.residual,)
    if node.target is interpolate_add:
        return (node.args[1],)
    addends = addends_of(node) or ()
    return () if all(leaves & memories(addend) for addend in addends) else addends
