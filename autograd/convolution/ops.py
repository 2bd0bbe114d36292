"""The ops behind every convolution. fprop, dgrad and wgrad are each other's derivatives, to any order.

dgrad has no op of its own, since it is a transposed convolution.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import conv_flop_count, flop_registry

from tritonops.autograd.common.arguments import empty, empty_stats, is_channels_last
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names, save, saved
from tritonops.autograd.convolution.depthwise import depthwise_backward
from tritonops.autograd.convolution.producer import (
    Dgrad,
    DgradWithDactOp,
    Kept,
    ProducerInputs,
    Saved,
)
from tritonops.autograd.epilogue import KeptEpilogue, Results, epilogue_outputs
from tritonops.codegen.epilogues import for_kernels
from tritonops.geometry import Ints, prefers_channels_last
from tritonops.kernels import conv as kernels
from tritonops.kernels.arguments import ConvWindow, Epilogue, Geometry, Maybe, SymInt, SymInts
from tritonops.kernels.common.activations import KernelActivation
from tritonops.kernels.conv import pad as pad_kernels
from tritonops.kernels.gemm.output import NO_MORE_K, MoreK
from tritonops.reference import convolution as reference
from tritonops.reference.batch_normalization import widened
from tritonops.reference.epilogue import finish
from tritonops.runtime import Target, target_for
from tritonops.runtime.routes import is_plain_call


class ConvolutionOp(Operator, name="convolution"):
    """fprop with its epilogue or, if `transposed`, dgrad with it. `sizes` are the result's spatial sizes."""

    input: Tensor
    weight: Tensor
    epilogue: Epilogue
    geometry: Geometry

    @property
    def operands(self) -> kernels.Operands:
        return kernels.Operands(self.input, self.weight, self.geometry.window.per_axis, self.geometry.transposed)

    @property
    def layer(self) -> kernels.NormAct:
        return kernels.NormAct(for_kernels(self.epilogue.activation))

    @property
    def takes_slice(self) -> bool:
        """A preactivation must have the strides of y, and a result with statistics is on its way to a batch norm."""
        return not (self.epilogue.keep_preactivation or self.epilogue.return_stats)

    def outputs(self) -> Results:
        x, geometry = self.input, self.geometry
        channels = geometry.window.groups * self.weight.shape[1] if geometry.transposed else self.weight.shape[0]
        y = empty(x, (x.shape[0], channels, *geometry.sizes), geometry.channels_last, self.weight.dtype)
        return epilogue_outputs(y, 1, self.epilogue)

    def kernels(self, target: Target, results: Results) -> None:
        kernels.convolve(target, results, self.operands, self.epilogue, self.layer)

    def reference(self) -> Results:
        return reference.convolve(self.input, self.weight, self.epilogue, self.geometry)

    def flops(self) -> int:
        x, weight = list(self.input.shape), list(self.weight.shape)
        return conv_flop_count(x, weight, [x[0], 0, *self.geometry.sizes], self.geometry.transposed)

    def setup_context(self, ctx: Any, output: Results) -> None:
        x, weight, epilogue = self.input, self.weight, KeptEpilogue.of(ctx, self.epilogue, output)
        ctx.layer = Layer(self.geometry, x.shape, weight.shape, weight.stride(), weight.dtype)
        save(ctx, x if weight.requires_grad else None, weight if x.requires_grad else None, epilogue, None)

    @staticmethod
    def backward(ctx: Any, needs: Names, dy: Maybe, dz: Maybe, _: Maybe) -> Gradients:
        return convolution_backward(ctx, needs, dy, dz)


class ConvolutionGroupStatsOp(ConvolutionOp, name="convolution_group_stats"):
    """A convolution whose statistics are (2, N × norm_groups): what a group norm of its result needs."""

    norm_groups: SymInt

    def outputs(self) -> Results:
        y, preactivation, _ = super().outputs()
        return y, preactivation, empty_stats(y, y.shape[0] * self.norm_groups)

    def kernels(self, target: Target, results: Results) -> None:
        group = results[0].shape[1] // self.norm_groups
        kernels.convolve(target, results, self.operands, self.epilogue, self.layer, group)

    def reference(self) -> Results:
        y, preactivation, _ = super().reference()
        variance, mean = torch.var_mean(widened(y).reshape(len(y) * self.norm_groups, -1), 1, correction=0)
        return y, preactivation, torch.stack((mean, variance))


