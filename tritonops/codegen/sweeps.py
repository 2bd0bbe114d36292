"""A task in the order in which its kernel does it: what is reduced and what is stored in each sweep of the columns."""

from __future__ import annotations

import torch
import triton.language as tl

from tritonops.codegen.builder import FusionError
from tritonops.codegen.expression import compute_dtype
from tritonops.codegen.primitives import is_long
from tritonops.codegen.schedule import Schedule, Task
from tritonops.codegen.tiling import Access, Demands, tile
from tritonops.geometry import ceil_div
from tritonops.kernels.common.matrix_view import split_count
from tritonops.runtime import Target

# The compiler's time grows with the square of the long calls that one thread makes, and with thousands it crashes.
_USUAL_LONG_CALLS, _MOST_LONG_CALLS = 128, 400


class Sweeps:
    def __init__(self, schedule: Schedule, task: Task, target: Target) -> None:
        self.schedule, self.binding, self.task = schedule, schedule.binding, task
        self.nodes = self.binding.expression.nodes
        self.cone = self.binding.expression.cone((index for index, _ in task.stores + task.totals), task.loads)
        self.levels: dict[int, int] = {}  # how many reductions, one after another, a node waits for
        for index in self.cone:
            reads = () if index in task.loads else self.nodes[index].reads
            self.levels[index] = max((self.levels[arg] for arg in reads), default=0) + self.folds(index)
        self.depth = max(self.levels.values())
        spanning = [index for index, _ in task.stores if not task.reduced or task.reduced & schedule.axes_of(index)]
        spanning += [index for index, _ in task.totals]
        self.count = max([self.depth, *(self.levels[index] + 1 for index in spanning)])

        # The stores come first, so that one's position is also the number of its access.
        self.accesses = [Access(buffer.strides, buffer.dtype) for _, buffer in task.stores]
        self.access_of: dict[int, int] = {}
        for index in self.cone:
            if index in task.loads or self.nodes[index].op == "index":
                self.access_of[index] = len(self.accesses)
                buffer = task.loads.get(index)
                self.accesses.append(Access(buffer.strides, buffer.dtype) if buffer else self._numbering(index))
        demands = Demands(self.count, bool(task.totals), self._most_per_thread())
        self.tiling = tile(self.binding.sizes, task.axes, task.reduced, self.accesses, demands, target)
        self._partials: dict[int, list[int]] = {}
        self.row_programs = ceil_div(self.tiling.rows.total, self.tiling.block[0])
        if task.totals:
            self.row_programs = split_count(target, 1, self.row_programs)
            size = len(task.totals) * self.row_programs * self.tiling.columns.total
            self.shares = schedule.temporary(size, compute_dtype(self.nodes[task.totals[0][0]].dtype))

    def _most_per_thread(self) -> int:
        """Return how many elements a thread may have, so that the code stays short enough to compile."""
        nodes = [self.nodes[index] for index in self.cone if index not in self.task.loads]
        calls = sum(is_long(node.op, node.dtype) for node in nodes)
        if calls > _MOST_LONG_CALLS:
            raise FusionError(
                f"{self.binding.expression.name}: cannot fuse {calls} calls of functions such as sin or pow, since a "
                f"kernel with over {_MOST_LONG_CALLS} does not compile in reasonable time; fuse shorter parts of it"
            )
        return max(_USUAL_LONG_CALLS // max(calls, 1), 1)

    def folds(self, index: int) -> bool:
        """Whether this kernel computes a node by reducing its columns."""
        return index not in self.task.loads and bool(self.binding.reduced(index))

    def varies(self, index: int) -> bool:
        """Whether a node's value changes along the columns."""
        return not self.tiling.column_axes.isdisjoint(self.binding.axes[index])

    def is_passed_by_value(self, index: int) -> bool:
        """True of numbers, and of CPU tensors without axes beside tensors on a GPU."""
        node = self.nodes[index]
        return node.op in ("number", "tensor") and self.binding.operands[node.attribute].device != self.binding.device

    def reductions_of(self, level: int) -> list[int]:
        return [index for index in self.cone if self.folds(index) and self.levels[index] == level + 1]

    def loads_of(self, level: int) -> list[int]:
        """What one sweep loads. A program that holds its whole row loads all of it in the first."""
        roots = [self.task.stores[position][0] for position in self.stores_of(level)]
        roots += [arg for index in self.reductions_of(level) for arg in self.nodes[index].reads]
        stop = [index for index in self.cone if index in self.task.loads or self.folds(index)]
        needed = self.binding.expression.cone(roots, stop) if self.tiling.looped else self.cone
        return [index for index in needed if index in self.task.loads]

    def stores_of(self, level: int | None) -> list[int]:
        """The positions of the stores in one sweep; with None, of those that follow the last."""
        levels = [self.levels[index] if self.varies(index) else None for index, _ in self.task.stores]
        return [position for position, own in enumerate(levels) if own == level]

    def state_dtypes(self, index: int) -> list[torch.dtype]:
        """Of the fields that `kernels.folding` keeps for a reduction."""
        node = self.nodes[index]
        dtype = compute_dtype(self.nodes[node.args[0]].dtype)
        if node.op.startswith("arg"):
            return [dtype, torch.int32 if self.tiling.index_type == tl.int32 else torch.int64]
        return [dtype] * (3 if node.op == "m2" else 1)

    def partial_slots(self, index: int) -> list[int]:
        if index not in self._partials:
            size = self.tiling.rows.total * self.tiling.parts
            self._partials[index] = [self.schedule.temporary(size, dtype) for dtype in self.state_dtypes(index)]
        return self._partials[index]

    def _numbering(self, index: int) -> Access:
        strides, step = {}, 1
        for dim in reversed(self.binding.numbered_dims(self.nodes[index])):
            if (axis := self.binding.axes[index][dim]) is not None:
                strides[axis], step = step, step * self.binding.sizes[axis]
        return Access(strides, None)
