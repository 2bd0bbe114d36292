"""Writes calls into a torch.fx graph. No text from a file reaches the generated code, but as a quoted literal."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.tensors import FLOATS, STORAGE_DTYPES, torch_dtype


def as_list(tensor: torch.Tensor) -> list[Any]:
    return tensor.reshape(-1).tolist()


def as_scalar(tensor: torch.Tensor) -> Any:
    return tensor.item()


def as_tensor(elements: Sequence[Any], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Make a tensor of numbers from the host. Filling, unlike a copy, does not make the GPU wait."""
    return torch.stack([torch.full((), element, dtype=dtype, device=device) for element in elements]).reshape(shape)


def call_layer(layer: nn.Module, x: torch.Tensor, half: torch.dtype | None = None) -> torch.Tensor:
    """Call a hooked or changed layer.

    In a file of half precision, the layer computes in the type of its weights, and its result is cast to `half`.
    """
    if half is None or half.itemsize > 2:
        return layer(x)
    weight = next(layer.parameters(), getattr(layer, "running_mean", None))
    return layer(x.to(weight.dtype) if weight is not None and x.is_floating_point() else x).to(half)


def identifier(name: str) -> str:
    """Make a variable's name that recalls `name`."""
    name = re.sub(r"[^0-9a-z]+", "_", name.lower())[-48:].strip("_")
    return f"value_{name}" if name in ("", "self") or name[0].isdigit() else name


