"""Which kernel computes which result.

One kernel reduces over one set of axes. Where an expression has several sets, the other reductions, which are small,
are stored by earlier kernels, together with what follows from them alone. Everything else is recomputed.

A kernel that holds whole rows can also add up its columns on the way, as a norm's backward does for its weight.
"""

from __future__ import annotations

import copy
import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tritonops.codegen.binding import Axes, Binding
from tritonops.codegen.expression import CONVERSIONS, compute_dtype
from tritonops.geometry import Ints, dense_strides
from tritonops.runtime import Spec

LONGEST_TOTALLED_ROW = 4096  # beside the totals, a longer row would not stay in registers


class Buffer(NamedTuple):
    slot: int  # among the operands, then the results, then the temporaries
    dtype: torch.dtype
    strides: dict[int, int]  # by axis


class Scratch(NamedTuple):
    size: int
    dtype: torch.dtype


class Window(NamedTuple):
    """A temporary that is a chunk of an operand or of a result."""

    slot: int
    dim: int
    start: int
    length: int


@dataclass
class Task:
    """The work of one kernel."""

    axes: frozenset[int]
    reduced: frozenset[int]
    loads: dict[int, Buffer] = field(default_factory=dict)  # by node
    stores: list[tuple[int, Buffer]] = field(default_factory=list)
    totals: list[tuple[int, Buffer]] = field(default_factory=list)  # nodes to sum over all the axes that it keeps


def by_axis(axes: Axes, strides: Ints) -> dict[int, int]:
    return {axis: stride for axis, stride in zip(axes, strides, strict=True) if axis is not None}


