"""The tasks that fill a row: check and time it, or say what can be known of it without a GPU."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch

import tritonops
from tritonops.bench.cases import COMPILED, EAGER, GRAPHED, OURS, TUNED, Case, Workload, cudnn_searching, switches
from tritonops.bench.isolation import explain
from tritonops.bench.machine import REHEARSAL, Machine
from tritonops.bench.results import Row
from tritonops.errors import ArgumentError
from tritonops.fusion.counting import counted
from tritonops.fusion.passes.delegation import never_to_cudnn
from tritonops.kernels.gemm import tuner
from tritonops.kernels.gemm.time_model import estimated_seconds
from tritonops.offline import gates, sass
from tritonops.offline.ahead import compile_planned
from tritonops.offline.modes import compiled
from tritonops.offline.patches import Patches
from tritonops.replay import cuda_graphs
from tritonops.runtime import Launch, Plan, Target, tuning_cache
from tritonops.runtime.accuracy import TOLERANCE, relative_error
from tritonops.runtime.routes import PassiveMode, open_traces
from tritonops.runtime.timing import Run, Stopwatch

# In any dtype, a few of a network's activations round to the other side of a kink, and change every earlier gradient.
_THROUGH_KINKS = 1.6e-2
CAPTURING_CALLS = 4  # A forward is captured at its second call, and its backward at the third.

_stopwatch = functools.cache(Stopwatch)


def plan_text(plan: Plan) -> str:
    tile = "×".join(str(plan.arguments[name]) for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K") if name in plan.arguments)
    split = f"/{plan.grid[1]}" if plan.issued_flops and plan.grid[1:] > (1,) else ""
    return " ".join(filter(None, (plan.kernel.__name__.removesuffix("_kernel"), tile, split)))


def work_of(
    launches: Sequence[Launch], dtype: str, machine: Machine, lists_plans: bool, stated: tuple[int, int] | None = None
) -> Row:
    """Count a row's work. Unless its flops and bytes are `stated`, the floor is the sum of those of our launches."""
    plans = [each._plan for each in launches]
    parts = [stated] if stated else [(plan.flops, plan.bytes) for plan in plans]
    floor = {"floor": sum(machine.floor(dtype, *part) for part in parts)} if dtype in machine.ceilings else {}
    return {
        "flops": sum(flops for flops, _ in parts),
        "bytes": sum(bytes for _, bytes in parts),
        **floor,
        "estimate": 1e6 * sum(estimated_seconds(plan, machine.target) for plan in plans),
        "launches": len(plans),
        "moved": sum(plan.bytes for plan in plans),
        "plan": [plan_text(plan) for plan in plans if lists_plans],
    }


def _counts(case: Case, work: Workload, launches: Sequence[Launch], machine: Machine) -> Row:
    stated = None if work.bytes is None else (work.flops or 0, work.bytes)
    return work_of(launches, case.dtype, machine, not work.is_deep, stated)


def errors_of(actual: list[Any], expected: list[Any], is_deep: bool, pointwise: bool, results: int) -> list[float]:
    """Measure the error of each result and gradient.

    A deep network's gradients, which follow its `results`, count as one, as some are noise.
    """
    if [value is None for value in actual] != [value is None for value in expected]:
        return [math.inf]
    pairs = [(torch.as_tensor(a), torch.as_tensor(e)) for a, e in zip(actual, expected, strict=True) if e is not None]
    if is_deep and len(pairs) > results:
        sides, device = zip(*pairs[results:], strict=True), pairs[-1][0].device
        rest = (torch.cat([tensor.flatten().to(device) for tensor in side]) for side in sides)
        pairs[results:] = [(next(rest), next(rest))]
    return [relative_error(*pair, pointwise=pointwise) for pair in pairs]


def worst(errors: Sequence[float]) -> float:
    return min(max(errors, default=0.0), 1e30)  # JSON has no infinity.


def deep_limits(eagers: Sequence[float], dtype: str, has_gradients: bool) -> list[float]:
    """Allow a network twice the errors that eager PyTorch has."""
    return [max(_THROUGH_KINKS if has_gradients else TOLERANCE[dtype], 2 * error) for error in eagers]


