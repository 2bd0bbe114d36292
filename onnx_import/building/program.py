"""A whole model as one torch.fx module, called as `program(weights, modes, *inputs)`.

It holds no state but constants. `weights` are the held tensors, and then the layers if it calls any. `modes` say what
`train` and `eval` have been called on.
"""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import fx

import tritonops
from tritonops.onnx_import import handlers  # noqa: F401  (fills the registry)
from tritonops.onnx_import.building.builder import Build, Builder, Step
from tritonops.onnx_import.building.emitter import Emitter
from tritonops.onnx_import.building.fusing import fuse_program
from tritonops.onnx_import.building.inference import declared_type
from tritonops.onnx_import.building.values import Value, tensor_type
from tritonops.onnx_import.errors import OnnxError, UnsupportedError
from tritonops.onnx_import.interface import Port
from tritonops.onnx_import.tensors import DTYPES, FLOATS


class Program(NamedTuple):
    module: fx.GraphModule
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    ranks: dict[int, int | None]  # of each layer's input


def _formal_inputs(build: Build) -> list[ir.Value]:
    return [*build.model.inputs, *(build.model.defaults[name] for name in build.given)]


def walk(build: Build, ports: Sequence[Port]) -> tuple[Emitter, list[Value], list[Step]]:
    """Build every node that can be built, for inputs of the shapes in `ports`. `build` collects the problems."""
    emit, inputs, count = Emitter(), [], len(build.model.inputs)
    for port, formal in zip(ports, _formal_inputs(build), strict=True):
        kind = declared_type(formal)
        if port.kind == "tensor" and port.element_type:
            sizes = None if port.shape is None else [size if isinstance(size, int) else None for size in port.shape]
            kind = tensor_type(port.element_type, sizes)
        inputs.append(Value(kind, emit.argument(port.name)))
    if build.batch:
        build.batch.start(emit, inputs, ports)
    for name, value in zip(build.given, inputs[count:], strict=True):
        build.stored[build.model.ordinal(build.model.defaults[name].const_value)] = value  # type: ignore[index, arg-type]
    builder = Builder(build, emit, build.model.opsets, build.batch)
    return emit, builder.inline(build.model.graph, inputs[:count]), builder.steps


def build_program(build: Build, fuse: bool) -> Program:
    """Build the torch.fx program of a model. The module's `reads` lists the held tensors that it needs."""
    inputs, outputs = tuple(map(Port.of, _formal_inputs(build))), tuple(map(Port.of, build.model.graph.outputs))
    emit, results, _ = walk(build, inputs)
    if build.problems:
        raise UnsupportedError(build.problems)
    typed = zip(outputs, results, strict=True)
    outputs = tuple(port if port.element_type else Port.of_proto(port.name, value.type) for port, value in typed)
    for port in inputs + outputs:
        if port.kind == "other" or (port.element_type and port.element_type not in DTYPES):
            raise OnnxError(f"the model takes or gives {port.name!r} as {port.type_text}, which torch does not have")
    if len({port.name for port in inputs}) < len(inputs):
        raise OnnxError(f"the model's inputs {[port.name for port in inputs]} repeat a name")
    emit.origin = ""
    if build.batch:
        inputs, outputs = build.batch.finish(emit, inputs, outputs, results)
    for dtype in (torch.bool, *FLOATS.values()):
        emit.marker(dtype)
    returned = [_returned(emit, port, value) for port, value in zip(outputs, results, strict=True)]
    module = emit.finish(returned)
    if fuse:
        fuse_program(module)
    read = (user.args[1] for user in emit.arguments["weights"].users)
    module.reads = tuple(index for index in read if index < len(build.held))  # type: ignore[assignment, operator]
    return Program(module, inputs, outputs, build.ranks)


def _returned(emit: Emitter, port: Port, value: Value) -> fx.Node | Value:
    if value.failed:
        raise OnnxError(f"nothing produces the output {port.name!r}")
    if port.element_type and value.element_type not in (0, port.element_type):
        actual = port._replace(element_type=value.element_type).type_text
        raise OnnxError(f"the output {port.name!r} is declared as {port.type_text}, but computed as {actual}")
    if value.weight is not None or value.literal:
        return emit.method("clone", value, memory_format=torch.contiguous_format)  # the caller may write to it
    return emit.method("contiguous", value) if value.element_type else value


def readable_code(program: fx.GraphModule) -> str:
    """Return the generated code, with functions under their short names and without the statements that free memory."""
    sections = []
    for path, module in program.named_modules():
        if isinstance(module, fx.GraphModule):
            code = module.graph.python_code("self")
            short = {name: _short_name(name, target) for name, target in code.globals.items()}
            source = re.sub(r";  (?:\w+ = )+None$", "", code.src.strip(), flags=re.MULTILINE)
            source = re.sub(r"(?<![\w.])\w+(?=\()", lambda match: short.get(match[0], match[0]), source)  # noqa: B023
            sections.append(f"# self.{path}\n{source}" if path else source)
    return "\n\n\n".join(sections) + "\n"


def _short_name(name: str, target: object) -> str:
    own = getattr(target, "__name__", "")
    if own and getattr(tritonops, own, None) is target:
        return f"tritonops.{own}"
    if str(getattr(target, "__module__", "")).startswith(("tritonops.autograd", "tritonops.fusion")):
        return own
    return (
        f"onnx.{own.rstrip('_')}"
        if str(getattr(target, "__module__", "")).startswith("tritonops.onnx_import")
        else name
    )


def failing_node(program: fx.GraphModule, error: BaseException) -> str:
    """Return the ONNX node in whose calls `error` was raised; empty if it cannot be told."""
    parts = getattr(vars(program).get("staged"), "parts", [])
    graphs = {type(m).forward.__code__: m for m in (*program.modules(), *parts) if isinstance(m, fx.GraphModule)}
    origin = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if (module := graphs.get(frame.f_code)) is not None:
            variable = module.code.split("\n")[line - 1].split("=")[0].strip()
            origins = (node.meta.get("onnx_node") for node in module.graph.nodes if node.name == variable)
            origin = next(origins, None) or origin
    return origin
