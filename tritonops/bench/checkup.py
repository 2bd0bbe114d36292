"""The doctor's checks: every variant and tile that a chip can get, against the PyTorch path in float64."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

import tritonops
from tritonops.bench.cases import CHANNELS_FIRST, CHANNELS_LAST, Maker, Workload, switches
from tritonops.bench.examples import EXAMPLES, Weight
from tritonops.bench.measuring import plan_text
from tritonops.kernels.gemm.launches import GemmPlan
from tritonops.kernels.gemm.tiling import GemmConfig
from tritonops.kernels.gemm.tuner import GemmProblem, planning_by
from tritonops.offline.ahead import compile_planned
from tritonops.offline.modes import dry_run, interpreter_mode
from tritonops.runtime import Launch, Plan, Target, modes
from tritonops.runtime.accuracy import DTYPES, TOLERANCE, relative_error

# In order of importance. A later one is checked only where it reaches something new.
_SETTINGS = (
    ("bf16", CHANNELS_LAST),
    ("bf16", CHANNELS_FIRST),
    ("tf32", CHANNELS_LAST),
    ("fp32", CHANNELS_FIRST),
    ("fp16", CHANNELS_LAST),
    ("fp64", CHANNELS_FIRST),
)


class Check(NamedTuple):
    example: str
    dtype: str
    layout: str
    tile: int = 0  # each GEMM takes this one of its tiles, counting round
    split: bool = False

    def __str__(self) -> str:
        return (
            f"{self.example}, {self.dtype} {self.layout}"
            + f", tile {self.tile}" * bool(self.tile)
            + ", split-K" * self.split
        )


class Finding(NamedTuple):
    error: float
    allowed: float
    kernels: list[str]


@functools.cache
def _with_one_multiprocessor(target: Target) -> Target:
    """Shrink a target, so that a small problem takes many waves, as a large one does on the real chip."""
    return dataclasses.replace(target, multiprocessors=1)


class _Forced:
    """Gives `planning_by` the plans that a check asks for, and notes the most tiles that a GEMM offered."""

    def __init__(self, check: Check) -> None:
        self.check, self.tiles = check, 0

    def __call__(self, problem: GemmProblem) -> GemmPlan:
        target = problem.arithmetic.target
        arithmetic = problem.arithmetic._replace(as_large=True, target=_with_one_multiprocessor(target))
        large = problem._replace(arithmetic=arithmetic)
        ways: dict[Any, tuple[GemmProblem, GemmConfig]] = {}
        for each in (large, large.portable) if arithmetic.tma else (large,):
            for choice in each.candidates():
                ways.setdefault((choice.tile, choice.box is None, choice.schedule), (each, choice))
        self.tiles = max(self.tiles, len(ways))
        if not ways:
            return large.plan()
        chosen, choice = list(ways.values())[self.check.tile % len(ways)]
        splits = self.check.split and choice.may_split and choice.steps >= 2 and arithmetic.dtype.is_floating_point
        return chosen.plan(lambda ranked: choice._replace(splits=choice.splits if choice.whole else 1 + splits))


def _workload(check: Check, values: bool) -> Workload:
    example = EXAMPLES[check.example]
    make = Maker("cpu", DTYPES[check.dtype], check.layout == CHANNELS_LAST, values)
    inputs = [make.noise(*shape, std=shape.std if isinstance(shape, Weight) else 1) for shape in example.shapes]
    wanted = range(len(inputs)) if example.backward else None
    return Workload(example.function, example.function, inputs, wanted, is_smooth=example.is_smooth)


def forms(plan: Plan) -> set[tuple[Any, ...]]:
    """Return what a launch covers: its code path and, for a GEMM, its tile."""
    name = plan.kernel.__name__
    tile = tuple(plan.arguments.get(size) for size in ("BLOCK_M", "BLOCK_N", "TAPS", "num_warps"))
    return {(name, plan.variant), *[(name, plan.variant.startswith("dgrad"), tile)] * bool(plan.issued_flops)}


def planned(check: Check, target: Target) -> tuple[list[Launch], int]:
    """Return a check's launches, and how many tiles its GEMMs offer."""
    work, forced = _workload(check, values=False), _Forced(check)
    with dry_run(target, compile=False) as pending, planning_by(forced), switches(check.dtype == "tf32"):
        work.step(work.ours, values=False)()
    return pending, forced.tiles


def checks_for(target: Target, match: str = "") -> list[Check]:
    """List the examples, settings, tiles and splits that reach something which no earlier one does."""
    covered: set[Any] = set()
    kept = []
    for (dtype, layout), example in itertools.product(_SETTINGS, EXAMPLES):
        if match not in example:
            continue
        is_first = (dtype, layout) == _SETTINGS[0]
        queue = [Check(example, dtype, layout)]
        for check in queue:
            launches, tiles = planned(check, target)
            if len(queue) == 1 and tiles:
                others = itertools.product(range(tiles), (False, True) if is_first else (False,))
                queue += [check._replace(tile=tile, split=split) for tile, split in others][1:]
            reached: set[Any] = set()
            for plan in (launch._plan for launch in launches):
                name, is_tf32 = plan.kernel.__name__, plan.arguments.get("PRECISION") == "tf32"
                is_generated = plan.kernel.fn.__module__.startswith("tritonops.codegen")
                reached |= {(name, example)} if is_first else set()
                reached |= {(name, layout), (name, DTYPES[dtype], is_tf32)} if not is_generated else {dtype, layout}
                reached |= forms(plan) if dtype == "bf16" and not is_generated else set()
                reached |= {(name, dtype, form) for form in forms(plan) if len(form) == 3 and is_tf32}
            if reached - covered:
                covered |= reached
                kept.append(check)
    return kept


def compile_checks(checks: Sequence[Check], target: Target, jobs: int) -> Iterator[int]:
    """Compile the checks' kernels, as a worker's task, and yield how many there were."""
    yield compile_planned(target, [launch for check in checks for launch in planned(check, target)[0]], jobs)


def examine(check: Check, target: Target) -> Iterator[Finding]:
    """Run one check, as a worker's task. The interpreter plays a `target` that is no card of this machine."""
    torch.manual_seed(0)
    work = _workload(check, values=True)

    def on(device: str, dtype: torch.dtype | None) -> list[Any]:
        moved = dataclasses.replace(work, inputs=[each.to(device, dtype) for each in work.inputs])
        return moved.step(work.ours)()

    expected = on("cpu", torch.float64)
    place = contextlib.nullcontext() if target.card else modes.entered(interpreter_mode(target, sanitize=False))
    with place, tritonops.record() as launches, planning_by(_Forced(check)), switches(check.dtype == "tf32"):
        actual = on(target.device, None)
    if not launches:
        raise RuntimeError("no kernel was launched")
    errors = [relative_error(a.cpu(), e, work.is_smooth) for a, e in zip(actual, expected, strict=True)]
    yield Finding(max(errors), TOLERANCE[check.dtype], list(dict.fromkeys(plan_text(each._plan) for each in launches)))
