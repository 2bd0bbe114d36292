"""The torch module that `load` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from tritonops.onnx_import.building.emitter import marker_name
from tritonops.onnx_import.building.program import build_program, failing_node, readable_code
from tritonops.onnx_import.errors import OnnxError, first_line, printable
from tritonops.onnx_import.files.parsing import ParsedModel
from tritonops.onnx_import.files.reading import Source
from tritonops.onnx_import.files.storage import split_model
from tritonops.onnx_import.handlers.modes import Switchable
from tritonops.onnx_import.interface import Port, bind_inputs, check_input
from tritonops.onnx_import.tensors import FLOATS
from tritonops.onnx_import.weights import Held, Weight, choose_weights

_PROGRAM = "_onnx_program"
_DERIVED = ("_onnx_inputs", "_onnx_outputs", "_onnx_paths")
_MARKED = (torch.bool, *FLOATS.values())
_BLANK = nn.Module()


class Origin(NamedTuple):
    """With the module's own tensors, all that is needed to write the file again, and to build the code again."""

    skeleton: bytes
    spare: dict[int, torch.Tensor]  # the large tensors that the module does not hold, by ordinal
    held: tuple[Held, ...]
    weights: tuple[Weight, ...]
    dynamic_batch: bool
    fuse: bool


class OnnxModule(nn.Module):
    """An ONNX model as a torch module; `load` makes one.

    It holds the weights under their ONNX names, and hands them to a torch.fx graph that holds none.
    """

    _onnx_origin: Origin
    _onnx_program: fx.GraphModule
    _onnx_inputs: tuple[Port, ...]
    _onnx_outputs: tuple[Port, ...]

    def __init__(self, origin: Origin, tensors: Sequence[torch.Tensor], model: ParsedModel) -> None:
        super().__init__()
        self._onnx_origin = origin
        for held, tensor in zip(origin.held, tensors, strict=True):
            _attach(self, held.key, tensor)
        self.eval()
        self._onnx_build(model)

    def _onnx_build(self, model: ParsedModel) -> None:
        origin = self._onnx_origin
        self._onnx_program, self._onnx_inputs, self._onnx_outputs = build_program(
            model, origin.held, origin.dynamic_batch, origin.fuse
        )
        self._onnx_paths = tuple(tuple(held.key.split(".")) for held in origin.held)

    def _with_fusion(self, fuse: bool) -> OnnxModule:
        """The same weights and modes, fused or not. `tritonops.explain` compares the two."""
        other = object.__new__(type(self))
        other.__setstate__(self.__getstate__() | {"_onnx_origin": self._onnx_origin._replace(fuse=fuse)})
        return other

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(port.name for port in self._onnx_inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(port.name for port in self._onnx_outputs)

    @property
    def code(self) -> str:
        """What `forward` runs, as Python to be read."""
        return readable_code(self._onnx_program)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the inputs by position or by ONNX name. Returns one output as it is, and several as a tuple."""
        inputs = bind_inputs(self._onnx_inputs, args, kwargs)
        device = getattr(self._onnx_program, marker_name(torch.bool)).device
        for port, given in zip(self._onnx_inputs, inputs, strict=True):
            check_input(port, given, current_dtype(self, port), device)
        try:
            # Not through __call__, where fx prints a traceback of its own.
            outputs = self._onnx_program.forward(held_tensors(self), *inputs)
        except (RuntimeError, ValueError, LookupError, TypeError, ArithmeticError) as error:
            if torch.compiler.is_compiling() or isinstance(error, torch.OutOfMemoryError):
                raise
            node = printable(_culprit(self, inputs, error))
            raise OnnxError(f"{f'node {node}' if node else 'the model'} failed: {first_line(error)}") from error
        return outputs[0] if len(outputs) == 1 else outputs

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{port.name!r}: {port.type_text} {port.shape_text}" for port in ports)
            for ports in (self._onnx_inputs, self._onnx_outputs)
        )
        return f"OnnxModule({inputs} -> {outputs})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle keeps the ONNX graph rather than the generated code, which later versions may change."""
        state = {name: value for name, value in super().__getstate__().items() if name not in _DERIVED}
        state["_modules"] = {name: child for name, child in self._modules.items() if name != _PROGRAM}
        markers = {dtype: getattr(self._onnx_program, marker_name(dtype)) for dtype in _MARKED}
        state[_PROGRAM] = {"markers": markers, "modes": [layer.mode for layer in _switchable(self)]}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        settings = state.pop(_PROGRAM)
        super().__setstate__(state)
        self._onnx_build(ParsedModel(self._onnx_origin.skeleton, self._onnx_origin.spare))
        markers = settings["markers"]
        for name, buffer in list(self._onnx_program.named_buffers(recurse=False)):
            dtype = markers[buffer.dtype].dtype if buffer.dtype in markers else buffer.dtype
            setattr(self._onnx_program, name, buffer.to(markers[torch.bool].device, dtype))
        for layer, mode in zip(_switchable(self), settings["modes"], strict=True):
            if mode is not None:
                layer.train(mode)


def _culprit(module: OnnxModule, inputs: Sequence[Any], error: Exception) -> str:
    """The node that has raised `error`. If it is one of several that are fused, a run without fusion tells which."""
    nodes = failing_node(module._onnx_program, error)
    if " + " in nodes:
        program = module._with_fusion(False)._onnx_program
        weights = [tensor if tensor.requires_grad else tensor.clone() for tensor in held_tensors(module)]
        try:
            with torch.no_grad():
                program.forward(weights, *inputs)
        except Exception as again:
            return failing_node(program, again)
    return nodes


def _switchable(module: OnnxModule) -> list[Switchable]:
    return [layer for layer in module._onnx_program.modules() if isinstance(layer, Switchable)]


def _attach(root: nn.Module, key: str, tensor: torch.Tensor) -> None:
    *folders, leaf = key.split(".")
    for folder in folders:
        if not hasattr(root, folder):
            root.add_module(folder, nn.Module())
        root = getattr(root, folder)
    if isinstance(tensor, nn.Parameter):
        root.register_parameter(leaf, tensor)
    else:
        root.register_buffer(leaf, tensor)


def is_reserved(part: str, depth: int) -> bool:
    """Whether a part of a key would hide an attribute of the module that has to hold it."""
    # torch.export moves the keys into a GraphModule, so its attributes count too.
    own = hasattr(OnnxModule, part) or hasattr(fx.GraphModule, part) or part in (_PROGRAM, "_onnx_origin", "meta")
    return hasattr(_BLANK, part) or (depth == 0 and (own or part in _DERIVED))


def held_tensors(module: OnnxModule) -> list[torch.Tensor]:
    """Looked up at each call, as `functional_call`, FSDP and parametrizations replace them."""
    tensors = []
    for path in module._onnx_paths:
        owner: Any = module
        for folder in path[:-1]:
            owner = owner._modules[folder]
        tensors.append(getattr(owner, path[-1]))
    return tensors


def current_dtype(module: OnnxModule, port: Port) -> torch.dtype | None:
    """The dtype that an input needs now, after `dtype=` or `.to()`."""
    if port.element_type not in FLOATS:
        return port.dtype
    return getattr(module._onnx_program, marker_name(FLOATS[port.element_type])).dtype


def load(
    model: Source,
    *,
    fuse: bool = True,
    dtype: torch.dtype | None = None,
    dynamic_batch: bool = False,
    trainable: Mapping[str, bool] | None = None,
) -> OnnxModule:
    """Import an ONNX model as a torch module on the CPU, in eval mode.

    Args:
        model: a path, the bytes of a file, a binary file object or a ModelProto, which is left unchanged.
        fuse: let neighbouring nodes share a kernel, as `tritonops.optimize` does.
        dtype: the float type to hold the weights and to compute in, instead of the file's.
        dynamic_batch: accept any batch size where the file has fixed it at 1, if every node provably treats the
            samples apart.
        trainable: for ONNX names of tensors, whether they are Parameters, overriding what `list_weights` shows.

    Raises:
        OSError: the file cannot be read.
        UnsupportedError: some nodes cannot be imported; the message lists them all.
        OnnxError: the model is malformed, or an argument does not fit it.
    """
    if dtype is not None and dtype not in FLOATS.values():
        raise OnnxError(f"dtype must be one of {tuple(FLOATS.values())}, got {dtype!r}")
    if trainable is not None and not isinstance(trainable, Mapping):
        raise TypeError(f"trainable must map names to True or False, got {type(trainable).__name__}")
    skeleton, large = split_model(model)
    parsed = ParsedModel(skeleton, large)
    choice = choose_weights(parsed, trainable or {}, is_reserved)
    for held in choice.held:
        large.pop(held.ordinal, None)
    origin = Origin(skeleton, large, tuple(choice.held), tuple(choice.weights), dynamic_batch, fuse)
    module = OnnxModule(origin, choice.tensors, parsed)
    return module if dtype is None else module.to(dtype)


def list_weights(module: OnnxModule) -> list[Weight]:
    """Every initializer and Constant of the model: its key in `state_dict()`, its role, and whether it is trained."""
    return list(module._onnx_origin.weights)
