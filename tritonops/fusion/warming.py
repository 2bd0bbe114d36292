"""`warm_up`: plan a whole step first, and compile its kernels on every core."""

from __future__ import annotations

import itertools
import math
import random
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from tritonops._torch import pytree
from tritonops.fusion.counting import count_step, scratch_copy
from tritonops.fusion.fallback import is_training
from tritonops.fusion.partition import FusedGraph, observers
from tritonops.fusion.ranges import Call, Ranges, Sizes
from tritonops.kernels.gemm.menu import filling, store_menu, stored_menu
from tritonops.kernels.gemm.tuner import forget_plans
from tritonops.offline.ahead import compile_planned
from tritonops.runtime import Launch, Target, modes, record
from tritonops.runtime.targets import device_target, named_target
from tritonops.runtime.variants import variant_of

# In a range, this many typical shapes each get a plan that takes at most `_SLACK` times as long as their best one.
_TYPICAL, _SLACK = 24, 1.4
# Other shapes are drawn until so many in a row need no new kernel. A range with no more shapes is planned in full.
_ENOUGH = 600
_MOST = 20 * _ENOUGH


def planned_step(
    model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], backward: bool, target: Target
) -> list[Launch]:
    """Return the launches that a call would make on `target`, for `compile_planned`.

    The model and its arguments may be on any device. Nothing is launched: a copy on the CPU runs without arithmetic.
    """
    with record() as launches:
        count_step(scratch_copy(model), args, kwargs, backward, target)
    return launches


class _Sweep:
    """Plans a model over ranges of shapes. It gathers a launch of each kernel, and a menu that keeps them few."""

    def __init__(self, model: nn.Module, backward: bool, target: Target) -> None:
        self.model, self.backward, self.target = scratch_copy(model), backward, target
        self.menu = stored_menu(target)
        self.launches: dict[str, Launch] = {}
        self.graphs: set[FusedGraph] = set()
        self.captured_at: list[Sizes] = []  # the sizes for which Dynamo has needed another graph

    def run(self, example: Call, ranges: Ranges) -> None:
        draw = random.Random(0)
        self._plan(example, slack=1)
        for sizes in (*(ranges.typical(draw) for _ in range(_TYPICAL)), *ranges.ends()):
            self._plan_at(ranges, sizes, _SLACK)
        idle = 0
        for sizes in self._others(ranges, draw):
            idle = 0 if self._plan_at(ranges, sizes, math.inf) else idle + 1
            if idle == _ENOUGH:
                return
        if ranges.count > _ENOUGH:
            warnings.warn(f"warm_up: after {_MOST} shapes, new ones still need new kernels", stacklevel=3)

    @staticmethod
    def _others(ranges: Ranges, draw: random.Random) -> Iterator[Sizes]:
        if ranges.count <= _ENOUGH:
            return ranges.every()
        return (ranges.awkward(draw) for _ in range(_MOST))

    def _plan_at(self, ranges: Ranges, sizes: Sizes, slack: float) -> bool:
        graphs, call = len(self.graphs), ranges.call(sizes)
        try:
            is_new = self._plan(call, slack)
        except Exception as error:
            shapes = [tuple(tensor.shape) for tensor in pytree.tree_leaves(call) if isinstance(tensor, torch.Tensor)]
            error.add_note(f"warm_up: dynamic_shapes includes the shapes {shapes}, at which the model raised this")
            raise
        if is_captured := len(self.graphs) > graphs:
            self.captured_at.append(sizes)
        return is_new or is_captured

    def _plan(self, call: Call, slack: float) -> bool:
        """Return whether the call needs anything new."""
        known, self.menu.slack = (len(self.launches), len(self.menu.variants)), slack
        observers.append(observer := lambda graph, _: self.graphs.add(graph))
        try:
            with filling(self.menu), record() as launches:
                count_step(self.model, *call, self.backward, self.target)
        finally:
            observers.remove(observer)
        for launch in launches:
            if launch.kernel is None:  # Other threads may be launching on a GPU.
                self.launches.setdefault(variant_of(launch._plan, launch._operands), launch)
        return (len(self.launches), len(self.menu.variants)) != known