def measure(case: Case, machine: Machine, tune: bool = False) -> Iterator[Row]:
    """Yields the row as it grows. Its "running" names the contender that is to blame if nothing more comes."""
    with contextlib.ExitStack() as stack:
        if machine.kind == REHEARSAL:
            stack.enter_context(tritonops.interpret())
        work = case.workload(machine.target.device)
        assert work.theirs
        if work.is_deep:
            gc.collect()  # Dynamo leaves the last network's tensors in cycles
        row: Row = {"times": {}, "errors": {}, "running": "the float32 reference"}
        yield row
        # cuDNN remembers one algorithm for each problem, and in fp32 the reference has the rival's problem.
        with switches(tf32=False, search=case.dtype == "fp32"):
            expected = work.step(work.exact or work.theirs, widen=True)()
        expected = [value.detach() if isinstance(value, torch.Tensor) else value for value in expected]
        stack.enter_context(switches(case.dtype == "tf32", search=True))
        watch, has_gradients = _stopwatch(machine.target.device), work.wanted is not None

        def warmed(contender: str, function: Callable[..., Any]) -> tuple[Run, list[float], list[Launch]]:
            run = work.step(function)
            with tritonops.record() as launches:
                errors = errors_of(run(), expected, work.is_deep and has_gradients, work.is_smooth, work.results)
            row["errors"][contender] = worst(errors)
            return run, errors, launches

        limits = [TOLERANCE[case.dtype]]
        if work.is_deep:
            yield row | {"running": EAGER}
            limits = deep_limits(warmed(EAGER, work.theirs)[1], case.dtype, has_gradients)
        yield row | {"running": OURS}
        with _settings_of(OURS, machine.target):
            if tune:
                with tritonops.tune():
                    work.step(work.ours)()
            run, errors, launches = warmed(OURS, work.ours)
            row |= _counts(case, work, launches, machine)
            if not (fault := fault_in(errors, limits)):
                row["times"][OURS] = watch.time(run)._asdict()
        if fault:
            yield row | {"failure": fault}
            return
        for rival in case.rivals:
            yield row | {"running": rival}
            try:
                with _settings_of(rival, machine.target):
                    run, errors, _ = warmed(rival, _rival(rival, work, machine))
                    if rival in (GRAPHED, TUNED) and (fault := fault_in(errors, limits)):
                        raise ArgumentError(fault)
                    row["times"][rival] = watch.time(run)._asdict()
                    row |= {"passes on cuDNN": {TUNED: passes_on_cudnn(run)}} if rival == TUNED else {}
            except Exception as failure:
                row["failure"] = f"{rival}: {explain(failure)}"
        yield row


@contextlib.contextmanager
def _settings_of(contender: str, target: Target) -> Iterator[None]:
    """Keep cuDNN out of our own rows, and the winners of a tuned row too, by giving that a cache of its own."""
    with contextlib.ExitStack() as stack:
        if contender in (OURS, GRAPHED):
            stack.enter_context(cudnn_searching(False))
            stack.enter_context(never_to_cudnn())
        elif contender == TUNED:
            folder = tuning_cache.path_for(target).with_name("benchmarks")
            stack.enter_context(mock.patch.dict(os.environ, TRITONOPS_CACHE_DIR=str(folder)))
        yield


class _PassCounter(PassiveMode):
    passes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not open_traces:
            self.passes += op is torch.ops.aten.convolution.default
            self.passes += sum(args[-1][:2]) if op is torch.ops.aten.convolution_backward.default else 0
        return op(*args, **(kwargs or {}))


def passes_on_cudnn(run: Run) -> int:
    """Run a step, and count the passes of convolutions that PyTorch computes."""
    with (counter := _PassCounter()):
        run()
    return counter.passes


def fault_in(errors: Sequence[float], limits: Sequence[float]) -> str | None:
    for error, limit in zip(errors, itertools.cycle(limits), strict=False):
        if not error <= limit or math.isinf(error):
            return f"wrong values: the error is {error:.2g}, and {limit:.2g} is allowed"
    return None


