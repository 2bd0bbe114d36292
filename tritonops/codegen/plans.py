"""From a binding to its launches."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import linecache
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tritonops.codegen.binding import Binding
from tritonops.codegen.indexing import Walk
from tritonops.codegen.primitives import PRIMITIVES
from tritonops.codegen.schedule import Schedule, Scratch, Window
from tritonops.codegen.source import Writer
from tritonops.codegen.sweeps import Sweeps
from tritonops.geometry import Ints, ceil_div
from tritonops.kernels.common.partial_sums import partial_sums_plan
from tritonops.runtime import Plan, Target, cached_plan, launch, scratch


class Step(NamedTuple):
    plan: Plan
    pointers: Ints  # the slots of its leading arguments
    numbers: tuple[tuple[int, type], ...]  # and of those that follow, each with its Python type
    source: str
    totals: Ints = ()  # for the hand-written kernel that adds up shares, the slots that it fills


class Program(NamedTuple):
    steps: list[Step]
    temporaries: list[Scratch | Window]


def run(binding: Binding, target: Target, operands: Sequence[Any], results: Sequence[torch.Tensor]) -> None:
    steps, temporaries = program_for(binding, target)
    slots = [*operands, *results]
    for each in temporaries:
        is_window = isinstance(each, Window)
        slots.append(slots[each[0]].narrow(*each[1:]) if is_window else scratch(results[0], each[:1], each[1]))  # type: ignore[arg-type]
    for plan, pointers, numbers, _, totals in steps:
        if totals:
            launch(plan, slots[pointers[0]], tuple([slots[slot] for slot in totals]), None)
        else:
            launch(plan, *[slots[slot] for slot in pointers], *[kind(slots[slot]) for slot, kind in numbers])


@cached_plan
def program_for(binding: Binding, target: Target) -> Program:
    schedule, steps = Schedule(binding), []
    for task in schedule.tasks:
        sweeps = Sweeps(schedule, task, target)
        is_split = task.reduced and sweeps.tiling.parts > 1
        steps += [_step(sweeps, only) for only in (range(sweeps.depth + 1) if is_split else [None])]
        steps += [_totals_step(sweeps, target)] if task.totals else []
    return Program(steps, schedule.temporaries)


def _totals_step(sweeps: Sweeps, target: Target) -> Step:
    slots, itemsize = (
        [buffer.slot for _, buffer in sweeps.task.totals],
        sweeps.schedule.specs[sweeps.shares].dtype.itemsize,
    )
    sizes = len(slots), sweeps.row_programs, sweeps.tiling.columns.total
    return Step(partial_sums_plan(target, *sizes, itemsize, in_place=False), (sweeps.shares,), (), "", tuple(slots))


def _step(sweeps: Sweeps, only: int | None) -> Step:
    tiling, binding = sweeps.tiling, sweeps.binding
    parts, block = tiling.parts, tiling.block
    if only == sweeps.count:  # only the partial results are left, so spread their rows over more programs
        parts, block = 1, (min(block[0], 4), 256)
    walk = Walk(tiling, parts, block)
    writer = Writer(sweeps, walk, only)
    name = binding.expression.name + ("_kernel" if only in (None, sweeps.depth) else "_partial_kernel")
    source = writer.source(name)
    kernel, digest = jit_function(name, source)

    arguments = writer.counts | walk.arguments | ({"BLOCK_ROWS": block[0]} if walk.has_rows else {})
    arguments |= {"BLOCK_COLUMNS": block[1], "INDEX": tiling.index_type}
    arguments["num_warps"] = dataclasses.replace(tiling, block=block).warps
    if any(node.op in ("amax", "amin") for node in sweeps.nodes):
        # A gradient finds the extreme by recomputing it and comparing, so each sweep must round alike.
        arguments["enable_fp_fusion"] = False
    plan = Plan(
        kernel,
        (sweeps.row_programs if sweeps.task.totals else ceil_div(tiling.rows.total, block[0]) * parts,),
        arguments,
        bytes=sum(sweeps.schedule.specs[slot].bytes for slot in writer.pointers.values()),
        flops=sum(_operations(sweeps, index) for index in sweeps.cone) if not only else 0,
        variant=f"{digest}, {tiling.index_type}",
    )
    numbers = tuple((slot, float if dtype == torch.float64 else int) for slot, dtype in writer.numbers.values())
    return Step(plan, tuple(writer.pointers.values()), numbers, source)


def _operations(sweeps: Sweeps, index: int) -> int:
    """One for each element of an elementwise op or of what is reduced."""
    node = sweeps.nodes[index]
    if sweeps.folds(index):
        return math.prod(sweeps.binding.shapes[node.args[0]])
    return math.prod(sweeps.binding.shapes[index]) if node.op in PRIMITIVES else 0


@functools.cache
def jit_function(name: str, source: str) -> tuple[Any, str]:
    """Return the function `name` of this source, and a digest. Triton reads it from `linecache`, not from a file."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    filename = f"<tritonops {name} {digest}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    return namespace[name], digest
