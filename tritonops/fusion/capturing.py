"""Captures one function as one graph with Dynamo, or finds out that it cannot be.

Dynamo keeps its caches, its recompile limit and its decisions to skip a frame on code objects. So that it keeps none on
the user's, each capture is of a private copy of `_enter`, into which Dynamo must inline everything.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from tritonops import _torch
from tritonops._torch.compiler import (
    TorchDynamoException,
    cache_entries,
    compile_lock,
    dynamo_config,
    is_recompiles_enabled,
    recompiles_log,
    run_without_compiling,
    shape_config,
)
from tritonops.fusion.blind_spots import Watch
from tritonops.fusion.graph.nodes import module_stack
from tritonops.fusion.graph.tracer import our_backend

_MOST_ATTEMPTS = 16  # for one function. After that, only the graphs that it has are used
_MOST_FOR_SIZES = 32  # further graphs with symbolic sizes. Each size of 1, at any layer, takes one of its own
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # a hook may be registered at any time
    "specialize_float": True,  # the pass must see a slope or an epsilon as a number
    "use_numpy_random_stream": True,  # NumPy's random numbers must not be drawn from PyTorch's generator
    # These two would skip the guards below a dict that is unchanged, and so miss `.to()` or a frozen parameter.
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "rewrite_assert_with_torch_assert": False,  # an assert on the device would end the CUDA context
    "optimize_ddp": False,
    "error_on_recompile": False,
}
_numbers = itertools.count()

Lowering = Callable[[fx.GraphModule], Callable[..., Any]]
Call = tuple[Any, tuple[Any, ...], dict[str, Any]]  # a function, its args and its kwargs
State = Callable[[], Hashable]  # what a refusal is taken to depend on
Watching = Callable[[types.CodeType], Watch]


@dataclass
class Refusal:
    """Why a function was not captured. Running it in Python is always right, so a stale refusal costs only time."""

    reason: str
    layer: int = 0  # how far `in_turn` got
    is_final: bool = True


@dataclass
class _Attempt:
    lower: Lowering
    watching: Watching
    graphs: list[Callable[..., Any]] = field(default_factory=list)
    while_tracing: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    layer: int = 0
    is_symbolic: bool = False
    places: dict[int, int] = field(default_factory=dict)  # of the layers of `in_turn`, by id


class _Entry(NamedTuple):
    """One capture. It owns the graph and the watch, to which Dynamo has only weak references, as it frees nothing."""

    code: types.CodeType
    run: Callable[..., Any]
    graphs: list[Callable[..., Any]]
    watch: Watch
    is_symbolic: bool

    def check(self, call: Call) -> Any:
        """Dynamo's verdict on whether the graph serves `call`."""
        arguments = dict(zip(self.code.co_varnames, call, strict=False))
        return cache_entries(self.code)[0].guard_manager.check_verbose(arguments)


class _Thread(threading.local):
    attempt: _Attempt | None = None
    dispatch_modes: Sequence[Any] = ()  # Dynamo would drop the frame under one, so only the graph runs under them


_thread = _Thread()


class _NotCompiled(Exception):
    pass


def _enter(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise _NotCompiled("it is switched off")
    return function(*args, **kwargs)


@torch.compiler.assume_constant_result
def _note_layer(index: int) -> None:
    if _thread.attempt:
        _thread.attempt.layer = index


def in_turn(layers: Sequence[nn.Module], value: Any) -> Any:
    """A Sequential's forward, whose refusal tells which layer is to blame."""
    for index, layer in enumerate(layers):
        _note_layer(index)
        value = layer(value)
    return value


@our_backend
def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """One function serves every capture, since Dynamo keeps each backend for ever."""
    attempt: Any = _thread.attempt
    for graph in [inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule)]:
        for node in graph.nodes:
            if str(node.target) == "autograd_function_apply":
                # Dynamo would freeze what its backward reads, and leave that backward without a derivative.
                attempt.layer = next((attempt.places[key] for key in module_stack(node) if key in attempt.places), 0)
                raise NotImplementedError("it calls a torch.autograd.Function")
    attempt.is_symbolic = any(isinstance(each, torch.SymInt) for each in example_inputs)
    attempt.graphs.append(attempt.lower(module))
    owned: Any = weakref.ref(attempt.graphs[-1])

    def run_graph(*inputs: Any) -> Any:
        run = owned()
        if _thread.attempt:
            _thread.attempt.while_tracing.close()
        if not (modes := _thread.dispatch_modes):
            return run(*inputs)
        for mode in reversed(modes):
            _torch.push_dispatch_mode(mode)
        try:
            return run(*inputs)
        finally:
            for _ in modes:
                _torch.pop_dispatch_mode()

    return run_graph


