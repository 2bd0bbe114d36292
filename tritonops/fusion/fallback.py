"""Runs a model: each part as a fused graph if it can be captured, and otherwise in Python, with its ops swapped."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from tritonops import _torch
from tritonops._torch import TransformType, get_interpreter_stack, pytree
from tritonops.autograd.common.operator import as_plain, holds_plain_data
from tritonops.errors import ArgumentError
from tritonops.fusion.capturing import Call, Captures, Refusal, in_turn
from tritonops.fusion.exclusion import Pattern, excluded_modules
from tritonops.fusion.lowering import as_function, fuse_captured
from tritonops.fusion.meta_tensors import as_one_op, meta_tensor_in
from tritonops.fusion.passes.replacements import REPLACEMENTS, replacement_of
from tritonops.kernels.racing import racer_for
from tritonops.nn._hooks import GLOBAL_HOOKS, HOOKS, has_hooks
from tritonops.replay.freezing import Options
from tritonops.runtime.choosing import choosing_by
from tritonops.runtime.routes import is_transformed


def is_beyond_our_ops() -> bool:
    """Whether a transform is at work that only PyTorch's ops follow: forward-mode derivatives, as in `jvp` and
    `hessian`, `functionalize`, or any transform inside `torch.compile`."""
    if not is_transformed():
        return False
    if torch.compiler.is_compiling() or _torch.is_in_dual_level():
        return True
    return any(each.key() == TransformType.Functionalize for each in get_interpreter_stack())


class Swapping(TorchFunctionMode):
    """Sends each call that has a replacement on our kernels to that."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and function in REPLACEMENTS:
            if any(map(holds_plain_data, types)):
                return NotImplemented  # the subclass goes first, and this mode gets the call that it then makes
            if not _torch.is_torch_function_enabled():
                args, kwargs = pytree.tree_map(as_plain, (args, kwargs))
        replacement = None if is_beyond_our_ops() else replacement_of(function, args, kwargs)
        if replacement is None or (not torch.compiler.is_compiling() and not _follows_recomputation()):
            return function(*args, **kwargs)
        try:
            if torch.compiler.is_compiling() or _thread.visit is None:
                return replacement(*args, **kwargs)
            with choosing_by(racer_for(_thread.visit.runner.replay.tune)):
                return replacement(*args, **kwargs)
        except ArgumentError as error:
            ours = str(error)
        try:
            return function(*args, **kwargs)
        except Exception as error:  # bad input raises what it would in the model's own code
            error.add_note(ours)
            raise


@contextlib.contextmanager
def _swapping(on: bool) -> Iterator[None]:
    if isinstance(_torch.current_function_mode(), Swapping) == on:
        yield
        return
    with Swapping() if on else _torch.without_top_function_mode():
        yield


class _Thread(threading.local):
    visit: _Visit | None = None


_thread = _Thread()


class _Visit:
    """A stretch in which the Python code of a model runs, and its calls of submodules come to its `Runner`."""

    def __init__(self, runner: Runner, root: nn.Module) -> None:
        self.runner, self.root = runner, root
        self.names, self.excluded = module_names(root), all_excluded(root)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        # `_compiled_call_impl` is how `Module.compile` diverts calls. Copies and pickles leave it out.
        free = [] if _thread.visit is self else [m for m in self.root.modules() if m._compiled_call_impl is None]
        replicated = {inner for module in free if isinstance(module, nn.DataParallel) for inner in module.modules()}
        diverted = [m for m in free if not hasattr(type(m), "_tritonops_base") and m not in replicated]
        outer, _thread.visit = _thread.visit, self
        try:
            for module in diverted:
                vars(module)["_compiled_call_impl"] = functools.partial(_diverted_call, module)
            with _swapping(True):
                yield
        finally:
            _thread.visit = outer
            for module in diverted:
                vars(module).pop("_compiled_call_impl", None)


@contextlib.contextmanager
def _on_pytorch() -> Iterator[None]:
    outer, _thread.visit = _thread.visit, None
    try:
        with _swapping(False):
            yield
    finally:
        _thread.visit = outer


def _diverted_call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """To Dynamo, and to other threads, it is the usual call."""
    if torch.compiler.is_dynamo_compiling() or _thread.visit is None or id(module) not in _thread.visit.names:
        return module._call_impl(*args, **kwargs)
    if id(module) in _thread.visit.excluded or not _follows_recomputation():
        with _on_pytorch():
            return module._call_impl(*args, **kwargs)
    if "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule) or is_transformed():
        return module._call_impl(*args, **kwargs)
    if not has_hooks(module):
        return _diverted_forward(module, *args, **kwargs)
    vars(module)["forward"] = functools.partial(_diverted_forward, module)  # PyTorch runs the hooks around it
    try:
        return module._call_impl(*args, **kwargs)
    finally:
        vars(module).pop("forward", None)


def _diverted_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    vars(module).pop("forward", None)
    if _thread.visit is None:
        return type(module).forward(module, *args, **kwargs)
    return _thread.visit.runner.run(type(module).forward, module, args, kwargs)


def _follows_recomputation() -> bool:
    """Inside a checkpoint, backward will run this code again and must meet the same kernels and random numbers.

    That is arranged here, and the answer is False inside a torch.autograd.Function for which it cannot be.
    """
    visit, hooks = _thread.visit, _torch.saved_tensor_hooks()
    if visit is None:
        return True
    if hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint":
        _revisit(visit, inspect.getclosurevars(hooks[0]).nonlocals.get("frame"), "recompute_fn")
    if _torch.is_forward_ad_enabled() or torch.is_inference_mode_enabled():  # no Function's forward is running
        return True
    frame: Any = sys._getframe()
    while frame and not (frame.f_code.co_name == "forward" and "ctx" in frame.f_code.co_varnames[:1]):
        frame = frame.f_back
    return frame is not None and _revisit(visit, frame.f_locals["ctx"], "run_function")