class Layer(NamedTuple):
    """What a convolution's backward knows besides the saved tensors. The weight is the one that takes the gradient."""

    geometry: Geometry
    input_shape: Ints
    weight_shape: Ints
    weight_strides: Ints
    weight_dtype: torch.dtype
    has_producer: bool = False


def _bare_conv(source: Tensor, weight: Tensor, alpha: float, geometry: Geometry, skip: Maybe = None) -> Tensor:
    """Compute alpha × (fprop or, for a transposed geometry, dgrad) + skip."""
    return ConvolutionOp(source, weight, Epilogue(None, skip, alpha), geometry).run()[0]


def _wgrad_reads_planes(dy: Tensor) -> bool:
    """Whether wgrad is faster on this channels-first gradient than on its copy, as a large one is in TF32 on sm_90."""
    if not (dy.dtype is torch.float32 and is_plain_call((dy,)) and dy.nbytes >= 6e6 and dy.is_contiguous()):
        return False
    target, plane = target_for(dy), dy.stride(1)
    is_hopper = target is not None and target.capability == 90
    return is_hopper and plane % 4 == 0 and plane >= 32 and kernels.SWITCHES.fp32_precision == "tf32"


def convolution_backward(
    ctx: Any, needs: Names, dy: Maybe, dz: Maybe, skip: Maybe = None, dshared: Maybe = None
) -> Gradients:
    """Run the backward of any convolution: through its epilogue, then wgrad, then dgrad.

    `dz` is the gradient of the preactivation. Only `chained.py` saves a producer or gives a `skip`. With a producer,
    the gradients of its `ProducerInputs` take the place of the input's. `skip` is the gradient from the input's other
    users, which dgrad's epilogue adds. `dshared` is the same for the z of a chain.
    """
    layer: Layer = ctx.layer
    epilogue: KeptEpilogue
    producer: Kept | None
    given = dy if dz is None else dz
    if given is None and not layer.has_producer:  # the saved tensors are not needed, and may be freed or updated by now
        return {"input": skip}
    x, weight, epilogue, producer = saved(ctx)
    wanted = wanted_of_input(needs)
    window, transposed, alpha = layer.geometry.window, layer.geometry.transposed, epilogue.alpha

    # dgrad and wgrad would each repack a channels-first gradient, so do that once for both.
    repack = bool(wanted) and "weight" in needs and layer.weight_shape[1] > 1
    repack = repack and given is not None and given.stride(1) != 1 and not given.is_meta and bool(target_for(given))
    # If nothing else needs a pass over dy, wgrad may make the bias's gradient on its way.
    is_first_order = not torch.is_grad_enabled()
    sums_dy = is_first_order and "weight" in needs and "bias" in needs
    sums_dy = sums_dy and not (epilogue.activation.name or repack or transposed)
    is_copied = repack and is_first_order and dz is None and not (epilogue.activation.name or transposed)
    dz, grads = epilogue.backward(needs, dy, dz, 1, repack, sums=not sums_dy)

    if "weight" in needs and dz is not None:
        grad = dy if dy is not None and is_copied and _wgrad_reads_planes(dy) else dz
        (left, right), kernel = (grad, x) if transposed else (x, grad), tuple(layer.weight_shape[2:])
        channels_last = prefers_channels_last(layer.weight_shape, layer.weight_strides)
        is_depthwise = window.groups == layer.weight_shape[0] > 1 and alpha == 1 and not (transposed or sums_dy)
        if is_depthwise and isinstance(producer, Saved) and is_first_order:
            both = DgradWithDactOp(Dgrad(dz, weight, skip, window, True), wanted, producer)
            if target := both.dgrad.target():
                dweight = empty(dz, layer.weight_shape, channels_last, layer.weight_dtype)
                if found := depthwise_backward(target, both, dweight):
                    return grads | found | {"weight": dweight}
        wgrad = ConvolutionWgradOp(left, right, alpha, kernel, window, channels_last)
        if sums_dy:
            grads["weight"], grads["bias"] = ConvolutionWgradAsOp(wgrad, layer.weight_dtype, True).run()
        elif is_first_order and layer.weight_dtype != dz.dtype:
            grads["weight"], _ = ConvolutionWgradAsOp(wgrad, layer.weight_dtype, False).run()
        else:
            grads["weight"] = wgrad.run()

    return grads | input_gradients(layer, dz, weight, alpha, skip, dshared, producer, wanted)


