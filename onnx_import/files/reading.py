"""From a path, bytes, a file object or a proto to a ModelProto of our own."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import onnx

from tritonops.onnx_import.errors import OnnxError, first_line
from tritonops.onnx_import.limits import MAX_SUBGRAPH_DEPTH

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | onnx.ModelProto

# How the files begin that are most often mistaken for a model.
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model itself with `git lfs pull`",
    b"<": "an HTML or XML page; download the raw file instead",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint; export it with torch.onnx.export",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    **{b"\x80" + bytes([protocol]): "a pickle, such as a PyTorch checkpoint" for protocol in (2, 3, 4, 5)},
}


def file_format(path: Path | None) -> str:
    """Return the serialization that a file's extension stands for."""
    return (path and onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())) or "protobuf"


def read_model(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """Return a proto that the caller may change, without its external data, and the file that it came from."""
    path = None
    if isinstance(source, onnx.ModelProto):
        _check_depth(source.graph)
        model = onnx.ModelProto()
        model.CopyFrom(source)
    elif isinstance(source, (bytes, bytearray, memoryview)):
        model = _parse(bytes(source), None)
    elif isinstance(source, (str, os.PathLike)):
        path = Path(source).absolute()
        model = _parse(path.read_bytes(), path)
    elif hasattr(source, "read"):
        name = getattr(source, "name", None)
        path = Path(name).absolute() if isinstance(name, str) and os.path.isfile(name) else None
        model = _parse(source.read(), path)
    else:
        raise TypeError(f"a model must be a path, bytes, a binary file or a ModelProto, got {type(source).__name__}")
    if not model.graph.output:
        raise OnnxError(f"{_label(path)} has no graph with outputs: it is truncated, or not an ONNX model")
    if not model.opset_import:
        raise OnnxError(f"{_label(path)} declares no opset: it is truncated, or older than ONNX 1.0")
    return model, path


def _check_depth(graph: onnx.GraphProto) -> None:
    """Refuse subgraphs that are nested too deeply. The parser would, but a proto built in memory never meets it."""
    level = [graph]
    for _ in range(MAX_SUBGRAPH_DEPTH + 1):
        level = [inner for outer in level for node in outer.node for inner in subgraphs(node)]
    if level:
        raise OnnxError(f"the model's subgraphs nest more than {MAX_SUBGRAPH_DEPTH} deep")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _label(path: Path | None) -> str:
    return "the model" if path is None else repr(str(path))


def _parse(content: Any, path: Path | None) -> onnx.ModelProto:
    if not isinstance(content, bytes):
        raise TypeError("a model's file must be opened in binary mode")
    if not content:
        raise OnnxError(f"{_label(path)} is empty")
    serialization = file_format(path)
    if serialization == "protobuf":
        for start, kind in _IMPOSTORS.items():
            if content[:256].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(start):
                raise OnnxError(f"{_label(path)} is not an ONNX model but {kind}")
    try:
        content = content if serialization == "protobuf" else content.decode("utf-8-sig")
        return onnx.serialization.registry.get(serialization).deserialize_proto(content, onnx.ModelProto())
    except UnicodeDecodeError as error:
        raise OnnxError(f"{_label(path)} is named as a text model, but is not text in UTF-8") from error
    except Exception as error:  # each format has exception types of its own
        raise OnnxError(f"{_label(path)} is truncated, damaged or not an ONNX model: {first_line(error)}") from error
