"""`python -m benchmarks.budget`: what compiling costs the stages of `make gpu`, for sm_90. No GPU is needed.

It counts the kernels that each stage adds to the earlier ones, and times the compiling of a sample in an empty cache.
"""

from __future__ import annotations

import os
import random
import tempfile
from collections.abc import Iterator

from benchmarks.suites import headline
from tritonops.bench import checkup, measuring
from tritonops.offline import ahead
from tritonops.runtime import Launch
from tritonops.runtime.targets import TARGETS

_SAMPLE = 16
_TARGET = TARGETS["sm_90"]


def _launches() -> Iterator[tuple[str, list[Launch]]]:
    for name, wave in headline().items():
        works = ((case, case.workload("cpu", values=False)) for case in wave)
        found = [measuring.planned(case, work, work.ours, _TARGET) for case, work in works]
        yield name, [launch for each in found for launch in each.before + each.ours]
    yield "doctor", [launch for check in checkup.checks_for(_TARGET) for launch in checkup.planned(check, _TARGET)[0]]


def main() -> None:
    seen: set[str] = set()
    for name, launches in _launches():
        with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
            jobs = ahead.missing_kernels(_TARGET, [(each._plan, each._operands) for each in launches])
            jobs = [job for job in jobs if job.key not in seen]
            seen |= {job.key for job in jobs}
            sample, began = random.Random(0).sample(jobs, min(len(jobs), _SAMPLE)), sum(os.times()[:4])
            for job in sample:
                job.compile()
            each = (sum(os.times()[:4]) - began) / max(len(sample), 1)
        print(f"{name}: {len(jobs)} kernels of {each:.1f} s, so {len(jobs) * each / 16:.0f} s on 16 cores", flush=True)


if __name__ == "__main__":
    main()
