"""The tapes of one function for one form of its inputs, and the autograd node that replays them.

The forward is rehearsed once, and the autograd graph of that rehearsal is kept as a template. It holds no memory, since
what its ops saved are now results of the forward's tape. A rehearsal of the template's backward gives the other tape.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from tritonops.autograd.common.operator import is_plain_call
from tritonops.autograd.replay.forms import Form, flatten, is_watched, planning_state, tensor_forms, unflatten
from tritonops.autograd.replay.freezing import Options, Prepared
from tritonops.autograd.replay.merging import merge_launches
from tritonops.runtime import Target, cuda_graphs, modes, target_for
from tritonops.runtime.rehearsal import Unrehearsable, current_rehearsal
from tritonops.runtime.tape import (
    Buffer,
    Program,
    Recorder,
    Tape,
    View,
    as_program,
    blank,
    launches_of,
    split_off_constants,
    without_gemms,
)

Tensor = torch.Tensor

_MOST_BACKWARDS = 4  # tapes for one forward: the incoming gradients may have other strides, or be missing
_DEVICES = ("cuda", "cpu")
_version = operator.attrgetter("_version")


def compile_ahead(target: Target | None, launches: Callable[[], Any]) -> None:
    if target and compiles(target):
        from tritonops.offline import ahead

        ahead.compile_ahead(target, launches())


def compiles(target: Target | None) -> bool:
    """Whether a launch for this target will compile its kernel."""
    return target is not None and (modes.modes[-1].compiles if target.device == "cpu" else True)


def on_this_thread() -> contextlib.AbstractContextManager[Any]:
    """Keep a rehearsed backward off autograd's threads. They have no CUDA context until a kernel is launched there."""
    return torch.autograd.set_multithreading_enabled(False)


def _program(target: Target | None, tape: Tape) -> Program:
    is_dry = modes.modes and modes.modes[-1].is_dry and not is_watched()
    tape = merge_launches(without_gemms(tape) if is_dry else tape)
    compile_ahead(target, lambda: launches_of(tape))
    return as_program(tape, sanitizes=bool(modes.modes) and modes.modes[-1].poison)