def wanted_of_input(needs: Names) -> Names:
    """Return the names that stand for a convolution's input: its own, or those of its producer's inputs."""
    return tuple([name for name in needs if name in ProducerInputs._fields or isinstance(name, int)])


def input_gradients(
    layer: Layer,
    dz: Maybe,
    weight: Tensor,
    alpha: float,
    skip: Maybe,
    dshared: Maybe,
    producer: Kept | None,
    wanted: Names,
    more_k: MoreK = NO_MORE_K,
) -> Gradients:
    """Run dgrad, and the backward of the producer. `more_k` needs one, and a first derivative on our kernels."""
    if not wanted:
        return {}
    _, window, transposed, channels_last = layer.geometry
    if producer and dz is not None and not torch.is_grad_enabled():
        found = producer.with_dgrad(wanted, Dgrad(dz, weight, skip, window, not transposed, more_k), dshared)
        if found is not None:
            return found
    # Otherwise the same steps run as separate ops, which have derivatives.
    geometry = Geometry(tuple(layer.input_shape[2:]), window, not transposed, channels_last)
    dx = skip if dz is None else _bare_conv(dz, weight, alpha, geometry, skip)
    return producer.backward(wanted, dx, dshared) if producer else {"input": dx}


class FrozenNorm(NamedTuple):
    """A batch norm by known statistics. Without `mean` and `var`, it only multiplies by `gamma` and adds `shift`."""

    gamma: Maybe = None
    shift: Maybe = None
    mean: Maybe = None
    var: Maybe = None
    eps: float = 0.0

    def before(self, activation: KernelActivation) -> kernels.NormAct:
        """Return the norm and this activation as a kernel takes them."""
        gamma, shift, mean, var, eps = self
        vectors: Any = None if gamma is None and mean is None else (gamma, shift, mean, var)
        return kernels.NormAct(activation, vectors, eps)


class ConvolutionNormOp(Operator, name="convolution_norm"):
    """activation(norm(convolution + bias) + residual), and the activation's argument. It has no gradient."""

    conv: ConvolutionOp
    norm: FrozenNorm

    @property
    def takes_slice(self) -> bool:
        return self.conv.takes_slice

    def outputs(self) -> Results:
        return self.conv.outputs()

    @property
    def layer(self) -> kernels.NormAct:
        return self.norm.before(for_kernels(self.conv.epilogue.activation))

    def kernels(self, target: Target, results: Results) -> None:
        """Fill the results, of which y may be a slice of a larger tensor."""
        kernels.convolve(target, results, self.conv.operands, self.conv.epilogue, self.layer)

    def reference(self) -> Results:
        conv, (gamma, shift, mean, var, eps) = self.conv, self.norm
        z, _, _ = reference.convolve(
            conv.input.to(conv.weight.dtype), conv.weight, Epilogue(conv.epilogue.bias), conv.geometry
        )
        z = widened(z).movedim(1, -1)
        z = z if mean is None or var is None else (z - mean) * (widened(var) + eps).rsqrt()
        y, z, _ = finish((z if gamma is None else z * gamma).movedim(-1, 1), 1, conv.epilogue._replace(bias=shift))
        return y, z.clone(), None

    def flops(self) -> int:
        return self.conv.flops()


