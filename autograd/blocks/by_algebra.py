"""A widening 1×1 convolution and its batch norm in training, without ever storing the convolution's result.

The statistics follow from the moments of the input, so the convolution's epilogue can apply the norm as if it were
frozen. In backward, one dgrad takes both the filter alpha W and what comes through the statistics, and runs the
backward of the layer before as usual. `kernels/norm/batch/by_algebra.py` has the formulas.
"""

from __future__ import annotations

import functools
import inspect
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops import _torch
from tritonops.autograd import chain
from tritonops.autograd.batch_normalization.arguments import Norm, NormExtras, batch_norm_arguments
from tritonops.autograd.batch_normalization.ops import BatchNormBackwardOp, left_to_count
from tritonops.autograd.blocks.chains import ConvolutionChainOp
from tritonops.autograd.blocks.deferred import DeferredNorm
from tritonops.autograd.blocks.plan import Tail, fits, fuses_backward, takes_gate
from tritonops.autograd.common.arguments import needs_gradient
from tritonops.autograd.common.records import Gradients, Names, eager_function, save, saved
from tritonops.autograd.common.slots import slot
from tritonops.autograd.convolution.arguments import ConvCall
from tritonops.autograd.convolution.chain_producer import chain_producer
from tritonops.autograd.convolution.ops import (
    ConvolutionNormOp,
    ConvolutionOp,
    ConvolutionWgradAsOp,
    ConvolutionWgradOp,
    FrozenNorm,
    Layer,
    input_gradients,
    wanted_of_input,
)
from tritonops.autograd.convolution.producer import Producer, ProducerInputs, Saved
from tritonops.autograd.epilogue import Results, derivative_follows_from_y, given
from tritonops.codegen.builder import Builder
from tritonops.codegen.chain_epilogues import FIRST_OPERAND, Z, forward_of, input_at
from tritonops.codegen.epilogues import for_kernels
from tritonops.geometry import dense_strides
from tritonops.kernels import conv
from tritonops.kernels.arguments import IDENTITY, Epilogue, Geometry, Maybe, NormArguments
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.kernels.gemm.epilogue_backward import epilogue_backward
from tritonops.kernels.gemm.output import NO_MORE_K, MoreK, Output
from tritonops.kernels.gemm.tiling import Arithmetic
from tritonops.kernels.gemm.time_model import RATES
from tritonops.kernels.norm.batch import by_algebra as kernels
from tritonops.runtime import Spec, Target, poisoned, scratch, spec_of, target_for
from tritonops.runtime.choosing import choosing_by
from tritonops.runtime.routes import is_plain_call


def takes_algebra(call: ConvCall, weight: Tensor, tail: Tail, producer: Producer | None) -> bool:
    """Whether the block can run by algebra, and is quicker so. `weight` is the filter before its cast."""
    norm, a = tail.norm, call.input
    if not (isinstance(norm, Norm) and norm.training and norm.momentum is not None and _is_pointwise(call)):
        return False
    vectors = [vector for vector in (norm.weight, norm.bias) if vector is not None]
    if not (fuses_backward(a) and is_plain_call((a, weight, tail.residual, *norm)) and _suits(tail, call)):
        return False
    is_tracked = needs_gradient(a, weight, *vectors) if producer is None else producer.shared is None
    is_dense = all(each.is_contiguous() for each in (call.weight, *vectors)) and kernels.as_matrix(spec_of(a))
    return bool(is_tracked and is_dense) and pays(target_for(a), spec_of(a), len(weight), _passes_saved(tail))


def _is_pointwise(call: ConvCall) -> bool:
    (_, window, transposed, channels_last), weight = call.geometry, call.weight
    is_matmul = math.prod(weight.shape[2:]) == max(window.stride) == window.groups == 1 and not any(window.before)
    is_plain = call.is_batched and call.shape[2:] == call.input.shape[2:] and call.bias is None and not transposed
    return is_matmul and is_plain and channels_last and len(weight) % 8 == 0


