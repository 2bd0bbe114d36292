"""A whole run: the machine first, then batches of cases in their order, each row written as it comes."""

from __future__ import annotations

import functools
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from tritonops.bench import measuring, tables
from tritonops.bench.cases import Case
from tritonops.bench.isolation import OUT_OF_TIME, Outcome, Task, Workers
from tritonops.bench.machine import REFERENCE_CEILINGS, REHEARSAL, TIMED, UNTIMED, Machine, measure_machine
from tritonops.bench.results import Results, Row, key_of, title_of
from tritonops.errors import ArgumentError
from tritonops.offline.ahead import cores
from tritonops.onnx_import.errors import printable
from tritonops.runtime.targets import named_target

_BATCH = 120  # cases that are compiled together, and then timed
_COMPILE_SECONDS = 1800  # after which the compiling of a batch is taken to hang


class Options(NamedTuple):
    out: Path | None = None
    rehearse: bool = False
    target: str = "sm_90"  # what to plan for without a GPU
    gates: bool = True  # without a GPU, compile each row's main kernel
    tune: bool = False
    resume: bool = False
    seconds: float = math.inf
    jobs: int | None = None  # processes that compile; 0 keeps everything in this one


def progress(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def run(waves: Sequence[Sequence[Case]], options: Options) -> Results:
    """Run the waves. Each is finished before the next is compiled, so that running out of time loses the last."""
    jobs = cores() if options.jobs is None else options.jobs
    is_measured = options.rehearse or torch.cuda.is_available()
    # One process measures, with nothing else running. Without a GPU, several count and compile.
    with Workers(min(jobs, 1 if is_measured else 8)) as workers, Workers(min(jobs, 1)) as planner:
        return _Run(options, jobs, workers, planner).of(waves)


class _Run:
    def __init__(self, options: Options, jobs: int, workers: Workers, planner: Workers) -> None:
        self.options, self.jobs, self.workers, self.planner = options, jobs, workers, planner
        self.began = time.monotonic()
        self.deadline = self.began + options.seconds
        self.machine = self._machine()

    def _machine(self) -> Machine:
        stand_in = named_target("--target", self.options.target)
        if not self.options.rehearse and not torch.cuda.is_available():
            return Machine(UNTIMED, stand_in, REFERENCE_CEILINGS)
        arguments = (REHEARSAL, stand_in) if self.options.rehearse else (TIMED, None)
        (outcome,) = self.workers.run([Task(functools.partial(measure_machine, *arguments), 120)])
        if outcome.failure:
            raise ArgumentError(f"cannot measure the GPU's ceilings: {outcome.failure}")
        return outcome.value

    def of(self, waves: Sequence[Sequence[Case]]) -> Results:
        results = _start(self.machine, self.options)
        self.machine = self.machine._replace(ceilings=results.machine["ceilings"])  # a resumed file keeps its own
        progress(tables.headline(results))
        waves = [[case for case in wave if not _is_done(case, results)] for wave in waves]
        total, done = sum(map(len, waves)), 0
        for batch in (wave[start : start + _BATCH] for wave in waves for start in range(0, len(wave), _BATCH)):
            if self.machine.kind == TIMED or (self.machine.kind == REHEARSAL and not done):
                self._compile(batch if self.machine.kind == TIMED else batch[:1])  # the interpreter needs none
            for outcome in self.workers.run(list(map(self._task, batch)), self.deadline):
                row = _row(batch[outcome.number], outcome)
                known = results.rows.get(key_of(row), {})
                if outcome.failure == OUT_OF_TIME and len(row.get("times", ())) <= len(known.get("times", ())):
                    continue  # An unfinished row is kept only if it adds a time.
                results.add(row)
                if self.options.out:
                    results.write(self.options.out)
                done += outcome.failure != OUT_OF_TIME
                progress(f"[{done}/{total}{self._elapsed()}] {title_of(row)}: {tables.verdict(row, results.kind)}")
        if done < total:
            progress(f"The time is up, with {total - done} rows left. --resume goes on from here.")
        return results

    def _elapsed(self) -> str:
        return f", at {time.monotonic() - self.began:.0f} s" if self.machine.kind == TIMED else ""

    def _compile(self, cases: Sequence[Case]) -> None:
        if not self.jobs or time.monotonic() >= self.deadline:
            return
        progress(f"Compiling for the next {len(cases)} rows in {self.jobs} processes{self._elapsed()}.")
        steps = functools.partial(measuring.compile_cases, cases, self.machine.target, self.jobs, self.options.tune)
        for outcome in self.planner.run([Task(steps, _COMPILE_SECONDS)], self.deadline):
            if outcome.failure:
                progress(f"Compiling ahead has stopped: {outcome.failure}")

    def _task(self, case: Case) -> Task:
        if self.machine.kind == UNTIMED:
            return Task(functools.partial(measuring.count, case, self.machine, self.options.gates))
        is_limited = self.machine.kind == TIMED and not self.options.tune
        steps = functools.partial(measuring.measure, case, self.machine, self.options.tune)
        return Task(steps, case.seconds if is_limited else math.inf)


def _start(machine: Machine, options: Options) -> Results:
    results = Results(machine.describe())
    if options.out is None:
        return results
    if options.resume and options.out.exists():
        earlier = Results.read(options.out)
        for field in ("kind", "card", "target", "versions"):
            if earlier.machine.get(field) != results.machine[field]:
                found = f"its {field} is {earlier.machine.get(field)}, not {results.machine[field]}"
                raise ArgumentError(f"cannot resume {str(options.out)!r}: {found}")
        return earlier
    make_way_for(options.out)
    results.write(options.out)
    return results


def make_way_for(path: Path) -> None:
    """Make the folder of a file of results, and move aside the timings that the file holds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if _holds_timings(path):
        progress(f"The earlier timings are now in {path.replace(path.with_suffix(f'.previous{path.suffix}'))}.")


def _holds_timings(path: Path) -> bool:
    try:
        return Results.read(path).kind == TIMED
    except (ArgumentError, FileNotFoundError):
        return False


def _is_done(case: Case, results: Results) -> bool:
    row = results.rows.get(key_of(case.label))
    if row is None or "failure" in row:
        return False
    return results.kind == UNTIMED or all(rival in row["times"] for rival in case.rivals)


def _row(case: Case, outcome: Outcome) -> Row:
    row = case.label | (outcome.value or {})
    running = row.pop("running", None)
    if outcome.failure and outcome.failure != OUT_OF_TIME:
        row["failure"] = f"{running}: {outcome.failure}" if running else outcome.failure
    return row
