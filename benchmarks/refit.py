"""`python -m benchmarks.refit FILE`: the time model's error on a file of timings, and the constants that fit them best.

It plans the file's dense convolutions again, so the file must come from this source, without tuning. No GPU is needed.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.suites import convolution
from tritonops.bench import measuring
from tritonops.bench.cases import OURS, Case
from tritonops.bench.machine import TIMED
from tritonops.bench.results import Results, key_of
from tritonops.kernels.gemm import tiling, time_model
from tritonops.kernels.gemm.time_model import Rates
from tritonops.kernels.gemm.tuner import forget_plans
from tritonops.runtime import Plan, Target
from tritonops.runtime.targets import TARGETS

# The others only set the unit, or concern kernels that are not fitted here.
_FITTED = tuple(name for name in Rates._fields if name not in ("clock", "plain_multiply_adds"))
_PULL = 0.02  # towards the present constants, so that one which the timings say little about stays where it is


class Planned(NamedTuple):
    """A row's launches, and what the estimate of its GEMM is made from."""

    target: Target
    plans: list[Plan]
    gemm: tuple[Any, ...]

    @classmethod
    def of(cls, case: Case, target: Target) -> Planned | None:
        """Plan a case, or return None if it has no GEMM."""
        forget_plans()
        work = case.workload("cpu", values=False)
        with mock.patch.object(tiling, "choose", wraps=tiling.choose) as choose:
            plans = [launch._plan for launch in measuring.planned(case, work, work.ours, target).ours]
        if not any(plan.cycles for plan in plans):
            return None
        arithmetic, _, size = choose.call_args.args  # the timed pass is planned last
        config = tiling.choose(*choose.call_args.args)
        return cls(target, plans, (arithmetic, config, size, tiling.programs_together(arithmetic, config)))

    def microseconds(self, rates: Rates) -> float:
        with mock.patch.object(time_model, "RATES", rates):
            cycles = time_model.gemm_cycles(*self.gemm)
            plans = [dataclasses.replace(plan, cycles=cycles) if plan.cycles else plan for plan in self.plans]
            return 1e6 * sum(time_model.estimated_seconds(plan, self.target) for plan in plans)


def errors(rows: list[tuple[Planned, float]], rates: Rates) -> list[float]:
    """Return the logarithm of each estimate over its measured time."""
    return [math.log(planned.microseconds(rates) / measured) for planned, measured in rows]


def fit(rows: list[tuple[Planned, float]]) -> Rates:
    """Fit the constants by least squares of `errors`, scaling one at a time in ever smaller steps."""
    start = best = time_model.RATES

    def loss(rates: Rates) -> float:
        moves = sum(math.log(new / old) ** 2 for new, old in zip(rates, start, strict=True))
        return sum(error**2 for error in errors(rows, rates)) + _PULL * moves

    for step in (1.5, 1.2, 1.2, 1.1, 1.1, 1.03, 1.03):
        for name in _FITTED:
            best = min((best._replace(**{name: getattr(best, name) * by}) for by in (1, step, 1 / step)), key=loss)
    return best


def main(path: str) -> None:
    results = Results.read(Path(path))
    times = {key: row["times"][OURS]["device"] for key, row in results.rows.items() if OURS in row.get("times", {})}
    cases = [case for case in convolution(toy=False) if key_of(case.label) in times and results.kind == TIMED]
    if not cases or results.machine["target"] not in TARGETS:
        sys.exit(f"error: {path} has no convolution that was timed on one of {', '.join(TARGETS)}")
    target = dataclasses.replace(TARGETS[results.machine["target"]], multiprocessors=results.machine["multiprocessors"])
    rows = [(planned, times[key_of(case.label)]) for case in cases if (planned := Planned.of(case, target))]
    for title, rates in (("present", time_model.RATES), ("refitted", fit(rows))):
        sizes = [math.expm1(abs(error)) for error in errors(rows, rates)]
        print(f"The {title} model is off by {statistics.median(sizes):.0%} in the median of {len(rows)} rows,", end=" ")
        print(f"and by {max(sizes):.0%} at most:", *(f"{name}={getattr(rates, name):.4g}" for name in _FITTED))


if __name__ == "__main__":
    main(*sys.argv[1:])
