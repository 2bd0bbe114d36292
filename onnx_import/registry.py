"""Which function handles which operator, by domain, name and opset."""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import onnx

from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.limits import NEWEST_OPSET

Function = TypeVar("Function", bound=Callable[..., Any])
Place = Literal["kernels", "torch", "host"]
InputKind = Literal["tensor", "scalar", "list"]

MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Handler:
    """The implementation of an operator. `function` takes a node's inputs by position and its attributes by keyword.

    If it `lowers`, it runs once, at load, and adds calls to the graph through the `NodeContext` that it gets first.
    Otherwise it is itself the call, and gets tensors.
    """

    function: Callable[..., Any]
    since: int
    lowers: bool
    place: Place
    defines: bool = False  # It gets a `Body` first, and writes the node as standard operators.

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        try:
            signature = inspect.signature(self.function, eval_str=True)
        except NameError:  # annotations that exist only for the type checker
            signature = inspect.signature(self.function)
        except ValueError:  # a built-in, such as torch.add
            signature = inspect.signature(lambda *inputs, **attributes: None)
        return signature.replace(parameters=list(signature.parameters.values())[self.lowers :])

    def input_kinds(self, count: int) -> list[InputKind]:
        """Say how each of `count` inputs is wanted: those annotated as numbers or lists come as Python values."""
        found: list[InputKind] = []
        for parameter in self.signature.parameters.values():
            kinds = {typing.get_origin(option) or option for option in _options(parameter.annotation)} - {type(None)}
            if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                break
            found.append("list" if kinds == {list} else "scalar" if kinds <= {int, float, bool} else "tensor")
        return [found[index] if index < len(found) else "tensor" for index in range(count)]

    def check(self, inputs: Sequence[object], attributes: Mapping[str, Any]) -> None:
        """Refuse a node whose inputs or attributes the function does not take."""
        parameters = self.signature.parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        for name, value in attributes.items():
            if name not in parameters and not takes_any:
                raise OnnxError(f"the attribute {name!r} is not supported")
            if name in parameters and typing.get_origin(parameters[name].annotation) is Literal:
                choices = typing.get_args(parameters[name].annotation)
                if value not in choices:
                    raise OnnxError(f"the attribute {name}={value!r} is not supported, only one of {choices}")
        try:
            self.signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise OnnxError(f"its {len(inputs)} inputs and its attributes do not fit the operator: {error}") from None


def _options(annotation: Any) -> tuple[Any, ...]:
    union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if union else (annotation,)


_HANDLERS: dict[tuple[str, str], list[Handler]] = {}


def _decorator(
    domain: str, op_type: str, since: int, lowers: bool, place: Place, defines: bool = False
) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        _HANDLERS.setdefault((domain, op_type), []).append(Handler(function, since, lowers, place, defines))
        return function

    return add


def register(op_type: str, *, domain: str = "", since: int = 1) -> Callable[[Function], Function]:
    """Return a decorator that makes a function the implementation of an ONNX operator.

    The function takes the node's inputs by position, with `None` for one that is left out, and its attributes by
    keyword. It returns a tensor, or a tuple for several outputs. An input that is annotated as `int`, `float`, `bool`
    or a `list` of them arrives as that Python value. A node is refused at load if it has an attribute that the function
    lacks, or one whose value is not in its `Literal` annotation.

    The last registration that applies wins, also over a built-in operator or a local function, except where the node is
    shape arithmetic on the host.

    Args:
        op_type: The name of the operator.
        domain: Its domain. The default is that of ONNX's standard operators.
        since: The first opset of that domain to which the function applies.

    Example:
        >>> import onnx
        >>> from tritonops import onnx_import
        >>> @onnx_import.register("Shift", domain="com.example")
        ... def shift(x, *, by=1.0):
        ...     return x + by
        >>> proto = onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["": 17, "com.example": 1]>
        ...     shifted (float[2] x) => (float[2] y) { y = com.example.Shift <by = 5.0> (x) }
        ... ''')
        >>> onnx_import.load(proto)(torch.zeros(2))
        tensor([5., 5.])
    """
    if not isinstance(op_type, str):
        raise TypeError(f"register takes the operator's name, as in @register('Mish'), got {op_type!r}")
    return _decorator("" if domain == "ai.onnx" else domain, op_type, since, False, "torch")


def lower(op_type: str, *, since: int = 1, place: Place = "torch") -> Callable[[Function], Function]:
    """Register a function that runs at load and chooses the calls that stand for the node."""
    return _decorator("", op_type, since, True, place)


def define(op_type: str, *, domain: str = MICROSOFT) -> Callable[[Function], Function]:
    """Register a function that writes an operator without a schema as standard operators."""
    return _decorator(domain, op_type, 1, True, "torch", defines=True)


def find_handler(domain: str, op_type: str, opset: int) -> Handler | None:
    return next((h for h in reversed(_HANDLERS.get((domain, op_type), ())) if h.since <= opset), None)


@functools.lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    if (domain, op_type) == ("", "LayerNormalization"):  # onnxruntime wrote it long before ONNX took it in.
        opset = max(opset, 17)
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def has_body(schema: onnx.defs.OpSchema | None) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def resolve(domain: str, op_type: str, opset: int | None) -> tuple[Handler | None, onnx.defs.OpSchema | None]:
    """Return the operator's handler and schema. Without a handler, the schema defines it by a body."""
    if opset is None:
        raise OnnxError(f"the model declares no opset for the domain {domain!r}")
    handler, schema = find_handler(domain, op_type, opset), find_schema(domain, op_type, opset)
    if domain == "":
        _check_version(op_type, opset, schema)
    if handler is None and domain == "ai.onnx.ml":
        raise OnnxError("ai.onnx.ml, the domain of classical machine learning, is out of scope; onnxruntime runs it")
    if handler is None and domain == f"{MICROSOFT}.nchwc":
        raise OnnxError(
            "onnxruntime has tied this file to one kind of processor. For a portable one, optimize the original "
            "with graph_optimization_level = ORT_ENABLE_EXTENDED, not ORT_ENABLE_ALL"
        )
    if handler is None and not has_body(schema):
        raise OnnxError("the operator is not supported; tritonops.onnx_import.register can add it")
    if schema is None and handler and not handler.defines and str(handler.function.__module__).startswith(__package__):
        raise OnnxError("the operator does not exist in this opset")
    return handler, schema


def _check_version(op_type: str, opset: int, schema: onnx.defs.OpSchema | None) -> None:
    installed = onnx.defs.onnx_opset_version()
    if opset > installed or (schema and schema.since_version > NEWEST_OPSET):
        newest = min(installed, NEWEST_OPSET)
        raise OnnxError(f"the operator may have changed since opset {newest}, the newest that is known here")
