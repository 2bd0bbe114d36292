"""Runs a model: each part as a fused graph if it can be traced, and otherwise as it is, with its ops swapped."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tritonops.fusion.captures import Call, Capture, Graph, Refusal, capture
from tritonops.fusion.guards import Detour
from tritonops.fusion.passes.replacements import twin_of

# How often one part is traced. A forward that reads sizes is traced for each shape, and must not be for ever.
_MOST_CAPTURES = 16


class _Thread(threading.local):
    runner: Runner | None = None  # whose model this thread is running in Python
    saved_hooks: Any = None  # the hooks on saved tensors when it began to
    is_tracing = False


_thread = _Thread()


def _saved_tensor_hooks() -> Any:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def _is_recomputed() -> bool:
    """Backward will run a checkpointed region again, on PyTorch's ops, and expects the same tensors to be saved."""
    hook = _saved_tensor_hooks()
    return hook is not _thread.saved_hooks and getattr(hook, "__module__", "") == "torch.utils.checkpoint"


class Swapping(TorchFunctionMode):
    """Sends each call that has a twin to the twin."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        twin = twin_of(function, args, kwargs or {})
        if twin is None or (not torch.compiler.is_compiling() and _is_recomputed()):
            return function(*args, **(kwargs or {}))
        return twin(*args, **(kwargs or {}))


@contextlib.contextmanager
def _unswapped() -> Iterator[None]:
    """A mode makes every call of PyTorch slower, and fused graphs have nothing left to swap."""
    if not isinstance(torch.overrides._get_current_function_mode(), Swapping):
        yield
        return
    with torch.overrides._pop_mode_temporarily():
        yield


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """The forward of the module's class, or if that is `optimize`'s, the one that it has replaced."""
    kind = type(module)
    return getattr(kind, "_tritonops_base", kind).forward.__get__(module)


def is_tracing() -> bool:
    return _thread.is_tracing


def _detour(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """To other threads, and to a trace, the forward is the usual one."""
    if _thread.runner is None or _thread.is_tracing or _is_recomputed():
        return own_forward(module)(*args, **kwargs)
    return _thread.runner.forward(module, args, kwargs)


def _below(root: nn.Module) -> list[nn.Module]:
    """Its descendants, but for those that are optimized themselves, and theirs."""
    found, waiting = {}, [root]
    while waiting:
        for child in waiting.pop()._modules.values():
            if child is not None and id(child) not in found and not hasattr(type(child), "_tritonops_base"):
                found[id(child)] = child
                waiting.append(child)
    return list(found.values())


def _in_turn(layers: Sequence[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


class Runner:
    """Holds the graphs of one optimized model."""

    def __init__(self) -> None:
        self.log: list[tuple[Sequence[nn.Module], Graph | Refusal]] | None = None  # for `explain`
        self._restless: dict[int, nn.Module] = {}  # those that read sizes, once sizes have kept changing
        # By the ids of the modules that the entry itself keeps alive.
        self._parts: dict[Any, tuple[Sequence[nn.Module], list[Capture]]] = {}

    def forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = own_forward(module)
        outcome, result = self._try_graph(id(module), [module], forward, args, kwargs)
        if isinstance(outcome, Graph):
            return result
        with self._in_python(module):
            if getattr(forward, "__func__", None) is nn.Sequential.forward and len(args) == 1 and not kwargs:
                return self._run_layers(list(module), args[0], outcome)  # type: ignore[call-overload]
            return forward(*args, **kwargs)

    def _run_layers(self, layers: list[nn.Module], value: Any, refusal: Refusal) -> Any:
        """Fuse each run of a Sequential's layers between those that cannot be traced."""
        while layers:
            stop = next((i for i, layer in enumerate(layers) if refusal.stack and layer is refusal.stack[0]), None)
            if stop is None:
                return _in_turn(layers, value)
            outcome, result = self._try_layers(layers[:stop], value)
            value = layers[stop](result if isinstance(outcome, Graph) else _in_turn(layers[:stop], value))
            layers = layers[stop + 1 :]
            outcome, result = self._try_layers(layers, value)
            if isinstance(outcome, Graph):
                return result
            refusal = outcome or refusal
        return value

    def _try_layers(self, layers: list[nn.Module], value: Any) -> tuple[Any, Any]:
        if not layers:
            return None, None
        return self._try_graph(tuple(map(id, layers)), layers, functools.partial(_in_turn, layers), (value,), {})

    def _try_graph(
        self, name: Any, modules: list[nn.Module], forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> tuple[Graph | Refusal, Any]:
        """The graph and its result, or the refusal and None."""
        with _unswapped():
            call, (_, captures) = Call(args, kwargs), self._parts.setdefault(name, (modules, []))
            outcome, held = _find(captures, call)
            if outcome is None:
                outcome, held = self._capture(captures, forward, modules, call)
            if self.log is not None:
                self.log.append((modules, outcome))
            return outcome, outcome.run(*call.tensors, *held) if isinstance(outcome, Graph) else None

    def _capture(
        self, captures: list[Capture], forward: Callable[..., Any], modules: list[nn.Module], call: Call
    ) -> tuple[Graph | Refusal, Any]:
        if len(captures) >= _MOST_CAPTURES:
            readers = {id(module): module for entry in captures for module in entry.size_readers}
            if readers.keys() <= self._restless.keys():
                reason = f"it has been traced {_MOST_CAPTURES} times, as its arguments or attributes keep changing"
                return Refusal(reason), []
            self._restless |= readers
            captures.clear()
        _thread.is_tracing = True
        try:
            entry = capture(forward, modules, call, self._restless, partial=_thread.runner is self)
        finally:
            _thread.is_tracing = False
        captures.insert(0, entry)
        outcome, held = _find([entry], call)
        return outcome or Refusal("it was changed while it was traced"), held

    @contextlib.contextmanager
    def _in_python(self, root: nn.Module) -> Iterator[None]:
        if _thread.runner is self:
            yield
            return
        diverted = [module for module in _below(root) if "forward" not in vars(module)]
        outer = _thread.runner, _thread.saved_hooks
        _thread.runner, _thread.saved_hooks = self, _saved_tensor_hooks()
        try:
            for module in diverted:
                vars(module)["forward"] = Detour(_detour, module)
            with Swapping():
                yield
        finally:
            _thread.runner, _thread.saved_hooks = outer
            for module in diverted:
                if isinstance(vars(module).get("forward"), Detour):
                    vars(module).pop("forward", None)


def _find(captures: list[Capture], call: Call) -> tuple[Graph | Refusal | None, Any]:
    """The outcome that holds for this call, and the model's tensors for a graph."""
    for place, entry in enumerate(captures[:]):
        if entry.key != call.key or entry.facts != call.facts(entry.fact_names):
            continue
        outcome = entry.outcome
        held = outcome.guard.current_tensors() if isinstance(outcome, Graph) else [] if outcome.holds() else None
        if held is not None:
            if place:  # the next call is most likely of the same kind
                captures[:] = [entry, *(other for other in captures if other is not entry)]
            return outcome, held
    return None, []
