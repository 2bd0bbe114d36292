"""A forward as a fused graph, together with all that must stay the same for the graph to be right."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensorMode
from torch.overrides import _pop_mode, _pop_mode_temporarily, _push_mode
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

from tritonops.fusion.guards import Guard
from tritonops.fusion.passes.pipeline import fuse_graph
from tritonops.fusion.state import CONSTANTS, Reads, Untraceable
from tritonops.fusion.tracing import Tracer, current_modes
from tritonops.fusion.watching import CHANGES_A_CONTAINER, Hooked, Watcher, call_watched
from tritonops.geometry import prefers_channels_last
from tritonops.nn._hooks import has_hooks


class Call:
    """The arguments of a forward, taken apart."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.leaves: Sequence[Any]
        self.structure: pytree.TreeSpec | None
        is_flat = not kwargs and all(isinstance(arg, Tensor) for arg in args)
        self.leaves, self.structure = (args, None) if is_flat else pytree.tree_flatten((args, kwargs))
        self.tensors = list({id(leaf): leaf for leaf in self.leaves if isinstance(leaf, Tensor)}.values())
        self.key = self.structure, [self._kind(leaf) for leaf in self.leaves], current_modes()

    def _kind(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return type(leaf), repr(leaf) if isinstance(leaf, CONSTANTS) else None
        if leaf.layout != torch.strided or leaf.is_nested:
            return type(leaf), leaf.layout
        layout = leaf.is_contiguous(), prefers_channels_last(leaf.shape, leaf.stride())
        place = [tensor is leaf for tensor in self.tensors].index(True)
        strides = layout if any(layout) else leaf.stride()
        return type(leaf), leaf.dtype, leaf.device, leaf.ndim, strides, place, *vars(leaf)

    def facts(self, names: Sequence[str]) -> Any:
        return [
            (tensor.shape, tensor.stride()) if name == "shape" else getattr(tensor, name)
            for name in names
            for tensor in self.tensors
        ]

    def with_tensors(self, tensors: Sequence[Tensor]) -> tuple[Any, Any]:
        replacements = dict(zip(map(id, self.tensors), tensors, strict=True))
        leaves = [replacements.get(id(leaf), leaf) for leaf in self.leaves]
        return (leaves, {}) if self.structure is None else pytree.tree_unflatten(leaves, self.structure)


class Graph(NamedTuple):
    module: fx.GraphModule  # takes the call's tensors and then the guard's, and returns a list of tensors
    guard: Guard
    leaves: list[Any]  # of the result; `Tensor` itself stands for each tensor
    structure: pytree.TreeSpec

    def run(self, *tensors: Tensor) -> Any:
        results = self.module.forward(*tensors)
        if self.structure.is_leaf() and results:
            return results[0]
        rest = iter(results)
        return pytree.tree_unflatten([next(rest) if leaf is Tensor else leaf for leaf in self.leaves], self.structure)


class Refusal(NamedTuple):
    """Running the forward itself is always right, so a stale refusal costs only time."""

    reason: str
    stack: Sequence[nn.Module] = ()  # the modules that were being called, outermost first
    hooked: nn.Module | None = None
    modules: Sequence[nn.Module] = ()
    modes: Sequence[bool] = ()

    def holds(self) -> bool:
        if self.hooked is not None:
            return has_hooks(self.hooked)
        return [module.training for module in self.modules] == list(self.modes)


class Capture(NamedTuple):
    key: Any
    fact_names: tuple[str, ...]
    facts: Any
    size_readers: list[nn.Module]
    outcome: Graph | Refusal


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Profilers and modes are not to take calls on fakes for the model's work. The default device stays."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        popped = [stack.enter_context(_pop_mode_temporarily()) for _ in range(torch._C._len_torch_function_stack())]
        for mode in popped[::-1]:
            if isinstance(mode, DeviceContext):
                _push_mode(mode)
                stack.callback(_pop_mode)
        torch.autograd._enable_record_function(False)
        stack.callback(torch.autograd._enable_record_function, True)
        yield


def capture(
    forward: Callable[..., Any], modules: Sequence[nn.Module], call: Call, restless: Container[int], partial: bool
) -> Capture:
    """Trace and fuse `forward`, which belongs to `modules`. Nothing is computed and nothing is changed.

    It is refused if it reaches a module whose id is in `restless`.
    """
    reads = Reads()
    tracer = Tracer(reads, Watcher(reads, restless))
    outcome: Graph | Refusal
    with _unobserved():
        try:
            with FakeTensorMode():
                leaves, structure = _trace(tracer, forward, modules, call)
        except Untraceable as refusal:
            stack, hooked = tracer.watcher.stack, refusal.module if isinstance(refusal, Hooked) else None
            watched = [*modules, *stack]
            outcome = Refusal(str(refusal), stack, hooked, watched, [module.training for module in watched])
        else:
            fuse_graph(tracer.graph, inference=not torch.is_grad_enabled(), partial=partial)
            guard = Guard(reads, tracer.used, tracer.facts)
            outcome = Graph(fx.GraphModule(nn.Module(), tracer.graph), guard, leaves, structure)
    names = tuple(tracer.facts)
    readers = [modules[0] if module is None else module for module in tracer.size_readers]
    return Capture(call.key, names, call.facts(names), readers, outcome)


def _trace(
    tracer: Tracer, forward: Callable[..., Any], modules: Sequence[nn.Module], call: Call
) -> tuple[list[Any], pytree.TreeSpec]:
    if len(modules) == 1:
        tracer.watcher.check_rest(modules[0])
    for leaf in call.leaves:
        if not isinstance(leaf, (Tensor, *CONSTANTS)):
            raise Untraceable(f"it is called with a {type(leaf).__name__}")
    args, kwargs = call.with_tensors([tracer.take(tensor) for tensor in call.tensors])
    given, modes = pytree.tree_flatten((args, kwargs)), current_modes()
    for module in modules:
        tracer.reads.reach(module)
    try:
        with tracer:
            result = call_watched(tracer.profile, forward, args, kwargs)
    except Exception as error:  # if the fault is the model's or the input's, the forward itself will raise it again
        tracer.facts.add("shape")
        raise Untraceable(f"it raises {type(error).__name__} while it is traced: {error}") from None
    finally:
        torch._C._set_grad_enabled(modes[0])
        has_changed = tracer.reads.undo_changes()
    now = pytree.tree_flatten((args, kwargs))
    if has_changed or now[1] != given[1] or list(map(id, now[0])) != list(map(id, given[0])):
        raise Untraceable(CHANGES_A_CONTAINER)
    tracer.reads.finish(call.tensors)

    leaves, structure = pytree.tree_flatten(result)
    for leaf in leaves:
        if not isinstance(leaf, (Tensor, *CONSTANTS)):
            raise Untraceable(f"it returns a {type(leaf).__name__}")
    tracer.graph.output([tracer.argument(leaf) for leaf in leaves if isinstance(leaf, Tensor)])
    return [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure
