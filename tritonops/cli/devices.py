"""Where a command runs a model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

import tritonops
from tritonops.errors import ArgumentError


class Place(NamedTuple):
    device: torch.device
    interpreted: bool

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"Triton kernels on {torch.cuda.get_device_name(self.device)}"
        return "Triton kernels in the interpreter, on the CPU" if self.interpreted else "PyTorch on the CPU"

    @contextlib.contextmanager
    def running(self) -> Iterator[list[tritonops.Launch]]:
        """Yields the launches. TF32 is off, as its rounding would drown the differences that a check looks for."""
        if self.device.type == "cuda":
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), tritonops.record() as launches:
                yield launches
        else:
            with tritonops.interpret() if self.interpreted else contextlib.nullcontext([]) as launches:
                yield launches


def choose_place(name: str | None, interpret: bool) -> Place:
    """Choose where a model runs: by default on the GPU, if there is one and the interpreter is not asked for."""
    name = name or ("cuda" if torch.cuda.is_available() and not interpret else "cpu")
    available = ["cpu", *(["cuda"] * torch.cuda.is_available())]
    available += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in available:
        raise ArgumentError(f"--device must be one of {', '.join(available)} on this machine, got {name!r}")
    if interpret and name != "cpu":
        raise ArgumentError(f"--interpret runs on the CPU, so it does not go with --device {name}")
    return Place(torch.device(name), interpret)
