"""What a run is made on, and the ceilings that its floors come from."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import tritonops
from tritonops.bench.cases import switches
from tritonops.offline import gates
from tritonops.runtime import Target, tuning_cache
from tritonops.runtime.accuracy import DTYPES
from tritonops.runtime.targets import device_target
from tritonops.runtime.timing import Stopwatch

TIMED, UNTIMED, REHEARSAL = "timed", "not timed", "rehearsal"

# Bytes and operations a second. Those of tf32 and fp32 are the data sheet's shares of the measured bf16 rate.
REFERENCE_CEILINGS = {
    "copy": gates.PEAK_BYTES,
    "bf16": gates.PEAK_FLOPS,
    "fp16": gates.PEAK_FLOPS,
    "tf32": gates.PEAK_FLOPS / 2,
    "fp32": gates.PEAK_FLOPS / 15,
}


class Machine(NamedTuple):
    kind: str  # TIMED, UNTIMED or REHEARSAL
    target: Target
    ceilings: dict[str, float]

    def floor(self, dtype: str, flops: int, bytes: int) -> float:
        """Return the least microseconds that this machine's ceilings allow for the work."""
        return 1e6 * max(flops / self.ceilings[dtype], bytes / self.ceilings["copy"])

    def describe(self) -> dict[str, Any]:
        chip = {"card": self.target.card or None, "target": self.target.name}
        counts = {"multiprocessors": self.target.multiprocessors, "tuned plans": len(tuning_cache.winners(self.target))}
        return {"kind": self.kind, **chip, **counts, "versions": versions(), "ceilings": self.ceilings}


def versions() -> dict[str, Any]:
    found = {
        "tritonops": tritonops.__version__,
        "torch": str(torch.__version__),
        "triton": tuning_cache.TRITON_VERSION,
        "CUDA": torch.version.cuda,
        "ROCm": torch.version.hip,
        "cuDNN": torch.backends.cudnn.version() if torch.cuda.is_available() else None,
        "Python": platform.python_version(),
    }
    return {name: version for name, version in found.items() if version}


def measure_machine(kind: str, target: Target | None) -> Iterator[Machine]:
    """Measure the ceilings of `target`, or else of the first GPU, as a worker's task."""
    target = target or device_target(0)
    side, copied = (8192, 2**29) if target.card else (32, 2**12)
    watch = Stopwatch(target.device)
    source = torch.randint(255, (copied,), dtype=torch.uint8, device=target.device)
    copy = torch.empty_like(source).copy_

    def rate(work: int, run: Any) -> float:
        run()
        return work / watch.device_time(run) * 1e6

    ceilings = {"copy": rate(2 * copied, lambda: copy(source))}
    for name in ("bf16", "fp16", "tf32", "fp32"):
        a, b = torch.randn(2, side, side, dtype=DTYPES[name], device=target.device)
        with switches(tf32=name == "tf32"):
            ceilings[name] = rate(2 * side**3, lambda a=a, b=b: a @ b)
    yield Machine(kind, target, ceilings)
