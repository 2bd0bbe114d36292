"""Normalization modules."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritonops._torch import BatchNormBase, InstanceNormBase
from tritonops.autograd.batch_normalization import batch_norm
from tritonops.autograd.batch_normalization.arguments import Norm, statistics_of_now
from tritonops.autograd.common.arguments import needs_gradient
from tritonops.autograd.normalization import group_norm, instance_norm, layer_norm, local_response_norm


def batch_norm_arguments(norm: BatchNormBase) -> tuple[Any, ...]:
    """Count one more batch, and give the arguments of `batch_norm` from `running_mean` to `eps`."""
    running, momentum = (norm.running_mean, norm.running_var), norm.momentum
    if norm.training and not norm.track_running_stats:
        running = (None, None)
    elif norm.training and norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
        if momentum is None:  # the plain average of all batches
            momentum = 1 / float(norm.num_batches_tracked)
    by_batch = norm.training or (running[0] is None and running[1] is None)
    return *running, norm.weight, norm.bias, by_batch, 0.0 if momentum is None else momentum, norm.eps


class BatchNorm(BatchNormBase):
    """A layer for :func:`tritonops.batch_norm` at any rank, with the arguments of `torch.nn.BatchNorm2d`.

    As in PyTorch, `momentum=None` reads the count of batches on the host, and so waits for the GPU.
    """

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"expected at least 2D input (got {input.ndim}D input)")

    def forward(
        self,
        input: Tensor,
        *,
        activation: str | None = None,
        negative_slope: float = 0.01,
        residual: Tensor | None = None,
        stats: Tensor | None = None,
    ) -> Tensor:
        """Compute `activation(norm(input) + residual)`. The keywords are those of :func:`tritonops.batch_norm`."""
        self._check_input_dim(input)
        fused = {"activation": activation, "negative_slope": negative_slope, "residual": residual, "stats": stats}
        return self._normalize(input, **fused)

    def _normalize(self, input: Tensor, **fused: Any) -> Tensor:
        norm = Norm(*batch_norm_arguments(self))
        if not norm.training and needs_gradient(input, norm.weight, norm.bias, fused["residual"]):
            norm = statistics_of_now(norm)
        momentum = 0.0 if norm.momentum is None else norm.momentum  # `or` would branch on a traced number
        return batch_norm(input, *norm.vectors, norm.training, momentum, norm.eps, **fused)


class BatchNorm1d(BatchNorm, torch.nn.BatchNorm1d):
    """A `torch.nn.BatchNorm1d` with the `forward` of :class:`BatchNorm`, which can add a residual and activate."""

    _check_input_dim = torch.nn.BatchNorm1d._check_input_dim


class BatchNorm2d(BatchNorm, torch.nn.BatchNorm2d):
    """A `torch.nn.BatchNorm2d` with the `forward` of :class:`BatchNorm`, which can add a residual and activate."""

    _check_input_dim = torch.nn.BatchNorm2d._check_input_dim


class BatchNorm3d(BatchNorm, torch.nn.BatchNorm3d):
    """A `torch.nn.BatchNorm3d` with the `forward` of :class:`BatchNorm`, which can add a residual and activate."""

    _check_input_dim = torch.nn.BatchNorm3d._check_input_dim


class InstanceNorm(InstanceNormBase):
    """A layer for :func:`tritonops.instance_norm` at any rank, with the arguments of `torch.nn.InstanceNorm2d`."""

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        vectors = self.running_mean, self.running_var, self.weight, self.bias
        by_input = self.training or not self.track_running_stats
        return instance_norm(input, *vectors, by_input, self.momentum or 0.0, self.eps)

    def forward(self, input: Tensor) -> Tensor:
        return self._apply_instance_norm(input)


class InstanceNorm1d(InstanceNorm, torch.nn.InstanceNorm1d):
    """A `torch.nn.InstanceNorm1d` that runs :func:`tritonops.instance_norm`."""

    forward = InstanceNormBase.forward  # checks the rank, and takes unbatched input


class InstanceNorm2d(InstanceNorm, torch.nn.InstanceNorm2d):
    """A `torch.nn.InstanceNorm2d` that runs :func:`tritonops.instance_norm`."""

    forward = InstanceNormBase.forward


class InstanceNorm3d(InstanceNorm, torch.nn.InstanceNorm3d):
    """A `torch.nn.InstanceNorm3d` that runs :func:`tritonops.instance_norm`."""

    forward = InstanceNormBase.forward


class GroupNorm(torch.nn.GroupNorm):
    """A `torch.nn.GroupNorm` that runs :func:`tritonops.group_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class LayerNorm(torch.nn.LayerNorm):
    """A `torch.nn.LayerNorm` that runs :func:`tritonops.layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class LocalResponseNorm(torch.nn.LocalResponseNorm):
    """A `torch.nn.LocalResponseNorm` that runs :func:`tritonops.local_response_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return local_response_norm(input, self.size, self.alpha, self.beta, self.k)