class Recording:
    """`function` takes the `held` first tensors, which are weights, and then the others as `form` arranges them."""

    def __init__(
        self,
        function: Callable[..., Any],
        form: Form,
        tensors: Sequence[Tensor],
        held: int,
        options: Options,
        graphs: weakref.WeakSet[cuda_graphs.Graphed],
    ) -> None:
        self._function, self._form, self._held = function, form, held
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind)) for kind in _DEVICES if torch.is_autocast_enabled(kind)
        ]
        self._modes, self._lock = modes.modes[-1:], threading.Lock()
        self._backwards: dict[Hashable, _Backward | None] = {}

        tape = self._rehearse(Recorder(tensors), [each.requires_grad and torch.is_grad_enabled() for each in tensors])
        target = target_for(next((tensor for tensor in tensors if tensor.is_cuda), tensors[0]))
        self._prepared: Prepared | None = None
        if options.freeze and not torch.is_grad_enabled():
            weights = [place for place in range(held) if not tensors[place].is_inference()]  # or they have no version
            once, tape = split_off_constants(tape, [tape.inputs[p] for p in weights if p not in self._written])
            self._sources = [place for place, buffer in enumerate(tape.inputs) if buffer in once.inputs]
            sources = [tensors[place] for place in self._sources]
            self._prepared = Prepared.of(once, sources, options, functools.partial(_program, target))
        self._run = _program(target, tape)
        self._graph: cuda_graphs.Graphed | None = None
        if options.cuda_graphs and cuda_graphs.can_capture(tape) and all(place < held for place in self._written):
            fixed = [not held <= place < len(tensors) for place in range(len(tape.inputs))]
            self._graph = cuda_graphs.Graphed(self._run, fixed, graphs)
        # The usual backward is rehearsed now, since it would take its memory on top of all that this stage has saved.
        pairs = list(zip(tape.results, self._edges, strict=False))
        if target and self.is_differentiable and all(0 not in view.strides for view, edge in pairs if edge):
            forms = [(view.shape, view.strides, view.buffer.dtype, view.buffer.device, 0) for view, _ in pairs]
            self._backward_for(target, [edge and blank(*form) for form, edge in zip(forms, self._edges, strict=True)])

    def _call(self, tensors: Sequence[Tensor]) -> tuple[Form, list[Tensor]]:
        """The form of the result, and the tensors in it that are not inputs. The form counts the inputs first."""
        found = {id(tensor): (place, tensor) for place, tensor in enumerate(tensors)}
        result = self._function(*tensors[: self._held], *unflatten(self._form, tensors[self._held :]))
        return flatten(result, found), [tensor for _, tensor in list(found.values())[len(tensors) :]]

    def _rehearse(self, recorder: Recorder, needs_gradient: list[bool]) -> Tape:
        saved: dict[Buffer, int] = {}

        def pack(tensor: Tensor) -> tuple[int, View]:
            view = recorder.view(tensor)
            return saved.setdefault(view.buffer, len(saved)), view

        inputs = [tensor.requires_grad_(needs) for tensor, needs in zip(recorder.inputs, needs_gradient, strict=True)]
        versions = [0 if tensor.is_inference() else tensor._version for tensor in inputs]
        hooks = saved_tensors_hooks(pack, _unpack)
        with hooks if any(needs_gradient) else contextlib.nullcontext(), recorder:
            self._result_form, results = self._call(inputs)
        self._written = [p for p, each in enumerate(inputs) if not each.is_inference() and each._version != versions[p]]
        views = [recorder.view(result) for result in results]
        tape = recorder.tape(views + [buffer.whole for buffer in saved])

        self._edges = [get_gradient_edge(result) if result.requires_grad else None for result in results]
        self._leaves = inputs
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
            return unflatten(self._result_form, (*tensors, *self._forward(tensors, None)[0]))
        inputs = list(tensors)
        for place in self._cut_off:
            inputs[place] = inputs[place].detach()
        kept = (*inputs[: self._held], *map(_as_it_is_now, inputs[self._held :]))
        return unflatten(self._result_form, (*tensors, *_apply((self, kept), *inputs)))

    def _forward(self, tensors: Sequence[Tensor], ctx: Any) -> tuple[list[Tensor], list[Tensor]]:
        """The results, and the tensors to save."""
        inputs, count = list(tensors), len(self._edges)
        if self._prepared:
            inputs += self._prepared([tensors[place] for place in self._sources])
        if self._written:
            torch._C._increment_version([tensors[place] for place in self._written])
        if self._graph and (values := self._graph(inputs, count, loan := cuda_graphs.Loan())) is not None:
            if ctx is not None:
                ctx.loan = loan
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
        if (backward := self._backward_for(target, grads) if target and is_plain else None) is None:
            return self._recomputed(ctx, grads)
        is_graphed = hasattr(ctx, "loan")
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained; the tape then frees each after its last use
        saved += given
        return backward(saved, is_graphed)

    def _backward_for(self, target: Target, grads: Sequence[Tensor | None]) -> _Backward | None:
        given = [grad for grad in grads if grad is not None]
        key = planning_state(), tensor_forms(given), *[grad is None for grad in grads]
        if key not in self._backwards and key[0] is not None and len(self._backwards) < _MOST_BACKWARDS:
            with self._lock:
                self._backwards[key] = self._rehearse_backward(target, grads)
        return self._backwards.get(key)

    def _rehearse_backward(self, target: Target, grads: Sequence[Tensor | None]) -> _Backward | None:
        edges = [edge for edge, grad in zip(self._edges, grads, strict=True) if grad is not None]
        recorder = Recorder([grad for grad in grads if grad is not None], self.saved)
        wanted = [place for place, leaf in enumerate(self._leaves) if leaf.requires_grad]
        try:
            with torch._C._DisableAutocast(), on_this_thread(), recorder:
                leaves = [self._leaves[place] for place in wanted]
                results = torch.autograd.grad(edges, leaves, recorder.inputs, retain_graph=True, allow_unused=True)  # type: ignore[arg-type]
            views = {p: recorder.view(grad) for p, grad in zip(wanted, results, strict=True) if grad is not None}
        except Unrehearsable:
            return None
        distinct = {view: place for place, view in enumerate(dict.fromkeys(views.values()))}
        places = [distinct[views[place]] if place in views else -1 for place in range(len(self._leaves))]
        program = _program(target, recorder.tape(list(distinct)))
        return _Backward(program, places, [True] * len(self.saved) + [False] * len(edges))

    def _recomputed(self, ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The slow way, which has derivatives of its own: run the function again op by op, and differentiate that."""
        inputs = []
        for place, (tensor, counter, version) in enumerate(zip(*ctx.inputs, strict=True)):
            if place not in self._written and counter._version != version:
                raise RuntimeError("a tensor that a second derivative needs has been modified by an inplace operation")
            # A view ends the differentiation here, even if one input was computed from another.
            with torch.enable_grad():
                inputs.append(tensor.clone() if place in self._written else tensor.view_as(tensor))
        for place in self._cut_off:  # what a block fuses may depend on it
            inputs[place] = inputs[place].detach().requires_grad_()
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), contextlib.ExitStack() as stack:
            for settings in self._autocast:
                stack.enter_context(torch.autocast(*settings))
            for mode in () if modes.modes else self._modes:  # on PyTorch's path, blocks would hand on other tensors
                stack.enter_context(modes.entered(mode))
            results = self._call(inputs)[1]
        pairs = [(result, grad) for result, grad in zip(results, grads, strict=True) if grad is not None]
        outputs, given = zip(*pairs, strict=True)
        wanted = [tensor for tensor, needs in zip(inputs, ctx.needs_input_grad[1:], strict=True) if needs]
        found = iter(torch.autograd.grad(outputs, wanted, given, create_graph=create_graph, allow_unused=True))
        return [next(found) if needs else None for needs in ctx.needs_input_grad[1:]]


def _unpack(entry: tuple[int, View]) -> Tensor:
    recorder: Any = current_rehearsal()
    return entry[1].of(recorder.blank_for(entry[0]))


def _leaves_below(nodes: list[Any]) -> set[int]:
    """The ids of the tensors that get gradients through these nodes of autograd's graph."""
    seen = set(nodes)
    while nodes:
        below = {node for node, _ in nodes.pop().next_functions if node is not None} - seen
        seen |= below
        nodes += below
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _as_it_is_now(tensor: Tensor) -> Tensor:
    """With its present history. After `h += model(h)`, the tensor itself would lead back to the node that keeps it."""
    if tensor.grad_fn is not None:
        return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)
    return tensor if tensor.requires_grad else tensor.detach()