class ConvolutionWgradOp(Operator, name="convolution_wgrad"):
    """alpha × the gradient of fprop's weight."""

    x: Tensor
    dy: Tensor
    alpha: float
    kernel: SymInts
    window: ConvWindow
    channels_last: bool

    @property
    def shape(self) -> Ints:
        return self.dy.shape[1], self.x.shape[1] // self.window.groups, *self.kernel

    def outputs(self) -> Tensor:
        return empty(self.x, self.shape, self.channels_last)

    def kernels(self, target: Target, dw: Tensor) -> None:
        kernels.wgrad(target, dw, self.x, self.dy, self.alpha, self.window)

    def reference(self) -> Tensor:
        return reference.wgrad(self.x, self.dy, self.alpha, self.kernel, self.window)

    def flops(self) -> int:
        """Count by PyTorch's own formula, so that the two counts agree even where it overlooks groups."""
        (stride, dilation, before, groups), shape = self.window, self.shape
        arguments = self.dy, self.x, shape, None, stride, before, dilation, False, [0], groups, [False, True, False]
        return flop_registry[torch.ops.aten.convolution_backward](*arguments, out_val=(None, shape, None))

    def setup_context(self, ctx: Any, output: Any) -> None:
        save(ctx, self)

    @staticmethod
    def backward(ctx: Any, needs: Names, weight: Tensor) -> Gradients:
        op: ConvolutionWgradOp = saved(ctx)[0]

        def convolved(source: Tensor, like: Tensor, transposed: bool) -> Tensor:
            geometry = Geometry(tuple(like.shape[2:]), op.window, transposed, is_channels_last(like))
            return _bare_conv(source, weight, op.alpha, geometry)

        return {
            "x": convolved(op.dy, op.x, True) if "x" in needs else None,
            "dy": convolved(op.x, op.dy, False) if "dy" in needs else None,
        }


class ConvolutionWgradAsOp(Operator, name="convolution_wgrad_as"):
    """wgrad, written from the float32 sums straight in the dtype of a weight that autocast has cast.

    With `sums_dy` it gives the bias's gradient too. It has no derivative.
    """

    wgrad: ConvolutionWgradOp
    dtype: torch.dtype
    sums_dy: bool

    def outputs(self) -> tuple[Tensor, Maybe]:
        dy = self.wgrad.dy
        dweight = empty(dy, self.wgrad.shape, self.wgrad.channels_last, self.dtype)
        return dweight, dy.new_empty((dy.shape[1],)) if self.sums_dy else None

    def kernels(self, target: Target, results: Any) -> None:
        dweight, dbias = results
        kernels.wgrad(target, dweight, self.wgrad.x, self.wgrad.dy, self.wgrad.alpha, self.wgrad.window, dbias)

    def reference(self) -> tuple[Tensor, Maybe]:
        dy = self.wgrad.dy
        return self.wgrad.reference(), widened(dy).sum((0, *range(2, dy.ndim))) if self.sums_dy else None

    def flops(self) -> int:
        return self.wgrad.flops()


class BorderOp(Operator, name="border"):
    """The input padded in a `mode` other than zeros or, if `fold`, with such padding added back onto its originals."""

    input: Tensor
    before: Ints
    after: Ints
    mode: str
    fold: bool
    channels_last: bool

    def outputs(self) -> Tensor:
        x, sign = self.input, -1 if self.fold else 1
        sizes = (size + sign * (a + b) for size, a, b in zip(x.shape[2:], self.before, self.after, strict=True))
        return empty(x, (*x.shape[:2], *sizes), self.channels_last)

    def kernels(self, target: Target, y: Tensor) -> None:
        pad_kernels.pad(target, y, self.input, self.before, self.after, self.mode, self.fold, self.channels_last)

    def reference(self) -> Tensor:
        return reference.pad(self.input, self.before, self.after, self.mode, self.fold)

    def setup_context(self, ctx: Any, output: Any) -> None:
        ctx.reverse = self.before, self.after, self.mode, not self.fold, is_channels_last(self.input)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Tensor) -> Gradients:
        return {"input": BorderOp(grad, *ctx.reverse).run()}
