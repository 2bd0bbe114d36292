"""Fewer launches on a tape: small ones that do not depend on each other share one, and needless copies go."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from tritonops._torch import OpOverload
from tritonops.geometry import same_layout, span
from tritonops.kernels.gemm import paired
from tritonops.kernels.gemm.repack import repack_kernel
from tritonops.replay.tape import Buffer, Descriptor, Step, Tape, View
from tritonops.runtime import Plan, launch

_MOST_MERGED, _MOST_MERGED_BYTES = 32, 2**26  # copies in one launch, all of whose results must be in memory at once


def may_merge(plan: Plan, operands: tuple[Any, ...]) -> bool:
    """Whether a tape might run this launch inside another kernel."""
    return bool(plan.merging) or paired.is_reduction(plan, operands) or paired.is_sum(plan)


def merge_launches(tape: Tape) -> Tape:
    return _pair_follow_ups(_merge_copies(_adopt_results(_share_repacks(tape))))


def _last_users(tape: Tape) -> dict[Buffer, Step]:
    """Map each buffer to the last launch or ATen op that uses it. Other steps only serve a count."""
    steps = (step for step in tape.steps if step.function is launch or isinstance(step.function, OpOverload))
    return {view.buffer: step for step in steps for view in step.views}


def _bound(plan: Plan, *operands: Any) -> Step:
    return Step(launch, (dataclasses.replace(plan, is_bound=True), *operands), {})


def _share_repacks(tape: Tape) -> Tape:
    """Drop each repack that repeats an earlier one, as of dy for wgrad and dgrad, or of a filter that is shared.

    A launch does not say which operands it writes, so only repacks may have touched the source in between.
    """
    returned = {view.buffer for view in tape.results}
    repacks: dict[Buffer, list[Step]] = {}  # by their source
    earlier: dict[Buffer, Buffer] = {}

    def renamed(value: Any) -> Any:
        if isinstance(value, View):
            return dataclasses.replace(value, buffer=earlier[value.buffer]) if value.buffer in earlier else value
        if isinstance(value, Descriptor):
            return Descriptor(renamed(value.base), value.fields)
        return tuple.__new__(type(value), map(renamed, value)) if isinstance(value, tuple) else value

    def work_of(step: Step) -> tuple[Any, ...]:
        plan, packed, source = step.args
        return plan.grid, plan.arguments, packed.shape, packed.buffer.dtype, source

    steps = []
    for step in tape.steps:
        buffers = [view.buffer for view in step.views]
        if step.function is launch and step.args[0].kernel is repack_kernel and buffers[0] not in returned:
            others = repacks.setdefault(buffers[1], [])
            if same := next((each for each in others if work_of(each) == work_of(step)), None):
                earlier[buffers[0]] = same.args[1].buffer
                continue
            others.append(step)
        elif step.function is launch or isinstance(step.function, OpOverload):
            for buffer in buffers:
                repacks.pop(buffer, None)
        steps.append(step if earlier.keys().isdisjoint(buffers) else step._replace(args=renamed(step.args)))
    return tape._replace(steps=steps)


def _adopt_results(tape: Tape) -> Tape:
    """Where a temporary is copied over the whole of a buffer in the same layout, let the buffer take its memory.

    An op allocates its result before it is planned, and cuDNN cannot write into that.
    """
    last_users, kept = _last_users(tape), {*tape.inputs, *(view.buffer for view in tape.results)}

    def adopted(step: Step) -> Step:
        if step.function is not torch.ops.aten.copy_.default or len(step.views) != 2:
            return step
        to, source = step.views
        new, old = to.buffer, source.buffer
        is_spent = old is not new and old not in kept and last_users[old] is step
        is_whole = new.is_allocated and to == new.whole and span(old.shape, old.strides) == span(to.shape, to.strides)
        is_alike = (old.dtype, old.device, source.shape, old.start) == (new.dtype, new.device, to.shape, 0)
        if not (is_spent and is_whole and is_alike and same_layout(to.shape, to.strides, source.strides)):
            return step
        return Step(torch.ops.aten.set_.source_Tensor, (to, dataclasses.replace(source, strides=to.strides)), {})

    return tape._replace(steps=list(map(adopted, tape.steps)))


def _merge_copies(tape: Tape) -> Tape:
    """Move copies of inputs up to the first of their kind, and copies that are only returned down to the last.

    The operands of a copy are its destination, a tuple of that, and a tuple of its source.
    """
    inputs, last_users = set(tape.inputs), _last_users(tape)
    groups: dict[int, list[Step]] = {}  # by the place that each will run at
    open_groups: dict[Any, int] = {}
    for place, step in enumerate(tape.steps):
        merging = step.function is launch and step.args[0].merging
        is_early = bool(merging) and step.args[3][0].buffer in inputs
        if merging and (is_early or last_users[step.args[1].buffer] is step):
            earlier = open_groups.get((merging[0], is_early), -1)
            group = groups.get(earlier, [])
            if 0 < len(group) < _MOST_MERGED and sum(each.args[0].bytes for each in group) < _MOST_MERGED_BYTES:
                place = earlier if is_early else place
                groups[place] = [*groups.pop(earlier), step]
            open_groups[merging[0], is_early] = place
        groups.setdefault(place, [step])
    return tape._replace(steps=[_merged(groups[place]) for place in sorted(groups)])


def _merged(copies: list[Step]) -> Step:
    if len(copies) == 1:
        return copies[0]
    return _bound(*copies[0].args[0].merging[0].merge([step.args for step in copies]))


def _pair_follow_ups(tape: Tape) -> Tape:
    """Move a split-K reduction whose result is only returned down to the next sum of parts.

    It stays where it is if another such reduction comes first, so only one layer's partial sums wait in memory.
    """
    last_users, steps, waiting = _last_users(tape), list[Step](), dict[Any, Step]()  # by device
    for step in tape.steps:
        if step.function is launch:
            plan, buffer = step.args[0], step.views[0].buffer
            if paired.is_reduction(plan, step.args[1:]) and buffer.is_allocated and last_users[buffer] is step:
                waiting[buffer.device] = step
            elif paired.is_sum(plan) and (reduction := waiting.pop(buffer.device, None)):
                steps = [each for each in steps if each is not reduction]
                step = _bound(paired.plan_pair(reduction.args[0], plan), *reduction.args[1:], *step.args[1:])
        steps.append(step)
    return tape._replace(steps=steps)
