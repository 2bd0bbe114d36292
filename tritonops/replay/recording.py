"""The tapes of one function for one form of its inputs, and the autograd node that replays them.

The forward is traced once, and the autograd graph of that trace is kept as a template. It holds no memory, since
what its ops saved are now results of the forward's tape. A trace of the template's backward gives the other tape.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from tritonops import _torch
from tritonops.replay import cuda_graphs
from tritonops.replay.freezing import Options, Prepared
from tritonops.replay.merging import merge_launches
from tritonops.replay.signatures import Signature, flatten, is_watched, planning_state, tensor_signatures, unflatten
from tritonops.replay.tape import (
    Buffer,
    Program,
    Recorder,
    Tape,
    View,
    as_program,
    blank,
    launches_of,
    split_off_constants,
    with_constants_copied_out,
    without_gemms,
)
from tritonops.replay.template import Template, running_on, unpack
from tritonops.replay.trace import Untraceable
from tritonops.runtime import Target, modes, target_for
from tritonops.runtime.routes import is_plain_call

Tensor = torch.Tensor

_MOST_BACKWARDS = 4  # tapes for one forward: the incoming gradients may have other strides, or be missing
_NOTHING = contextlib.nullcontext()


def compile_ahead(target: Target | None, launches: Callable[[], Any]) -> None:
    if target and compiles(target):
        from tritonops.offline import ahead

        ahead.compile_ahead(target, launches())


def compiles(target: Target | None) -> bool:
    """Whether a launch for this target will compile its kernel."""
    return target is not None and (modes.modes[-1].compiles if target.device == "cpu" else True)


def _program(target: Target | None, tape: Tape) -> Program:
    is_dry = modes.modes and modes.modes[-1].is_dry and not is_watched()
    tape = merge_launches(without_gemms(tape) if is_dry else tape)
    compile_ahead(target, lambda: launches_of(tape))
    return as_program(tape, sanitizes=bool(modes.modes) and modes.modes[-1].poison)


class Recording:
    """Records a function's forward and backward for one signature, and replays them.

    `function` takes the `held` first tensors, which are weights, and then the others as `form` arranges them.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        form: Signature,
        tensors: Sequence[Tensor],
        held: int,
        options: Options,
        graphs: weakref.WeakSet[cuda_graphs.Graphed],
    ) -> None:
        self._held, self._lock = held, threading.Lock()
        self._backwards: dict[Hashable, _Backward | None] = {}

        needs_gradient = [each.requires_grad and torch.is_grad_enabled() for each in tensors]
        tape = self._trace(function, form, Recorder(tensors), needs_gradient)
        target = target_for(next((tensor for tensor in tensors if tensor.is_cuda), tensors[0]))
        self._prepared: Prepared | None = None
        if options.freeze and not torch.is_grad_enabled():
            weights = [place for place in range(held) if not tensors[place].is_inference()]  # or they have no version
            constant = [tape.inputs[place] for place in weights if place not in self._written]
            once, tape = split_off_constants(with_constants_copied_out(tape, constant), constant)
            self._sources = [place for place, buffer in enumerate(tape.inputs) if buffer in once.inputs]
            sources = [tensors[place] for place in self._sources]
            self._prepared = Prepared.of(once, sources, options, functools.partial(_program, target))
        self._run = _program(target, tape)
        self._graph: cuda_graphs.Graphed | None = None
        if options.cuda_graphs and cuda_graphs.can_capture(tape) and all(place < held for place in self._written):
            fixed = [not held <= place < len(tensors) for place in range(len(tape.inputs))]
            self._graph = cuda_graphs.Graphed(self._run, fixed, graphs)
        # The usual backward is traced now, since it would take its memory on top of all that this stage has saved.
        pairs = list(zip(tape.results, self._edges, strict=False))
        if target and self.is_differentiable and all(0 not in view.strides for view, edge in pairs if edge):
            forms = [(view.shape, view.strides, view.buffer.dtype, view.buffer.device, 0) for view, _ in pairs]
            self._backward_for(target, [edge and blank(*form) for form, edge in zip(forms, self._edges, strict=True)])

    def _trace(
        self, function: Callable[..., Any], form: Signature, recorder: Recorder, needs_gradient: list[bool]
    ) -> Tape:
        saved: dict[Buffer, int] = {}

        def pack(tensor: Tensor) -> tuple[int, View]:
            view = recorder.view(tensor)
            return saved.setdefault(view.buffer, len(saved)), view

        inputs = [tensor.requires_grad_(needs) for tensor, needs in zip(recorder.inputs, needs_gradient, strict=True)]
        versions = [0 if tensor.is_inference() else _torch.version_of(tensor) for tensor in inputs]
        hooks = saved_tensors_hooks(pack, unpack)
        with hooks if any(needs_gradient) else contextlib.nullcontext(), recorder:
            result = function(*inputs[: self._held], *unflatten(form, inputs[self._held :]))
        found = {id(tensor): (place, tensor) for place, tensor in enumerate(inputs)}
        self._result_form = flatten(result, found)  # it counts the inputs first
        results = [tensor for _, tensor in list(found.values())[len(inputs) :]]
        self._written = [
            p for p, each in enumerate(inputs) if not each.is_inference() and _torch.version_of(each) != versions[p]
        ]
        views = [recorder.view(result) for result in results]
        tape = recorder.tape(views + [buffer.whole for buffer in saved])

        self._edges = [get_gradient_edge(result) if result.requires_grad else None for result in results]
        self._leaves, self._detaches = inputs, any(needs_gradient)
        for leaf in inputs:
            leaf.data = leaf.new_empty(0)
        self.is_differentiable, self.saved = any(self._edges), list(saved)
        reached = _leaves_below([edge.node for edge in self._edges if edge])
        # Autograd must not go on from this node to an input that only a `detach` or a comparison has read.
        self._cut_off = [place for place, leaf in enumerate(inputs) if leaf.requires_grad and id(leaf) not in reached]
        # To autograd, a view that a Function returns may not be written to, and an input may not be a result.
        self._aliases = [
            place
            for place, view in enumerate(views)
            if view != view.buffer.whole or view.buffer in tape.inputs or view in views[:place]
        ]
        return tape

    def __call__(self, tensors: tuple[Tensor, ...]) -> Any:
        if not self.is_differentiable:
            with torch.no_grad() if self._detaches else _NOTHING:  # a tape has no step for a `detach`
                return unflatten(self._result_form, (*tensors, *self._forward(tensors, None)[0]))
        inputs = list(tensors)
        for place in self._cut_off:
            inputs[place] = inputs[place].detach()
        kept = (*inputs[: self._held], *map(_as_it_is_now, inputs[self._held :]))
        return unflatten(self._result_form, (*tensors, *_apply((self, kept), *inputs)))

    def _forward(self, tensors: Sequence[Tensor], ctx: Any) -> tuple[list[Tensor], list[Tensor]]:
        """Return the results, and the tensors to save."""
        inputs, count = list(tensors), len(self._edges)
        if self._prepared:
            inputs += self._prepared([tensors[place] for place in self._sources])
        if self._written:
            _torch.increment_versions([tensors[place] for place in self._written])
        if self._graph and (values := self._graph(inputs, count, in_use := cuda_graphs.GraphInUse())) is not None:
            if ctx is not None:
                ctx.in_use = in_use
            return values[:count], values[count:]
        values = self._run(inputs)
        for place in self._aliases:
            values[place] = values[place].detach()
        return values[:count], values[count:]

    def _backward(self, ctx: Any, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        grads = [grad if edge else None for grad, edge in zip(grads, self._edges, strict=True)]
        given = [grad for grad in grads if grad is not None]
        if not given:
            return [None] * len(self._leaves)
        target, saved = target_for(given[0]), list(ctx.saved_tensors if self.saved else ())
        is_plain = (
            target and not (torch.is_grad_enabled() or torch.is_anomaly_enabled()) and is_plain_call(tuple(given))
        )
        is_graphed = hasattr(ctx, "in_use")
        if (backward := self._backward_for(target, grads) if target and is_plain else None) is None:
            saved = [each.detach().clone() if is_graphed else each.detach() for each in saved]  # to outlive the in_use
            return Template(self._edges, self._leaves, ctx.inputs).gradients(saved, grads)
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained; the tape then frees each after its last use
        saved += given
        return backward(saved, is_graphed, ctx.inputs)

    def _backward_for(self, target: Target, grads: Sequence[Tensor | None]) -> _Backward | None:
        given = [grad for grad in grads if grad is not None]
        key = planning_state(), tensor_signatures(given), *[grad is None for grad in grads]
        if key not in self._backwards and key[0] is not None and len(self._backwards) < _MOST_BACKWARDS:
            with self._lock:
                self._backwards[key] = self._trace_backward(target, grads)
        return self._backwards.get(key)

    def _trace_backward(self, target: Target, grads: Sequence[Tensor | None]) -> _Backward | None:
        edges = [edge for edge, grad in zip(self._edges, grads, strict=True) if grad is not None]
        recorder = Recorder([grad for grad in grads if grad is not None], self.saved)
        wanted = [place for place, leaf in enumerate(self._leaves) if leaf.requires_grad]
        try:
            with running_on(None), recorder:
                leaves = [self._leaves[place] for place in wanted]
                results = torch.autograd.grad(edges, leaves, recorder.inputs, retain_graph=True, allow_unused=True)  # type: ignore[arg-type]
            views = {p: recorder.view(grad) for p, grad in zip(wanted, results, strict=True) if grad is not None}
        except Untraceable:
            return None
        distinct = {view: place for place, view in enumerate(dict.fromkeys(views.values()))}
        places = [distinct[views[place]] if place in views else -1 for place in range(len(self._leaves))]
        tape = recorder.tape(list(distinct))
        # Autograd can tell that one tensor has several users, but not that two tensors have one memory.
        users = collections.Counter(view.buffer for view in {*distinct, *(buffer.whole for buffer in tape.inputs)})
        shared = [place for place, view in views.items() if users[view.buffer] > 1]
        return _Backward(_program(target, tape), places, shared, [True] * len(self.saved) + [False] * len(edges))


def _leaves_below(nodes: list[Any]) -> set[int]:
    """Return the ids of the tensors that get gradients through these nodes of autograd's graph."""
    seen = set(nodes)
    while nodes:
        below = {node for node, _ in nodes.pop().next_functions if node is not None} - seen
        seen |= below
        nodes += below
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _as_it_is_now(tensor: Tensor) -> Tensor:
    """Snapshot a tensor's history. After `h += model(h)`, `h` itself would lead back to the node that keeps it."""
    if tensor.grad_fn is not None:
        return _torch.untracked_view(tensor, tensor.shape)
    return tensor if tensor.requires_grad else tensor.detach()


class _Backward:
    """Replays a backward. `places` has each gradient's index among the results, or -1; `shared` ones are views."""

    def __init__(self, program: Program, places: list[int], shared: list[int], fixed: list[bool]) -> None:
        self._program, self._places, self._shared = program, places, shared
        self._graph = cuda_graphs.Graphed(program, fixed, weakref.WeakSet())

    def __call__(self, inputs: list[Tensor], is_graphed: bool, owners: Sequence[Tensor]) -> list[Any]:
        replayed = self._graph(inputs, len(self._places), cuda_graphs.GraphInUse()) if is_graphed else None
        values = [*(self._program(inputs) if replayed is None else replayed), None]
        grads: list[Any] = [values[place] for place in self._places]
        for place in self._shared:
            if owners[place].is_leaf:  # autograd would make `.grad` of it without a copy
                grads[place] = grads[place].clone()
        return grads


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Recording, tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        recording, kept = call
        results, saved = recording._forward(tensors, ctx)
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*[each for each, edge in zip(results, recording._edges, strict=True) if not edge])
        ctx.set_materialize_grads(False)
        ctx.recording, ctx.inputs = recording, kept  # only their history is read, so they may be written to
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        try:
            return None, *ctx.recording._backward(ctx, grads)
        finally:
            # As in PyTorch, a node that has saved nothing may be run again.
            if ctx.recording.saved and not _torch.is_graph_retained():
                ctx.inputs = ()
                vars(ctx).pop("in_use", None)


# `Function.apply` only prepares for transforms, and the caller has ruled those out.
_apply = super(torch.autograd.Function, Replay).apply
