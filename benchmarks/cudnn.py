"""Time our convolutions beside cuDNN's on a GPU, in bfloat16. Each result is written to the file as it comes.

python -m benchmarks.cudnn               the ResNet-50 rows of shapes.csv
python -m benchmarks.cudnn ""            every row
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton

import tritonops
from benchmarks.shapes import PASSES, Row, load_rows

FORMAT_VERSION = 1
DTYPE = torch.bfloat16
TOLERANCE = 2**-6  # of the largest magnitude: two roundings to bfloat16, and cuDNN's own

Run = Callable[[], torch.Tensor]


class Timing(NamedTuple):
    """Microseconds for one call."""

    device: float  # the median
    spread: float  # between the quartiles
    wall: float  # of calls made back to back from Python


def time_on_gpu(run: Run, repeats: int = 20) -> Timing:
    flush = torch.empty(256 * 2**20, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, stop in events:
        # This empties L2, and keeps the GPU busy until the host has queued the whole call, so no host time is counted.
        for _ in range(8):
            flush.zero_()
        start.record()
        run()
        stop.record()
    torch.cuda.synchronize()
    low, median, high = statistics.quantiles([start.elapsed_time(stop) * 1e3 for start, stop in events], n=4)
    began = time.perf_counter()
    for _ in range(repeats):
        run()
    torch.cuda.synchronize()
    return Timing(median, high - low, (time.perf_counter() - began) / repeats * 1e6)


def measure(row: Row, which: str, channels_last: bool, device: str, timer: Callable[[Run], Timing]) -> dict[str, Any]:
    """One pass of one row. Wrong values are reported, and not timed."""
    tensors = [tensor.normal_() for tensor in row.tensors(DTYPE, channels_last, device)]
    ours, theirs = row.prepare(tritonops, which, tensors), row.prepare(F, which, tensors)
    result: dict[str, Any] = {"row": row.name, "pass": which, "channels_last": channels_last}
    expected = theirs().float()
    error = ((ours().float() - expected).abs().max() / expected.abs().max()).item()
    if not error <= TOLERANCE:
        return result | {"failure": f"differs from PyTorch by {error:.2g} of the largest value"}
    return result | {"ours": timer(ours)._asdict(), "cudnn": timer(theirs)._asdict()}


def ratio(result: dict[str, Any]) -> float:
    return result["cudnn"]["device"] / result["ours"]["device"]


def compare(rows: list[Row], path: Path, header: dict[str, Any], device: str, timer: Callable[[Run], Timing]) -> bool:
    """Write one JSON object on each line: `header`, then the results. Returns whether all values were right."""
    right = True
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        print(json.dumps({"format": FORMAT_VERSION, **header}), file=file, flush=True)
        for channels_last, layout in ((True, "channels-last"), (False, "channels-first")):
            ratios = []
            for row, which in ((row, which) for row in rows for which in PASSES):
                result = measure(row, which, channels_last, device, timer)
                print(json.dumps(result), file=file, flush=True)
                line = result.get("failure")
                if line is None:
                    ratios.append(ratio(result))
                    times = result["ours"]["device"], result["cudnn"]["device"]
                    line = f"ours {times[0]:8.1f} µs   cuDNN {times[1]:8.1f} µs   ratio {ratios[-1]:.2f}"
                right &= "failure" not in result
                print(f"{row.name:52} {which} {layout:15} {line}", flush=True)
            if ratios:
                print(f"{layout}: cuDNN's time over ours, geometric mean: {statistics.geometric_mean(ratios):.2f}\n")
    return right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("match", nargs="?", default="resnet50", help="a family, or part of a row's name")
    parser.add_argument("--out", type=Path, default=Path("results/cudnn.jsonl"))
    options = parser.parse_args()
    rows = load_rows(options.match)
    if not rows:
        parser.error(f"no row of shapes.csv matches {options.match!r}")
    if not torch.cuda.is_available():
        parser.error("there is no GPU to time; `python -m benchmarks.gates` shows what can be known without one")
    torch.backends.cudnn.benchmark = True
    versions = {"torch": torch.__version__, "triton": triton.__version__, "cudnn": torch.backends.cudnn.version()}
    header = {"card": torch.cuda.get_device_name(), "dtype": str(DTYPE), **versions}
    return not compare(rows, options.out, header, "cuda", time_on_gpu)


if __name__ == "__main__":
    sys.exit(main())
