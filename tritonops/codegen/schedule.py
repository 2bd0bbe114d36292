"""Which kernel computes which result.

One kernel reduces over one set of axes. A backward pass may need several sets; then the reductions over the other
sets, which are small, are stored by earlier kernels. Everything elementwise is recomputed.
"""

from __future__ import annotations

import copy
import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tritonops.codegen.binding import Axes, Binding
from tritonops.codegen.expression import compute_dtype
from tritonops.geometry import Ints, dense_strides


class Buffer(NamedTuple):
    slot: int  # among the operands, then the results, then the temporaries
    dtype: torch.dtype
    strides: dict[int, int]  # by axis


@dataclass
class Task:
    """The work of one kernel."""

    axes: frozenset[int]
    reduced: frozenset[int]
    loads: dict[int, Buffer] = field(default_factory=dict)  # by node
    stores: list[tuple[int, Buffer]] = field(default_factory=list)


def by_axis(axes: Axes, strides: Ints) -> dict[int, int]:
    return {axis: stride for axis, stride in zip(axes, strides, strict=True) if axis is not None}


class Schedule:
    def __init__(self, binding: Binding) -> None:
        self.binding, self.expression = _with_like_axes_joined(binding), binding.expression
        self.tasks: list[Task] = []
        self.temporaries: list[tuple[int, torch.dtype]] = []  # the size and dtype of each
        self._stored: dict[int, tuple[Buffer, int]] = {}  # for a node, its temporary and the task that fills it
        for position, (index, result) in enumerate(zip(self.expression.outputs, binding.results, strict=True)):
            if 0 not in result.shape:
                strides = by_axis(self.binding.axes[index], result.strides)
                self._place(index, Buffer(len(binding.operands) + position, result.dtype, strides))

    def temporary(self, size: int, dtype: torch.dtype) -> int:
        self.temporaries.append((size, dtype))
        return len(self.binding.operands) + len(self.binding.results) + len(self.temporaries) - 1

    def axes_of(self, index: int) -> frozenset[int]:
        return frozenset(axis for axis in self.binding.axes[index] if axis is not None)

    def _place(self, root: int, buffer: Buffer) -> int:
        """Have a task store `root`, and return its number."""
        own, cuts = self._task_for(root)
        for cut in cuts:
            if cut not in self._stored:
                shape, dtype = self.binding.shapes[cut], compute_dtype(self.expression.nodes[cut].dtype)
                strides = by_axis(self.binding.axes[cut], dense_strides(shape))
                temporary = Buffer(self.temporary(math.prod(shape), dtype), dtype, strides)
                self._stored[cut] = temporary, self._place(cut, temporary) if 0 not in shape else -1
        earliest = max((self._stored[cut][1] + 1 for cut in cuts), default=0)
        number = next((n for n in range(earliest, len(self.tasks)) if self._fits(own, self.tasks[n])), len(self.tasks))
        if number == len(self.tasks):
            self.tasks.append(own)
        task = self.tasks[number]
        task.axes, task.reduced = task.axes | own.axes, task.reduced | own.reduced
        task.stores.append((root, buffer))
        task.loads |= {cut: self._stored[cut][0] for cut in cuts}
        for index in self.expression.cone([root], cuts):
            if (node := self.expression.nodes[index]).op == "tensor":
                strides = by_axis(self.binding.axes[index], self.binding.operands[node.attribute].strides)
                task.loads[index] = Buffer(node.attribute, node.dtype, strides)
        return number

    def _task_for(self, root: int) -> tuple[Task, list[int]]:
        """The iteration space of `root`, and the reductions that do not fit it."""
        task, cuts, needed = Task(self.axes_of(root), frozenset()), [], {root}
        for index in range(root, -1, -1):
            if index not in needed:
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

    def _fits(self, new: Task, old: Task) -> bool:
        if new.reduced and old.reduced and new.reduced != old.reduced:
            return False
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
