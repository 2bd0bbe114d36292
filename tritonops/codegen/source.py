"""Writing a task as the source of a Triton kernel.

A kernel sweeps its columns once for each level of reductions, and once more if a result needs the last of them. When
the columns are split among programs, each sweep is a launch of its own, which leaves partial results for the next.
Where it also adds up its columns, a program takes many tiles of rows in turn, and leaves its share of those totals.
"""

from __future__ import annotations

import math

import torch

from tritonops.codegen.expression import (
    ALIASES,
    CONVERSIONS,
    HALVES,
    REDUCTIONS,
    Expression,
    Node,
    compute_dtype,
    constant_as,
    dtype_name,
)
from tritonops.codegen.indexing import Walk
from tritonops.codegen.primitives import PRIMITIVES
from tritonops.codegen.sweeps import Sweeps

IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritonops.kernels.common import activations, arithmetic, folding, randomness
from tritonops.kernels.common.indexing import decode_sizes, decode_strides, unravel
"""


def _type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{dtype_name(dtype)}"


def _constant(value: float, dtype: torch.dtype) -> str:
    value = constant_as(value, dtype)
    if str(value) == "-0.0":  # tl.full drops the sign of zero
        return f"tl.full((), -1, {_type(dtype)}) * 0"
    return f"tl.full((), {value if math.isfinite(value) else f'float({str(value)!r})'}, {_type(dtype)})"


def _converted(code: str, source: torch.dtype, dtype: torch.dtype) -> str:
    if source == dtype:
        return code
    if dtype == torch.bool:
        return f"{code} != 0"
    if source.is_floating_point and not dtype.is_floating_point and dtype.itemsize < 8 and dtype != torch.int32:
        code += ".to(tl.int64)"  # so that it wraps, as in PyTorch
    return f"{code}.to({_type(dtype)})"


def _neutral(op: str, dtype: torch.dtype) -> str:
    if op in ("sum", "m2"):
        return _constant(0, dtype)
    if dtype.is_floating_point:
        return _constant(-math.inf if op.endswith("max") else math.inf, dtype)
    return _constant(torch.iinfo(dtype).min if op.endswith("max") else torch.iinfo(dtype).max, dtype)


def node_code(expression: Expression, node: Node, args: list[str]) -> str:
    """Return the code of a node that needs nothing but the values of its arguments, whose names are `args`."""
    dtype = compute_dtype(node.dtype)
    if node.op == "constant":
        return _constant(node.attribute, dtype)
    if node.op in ALIASES:
        return args[0]
    if node.op in REDUCTIONS:  # over one element
        return f"{args[0]} - {args[0]}" if node.op == "m2" else args[-1]
    source = expression.nodes[node.args[-1]].dtype
    if node.op in CONVERSIONS:
        rounding = f".to({_type(node.dtype)}).to(tl.float32)" if node.op == "cast" else ""
        return _converted(args[0], compute_dtype(source), dtype) + rounding
    template = PRIMITIVES[node.op].code(source)
    assert template is not None
    return template.format(*args, dtype=_type(node.dtype), attribute=node.attribute)


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


class Writer:
    """Writes one launch: all the sweeps of a task, or with `only`, one sweep of a split task."""

    def __init__(self, sweeps: Sweeps, walk: Walk, only: int | None) -> None:
        self.sweeps, self.walk, self.only = sweeps, walk, only
        self.binding, self.nodes = sweeps.binding, sweeps.binding.expression.nodes
        self.pointers: dict[str, int] = {}  # the slot of each parameter
        self.numbers: dict[str, tuple[int, torch.dtype]] = {}
        self.counts: dict[str, int] = {}
        # What is the same for a whole row is computed once, outside the sweeps.
        start, totals = walk.start_lines(), sweeps.task.totals
        self._lines = walk.row_lines("tl.cast(row_tile, INDEX)") if totals else walk.row_lines()
        self._names: dict[int, str] = {}
        self._sweep_lines: list[str] = []
        self._sweep_names: dict[int, str] = {}
        self._write_body()
        self._lines = start + (self._with_totals() if totals else self._lines)

    def source(self, name: str) -> str:
        pointers = sorted(self.pointers, key=lambda pointer: (pointer[0] != "y", pointer))
        self.pointers = {pointer: self.pointers[pointer] for pointer in pointers}
        scalars = {key: dtype for key, (_, dtype) in self.numbers.items()} | dict.fromkeys(self.counts, torch.int64)
        constants = ["BLOCK_ROWS"] * self.walk.has_rows + ["BLOCK_COLUMNS", "INDEX"]
        parameters = [
            pointers + [f"{key}: {_type(dtype)}" for key, dtype in scalars.items()],
            list(self.walk.arguments),
            [f"{key}: tl.constexpr" for key in constants],
        ]
        decorator = f"@triton.jit(do_not_specialize={list(scalars)})" if scalars else "@triton.jit"
        header = [decorator, f"def {name}(", *(f"    {', '.join(line)}," for line in parameters), "):"]
        return "\n".join([IMPORTS, "", *header, *_indented(self._lines), ""])

    def _write_body(self) -> None:
        tiling, walk = self.sweeps.tiling, self.walk
        if tiling.tail:
            self._lines.append(f"whole = columns // {tiling.width} * {tiling.width}")
            self._sweep(0, "if part == 0:", walk.column_lines(f"whole + {walk.lanes(str(tiling.width))}"))
        if not tiling.looped:
            first = "part * BLOCK_COLUMNS + " if walk.has_parts else ""
            self._lines += walk.column_lines(first + walk.lanes(), "whole" if tiling.tail else "columns")
        for level in range(self.sweeps.count) if self.only is None else range(self.sweeps.count)[self.only :][:1]:
            bounds = "0, columns" if self.only is None else "part * share, tl.minimum(part * share + share, columns)"
            if tiling.looped:
                self._sweep(
                    level, f"for first in range({bounds}, BLOCK_COLUMNS):", walk.column_lines(f"first + {walk.lanes()}")
                )
            else:
                self._sweep(level, None, [])
        if self.only in (None, self.sweeps.depth):
            for position in self.sweeps.stores_of(None):
                self._store(position, self._lines)

    def _with_totals(self) -> list[str]:
        """Put the body in a loop over tiles of rows. The shares of the totals lie as (total, program, column)."""
        before, after = [], ["lane = tl.arange(0, BLOCK_COLUMNS)"]
        for place, (index, _) in enumerate(self.sweeps.task.totals):
            value, dtype = self._value(index), _type(compute_dtype(self.nodes[index].dtype))
            before.append(f"total{place} = tl.zeros({self.walk.shape}, {dtype})")
            self._lines.append(f"total{place} += tl.where(mask, {value}, 0)")
            share = f"({place} * tl.num_programs(0) + tl.program_id(0)) * columns"
            after.append(f"tl.store(shares + {share} + lane, tl.sum(total{place}, 0), lane < columns)")
        self.pointers["shares"] = self.sweeps.shares
        loop = "for row_tile in range(tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.num_programs(0)):"
        return [*before, loop, *_indented(self._lines), *after]

    def _sweep(self, level: int, header: str | None, opening: list[str]) -> None:
        """Without a header, the whole row is in one tile, and its values live on into the next sweep."""
        self._sweep_lines = list(opening) if header else self._lines
        for index in self.sweeps.loads_of(level):  # first, since the compiler moves no load above a store
            self._value(index)
        reductions = self.sweeps.reductions_of(level)
        for index in reductions:
            op, neutral = self._kind(index)
            elements = f"folding.masked({op}, {self._elements(index)}, {self.walk.tile_mask}, {neutral})"
            if header:
                self._lines.append(f"state{index} = folding.start({op}, {neutral}, {self.walk.shape}, INDEX)")
                self._sweep_lines.append(f"state{index} = folding.merge({op}, state{index}, {elements})")
            else:
                self._lines.append(f"state{index} = {elements}")
        for position in self.sweeps.stores_of(level):
            self._store(position, self._sweep_lines)
        if header:
            self._lines += [header, *_indented(self._sweep_lines)]
            self._sweep_names = {}
        for index in reductions:
            self._finish(index) if self.only is None else self._store_partial(index)

    def _kind(self, index: int) -> tuple[str, str]:
        node = self.nodes[index]
        return f'"{node.op}"', _neutral(node.op, compute_dtype(self.nodes[node.args[0]].dtype))

    def _elements(self, index: int) -> str:
        """The state that each element has by itself."""
        node = self.nodes[index]
        value = self._value(node.args[0])
        if node.op == "m2":
            return f"(1, {value}, 0)"
        return f"({value}, {self._value(node.args[1])})" if len(node.args) > 1 else f"({value},)"

    def _finish(self, index: int) -> None:
        last = len(self.sweeps.state_dtypes(index)) - 1
        self._lines.append(f"v{index} = folding.collapse({self._kind(index)[0]}, state{index})[{last}]")
        self._names[index] = f"v{index}"

    def _partials(self, index: int, part: str) -> list[str]:
        """Pointers to the partial states of a reduction, which lie row after row."""
        names = {f"partial{index}_{field}": slot for field, slot in enumerate(self.sweeps.partial_slots(index))}
        self.pointers |= names
        return [f"{name} + {'row * parts + ' * self.walk.has_rows}{part}" for name in names]

    def _store_partial(self, index: int) -> None:
        self._lines.append(f"total{index} = folding.collapse({self._kind(index)[0]}, state{index})")
        part, mask = ("part", ", row_mask") if self.walk.has_rows else ("part + tl.arange(0, 1)", "")
        for field, pointer in enumerate(self._partials(index, part)):
            self._lines.append(f"tl.store({pointer}, total{index}[{field}]{mask})")

    def _merge_partials(self, index: int) -> None:
        op, neutral = self._kind(index)
        loads = "".join(f"tl.load({pointer}, stored), " for pointer in self._partials(index, "piece"))
        self._lines += [
            f"state{index} = folding.start({op}, {neutral}, {self.walk.shape}, INDEX)",
            "for first in range(0, parts, BLOCK_COLUMNS):",
            f"    piece = first + {self.walk.lanes()}",
            f"    stored = {'row_mask & ' * self.walk.has_rows}(piece < parts)",
            f"    states = folding.masked({op}, ({loads.strip()}), stored, {neutral})",
            f"    state{index} = folding.merge({op}, state{index}, states)",
        ]
        self._finish(index)

    def _store(self, position: int, lines: list[str]) -> None:
        index, buffer = self.sweeps.task.stores[position]
        value = self._value(index)
        offset, mask = self.walk.store(position, self.sweeps.varies(index))
        self.pointers[f"y{position}"] = buffer.slot
        lines.append(f"tl.store(y{position} + {offset}, {value}, {mask})")

    def _value(self, root: int) -> str:
        """The name of a node's value. What it needs and is not yet known is written first, depth first."""
        pending = [root]  # a chain can be far longer than Python's limit on recursion
        while pending:
            index = pending[-1]
            is_leaf = index in self.sweeps.task.loads or self.sweeps.folds(index) or index in self._names_of(index)
            missing = [] if is_leaf else [arg for arg in self.nodes[index].reads if arg not in self._names_of(arg)]
            if missing:
                pending += reversed(missing)
            elif pending.pop() not in self._names_of(index):
                self._write(index)
        return self._names_of(root)[root]

    def _names_of(self, index: int) -> dict[int, str]:
        return self._sweep_names if self.sweeps.varies(index) else self._names

    def _write(self, index: int) -> None:
        if self.sweeps.folds(index):
            self._merge_partials(index)
            return
        code = self._code(index, self.nodes[index])
        if not code.isidentifier():
            (self._sweep_lines if self.sweeps.varies(index) else self._lines).append(f"v{index} = {code}")
            code = f"v{index}"
        self._names_of(index)[index] = code

    def _code(self, index: int, node: Node) -> str:
        if index in self.sweeps.task.loads or node.op == "number":
            return self._input(index, node)
        if node.op == "count":
            self.counts[f"count{index}"] = math.prod(self.binding.shapes[node.args[0]][dim] for dim in node.attribute)
            return f"count{index}"
        if node.op == "index":
            return self.walk.offset(self.sweeps.access_of[index]) or "tl.full((), 0, INDEX)"
        return node_code(self.binding.expression, node, [self._value(arg) for arg in node.reads])

    def _input(self, index: int, node: Node) -> str:
        if self.sweeps.is_passed_by_value(index):
            passed = torch.float64 if node.dtype.is_floating_point else torch.int64
            self.numbers[f"number{node.attribute}"] = node.attribute, passed
            return _converted(f"number{node.attribute}", passed, compute_dtype(node.dtype))
        buffer, access = self.sweeps.task.loads[index], self.sweeps.access_of[index]
        name = f"x{node.attribute}" if node.op == "tensor" else f"{'chunk' if node.op == 'chunk' else 'reduced'}{index}"
        self.pointers[name] = buffer.slot
        offset = self.walk.offset(access)
        load = f"tl.load({name} + {offset}, {self.walk.mask(access)})" if offset else f"tl.load({name})"
        return load + ".to(tl.float32)" * (buffer.dtype in HALVES)
