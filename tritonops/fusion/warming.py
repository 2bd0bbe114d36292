"""`warm_up`: plan a whole step first, and compile its kernels on every core."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tritonops._torch import pytree
from tritonops.fusion.counting import count_step, scratch_copy
from tritonops.offline.ahead import compile_planned
from tritonops.runtime import Launch, Target, modes, record
from tritonops.runtime.targets import device_target, named_target


def planned_step(
    model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], backward: bool, target: Target
) -> list[Launch]:
    """Return the launches that a call would make on `target`, for `compile_planned`.

    The model and its arguments may be on any device. Nothing is launched: a copy on the CPU runs without arithmetic.
    """
    with record() as launches:
        count_step(scratch_copy(model), args, kwargs, backward, target)
    return launches


def _gpu_of(model: nn.Module, *arguments: Any) -> int | None:
    values = (*pytree.tree_leaves(arguments), *model.parameters(), *model.buffers())
    return next((value.get_device() for value in values if isinstance(value, torch.Tensor) and value.is_cuda), None)


def _default_target(gpu: int | None) -> Target | None:
    if gpu is None and modes.modes:
        return modes.modes[-1].target
    if gpu is None and not torch.cuda.is_available():
        return None
    return device_target(torch.cuda.current_device() if gpu is None else gpu)


def warm_up(module: nn.Module, /, *inputs: Any, target: str | None = None, **keywords: Any) -> int:
    """Compile the kernels that one call of a model needs ahead of time, on every core.

    That includes the backward if the module is training and gradients are enabled. Otherwise it covers a call without
    gradients. No kernel runs, so the module, its gradients and the random generators stay as they are.

    Args:
        module: An optimized or imported model, or any other module that calls our ops.
        *inputs, **keywords: The arguments of the call. Give the shapes, dtypes and layouts that you will use, inside
            the same `torch.autocast`.
        target: The name of the GPU to compile for, as in :func:`interpret`. It need not be present. By default it is
            the GPU that the tensors are on, or else the current one. With no GPU and no `target`, nothing is compiled.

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
    chip = _default_target(_gpu_of(module, inputs, keywords)) if target is None else named_target("warm_up", target)
    if chip is None or chip.is_interpreter:
        return 0
    launches = planned_step(module, inputs, keywords, module.training and torch.is_grad_enabled(), chip)
    if not launches:
        name = type(module).__name__
        warnings.warn(f"warm_up: this {name} launches none of our kernels; pass what `optimize` returns", stacklevel=2)
    return compile_planned(chip, launches)
