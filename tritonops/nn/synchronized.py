"""Batch norm over all the processes of a group."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from tritonops._torch import BatchNormBase
from tritonops.autograd.batch_normalization.arguments import Norm, NormExtras
from tritonops.autograd.batch_normalization.sync_ops import sync_batch_norm
from tritonops.errors import ArgumentError
from tritonops.kernels.arguments import Activation
from tritonops.nn.normalization import BatchNorm, batch_norm_arguments


class SyncBatchNorm(BatchNorm):
    """A batch norm that trains on the statistics of all the processes in its `process_group`.

    It takes the arguments of `torch.nn.SyncBatchNorm`, and makes one all-reduce in forward and one in backward. In
    evaluation, or without a group of two or more processes, it is a plain :class:`BatchNorm`.

    The batches may differ in size, and may be empty. If all are empty, the running statistics stay as they are. A
    single value in all the batches together has a variance of zero. There is no second derivative.

    Unlike PyTorch's, it works on CPU tensors too. That is why it is not a subclass of `torch.nn.SyncBatchNorm`, which
    `DistributedDataParallel` refuses on a CPU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,  # `bias`, where PyTorch has it
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, **options)
        self.process_group = process_group

    def _normalize(self, input: torch.Tensor, **fused: Any) -> torch.Tensor:
        group = self.process_group
        if not (self.training and dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1):
            return super()._normalize(input, **fused)
        extras = NormExtras(fused["residual"], Activation(fused["activation"], fused["negative_slope"]), fused["stats"])
        return sync_batch_norm(input, Norm(*batch_norm_arguments(self)), extras, group)

    @classmethod
    def convert_sync_batchnorm(cls, module: torch.nn.Module, process_group: Any = None) -> Any:
        """Replace each batch norm in a model by a `SyncBatchNorm` that shares its parameters and buffers.

        A lazy batch norm, or one with a `forward` of its own, is refused.

        Args:
            module: The model, which is changed in place. Convert it before wrapping it in `DistributedDataParallel`.
            process_group: The processes that share their statistics. By default it is all of them.

        Returns:
            The model, or its replacement if it is itself a batch norm.
        """
        for name, norm in module.named_modules():
            if isinstance(norm, BatchNormBase) and (reason := _why_not_convertible(norm)):
                raise ArgumentError(
                    f"convert_sync_batchnorm: {name or 'the module'}, a {type(norm).__name__}, {reason}"
                )
        return cls._converted(module, process_group)

    @classmethod
    def _converted(cls, module: torch.nn.Module, group: Any) -> torch.nn.Module:
        converted = module
        if isinstance(module, BatchNormBase):
            options = module.num_features, module.eps, module.momentum, module.affine, module.track_running_stats
            converted = cls(*options, group, device="meta").train(module.training)
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked", "qconfig"):
                if hasattr(module, name):
                    setattr(converted, name, getattr(module, name))
        for name, child in module._modules.items():  # `named_children` skips a child's second name
            converted.register_module(name, None if child is None else cls._converted(child, group))
        return converted


def _why_not_convertible(norm: BatchNormBase) -> str | None:
    if isinstance(norm, torch.nn.modules.lazy.LazyModuleMixin):
        return "has no size yet; run the model once first"
    if type(norm).forward not in (BatchNormBase.forward, BatchNorm.forward, torch.nn.SyncBatchNorm.forward):
        return "has a forward of its own, which would be lost; replace it by hand first"
    return None
