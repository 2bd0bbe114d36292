"""How a layer leaves the start of its backward to the convolution after it.

That convolution's dgrad has the gradient in registers, so there the activation's derivative and the layer's sums cost
no pass of their own. The layer then takes whatever gradient reaches it to be behind its activation already. So its
result travels as a `Handover`, which is no tensor, and which nothing but that one convolution can use.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from tritonops.autograd.epilogue import behind_activation
from tritonops.geometry import Ints
from tritonops.kernels.conv import Layer
from tritonops.kernels.gemm.epilogue import Upstream

Tensor = torch.Tensor


class Mailbox:
    """Carries the sums of each tile from a dgrad to the backward of the layer upstream, which can also do without."""

    def __init__(self) -> None:
        self._letter: tuple[Tensor, Tensor] | None = None

    def put(self, grad: Tensor, sums: Tensor) -> None:
        self._letter = grad, sums

    def take(self, grad: Tensor) -> Tensor | None:
        """Only for that very gradient. A backward that stops short leaves its sums, and an address gets used again."""
        letter, self._letter = self._letter, None
        return letter[1] if letter and letter[0] is grad else None


@dataclass(slots=True)
class Handover:
    value: Tensor
    layer: Layer
    upstream: Upstream
    sums: int  # how many of `Upstream`'s the layer wants
    mailbox: Mailbox
    rows: Ints | None = None  # of a linear layer's result, which `value` holds as one line of pixels

    def remember(self, ctx: Any) -> tuple[Any, ...]:
        """Returns the tensors to save. Held in `ctx`, they would escape checkpointing and offloading."""
        ctx.layer, ctx.sums, ctx.upstream_mailbox = self.layer._replace(norm=None), self.sums, self.mailbox
        return *self.upstream[:2], *(self.layer.norm or ())

    def resolved(self) -> Tensor:
        """The value as an ordinary tensor, for a taker that turns out to have no dgrad to fuse into."""
        value = _Resolve.apply(self.value, self)
        return value if self.rows is None else as_rows(value, self.rows)


def as_pixels(rows: Tensor) -> Tensor:
    """(..., C) as a channels-last (1, C, pixels), on which a linear layer is a 1×1 convolution."""
    return rows.reshape(1, -1, rows.shape[-1]).mT


def as_rows(pixels: Tensor, rows: Ints) -> Tensor:
    return pixels.mT.view(*rows, pixels.shape[1])


def recalled(ctx: Any, saved: tuple[Any, ...]) -> tuple[Layer, Upstream]:
    """The inverse of `Handover.remember`."""
    return ctx.layer._replace(norm=saved[2:] or None), Upstream(*saved[:2])


def go_upstream(grad: Tensor, layer: Layer, upstream: Upstream) -> Tensor:
    """What dgrad's epilogue would do, in ops of their own, which have derivatives and serve every path."""
    at = upstream.gate
    if at is None and layer.activation and layer.norm:
        gamma, beta, mean, var = layer.norm
        moments = (mean, None, None) if mean is var else (None, mean, var)
        options = layer.eps, None, 0.0, False, False
        at = torch.ops.tritonops.batch_norm(upstream.unnormalized, gamma, beta, None, *moments, *options)[0]
    return behind_activation(grad, at, layer.activation, layer.slope)


class _Resolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, handover: Handover) -> Tensor:
        ctx.save_for_backward(*handover.remember(ctx))
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return go_upstream(grad, *recalled(ctx, ctx.saved_tensors)), None
