"""Puts a generated graph through the fusion pass, after writing the importer's own calls as the pass knows them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import fx

import tritonops
from tritonops.autograd.blocks import block
from tritonops.fusion.graph.nodes import arguments, become, nodes_in, only_user
from tritonops.fusion.passes.pipeline import fuse_graph
from tritonops.onnx_import.building.emitter import call_layer
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.handlers import activations, reduction, shapes
from tritonops.onnx_import.handlers.modes import BatchNorm
from tritonops.onnx_import.handlers.windows import pairs
from tritonops.onnx_import.tensors import DTYPES, FLOATS, HALVES

_WINDOWS = (tritonops.conv, tritonops.max_pool, tritonops.avg_pool)  # those that can take a pad in
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
# Handlers that never look at a tensor's values, so that what they launch can be recorded once.
_REPLAYABLE = (shapes.flatten, shapes.squeeze, shapes.unsqueeze, shapes.transpose, shapes.split_into, shapes.expand)
_REPLAYABLE += (shapes.depth_to_space, shapes.space_to_depth)  # type: ignore[assignment]


def fuse_program(program: fx.GraphModule) -> None:
    """Run the fusion pass on a program. Branches and loop bodies are fused too, each on its own."""
    for module in program.modules():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.nodes:
                _describe(node)
                _translate(module, node)
            fuse_graph(module.graph, inference=True)
            module.recompile()


def _value(node: object) -> Value:
    return node.meta.get("onnx_value", Value()) if isinstance(node, fx.Node) else Value()


def _describe(node: fx.Node) -> None:
    """Note on a node what the pass needs to know.

    Only weights have certain sizes, and only a user's own code may write to its inputs.
    """
    value = _value(node)
    if value.weight is not None and value.element_type in FLOATS and value.sizes is not None:
        node.meta["example_value"] = torch.empty((), dtype=DTYPES[value.element_type], device="cpu").expand(value.sizes)  # type: ignore[arg-type]
    is_handler = str(getattr(node.target, "__module__", "")).startswith("tritonops.onnx_import")
    node.meta["pure"] = node.op == "call_module" or (is_handler and node.target is not call_layer)
    node.meta.setdefault("replayable", node.target in _REPLAYABLE)


def _translate(module: fx.GraphModule, node: fx.Node) -> None:
    if node.op == "call_module" and isinstance(module.get_submodule(str(node.target)), BatchNorm):
        _translate_batch_norm(module.get_submodule(str(node.target)), node)  # type: ignore[arg-type]
    elif node.target in (tritonops.conv, tritonops.conv_transpose) and _value(node.args[1]).weight is not None:
        node.meta["channels_last"] = True  # although the filter is held channels-first, as anyone's is
    elif node.target is shapes.pad:
        _translate_pad(node)
    elif node.target is shapes.split_into:
        x, count, sizes, axis, _ = arguments(node).values()
        if axis == 1 and isinstance(sizes, (list, tuple)) and len(sizes) == count and not nodes_in(sizes):
            become(node, torch.split, x, sizes, axis)
    elif node.target is activations.softplus:
        become(node, F.softplus, *node.args, threshold=40)
    elif node.target in (activations.elu, activations.mish):
        become(node, getattr(F, node.target.__name__), *node.args, **node.kwargs)
    elif node.target is reduction.reduce_sum:
        named = arguments(node)
        if _value(named["x"]).element_type in FLOATS and named["axes"] and not nodes_in(named["axes"]):
            become(node, torch.sum, named["x"], named["axes"], bool(named["keepdims"]))


def _translate_batch_norm(layer: BatchNorm, node: fx.Node) -> None:
    """Rewrite a batch norm as the call that the pass knows.

    Its mode, the last argument, still decides at each call whether the norm is training.
    """
    given, *others = (_value(argument).element_type for argument in node.args[:5])
    is_mixed = set(others) != {given} and not (given in HALVES and set(others) == {TensorProto.FLOAT})
    if layer.returns_statistics or is_mixed or given not in FLOATS:
        return
    with node.graph.inserting_before(node):
        norm = node.graph.call_method("as_norm", (node.graph.get_attr(str(node.target)), *node.args[1:]))
    norm.meta |= {"replayable": True, "example_value": None}  # neither it nor the mode is a tensor
    for mode in nodes_in(node.args[5:]):
        mode.meta |= {"replayable": True, "example_value": False}
    node.meta["steps"] = ["batch_norm"]
    become(node, block, node.args[0], None, norm)


def _translate_pad(node: fx.Node) -> None:
    """Rewrite a Pad as `F.pad`, where that means the same and a window could take it in."""
    named, user = arguments(node), only_user(node)
    x, pads, mode = _value(named["x"]), named["pads"], _PAD_MODES[named["mode"]]
    if user is None or user.target not in _WINDOWS or x.element_type not in FLOATS:
        return
    if nodes_in((pads, named["value"], named["axes"])) or x.sizes is None or min(pads, default=-1) < 0:
        return
    rank = len(x.sizes)
    axes = [axis % rank for axis in named["axes"] or range(rank) if -rank <= axis < rank]
    if len(pads) != 2 * len(set(axes)) or len(axes) != len(named["axes"] or axes):
        return
    sides = dict(zip(axes, pairs(pads), strict=True))
    spatial = [sides.get(axis, (0, 0)) for axis in range(2, rank)]
    if any(sides.get(0, ())) or any(sides.get(1, ())) or not 1 <= len(spatial) <= 3:
        return
    # ONNX may reflect or wrap many times over, and PyTorch only once.
    if mode in ("reflect", "circular") and any(
        max(pair) >= (n or 0) for pair, n in zip(spatial, x.sizes[2:], strict=True)
    ):
        return
    flat = [side for pair in reversed(spatial) for side in pair]
    become(node, F.pad, named["x"], flat, mode, named["value"] if mode == "constant" else None)
