"""Host time of an op's forward plus backward, beside that of an empty autograd.Function. Needs no GPU.

    python -m benchmarks.host_time

"ours" is everything up to `kernel[grid](...)`: checks, allocations, finding the plans, and autograd. That call would
then search for the compiled kernel ("Triton's search"); after a plan's first launch, "our search" takes its place.
The driver's time is in none of them.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table

import tritonops
from tritonops.offline.compiler import compile_for
from tritonops.runtime import Plan, modes
from tritonops.runtime.relaunching import key_of
from tritonops.runtime.targets import TARGETS

TARGET = TARGETS["sm_90"]

# A forward pass, and the tensors whose gradients it needs.
Step = tuple[Callable[[], torch.Tensor], tuple[torch.Tensor, ...]]


def _leaf(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, memory_format=layout, requires_grad=True)


def _batch_norm(*shape: int, activation: str | None = None) -> Step:
    x, weight, bias = _leaf(*shape), _leaf(shape[1]), _leaf(shape[1])
    mean, var = torch.zeros(shape[1]), torch.ones(shape[1])
    return lambda: tritonops.batch_norm(x, mean, var, weight, bias, True, activation=activation), (x, weight, bias)


def _max_pool() -> Step:
    x = _leaf(8, 64, 16, 16)
    return lambda: tritonops.max_pool2d(x, 3, 2, 1), (x,)


def _conv(bias: bool, *shape: int) -> Step:
    leaves = _leaf(*shape, dtype=torch.bfloat16), _leaf(64, shape[1], 3, 3, dtype=torch.bfloat16)
    shift = _leaf(64, dtype=torch.bfloat16) if bias else None
    return lambda: tritonops.conv2d(*leaves, shift, padding=1), leaves if shift is None else (*leaves, shift)


def _add(*other: int) -> Step:
    x, y = _leaf(8, 64, 16, 16), _leaf(*other)
    return lambda: tritonops.add(x, y), (x, y)


# To measure another op, add a row.
ROWS: dict[str, Callable[[], Step]] = {
    "conv 3×3, (2, 64, 8, 8)": lambda: _conv(False, 2, 64, 8, 8),
    "conv 3×3 by TMA, (32, 64, 32, 32)": lambda: _conv(False, 32, 64, 32, 32),
    "conv 3×3 + bias, (8, 64, 16, 16)": lambda: _conv(True, 8, 64, 16, 16),
    "add, (8, 64, 16, 16)": lambda: _add(8, 64, 16, 16),
    "add of a bias, (8, 64, 16, 16)": lambda: _add(64, 1, 1),
    "batch norm, (32, 64)": lambda: _batch_norm(32, 64),
    "batch norm + ReLU, (8, 64, 16, 16)": lambda: _batch_norm(8, 64, 16, 16, activation="relu"),
    "max pool, (8, 64, 16, 16)": _max_pool,
}


class Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


class Times(NamedTuple):
    """The microseconds that one forward and backward take."""

    launches: int
    ours: float
    empty: float
    triton: float
    search: float


def _train(step: Step) -> Callable[[], object]:
    forward, leaves = step
    grad = torch.empty_like(forward())
    return lambda: torch.autograd.grad(forward(), leaves, grad)


def _microseconds(function: Callable[[], object], calls: int) -> float:
    function()  # brings its code back into the caches
    start = time.thread_time()
    for _ in range(calls):
        function()
    return (time.thread_time() - start) / calls * 1e6


@contextlib.contextmanager
def _launching_by(execute: Callable[[Plan, tuple[Any, ...]], Any]) -> Iterator[None]:
    """Give CPU tensors an H100's plans and hand each launch to `execute`. As on a GPU, no list of launches is kept."""
    modes.modes.append(modes.Mode(TARGET, execute))
    try:
        yield
    finally:
        modes.modes.pop()


def measure(step: Step, rounds: int = 200, calls: int = 4) -> Times:
    """Take the best of many short rounds in turn. Some are too short for other work to interrupt."""
    x = _leaf(8)
    empty = _train((lambda: Empty.apply(x), (x,)))
    launches: list[tuple[Plan, tuple[Any, ...]]] = []

    def bind_all() -> None:
        for plan, operands in launches:
            compile_for(TARGET, plan, operands)  # once compiled, it binds and looks up as a launch does

    def look_up_all() -> None:
        for plan, operands in launches:
            plan.launchers.get(key_of(0, operands))

    with _launching_by(lambda plan, operands: None):
        ours = _train(step)
        with _launching_by(lambda *launch: launches.append(launch)):
            ours()
        bind_all()
        samples = [[_microseconds(part, calls) for part in (ours, empty)] for _ in range(rounds)]
        searches = [min(_microseconds(search, calls) for _ in range(rounds)) for search in (bind_all, look_up_all)]
    return Times(len(launches), min(pair[0] for pair in samples), min(pair[1] for pair in samples), *searches)


def main() -> None:
    table = Table("op", "launches", "ours, µs", "empty Function, µs", "ratio", "Triton's search, µs", "our search, µs")
    for name, step in ROWS.items():
        launches, ours, empty, *searches = measure(step())
        table.add_row(
            name, str(launches), f"{ours:.0f}", f"{empty:.0f}", f"{ours / empty:.1f}", *map("{:.0f}".format, searches)
        )
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
