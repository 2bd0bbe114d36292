"""Watches the Python code that runs while a forward is traced, and stops it before it has a side effect."""

from __future__ import annotations

import dis
import functools
import gc
import re
import sys
import types
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import nn

from tritonops.fusion.state import Reads, Untraceable, is_library
from tritonops.nn._hooks import has_hooks

# Libraries that do more than compute: they communicate, switch modes, or act again in backward.
_IMPURE_LIBRARIES = (
    *("torch.distributed", "torch.nn.parallel", "torch.utils.checkpoint", "torch.autograd.function"),
    *("torch.autograd.graph", "torch.autograd.profiler", "torch.autograd.forward_ad", "torch.amp", "torch.cuda"),
    *("torch.random", "torch.serialization", "torch.nn.attention", "torch._dynamo.eval_frame"),
    *("torch._functorch", "torch._higher_order_ops", "tritonops.runtime"),
)
_MUTATOR = re.compile(r"__setattr__|__delattr__|register_\w+|add_module|_apply|requires_grad_|zero_grad")
_PURE_MODULES = ("builtins", "math", "_operator", "_functools", "itertools", "_abc", "_collections")
_IMPURE_BUILTINS = ("print", "input", "open", "exec", "eval", "setattr", "delattr", "id", "globals", "breakpoint")
_PURE_OWNERS = (list, dict, tuple, str, set, frozenset, int, float, slice, range, torch.Tensor)
CHANGES_A_CONTAINER = "it changes an attribute, a list or a dict that outlives the call"
_CALL = nn.Module._call_impl.__code__


class Hooked(Untraceable):
    """It lasts only while the module has its hooks."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__("it has hooks")
        self.module = module


class _Code(NamedTuple):
    names: frozenset[str]
    globals: frozenset[str]
    imports: list[str]
    store: str  # a name that it assigns to outside its own frame, if there is one


@functools.lru_cache(maxsize=4096)
def _scan(code: types.CodeType) -> _Code:
    instructions = list(dis.get_instructions(code))
    stores = [
        step.argval
        for step in instructions
        if step.opname in ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL")
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
    ]
    texts = (constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier())
    loaded = frozenset(step.argval for step in instructions if step.opname == "LOAD_GLOBAL")
    imports = [step.argval for step in instructions if step.opname == "IMPORT_NAME"]
    return _Code(frozenset((*code.co_names, *texts)), loaded, imports, stores[0] if stores else "")


class Watcher:
    """A profile function, which Python calls as this thread enters and leaves each function."""

    def __init__(self, reads: Reads, restless: Container[int]) -> None:
        self.reads, self._restless = reads, restless
        self.stack: list[nn.Module] = []  # the modules that are being called
        self._judged: set[types.CodeType] = set()

    def __call__(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event == "call":
            self._enter(frame)
        elif event == "return" and frame.f_code is _CALL:
            if self.reads.has_changed():
                raise Untraceable(CHANGES_A_CONTAINER)
            self.stack.pop()
        elif event == "c_call":
            _judge_builtin(argument, is_library(frame.f_globals.get("__name__")))

    def _enter(self, frame: types.FrameType) -> None:
        code, library = frame.f_code, str(frame.f_globals.get("__name__"))
        if library.startswith("tritonops.fusion"):
            return
        if code is _CALL:
            self._enter_module(frame.f_locals["self"])
            return
        scanned, is_trusted = _scan(code), is_library(library)
        if code not in self._judged:
            self._judged.add(code)
            if library == "torch._compile":  # the wrapper of `checkpoint` and its like
                raise Untraceable(f"it calls {frame.f_locals['fn'].__module__}.{frame.f_locals['fn'].__name__}")
            if library.startswith(_IMPURE_LIBRARIES) or (is_trusted and code.co_name.startswith("set_")):
                raise Untraceable(f"it calls {library}.{code.co_qualname}")
            if scanned.store and not is_trusted:
                raise Untraceable(f"{code.co_qualname} assigns to {scanned.store!r}")
            self.reads.add_names(scanned.names)
        if not is_trusted:
            self.reads.read(frame.f_globals, scanned.globals)
            for name in scanned.imports:
                if name not in sys.modules:
                    raise Untraceable(f"it imports {name}")
                self.reads.reach((sys.modules[name], sys.modules[name.partition(".")[0]]))
            if not scanned.globals.isdisjoint(("getattr", "hasattr", "vars")) or "__dict__" in scanned.names:
                self.reads.computes_names = True
                self.reads.add_names(name for name in getattr(frame.f_locals.get("self"), "__dict__", ()))
        elif _MUTATOR.fullmatch(code.co_name) and id(frame.f_locals.get("self")) in self.reads.modules:
            raise Untraceable(f"it changes a module, by {code.co_qualname}")

    def _enter_module(self, module: nn.Module) -> None:
        self.stack.append(module)
        if has_hooks(module):
            raise Hooked(module)
        if isinstance(module, torch.jit.ScriptModule):
            raise Untraceable("it is TorchScript")
        self.check_rest(module)

    def check_rest(self, module: nn.Module) -> None:
        if id(module) in self._restless:
            raise Untraceable("it reads sizes, which keep changing")


def _judge_builtin(function: Any, is_trusted: bool) -> None:
    owner, module = getattr(function, "__self__", None), getattr(function, "__module__", None) or ""
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        raise Untraceable(f"it calls {owner.__name__}, a torch.autograd.Function")
    if is_trusted:
        return
    if module in _PURE_MODULES or module.partition(".")[0] == "torch":
        is_pure = function.__name__ not in _IMPURE_BUILTINS and not function.__name__.startswith(("set_", "_set_"))
    else:
        is_pure = isinstance(owner, _PURE_OWNERS) or (isinstance(owner, type) and owner in (*_PURE_OWNERS, object))
    if not is_pure:
        raise Untraceable(f"it calls {function.__qualname__}, which may have side effects")


def call_watched(profile: Callable[..., None], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    previous: Any = sys.getprofile()
    collects = gc.isenabled()
    gc.disable()  # or the finalizers of strangers would be taken for the model's code
    sys.setprofile(profile)
    try:
        result = function(*args, **kwargs)
        if sys.getprofile() is not profile:  # Python drops one that has raised
            raise Untraceable("it has caught the exception that was to stop the trace")
        return result
    finally:
        sys.setprofile(None)
        if collects:
            gc.enable()
        if hasattr(previous, "enable"):  # cProfile
            previous.enable()
        elif previous is not None:
            sys.setprofile(previous)
