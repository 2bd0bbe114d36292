"""A model's inputs and outputs as its file declares them, and the check of a call against them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import onnx
import onnx_ir as ir
import torch

from tritonops.onnx_import.building.inference import declared_type
from tritonops.onnx_import.errors import InputError, printable
from tritonops.onnx_import.tensors import DTYPES, type_name


class Port(NamedTuple):
    """An input or an output. A size is an int, the name of a free size, or "?"; `shape` is None if the rank is free."""

    name: str
    kind: Literal["tensor", "sequence", "optional", "other"]
    element_type: int
    shape: tuple[int | str, ...] | None
    batch_axis: int | None = None  # of an input, if `dynamic_batch` has freed it

    @classmethod
    def of(cls, value: ir.Value) -> Port:
        return cls.of_proto(value.name or "", declared_type(value))

    @classmethod
    def of_proto(cls, name: str, declared: onnx.TypeProto | None) -> Port:
        declared = declared or onnx.helper.make_tensor_type_proto(0, None)
        if declared.HasField("sequence_type"):
            return cls(name, "sequence", declared.sequence_type.elem_type.tensor_type.elem_type, None)
        if declared.HasField("optional_type"):
            return cls(name, "optional", declared.optional_type.elem_type.tensor_type.elem_type, None)
        tensor = declared.tensor_type
        sizes = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
            for dim in tensor.shape.dim
        )
        kind: Literal["tensor", "other"] = "tensor" if declared.HasField("tensor_type") else "other"
        return cls(name, kind, tensor.elem_type, sizes if tensor.HasField("shape") else None)

    @property
    def is_batched(self) -> bool:
        return self.batch_axis is not None

    @property
    def dtype(self) -> torch.dtype | None:
        return DTYPES.get(self.element_type)

    @property
    def type_text(self) -> str:
        element = type_name(self.element_type) if self.element_type else "any type"
        return element if self.kind == "tensor" else f"{self.kind} of {element}"

    @property
    def shape_text(self) -> str:
        return "any shape" if self.shape is None else "(" + printable(", ".join(map(str, self.shape))) + ")"

    @property
    def declaration(self) -> str:
        """The name, type and shape, with the type as ONNX's text syntax has it: `'x': float[batch, 3]`."""
        element = onnx.TensorProto.DataType.Name(self.element_type).lower()
        sizes = "" if self.shape is None else f"[{self.shape_text[1:-1]}]"
        return f"{self.name!r}: {element}{sizes}" if self.kind == "tensor" else f"{self.name!r}: {self.kind}({element})"

    def fits(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        return all(isinstance(wanted, str) or wanted == size for wanted, size in zip(self.shape, shape, strict=True))


def bind_inputs(ports: Sequence[Port], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments of a call in the order of the model's inputs."""
    if not kwargs and len(args) == len(ports):
        return list(args)
    names = [port.name for port in ports]
    if len(args) > len(ports):
        raise InputError(f"the model has the inputs {names}, but got {len(args)} arguments")
    for name in kwargs:
        if name not in names[len(args) :]:
            raise InputError(f"input {name!r} is given twice" if name in names else f"no input {name!r} among {names}")
    missing = [port.name for port in ports[len(args) :] if port.name not in kwargs and port.kind != "optional"]
    if missing:
        raise InputError(f"the inputs {missing} are missing; the model has {names}")
    return [*args, *[kwargs.get(name) for name in names[len(args) :]]]


def check_batch(ports: Sequence[Port], inputs: Sequence[Any]) -> None:
    """Refuse inputs whose batches differ.

    The first batched input sets the number of samples. A later one may also hold one sample, to be broadcast.
    """
    pairs = zip(ports, inputs, strict=True)
    batched = [(port.name, given.shape[port.batch_axis]) for port, given in pairs if port.batch_axis is not None]
    for name, size in batched[1:]:
        if size != batched[0][1] and size != 1:
            raise InputError(f"input {name!r} has a batch of {size}, but {batched[0][0]!r} has one of {batched[0][1]}")


def check_input(port: Port, given: Any, dtype: torch.dtype | None, device: torch.device) -> None:
    """Refuse an input that is not as declared. `dtype` and `device` are those that the module has now."""
    if port.kind == "sequence" and not isinstance(given, (list, tuple)):
        raise InputError(f"input {port.name!r} must be a list of tensors, got {type(given).__name__}")
    if port.kind != "tensor":
        return
    if not isinstance(given, torch.Tensor):
        raise InputError(f"input {port.name!r} must be a torch.Tensor, got {type(given).__name__}")
    if not port.fits(given.shape):
        is_batch = given.ndim > 0 and port.shape and port._replace(shape=("?", *port.shape[1:])).fits(given.shape)
        hint = "; dynamic_batch can free the batch size" if is_batch else ""
        raise InputError(f"input {port.name!r} must have shape {port.shape_text}, got {tuple(given.shape)}{hint}")
    if given.device != device:
        raise InputError(f"input {port.name!r} is on {given.device}, but the model is on {device}")
    if dtype is not None and given.dtype != dtype:
        both_float = dtype.is_floating_point and given.is_floating_point()
        if not (both_float and device.type != "meta" and torch.is_autocast_enabled(device.type)):
            raise InputError(f"input {port.name!r} must be {dtype}, got {given.dtype}")