def _rival(name: str, work: Workload, machine: Machine) -> Callable[..., Any]:
    function = {GRAPHED: work.graphed, TUNED: work.tuned}.get(name, work.theirs)
    assert function
    if name == COMPILED:
        torch.compiler.reset()  # Or Dynamo, after a few rows of one function, would stop compiling it.
        return torch.compile(function, dynamic=False, backend="eager" if machine.kind == REHEARSAL else "inductor")
    if name == GRAPHED:
        _capture(function, work, machine)
    return function


def _capture(function: Callable[..., Any], work: Workload, machine: Machine) -> None:
    """Capture CUDA graphs on other inputs than are then checked, so that a graph which replays stale ones shows."""
    run, captures = dataclasses.replace(work, inputs=[-each for each in work.inputs]).step(function), 0

    def counted_capture(capture: Callable[..., Any], *args: Any) -> Any:
        nonlocal captures
        captures += 1
        return capture(*args)

    with Patches() as patches, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*without a CUDA graph")
        patches.wrap(cuda_graphs, "capture", counted_capture)
        for _ in range(CAPTURING_CALLS if machine.target.card else 1):
            run()
    if machine.target.card and not captures:
        raise ArgumentError("no graph was captured")


class Planned(NamedTuple):
    before: list[Launch]  # the timed call, as a backward's forward is
    ours: list[Launch]
    cost: dict[str, int]  # of the timed call, PyTorch's kernels included


def planned(case: Case, work: Workload, function: Callable[..., Any], target: Target) -> Planned:
    with switches(case.dtype == "tf32"):
        return planned_work(work, function, target)


def planned_work(work: Workload, function: Callable[..., Any], target: Target) -> Planned:
    with counted(target) as kernels, tritonops.record() as launches:
        run = work.step(function, values=False)
        if work.prepares:
            run()
        before, kernels[:] = len(launches), []
        run()
    cost = {"launches": len(kernels), "moved": sum(kernel.bytes for kernel in kernels)}
    return Planned(launches[:before], launches[before:], cost)


def count(case: Case, machine: Machine, with_gates: bool) -> Iterator[Row]:
    work = case.workload("cpu", values=False)
    found = planned(case, work, work.ours, machine.target)
    pending = found.ours
    row = _counts(case, work, pending, machine) | found.cost
    if work.theirs:
        row["counted"] = {EAGER: planned(case, work, work.theirs, machine.target).cost} | work.counted
    yield row
    if with_gates and pending and not work.is_deep:
        yield row | {"gates": gate_figures(pending, machine.target)}


def gate_figures(pending: Sequence[Launch], target: Target) -> dict[str, float]:
    """Compile the main kernel among these launches, and read its figures."""
    main = max(pending, key=lambda each: (each._plan.issued_flops, each._plan.flops, each._plan.bytes))
    launch = compiled(main, target)
    figures = {"shared KiB": gates.builds(launch).figure, "programs per SM": gates.fills_the_chip(launch).figure}
    if launch._plan.issued_flops:
        figures["waste"] = gates.little_waste(launch).figure
    if target.backend == "cuda":
        figures |= {"registers": sass.resources(launch.kernel)["REG"], "spilled": gates.no_spills(launch).figure}
        if not launch._plan.issued_flops:
            figures["wide share"] = gates.wide_accesses(launch).figure
        elif target.capability == 90 and gates.tensor_cores(launch):
            figures["issue load"] = gates.issue_load(launch).figure
    return figures


def compile_cases(cases: Sequence[Case], target: Target, jobs: int, tune: bool = False) -> Iterator[int]:
    """Compile the cases' kernels, and yield how many. A case that fails here will fail again, and say why."""
    pending: list[Launch] = []
    for case in cases:
        listing = tuner.planning_by(tuner.launch_candidates) if tune else contextlib.nullcontext()
        with contextlib.suppress(Exception), listing, never_to_cudnn():
            work = case.workload("cpu", values=False)
            found = planned(case, work, work.ours, target)
            pending += found.before + found.ours
    yield compile_planned(target, pending, jobs)
