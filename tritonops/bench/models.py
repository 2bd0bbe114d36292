"""An ONNX file with inputs, for the commands that take one."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx

from tritonops import onnx_import
from tritonops.fusion.counting import counted
from tritonops.onnx_import.errors import OnnxError, first_line
from tritonops.onnx_import.module import program_call
from tritonops.runtime import Launch, Target, record

Tensor = torch.Tensor


class Model(NamedTuple):
    path: Path
    inputs: Sequence[Tensor]
    dynamic_batch: bool = False

    def load(self, dtype: torch.dtype | None = None, tune: bool = False) -> onnx_import.OnnxModule:
        return onnx_import.load(self.path, dtype=dtype, dynamic_batch=self.dynamic_batch, tune=tune)

    def inputs_as(self, dtype: torch.dtype | None, device: str = "cpu") -> list[Tensor]:
        return [each.to(device, dtype if each.is_floating_point() else None) for each in self.inputs]


class Call(NamedTuple):
    """One call of a model's program that launches kernels."""

    layer: str  # the ONNX node that it comes from
    launches: list[Launch]


def calls_of(module: onnx_import.OnnxModule, inputs: Sequence[Tensor], target: Target) -> list[Call]:
    """List a model's calls that launch kernels. Each also runs on PyTorch, so that sizes from values are right."""
    (program, weights, modes), calls = program_call(module), []

    class Walker(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            layer = node.meta.get("onnx_node") or node.name
            try:
                value = super().run_node(node)
            except (RuntimeError, ValueError, LookupError) as error:
                raise OnnxError(f"node {layer} failed: {first_line(error)}") from error
            if node.op in ("call_function", "call_module"):
                function: Any = self.fetch_attr(str(node.target)) if node.op == "call_module" else node.target
                args, kwargs = self.fetch_args_kwargs_from_env(node)
                with counted(target), record() as launches:
                    function(*args, **kwargs)
                calls.extend([Call(layer, launches)] * bool(launches))
            return value

    walker = Walker(program)
    walker.extra_traceback = False
    with torch.no_grad():
        walker.run(weights, modes, *inputs)
    return calls
