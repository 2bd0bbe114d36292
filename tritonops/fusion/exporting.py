"""`torch.export` of a model in eval mode, which gets the fused ops of inference.

The forward is first traced into a graph of its own. The pass rewrites that graph, and then it runs under the export's
tracer, which records whatever ops it calls. So every fusion that is an op is exported, and none is named here.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import rebind_unbacked

from tritonops import _torch
from tritonops._torch import pytree
from tritonops._torch.compiler import BEFORE_A_GUARD, traced_tensors, track_as, without_recorded_switches
from tritonops.fusion.fallback import Swapping, all_excluded
from tritonops.fusion.graph.effects import is_in_place
from tritonops.fusion.graph.nodes import is_ours
from tritonops.fusion.lowering import fuse_captured
from tritonops.runtime.routes import exporting_inference

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_own_graphs: set[fx.Graph] = set()  # those that a forward is being traced into


def is_non_strict_export() -> bool:
    """Whether `torch.export` is tracing this call, and not through Dynamo."""
    return not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting() and get_proxy_mode() is not None


def export_fused(function: Callable[..., Any], module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a bound method of the optimized `module` so that the export records it fused."""
    if _tracer().graph in _own_graphs:  # It is part of another optimized model, and is fused with that.
        return function(*args, **kwargs)
    weights = [*module.parameters(), *module.buffers()]
    given = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, (Tensor, *_SYMBOLS))]
    sources = list({id(each): each for each in (*weights, *given)}.values())
    try:
        program, result, made = _trace(functools.partial(function, *args, **kwargs), sources, module)
    except Exception as error:
        with Swapping():
            result = function(*args, **kwargs)  # If the model or its input is to blame, this raises it again.
        reason = str(error).strip().partition("\n")[0]
        warnings.warn(f"tritonops: {type(module).__name__} is exported unfused: {reason}", stacklevel=2)
        return result
    for node in program.graph.find_nodes(op="placeholder")[: len(weights)]:
        node.meta["own_memory"] = True
    with disable_proxy_modes_tracing(), without_recorded_switches(), torch.no_grad():  # It computes on examples.
        fuse_captured(program, {}, is_excluded=bool)
    values = run_for_export(program, *sources)
    for old, new in zip(made, values, strict=False):
        track_as(old, new)
    sizes = iter(values[len(made) :])
    return pytree.tree_map_only(_SYMBOLS, lambda _: next(sizes), result) if values[len(made) :] else result


def _tracer() -> Any:
    return get_proxy_mode().tracer  # type: ignore[union-attr]


def _trace(call: Callable[[], Any], sources: list[Any], module: nn.Module) -> tuple[fx.GraphModule, Any, list[Tensor]]:
    """Return the graph of a call, its result, and the tensors that the graph returns.

    Those are all that the call has made and something still holds: its results, and what a hook has kept. After
    them the graph returns the symbolic sizes among the results.
    """
    results, made = [], list[Tensor]()

    def traced(*_: Any) -> list[Any]:
        _own_graphs.add(graph := _tracer().graph)
        try:
            with _marking_excluded(module, graph), torch.autograd.graph.saved_tensors_hooks(_untraced, lambda t: t):
                results.append(call())
        finally:
            _own_graphs.remove(graph)
        gc.collect()
        known = set(map(id, sources))
        made.extend(tensor for tensor in traced_tensors() if id(tensor) not in known)
        return made + [leaf for leaf in pytree.tree_leaves(results) if isinstance(leaf, _SYMBOLS)]

    with without_recorded_switches():
        program = make_fx(traced, pre_dispatch=True)(*sources)
    for node in program.graph.nodes:
        if "val" in node.meta:
            node.meta["example_value"] = node.meta["val"]
    for node, source in zip(program.graph.find_nodes(op="placeholder"), sources, strict=True):
        node.meta["example_value"] = source
    return program, results[0], made


def _untraced(tensor: Tensor) -> Tensor:
    """Return another handle on a tensor, so that autograd's graph does not count as holding it."""
    with _torch.no_dispatch_modes(), _torch.no_torch_function():
        return tensor.detach()


@contextlib.contextmanager
def _marking_excluded(root: nn.Module, graph: fx.Graph) -> Iterator[None]:
    """Give a module stack to the nodes that an excluded module adds to the graph, and to no others."""
    excluded, starts = all_excluded(root), list[int]()

    def leave(module: nn.Module, *_: Any) -> None:
        for node in list(graph.nodes)[starts.pop() :]:
            node.meta["nn_module_stack"] = {str(id(module)): ("", type(module))}

    with contextlib.ExitStack() as hooks:
        for module in (each for each in root.modules() if id(each) in excluded and each is not root):
            hooks.enter_context(module.register_forward_pre_hook(lambda *_: starts.append(len(graph.nodes))))
            hooks.enter_context(module.register_forward_hook(leave))
        starts.append(len(graph.nodes))
        yield
        if id(root) in excluded:
            leave(root)


def run_for_export(program: fx.GraphModule, *args: Any) -> Any:
    """Run a fused graph under the export's tracer, with each of our calls on the route that inference takes."""
    exporter = _Exporter(program)
    try:
        return exporter.run(*args)
    finally:
        while exporter.casts:  # after an error
            exporter.casts.pop().close()


class _WouldGuard(BaseException):
    """It is no `Exception`, which PyTorch would log on its way out."""


def _refuse_guard(*_: Any) -> None:
    raise _WouldGuard


class _Exporter(fx.Interpreter):
    def __init__(self, program: fx.GraphModule) -> None:
        super().__init__(program)
        self.extra_traceback, self.shapes = False, _torch.TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
        self.casts: list[contextlib.ExitStack] = []  # the autocast blocks that are open

    def run_node(self, node: fx.Node) -> Any:
        # The export would record these two calls without making them, so our ops would miss the switch.
        if (name := getattr(node.target, "__name__", "")) == "_enter_autocast":
            self.casts.append(contextlib.ExitStack())
            return self.casts[-1].enter_context(torch.autocast(*node.args))  # type: ignore[arg-type]
        if name == "_exit_autocast":
            return self.casts.pop().close()
        call = functools.partial(getattr(self, node.op), node.target, *self.fetch_args_kwargs_from_env(node))
        if not is_ours(node) or is_in_place(node):
            rebind_unbacked(self.shapes, node, result := call())
            return result
        # A fusion may depend on a size, but must not narrow the range that the user has asked for. The plain route
        # checks only what it has to, after which the fused one may need no more. The export drops what is unused.
        with contextlib.suppress(_WouldGuard), self._as_inference():
            return call()
        result = call()
        with contextlib.suppress(_WouldGuard), self._as_inference():
            return call()
        return result

    @contextlib.contextmanager
    def _as_inference(self) -> Iterator[None]:
        """Turn gradients off, but not in the exported program, whose ops can still be differentiated."""
        guards = mock.patch.object(self.shapes, BEFORE_A_GUARD, _refuse_guard)
        with without_recorded_switches(), torch.no_grad(), exporting_inference(), guards:
            yield
