"""What `torch.onnx.export` notes in a file about where each tensor and node came from."""

from __future__ import annotations

import re
from typing import Literal

import onnx_ir as ir

# A folded tensor is a "buffer" if it is made of buffers, and a "constant" if of neither kind. One made of parameters
# is "unknown", since it may have taken no more from them than a shape or a type.
Provenance = Literal["parameter", "buffer", "constant", "unknown"]

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SCOPES = "pkg.torch.onnx.name_scopes"
_ENTRY = re.compile(r"^\w+: (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^'\n]*)'", re.MULTILINE)


class Notes:
    """An exporter's notes on which tensors were parameters.

    The TorchScript exporter and other tools leave none; then every tensor is "unknown".
    """

    def __init__(self, graph: ir.Graph) -> None:
        text = graph.metadata_props.get(_SIGNATURE)
        entries = _ENTRY.findall(text) if isinstance(text, str) else []
        self._is_parameter = {name: kind == "PARAMETER" for kind, name in entries}
        self._parameters: dict[str, list[str]] = {}  # by their module
        for name in filter(self._is_parameter.get, self._is_parameter):
            self._parameters.setdefault(name.rpartition(".")[0], []).append(name)

    def __bool__(self) -> bool:
        return bool(self._is_parameter)

    def parameter_in(self, module: str, slot: str) -> str | None:
        """Return the name of a module's parameter: the one that ends in `slot`, or else any."""
        names = self._parameters.get(module, [])
        return next((name for name in names if name.endswith(slot)), names[0] if names else None)

    def provenance(self, value: ir.Value) -> Provenance:
        if value.name in self._is_parameter:
            return "parameter" if self._is_parameter[value.name] else "buffer"
        text = value.metadata_props.get(_FOLDED_FROM)
        if not self._is_parameter or not isinstance(text, str):
            return "unknown"
        sources = {self._is_parameter.get(name) for name in text.split("'")[1::2]}
        return "unknown" if True in sources else "buffer" if False in sources else "constant"


def scope_of(node: ir.Node) -> list[str]:
    """Return the path of the PyTorch module that the node was exported from; empty if the file does not tell."""
    if isinstance(noted := node.metadata_props.get(_SCOPES), str):
        modules = noted.split("'")[1::2][:-1]  # from the model inwards, and then the call
        return modules[-1].split(".") if modules and modules[-1] else []
    # In the TorchScript exporter's "/layer1/layer1.0/conv1/Conv", an item of a container repeats the container's name.
    name, path = node.name or "", []
    previous: list[str] = []
    for segment in name.split("/")[1:-1] if name.startswith("/") else ():
        parts = segment.split(".")
        is_item = len(parts) > len(previous) and parts[: len(previous)] == previous
        path += parts[len(previous) :] if is_item else parts
        previous = parts
    return path
