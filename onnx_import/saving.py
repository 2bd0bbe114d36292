"""Writes a module back as the ONNX model that it came from."""

from __future__ import annotations

import contextlib
import itertools
import os
from pathlib import Path
from typing import IO

import onnx
import torch
from onnx import TensorProto

from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.files.reading import file_format
from tritonops.onnx_import.files.storage import bodies, clear_data, stored_tensors
from tritonops.onnx_import.module import OnnxModule, held_tensors
from tritonops.onnx_import.tensors import NARROW_RANGES, STORAGE_DTYPES, to_numpy
from tritonops.onnx_import.weights import Held
from tritonops.runtime.files import replacing

_PROTOBUF_LIMIT = 2**31 - 2**24  # less a margin for the fields around the tensors
_INLINE_BYTES = 1024  # ONNX's shape inference cannot read a data file, so small tensors stay out of it
_ALIGNMENT = 4096  # lets a runtime map the data file


def save(module: OnnxModule, path: str | os.PathLike[str]) -> None:
    """Write the graph that `module` was loaded from, with the weights and statistics that it has now.

    Names, metadata, element types and declared shapes are the original's. The file appears whole or not at all. A model
    over 2 GB gets a data file beside it, under a name that no file has yet.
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


def _contents(module: OnnxModule, model: onnx.ModelProto) -> list[tuple[TensorProto, torch.Tensor]]:
    """The protos in `model` that need values, with those values."""
    origin, protos = module._onnx_origin, stored_tensors(model)
    held = list(zip(origin.held, held_tensors(module), strict=True))
    for entry, tensor in held:
        if list(tensor.shape) != protos[entry.ordinal].dims:
            raise OnnxError(f"{entry.key!r} now has shape {list(tensor.shape)}, not {protos[entry.ordinal].dims}")
    values = origin.spare | {entry.ordinal: tensor for entry, tensor in held if not entry.copied_for}
    contents = [(protos[ordinal], tensor) for ordinal, tensor in values.items()]
    for entry, tensor in held:
        if entry.copied_for and not torch.equal(tensor, values[entry.ordinal]):
            contents.append((_add_statistic(model, entry, protos[entry.ordinal]), tensor))
    return contents


def _add_statistic(model: onnx.ModelProto, entry: Held, shared: TensorProto) -> TensorProto:
    """Give batch norms an initializer of their own, in place of one that they shared and have moved away from."""
    graphs = [body for body in bodies(model.graph) if isinstance(body, onnx.GraphProto)]
    nodes = [node for graph in graphs for node in graph.node]
    names = {name for node in nodes for name in node.output}
    names |= {item.name for graph in graphs for item in (*graph.initializer, *graph.input)}
    name = next(name for count in itertools.count(1) if (name := f"{entry.key}_{count}") not in names)
    for output, slot in entry.copied_for:
        readers = [node for node in nodes if node.op_type == "BatchNormalization" and node.output[0] == output]
        if len(readers) != 1:
            raise OnnxError(f"{entry.key!r} cannot be saved: the file shares it, and a function reads it")
        readers[0].input[slot] = name
    if model.ir_version < 4:  # where every initializer is an input too
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, shared.data_type, shared.dims))
    return model.graph.initializer.add(name=name, data_type=shared.data_type, dims=shared.dims)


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
