"""`make gpu` and `make gpu-full`: stages in order of importance, each a process of its own.

This process imports neither PyTorch nor Triton, so it outlives whatever happens to a stage.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.stages import RESNET18, Stage, stages_for

ROOT = Path(__file__).parent.parent
PASSED, FAILED, NOT_REACHED = "passed", "FAILED", "not reached"

_SECONDS = 450  # with the grace below, under eight minutes
_MARGIN = 14  # seconds that a stage needs to start, before its own clock runs, and to sum up
_GRACE = 8  # seconds that it gets after an interrupt
_WORKER_BYTES = 3 * 2**30  # for a process of tests, on the GPU and on the host
_PROBE = """
import json, torch, triton
from tritonops.offline.ahead import cores
card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
free = torch.cuda.mem_get_info()[0] if card else 0
print(json.dumps([card, f"torch {torch.__version__}, Triton {triton.__version__}", free, cores()]))
"""


class Verdict(NamedTuple):
    state: str
    remark: str
    lines: Sequence[str] = ()  # of the stage's output, which say why


def results_folder() -> Path:
    return Path(os.environ.get("OUT") or "results")


def run_stage(stage: Stage, seconds: float, log: Path) -> Verdict:
    """Run one stage, and copy its output to the log and to the terminal as it comes."""
    stops_itself = stage.arguments[-1] == "--seconds"
    command = [sys.executable, "-u", *stage.arguments, *[f"{max(seconds - _MARGIN, 0):.0f}"] * stops_itself]
    began, output = time.monotonic(), ""
    with log.open("a") as sink, log.open(errors="replace") as source:
        source.seek(0, os.SEEK_END)
        print(f"\n== {stage.name}: {' '.join(command[2:])}", file=sink, flush=True)
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | dict(stage.environment),
            stdout=sink,
            stderr=sink,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
        )
        try:
            while process.poll() is None and time.monotonic() < began + seconds:
                time.sleep(0.2)
                output += _echoed(source.read())
        finally:
            was_stopped = process.poll() is None
            _stop(process)
        output += _echoed(source.read())
    failures = re.findall(r"^(?:FAILED|ERROR) .*", output, re.MULTILINE)
    endings = re.findall(r"^(?:.*\d+ (?:checks )?(?:passed|failed)|The time (?:is|was) up|error: ).*", output, re.M)
    remark = f"{time.monotonic() - began:.0f} s"
    if process.returncode < 0 and not was_stopped:
        hint = ", as when memory runs out" * (process.returncode == -signal.SIGKILL)
        return Verdict(
            FAILED, f"killed by {signal.Signals(-process.returncode).name} after {remark}{hint}", failures[:6]
        )
    if failures or (process.returncode and not was_stopped):
        return Verdict(FAILED, remark, failures[:6] + endings[-2:] or output.strip().splitlines()[-1:])
    if was_stopped or any(line.startswith("The time") for line in endings):
        return Verdict(NOT_REACHED, f"the time ran out after {remark}", endings[-2:])
    return Verdict(PASSED, remark, endings[-1:])


def _echoed(text: str) -> str:
    print(text, end="", flush=True)
    return text


def _stop(process: subprocess.Popen[bytes]) -> None:
    """End a stage. An interrupt comes first, since on that pytest still prints what has failed."""
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _is_installed(need: str) -> bool:
    if need != RESNET18:
        return importlib.util.find_spec(need) is not None
    if not _is_installed("huggingface_hub"):
        return False
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(need, "model.safetensors"), str)


def run_stages(stages: Sequence[Stage], folder: Path, seconds: float, heading: str) -> bool:
    """Run the stages in turn and sum them up. Returns whether none has failed, and every essential one has passed."""
    deadline, log, verdicts = time.monotonic() + seconds, folder / "gpu.log", []
    folder.mkdir(parents=True, exist_ok=True)
    for stage in stages:
        left = deadline - time.monotonic()
        if missing := [need for need in stage.needs if not _is_installed(need)]:
            verdict = Verdict(NOT_REACHED, f"it needs {', '.join(missing)}")
        else:
            verdict = run_stage(stage, left, log) if left > _MARGIN else Verdict(NOT_REACHED, "no time was left")
        verdicts.append((stage, verdict))
    lines, errors = _closing_list(verdicts)
    lines = ["", f"== Summary: {heading}", *lines, f"The log and the results are in {folder}.", *errors, ""]
    with log.open("a") as sink:
        sink.write(_echoed("\n".join(lines)))
    return not errors


def _closing_list(verdicts: Sequence[tuple[Stage, Verdict]]) -> tuple[list[str], list[str]]:
    """Return the list, and the reasons to exit with an error."""
    lines = []
    for stage, verdict in verdicts:
        lines += [f"{verdict.state:<12}{stage.name} ({verdict.remark})", *(f"{'':<16}{e[:240]}" for e in verdict.lines)]
    left = [stage for stage, verdict in verdicts if verdict.state == NOT_REACHED]
    lines += [f"To go on: make gpu STAGES='{' '.join(stage.name for stage in left)}'"] * bool(left)
    errors = [f"error: failed: {stage.name}" for stage, verdict in verdicts if verdict.state == FAILED]
    return lines, errors + [f"error: essential, and not reached: {stage.name}" for stage in left if stage.is_essential]


def main(arguments: Sequence[str] | None = None) -> int:
    names = [stage.name for stage in stages_for(ROOT, 1, full=True)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"only these, in the order given, of {', '.join(names)}")
    parser.add_argument("--full", action="store_true", help="every benchmark and test, however long they take")
    parser.add_argument("--seconds", type=float, help="stop after about this long")
    parser.add_argument("--rehearse", action="store_true", help="go through the motions at toy sizes, without a GPU")
    options, began = parser.parse_args(arguments), time.monotonic()
    known = [stage.name for stage in stages_for(ROOT, 1, options.rehearse, full=True)]
    if unknown := [name for name in options.stages if name not in known]:
        parser.error(f"no stage{' of a rehearsal' * options.rehearse} is named {unknown[0]!r}: {', '.join(known)}")
    card, versions, free, cores = json.loads(
        subprocess.check_output([sys.executable, "-c", _PROBE], cwd=ROOT).splitlines()[-1]
    )
    if not (card or options.rehearse):
        sys.exit("error: PyTorch sees no GPU. `python -m benchmarks` shows what can be known without one.")
    room = min(free, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    workers = max(min(cores, room // _WORKER_BYTES), 1)
    folder = results_folder().resolve() / ("rehearsal" if options.rehearse else "")
    stages = {
        each.name: each for each in stages_for(folder, workers, options.rehearse, options.full or bool(options.stages))
    }
    seconds = (math.inf if options.full else _SECONDS) if options.seconds is None else options.seconds
    heading = f"{'a rehearsal' if options.rehearse else card}, {versions}"
    chosen = [stages[name] for name in options.stages or stages]
    return not run_stages(chosen, folder, seconds - (time.monotonic() - began), heading)


if __name__ == "__main__":
    sys.exit(main())