class Emitter:
    """The graph of a model, or of a branch or loop body inside `parent`.

    An inner graph gets the outer nodes that it uses, its `captures`, as further arguments.
    """

    def __init__(self, parent: Emitter | None = None) -> None:
        self.graph = fx.Graph()
        self.parent = parent
        self.root: Emitter = self if parent is None else parent.root
        self.captures: dict[fx.Node, fx.Node] = {}
        self.origin = ""  # the ONNX node being written, for the errors of its calls
        self._holder = nn.Module()
        self._counts: dict[str, int] = {}
        self._shared: dict[Any, fx.Node] = {}
        self._last_argument: fx.Node | None = None
        self.arguments = {name: self.argument(name) for name in ("weights", "modes") if parent is None}

    def argument(self, name: str) -> fx.Node:
        last = self._last_argument
        with self.graph.inserting_before(None) if last is None else self.graph.inserting_after(last):
            node = self.graph.create_node("placeholder", identifier(name))
        node.target = node.name
        self._last_argument = node
        return node

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Node:
        """Add a call to the graph. Values among the arguments are passed as tensors."""
        name = args[1] if function is getattr else function.__name__
        return self._node("call_function", function, identifier(name), args, kwargs)

    def method(self, name: str, /, *args: Any, **kwargs: Any) -> fx.Node:
        return self._node("call_method", name, name, args, kwargs)

    def submodule(self, name: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> fx.Node:
        name = self._fresh(name)
        self._holder.add_module(name, module)
        return self._node("call_module", name, name, args, kwargs)

    def buffer(self, name: str, tensor: torch.Tensor) -> fx.Node:
        """Add a constant that follows `.to()`, but is no part of a checkpoint."""
        name = self.root._fresh(name)
        self.root._holder.register_buffer(name, tensor, persistent=False)
        return self.root._node("get_attr", name, name, (), {})

    def once(self, function: Callable[..., Any], /, *args: Any) -> fx.Node:
        """Add a call only once, for a pure function of nodes and numbers that many values need."""
        key = (function, *((type(arg), arg) for arg in args))
        if key not in self._shared:
            self._shared[key] = self.call(function, *args)
        return self._shared[key]

    def size(self, value: Value, axis: int) -> fx.Node:
        key = ("size", self.tensor(value), axis)
        if key not in self._shared:
            self._shared[key] = self.method("size", key[1], axis)
        return self._shared[key]

    def device(self) -> fx.Node:
        return self.once(getattr, self.root.marker(torch.bool), "device")

    def dtype(self, element_type: int) -> fx.Node | torch.dtype:
        """Return an element type's dtype when the model runs. Floats follow `.half()` and its like."""
        if element_type not in FLOATS:
            return torch_dtype(element_type)
        return self.once(getattr, self.root.marker(FLOATS[element_type]), "dtype")

    def marker(self, dtype: torch.dtype) -> fx.Node:
        """Return an empty buffer, which tells where the module is now and what has become of `dtype`."""
        if dtype not in self._shared:
            self._holder.register_buffer(marker_name(dtype), torch.empty(0, dtype=dtype, device="cpu"), False)
            self._shared[dtype] = self._node("get_attr", marker_name(dtype), marker_name(dtype), (), {})
        return self._shared[dtype]

    def item(self, argument: str, index: int, name: str) -> fx.Node:
        """Return an entry of the program's `weights` or `modes`."""
        root = self.root
        if (argument, index) not in root._shared:
            node = root._node(
                "call_function", operator.getitem, identifier(name), (root.arguments[argument], index), {}
            )
            node.meta["own_memory"] = True
            root._shared[argument, index] = node
        return root._shared[argument, index]

    def tensor(self, value: Value) -> fx.Node:
        node = self._tensor(value)
        node.meta["onnx_value"] = value
        return node

    def _tensor(self, value: Value) -> fx.Node:
        if value.node is not None:
            return value.node
        if value.weight is not None:
            value.node = self.item("weights", value.weight, value.name)
            return value.node
        assert value.host is not None
        elements, shape = value.host.reshape(-1).tolist(), value.host.shape
        if not value.literal:
            return self.call(as_tensor, elements, shape, self.dtype(value.element_type), self.device())
        constant = torch.tensor(elements, dtype=STORAGE_DTYPES[value.element_type], device="cpu")
        value.node = self.buffer("constant", constant.reshape(shape))
        return value.node

    def as_list(self, value: Value) -> list[Any] | fx.Node:
        return self.call(as_list, value) if value.host is None else value.host.reshape(-1).tolist()

    def as_scalar(self, value: Value) -> Any:
        if value.host is None:
            return self.call(as_scalar, value)
        if value.host.size != 1:
            raise OnnxError(f"an input that must be one number has the shape {value.host.shape}")
        return value.host.item()

    def finish(self, results: Sequence[Any]) -> fx.GraphModule:
        """Return the module that returns `results` as a tuple."""
        self.graph.output(self._resolve(tuple(results)))
        self.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        # Given the graph at once, the constructor would put the constants into checkpoints.
        module = fx.GraphModule(nn.Module(), fx.Graph())
        for name, child in self._holder.named_children():
            module.add_module(name, child)
        for name, buffer in self._holder.named_buffers(recurse=False):
            module.register_buffer(name, buffer, persistent=False)
        module.graph = self.graph
        self.graph.owning_module = module
        module.training = False
        return module

    def _fresh(self, name: str) -> str:
        self._counts[name] = self._counts.get(name, -1) + 1
        return f"{name}_{self._counts[name]}"

    def _node(self, op: str, target: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
        kwargs = {key: self._resolve(argument) for key, argument in kwargs.items()}
        node = self.graph.create_node(op, target, self._resolve(args), kwargs, name=name)
        node.meta["onnx_node"] = self.origin
        return node

    def _resolve(self, argument: Any) -> Any:
        if isinstance(argument, (tuple, list)):
            return (tuple if isinstance(argument, tuple) else list)(map(self._resolve, argument))
        if isinstance(argument, torch.Tensor):
            argument = self.buffer("constant", argument)
        if isinstance(argument, Value):
            argument = self.tensor(argument)
        if not isinstance(argument, fx.Node) or argument.graph is self.graph:
            return argument
        if argument not in self.captures:
            self.captures[argument] = self.argument(argument.name)
        return self.captures[argument]


def marker_name(dtype: torch.dtype) -> str:
    return "marker_" + str(dtype).removeprefix("torch.")
