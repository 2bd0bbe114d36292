"""The backend for torch.compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from tritonops.errors import ArgumentError
from tritonops.fusion.optimized import optimize
from tritonops.fusion.passes.lifting import lift_own_ops
from tritonops.fusion.passes.pipeline import fuse_graph


def compile_backend(module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """`torch.compile(model, backend=tritonops.compile_backend)` runs the model on fused kernels.

    Once tritonops is installed, `backend="tritonops"` is the same.
    """
    if settings:
        raise ArgumentError(f"the tritonops backend takes no mode or options, which are Inductor's; got {settings}")
    if not any("example_value" in node.meta for node in module.graph.nodes):  # not one of Dynamo's graphs
        return optimize(module)
    checkpoints = [node for node in module.graph.nodes if str(node.target) == "tag_activation_checkpoint"]
    for node in checkpoints:
        compile_backend(getattr(module, node.args[0].target), ())
    lift_own_ops(module.graph)
    is_cut_short = getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)
    fuse_graph(module.graph, inference=not torch.is_grad_enabled(), partial=is_cut_short)
    module.recompile()
    return module.forward