class Schedule:
    def __init__(self, binding: Binding) -> None:
        self.binding, self.expression = _with_like_axes_joined(binding), binding.expression
        self.tasks: list[Task] = []
        self.temporaries: list[Scratch | Window] = []
        self.specs = [Spec(form.shape, form.strides, form.dtype) for form in (*binding.operands, *binding.results)]
        self._stored: dict[int, tuple[Buffer, int]] = {}  # for a node, its temporary and the task that fills it
        self._windows: dict[Window, int] = {}
        # The results that leave least choice come first, and the others then join a kernel that reads what they do.
        for index, buffer in sorted(self._results(), key=lambda pair: self._freedom(pair[0])):
            if not self._place_total(index, buffer):
                self._place(index, buffer, is_awaited=False)

    def temporary(self, size: int, dtype: torch.dtype) -> int:
        self.temporaries.append(Scratch(size, dtype))
        self.specs.append(Spec((size,), (1,), dtype))
        return len(self.specs) - 1

    def axes_of(self, index: int) -> frozenset[int]:
        return frozenset(axis for axis in self.binding.axes[index] if axis is not None)

    def _buffer(self, index: int, slot: int) -> Buffer:
        return Buffer(slot, self.specs[slot].dtype, by_axis(self.binding.axes[index], self.specs[slot].strides))

    def _chunk(self, index: int, slot: int, dim: int, place: int) -> Buffer:
        """Return the buffer of a node that is one of the equal parts of `slot`."""
        shape = self.binding.shapes[index]
        if shape[dim] == self.specs[slot].shape[dim]:
            return self._buffer(index, slot)
        if (window := Window(slot, dim, place * shape[dim], shape[dim])) not in self._windows:
            self.temporaries.append(window)
            self.specs.append(self.specs[slot]._replace(shape=shape))
            self._windows[window] = len(self.specs) - 1
        return self._buffer(index, self._windows[window])

    def _results(self) -> list[tuple[int, Buffer]]:
        found = []
        for slot, index in enumerate(self.expression.outputs, len(self.binding.operands)):
            node = self.expression.nodes[index]
            if 0 in self.specs[slot].shape:
                continue
            if node.op == "concat":
                found += [(arg, self._chunk(arg, slot, node.attribute[0], i)) for i, arg in enumerate(node.args)]
            else:
                found.append((index, self._buffer(index, slot)))
        return found

    def _freedom(self, root: int) -> tuple[int, int]:
        reductions = {self.binding.reduced(index) for index in self.expression.cone([root])}
        return -len(self.axes_of(root)), -len(reductions - {frozenset()})

    def _loads(self, root: int, cuts: list[int]) -> dict[int, Buffer]:
        loads, nodes = {cut: self._stored[cut][0] for cut in cuts}, self.expression.nodes
        chunks = [index for index, node in enumerate(nodes) if node.op == "chunk"]
        for index in self.expression.cone([root], {*cuts, *chunks}):
            if nodes[index].op == "tensor":
                loads[index] = self._buffer(index, nodes[index].attribute)
            elif nodes[index].op == "chunk":
                loads[index] = self._chunk(index, nodes[nodes[index].args[0]].attribute, *nodes[index].attribute[:2])
        return loads

    def _place(self, root: int, buffer: Buffer, is_awaited: bool) -> int:
        """Have a task store `root`, and return its number. That is the first that can, if others wait for it."""
        own, cuts = self._task_for(root)
        for cut in cuts:
            if cut not in self._stored:
                shape, dtype = self.binding.shapes[cut], compute_dtype(self.expression.nodes[cut].dtype)
                strides = by_axis(self.binding.axes[cut], dense_strides(shape))
                temporary = Buffer(self.temporary(math.prod(shape), dtype), dtype, strides)
                self._stored[cut] = temporary, self._place(cut, temporary, is_awaited=True) if 0 not in shape else -1
        earliest, loads = max((self._stored[cut][1] + 1 for cut in cuts), default=0), self._loads(root, cuts)

        def cost(number: int) -> int:
            known = self.tasks[number].loads
            return 0 if is_awaited else sum(self.specs[loads[index].slot].bytes for index in loads.keys() - known)

        fitting = [number for number in range(earliest, len(self.tasks)) if self._fits(own, self.tasks[number])]
        if (number := min(fitting, key=cost, default=len(self.tasks))) == len(self.tasks):
            self.tasks.append(own)
        task = self.tasks[number]
        task.axes, task.reduced = task.axes | own.axes, task.reduced | own.reduced
        task.stores.append((root, buffer))
        task.loads |= loads
        return number

    def _place_total(self, root: int, buffer: Buffer) -> bool:
        """Give a sum over rows to a task that reduces along them, if there is one. That spares it a pass."""
        nodes, kept = self.expression.nodes, self.axes_of(root)
        while nodes[root].op in ("squeeze", "unsqueeze", *CONVERSIONS) and nodes[root].dtype.is_floating_point:
            root = nodes[root].args[0]
        if nodes[root].op != "sum" or not self.binding.reduced(root) or list(buffer.strides.values()) != [1]:
            return False
        term, (axis,) = nodes[root].args[0], kept
        axes, loads = self.axes_of(term), self._loads(term, [])
        sizes, dtype = [self.binding.sizes[each] for each in axes], compute_dtype(nodes[term].dtype)
        if 0 in sizes or self.binding.sizes[axis] > LONGEST_TOTALLED_ROW or not dtype.is_floating_point:
            return False
        if any(self.binding.reduced(index) not in (kept, frozenset()) for index in self.expression.cone([term])):
            return False
        for task in self.tasks:
            is_along_memory = all(each.strides.get(axis, 1) <= 1 for each in (loads | task.loads).values())
            is_alike = all(compute_dtype(nodes[other].dtype) == dtype for other, _ in task.totals)
            if (task.axes, task.reduced) == (axes, kept) and is_along_memory and is_alike:
                task.totals.append((term, buffer))
                task.loads |= loads
                return True
        return False

    def _task_for(self, root: int) -> tuple[Task, list[int]]:
        """Return the iteration space of `root`, and the nodes that earlier tasks must store."""
        task, cuts, needed = Task(self.axes_of(root), frozenset()), [], {root}
        early, homes = self._early_reductions(root)
        for index in range(root, -1, -1):
            if index not in needed:
                continue
            if index in early or (index in homes and index != root and self.axes_of(index) <= homes[index] < task.axes):
                cuts.append(index)
                continue
            if reduced := self.binding.reduced(index):
                axes = self.axes_of(index) | reduced
                if not task.reduced and (axes >= task.axes or axes <= task.axes):
                    task.axes, task.reduced = task.axes | axes, reduced
                elif reduced != task.reduced or not axes <= task.axes:
                    cuts.append(index)
                    continue
            needed.update(self.expression.nodes[index].reads)
        return task, cuts

    def _early_reductions(self, root: int) -> tuple[set[int], dict[int, frozenset[int]]]:
        """Find the reductions that lead to one over other axes, and for each node after them, the axes they keep."""
        cone, nodes, reduced = self.expression.cone([root]), self.expression.nodes, self.binding.reduced
        later: dict[int, set[frozenset[int]]] = {index: set() for index in cone}
        for index in reversed(cone):
            for arg in nodes[index].reads:
                later[arg] |= later[index] | ({reduced(index)} if reduced(index) else set())
        early = {index for index in cone if reduced(index) and later[index] - {reduced(index)}}
        homes: dict[int, frozenset[int]] = {}
        for index in cone:
            found = [self.axes_of(index)] if index in early else [homes[a] for a in nodes[index].reads if a in homes]
            if found:
                homes[index] = frozenset().union(*found)
        return early, homes

    def _fits(self, new: Task, old: Task) -> bool:
        if new.reduced and old.reduced and new.reduced != old.reduced:
            return False
        if old.totals:  # each of its rows must count once
            return new.axes <= old.axes
        if any(self.binding.sizes[axis] == 0 for axis in new.axes | old.axes):  # the larger space would be skipped
            return (new.axes, new.reduced) == (old.axes, old.reduced)
        return new.axes <= old.axes or new.axes >= old.axes


def _with_like_axes_joined(binding: Binding) -> Binding:
    """Let operands that never meet, as in `(a + 1, b * 2)`, share the axes on which their shapes agree."""
    joined = copy.copy(binding)
    tensors = [index for index, node in enumerate(binding.expression.nodes) if node.op == "tensor"]
    for first, second in itertools.combinations(tensors, 2):
        for dim in range(-min(len(joined.axes[first]), len(joined.axes[second])), 0):
            a, b = joined.axes[first][dim], joined.axes[second][dim]
            if a is None or b is None or a == b or joined.sizes[a] != joined.sizes[b]:
                continue
            if not any(a in axes and b in axes for axes in joined.axes):
                joined.join(a, b)
    return joined
