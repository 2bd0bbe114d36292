"""Building an expression. Whatever holds a computation, a Python function or a graph, runs it on `Value`s."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch

from tritonops.codegen.expression import DTYPES, HALVES, WIDE_UNSIGNED, Expression, Node, category, identifier
from tritonops.codegen.primitives import PRIMITIVES, Promotion
from tritonops.errors import ArgumentError
from tritonops.geometry import Ints

NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}  # PyTorch takes these too

# What each function or method of PyTorch does to values, by name. `functions` fills it.
FUNCTIONS: dict[str, Callable[..., Any]] = {}

# How to make an operand of a function's arguments: a name and then arguments, which may be nested. `views` reads it.
View = tuple[Any, ...]


class FusionError(ArgumentError, NotImplementedError):
    """Raised for an operation that :func:`fuse` cannot put into its kernel. The message names the operation."""


class UnsupportedTypeError(ArgumentError, TypeError, NotImplementedError):
    """A dtype that an op is not defined for. PyTorch raises one or another of these, by op and by version."""


class Value:
    """Stands for a tensor or a Python number, and records what is done to it."""

    def __init__(self, builder: Builder, index: int, is_number: bool) -> None:
        self.builder, self.index, self.is_number = builder, index, is_number
        self.node = builder.nodes[index]
        self.dtype, self.ndim = self.node.dtype, self.node.rank
        self.is_shared = self.node.op == "tensor"  # as a tensor, its memory would have other users

    @property
    def shape(self) -> tuple[Value, ...]:
        return tuple(self.builder.count(self, (dim,)) for dim in range(self.ndim))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.partition(".")[0].removeprefix("special_")  # ATen's overloads have a suffix
        return call_function(function, name, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        method: Any = getattr(torch.Tensor, name, None)
        if name not in FUNCTIONS and not callable(method):
            raise FusionError(f"fuse: cannot fuse {name}")
        return functools.partial(call_function, method, name, self)

    def __getitem__(self, key: Any) -> Value:
        return call("getitem", self, key)

    def _needs_value(self, *_: Any) -> NoReturn:
        raise FusionError(
            "fuse: cannot fuse control flow or a conversion to a Python bool, int or float, since the value of an "
            "argument is not known until the kernel runs; use torch.where, or a constant"
        )

    __bool__ = __int__ = __float__ = __index__ = __iter__ = __len__ = _needs_value

    # `operators` defines these and the other operators.
    __add__: Callable[..., Value]
    __sub__: Callable[..., Value]
    __mul__: Callable[..., Value]
    __truediv__: Callable[..., Value]
    __neg__: Callable[..., Value]
    decomposed: Callable[..., Any]  # from `decompositions`


def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Apply the PyTorch function `name` to values."""
    if name not in FUNCTIONS:
        raise FusionError(f"fuse: cannot fuse {name}")
    kwargs = {_NUMPY_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
    try:
        inspect.signature(FUNCTIONS[name]).bind(*args, **kwargs)
    except TypeError as error:
        raise FusionError(f"fuse: cannot fuse {name} with these arguments: {error}") from None
    return FUNCTIONS[name](*args, **kwargs)


def call_function(function: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Apply a function of PyTorch to values: by its name, or else as the ops that it is made of."""
    return call(name, *args, **kwargs) if name in FUNCTIONS else Value.decomposed(function, name, *args, **kwargs)


def builder_of(*operands: Any) -> Builder:
    return next(operand.builder for operand in operands if isinstance(operand, Value))


class Builder:
    """Collects nodes. It applies PyTorch's type promotion, and makes one node of equal ones."""

    def __init__(self, name: str, seed_position: int | None = None) -> None:
        self.name = identifier(name)
        self.seed_position = seed_position  # the operand that random ops may take their seed from
        self.nodes: list[Node] = []
        self.origins: dict[int, View] = {}  # of the nodes that are a function's arguments or views of them
        self.views: dict[tuple[View, Any], int] = {}  # the position of each view, which follow the seed's
        self._known: dict[str, int] = {}

    def add(self, node: Node, is_number: bool = False) -> Value:
        key = repr(node)  # unlike ==, this tells 0.0 from -0.0
        if key not in self._known:
            self._known[key] = len(self.nodes)
            self.nodes.append(node)
        return Value(self, self._known[key], is_number)

    def derive(self, op: str, args: Sequence[Value], dtype: torch.dtype, attribute: Any = None) -> Value:
        """A node with the rank that `args` broadcast to."""
        node = Node(op, tuple(arg.index for arg in args), dtype, max(arg.ndim for arg in args), attribute)
        return self.add(node, all(arg.is_number for arg in args))

    def tensor(self, position: int, dtype: torch.dtype, rank: int) -> Value:
        return self.add(Node("tensor", (), self._supported(dtype), rank, position))

    def view(self, view: View, dtype: torch.dtype, rank: int, key: Any = None) -> Value:
        """An operand that the caller makes of its arguments. Another `key` gives another operand for the same view."""
        assert self.seed_position is not None
        value = self.tensor(self.views.setdefault((view, key), self.seed_position + 1 + len(self.views)), dtype, rank)
        self.origins[value.index] = view
        return value

    def number(self, position: int, dtype: torch.dtype) -> Value:
        return self.add(Node("number", (), dtype, 0, position), is_number=True)

    def _supported(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in DTYPES.values():
            raise UnsupportedTypeError(f"{self.name}: got dtype {dtype}; accepted: {', '.join(DTYPES)}")
        return dtype

    def lift(self, operand: Any) -> Value:
        if isinstance(operand, Value) and operand.builder is self:
            return operand
        if not isinstance(operand, numbers.Real):
            raise FusionError(
                f"{self.name}: cannot fuse a {type(operand).__name__} as an operand; "
                "use real numbers, and tensors that are arguments of the function"
            )
        kind: Any = bool if isinstance(operand, bool) else int if isinstance(operand, numbers.Integral) else float
        return self.add(Node("constant", (), NUMBER_DTYPES[kind], 0, kind(operand)), is_number=True)

    def result_type(self, *values: Value) -> torch.dtype:
        """Tensors with axes outrank those without, which outrank numbers, unless these are of a higher category."""
        tensors = [value for value in values if not value.is_number]
        dtypes = {value.dtype for value in tensors}
        if len(dtypes) > 1 and dtypes.intersection(WIDE_UNSIGNED):
            names = " and ".join(sorted(map(str, dtypes)))
            raise UnsupportedTypeError(f"{self.name}: got {names}; uint16, uint32 and uint64 combine with no other")
        result = None
        for rank in ([v for v in tensors if v.ndim], [v for v in tensors if not v.ndim], values):
            if rank and (result is None or max(category(value.dtype) for value in rank) > category(result)):
                if rank is not values:
                    result = functools.reduce(torch.promote_types, {value.dtype for value in rank})
                else:
                    result = max((value.dtype for value in values), key=category)
                    result = torch.get_default_dtype() if tensors and result.is_floating_point else result
        assert result is not None
        return result

    def convert(self, value: Value, dtype: torch.dtype, rounded: bool = False) -> Value:
        """`value` as `dtype`. Unless it is `rounded`, a half type keeps float32's precision."""
        if value.dtype == dtype:
            return value
        op = "cast" if rounded and dtype in HALVES else "convert"
        if value.node.op == "constant" and op == "convert" and category(dtype) >= category(value.dtype):
            return self.add(Node("constant", (), dtype, 0, value.node.attribute), value.is_number)
        return self.derive(op, [value], self._supported(dtype))

    def promote(self, operands: Iterable[Any], promotion: Promotion = Promotion.ARITHMETIC) -> list[Value]:
        values = [self.lift(operand) for operand in operands]
        dtype = self.result_type(*values)
        if promotion is Promotion.FLOATING and not dtype.is_floating_point:
            dtype = torch.float64 if all(value.is_number for value in values) else torch.get_default_dtype()
        rounds_all = promotion in (Promotion.ORDERING, Promotion.PREDICATE)
        return [self.convert(value, dtype, rounded=rounds_all or value.ndim > 0) for value in values]

    def apply(self, op: str, *operands: Any) -> Value:
        """One of `PRIMITIVES`."""
        primitive = PRIMITIVES[op]
        values = self.promote(operands, primitive.promotion)
        dtype = values[0].dtype
        if primitive.code(dtype) is None:
            kinds = zip(("floating-point", "integer", "bool"), primitive[1:], strict=True)
            accepted = " or ".join(kind for kind, code in kinds if code)
            raise UnsupportedTypeError(f"{op}: not implemented for dtype {dtype}; accepted: {accepted} operands")
        return self.derive(op, values, torch.bool if primitive.promotion is Promotion.PREDICATE else dtype)

    def where(self, condition: Any, chosen: Any, other: Any) -> Value:
        condition, branches = self.lift(condition), self.promote((chosen, other), Promotion.ORDERING)
        if not condition.is_number and all(value.is_number and value.dtype == torch.float64 for value in branches):
            branches = [self.convert(value, torch.get_default_dtype(), rounded=True) for value in branches]
        return self.derive("where", [condition, *branches], branches[0].dtype)

    def reduce(self, op: str, value: Value, dims: Ints) -> Value:
        if op in ("argmax", "argmin"):
            return self.derive(op, [value, self.index(value, dims)], torch.int64, dims)
        return self.derive(op, [value], value.dtype, dims)

    def index(self, like: Value, dims: Ints | None = None) -> Value:
        return self.derive("index", [like], torch.int64, dims)

    def count(self, like: Value, dims: Ints) -> Value:
        return self.add(Node("count", (like.index,), torch.int64, 0, dims), is_number=True)

    def expand(self, value: Value, like: Value, matched: int | None = None) -> Value:
        """Broadcast `value` against `like`. Their last `matched` sizes must be equal."""
        return self.derive("expand", [value, like], value.dtype, matched)

    def squeeze(self, value: Value, dims: Ints) -> Value:
        return self.add(Node("squeeze", (value.index,), value.dtype, value.ndim - len(dims), dims)) if dims else value

    def unsqueeze(self, value: Value, dims: Ints) -> Value:
        return self.add(Node("unsqueeze", (value.index,), value.dtype, value.ndim + len(dims), dims)) if dims else value

    def finish(self, outputs: Sequence[Value]) -> Expression:
        """The expression that gives `outputs`, without the nodes that they do not depend on."""
        live = {value.index for value in outputs}
        for index in reversed(range(len(self.nodes))):
            if index in live:
                live.update(self.nodes[index].args)
        place = {index: position for position, index in enumerate(sorted(live))}
        nodes = tuple(self.nodes[i]._replace(args=tuple(place[arg] for arg in self.nodes[i].args)) for i in place)
        return Expression(self.name, nodes, tuple(place[value.index] for value in outputs))
