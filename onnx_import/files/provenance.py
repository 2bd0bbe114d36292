"""What `torch.onnx.export` notes in a file about where each tensor came from."""

from __future__ import annotations

import re
from typing import Literal

import onnx_ir as ir

# A folded tensor is a "buffer" if it is made of buffers, and a "constant" if of neither kind. One made of parameters
# is "unknown", since it may have taken no more from them than a shape or a type.
Provenance = Literal["parameter", "buffer", "constant", "unknown"]

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_ENTRY = re.compile(r"^\w+: (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^'\n]*)'", re.MULTILINE)


class Notes:
    """The TorchScript exporter and other tools leave none; then every tensor is "unknown"."""

    def __init__(self, graph: ir.Graph) -> None:
        text = graph.metadata_props.get(_SIGNATURE)
        entries = _ENTRY.findall(text) if isinstance(text, str) else []
        self._is_parameter = {name: kind == "PARAMETER" for kind, name in entries}

    def provenance(self, value: ir.Value) -> Provenance:
        if value.name in self._is_parameter:
            return "parameter" if self._is_parameter[value.name] else "buffer"
        text = value.metadata_props.get(_FOLDED_FROM)
        if not self._is_parameter or not isinstance(text, str):
            return "unknown"
        sources = {self._is_parameter.get(name) for name in text.split("'")[1::2]}
        return "unknown" if True in sources else "buffer" if False in sources else "constant"
