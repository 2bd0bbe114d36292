"""The backward of a stage where no tape will do: for higher derivatives, batches of gradients and anomaly mode.

It runs the template, the autograd graph of the forward's trace, on the tensors that one call has saved. So it
computes what the ops would have one by one, and needs neither the stage's inputs nor the modes of its forward.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tritonops import _torch
from tritonops.replay.tape import View
from tritonops.runtime.routes import current_trace
from tritonops.runtime.samples import is_batched, sample_by_sample

Tensor = torch.Tensor


class _Thread(threading.local):
    saved: Sequence[Tensor] | None = None  # by the call whose backward is running


_thread = _Thread()


def unpack(entry: tuple[int, View]) -> Tensor:
    """Return what an op of a template has saved: a view of the running call's tensor, or of a blank in a trace."""
    place, view = entry
    recorder: Any = current_trace()
    return view.of(recorder.blank_for(place) if _thread.saved is None else _thread.saved[place])


def is_rerun() -> bool:
    """Whether a template's backward is running. One backward of the caller's may run that, and the tape too."""
    return _thread.saved is not None


def on_this_thread() -> contextlib.AbstractContextManager[Any]:
    """Keep a traced backward off autograd's threads. They have no CUDA context until a kernel is launched there."""
    return torch.autograd.set_multithreading_enabled(False)


@contextlib.contextmanager
def running_on(saved: Sequence[Tensor] | None) -> Iterator[None]:
    """Let a template's backward read these tensors. Its ops have their dtypes already, so autocast is off."""
    outer, _thread.saved = _thread.saved, saved
    try:
        with _torch.no_autocast(), on_this_thread():
            yield
    finally:
        _thread.saved = outer


class Template(NamedTuple):
    """A part of a template, and its place in the caller's graph."""

    roots: Sequence[Any]  # tensors or gradient edges; None for a result without a gradient
    leaves: Sequence[Tensor]
    inputs: Sequence[Tensor]  # the caller's tensor for each leaf

    def gradients(self, saved: Sequence[Tensor], grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        """Compute each leaf's gradient. With gradients on, they have a history in the caller's graph."""
        if is_batched(grads):
            return sample_by_sample(lambda *sample: self.gradients(saved, sample), grads)
        pairs = [(root, grad) for root, grad in zip(self.roots, grads, strict=True) if grad is not None]
        if not pairs:
            return (None,) * len(self.leaves)
        roots, given = zip(*pairs, strict=True)
        create_graph = torch.is_grad_enabled()
        seeds = [grad.detach().requires_grad_(grad.requires_grad) for grad in given] if create_graph else given
        wanted = [leaf for leaf in self.leaves if leaf.requires_grad]
        with running_on(saved):
            found = iter(torch.autograd.grad(roots, wanted, seeds, True, create_graph, allow_unused=True))
        results = tuple(next(found) if leaf.requires_grad else None for leaf in self.leaves)
        if create_graph:
            derived = Template(results, [*self.leaves, *seeds], [*self.inputs, *given])
            return _Attached.apply(derived, saved, *derived.inputs)
        # Autograd makes `.grad` of such a tensor without a copy, and some may be views of others.
        return tuple(
            grad.clone() if grad is not None and input.is_leaf else grad
            for grad, input in zip(results, self.inputs, strict=True)
        )


class _Attached(torch.autograd.Function):
    """The roots of a template, as functions of its inputs in the caller's graph."""

    @staticmethod
    def forward(ctx: Any, template: Template, saved: Sequence[Tensor], *_: Tensor) -> tuple[Tensor | None, ...]:
        results = {place: root.detach() for place, root in enumerate(template.roots) if root is not None}
        ctx.template = template
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[each for p, each in results.items() if not template.roots[p].requires_grad])
        return tuple(map(results.get, range(len(template.roots))))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        saved, template = ctx.saved_tensors, ctx.template
        if not _torch.is_graph_retained():
            del ctx.template
        grads = tuple(
            g if r is not None and r.requires_grad else None for g, r in zip(grads, template.roots, strict=True)
        )
        return None, None, *template.gradients(saved, grads)
