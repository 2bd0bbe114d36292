"""Decides how much of a block one call can fuse. Nothing here launches a kernel or allocates a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.batch_normalization.arguments import Norm
from tritonops.autograd.chain import Chain
from tritonops.autograd.common.arguments import dtype_under_autocast, needs_gradient
from tritonops.autograd.convolution.arguments import ConvCall, ConvLayer
from tritonops.autograd.convolution.producer import Producer
from tritonops.autograd.epilogue import derivative_follows_from_y
from tritonops.autograd.scaling import Affine, Scaling, may_fold
from tritonops.geometry import broadcasts_to
from tritonops.kernels.arguments import IDENTITY, Activation, NormArguments
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.runtime import spec_of, target_for
from tritonops.runtime.routes import is_plain_call, is_recorded

# Where a linear layer may run as a 1×1 convolution. In float32 the two have different switches for TF32.
LINEAR_AS_CONV_DTYPES = (torch.float16, torch.bfloat16, torch.float64)


class LinearLayer(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


class Tail(NamedTuple):
    """The steps of a block after its product, and what the fusion pass allows the block. `block` describes each."""

    norm: Any  # a `Norm`, a `Scaling` or None
    residual: Any = None
    activation: Activation = IDENTITY
    defer_backward: bool = False
    return_input: bool = False
    defer_norm: bool = False
    norm_groups: int | None = None
    chain: Chain | None = None  # in place of an activation

    @property
    def parameters(self) -> tuple[Any, ...]:
        """What the activation reads besides its argument."""
        return self.chain.operands if self.chain else (self.activation.slope,)


class ConvBlockPlan(NamedTuple):
    """How a block with a convolution runs.

    - "inference": the epilogue applies a frozen norm too, and nothing is kept for a backward.
    - "folded": the same forward, but for backward the norm is part of the weight. That backward is chained.
    - "chained": the backward is fused with that of a neighbouring layer, or of the weight's cast.
    - "plain": a convolution with a backward of its own.
    """

    route: Literal["inference", "folded", "chained", "plain"]
    finishes: bool = True  # the epilogue applies the residual and the activation, which leaves no tail to run
    measures: bool = False  # it makes the statistics of the batch norm after it
    norm_groups: int = 0  # it makes those of a group norm with this many groups
    defers: bool = False  # the result is a `Producer`
    hands_on_input: bool = False  # dgrad's epilogue adds the gradient from the input's other users


def plan_conv_block(input: Tensor, conv: ConvLayer, call: ConvCall, tail: Tail, has_producer: bool) -> ConvBlockPlan:
    """Choose the route of a block. `call` is `conv` on `input`, checked and cast."""
    norm, x, residual_fits = tail.norm, call.input, fits(tail.residual, call.shape, call.input)
    chain_fits = tail.chain is not None and tail.chain.fits(call.shape, x)
    residual_fits = residual_fits and (chain_fits or tail.chain is None)
    folds = _folds_norm(input, conv, call, norm, has_producer or needs_gradient(tail.residual))
    if (norm or chain_fits) and residual_fits and not (folds or has_producer) and can_infer(call, tail):
        return ConvBlockPlan("inference")
    finishes, is_batch = residual_fits and (folds or norm is None), call.is_batched and math.prod(call.shape) > 0
    may_chain = is_batch and fuses_backward(x)
    finishes = finishes and (may_chain or not chain_fits)
    measures = bool(norm and norm.training and is_batch and is_on_kernels(x))
    groups = _groups_to_measure(call, tail.norm_groups) if finishes and is_batch and not (folds or chain_fits) else 0
    defers = may_chain and finishes and tail.defer_backward and _has_work_to_defer(call, tail, folds, has_producer)
    # A cast or a padded copy puts another op between this convolution and its input.
    hands_on = has_producer or (may_chain and tail.return_input and x is input and input.requires_grad)
    is_chained = defers or hands_on or (may_chain and (skips_cast(conv, call) or (finishes and chain_fits)))
    route: Any = "folded" if folds else "chained" if is_chained else "plain"
    return ConvBlockPlan(route, finishes, measures, groups, defers, hands_on)


def skips_cast(conv: ConvLayer, call: ConvCall) -> bool:
    """Whether a chained backward can give the weight its gradient straight in its own dtype and layout."""
    return call.weight is not conv.weight and needs_gradient(conv.weight)


def _has_work_to_defer(call: ConvCall, tail: Tail, folds: bool, has_producer: bool) -> bool:
    """Whether backward will apply an activation's derivative or sum a bias's gradient."""
    if tail.activation.name:
        return folds or has_producer or needs_gradient(call.input, call.weight, call.bias, tail.residual)
    if not folds:
        return needs_gradient(call.bias)
    has_bias = call.bias is not None or tail.norm.bias is not None or tail.norm.running_mean is not None
    return has_bias and needs_gradient(call.weight, call.bias, *tail.norm.vectors)


def _groups_to_measure(call: ConvCall, groups: int | None) -> int:
    """Return the groups whose statistics the epilogue should make, or 0.

    An instance norm of small images is one launch that measures from cache, and cannot be bettered.
    """
    channels = call.shape[1]
    if groups is None or is_recorded() or not is_on_kernels(call.input) or channels % (groups := groups or channels):
        return 0
    return groups if groups < channels or math.prod(call.shape[2:]) >= 4096 else 0


def reads_as_it_is(conv: ConvLayer, producer: Producer) -> bool:
    """Whether no cast, padded copy or change of shape lies between the two."""
    y, is_padded = producer.y, conv.padding_mode != "zeros"
    return not is_padded and producer.rows is None and y.ndim == conv.weight.ndim and y.dtype == dtype_under_autocast(y)


def is_on_kernels(tensor: Tensor) -> bool:
    """Whether our kernels serve it. A traced call counts, since only PyTorch's own CPU ops gain nothing from fusion."""
    return not is_plain_call((tensor,)) or target_for(tensor) is not None


