"""A model's inputs from files or at random, and its outputs to a file."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import typer

from tritonops.errors import ArgumentError
from tritonops.onnx_import.errors import first_line
from tritonops.onnx_import.interface import Port
from tritonops.runtime.files import replacing

_FREE_SIZE = 32

ShapeOption = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=1,3,224,224",
        help=f"The shape of an input with free sizes. Without it a free first size is 1, and others are {_FREE_SIZE}.",
    ),
]


def _split(option: str, ports: Sequence[Port]) -> tuple[Port | None, str]:
    """Split NAME=REST into the port and the rest. Both may hold further equals signs."""
    matches = [port for port in ports if option.startswith(f"{port.name}=")]
    port = max(matches, key=lambda port: len(port.name), default=None)
    return port, option if port is None else option[len(port.name) + 1 :]


def _names(ports: Sequence[Port]) -> str:
    return ", ".join(f"{port.name!r} {port.shape_text}" for port in ports) or "none"


def with_sizes(ports: Sequence[Port], options: Sequence[str]) -> list[Port]:
    """Return the ports with ints for their free sizes. Sizes of one name agree with those that `options` give."""
    shapes: dict[str, list[int]] = {}
    for option in options:
        port, text = _split(option, ports)
        port = port or (ports[0] if len(ports) == 1 else None)
        if port is None or not re.fullmatch(r"(\d{1,12}([,x]\d{1,12})*)?", text):
            raise ArgumentError(f"--shape takes NAME=1,3,224,224, got {option!r}; the inputs are {_names(ports)}")
        shapes[port.name] = [int(size) for size in re.findall(r"\d+", text)]
        if not port.fits(shapes[port.name]):
            raise ArgumentError(f"input {port.name!r} must have shape {port.shape_text}, got --shape {text}")
    named = {free: size for p in ports for free, size in zip(p.shape or (), shapes.get(p.name, ()), strict=False)}
    named.pop("?", None)

    def sized(port: Port) -> Port:
        if port.name in shapes or port.shape is None:
            return port._replace(shape=tuple(shapes[port.name])) if port.name in shapes else port
        free = enumerate(port.shape)
        sizes = (size if isinstance(size, int) else named.get(size, _FREE_SIZE if axis else 1) for axis, size in free)
        return port._replace(shape=tuple(sizes))

    return [sized(port) for port in ports]


def read_inputs(ports: Sequence[Port], options: Sequence[str]) -> dict[str, np.ndarray]:
    """Read the inputs. An option is NAME=FILE.npy, FILE.npy for the next input, or FILE.npz with arrays by name."""
    by_name, arrays, unnamed = {port.name: port for port in ports}, {}, []
    for option in options:
        port, path = _split(option, ports)
        if port is None and "=" in path and not Path(path).exists():
            raise ArgumentError(f"--input {option!r} names no input; the inputs are {_names(ports)}")
        content = _read(path)
        if len(content) == 1 and (port or not content.keys() & by_name.keys()):
            content = {port.name if port else None: next(iter(content.values()))}
        elif port is not None or not content:
            raise ArgumentError(f"{path!r} holds {len(content)} arrays, but one is needed")
        for name, array in content.items():
            if name is None:
                unnamed.append(array)
            elif name not in by_name:
                raise ArgumentError(f"{path!r} holds {name!r}, which is no input; the inputs are {_names(ports)}")
            elif name in arrays:
                raise ArgumentError(f"input {name!r} is given twice")
            else:
                arrays[name] = array
    free = [name for name in by_name if name not in arrays]
    if len(unnamed) > len(free):
        raise ArgumentError(f"{len(arrays) + len(unnamed)} arrays are given, but the inputs are {_names(ports)}")
    arrays.update(zip(free, unnamed, strict=False))
    return {name: _fitted(by_name[name], array) for name, array in arrays.items()}


def _read(path: str) -> dict[str | None, np.ndarray]:
    with open(path, "rb") as file:
        try:
            content = np.load(file, allow_pickle=False)
            arrays = {None: content} if isinstance(content, np.ndarray) else dict(content)
        except Exception as error:  # A damaged header or archive can raise nearly anything.
            reason = "it is damaged, or holds Python objects or text" if "pickle" in str(error) else first_line(error)
            raise ArgumentError(f"{path!r} is not a .npy or .npz file of numbers: {reason}") from error
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            held = f"an array of {array.dtype}" if isinstance(array, np.ndarray) else f"{name!r}, which is no array"
            raise ArgumentError(f"{path!r} is not a .npy or .npz file of numbers: it holds {held}")
    return arrays


def _dtype(port: Port) -> np.dtype:
    if port.kind != "tensor":
        raise ArgumentError(f"input {port.name!r} is a {port.type_text}; only tensors can be given on the command line")
    return onnx.helper.tensor_dtype_to_np_dtype(port.element_type or onnx.TensorProto.FLOAT)


def _fitted(port: Port, array: np.ndarray) -> np.ndarray:
    """Return the array in the input's type, with a batch axis added if that makes it fit."""
    dtype = _dtype(port) if port.element_type else array.dtype.newbyteorder("=")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
        exact = dtype.kind in "biu"
        if not (np.array_equal(converted, array) if exact else (np.isfinite(converted) == np.isfinite(array)).all()):
            raise ArgumentError(f"input {port.name!r} must be {port.type_text}, and these {array.dtype} values are not")
    return converted[None] if not port.fits(array.shape) and port.fits((1, *array.shape)) else converted


def random_input(port: Port, generator: np.random.Generator) -> np.ndarray:
    """Make normal noise for floats, and otherwise ones, which are valid as indices, masks and lengths."""
    dtype = _dtype(port)
    if port.shape is None:
        raise ArgumentError(f"the model does not say what shape input {port.name!r} has; give --shape or --input")
    shape = [int(size) for size in port.shape]
    try:
        return np.asarray(np.ones(shape) if dtype.kind in "biu" else generator.standard_normal(shape)).astype(dtype)
    except ValueError as error:
        raise ArgumentError(f"input {port.name!r} cannot have shape {port.shape_text}: {first_line(error)}") from error


def check_output_path(path: Path, count: int) -> None:
    if path.is_dir():
        raise ArgumentError(f"--output names a file to write, and {str(path)!r} is a folder")
    if path.suffix.lower() not in (".npy", ".npz"):
        raise ArgumentError(f"--output must end in .npy or .npz, got {str(path)!r}")
    if path.suffix.lower() == ".npy" and count != 1:
        raise ArgumentError(f"a .npy file holds one array, but the model gives {count}; use .npz")


def write_outputs(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write the arrays to a file. numpy's files have no bfloat16 or float8, so those are widened to float32."""
    check_output_path(path, len(arrays))
    plain = {name: array if array.dtype.isbuiltin == 1 else array.astype(np.float32) for name, array in arrays.items()}
    with replacing(path) as file:
        if path.suffix.lower() == ".npy":
            # Given a real file, numpy writes around Python's buffer, and overlooks a full disk.
            np.save(content := io.BytesIO(), next(iter(plain.values())))
            file.write(content.getbuffer())
            return
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in plain.items():
                with archive.open(f"{_member(name, plain)}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _member(name: str, taken: Mapping[str, object]) -> str:
    """Return a name that stays inside the folder if someone unzips the file."""
    safe = re.sub(r"^[/\\]+|(?<![^/\\])\.\.(?![^/\\])|\0", "_", name)
    while safe != name and safe in taken:
        safe += "_"
    return safe