def _suits(tail: Tail, call: ConvCall) -> bool:
    """Whether the epilogue can do all that follows the norm."""
    residual, activation = tail.residual, tail.activation
    if tail.chain:
        return False
    if (gate := tail.norm.gate) is not None:
        is_usual = isinstance(residual, Tensor) and activation.name == "relu" and tail.defer_backward
        if not (is_usual and takes_gate(call.input, gate)):
            return False
    if isinstance(residual, DeferredNorm):  # the gradient of its bias serves as Σ g
        is_summed = needs_gradient(residual.bias) and residual.bias.dtype == accumulator_dtype(call.input.dtype)  # type: ignore[union-attr]
        if not (is_summed and tail.defer_backward and activation.name == "relu"):
            return False
        residual = residual.input
    if residual is not None:
        return fits(residual, call.shape, call.input) and residual.shape == call.shape
    # Backward would read a result that the caller may write to. PyTorch keeps only ReLU's.
    return tail.defer_backward or activation.name in (None, "relu") or not derivative_follows_from_y(activation)


def _passes_saved(tail: Tail) -> int:
    """Count the passes over a tensor like z that the usual way makes, and this one does not."""
    if tail.defer_norm:  # a shortcut's norm shares its passes with the block that adds it
        return 2
    if tail.norm.gate is not None:  # dgrad stores the gradient on both sides of it, and reads y in place of a mask
        return 4
    if tail.activation.name and not (tail.defer_backward and derivative_follows_from_y(tail.activation)):
        return 3 + tail.defer_backward
    return 6 if isinstance(tail.residual, Tensor) or not tail.activation.name else 5


@functools.lru_cache(maxsize=1024)
def pays(target: Target, a: Spec, filters: int, passes: int) -> bool:
    """Whether the estimated time falls. Only bfloat16 has both the speed, and the range that M needs."""
    if a.dtype != torch.bfloat16 or target.capability < 80:  # the small kernels need NVIDIA's shared memory
        return False
    (images, channels, *sizes), ones = a.shape, (1,) * (len(a.shape) - 2)
    shapes = (images, filters, *sizes), (filters, channels, *ones)
    g, weight = (Spec(shape, dense_strides(shape, True), a.dtype) for shape in shapes)

    def dgrad_cycles(more_k: Spec | None) -> float:
        output, window = Output(a, reduces=True, dact_tensors=1, more_k=more_k), (ones, ones, (0,) * len(ones))
        arithmetic = Arithmetic.of(target, a.dtype, conv.SWITCHES)
        return inspect.unwrap(conv.plan_conv)(arithmetic, g, weight, output, window, True).main.plan.cycles

    # The usual way has three launches of its own. Beside those of its kernels this has one, a split wgrad's reduction.
    saved_cycles = passes * g.bytes / RATES.dram_bytes / target.multiprocessors + 2 * RATES.launch_latency
    cycles = saved_cycles - dgrad_cycles(a) + dgrad_cycles(None)
    return cycles / RATES.clock > kernels.added_seconds(target, a, filters)


