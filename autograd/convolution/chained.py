"""A convolution whose backward is fused with that of the layers before and after it. `producer.py` says how."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from tritonops.autograd.common.records import Gradients, Names, eager_function, save
from tritonops.autograd.common.slots import slot
from tritonops.autograd.convolution.ops import ConvolutionOp, Layer, convolution_backward
from tritonops.autograd.convolution.producer import Producer, ProducerInputs, Saved
from tritonops.autograd.epilogue import KeptEpilogue, given
from tritonops.kernels.arguments import Maybe


class ChainedConvolution(NamedTuple):
    """A convolution as a function of its own operands, and of those of the layer that produced its input."""

    conv: ConvolutionOp
    weight: Tensor  # takes the gradient; the filter of `conv` may be a copy of it in another dtype or layout
    producer: Producer | None  # whose y is the input of `conv`
    defers: bool  # the result is a `Producer` in turn, whose consumer runs the backward of the activation and the bias
    unfolded: Any  # an op that gives the results, if `conv` has a norm folded into its weight or lacks a chain

    def run(self) -> tuple[Any, Maybe, Tensor]:
        """Return the result, its statistics, and a view of what it hands on, whose gradient dgrad's epilogue adds."""
        epilogue = self.conv.epilogue
        input, *of_producer = self.producer.inputs if self.producer else ProducerInputs(self.conv.input)
        bias, parameter = (None, None) if self.defers else (epilogue.bias, epilogue.activation.parameter)
        y, z, stats, x, _, shared = _apply(self, input, self.weight, bias, epilogue.residual, parameter, *of_producer)
        if self.defers:
            activation, bias = epilogue.activation, epilogue.bias
            kept = Saved(activation, z=z, beta=bias) if epilogue.keep_preactivation else Saved(activation, y=y)
            y = Producer(y, ProducerInputs(z, beta=bias, activation_parameter=activation.parameter), kept)
        return y, stats, x if shared is None else shared


def _forward(ctx: Any, chain: ChainedConvolution, *_: Any) -> Any:
    conv, producer, trained = chain.conv, chain.producer, chain.weight
    y, z, stats = output = (chain.unfolded or conv).run()
    x, epilogue = conv.input.view_as(conv.input), KeptEpilogue.of(ctx, conv.epilogue, output)
    if chain.defers:
        ctx.mark_non_differentiable(y, *given(stats))
        # Where the derivative follows from y, z was never stored. A tensor without values takes its gradient.
        epilogue, z = epilogue._replace(at=None), slot(x, y.shape) if z is None else z
    # A producer's y and a copied filter have no history. As results they get one, for second derivatives.
    input = (x if producer else conv.input) if trained.requires_grad else None
    weight = trained if conv.weight is trained else conv.weight.view_as(conv.weight)
    ctx.layer = Layer(conv.geometry, x.shape, trained.shape, trained.stride(), trained.dtype, producer is not None)
    save(ctx, input, weight if producer or conv.input.requires_grad else None, epilogue, producer and producer.saved)
    shared = producer.shared if producer else None
    return y, z, stats, x, None if weight is trained else weight, None if shared is None else shared.view_as(shared)


def _backward(
    ctx: Any, needs: Names, dy: Maybe, dz: Maybe, _: Maybe, skip: Maybe, dcopy: Maybe, dshared: Maybe
) -> Gradients:
    grads = convolution_backward(ctx, needs, dy, dz, skip, dshared)
    if dcopy is not None:
        dweight = grads.get("weight")
        grads["weight"] = dcopy if dweight is None else dweight + dcopy
    return grads


_INPUTS = tuple(dict.fromkeys(("input", "weight", "bias", "residual", "parameter", *ProducerInputs._fields)))
_apply = eager_function("_ChainedConvolution", _INPUTS, _forward, _backward)
