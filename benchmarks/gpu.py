"""`make gpu` and `make gpu-full`: stages in order of importance, each a process of its own, going on from the last run.

This process imports neither PyTorch nor Triton, so it outlives whatever happens to a stage.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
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
from typing import Any, NamedTuple

from benchmarks.stages import RESNET18, Stage, stages_for

ROOT = Path(__file__).parent.parent
PASSED, FAILED, NOT_REACHED = "passed", "FAILED", "not reached"

_SECONDS = 450  # with the grace below and the report, under eight minutes
_MARGIN = 14  # seconds that a stage needs to start, before its own clock runs, and to sum up
_GRACE = 8  # seconds that it gets after an interrupt
_WORKER_BYTES = 3 * 2**30  # for a process of tests, on the GPU and on the host
_PROBE = """
import json, torch, triton
card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
free = torch.cuda.mem_get_info()[0] if card else 0
print(json.dumps({"card": card, "torch": torch.__version__, "triton": triton.__version__, "free": free}))
"""


class Verdict(NamedTuple):
    state: str
    remark: str
    lines: Sequence[str] = ()  # of the stage's output, which say why


def results_folder() -> Path:
    return Path(os.environ.get("OUT") or "results")


def run_stage(stage: Stage, seconds: float, log: Path) -> Verdict:
    """Its output goes to the log and to the terminal as it comes."""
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
    remark = f"{time.monotonic() - began:.0f} s" + f" of a budget of {stage.budget:.0f}" * bool(stage.budget)
    if failures or (process.returncode and not was_stopped):
        return Verdict(FAILED, remark, failures[:6] + endings[-2:] or output.strip().splitlines()[-1:])
    if was_stopped or any(line.startswith("The time") for line in endings):
        return Verdict(NOT_REACHED, f"the time ran out after {remark}", endings[-2:])
    return Verdict(PASSED, remark, endings[-1:])


def _echoed(text: str) -> str:
    print(text, end="", flush=True)
    return text


def _stop(process: subprocess.Popen[bytes]) -> None:
    """An interrupt first, on which pytest still prints what has failed."""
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


def _source_digest() -> str:
    folders = (ROOT / name for name in ("tritonops", "autograd", "onnx_import", "benchmarks", "tests"))
    files = sorted({path.resolve() for folder in folders for path in folder.rglob("*.py")})
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


def _earlier_states(folder: Path, setup: dict[str, Any], fresh: bool) -> dict[str, str]:
    """What has passed says nothing of other code, another card or other versions, so then the run starts afresh."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads((folder / "stages.json").read_text())
        if record["setup"] == setup and not fresh:
            return dict(record["states"])
    for name in ("stages.json", "passed-tests.txt"):
        (folder / name).unlink(missing_ok=True)
    for path in (folder / name for name in ("benchmarks.json", "tuned.json", "gpu.log")):
        if path.exists():
            path.replace(path.with_suffix(f".previous{path.suffix}"))
    return {}


def run_stages(
    stages: Sequence[Stage], folder: Path, seconds: float, setup: dict[str, Any], fresh: bool = False
) -> bool:
    """Returns whether none has failed, in this run or one that it goes on from, and every essential one has passed."""
    deadline, log, verdicts = time.monotonic() + seconds, folder / "gpu.log", []
    folder.mkdir(parents=True, exist_ok=True)
    states = _earlier_states(folder, setup, fresh)
    for stage in stages:
        before, left = states.get(stage.name), deadline - time.monotonic()
        if before == PASSED:
            verdict = Verdict(PASSED, "in an earlier run")
        elif missing := [need for need in stage.needs if not _is_installed(need)]:
            verdict = Verdict(NOT_REACHED, f"it needs {', '.join(missing)}")
        else:
            verdict = run_stage(stage, left, log) if left > _MARGIN else Verdict(NOT_REACHED, "no time was left")
        if before == FAILED and verdict.state == NOT_REACHED:
            verdict = Verdict(FAILED, f"in an earlier run; now {verdict.remark}")
        states[stage.name] = verdict.state
        (folder / "stages.json").write_text(json.dumps({"format": 2, "setup": setup, "states": states}, indent=1))
        verdicts.append((stage, verdict))
    if (results := folder / "benchmarks.json").exists():
        plot = ["--plot", str(results.with_suffix(".png"))] * _is_installed("matplotlib")
        run_stage(Stage("report", ["-m", "tritonops", "report", str(results), "--brief", *plot]), 20, log)
    lines, errors = _closing_list(verdicts)
    with log.open("a") as sink:
        sink.write(_echoed("\n".join(["", *lines, f"The log and the results are in {folder}.", *errors, ""])))
    return not errors


def _closing_list(verdicts: Sequence[tuple[Stage, Verdict]]) -> tuple[list[str], list[str]]:
    """The list, and the reasons to exit with an error."""
    lines = ["== Summary"]
    for stage, verdict in verdicts:
        lines += [f"{verdict.state:<12}{stage.name} ({verdict.remark})", *(f"{'':<16}{e[:240]}" for e in verdict.lines)]
    left = [stage for stage, verdict in verdicts if verdict.state == NOT_REACHED]
    lines += [f"{len(left)} of {len(verdicts)} stages are left. The same command goes on from here."] * bool(left)
    errors = [f"error: failed: {stage.name}" for stage, verdict in verdicts if verdict.state == FAILED]
    return lines, errors + [f"error: essential, and not reached: {stage.name}" for stage in left if stage.is_essential]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="every benchmark and test, however long they take")
    parser.add_argument("--essential", action="store_true", help="only ResNet-50's values and its times beside eager")
    parser.add_argument("--seconds", type=float, help="stop after about this long")
    parser.add_argument("--fresh", action="store_true", help="start again from the first stage")
    parser.add_argument("--rehearse", action="store_true", help="go through the motions at toy sizes, without a GPU")
    options, began = parser.parse_args(arguments), time.monotonic()
    setup = json.loads(subprocess.check_output([sys.executable, "-c", _PROBE]).splitlines()[-1])
    if not (setup["card"] or options.rehearse):
        sys.exit("error: PyTorch sees no GPU. `python -m benchmarks` shows what can be known without one.")
    room = min(setup.pop("free"), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    workers = max(min(len(os.sched_getaffinity(0)), room // _WORKER_BYTES), 1)
    folder = results_folder().resolve() / ("rehearsal" if options.rehearse else "")
    stages = stages_for(folder, workers, options.rehearse, options.full)
    stages = [stage for stage in stages if stage.is_essential or not options.essential]
    seconds = (math.inf if options.full else _SECONDS) if options.seconds is None else options.seconds
    switches = {name: value for name, value in os.environ.items() if name.startswith("TRITONOPS_")}
    setup |= switches | {"source": _source_digest()}
    return not run_stages(stages, folder, seconds - (time.monotonic() - began), setup, options.fresh)


if __name__ == "__main__":
    sys.exit(main())