class _Backward:
    def __init__(self, program: Program, places: list[int], fixed: list[bool]) -> None:
        self._program, self._places, self._graph = (
            program,
            places,
            cuda_graphs.Graphed(program, fixed, weakref.WeakSet()),
        )

    def __call__(self, inputs: list[Tensor], is_graphed: bool) -> list[Tensor | None]:
        replayed = self._graph(inputs, len(self._places), cuda_graphs.Loan()) if is_graphed else None
        grads = [*(self._program(inputs) if replayed is None else replayed), None]
        return [grads[place] for place in self._places]


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Recording, tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        recording, kept = call
        results, saved = recording._forward(tensors, ctx)
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*[each for each, edge in zip(results, recording._edges, strict=True) if not edge])
        ctx.set_materialize_grads(False)
        # Only the slow way reads the inputs. Saved, they could not be written to even where PyTorch allows it.
        counters = (*tensors[: recording._held], *[tensor.detach() for tensor in tensors[recording._held :]])
        ctx.recording, ctx.inputs = recording, (kept, counters, list(map(_version, tensors)))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        try:
            return None, *ctx.recording._backward(ctx, grads)
        finally:
            # As in PyTorch, a node that has saved nothing may be run again.
            if ctx.recording.saved and not torch._C._autograd._get_current_graph_task_keep_graph():
                ctx.inputs = ()
                vars(ctx).pop("loan", None)


# `Function.apply` only prepares for transforms, and the caller has ruled those out.
_apply = super(torch.autograd.Function, Replay).apply