def run_by_algebra(call: ConvCall, weight: Tensor, tail: Tail, producer: Producer | None) -> tuple[Any, Tensor]:
    """Return the block's result, and a view of the input whose gradient its backward adds."""
    a, norm, target = call.input, tail.norm, target_for(call.input)
    assert target is not None
    shortcut, residual = (tail.residual, None) if isinstance(tail.residual, DeferredNorm) else (None, tail.residual)
    dropped = None
    if norm.gate is not None:
        dropped, residual = chain.Chain(_with_drop_path(), (norm.gate, residual), a.dtype), None  # type: ignore[arg-type]
    op = call.op("conv", Epilogue(None, residual, activation=tail.activation))
    z_like, activation = slot(a, call.shape), op.epilogue.activation
    arguments, update = batch_norm_arguments("batch_norm", z_like, norm, NormExtras())
    batches = left_to_count(norm.batches, update, a)
    with torch.no_grad():
        running = update and update.running(batches)
        summary = kernels.summarize(target, a, call.weight, norm.weight, arguments.eps, running)
        mean, var = summary.stats
        layer = ConvolutionNormOp(op, FrozenNorm(norm.weight, norm.bias, mean, var, arguments.eps))
        masks = tail.defer_backward and activation.name == "relu" and tail.residual is not None
        if dropped:
            results, relu_mask = ConvolutionChainOp.of(layer, dropped, keeps_z=False).run(), None
        else:
            results, relu_mask = _run_masking(target, layer, shortcut) if masks else (layer.run(), None)

    y, z, _ = results
    kept = _Kept(a, weight, call.weight.detach(), norm.weight, norm.bias, arguments.eps, call.geometry, summary)
    own = weight, norm.weight, norm.bias, residual, shortcut and shortcut.bias
    state = kept, producer, slot(a, call.shape) if z is None else z
    z, shift, x = _apply(state, *own, *(producer.inputs if producer else ProducerInputs(a)))
    if dropped:
        return chain_producer(dropped, y, z, shift), x
    if shortcut:  # then the roles change: the consumer runs the backward of that norm, and z is its addend
        tensors = shortcut.input, y, shortcut.weight, shortcut.bias, shortcut.stats
        inputs = ProducerInputs(shortcut.input, shortcut.weight, shift, z)
        return Producer(y, inputs, Saved(activation, shortcut.eps, *tensors, relu_mask=relu_mask)), x
    reads_y = not op.epilogue.keep_preactivation and (activation.name or tail.defer_backward)
    at = Saved(activation, y=y, beta=shift, relu_mask=relu_mask) if reads_y else Saved(activation, z=z, beta=shift)
    result = Producer(y, ProducerInputs(z, beta=shift, activation_parameter=activation.parameter), at)
    return result if tail.defer_backward else result.result(), x


