"""`make gpu` and `make gpu-full`: stages in order of importance, each a process of its own with a limit on its time.

This process imports neither PyTorch nor Triton, so it outlives whatever happens to a stage.
"""

from __future__ import annotations

import argparse
import contextlib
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

ROOT = Path(__file__).parent.parent
PASSED, FAILED, UNFINISHED = "passed", "FAILED", "unfinished"

_QUICK_SECONDS = 440  # with the grace below and the report, under eight minutes
_MARGIN = 14  # seconds that a stage needs to start, before its own clock runs, and to sum up
_GRACE = 8  # seconds that it gets after an interrupt
_DEVICE_TESTS = (
    "tests/test_device.py",
    "tests/autograd/test_contract.py",
    "tests/kernels/test_conv.py",
    "tests/fusion",
)


class Stage(NamedTuple):
    name: str
    arguments: Sequence[str]  # of Python. A stage with "--seconds" last is told its time, and stops by itself.
    most: float = math.inf  # seconds
    leaves: float = 0  # seconds, for the stages after it
    environment: tuple[tuple[str, str], ...] = ()


def results_folder() -> Path:
    return Path(os.environ.get("OUT") or "results")


def _pytest(*arguments: str) -> list[str]:
    parallel = ["--numprocesses", "auto", "--maxprocesses", "14"]
    return ["-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider", *parallel, *arguments]


def quick_stages(folder: Path) -> list[Stage]:
    return [
        Stage("doctor", ["-m", "tritonops", "doctor", "--seconds"], most=100),
        Stage(
            "headline benchmarks",
            ["-m", "benchmarks", "--out", str(folder / "benchmarks.json"), "--seconds"],
            leaves=50,
        ),
        Stage("device tests", _pytest(*_DEVICE_TESTS)),
    ]


def full_stages(folder: Path) -> list[Stage]:
    def benchmarks(file: str, *arguments: str) -> list[str]:
        return ["-m", "benchmarks", *arguments, "--out", str(folder / file), "--resume", "--seconds"]

    tests = sorted(path.relative_to(ROOT) for path in ROOT.glob("tests/*") if path.name[0] not in "_.")
    files = [str(path) for path in tests if path.name.startswith("test_")]
    folders = [str(path) for path in tests if (ROOT / path).is_dir()]
    apart = (("TRITONOPS_CACHE_DIR", str(folder / "tuning")),)  # so that the other stages stay untuned
    return [
        Stage("doctor", ["-m", "tritonops", "doctor", "--seconds"]),
        Stage("headline benchmarks", benchmarks("benchmarks.json")),
        Stage("benchmarks in bf16", benchmarks("benchmarks.json", "all", "--dtype", "bf16")),
        Stage("tests/test_*", _pytest(*files)),
        *(Stage(name, _pytest(name)) for name in folders),
        Stage(
            "tuned benchmarks", benchmarks("tuned.json", "convolution", "--dtype", "bf16", "--tune"), environment=apart
        ),
        Stage("all benchmarks", benchmarks("benchmarks.json", "all")),
        Stage("slow tests of the kernels", _pytest("-m", "slow", "tests/kernels/test_conv.py", "tests/autograd")),
    ]


def run_stage(stage: Stage, seconds: float, log: Path) -> tuple[str, list[str]]:
    """Its state, and its lines of output. They go to the log and to the terminal as they come."""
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
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
        )
        try:
            while process.poll() is None and time.monotonic() < began + seconds:
                time.sleep(0.2)
                output += _echoed(source.read())
        finally:
            was_stopped = process.poll() is None
            _stop(process)
        output += _echoed(source.read())
    if re.search(r"^(FAILED|ERROR) ", output, re.MULTILINE) or (process.returncode and not was_stopped):
        return FAILED, output.splitlines()
    return UNFINISHED if was_stopped or re.search(
        r"^The time (is|was) up", output, re.MULTILINE
    ) else PASSED, output.splitlines()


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


def _passed_before(path: Path) -> list[str]:
    try:
        return list(json.loads(path.read_text())["passed"])
    except (OSError, ValueError, LookupError, TypeError):
        return []


def run_stages(stages: Sequence[Stage], folder: Path, seconds: float, resume: bool) -> bool:
    """Returns whether none failed. With `resume`, those that have passed are not run again."""
    deadline, log, record = time.monotonic() + seconds, folder / "gpu.log", folder / "stages.json"
    folder.mkdir(parents=True, exist_ok=True)
    passed = _passed_before(record) if resume else []
    if not resume:
        log.write_text("")
    summary, states = ["", "== Summary"], []
    for stage in stages:
        began = time.monotonic()
        allowed = min(stage.most, deadline - began - stage.leaves)
        if stage.name in passed or allowed <= 0:
            summary.append(f"{stage.name}: {'passed before' if stage.name in passed else 'no time was left'}")
            continue
        state, lines = run_stage(stage, allowed, log)
        states.append(state)
        passed += [stage.name] * (state == PASSED)
        record.write_text(json.dumps({"format": 1, "passed": passed}))
        failures = [line for line in lines if line.startswith(("FAILED ", "ERROR "))]
        endings = [line for line in lines if re.search(r"\d+ (checks )?(passed|failed)|^The time|^error: ", line)]
        summary.append(f"{stage.name}: {state} after {time.monotonic() - began:.0f} s")
        summary += [f"    {line[:200]}" for line in failures[:6] + endings[-2:]]
    results = folder / "benchmarks.json"
    if results.exists():
        plot = ["--plot", str(results.with_suffix(".png"))]
        run_stage(Stage("report", ["-m", "tritonops", "report", str(results), "--brief", *plot]), 20, log)
    with log.open("a") as sink:
        sink.write(_echoed("\n".join([*summary, f"The log and the results are in {folder}.", ""])))
    return FAILED not in states


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="everything, going on from where an earlier run stopped")
    parser.add_argument("--seconds", type=float, help="stop after about this long")
    options, began = parser.parse_args(), time.monotonic()
    if subprocess.run([sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]).returncode:
        sys.exit("error: PyTorch sees no GPU. `python -m benchmarks` shows what can be known without one.")
    folder = results_folder().resolve()
    stages, seconds = (full_stages(folder), math.inf) if options.full else (quick_stages(folder), _QUICK_SECONDS)
    return not run_stages(stages, folder, (options.seconds or seconds) - (time.monotonic() - began), options.full)


if __name__ == "__main__":
    sys.exit(main())
