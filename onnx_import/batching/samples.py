"""What a program calls to part the samples of a batch, and to join them again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from tritonops.onnx_import.errors import OnnxError


def samples_first(x: Tensor, count: int, axis: int) -> Tensor:
    """Give `x` a new first axis that counts the samples."""
    return x.unflatten(axis, (count, x.shape[axis] // count)).movedim(axis, 0)


def move_batch(x: Tensor, count: int, source: int, target: int) -> Tensor:
    """Join the samples along `target` and not `source`. It is a view if only axes of size 1 lie between."""
    return samples_first(x, count, source).movedim(0, target).flatten(target, target + 1)


def repeat_for_batch(x: Tensor, count: int, axis: int, fixed: int) -> Tensor:
    """Repeat a value that is the same for all samples. The file holds it `fixed` times along `axis`."""
    one = x.narrow(axis, 0, x.shape[axis] // fixed).unsqueeze(axis)
    return one.expand([count if position == axis else -1 for position in range(one.ndim)]).flatten(axis, axis + 1)


def offset_indices(indices: Tensor, axis: int, size: int) -> Tensor:
    """Turn ScatterND's indices, samples first, into positions in the batch.

    One sample has `size` positions along `axis`.
    """
    count, columns = indices.shape[0], list(indices.unbind(-1))
    samples = torch.arange(count, device=indices.device).reshape(count, *[1] * (indices.ndim - 2))
    # Looked up, so that an index which is out of range fails and does not reach the next sample.
    columns[axis] = torch.arange(count * size, device=indices.device).reshape(count, size)[samples, columns[axis]]
    return torch.stack(columns, -1)


def split_samples(x: Any, count: int, axis: int | None) -> Sequence[Any]:
    """Split `x` into its samples. Without an axis, `x` is the same for all."""
    return [x] * count if axis is None else samples_first(x, count, axis).unbind()


def join_samples(samples: Sequence[Tensor], axis: int | None, name: str) -> Tensor:
    """Join the samples along `axis`, or stack them along a new first one.

    An `axis` of -1 means the first if it has size 1.
    """
    for sample in samples:
        if sample.shape != samples[0].shape:
            shapes = f"{tuple(samples[0].shape)} and {tuple(sample.shape)}"
            raise OnnxError(f"dynamic_batch cannot stack {name!r}, whose samples have the shapes {shapes}")
    if axis == -1:
        axis = 0 if samples[0].shape[:1] == (1,) else None
    return torch.stack(list(samples)) if axis is None else torch.cat(list(samples), axis)


class BySample(nn.Module):
    """Runs one node's graph for each sample, and gives a list for each of its outputs."""

    def __init__(self, body: fx.GraphModule) -> None:
        super().__init__()
        self.body = body

    def forward(self, count: int, inputs: list[Sequence[Any]], captures: list[Any]) -> list[list[Any]]:
        results = [self.body.forward(*[samples[index] for samples in inputs], *captures) for index in range(count)]
        return [list(samples) for samples in zip(*results, strict=True)]
