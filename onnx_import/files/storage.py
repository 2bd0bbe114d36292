"""Parts a model from its large tensors.

What is left, the skeleton, is small enough to keep, to copy and to serialize whatever the model's size. A tensor is
known by its ordinal: its place in `stored_tensors`.
"""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto

from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.files.cutting import cut
from tritonops.onnx_import.files.reading import Source, read_model, subgraphs
from tritonops.onnx_import.files.upgrading import upgrade
from tritonops.onnx_import.limits import MAX_FOLDED_ELEMENTS
from tritonops.onnx_import.tensors import DTYPES, STORAGE_DTYPES, decode, element_count, from_numpy

_DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")

Body = onnx.GraphProto | onnx.FunctionProto


def bodies(*roots: Body) -> Iterator[Body]:
    """Return `roots` and all the graphs inside them."""
    for root in roots:
        yield root
        for node in root.node:
            if node.attribute:
                yield from bodies(*subgraphs(node))


def graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    """Return the main graph and its subgraphs, without the local functions."""
    return [body for body in bodies(model.graph) if isinstance(body, onnx.GraphProto)]


def standard_opset(model: onnx.ModelProto) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


class FreshNames:
    """Makes names that no node or value of the model has yet. Call it with the name that you would like."""

    def __init__(self, model: onnx.ModelProto) -> None:
        items = [item for graph in graphs(model) for item in (*graph.initializer, *graph.input, *graph.node)]
        self.taken = {name for item in items for name in (item.name, *getattr(item, "output", ()))}
        self._counts: collections.Counter[str] = collections.Counter()

    def __call__(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self.taken.add(name)
        return name


def stored_tensors(model: onnx.ModelProto) -> list[TensorProto]:
    """List every tensor of the model. Pickles refer to this order."""
    tensors: list[TensorProto] = []
    for body in bodies(model.graph, *model.functions):
        attributes = [attribute for node in body.node for attribute in node.attribute]
        if isinstance(body, onnx.GraphProto):
            tensors += body.initializer
        else:
            attributes += body.attribute_proto
        for attribute in attributes:
            tensors += [attribute.t] if attribute.HasField("t") else attribute.tensors
    return tensors


def clear_data(proto: TensorProto) -> None:
    for field in (*_DATA_FIELDS, "external_data", "data_location"):
        proto.ClearField(field)


def mark_pending(proto: TensorProto, number: int) -> None:
    """Note in a tensor that its values are yet to be written, and which they are. The note survives copying."""
    clear_data(proto)
    proto.external_data.add(key="pending", value=str(number))


def pending_number(proto: TensorProto) -> int | None:
    return next((int(entry.value) for entry in proto.external_data if entry.key == "pending"), None)


def split_model(source: Source, outputs: Sequence[str] | None = None) -> tuple[bytes, dict[int, torch.Tensor]]:
    """Return the serialized skeleton, and the tensors taken out of it by their ordinals.

    `outputs` cuts the graph first.
    """
    # The proto is freed before the arrays are made writable, so that the weights never exist three times.
    skeleton, arrays = _take_arrays(*read_model(source), outputs)
    return skeleton, {ordinal: from_numpy(arrays.pop(ordinal)) for ordinal in list(arrays)}


def _take_arrays(
    model: onnx.ModelProto, path: Path | None, outputs: Sequence[str] | None
) -> tuple[bytes, dict[int, np.ndarray]]:
    upgrade(model)
    if outputs is not None:
        cut(model.graph, outputs)
    _store_float_lists_as_tensors(model)
    arrays = {}
    for ordinal, proto in enumerate(stored_tensors(model)):
        large = proto.data_type in STORAGE_DTYPES and element_count(proto) > MAX_FOLDED_ELEMENTS
        content = _read_external(proto, path) if proto.data_location == TensorProto.EXTERNAL else None
        if content is not None:
            clear_data(proto)
            if large and proto.data_type in DTYPES:
                dtype = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)
                arrays[ordinal] = content.view(dtype).reshape(tuple(proto.dims))
                continue
            proto.raw_data = content.tobytes()
        if large:
            arrays[ordinal] = decode(proto)
            clear_data(proto)
    return model.SerializeToString(), arrays


def _store_float_lists_as_tensors(model: onnx.ModelProto) -> None:
    """Turn each Constant's `value_floats` into a tensor, since it may be a bias and only tensors can train."""
    for body in bodies(model.graph, *model.functions):
        for node in body.node:
            for attribute in node.attribute if node.op_type == "Constant" else ():
                if attribute.name == "value_floats" and not attribute.ref_attr_name:
                    tensor = onnx.numpy_helper.from_array(np.array(attribute.floats, np.float32))
                    attribute.CopyFrom(onnx.helper.make_attribute("value", tensor))


def _read_external(proto: TensorProto, model_path: Path | None) -> np.ndarray:
    """Return the bytes of a tensor that lies in a data file."""
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = str(entries.get("location", ""))
    subject = f"the data file {location!r} of tensor {proto.name!r}"
    path = _data_file(location, model_path, subject)
    needed = element_count(proto) * DTYPES[proto.data_type].itemsize if proto.data_type in DTYPES else None
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", path.stat().st_size - offset if needed is None else needed))
    except ValueError:
        raise OnnxError(f"{subject} has an offset or a length that is not a number") from None
    if needed not in (None, length):
        raise OnnxError(f"{subject} is said to hold {length} bytes, but shape {list(proto.dims)} needs {needed}")
    if min(offset, length) < 0 or offset + length > path.stat().st_size:
        raise OnnxError(f"{subject} is truncated: it has {path.stat().st_size} bytes, not {offset} + {length}")
    return np.fromfile(path, np.uint8, length, offset=offset)


def _data_file(location: str, model_path: Path | None, subject: str) -> Path:
    if model_path is None:
        raise OnnxError(f"{subject} cannot be found without the model's folder: load the model by its path")
    if "\0" in location or os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir:
        raise OnnxError(f"{subject} lies outside the model's folder")
    # If the model is a link, as in a Hugging Face cache, its data may be in the folder that it leads to.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    for folder in folders:
        if os.path.isfile(folder / location):
            path = (folder / location).resolve()
            if not any(path.is_relative_to(allowed) for allowed in folders):
                raise OnnxError(f"{subject} is a link that leads outside the model's folder")
            return path
    raise OnnxError(f"{subject} is missing from {str(model_path.parent)!r}")
