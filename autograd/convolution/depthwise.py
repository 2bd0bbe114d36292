"""The whole backward of a depthwise convolution and of the `Producer` before it, with wgrad inside dgrad."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tritonops.autograd.common.records import Gradients
from tritonops.autograd.convolution.producer import DgradWithDactOp, ProducerInputs
from tritonops.autograd.convolution.raced import library_wins
from tritonops.codegen.epilogues import for_kernels
from tritonops.kernels import conv
from tritonops.kernels.common.partial_sums import add_parts
from tritonops.kernels.norm.batch.from_sums import backward_from_sums
from tritonops.runtime import Target, poisoned


def depthwise_backward(target: Target, op: DgradWithDactOp, dweight: Tensor) -> Gradients | None:
    """Fill `dweight` and return the results of `op` by name, if one kernel can begin them all. Otherwise return None.

    The kernel makes the convolution's input again, so the producer must be an activation of one tensor, or of its norm.
    """
    from tritonops.kernels.conv import depthwise_backward as kernels

    dgrad, kept, at = op.dgrad, op.producer, op.producer.like
    is_bare = kept.stats is not None and kept.y is None and kept.gate is None and "addend" not in op.wanted
    if (
        dgrad.skip is not None
        or "input" not in op.wanted
        or kept.activation.has_tensor
        or (kept.has_norm and not is_bare)
    ):
        return None
    results: Any = ProducerInputs(*(each if each is None else poisoned(each) for each in op.outputs()))
    operands, norm = dgrad.operands, is_bare and kept.norm.parameters()
    made = kernels.Input(at, conv.NormAct(for_kernels(kept.activation), norm or None, kept.eps), kept.z is None)
    if results.input.stride() != at.stride() or (plan := kernels.plan(target, dweight, operands, made)) is None:
        return None

    def apart() -> None:
        conv.wgrad(target, dweight, at, dgrad.dy, 1.0, dgrad.window)
        op.kernels(target, results)

    if library_wins(apart):
        return None
    sums = kernels.run(target, plan, poisoned(dweight), results.input, operands, made)
    if norm:
        gradients, count = (results.input, results.beta, results.gamma), at.numel() // at.shape[1]
        backward_from_sums(target, gradients, results.input, at, norm, kept.eps, sums, count)
    elif results.beta is not None:
        add_parts(target, sums, (results.beta,))
    return results._asdict()