def _gpu_of(model: nn.Module, *arguments: Any) -> int | None:
    values = (*pytree.tree_leaves(arguments), *model.parameters(), *model.buffers())
    return next((value.get_device() for value in values if isinstance(value, torch.Tensor) and value.is_cuda), None)


def _default_target(gpu: int | None) -> Target | None:
    if gpu is None and modes.modes:
        return modes.modes[-1].target
    if gpu is None and not torch.cuda.is_available():
        return None
    return device_target(torch.cuda.current_device() if gpu is None else gpu)


def warm_up(
    module: nn.Module, /, *inputs: Any, target: str | None = None, dynamic_shapes: Any = None, **keywords: Any
) -> int:
    """Compile the kernels that one call of a model needs ahead of time, on every core.

    That includes the backward if the module is training and gradients are enabled. Otherwise it covers a call without
    gradients. The module, its gradients and the random generators stay as they are. :doc:`guides/deploy` shows how to
    serve from the cache that this fills.

    Args:
        module: An optimized or imported model, or any other module that calls our ops.
        *inputs, **keywords: The arguments of the call. Give the shapes, dtypes and layouts that you will use, inside
            the same `torch.autocast`.
        target: The name of the GPU to compile for, as in :func:`interpret`. It need not be present. By default it is
            the GPU that the tensors are on, or else the current one. With no GPU and no `target`, nothing is compiled.
        dynamic_shapes: Ranges of sizes to compile for, as `torch.export.export` takes them. Each `Dim` needs a `max`.
            The given shapes get their best kernels, and the others share a few. Every process that uses this cache then
            keeps to those inside the ranges. A model in eval mode that is on the GPU is also called at a few shapes,
            so that its graphs are captured.

    Returns:
        The number of kernels that were compiled, which leaves out those that Triton's cache already had.

    Example:
        >>> model, x = tritonops.nn.ReLU(), torch.empty(8, 16)
        >>> compiled = tritonops.warm_up(model, x, target="sm_90")
        >>> tritonops.warm_up(model, x, target="sm_90")  # now nothing is missing
        0
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"warm_up: module must be a torch.nn.Module, got {type(module).__name__}")
    if isinstance(module, nn.parallel.DistributedDataParallel):
        module = module.module
    gpu = _gpu_of(module, inputs, keywords)
    chip = _default_target(gpu) if target is None else named_target("warm_up", target)
    ranges = None if dynamic_shapes is None else Ranges(module, inputs, keywords, dynamic_shapes)
    if chip is None or chip.is_interpreter:
        return 0
    backward = is_training(module) and torch.is_grad_enabled()
    if ranges is None:
        return _compile(module, chip, planned_step(module, inputs, keywords, backward, chip))
    sweep = _Sweep(module, backward, chip)
    try:
        sweep.run((inputs, keywords), ranges)
        compiled = _compile(module, chip, list(sweep.launches.values()))
        store_menu(chip, sweep.menu)
    finally:
        forget_plans()
    if (gpu is not None or modes.modes) and not is_training(module):
        calls = itertools.chain([(inputs, keywords)], (ranges.call(sizes, True) for sizes in sweep.captured_at))
        _capture(module, calls, gpu)
    return compiled


def _capture(module: nn.Module, calls: Iterator[Call], gpu: int | None) -> None:
    """Call the model itself, since its copy has graphs of its own. A layer that trains gets its statistics back."""
    updated = [buffer for each in module.modules() if each.training for buffer in each.buffers(recurse=False)]
    with torch.no_grad(), torch.random.fork_rng([] if gpu is None else [gpu]):
        before = [buffer.clone() for buffer in updated]
        try:
            for call in calls:
                args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, call)  # which it may write to
                module(*args, **kwargs)
        finally:
            for buffer, value in zip(updated, before, strict=True):
                buffer.copy_(value)


def _compile(module: nn.Module, target: Target, launches: list[Launch]) -> int:
    if not launches:
        name = type(module).__name__
        warnings.warn(f"warm_up: this {name} launches none of our kernels; pass what `optimize` returns", stacklevel=3)
    return compile_planned(target, launches)
