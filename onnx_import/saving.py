"""Writes a module back as the ONNX model that it came from."""

from __future__ import annotations

import collections
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import onnx
import torch
from onnx import TensorProto

from tritonops.onnx_import.batching.freeing import free_batch
from tritonops.onnx_import.editing import edited
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.files.destination import destination
from tritonops.onnx_import.files.reading import file_format
from tritonops.onnx_import.files.storage import clear_data, graphs, pending_number, standard_opset, stored_tensors
from tritonops.onnx_import.module import OnnxModule
from tritonops.onnx_import.tensors import FLOATS, HALVES, NARROW_RANGES, STORAGE_DTYPES, to_numpy, type_name

_PROTOBUF_LIMIT = 2**31 - 2**24  # less a margin for the fields around the tensors
_INLINE_BYTES = 1024  # ONNX's shape inference cannot read a data file, so small tensors stay out of it
_ALIGNMENT = 4096  # lets a runtime map the data file
# For each weight of a batch norm, the one that must have the same type, and the opset since which the input need not.
_NORM_PAIRS = {1: (2, 15), 2: (1, 15), 3: (4, 14), 4: (3, 14)}


def save(module: OnnxModule, path: str | os.PathLike[str]) -> None:
    """Write an imported model back as an ONNX file, with the weights and statistics that it has now.

    Unlike `torch.onnx.export`, it traces nothing, and writes the graph that was loaded. Names, metadata, element types
    and declared shapes are the original's, except where a layer has been replaced or a weight has another size. After
    `dynamic_batch=True` the batch is free, or a warning says why it cannot be. The file appears whole or not at all. A
    model over 2 GB gets a data file beside it.

    Args:
        module: What :func:`load` returned, or a copy of it. A wrapper such as `DistributedDataParallel` is refused.
        path: The file to write.

    Raises:
        OnnxError: A layer has been replaced or changed in a way that cannot be written, or a value has outgrown its
            type. :doc:`onnx` lists what can be written.
        OSError: The file cannot be written, or `path` is a folder, a pipe or a device.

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
    model, tensors, _ = edited(module)
    if batch := module._onnx_origin.batch():
        try:
            model = free_batch(model, batch)
        except OnnxError as error:
            warnings.warn(f"{str(path)!r} keeps the batch size of the original file: {error}", stacklevel=2)
    numbered = [(proto, pending_number(proto)) for proto in stored_tensors(model)]
    contents = [(proto, tensors[number]) for proto, number in numbered if number is not None]
    _widen(model, [proto for proto, tensor in contents if _overflows(proto, tensor)], contents)
    size = model.ByteSize() + sum(t.numel() * STORAGE_DTYPES[proto.data_type].itemsize for proto, t in contents)
    with destination(path, with_data=size > _PROTOBUF_LIMIT) as (file, data):
        for proto, tensor in contents:
            _store(proto, tensor, data)
        file.write(onnx.serialization.registry.get(file_format(path)).serialize_proto(model))


def _overflows(proto: TensorProto, tensor: torch.Tensor) -> bool:
    """Whether a finite value would be written as an infinity."""
    dtype = FLOATS.get(proto.data_type, tensor.dtype)
    return dtype != tensor.dtype and bool((tensor.to(dtype).isinf() & tensor.isfinite()).any())


def _widen(
    model: onnx.ModelProto, protos: list[TensorProto], contents: Sequence[tuple[TensorProto, torch.Tensor]]
) -> None:
    """Give `protos` float32 in place of half precision, and so the tensors that must have the same type. Or refuse."""
    if not protos:
        return
    opset = standard_opset(model)
    nodes = [node for graph in graphs(model) for node in graph.node]
    stored = {tensor.name: tensor for graph in graphs(model) for tensor in graph.initializer}
    stored |= {node.output[0]: node.attribute[0].t for node in nodes if node.op_type == "Constant"}
    values, names = {id(proto): tensor for proto, tensor in contents}, {id(t): name for name, t in stored.items()}
    for node in nodes:
        if node.op_type == "Identity" and node.input[0] in stored:
            stored[node.output[0]] = stored[node.input[0]]
    readers = collections.defaultdict(list)
    for node in nodes:
        for slot, name in enumerate(node.input if node.op_type != "Identity" else ()):
            readers[id(stored.get(name))].append((node, slot))
    returned = {id(stored.get(output.name)) for graph in graphs(model) for output in graph.output}

    def widen(proto: TensorProto | None) -> bool:
        if proto is None or id(proto) not in values.keys() & names.keys() or id(proto) in returned:
            return False
        if proto.data_type not in HALVES:
            return not _overflows(proto, values[id(proto)])
        proto.data_type = TensorProto.FLOAT
        return all(takes_float32(*reader) for reader in readers[id(proto)]) and not _overflows(proto, values[id(proto)])

    def takes_float32(node: onnx.NodeProto, slot: int) -> bool:
        if node.op_type == "BatchNormalization" and slot and not any(node.output[1:]):
            other, since = _NORM_PAIRS[slot]
            return opset >= since and widen(stored.get(node.input[other]))
        return node.op_type == "Cast" and all(each.i not in HALVES for each in node.attribute if each.name == "to")

    for proto, kind in [(proto, proto.data_type) for proto in protos]:
        if not widen(proto):
            largest = values[id(proto)].detach().nan_to_num(0, 0, 0).abs().max().item()
            raise OnnxError(
                f"{names.get(id(proto), proto.name)!r} cannot be saved: it has grown to {largest:g}, which "
                f"{type_name(kind)} cannot hold, and its operator takes no wider type in opset {opset}"
            )
    for graph in graphs(model):
        for info in (*graph.input, *graph.value_info):
            if info.name in stored and info.type.tensor_type.elem_type in HALVES:
                info.type.tensor_type.elem_type = stored[info.name].data_type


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