def _revisit(visit: _Visit, owner: Any, name: str) -> bool:
    if (function := getattr(owner, name, None)) and not hasattr(function, "revisits"):
        setattr(owner, name, visit.entered()(function))
        getattr(owner, name).revisits = True
    return function is not None


def is_training(module: nn.Module) -> bool:
    """Whether it is in training mode. An exported program's module has no mode, though its flag is always set."""
    return module.training and not (isinstance(module, fx.GraphModule) and "eval" in vars(module))


def module_names(root: nn.Module) -> dict[int, str]:
    return {id(module): name for name, module in root.named_modules()}


def all_excluded(root: nn.Module) -> set[int]:
    """By the `exclude` of each optimized module at or below `root`."""
    owners = [module for module in root.modules() if hasattr(type(module), "_tritonops_base")]
    return set().union(*(excluded_modules(module, runner_of(module).exclude) for module in owners))


def options_in(root: nn.Module) -> list[Options]:
    """List the options of each optimized or imported module at or below `root`."""
    modules = list(root.modules())
    imported = [vars(module)["_onnx_options"] for module in modules if "_onnx_options" in vars(module)]
    return [runner_of(module).replay for module in modules if hasattr(type(module), "_tritonops_base")] + imported


def runner_of(module: Any) -> Runner:
    try:
        return object.__getattribute__(module, "_tritonops_runner")
    except AttributeError:  # the optimized class has made an instance of its own, as a slice of a Sequential is
        object.__setattr__(module, "_tritonops_runner", Runner())
        return module._tritonops_runner


class Runner:
    """Holds the options and the graphs of one optimized model."""

    def __init__(
        self, exclude: tuple[Pattern, ...] = (), freeze: bool = False, cuda_graphs: bool = False, tune: bool = False
    ) -> None:
        self.options = {"exclude": exclude, "freeze": freeze, "cuda_graphs": cuda_graphs, "tune": tune}
        self.exclude, self.replay = exclude, Options(freeze, cuda_graphs, tune)
        self.refusals: list[tuple[str, str, Refusal]] | None = None  # `explain` asks for them: where, what and why
        self._captures: dict[Hashable, Captures] = collections.defaultdict(Captures)

    def run(self, function: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], whole: bool = True) -> Any:
        """Call a method of the model, or the forward of one of its submodules. With `whole`, try to capture it."""
        visit = _thread.visit if _thread.visit and _thread.visit.runner is self else None
        if torch.is_grad_enabled() or is_training(module):
            self.replay.training_calls += 1
        if self.exclude and isinstance(module, tuple(kind for kind in self.exclude if isinstance(kind, type))):
            with _on_pytorch():
                return function(module, *args, **kwargs)
        if function is nn.Sequential.forward and len(args) == 1 and not kwargs:
            return self._run_layers(visit, module, 0, len(module), args[0])
        result = self._run_captured(visit, module, function, (function, (module, *args), kwargs)) if whole else None
        if whole and not isinstance(result, Refusal):
            return result
        with self._in_python(visit or _Visit(self, module), result):
            return function(module, *args, **kwargs)

    def _run_layers(self, visit: _Visit | None, module: nn.Sequential, start: int, stop: int, value: Any) -> Any:
        """Fuse each run of a Sequential's layers between those that cannot be captured."""
        if start >= stop:
            return value
        layers = list(module)[start:stop]
        result = self._run_captured(visit, module, (start, stop), (in_turn, (layers, value), {}))
        if not isinstance(result, Refusal):
            return result
        visit, culprit = visit or _Visit(self, module), start + result.layer
        with self._in_python(visit, result):
            value = layers[result.layer](self._run_layers(visit, module, start, culprit, value))
            return self._run_layers(visit, module, culprit + 1, stop, value)

    def _run_captured(self, visit: _Visit | None, module: nn.Module, part: Hashable, call: Call) -> Any:
        name = visit.names.get(id(module), "") if visit else ""

        def state() -> Hashable:
            inner = [(id(each), each.training, *[len(vars(each)[key]) for key in HOOKS]) for each in module.modules()]
            return torch.is_grad_enabled(), *map(type, call[1]), *call[2], *inner

        def lower(graph: fx.GraphModule) -> Callable[..., Any]:
            known = visit or _Visit(self, module)
            for node in graph.graph.nodes:
                node.meta["module"] = name
            fuse_captured(graph, known.names, lambda stack: not known.excluded.isdisjoint(stack))
            return as_function(graph, self.replay)

        given = meta_tensor_in(call)
        run = functools.partial(self._captures[name, part, given is None].call, module, state, lower)
        if any(GLOBAL_HOOKS) and module._modules:  # Dynamo does not notice one that is registered after it has traced
            result = Refusal("there are global module hooks")
        elif given is not None or _torch.count_function_modes():
            with _on_pytorch():  # a graph has nothing left to swap
                result = run(call) if given is None else as_one_op(run, call, given)
        else:
            result = run(call)
        if self.refusals is not None and isinstance(result, Refusal):
            self.refusals.append((name, type(module).__name__, result))
        return result

    @contextlib.contextmanager
    def _in_python(self, visit: _Visit, refusal: Refusal | None) -> Iterator[None]:
        try:
            with visit.entered():
                yield
        except Exception as error:
            if refusal and type(error).__name__ != "_StopRecomputationError":  # the input may have been to blame
                for captures in list(self._captures.values()):
                    captures.forget(refusal)
            raise
