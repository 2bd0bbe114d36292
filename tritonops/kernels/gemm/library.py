"""The plan of a GEMM that cuDNN or cuBLAS multiplies. The split-K reduction then applies the epilogue, to one split."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tritonops import _torch
from tritonops.geometry import same_layout
from tritonops.kernels.common.views import with_axis
from tritonops.kernels.gemm.launches import GemmPlan, MainLaunch, plan_gemm
from tritonops.kernels.gemm.output import Extras, Output
from tritonops.kernels.gemm.split_k import Terms
from tritonops.runtime import Plan, Spec, Target, launch

Tensor = torch.Tensor


class Library(NamedTuple):
    """One way for PyTorch to compute a GEMM's product."""

    name: str
    multiply: Callable[..., Tensor]  # of the two operands
    product: Spec  # the form that its result should have. Any other is copied into this.
    view: Callable[[Spec], Spec]  # of the result, with three axes or more and the channels last
    takes_bias: bool = False  # `multiply` can add one, as a third argument

    def plan(self, target: Target, output: Output, is_trial: bool = False) -> GemmPlan:
        viewed, terms = output.broadcast().viewed(self.view), Terms(with_axis(self.view(self.product), 0, 1))
        no_launch: Any = None
        gemm = plan_gemm(target, lambda _: MainLaunch(no_launch), viewed, rewritten=(viewed.y.shape, lambda _: terms))
        assert gemm.reduction
        call = functools.partial(self._run, None if self.finishes(output) else gemm.reduction, is_trial)
        return GemmPlan(gemm.main._replace(plan=gemm.reduction), library=call)

    def finishes(self, output: Output) -> bool:
        """Whether it leaves no epilogue: its product is the result, or only lacks a cast."""
        y, product = output.y, self.product
        bias = output.bias if self.takes_bias and output.bias and output.bias.dtype == product.dtype else None
        is_alike = same_layout(y.shape, y.strides, product.strides)
        return output == Output(y, bias=bias) and (is_alike or y.dtype != product.dtype)

    def _run(self, epilogue: Plan | None, is_trial: bool, y: Tensor, extras: Extras, *operands: Any) -> None:
        """Take the place of a plan's launches."""
        alpha, beta, slope, left, right = operands
        form, bias = self.product, None if epilogue else extras.bias
        with _torch.no_autocast(), _torch.no_torch_function():
            left = left if left.dtype == form.dtype else left.to(form.dtype)  # a stem's input may come uncast
            product = self.multiply(left, right, *[bias] * (bias is not None and alpha == 1))
            if not same_layout(form.shape, form.strides, product.stride()) or product.storage_offset():
                product = product.new_empty_strided(form.shape, form.strides).copy_(product)
            if epilogue:
                return launch(epilogue, y, extras, alpha, beta, slope, product)
            if alpha != 1:
                product = product * alpha if bias is None else torch.add(bias, product, alpha=alpha)
            if is_trial and y.dtype == product.dtype:
                y.set_(product)  # type: ignore[call-overload]  # as on a tape: see `replay/merging.py`
            else:
                y.copy_(product)
