"""What goes into a plan, what a plan is, and what is kept of a launch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast, overload

import torch

from tritonops.geometry import Ints, span

P = ParamSpec("P")
R = TypeVar("R")

GRID_LIMITS = (2**31 - 1, 65535, 65535)


class Spec(NamedTuple):
    """All that a plan may know about a tensor."""

    shape: Ints
    strides: Ints
    dtype: torch.dtype
    aligned: bool = True  # its first element lies on a multiple of 16 bytes

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        return span(self.shape, self.strides)

    @property
    def bytes(self) -> int:
        """The size of its distinct elements: an expanded axis counts once."""
        return min(self.numel, self.span) * self.dtype.itemsize


@overload
def spec_of(tensor: torch.Tensor) -> Spec: ...
@overload
def spec_of(tensor: torch.Tensor | None) -> Spec | None: ...
def spec_of(tensor: torch.Tensor | None) -> Spec | None:
    if tensor is None:
        return None
    # tuple.__new__ skips the Python frame of Spec's own constructor, on every call of every op.
    return tuple.__new__(Spec, (tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 == 0))


def cached_plan(function: Callable[P, R]) -> Callable[P, R]:
    """Cache a pure function of a problem and a target. The bound keeps a stream of new shapes from leaking."""
    return cast(Callable[P, R], functools.lru_cache(maxsize=4096)(function))


@dataclass(frozen=True, eq=False)
class Plan:
    """One launch, but for its operands: `kernel[grid](*operands, **arguments)`."""

    kernel: Any  # a @triton.jit function
    grid: Ints
    arguments: dict[str, Any]  # sizes, strides, constexprs, num_warps and num_stages
    bytes: int  # the least traffic: each operand once
    flops: int = 0  # the useful work
    issued_flops: int = 0  # the work of its dots, the padding of tiles included
    variant: str = ""  # names the code path through the kernel; tests compile each one that they interpret
    cycles: float = 0  # of a GEMM, as the planner estimates them
    merging: Any = None  # of a copy that can share a launch: its kind, whose `merge` makes that launch, and its sizes
    is_bound: bool = False  # it is one step of a tape, so its operands always have the same types and alignment
    launchers: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)  # what a launch keeps for the next

    def __post_init__(self) -> None:
        self.arguments.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns that it will stop fusing multiply-adds
        if any(size > limit for size, limit in zip(self.grid, GRID_LIMITS, strict=False)):
            raise RuntimeError(f"{self.kernel.__name__}: the grid {self.grid} exceeds the limits {GRID_LIMITS}")
        if math.prod(self.grid) > GRID_LIMITS[0]:  # Triton's launcher would overflow, and quietly launch nothing
            raise RuntimeError(f"{self.kernel.__name__}: the grid {self.grid} has over {GRID_LIMITS[0]} programs")


@dataclass
class Traffic:
    """What the sanitizer counted in one launch."""

    loaded: int = 0  # bytes, each time that they were asked for
    stored: int = 0
    multiply_adds: int = 0  # of dots


@dataclass(frozen=True)
class Launch:
    """One kernel launch, as :func:`interpret`, :func:`dry_run` and :func:`record` list it.

    Attributes:
        name: The name of the kernel.
        grid: The number of programs along each axis of the grid.
        flops: The useful floating-point operations, without those spent on the padding of tiles.
        bytes: The least memory traffic, which counts each operand once.
        kernel: Triton's `CompiledKernel`, or `None` if nothing was compiled.
    """

    name: str
    grid: Ints
    flops: int  # the useful work
    bytes: int  # the least traffic
    kernel: Any = field(repr=False)  # Triton's CompiledKernel; None where nothing was compiled
    _plan: Plan = field(repr=False)
    _traffic: Traffic | None = field(repr=False)
    _operands: tuple[Any, ...] = field(default=(), repr=False, compare=False)  # stand-ins, to compile it later

    @classmethod
    def _of(cls, plan: Plan, kernel: Any = None, traffic: Traffic | None = None) -> Launch:
        return cls(plan.kernel.__name__, plan.grid, plan.flops, plan.bytes, kernel, plan, traffic)
