"""Runs the steps of a block that no product's epilogue has done: the norm, the residual and the activation."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritonops.autograd.activations import activated
from tritonops.autograd.batch_normalization.arguments import Norm, NormExtras, batch_norm_arguments, statistics_of_now
from tritonops.autograd.batch_normalization.ops import (
    NO_SHORTCUT,
    Shortcut,
    Update,
    UpdateRunningStatsOp,
    empty_relu_mask,
    left_to_count,
    run_batch_norm,
)
from tritonops.autograd.blocks.deferred import DeferredNorm, finished
from tritonops.autograd.blocks.norms import Source, link_norm
from tritonops.autograd.blocks.plan import Tail, fits, plan_norm, takes_gate, takes_shortcut
from tritonops.autograd.common.arguments import needs_gradient
from tritonops.autograd.convolution.norm_producer import KeptNorm
from tritonops.autograd.convolution.producer import Producer, ProducerInputs, Saved, Shared
from tritonops.autograd.elementwise import add, mul
from tritonops.autograd.norm_chain import normalize_with_chain, takes_chain
from tritonops.autograd.scaling import Affine
from tritonops.kernels.arguments import Maybe, NormArguments
from tritonops.runtime.routes import is_plain_call


def run_tail(y: Tensor, stats: Maybe, tail: Tail) -> Any:
    """Apply `tail` to y, whose `stats` may be known."""
    norm, residual, activation = tail.norm, tail.residual, tail.activation
    if chain := tail.chain:
        is_bare = norm and norm.gate is None and residual is None and not chain.shares_z
        if is_bare and is_plain_call(norm) and takes_chain(y, chain):
            return _run_norm(y, stats, tail)
        z = run_tail(y, stats, Tail(norm, residual))
        return Shared(chain.applied(z), z) if chain.shares_z else chain.applied(z)
    if norm and norm.gate is not None and not takes_gate(y, norm.gate):
        y = mul(_run_norm(y, stats, Tail(norm._replace(gate=None))), norm.gate)
        return run_tail(y, None, tail._replace(norm=None))
    if isinstance(residual, DeferredNorm):
        if tail.defer_backward and norm and takes_shortcut(y, tail):
            shortcut = Shortcut(residual.weight, residual.bias, residual.stats)
            return _run_norm(y, stats, tail._replace(residual=residual.input), shortcut)
        residual = residual.result()
        tail = tail._replace(residual=residual)
    if norm and fits(residual, y.shape, y):
        return _run_norm(y, stats, tail)
    if norm:
        y = _run_norm(y, stats, Tail(norm))
    if residual is not None:
        y = add(y, residual)
    return activated(y, activation)


def batch_norm_block(input: Any, tail: Tail) -> tuple[Any, Tensor]:
    """Run a block that has a norm and no product. Returns its result, and the input for its other users."""
    norm, source = tail.norm, Source.of(input)
    is_bare = tail.residual is None and tail.chain is None and norm.gate is None
    if not (source and is_bare and is_plain_call(norm)) or needs_gradient(norm.running_mean, norm.running_var):
        x = finished(input)
        return run_tail(x, None, tail), x
    call, update, batches = _norm_call(source.x, None, tail)
    return link_norm(source, KeptNorm(call, 0), lambda: run_batch_norm(call, update, batches), tail.defer_backward)


def _norm_call(z: Tensor, stats: Maybe, tail: Tail) -> tuple[NormArguments, Update | None, Maybe]:
    """Return the checked arguments of `run_batch_norm`."""
    norm: Norm = tail.norm
    if isinstance(norm, Affine):
        norm = norm.with_statistics()
    elif not norm.training and needs_gradient(z, norm.weight, norm.bias, tail.residual, *tail.parameters):
        norm = statistics_of_now(norm)
    batches = norm.batches if norm.training else None
    if norm.momentum is None:
        norm = norm._replace(momentum=0.0 if batches is None else 1 / (float(batches) + 1))
    return *batch_norm_arguments("batch_norm", z, norm, NormExtras(tail.residual, tail.activation, stats)), batches


def _run_norm(z: Tensor, stats: Maybe, tail: Tail, shortcut: Shortcut = NO_SHORTCUT) -> Any:
    """Run the whole tail as a batch norm. With a `shortcut`, the residual is that second norm's input."""
    norm, (call, update, batches) = tail.norm, _norm_call(z, stats, tail)
    if tail.chain:
        batches = left_to_count(batches, update, z)
        return normalize_with_chain(call, tail.chain, running=update and update.running(batches))
    if norm.gate is not None:
        call = call._replace(gate=norm.gate.view(-1))
    route = plan_norm(call, update is not None, tail)
    if route == "deferred" and update:
        UpdateRunningStatsOp(update, stats, batches).run()
        return DeferredNorm(*call)
    if route == "plain":
        assert shortcut.stats is None  # `takes_shortcut` implies a producer
        return run_batch_norm(call, update, batches)[0]
    relu_mask, residual = empty_relu_mask(call, update), call.residual
    with torch.no_grad():
        y, stats = run_batch_norm(call, update, batches, relu_mask, shortcut)
    read_y = y if residual is not None and call.activation.name else None
    tensors = z, read_y, call.weight, call.bias, stats, call.mean, call.var, relu_mask
    kept = Saved(call.activation, call.eps, *tensors, None if shortcut.stats is None else residual, shortcut, call.gate)
    own = z, call.weight, call.bias, residual, call.activation.parameter
    return Producer(y, ProducerInputs(*own, shortcut.gamma, shortcut.beta), kept)
