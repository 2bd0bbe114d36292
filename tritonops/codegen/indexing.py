"""The lines of a generated kernel that find its tile: indices, masks and offsets, and the arguments that they need."""

from __future__ import annotations

import math
from typing import Any

from tritonops.codegen.tiling import Group, Tiling
from tritonops.geometry import ceil_div
from tritonops.kernels.common.indexing import encode_divisors, encode_sizes, encode_strides


class Walk:
    """The source holds a layout's class alone: which strides are 0 or 1, and what divides the others."""

    def __init__(self, tiling: Tiling, parts: int, block: tuple[int, int]) -> None:
        """`parts` and `block` are this launch's, which for the last of a split reduction are not the tiling's."""
        self.tiling, self.parts, self.block = tiling, parts, block
        self.accesses = range(len(tiling.columns.strides))
        self.groups = {"row": tiling.rows, "column": tiling.columns}
        self.has_rows = bool(tiling.rows.sizes)
        self.shape = "(BLOCK_ROWS, BLOCK_COLUMNS)" if self.has_rows else "(BLOCK_COLUMNS,)"
        self.arguments: dict[str, Any] = {}
        self._offsets: dict[tuple[str, int], str] = {}  # by group and access, the name or the term that holds it
        self._lines: dict[str, list[str]] = {"start": [], "row": [], "column": []}
        self._unravelled: set[str] = set()
        first_alike: dict[Any, int] = {}
        for access in self.accesses:
            first = first_alike.setdefault((tiling.rows.strides[access], tiling.columns.strides[access]), access)
            if first == access:
                self._add_offsets(access, len(first_alike) - 1)
            for name in self.groups:
                self._offsets[name, access] = self._offsets[name, first]

    def offset(self, access: int) -> str:
        """Empty for an access that has no axes."""
        return " + ".join(filter(None, (self._offsets[name, access] for name in self.groups)))

    def mask(self, access: int) -> str:
        names = [name for name in self.groups if self._offsets[name, access]]
        return "mask" if len(names) == 2 else f"{names[0]}_mask"

    @property
    def tile_mask(self) -> str:
        return "mask" if self.has_rows else "column_mask"

    def store(self, access: int, in_columns: bool) -> tuple[str, str]:
        """The offset and mask of a store. Along an axis that the result lacks, only the first lane writes."""
        offsets, masks = [self.offset(access)], [self.tile_mask] if in_columns else ["row_mask"] * self.has_rows
        for name, group in self.groups.items():
            lacking = [axis for axis, stride in enumerate(group.strides[access]) if not stride]
            if name == "column" and not in_columns:
                masks += ["(part == 0)"] * self.has_parts
            elif lacking and len(lacking) == len(group.sizes):
                offsets.append(f"0 * {name}")
                masks.append(f"({name} == 0)")
            else:
                masks += [f"({name}_at[{axis}] == 0)" for axis in lacking]
        return " + ".join(filter(None, offsets)) or "tl.arange(0, 1)", " & ".join(masks) or "None"

    @property
    def has_parts(self) -> bool:
        return self.parts > 1 or not self.tiling.reduces

    def start_lines(self) -> list[str]:
        """Sizes and strides."""
        names = ["row", "column"] if self.has_rows else ["column"]
        multiples = [self._size_multiple(name) for name in names]
        sizes = [self.groups[name].total // multiple for name, multiple in zip(names, multiples, strict=True)]
        lines = ["size = decode_sizes(sizes, INDEX)"]
        for place, (name, multiple) in enumerate(zip(names, multiples, strict=True)):
            lines.append(f"{name}s = size[{place}]" + f" * {multiple}" * (multiple > 1))
        if self.tiling.parts > 1 and self.tiling.reduces:
            lines.append(f"parts, share = size[{len(sizes)}], size[{len(sizes) + 1}] * BLOCK_COLUMNS")
            sizes += [self.tiling.parts, ceil_div(self.tiling.columns.total, self.tiling.block[1] * self.tiling.parts)]
        self.arguments["sizes"] = encode_sizes(sizes)
        return lines + self._lines["start"]

    def row_lines(self, program: str = "tl.program_id(0).to(INDEX)") -> list[str]:
        """The rows, and the part of their columns, that a program has."""
        lines = []
        if not self.has_rows:
            return [f"part = {program}"] * self.has_parts
        if self.has_parts:
            self.arguments["programs_across"] = encode_divisors([self.parts])
            lines.append(f"row_tile, part = unravel({program}, programs_across)")
            program = "row_tile"
        lines += [f"row = {program} * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]", "row_mask = row < rows"]
        return lines + self._lines["row"]

    def lanes(self, count: str = "BLOCK_COLUMNS") -> str:
        return f"tl.arange(0, {count})" + "[None, :]" * self.has_rows

    def column_lines(self, column: str, end: str = "columns") -> list[str]:
        lines = [f"column = {column}", f"column_mask = column < {end}"]
        return lines + ["mask = row_mask & column_mask"] * self.has_rows + self._lines["column"]

    def _is_vector(self, name: str, access: int) -> bool:
        """Whether an access is contiguous along this group, and large enough for that to matter."""
        spans_columns = name == "column" or any(self.tiling.columns.strides[access])
        return self.groups[name].strides[access][-1:] == (1,) and spans_columns

    def _size_multiple(self, name: str) -> int:
        group, width = self.groups[name], self.tiling.width
        vectors = [access for access in self.accesses if self._is_vector(name, access)]
        if not vectors or (not self.has_rows and not self.tiling.reduces and group.total % width):
            return 1
        return math.gcd(width, group.total if any(map(group.is_linear, vectors)) else group.sizes[-1])

    def _add_offsets(self, access: int, number: int) -> None:
        strides: list[int] = []

        def term(index: str, stride: int) -> str:
            if stride == 1:
                return index
            strides.append(stride)
            return f"{index} * stride{number}[{len(strides) - 1}]"

        for name, group in self.groups.items():
            own = group.strides[access]
            if not any(own) or group.is_linear(access):
                self._offsets[name, access] = term(name, own[-1]) if any(own) else ""
                continue
            self._unravel(name, group)
            code = " + ".join(term(f"{name}_at[{axis}]", stride) for axis, stride in enumerate(own) if stride)
            block = self.block[name == "column"]
            run = math.gcd(self.tiling.width, block, group.sizes[-1], *own[:-1]) if self._is_vector(name, access) else 1
            if run > 1:  # the compiler cannot see through the division
                shape = [run] if not self.has_rows else [run, 1] if name == "row" else [1, run]
                code = f"tl.max_contiguous(tl.multiple_of({code}, {shape}), {shape})"
            self._offsets[name, access] = f"{name}_offset{number}"
            self._lines[name].append(f"{name}_offset{number} = {code}")
        if strides:
            is_vector = any(self._is_vector(name, access) for name in self.groups)
            multiple = math.gcd(self.tiling.width, *strides) if is_vector else 1
            self.arguments[f"strides{number}"] = encode_strides(strides, multiple)
            self._lines["start"].append(f"stride{number} = decode_strides(strides{number}, INDEX)")

    def _unravel(self, name: str, group: Group) -> None:
        if name not in self._unravelled:
            self._unravelled.add(name)
            self.arguments[f"{name}_sizes"] = encode_divisors(group.sizes[1:])
            self._lines[name].append(f"{name}_at = unravel({name}, {name}_sizes)")
