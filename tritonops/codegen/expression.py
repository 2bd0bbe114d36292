"""The form in which the generator holds a computation: typed nodes in order, with ranks but no sizes.

An expression's text is the first argument of `torch.ops.tritonops.fused`, so exported programs store it. Ops may be
added to the format; changing the meaning of one needs a new `VERSION`.
"""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tritonops.codegen.primitives import PRIMITIVES
from tritonops.errors import ArgumentError
from tritonops.geometry import Ints

VERSION = 1

_FLOAT32_LIMIT = 2.0**128 - 2.0**103  # beyond it, rounding gives infinity

HALVES = (torch.float16, torch.bfloat16)
WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *WIDE_UNSIGNED)
DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in (torch.float32, torch.float64, *HALVES, *_INTEGERS, torch.bool)
}

# Besides the elementwise ops of `primitives`, with what each keeps in its attribute:
INPUTS = ("tensor", "number")  # the operand's position
REDUCTIONS = ("sum", "amax", "amin", "argmax", "argmin", "m2")  # the dims, which stay with size 1
# They hold the values of args[0].
ALIASES = ("squeeze", "unsqueeze", "permute", "expand", "credit", "straight_through", "kept")
CONVERSIONS = ("convert", "cast")  # only `cast` rounds to a half type
# constant: its value.  squeeze, unsqueeze, permute: the dims.
# expand: none, or how many of the last sizes must be equal; it broadcasts args[0] against args[1].
# count: the dims whose sizes it multiplies.  index: the dims that it numbers, slowest first, or None for memory order.
# credit: the dims; it is args[0], but its gradient goes to the element of args[1] that the indices args[2] name.
# straight_through: none; it is args[0], but its gradient goes to args[1].
# kept: none; it is a result, and backward reads it from there instead of computing it again.
# chunk: the dim, the part's place, the number of parts, and whether a size of 1 is broadcast. args[0] is a tensor.
# concat: the dim; it joins equal parts, and can only be a result.
_SHAPE_ONLY_FROM = {"expand": 1, "credit": 1, "straight_through": 1, "count": 0, "index": 0}
_OTHER_OPS = frozenset((*INPUTS, *REDUCTIONS, *ALIASES, *CONVERSIONS, "constant", "count", "index", "chunk", "concat"))


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half types are held in float32 from the load to the store."""
    return torch.float32 if dtype in HALVES else dtype


def category(dtype: torch.dtype) -> int:
    """bool, integer, floating-point or complex, in the order in which they promote."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else 0 if dtype == torch.bool else 1


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def constant_as(value: float, dtype: torch.dtype) -> float:
    """A constant's attribute in the range of its dtype: integers wrap, as in PyTorch."""
    if dtype.is_floating_point:
        overflows = dtype != torch.float64 and abs(value) > _FLOAT32_LIMIT
        return math.copysign(math.inf, value) if overflows else float(value)
    if dtype == torch.bool:
        return bool(value)
    limits = torch.iinfo(dtype)
    return (int(value) - limits.min) % (1 << limits.bits) + limits.min


class Node(NamedTuple):
    op: str
    args: Ints  # earlier nodes
    dtype: torch.dtype
    rank: int
    attribute: Any = None

    @property
    def reads(self) -> Ints:
        """The arguments whose values it needs; of the others it needs the shape alone."""
        return self.args[: _SHAPE_ONLY_FROM.get(self.op)]


@dataclass(frozen=True, eq=False)
class Expression:
    name: str
    nodes: tuple[Node, ...]
    outputs: Ints

    @functools.cached_property
    def text(self) -> str:
        nodes = [[node.op, node.args, dtype_name(node.dtype), node.rank, node.attribute] for node in self.nodes]
        return json.dumps([VERSION, self.name, nodes, self.outputs], separators=(",", ":"))

    def cone(self, roots: Iterable[int], stop: Collection[int] = ()) -> list[int]:
        """In order, the nodes whose values `roots` need, looking no further than those in `stop`."""
        found = set(roots)
        for index in range(max(found, default=-1), -1, -1):
            if index in found and index not in stop:
                found.update(self.nodes[index].reads)
        return sorted(found)

    def operands_read(self, roots: Iterable[int]) -> list[int]:
        return sorted(self.nodes[index].attribute for index in self.cone(roots) if self.nodes[index].op == "tensor")


def identifier(name: str) -> str:
    """`name` made safe to stand in source code."""
    return re.sub(r"\W", "", name, flags=re.ASCII).lstrip("_0123456789")[:60] or "function"


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Expression:
    """The inverse of `Expression.text`. The text may come from a file, so no string in it reaches generated code."""
    try:
        version, name, rows, outputs, *_ = json.loads(text)  # a saved program may have a fifth entry
        if version != VERSION:
            raise ValueError(f"its version is {version!r}, and this release reads {VERSION}")
        nodes = tuple(
            Node(str(op), tuple(map(int, args)), DTYPES[dtype], int(rank), _attribute(attribute))
            for op, args, dtype, rank, attribute in rows
        )
        for index, node in enumerate(nodes):
            is_known = node.op in PRIMITIVES or node.op in _OTHER_OPS
            if not is_known or not all(0 <= arg < index and nodes[arg].op != "concat" for arg in node.args):
                raise ValueError(f"node {index} is {node}")
            if node.op == "chunk" and [nodes[arg].op for arg in node.args] != ["tensor"]:
                raise ValueError(f"node {index} is a chunk of no operand")
        if not outputs or not all(0 <= index < len(nodes) for index in outputs):
            raise ValueError(f"its outputs are {outputs}")
        return Expression(identifier(name), nodes, tuple(map(int, outputs)))
    except (ValueError, TypeError, KeyError) as error:
        raise ArgumentError(f"fused: expression is not the text of an expression: {error}") from None


def _attribute(value: Any) -> Any:
    return value if value is None or isinstance(value, (int, float)) else tuple(map(int, value))