def fuses_backward(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and not is_recorded() and is_on_kernels(tensor) and tensor.numel() > 0


def fits(residual: Any, shape: Sequence[int], like: Tensor) -> bool:
    """Whether adding it changes neither the shape nor the dtype."""
    if residual is None:
        return True
    if not isinstance(residual, Tensor) or (residual.dtype, residual.device) != (like.dtype, like.device):
        return False
    return broadcasts_to(residual.shape, shape)


def can_infer(call: ConvCall, tail: Tail) -> bool:
    """Whether the norm, if any, is frozen, and no gradient is needed."""
    norm, x = tail.norm, call.input
    if (norm and norm.training) or is_recorded() or not (call.is_batched and is_on_kernels(x)):
        return False
    if needs_gradient(x, call.weight, call.bias, tail.residual, tail.activation.slope, *(norm or ())):
        return False
    return math.prod(call.shape) > 0 and (norm is None or _is_frozen(norm, call))


def _is_frozen(norm: Norm | Scaling, call: ConvCall) -> bool:
    """Whether it has frozen statistics, and suits the call's result. If not, `batch_norm` says what is wrong."""
    if isinstance(norm, Scaling):
        return False
    x, vectors = call.input, [vector for vector in norm.vectors if vector is not None]
    shape, dtypes = (call.shape[1],), (x.dtype, accumulator_dtype(x.dtype))
    fit = all(vector.shape == shape and vector.dtype in dtypes and vector.device == x.device for vector in vectors)
    has_statistics = norm.running_mean is not None and norm.running_var is not None
    return fit and not norm.training and (has_statistics or isinstance(norm, Affine)) and norm.eps >= 0


def _folds_norm(x: Tensor, conv: ConvLayer, call: ConvCall, norm: Any, is_tracked: bool) -> bool:
    """Whether backward should see a frozen norm as part of the weight. That stores nothing, and takes no pass."""
    if not isinstance(norm, Norm) or norm.training or not (call.is_batched and fuses_backward(x)):
        return False
    if needs_gradient(norm.running_mean, norm.running_var) or (conv.transposed and conv.groups != 1):
        return False
    if not (is_tracked or needs_gradient(x, conv.weight, conv.bias, norm.weight, norm.bias)):
        return False
    is_large = x.numel() * call.shape[1] >= conv.weight.numel() * x.shape[1]
    return _is_frozen(norm, call) and may_fold(conv.weight, call.input.dtype, is_large)


def can_run_as_conv(input: Any, product: LinearLayer, tail: Tail) -> bool:
    """Whether a 1×1 convolution runs the same matmuls. Its backward, a scale and a chain can then be fused."""
    weight, bias = product
    if isinstance(input, Producer):
        x, rows, width = input.y, input.rows, input.y.shape[1:2]
    else:
        x, rows, width = input, tuple(input.shape[:-1]) if input.is_contiguous() else None, input.shape[-1:]
    is_longer = isinstance(tail.norm, Scaling) or tail.chain is not None
    gains = is_on_kernels(x) and not is_recorded() if is_longer else fuses_backward(x)
    if isinstance(tail.norm, Norm) or not (rows and gains and x.numel() and weight.numel() and weight.is_contiguous()):
        return False
    if weight.shape[1:] != width or any(size % 8 for size in weight.shape):
        return False
    if bias is not None and bias.shape != weight.shape[:1]:
        return False
    dtypes = {dtype_under_autocast(tensor) for tensor in (x, weight, bias) if tensor is not None}
    if tail.residual is not None:
        if getattr(tail.residual, "shape", None) != (*rows, weight.shape[0]):
            return False
        dtypes.add(tail.residual.dtype)
    return len(dtypes) == 1 and dtypes.issubset(LINEAR_AS_CONV_DTYPES)


def takes_gate(z: Tensor, gate: Tensor) -> bool:
    """Whether the norm's kernels can multiply by it: a factor for each image, which needs no gradient."""
    if is_recorded() or needs_gradient(gate) or gate.shape != (len(z), *[1] * (z.ndim - 1)):
        return False
    return (gate.dtype, gate.device) == (z.dtype, z.device) and gate.is_contiguous()


def takes_shortcut(z: Tensor, tail: Tail) -> bool:
    """Whether its norm can apply the residual's too: on a like batch, with one eps and every gradient wanted."""
    norm, other, activation = tail.norm, tail.residual, tail.activation
    pairs = (z, other.input), (norm.weight, other.weight), (norm.bias, other.bias)
    is_alike = all(needs_gradient(a) and needs_gradient(b) and spec_of(a) == spec_of(b) for a, b in pairs)
    reads_y = activation.name and type(activation.slope) is float and derivative_follows_from_y(activation)
    return bool(is_alike and reads_y and norm.training and norm.running_mean is not None and norm.eps == other.eps)


def plan_norm(norm: NormArguments, updates: bool, tail: Tail) -> Literal["deferred", "producer", "plain"]:
    """Choose whether a batch norm is left to the block that adds it, leaves its backward to a dgrad, or runs whole."""
    z, activation = norm.input, norm.activation
    may_wait = tail.defer_norm and updates and norm.stats is not None and norm.gate is None
    if may_wait and fuses_backward(z) and is_plain_call((z,)):
        return "deferred"
    # With a residual, dgrad takes the activation's derivative only from y, which the next layer keeps anyway.
    reads_y = norm.residual is not None and activation.name is not None
    if not tail.defer_backward or (reads_y and not derivative_follows_from_y(activation)):
        return "plain"
    # With frozen statistics the norm's backward is one pass already, so only a residual's gradient is a gain.
    gains = norm.mean is None or (reads_y and not needs_gradient(norm.mean, norm.var))
    is_tracked = needs_gradient(z, norm.weight, norm.bias, norm.residual)
    return "producer" if gains and is_tracked and fuses_backward(z) else "plain"
