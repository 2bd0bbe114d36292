"""`tritonops doctor`."""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Iterator
from typing import Annotated

import torch
import typer

from tritonops.bench import checkup
from tritonops.bench.checkup import Check
from tritonops.bench.isolation import OUT_OF_TIME, Outcome, Task, Workers
from tritonops.bench.machine import versions
from tritonops.bench.runner import progress
from tritonops.cli.display import say, show_table
from tritonops.errors import ArgumentError
from tritonops.offline.ahead import cores
from tritonops.runtime import Target, tuning_cache
from tritonops.runtime.targets import INTERPRETER, device_target, named_target

_WORKER_BYTES = 2**31  # on the GPU and on the host, with room to spare
_BATCH = 64  # checks that are compiled together, and then run


def doctor(
    match: Annotated[str, typer.Option(help="Only the checks whose name holds this, such as 'pool'.")] = "",
    device: Annotated[int, typer.Option(min=0, help="The GPU to check.")] = 0,
    target: Annotated[
        str | None, typer.Option(help="Without a GPU, interpret every tile of this chip, which takes minutes.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Stop after this long.", show_default=False)] = math.inf,
    jobs: Annotated[
        int | None, typer.Option(min=0, help="Processes: by default one a core. 0 keeps to this one.")
    ] = None,
) -> None:
    """Show versions and devices, and check every kernel variant against the PyTorch path in float64."""
    deadline, chip = time.monotonic() + seconds, INTERPRETER if target is None else named_target("--target", target)
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        raise ArgumentError("with TRITON_INTERPRET set, the reference would run on the kernels too; unset it")
    say(", ".join(f"{name} {version}" for name, version in versions().items()))
    count, room = torch.cuda.device_count(), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if device >= max(count, 1):
        raise ArgumentError(f"--device {device}: PyTorch sees {count} GPUs")
    if count:
        show_table(("device", "card", "target", "multiprocessors", "MiB", "tuned plans"), map(_card, range(count)))
        chip, room = device_target(device), min(room, torch.cuda.mem_get_info(device)[0])
    else:
        say("PyTorch sees no GPU, so the kernels run in Triton's interpreter. No compiled code is checked.")
    checks = checkup.checks_for(chip, match)
    if not checks:
        raise ArgumentError(f"no check matches {match!r}")
    jobs = cores() if jobs is None else jobs
    with Workers(min(jobs, max(room // _WORKER_BYTES, 1))) as workers:
        _sum_up(checks, chip, _outcomes(checks, chip, workers, jobs, deadline))


def _card(index: int) -> tuple[object, ...]:
    chip, memory = device_target(index), torch.cuda.get_device_properties(index).total_memory
    return chip.device, chip.card, chip.name, chip.multiprocessors, memory >> 20, len(tuning_cache.winners(chip))


def _outcomes(checks: list[Check], chip: Target, workers: Workers, jobs: int, deadline: float) -> Iterator[Outcome]:
    for start in range(0, len(checks), _BATCH):
        batch = checks[start : start + _BATCH]
        if chip.card:
            list(workers.run([Task(functools.partial(checkup.compile_checks, batch, chip, max(jobs, 1)))], deadline))
        tasks = [Task(functools.partial(checkup.examine, each, chip), 120 if chip.card else math.inf) for each in batch]
        yield from (outcome._replace(number=start + outcome.number) for outcome in workers.run(tasks, deadline))


def _sum_up(checks: list[Check], chip: Target, outcomes: Iterator[Outcome]) -> None:
    passed, failures, kernels = 0, [], set()
    for number, finding, failure in outcomes:
        if failure == OUT_OF_TIME:
            continue
        if failure is None and not finding.error <= finding.allowed:
            failure = f"the error is {finding.error:.2g}, and {finding.allowed:g} is allowed"
        if failure is None:
            passed += 1
            kernels.update(finding.kernels)
        else:
            launched = dict.fromkeys(checkup.plan_text(each._plan) for each in checkup.planned(checks[number], chip)[0])
            failures.append(f"FAILED {checks[number]}: {failure}. It launches {', '.join(launched)}.")
        verdict = f"FAILED: {failure}" if failure else f"error {finding.error:.1e}"
        progress(f"[{number + 1}/{len(checks)}] {checks[number]}: {verdict}")
    for line in failures:
        say(line, "red")
    where = f"on {chip.card}" if chip.card else "in the interpreter, not on a GPU"
    say(f"{passed} of {len(checks)} checks passed {where}, over {len(kernels)} kernels and tiles.", "bold")
    if left := len(checks) - passed - len(failures):
        say(f"The time was up with {left} checks left.")
    if failures:
        raise ArgumentError(f"{len(failures)} checks failed. TRITONOPS_PORTABLE=1 avoids the TMA kernels")
    if not passed:
        raise ArgumentError("nothing was checked; give it more --seconds")
