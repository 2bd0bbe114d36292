"""BatchNormalization and Dropout, the operators that `.train()` and `.eval()` switch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx, nn

import tritonops
from tritonops.autograd.blocks import Norm
from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.registry import lower
from tritonops.onnx_import.tensors import HALVES

Mode = bool | None  # what `train` or `eval` has set; None until then, when a node does what the file says


class BatchNorm(nn.Module):
    """Runs a BatchNormalization in either mode.

    `momentum` is PyTorch's, one minus ONNX's. The running variance is the biased one.

    Only after `train()`, and only if they are the module's own buffers (`tracks`), are the statistics updated in
    place: as loaded, a model is a pure function of its inputs. With `returns_statistics` the new ones are returned.
    """

    def __init__(self, eps: float, momentum: float, flagged: bool, tracks: bool, returns_statistics: bool) -> None:
        super().__init__()
        self.eps, self.momentum, self.flagged = eps, momentum, flagged
        self.tracks, self.returns_statistics = tracks, returns_statistics

    def forward(self, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, mode: Mode) -> Any:
        training, in_place = self.flagged if mode is None else mode, bool(mode and self.tracks)
        dtype = x.dtype if x.dtype == scale.dtype == mean.dtype else torch.promote_types(x.dtype, torch.float32)
        # ONNX lets the input, the affine terms and the statistics each have a float type of their own.
        copy = training and not in_place
        new_mean, new_var = mean.detach().to(dtype, copy=copy), var.detach().to(dtype, copy=copy)
        scale, bias = (scale, bias) if training else self._affine(scale, bias, mean, var)
        settings = (training, self.momentum, self.eps)
        y = tritonops.batch_norm(
            x, new_mean, new_var, scale.to(dtype), bias.to(dtype), *settings, unbiased_running_var=False
        )
        if in_place and dtype != mean.dtype:
            mean.copy_(new_mean)
            var.copy_(new_var)
        if not self.returns_statistics:
            return y
        return y, new_mean.to(mean.dtype, copy=True), new_var.to(var.dtype, copy=True)

    def as_norm(self, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, mode: Mode) -> Norm:
        """Return what `forward` would do, for a fused block. The tensors are all of one type."""
        training = self.flagged if mode is None else mode
        if training and not (mode and self.tracks):
            return Norm(None, None, scale, bias, True, self.momentum, self.eps)
        if mean.requires_grad or var.requires_grad:
            scale, bias = (scale, bias) if training else self._affine(scale, bias, mean, var)
            mean, var = mean.detach(), var.detach()
        return Norm(mean, var, scale, bias, training, self.momentum, self.eps, False)

    def _affine(self, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and bias in a form through which gradients reach statistics that the graph computes."""
        if not (mean.requires_grad or var.requires_grad):
            return scale, bias
        deviation = (var.to(torch.promote_types(var.dtype, torch.float32)) + self.eps).sqrt()
        shift = (mean.detach() - mean) / deviation * scale
        return (scale * (deviation.detach() / deviation)).to(scale.dtype), (bias + shift).to(bias.dtype)

    def extra_repr(self) -> str:
        return f"eps={self.eps:g}, momentum={self.momentum:g}"


def _measures_mean(ctx: NodeContext) -> bool:
    """Whether the norm was exported without running statistics, as in weight standardization.

    Exporters give it a mean and a variance that they compute, at times from a copy of its input.
    """
    mean = ctx.node.inputs[3]
    source = None if mean is None else mean.producer()
    if source is not None and source.op_type == "Squeeze" and source.inputs and source.inputs[0] is not None:
        source = source.inputs[0].producer()
    return source is not None and source.op_type == "ReduceMean"


@lower("BatchNormalization", place="kernels")
def batch_normalization(
    ctx: NodeContext,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[fx.Node]:
    if ctx.uses(3) or ctx.uses(4):
        raise OnnxError("the outputs saved_mean and saved_var, whose meaning ONNX leaves open, are not supported")
    training = bool(training_mode) if ctx.opset >= 14 else any(output.name for output in ctx.node.outputs[1:])
    scale, bias, mean, var = map(ctx.scope.as_held, (scale, bias, mean, var))
    tracks = mean.weight is not None and var.weight is not None
    mode = None if training and _measures_mean(ctx) else ctx.scope.mode(ctx.node)
    layer = BatchNorm(epsilon, 1 - momentum, training, tracks, ctx.uses(1) or ctx.uses(2))
    flat = not spatial or x.rank == 1  # then every element of a sample is a channel
    arguments: list[Value | fx.Node] = [x, scale, bias, mean, var]
    if flat:
        rows = ctx.emit.method("reshape", x, ctx.emit.size(x, 0), -1)
        arguments = [rows, *(ctx.emit.method("view", value, -1) for value in arguments[1:])]
    result = ctx.emit.submodule("batch_norm", layer, *arguments, mode)
    outputs = ctx.unpack(result, 3) if layer.returns_statistics else [result]
    if layer.returns_statistics and (kind := Value(ctx.types[1] or ctx.types[-1]).element_type) in HALVES:
        outputs[1:] = [ctx.emit.method("to", each, ctx.emit.dtype(kind)) for each in outputs[1:]]
    if flat:
        return [ctx.emit.method("reshape_as", y, like) for y, like in zip(outputs, (x, mean, var), strict=False)]
    return outputs


class Dropout(nn.Module):
    def __init__(self, returns_mask: bool) -> None:
        super().__init__()
        self.returns_mask = returns_mask

    def forward(self, x: Tensor, ratio: float, training: bool, mode: Mode) -> Tensor | tuple[Tensor, Tensor]:
        """Apply dropout if the mode asks for it. `training` is what the node says."""
        drops = (training if mode is None else mode) and ratio != 0
        if drops and not 0 < ratio < 1:
            raise OnnxError(f"Dropout's ratio must lie in [0, 1), got {ratio}")
        if not self.returns_mask:
            return tritonops.dropout(x, ratio) if drops else x
        if not drops:
            return x, torch.ones_like(x, dtype=torch.bool)
        mask = tritonops.dropout_mask(x, ratio)
        return tritonops.where(mask, tritonops.mul(x, 1 / (1 - ratio)), 0.0), mask


@lower("Dropout", place="kernels")
def dropout(
    ctx: NodeContext, x: Value, ratio: float | None = None, training_mode: bool | None = None, *, seed: int = 0
) -> list[fx.Node]:
    """Build a Dropout.

    The masks follow `torch.manual_seed`, not `seed`: ONNX does not say which generator that is for.
    """
    layer = Dropout(ctx.uses(1))
    settings = 0.5 if ratio is None else ratio, training_mode or False, ctx.scope.mode(ctx.node)
    result = ctx.emit.submodule("dropout", layer, x, *settings)
    if not layer.returns_mask:
        return [result]
    y, mask = ctx.unpack(result)
    return [y, mask if ctx.opset >= 10 else ctx.emit.method("to", mask, y)]
