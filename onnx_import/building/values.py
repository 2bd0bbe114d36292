"""What is known of an ONNX value while its graph is built."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from torch import fx

from tritonops.onnx_import.limits import MAX_FOLDED_ELEMENTS
from tritonops.onnx_import.tensors import DTYPES


@dataclass(eq=False)
class Value:
    """What is known of an ONNX value while its graph is built.

    A value has one of three sources, or none if its node could not be imported.

    `node` computes it when the model runs. `weight` is its place among the module's weights. `host` holds its
    elements one by one, each a Python number or the node that computes one from the sizes of tensors.
    """

    type: onnx.TypeProto | None = None
    node: fx.Node | None = None
    weight: int | None = None
    host: np.ndarray | None = None
    name: str = ""
    is_dequantized: bool = False  # whether the weight is held as the floats that its integers stand for
    # Only for `dynamic_batch`, where `type` is that of the file's own batch:
    batch_axis: int | None = None  # along which the samples are joined
    batch_moved: bool = False  # whether that axis is our choice, and maybe not the one that the file means
    is_listed: bool = False  # whether `node` gives a list of the samples

    @property
    def is_batched(self) -> bool:
        return self.is_listed or self.batch_axis is not None

    @property
    def failed(self) -> bool:
        return self.node is None and self.weight is None and self.host is None

    @property
    def literal(self) -> bool:
        """Whether every element is known at load."""
        return self.host is not None and not any(isinstance(element, fx.Node) for element in self.host.flat)

    @property
    def element_type(self) -> int:
        """The element type, which is 0 if it is unknown or the value is not a tensor."""
        return 0 if self.type is None else self.type.tensor_type.elem_type

    @property
    def sizes(self) -> tuple[int | None, ...] | None:
        """The sizes, with None for each that is unknown. It is None if the rank is unknown."""
        if self.type is None or not self.type.tensor_type.HasField("shape"):
            return None
        dims = self.type.tensor_type.shape.dim
        return tuple(dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in dims)

    @property
    def rank(self) -> int | None:
        sizes = self.sizes
        return None if sizes is None else len(sizes)


def tensor_type(element_type: int, sizes: Sequence[int | None] | None) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(element_type, sizes)


def loosened(kind: onnx.TypeProto | None, keep_rank: bool = False) -> onnx.TypeProto | None:
    """Return the type without its sizes."""
    if kind is None:
        return None
    for container in ("sequence_type", "optional_type"):
        if kind.HasField(container):
            result = onnx.TypeProto()
            getattr(result, container).elem_type.CopyFrom(loosened(getattr(kind, container).elem_type))
            return result
    rank = Value(kind).rank if keep_rank else None
    return tensor_type(kind.tensor_type.elem_type, None if rank is None else [None] * rank)


def expected(element: Any) -> Any:
    """Return what an element of a host value will be if ONNX's inference is right; None if that does not tell.

    It serves to infer later sizes. The generated code never relies on it, and reads sizes from the tensors.
    """
    return element.meta.get("expected") if isinstance(element, fx.Node) else element


def host_value(elements: Any, element_type: int) -> Value:
    """Make a value from a number, a node, or nested lists or an array of them."""
    array = np.array(elements, dtype=object)
    return Value(tensor_type(element_type, array.shape), host=array)


def fits_host(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= MAX_FOLDED_ELEMENTS


def literal_value(tensor: torch.Tensor, element_type: int | None = None) -> Value:
    """Make the value of a small constant."""
    element_type = element_type or next(kind for kind, dtype in DTYPES.items() if dtype == tensor.dtype)
    elements = (tensor.double() if tensor.is_floating_point() else tensor).reshape(-1).tolist()
    return host_value(np.array(elements, dtype=object).reshape(tuple(tensor.shape)), element_type)
