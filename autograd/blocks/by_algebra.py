"""A widening 1×1 convolution and its batch norm in training, without ever storing the convolution's result.

The statistics follow from the moments of the input, so the convolution's epilogue can apply the norm as if it were
frozen. Autograd sees two steps. The first is a convolution by the constant filter alpha W, whose dgrad runs the
backward of the layer before as usual. The second gives the parameters their gradients, and the input what comes through
the statistics, which that dgrad takes as its skip. `kernels/norm/batch/by_algebra.py` has the formulas.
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
from tritonops.autograd.batch_normalization.ops import BatchNormBackwardOp
from tritonops.autograd.blocks.chains import ConvolutionChainOp
from tritonops.autograd.blocks.plan import Tail, fits, fuses_backward, takes_gate
from tritonops.autograd.common.arguments import needs_gradient
from tritonops.autograd.common.records import Gradients, Names, eager_function, save, saved
from tritonops.autograd.convolution.arguments import ConvCall
from tritonops.autograd.convolution.chain_producer import ChainProducer
from tritonops.autograd.convolution.chained import ChainedConvolution
from tritonops.autograd.convolution.ops import (
    ConvolutionNormOp,
    ConvolutionOp,
    ConvolutionWgradAsOp,
    ConvolutionWgradOp,
    FrozenNorm,
)
from tritonops.autograd.convolution.producer import Producer, ProducerInputs, Saved
from tritonops.autograd.epilogue import Results, derivative_follows_from_y, given
from tritonops.codegen.builder import Builder
from tritonops.codegen.chain_epilogues import FIRST_OPERAND, Z, forward_of, input_at
from tritonops.codegen.epilogues import for_kernels
from tritonops.kernels import conv
from tritonops.kernels.arguments import Epilogue, Geometry, Maybe, NormArguments
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.kernels.gemm.epilogue_backward import epilogue_backward
from tritonops.kernels.gemm.output import Output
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
    is_tracked = needs_gradient(a, weight, *vectors) if producer is None else getattr(producer, "shared", None) is None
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
    if isinstance(residual, NormArguments):  # the gradient of its bias serves as Σ g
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
    rank, channels = len(a.shape) - 2, a.shape[1]
    square = Spec((channels, channels, *[1] * rank), (channels, *[1] * (rank + 1)), a.dtype)
    window = (1,) * rank, (1,) * rank, (0,) * rank
    correction = inspect.unwrap(conv.plan_conv)(
        Arithmetic.of(target, a.dtype, conv.SWITCHES), a, square, Output(a), window, False
    )
    traffic = passes * a.bytes * filters / channels - a.bytes  # dgrad reads the correction
    # The usual way has three launches of its own, and this one, beside those of its kernels, two.
    cycles = traffic / RATES.dram_bytes / target.multiprocessors + RATES.launch_latency - correction.main.plan.cycles
    return cycles / RATES.clock > kernels.added_seconds(target, a, filters)


class _Computed(NamedTuple):
    """Stands for an op whose results are known."""

    results: Results

    def run(self) -> Results:
        return self.results


def run_by_algebra(call: ConvCall, weight: Tensor, tail: Tail, producer: Producer | None) -> tuple[Any, Tensor]:
    """Return the block's result, and a view of the input whose gradient its backward adds."""
    a, norm, target = call.input, tail.norm, target_for(call.input)
    assert target is not None
    shortcut, residual = (tail.residual, None) if isinstance(tail.residual, NormArguments) else (None, tail.residual)
    dropped = None
    if norm.gate is not None:
        dropped, residual = chain.Chain(_with_drop_path(), (norm.gate, residual), a.dtype), None  # type: ignore[arg-type]
    op = call.op("conv", Epilogue(None, residual, activation=tail.activation))
    z_like, activation = a.new_empty_strided(call.shape, (0,) * a.ndim), op.epilogue.activation
    arguments, update = batch_norm_arguments("batch_norm", z_like, norm, NormExtras())
    batches = norm.batches if update is not None and getattr(norm.batches, "device", None) == a.device else None
    if batches is not norm.batches:
        norm.batches.add_(1)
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

    folded = ConvolutionOp(a, summary.scaled, Epilogue(), call.geometry)
    made, _, x = ChainedConvolution(folded, summary.scaled, producer, True, _Computed(results)).run()
    kept = _Kept(x, weight, call.weight.detach(), norm.weight, norm.bias, arguments.eps, call.geometry, summary)
    z, shift, x = _apply(
        kept, made.inputs.input, x, weight, norm.weight, norm.bias, residual, shortcut and shortcut.bias
    )
    if dropped:
        return ChainProducer.of(dropped, made.y, z, shift), x
    if shortcut:  # then the roles change: the consumer runs the backward of that norm, and z is its addend
        tensors = shortcut.input, made.y, shortcut.weight, shortcut.bias, shortcut.stats
        inputs = ProducerInputs(shortcut.input, shortcut.weight, shift, z)
        return Producer(made.y, inputs, Saved(activation, shortcut.eps, *tensors, relu_mask=relu_mask)), x
    reads_y = not op.epilogue.keep_preactivation and (activation.name or tail.defer_backward)
    at = Saved(activation, y=made.y, beta=shift, relu_mask=relu_mask) if reads_y else Saved(activation, z=z, beta=shift)
    result = Producer(made.y, ProducerInputs(z, beta=shift, activation_parameter=activation.parameter), at)
    return result if tail.defer_backward else result.result(), x


