"""A row of a benchmark: its name, and the work that each contender does for it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tritonops._torch import pytree
from tritonops.geometry import dense_strides
from tritonops.runtime.accuracy import DTYPES

Tensor = torch.Tensor

LAYOUTS = CHANNELS_LAST, CHANNELS_FIRST = "channels-last", "channels-first"
OURS, EAGER, COMPILED = "tritonops", "eager", "torch.compile"
GRAPHED = "CUDA graphs"  # ours again, so its values must be right, but timed as a rival is
TUNED = "tuned"  # likewise, and the only one of ours that may give a pass to cuDNN
WHOLE_STEP, BLOCKS = "whole step", "blocks"  # the suites of `benchmark`


class Maker(NamedTuple):
    """Makes a case's tensors. Without `values` they are left empty, which is enough to plan with."""

    device: str
    dtype: torch.dtype
    channels_last: bool
    values: bool = True

    def noise(self, *shape: int, std: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        strides = dense_strides(shape, self.channels_last)
        tensor = torch.empty_strided(shape, strides, dtype=dtype or self.dtype, device=self.device)
        return tensor.normal_(std=std) if self.values else tensor

    def module(self, module: torch.nn.Module) -> torch.nn.Module:
        module = module.to(self.device, self.dtype)
        for weight in module.parameters():
            if self.channels_last and weight.ndim > 3:
                weight.data = weight.data.movedim(1, -1).contiguous().movedim(-1, 1)
        return module


@dataclasses.dataclass
class Workload:
    """Two functions to compare, and their inputs. Either may be a module, whose parameters then get gradients."""

    ours: Callable[..., Any]
    theirs: Callable[..., Any] | None  # eager PyTorch; None only in a workload without values
    inputs: Sequence[Any]
    wanted: Sequence[int] | None = None  # the places of the inputs that get gradients; None for no backward pass
    times_forward: bool = True
    flops: int | None = None  # the useful work and the least traffic; by default those of our launches
    bytes: int | None = None
    exact: Callable[..., Any] | None = None  # `theirs` for float32 inputs, if that is another function
    is_smooth: bool = True  # see `relative_error`
    is_deep: bool = False  # rounding errors pile up, so the eager rival's own error sets the tolerance
    graphed: Callable[..., Any] | None = None  # `ours` with `cuda_graphs=True`
    tuned: Callable[..., Any] | None = None  # `ours` with `tune=True`
    prepares: bool = False  # its first call does work that later ones do not, so the second one is counted
    counted: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)  # rivals' launches and bytes moved
    results: int = 0  # that came before the gradients in the latest step
    _cotangents: list[Tensor] = dataclasses.field(default_factory=list)

    def step(self, function: Callable[..., Any], widen: bool = False, values: bool = True) -> Callable[[], list[Any]]:
        """Return the call to time. It returns what to check: the results, then the gradients."""

        def leaf(place: int, value: Any) -> Any:
            if not isinstance(value, Tensor) or not value.is_floating_point():
                return value
            return (value.float() if widen else value).detach().requires_grad_(place in (self.wanted or ()))

        inputs = [leaf(place, value) for place, value in enumerate(self.inputs)]
        if self.wanted is None:
            return torch.no_grad()(lambda: pytree.tree_leaves(function(*inputs)))
        weights = function.parameters() if isinstance(function, torch.nn.Module) else ()
        leaves = [inputs[place] for place in self.wanted] + [weight for weight in weights if weight.requires_grad]
        cotangents: list[Tensor] = []

        def forward() -> tuple[list[Any], list[Tensor]]:
            results = pytree.tree_leaves(function(*inputs))
            roots = [result for result in results if getattr(result, "requires_grad", False)]
            if not cotangents:
                cotangents.extend(self._cotangents_for(roots, values))
            return results, roots

        def both() -> list[Any]:
            results, roots = forward()
            self.results = sum(result is not None for result in results)
            return [*results, *torch.autograd.grad(roots, leaves, cotangents, allow_unused=True)]

        if self.times_forward:
            return both
        kept = forward()[1]
        return lambda: list(torch.autograd.grad(kept, leaves, cotangents, retain_graph=True))

    def _cotangents_for(self, results: list[Tensor], values: bool) -> list[Tensor]:
        """Return the results' gradients: the same values for every contender, in the layouts of its own results."""
        if not values:
            return [torch.empty_like(result) for result in results]
        if not self._cotangents:  # as bfloat16, so that every dtype holds the same numbers
            self._cotangents += [torch.randn_like(result, dtype=torch.bfloat16) for result in results]
        return [torch.empty_like(result).copy_(noise) for result, noise in zip(results, self._cotangents, strict=True)]


class Case(NamedTuple):
    suite: str
    name: str
    step: str  # such as "fprop", "backward" or "training"
    dtype: str  # a key of `accuracy.DTYPES`
    layout: str  # one of LAYOUTS; empty where it means nothing
    build: Callable[[Maker], Workload]  # picklable
    group: str = ""  # rows of a group share a geometric mean
    rivals: tuple[str, ...] = (EAGER,)
    seconds: float = 60  # that a contender may take on a GPU, compiling included

    @property
    def label(self) -> dict[str, str]:
        return {field: getattr(self, field) for field in ("suite", "name", "step", "dtype", "layout", "group")}

    def workload(self, device: str, values: bool = True) -> Workload:
        torch.manual_seed(0)
        return self.build(Maker(device, DTYPES[self.dtype], self.layout == CHANNELS_LAST, values))


@contextlib.contextmanager
def switches(tf32: bool, search: bool = False) -> Iterator[None]:
    """Set PyTorch's switches, which we follow too. With `search`, cuDNN times its algorithms and keeps the best."""
    matmul = torch.backends.cuda.matmul
    previous, matmul.allow_tf32 = matmul.allow_tf32, tf32
    try:
        with torch.backends.cudnn.flags(enabled=True, benchmark=search, allow_tf32=tf32):
            yield
    finally:
        matmul.allow_tf32 = previous


@contextlib.contextmanager
def cudnn_searching(search: bool) -> Iterator[None]:
    """Set `cudnn.benchmark` alone. It also makes our models race cuDNN, so it is off while they are the contender."""
    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, search
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous
