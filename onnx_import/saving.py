"""Writes a module back as the ONNX model that it came from."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import onnx
import torch
from onnx import TensorProto

from tritonops.onnx_import.building.declaring import Before, declare_sizes
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.files.cutting import drop_unused
from tritonops.onnx_import.files.reading import file_format
from tritonops.onnx_import.files.storage import clear_data, graphs, stored_tensors
from tritonops.onnx_import.layers.finding import LayerSpec
from tritonops.onnx_import.layers.modules import LAYER_CLASSES, stamp_of
from tritonops.onnx_import.layers.writing import Writer
from tritonops.onnx_import.module import OnnxModule, current_port, survey
from tritonops.onnx_import.tensors import NARROW_RANGES, STORAGE_DTYPES, to_numpy
from tritonops.runtime.files import replacing

_PROTOBUF_LIMIT = 2**31 - 2**24  # less a margin for the fields around the tensors
_INLINE_BYTES = 1024  # ONNX's shape inference cannot read a data file, so small tensors stay out of it
_ALIGNMENT = 4096  # lets a runtime map the data file


def save(module: OnnxModule, path: str | os.PathLike[str]) -> None:
    """Write an imported model back as an ONNX file, with the weights and statistics that it has now.

    Unlike `torch.onnx.export`, it traces nothing, and writes the graph that was loaded. Names, metadata, element types
    and declared shapes are the original's, except where a layer has been replaced or a weight has another size. The
    file appears whole or not at all. A model over 2 GB gets a data file beside it, under a name that no file has yet.

    Args:
        module: What :func:`load` returned, or a copy of it. A wrapper such as `DistributedDataParallel` is refused.
        path: The file to write.

    Raises:
        OnnxError: A layer has been replaced or changed in a way that cannot be written. :doc:`onnx` lists those that
            can.

    Example:
        >>> import onnx
        >>> from tritonops import onnx_import
        >>> proto = onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["": 17]>
        ...     scale (float[2] x) => (float[2] y) <float[2] w = {2, 3}> { y = Mul (x, w) }
        ... ''')
        >>> model = onnx_import.load(proto)
        >>> model.w = torch.nn.Parameter(torch.tensor([5.0, 7.0]))
        >>> onnx_import.save(model, "tuned.onnx")
        >>> onnx_import.load("tuned.onnx")(torch.ones(2)).tolist()
        [5.0, 7.0]
    """
    if not isinstance(module, OnnxModule):
        raise TypeError(f"save takes the module that load returned, not a wrapper of it; got {type(module).__name__}")
    path = Path(path)
    model = onnx.ModelProto.FromString(module._onnx_origin.skeleton)
    contents = _contents(module, model)
    size = model.ByteSize() + sum(t.numel() * STORAGE_DTYPES[proto.data_type].itemsize for proto, t in contents)
    with contextlib.ExitStack() as cleanup:
        if size > _PROTOBUF_LIMIT:
            with _new_data_file(path) as data:
                cleanup.callback(os.unlink, data.name)
                for proto, tensor in contents:
                    _store(proto, tensor, data)
                data.flush()
                os.fsync(data.fileno())
        else:
            for proto, tensor in contents:
                _store(proto, tensor, None)
        with replacing(path) as file:
            file.write(onnx.serialization.registry.get(file_format(path)).serialize_proto(model))
        cleanup.pop_all()


def _new_data_file(path: Path) -> IO[bytes]:
    """Never an existing one: the source, or the model about to be replaced, may refer to it."""
    for attempt in itertools.count():
        with contextlib.suppress(FileExistsError):
            return open(f"{path}.{attempt}.data" if attempt else f"{path}.data", "xb")
    raise AssertionError


class _Edit:
    """A copy of the model's skeleton on its way to a file."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.contents: list[tuple[TensorProto, torch.Tensor]] = []  # the protos that need values, with those values

    def find_names(self) -> None:
        items = [item for graph in graphs(self.model) for item in (*graph.initializer, *graph.input, *graph.node)]
        self._names = {name for item in items for name in (item.name, *getattr(item, "output", ()))}
        self._stored: dict[str, str] = {}
        self._producers = collections.defaultdict(list)
        for graph in graphs(self.model):
            for node in graph.node:
                self._producers[next(iter(node.output), "")].append((graph, node))

    def producer(self, key: str, output: str | None) -> tuple[onnx.GraphProto, onnx.NodeProto]:
        if len(self._producers[output or ""]) != 1:
            raise OnnxError(f"{key!r} cannot be saved: it has changed, and its node lies in a function or is ambiguous")
        return self._producers[output or ""][0]

    def fresh(self, name: str) -> str:
        options = (f"{name}_{count}" if count else name for count in itertools.count())
        self._names.add(name := next(option for option in options if option not in self._names))
        return name

    def store(self, element_type: int, name: str, tensor: torch.Tensor) -> str:
        """Add an initializer, once for each `name`."""
        if name not in self._stored:
            self._stored[name] = unique = self.fresh(name)
            if self.model.ir_version < 4:  # where every initializer is an input too
                self.model.graph.input.append(onnx.helper.make_tensor_value_info(unique, element_type, tensor.shape))
            proto = self.model.graph.initializer.add(name=unique, data_type=element_type, dims=tensor.shape)
            self.contents.append((proto, tensor))
        return self._stored[name]


def _contents(module: OnnxModule, model: onnx.ModelProto) -> list[tuple[TensorProto, torch.Tensor]]:
    """Bring `model` up to date but for its values, and return the protos that need values with those values."""
    origin, tree, protos, edit = module._onnx_origin, module._onnx_tree, stored_tensors(model), _Edit(model)
    modules, opened, _ = survey(module)
    tensors: list[Any] = [tree.tensor(module, index) if key else None for index, key in enumerate(tree.keys)]
    resized = {
        index
        for index, (entry, tensor) in enumerate(zip(origin.held, tensors, strict=True))
        if tensor is not None and list(tensor.shape) != protos[entry.ordinal].dims
    }
    changed: list[tuple[LayerSpec, Any]] = []
    for index, spec in enumerate(origin.parse()[1] if opened or resized else ()):
        layer, is_resized = modules[tree.layers[index]], not resized.isdisjoint(spec.tensors.values())
        if _has_changed(spec, layer) or (is_resized and "kernel_shape" in spec.settings):
            changed.append((spec, layer))
    gone = {index for spec, _ in changed for index in spec.tensors.values() if index not in spec.shared}
    held = [(entry, tensors[index]) for index, entry in enumerate(origin.held) if index not in gone]
    for entry, tensor in held:
        if tensor is None:
            raise OnnxError(f"the tensor {entry.key!r} has been removed, but the graph reads it")
    empty = {id(protos[ordinal]) for ordinal in (*origin.spare, *(entry.ordinal for entry in origin.held))}
    before = Before.of(model, empty) if changed or resized or origin.is_cut else None

    values = origin.spare | {entry.ordinal: tensor for entry, tensor in held if not entry.copied_for}
    for ordinal, tensor in values.items():
        protos[ordinal].dims[:] = tensor.shape
        edit.contents.append((protos[ordinal], tensor))
    edit.find_names()
    for entry, tensor in held:
        # Batch norms get an initializer of their own, in place of one that they shared and have moved away from.
        if entry.copied_for and not (entry.ordinal in values and torch.equal(tensor, values[entry.ordinal])):
            name = edit.store(protos[entry.ordinal].data_type, entry.key, tensor)
            for output, slot in entry.copied_for:
                edit.producer(entry.key, output)[1].input[slot] = name
    if changed:
        types = [protos[origin.held[min(spec.tensors.values())].ordinal].data_type for spec, _ in changed]
        _rewrite(edit, changed, types)
    kept = {id(proto): proto for proto in stored_tensors(model)}
    contents = [(proto, tensor) for proto, tensor in edit.contents if id(proto) in kept]
    if before:
        formal = {info.name: info for info in model.graph.input}
        for port in module._onnx_inputs:
            if (now := current_port(module, port)) != port and now.shape:
                formal[port.name].type.tensor_type.shape.dim[1].dim_value = int(now.shape[1])
        declare_sizes(model, {id(proto) for proto, _ in contents}, before)
    return contents


def _has_changed(spec: LayerSpec, layer: Any) -> bool:
    """Whether the file's own nodes no longer say what `layer` computes. Backward hooks make no difference to that."""
    if type(layer) not in LAYER_CLASSES:
        return True
    hooks = layer._forward_hooks or layer._forward_pre_hooks
    return bool(hooks or layer._onnx_changed or layer._onnx_stamp != stamp_of(spec))


def _rewrite(edit: _Edit, changed: Sequence[tuple[LayerSpec, Any]], element_types: Sequence[int]) -> None:
    """Each layer first becomes an Identity, so that its old tensors go and their names are free for the new ones."""
    places = []
    for (spec, layer), element_type in zip(changed, element_types, strict=True):
        for call in spec.calls:
            graph, last = edit.producer(spec.key, call.last.outputs[0].name)
            first = edit.producer(spec.key, call.first.outputs[0].name)[1]
            last.CopyFrom(onnx.helper.make_node("Identity", [first.input[call.slot]], last.output[:1], first.name))
            places.append((spec, layer, element_type, graph, last))
    for graph in reversed(graphs(edit.model)):
        drop_unused(graph)
    edit.find_names()
    opset = next(entry.version for entry in edit.model.opset_import if entry.domain in ("", "ai.onnx"))
    for spec, layer, element_type, graph, node in places:
        position = next((position for position, other in enumerate(graph.node) if other is node), None)
        if position is not None:
            writer = Writer(opset, edit.fresh, functools.partial(edit.store, element_type), spec.op_type == "Gemm")
            writer.write(spec.key, layer, node.input[0])
            writer.nodes[0].name, writer.nodes[-1].output[0] = node.name or writer.nodes[0].name, node.output[0]
            del graph.node[position]
            for new in reversed(writer.nodes):
                graph.node.insert(position, new)


def _store(proto: TensorProto, tensor: torch.Tensor, data: IO[bytes] | None) -> None:
    array = to_numpy(tensor, proto.data_type)
    content = onnx.numpy_helper.from_array(array).raw_data if proto.data_type in NARROW_RANGES else array.tobytes()
    clear_data(proto)
    if data is None or len(content) <= _INLINE_BYTES:
        proto.raw_data = content
        return
    data.write(bytes(-data.tell() % _ALIGNMENT))
    proto.data_location = TensorProto.EXTERNAL
    for key, value in (("location", os.path.basename(data.name)), ("offset", data.tell()), ("length", len(content))):
        proto.external_data.add(key=key, value=str(value))
    data.write(content)