def _run_masking(target: Target, layer: ConvolutionNormOp, shortcut: DeferredNorm | None) -> tuple[Results, Tensor]:
    """Run a layer that ends in ReLU, perhaps after a normalized shortcut. Also return a bit for each result not ≤ 0."""
    (y, _, _), op = layer.outputs(), layer.conv
    relu_mask, results = scratch(y, (y.numel() // 8,), torch.uint8), (poisoned(y), None, None)
    activation = for_kernels(op.epilogue.activation)
    if shortcut:
        vectors = [
            each.view(-1, *[1] * (y.ndim - 2))
            for each in (*shortcut.mean_var, *given(shortcut.bias), *given(shortcut.weight))
        ]
        generate = functools.partial(forward_of, _with_shortcut(shortcut.eps, len(vectors)))
        activation = chain.for_kernels(generate, dict(enumerate((shortcut.input, *vectors), FIRST_OPERAND)), y.ndim)
    conv.convolve(target, results, op.operands, op.epilogue, layer.norm.before(activation.masking(relu_mask)))
    return results, relu_mask


@functools.cache
def _with_drop_path() -> str:
    """Trace the chain relu(z × gate + residual)."""
    builder = Builder("drop_path")
    z, gate, residual = (input_at(builder, position) for position in range(Z, Z + 3))
    return builder.finish([(z * gate + residual).relu()]).text


@functools.cache
def _with_shortcut(eps: float, vectors: int) -> str:
    """Trace the chain relu(z + norm(shortcut))."""
    builder = Builder("with_shortcut")
    inputs: list[Any] = [input_at(builder, position) for position in range(Z, Z + 2 + vectors)]
    z, shortcut, mean, var, beta, *gamma = inputs
    scale = math.prod(gamma, start=(var + eps).rsqrt())
    return builder.finish([(z + shortcut * scale + (beta - mean * scale)).relu()]).text


class _Kept(NamedTuple):
    a: Tensor
    weight: Tensor
    rounded: Tensor  # the weight in the dtype of a
    gamma: Maybe
    beta: Maybe
    eps: float
    geometry: Geometry
    summary: kernels.Summary

    def wgrad(self, dz: Tensor) -> ConvolutionWgradOp:
        return ConvolutionWgradOp(self.a, dz, 1.0, tuple(self.weight.shape[2:]), self.geometry.window, False)


def _forward(ctx: Any, state: tuple[_Kept, Producer | None, Tensor], *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return z, a vector whose gradient is the sum of z's, and the input. Only that gradient counts, not its values."""
    kept, producer, z = state
    x, weight = kept.a.view_as(kept.a), kept.weight
    ctx.set_materialize_grads(False)
    ctx.layer = Layer(kept.geometry, x.shape, weight.shape, weight.stride(), weight.dtype, producer is not None)
    # A producer's y has no history. As a result it gets one, for second derivatives.
    save(ctx, kept._replace(a=x) if producer else kept, producer and producer.saved)
    return z.detach(), kept.summary.stats[0].detach(), x


def _backward(ctx: Any, needs: Names, g: Maybe, sums: Maybe, skip: Maybe) -> Gradients:
    if g is None and not ctx.layer.has_producer:  # the saved tensors may be freed or updated by now
        return {"input": skip}
    (kept, producer), wanted = saved(ctx), wanted_of_input(needs)
    dz, weight, more_k = g, kept.summary.scaled, NO_MORE_K
    grads: Gradients = {}
    if g is not None and not torch.is_grad_enabled() and is_plain_call((g, sums, skip)) and (target := target_for(g)):
        grads, more_k = _by_algebra(target, kept, needs, g, sums)
        producer = producer or Saved(IDENTITY, y=kept.a)
    elif g is not None:
        grads, dz, weight = _step_by_step(kept, g)
    grads |= input_gradients(ctx.layer, dz, weight, 1.0, skip, None, producer, wanted, more_k)
    return {name: grad for name, grad in (grads | {"residual": g, "shortcut_sums": sums}).items() if name in needs}


def _by_algebra(target: Target, kept: _Kept, needs: Names, g: Tensor, sums: Maybe) -> tuple[Gradients, MoreK]:
    """Return the parameters' gradients, and a M + c: the part of the input's that comes through the statistics."""
    a, weight, wide = kept.a, kept.weight, accumulator_dtype(g.dtype)
    if sums is None:
        epilogue_backward(target, g, 1, dbias=(sums := scratch(g, (len(weight),), wide)))
    with choosing_by(None):  # The means are yet to cancel in this product, which cuDNN would round first.
        products, _ = ConvolutionWgradAsOp(kept.wgrad(g), wide, False).run()
    square, more_k = (a.shape[1], *weight.shape[1:]), NO_MORE_K
    if wanted_of_input(needs):
        more_k = MoreK(a, scratch(a, square, a.dtype), scratch(a, square[:1], wide))
    dweight = scratch(a, weight.shape, weight.dtype) if "weight" in needs else None
    vectors: Any = ("norm_weight", kept.gamma), ("norm_bias", kept.beta)
    dgamma, dbeta = (poisoned(torch.empty_like(vector)) if name in needs else None for name, vector in vectors)
    operands = a, kept.rounded, kept.gamma, kept.eps, kept.summary, products, sums.contiguous()
    kernels.finish_gradients(target, (dweight, dgamma, dbeta, more_k.matrix, more_k.constant), *operands)
    return {"weight": dweight, "norm_weight": dgamma, "norm_bias": dbeta}, more_k


def _step_by_step(kept: _Kept, g: Tensor) -> tuple[Gradients, Tensor, Tensor]:
    """Return the parameters' gradients, that of z and the filter, the usual way: from ops that have derivatives."""
    with _torch.no_autocast():
        weight = kept.weight.to(kept.a.dtype)
        z, _, _ = ConvolutionOp(kept.a, weight, Epilogue(), kept.geometry).run()
        norm = NormArguments(z, kept.gamma, kept.beta, None, kept.summary.stats, None, None, kept.eps)
        found: Any = BatchNormBackwardOp(g, norm, None, ("input", "weight", "bias")).gradients()
        grads = {"weight": kept.wgrad(found["input"]).run(), "norm_weight": found["weight"], "norm_bias": found["bias"]}
    return grads, found["input"], weight


_INPUTS = "weight", "norm_weight", "norm_bias", "residual", "shortcut_sums", *ProducerInputs._fields
_apply = eager_function("_NormByAlgebra", _INPUTS, _forward, _backward)
