"""The importer as an `onnx.backend`, so that ONNX's own test runner can drive it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx.backend.base import Backend, BackendRep, namedtupledict

from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.limits import NEWEST_OPSET
from tritonops.onnx_import.module import OnnxModule, load
from tritonops.onnx_import.tensors import from_numpy, to_numpy

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _to_torch(value: Any, device: torch.device) -> Any:
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_to_torch(item, device) for item in value]
    return None if value is None else from_numpy(np.asarray(value)).to(device)


def _to_numpy(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_numpy(item) for item in value]
    return None if value is None else to_numpy(value)


class PreparedModel(BackendRep):
    def __init__(self, module: OnnxModule, device: torch.device) -> None:
        self.module, self.device = module.to(device), device

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run the model on an array, a list of them or a dict by name.

        The outputs can be indexed by position or by name.
        """
        named = inputs if isinstance(inputs, Mapping) else {}
        ordered = [inputs] if isinstance(inputs, np.ndarray) else [] if isinstance(inputs, Mapping) else inputs
        with torch.no_grad():
            result = self.module(
                *(_to_torch(value, self.device) for value in ordered),
                **{name: _to_torch(value, self.device) for name, value in named.items()},
            )
        names = self.module.output_names
        return namedtupledict("Outputs", names)(*map(_to_numpy, result if len(names) > 1 else [result]))


class TritonopsBackend(Backend):
    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            load(model)
        except OnnxError:
            return False
        return cls.supports_device(device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, index = device.partition(":")
        return kind == "CPU" or (kind == "CUDA" and int(index or 0) < torch.cuda.device_count())

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise OnnxError(f"the device {device!r} is not available; 'CPU' is, and 'CUDA' where there is a GPU")
        return PreparedModel(load(model), torch.device(device.lower()))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, as of `opset_version` or else the newest opset."""
        names = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in given.items()}
        helper = onnx.helper
        formal = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = kwargs.get("opset_version", min(onnx.defs.onnx_opset_version(), NEWEST_OPSET))
        graph = helper.make_graph([node], "node", formal, results)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, opset)])
        return cls.prepare(model, device).run(arrays)


is_compatible = TritonopsBackend.is_compatible
prepare = TritonopsBackend.prepare
run_model = TritonopsBackend.run_model
run_node = TritonopsBackend.run_node
supports_device = TritonopsBackend.supports_device
