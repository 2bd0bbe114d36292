"""Calls on batched tensors, made one sample at a time.

PyTorch has two kinds of such tensors: those of `torch.vmap`, and the older ones behind `is_grads_batched` and
`jacobian(vectorize=True)`, for which an op cannot register a rule.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tritonops import _torch
from tritonops._torch import is_batchedtensor, is_legacy_batchedtensor

Tensor = torch.Tensor

_LEVELS = range(1, 64)  # of the older kind


def map_over_batch(call: Callable[..., Any], info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
    """Make one call for each sample. This is the vmap rule of every op."""

    def sample(arg: Any, axis: Any, index: int) -> Any:
        if not isinstance(axis, int):
            return arg
        # An empty batch has no sample, so its sum stands in for one, to learn the shapes of the results.
        return arg.select(axis, index) if info.batch_size else arg.sum(axis, dtype=arg.dtype)

    def stacked(results: Any) -> Tensor | None:
        return None if results[0] is None else torch.stack(list(results))[: info.batch_size]

    calls = [
        call(*(sample(arg, axis, index) for arg, axis in zip(args, in_dims, strict=True)))
        for index in range(max(info.batch_size, 1))
    ]
    if not isinstance(calls[0], tuple):
        return stacked(calls), None if calls[0] is None else 0
    results = tuple(stacked(column) for column in zip(*calls, strict=True))
    return results, tuple(None if result is None else 0 for result in results)


def _is_older(value: Any) -> bool:
    return isinstance(value, Tensor) and is_legacy_batchedtensor(value)


def is_batched(args: Sequence[Any]) -> bool:
    return any(_is_older(arg) or (isinstance(arg, Tensor) and is_batchedtensor(arg)) for arg in args)


class _Mapped(torch.autograd.Function):
    """Hands a call to `map_over_batch`. Only the vmap rule runs, so results have the history that the call gives."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], call: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
        return map_over_batch(call, info, in_dims[1:], *args)


def sample_by_sample(call: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Run `call(*args)` with one level of batching taken off the arguments, and put back on the results."""
    older = {place: arg for place, arg in enumerate(args) if _is_older(arg)}
    if not older:
        return _Mapped.apply(call, *args)

    def exposed(level: int) -> dict[int, Tensor]:
        """Make that level an axis of the tensors that have it. Any other would get an axis of size 0."""
        tensors = {place: _torch.remove_legacy_batch_dim(arg, level, 0, 0) for place, arg in older.items()}
        return {place: tensor for place, tensor in tensors.items() if len(tensor)}

    level = next(filter(exposed, _LEVELS))
    batches = exposed(level)
    info = types.SimpleNamespace(batch_size=len(next(iter(batches.values()))))
    in_dims = tuple(0 if place in batches else None for place in range(len(args)))
    results, _ = map_over_batch(call, info, in_dims, *[batches.get(place, arg) for place, arg in enumerate(args)])

    def batched(result: Tensor | None) -> Tensor | None:
        return None if result is None else _torch.add_legacy_batch_dim(result, 0, level)

    return tuple(map(batched, results)) if isinstance(results, tuple) else batched(results)
