"""Host time of ResNet-50's whole step at batch 8, with the launches left out. Needs no GPU.

    python -m benchmarks.step_host_time

The unit is one empty autograd.Function's forward and backward in a long chain, which makes machines comparable.
"""

from __future__ import annotations

import io
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import nn
from torchvision.models import resnet50

import tritonops
from benchmarks.host_time import Empty

Step = Callable[[], object]
_CHAIN = 200


def _cast(value: Any) -> Any:
    return value.to(dtype=torch.bfloat16, memory_format=torch.channels_last)


def _images() -> torch.Tensor:
    return torch.zeros(8, 3, 224, 224)


def _imported() -> nn.Module:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(resnet50().eval(), (_images(),), file, dynamo=False, do_constant_folding=False)  # type: ignore[arg-type]
    return tritonops.onnx_import.load(file.getvalue())


def _training(model: nn.Module, x: torch.Tensor) -> Step:
    parameters, grad = list(model.parameters()), torch.zeros(8, 1000, dtype=torch.bfloat16)

    def step() -> None:
        for parameter in parameters:
            parameter.grad = None
        with torch.autocast("cpu", torch.bfloat16, enabled=x.dtype == torch.float32):
            y = model(x)
        y.backward(grad)

    return step


def _inference(model: nn.Module, x: torch.Tensor) -> Step:
    def step() -> None:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=x.dtype == torch.float32):
            model(x)

    model.eval()
    return step


ROWS: dict[str, Callable[[], Step]] = {
    "training, bf16 channels-last": lambda: _training(tritonops.optimize(_cast(resnet50())), _cast(_images())),
    "inference, bf16 channels-last": lambda: _inference(tritonops.optimize(_cast(resnet50())), _cast(_images())),
    "the same, imported from ONNX": lambda: _inference(_cast(_imported()), _cast(_images())),
    "training, float32 under autocast": lambda: _training(tritonops.optimize(resnet50()), _images()),
    "frozen inference under autocast": lambda: _inference(tritonops.optimize(resnet50(), freeze=True), _images()),
}


def _chain() -> None:
    y = x = torch.empty(8, requires_grad=True)
    for _ in range(_CHAIN):
        y = Empty.apply(y)
    y.backward(x)


def _seconds(step: Step) -> float:
    step()  # brings its code back into the caches
    start = time.thread_time()
    step()
    return time.thread_time() - start


def measure(step: Step, rounds: int = 200) -> tuple[int, float, float]:
    """Return the launches, and the best times of the step and of the unit, in seconds."""
    with tritonops.dry_run("sm_90", compile=False) as launches:
        samples = [(_seconds(step), _seconds(_chain) / _CHAIN) for _ in range(rounds)]
        launches.clear()
        step()
    return len(launches), min(pair[0] for pair in samples), min(pair[1] for pair in samples)


def main() -> None:
    torch.set_num_threads(1)  # so that this thread's clock sees all the work
    table = Table("ResNet-50", "launches", "ms", "unit, µs", "ratio")
    for name, build in ROWS.items():
        launches, seconds, unit = measure(build())
        table.add_row(name, str(launches), f"{seconds * 1e3:.2f}", f"{unit * 1e6:.1f}", f"{seconds / unit:.0f}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
