"""A function that calls tritonops, as the graph of PyTorch's own ops that a rival would run.

It is traced through `reference/` in float32, where that casts nothing, and then given the dtype and device that are
asked for. So the graph holds the plain ATen ops, and none of our code runs when it is timed.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from tritonops.autograd.common.operator import REFERENCES

aten = torch.ops.aten


def traced(function: Callable[..., Any], examples: Sequence[torch.Tensor]) -> fx.GraphModule:
    """Trace a function to PyTorch's ops. Branches and sizes that depend on values are fixed by the `examples`."""
    examples = [each.detach().to("cpu", torch.float32 if each.is_floating_point() else None) for each in examples]
    with torch.no_grad():
        module = make_fx(lambda *tensors: function(*tensors), REFERENCES, _error_on_data_dependent_ops=False)(*examples)
    for node in list(module.graph.nodes):
        if node.target in (aten.detach.default, aten.lift_fresh_copy.default):
            node.replace_all_uses_with(node.args[0])
        elif node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # a GPU's kernels may choose other strides
    module.graph.eliminate_dead_code()
    return module


def placed(module: fx.GraphModule, device: str, dtype: torch.dtype) -> Callable[..., Any]:
    def moved(argument: Any) -> Any:
        if isinstance(argument, torch.device):
            return torch.device(device)
        return dtype if argument is torch.float32 else argument

    module = copy.deepcopy(module)
    for node in module.graph.nodes:
        node.args, node.kwargs = (fx.node.map_aggregate(each, moved) for each in (node.args, node.kwargs))
        if node.op == "get_attr":
            constant = getattr(module, node.target)
            setattr(module, node.target, constant.to(device, moved(constant.dtype)))
    module.recompile()
    return module.forward


class WithWeights(nn.Module):
    """A graph whose leading arguments are `weights`, as a module that lists their parameters in the same order."""

    def __init__(self, graph: Callable[..., Any], weights: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.graph, self.weights = graph, list(weights)
        self.trained = nn.ParameterList(weight for weight in weights if isinstance(weight, nn.Parameter))

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.graph(*self.weights, *inputs)