@contextlib.contextmanager
def _tracing(home: nn.Module) -> Iterator[None]:
    """Our settings, and quiet: a refusal is no error, and calls on fake tensors are no work for a profiler to show."""
    loggers = map(logging.getLogger, ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes"))
    # Dynamo refuses FSDP's flat parameters, which it would have to trace. We capture only what FSDP calls.
    sharded = [vars(module) for module in home.modules() if vars(module).get("_is_fsdp_managed_module")]
    # As in `full(size, tensor)`, an op may read a number that no result depends on. The graph reads it at each call.
    unbound_numbers = shape_config.patch(soft_pending_unbacked_not_found_error=True)
    with dynamo_config.patch(_SETTINGS), unbound_numbers, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dynamo (does not know|detected a call to a `functools.lru_cache`)")
        enabled = [logger for logger in loggers if not logger.disabled]

        def switch(on: bool) -> None:
            for logger in enabled:
                logger.disabled = not on
            _torch.enable_record_function(on)
            for attributes in sharded:
                attributes["_is_fsdp_managed_module"] = on

        switch(False)
        try:
            yield
        finally:
            switch(True)


def _reason(error: Exception) -> str:
    """Dynamo's first line, and the innermost line of the user's that it was at."""
    text = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
    frames = [frame for frame in getattr(error, "real_stack", None) or () if frame.filename != __file__]
    own = [frame for frame in frames if "/torch/" not in frame.filename] or frames
    return f"{text} ({own[-1].filename.rpartition('/')[2]}:{own[-1].lineno})" if own else text


class Captures:
    """The graphs of one function of one module, and the states in which it was refused."""

    def __init__(self) -> None:
        self._name = f"capture_{next(_numbers)}"  # by this name, Dynamo remembers which sizes have changed
        self._entries: list[_Entry] = []
        self._refusals: dict[Hashable, Refusal] = {}
        self._stale_at_once = 0  # of the latest captures

    def call(self, home: nn.Module, state: State, lower: Lowering, call: Call, watching: Watching = Watch) -> Any:
        """The result of `call`, or a `Refusal`, and then nothing has run."""
        if not _torch.count_dispatch_modes():
            return self._call(home, state, lower, call, watching)
        outer = _thread.dispatch_modes
        try:
            with _torch.no_dispatch_modes() as _thread.dispatch_modes:
                return self._call(home, state, lower, call, watching)
        finally:
            _thread.dispatch_modes = outer

    def forget(self, refusal: Refusal) -> None:
        self._refusals = {key: each for key, each in self._refusals.items() if each is not refusal}

    def _call(self, home: nn.Module, state: State, lower: Lowering, call: Call, watching: Watching) -> Any:
        for entry in self._entries:  # oldest first, so that a checkpoint's second forward gets the graph of its first
            try:
                return entry.run(*call)
            except _NotCompiled:
                pass
        refusal = self._refusals.get(key := state())
        if refusal and refusal.is_final:
            return refusal
        self._refusals.pop(key, None)
        if self._stale_at_once >= 2:
            return Refusal("each call changes something that it depends on, such as a counter or a list")
        self._entries = [entry for entry in self._entries if cache_entries(entry.code)]  # after a reset
        attempts = len(self._entries) + len(self._refusals)
        if attempts >= _MOST_ATTEMPTS + min(sum(entry.is_symbolic for entry in self._entries), _MOST_FOR_SIZES):
            return Refusal(f"it has been traced {attempts} times, as its arguments or attributes keep changing")
        if self._entries and is_recompiles_enabled():
            failures = ["; ".join(entry.check(call).verbose_code_parts) for entry in self._entries]
            recompiles_log.debug(
                "Recompiling %s, as these guards failed:\n- %s", type(home).__name__, "\n- ".join(failures)
            )
        result = self._capture(call, home, _Attempt(lower, watching))
        if isinstance(result, Refusal):
            # Many a first call sets something up, so the second gets a chance, unless a checkpoint repeats the first.
            result.is_final = bool(refusal or _torch.saved_tensor_hooks())
            self._refusals[key] = result
        return result

    def _capture(self, call: Call, home: nn.Module, attempt: _Attempt) -> Any:
        code = _enter.__code__.replace(co_name=self._name)
        enter = types.FunctionType(code, dict(globals()))  # Dynamo keeps the graph in the function's globals
        attempt.places = {id(layer): index for index, layer in enumerate(call[1][0])} if call[0] is in_turn else {}
        watch = attempt.watching(code)
        outer, _thread.attempt = _thread.attempt, attempt
        try:
            # The lock lasts through the first run, since `fullgraph` may set a switch for the whole process until then.
            with compile_lock, attempt.while_tracing:  # the graph closes the second before it runs
                attempt.while_tracing.enter_context(_tracing(home))
                attempt.while_tracing.enter_context(watch.installed())
                return torch.compile(enter, backend=backend, fullgraph=True)(*call)
        except (TorchDynamoException, _NotCompiled) as error:
            return Refusal(watch.refusal or f"Dynamo cannot capture it: {_reason(error)}", attempt.layer)
        finally:
            _thread.attempt = outer
            if cache_entries(code):
                self._entries.append(
                    _Entry(code, run_without_compiling(enter), attempt.graphs, watch, attempt.is_symbolic)
                )
                self._stale_at_once = 0 if self._entries[-1].check(call).result else self._stale_at_once + 1