def _run_masking(target: Target, layer: ConvolutionNormOp, shortcut: NormArguments | None) -> tuple[Results, Tensor]:
    """Run a layer that ends in ReLU, perhaps after a normalized shortcut. Also return a bit for each result not ≤ 0."""
    (y, _, _), op, (gamma, beta, mean, var, eps) = layer.outputs(), layer.conv, layer.norm
    relu_mask, results = scratch(y, (y.numel() // 8,), torch.uint8), (poisoned(y), None, None)
    activation = for_kernels(op.epilogue.activation)
    if shortcut:
        vectors = [
            each.view(-1, *[1] * (y.ndim - 2))
            for each in (*shortcut.mean_var, *given(shortcut.bias), *given(shortcut.weight))
        ]
        generate = functools.partial(forward_of, _with_shortcut(shortcut.eps, len(vectors)))
        activation = chain.for_kernels(generate, dict(enumerate((shortcut.input, *vectors), FIRST_OPERAND)), y.ndim)
    norm: Any = gamma, beta, mean, var
    conv.convolve(target, results, op.operands, op.epilogue, conv.NormAct(activation.masking(relu_mask), norm, eps))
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

    def convolve(self, source: Tensor, weight: Tensor, epilogue: Epilogue, transposed: bool = False) -> Tensor:
        return ConvolutionOp(source, weight, epilogue, self.geometry._replace(transposed=transposed)).run()[0]

    def wgrad(self, dz: Tensor) -> ConvolutionWgradOp:
        return ConvolutionWgradOp(self.a, dz, 1.0, tuple(self.weight.shape[2:]), self.geometry.window, False)


def _forward(ctx: Any, kept: _Kept, z: Tensor, a: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return z, a vector whose gradient is the sum of z's, and the input. Only that gradient counts, not its values."""
    ctx.set_materialize_grads(False)
    save(ctx, kept)
    return z.detach(), kept.summary.stats[0].detach(), a.view_as(a)


def _backward(ctx: Any, needs: Names, g: Maybe, sums: Maybe, skip: Maybe) -> Gradients:
    if g is None:
        return {"a": skip}
    kept: _Kept = saved(ctx)[0]
    if torch.is_grad_enabled() or not is_plain_call((g, sums, skip)) or (target := target_for(g)) is None:
        grads = _step_by_step(kept, g, skip)
    else:
        grads = _by_algebra(target, kept, needs, g, sums, skip)
    return {name: grad for name, grad in (grads | {"residual": g, "shortcut_beta": sums}).items() if name in needs}


@choosing_by(None)  # The means are yet to cancel in its two products, which cuDNN would round first.
def _by_algebra(target: Target, kept: _Kept, needs: Names, g: Tensor, sums: Maybe, skip: Maybe) -> Gradients:
    a, weight, wide = kept.a, kept.weight, accumulator_dtype(g.dtype)
    if sums is None:
        epilogue_backward(target, g, 1, dbias=(sums := scratch(g, (len(weight),), wide)))
    products, _ = ConvolutionWgradAsOp(kept.wgrad(g), wide, False).run()
    square = (a.shape[1], *weight.shape[1:])
    dweight = scratch(a, weight.shape, weight.dtype) if "weight" in needs else None
    vectors: Any = ("gamma", kept.gamma), ("beta", kept.beta)
    dgamma, dbeta = (poisoned(torch.empty_like(vector)) if name in needs else None for name, vector in vectors)
    matrix, constant = (scratch(a, square, a.dtype), scratch(a, square[:1], wide)) if "a" in needs else (None, None)
    operands = a, kept.rounded, kept.gamma, kept.eps, kept.summary, products, sums.contiguous()
    kernels.finish_gradients(target, (dweight, dgamma, dbeta, matrix, constant), *operands)
    da = None if matrix is None else kept.convolve(a, matrix, Epilogue(constant, skip))
    return {"z": g, "a": da, "weight": dweight, "gamma": dgamma, "beta": dbeta}


def _step_by_step(kept: _Kept, g: Tensor, skip: Maybe) -> Gradients:
    """Take the gradients the usual way, in ops that have derivatives. All of the input's is then the correction."""
    with _torch.no_autocast():
        weight = kept.weight.to(kept.a.dtype)
        z = kept.convolve(kept.a, weight, Epilogue())
        norm = NormArguments(z, kept.gamma, kept.beta, None, kept.summary.stats, None, None, kept.eps)
        found: Any = BatchNormBackwardOp(g, norm, None, ("input", "weight", "bias")).gradients()
        grads = {"gamma": found["weight"], "beta": found["bias"], "weight": kept.wgrad(found["input"]).run()}
        grads["a"] = kept.convolve(found["input"], weight, Epilogue(residual=skip), transposed=True)
    return grads


_INPUTS = "z", "a", "weight", "gamma", "beta", "residual", "shortcut_beta"
_apply = eager_function("_NormByAlgebra", _INPUTS, _forward, _backward)
