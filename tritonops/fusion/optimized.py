"""`optimize`: a second handle on a model, whose methods run on fused kernels."""

from __future__ import annotations

import copy
import dis
import functools
import inspect
import itertools
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from tritonops import _torch
from tritonops._torch import pytree
from tritonops._torch.compiler import is_fx_symbolic_tracing
from tritonops.fusion.exclusion import Pattern, checked_patterns
from tritonops.fusion.exporting import export_fused, is_non_strict_export
from tritonops.fusion.fallback import Runner, Swapping, is_beyond_our_ops, runner_of
from tritonops.fusion.graph.tracer import is_tracing_for_us
from tritonops.runtime import modes, target_for
from tritonops.runtime.routes import is_transformed

M = TypeVar("M", bound=nn.Module)

# The methods of these libraries' base classes manage a module or drive its training. They compute nothing themselves.
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"tritonops: {message}", stacklevel=2)


def is_on_supported_card(tensor: torch.Tensor) -> bool:
    target = target_for(tensor)
    if target is not None and not target.is_supported:
        _warn_once(
            f"the model stays on PyTorch's kernels, since this GPU is {target.name} and ours need sm_80 or later"
        )
    return target is None or target.is_supported


def has_use_for_kernels(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """On a CPU our ops would only call PyTorch's, so unless something watches them the model runs as it is."""
    if args and getattr(args[0], "is_cuda", False):
        return is_on_supported_card(args[0])
    if modes.modes:
        return is_on_supported_card(_ON_CPU)
    if not torch.cuda.is_initialized():
        return bool(_torch.count_dispatch_modes())
    values = itertools.chain(pytree.tree_leaves((args, kwargs)), module.parameters(), module.buffers())
    on_gpu = next((value for value in values if isinstance(value, torch.Tensor) and value.is_cuda), None)
    return bool(_torch.count_dispatch_modes()) if on_gpu is None else is_on_supported_card(on_gpu)


_ON_CPU = torch.empty(0, device="cpu")


@torch.compiler.assume_constant_result
def _is_fused_by_the_backend() -> bool:
    """Whether the graph that Dynamo is tracing will reach our pass. This runs once, while it traces."""
    is_ours = is_tracing_for_us()
    if not is_ours and not torch.compiler.is_exporting():
        _warn_once(
            "torch.compile of an optimized model runs our kernels, but does not fuse them. To fuse first and give the "
            'rest to Inductor, use torch.compile(model, backend="tritonops", options={"inductor": True})'
        )
    return is_ours


def _optimized_method(base: type[nn.Module], name: str) -> Callable[..., Any]:
    """A forward is captured whole. So is another method, if it takes a batch and has no loop for Dynamo to unroll."""
    own = getattr(base, name)
    steps = dis.get_instructions(inspect.unwrap(own)) if name != "forward" else ()
    has_loop = any("JUMP_BACKWARD" in step.opname for step in steps)

    @functools.wraps(own)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        function = getattr(base, name)
        if torch.compiler.is_dynamo_compiling():
            if _is_fused_by_the_backend():
                return function(self, *args, **kwargs)
        elif _needs_pytorchs_ops() or not has_use_for_kernels(self, args, kwargs):
            return function(self, *args, **kwargs)
        elif not (torch.compiler.is_exporting() or is_transformed()):
            whole = name == "forward" or (not has_loop and any(map(_is_batch, (*args, *kwargs.values()))))
            return runner_of(self).run(function, self, args, kwargs, whole)
        elif not is_transformed() and is_non_strict_export() and not any(each.training for each in self.modules()):
            module = getattr(self, "_tritonops_original", self)  # A proxy's submodules are new objects at each access.
            return export_fused(functools.partial(function, self), module, args, kwargs)
        with Swapping():  # another tracer is at work, and gets our ops
            return function(self, *args, **kwargs)

    return method


def _needs_pytorchs_ops() -> bool:
    is_traced = torch.jit.is_tracing() or torch.onnx.is_in_onnx_export() or is_fx_symbolic_tracing()
    return is_traced or is_beyond_our_ops()


def _is_batch(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 1


def _method_names(base: type[nn.Module]) -> list[str]:
    members = {name: (kind, member) for kind in reversed(base.__mro__) for name, member in vars(kind).items()}
    return [
        name
        for name, (kind, member) in members.items()
        if inspect.isfunction(member) and inspect.isfunction(inspect.unwrap(member))
        if not (name.startswith("_") or hasattr(nn.Module, name) or kind.__module__.partition(".")[0] in _FRAMEWORKS)
    ]


def _optimized_class(base: Any) -> Any:
    """There is one for each base. It is found among the subclasses, since a cache would keep the base for ever."""
    for kind in type.__subclasses__(base):
        if vars(kind).get("_tritonops_base") is base and "__slots__" in vars(kind):
            return kind
    members = {
        "__module__": __name__,
        "__doc__": base.__doc__,
        "_tritonops_base": base,
        "__reduce_ex__": _reduce,
        "__copy__": lambda self: optimized_like(self, copy.copy(unoptimized(self))),
        "__deepcopy__": _deepcopy,
        "_replicate_for_data_parallel": _replicate,
        **{name: _optimized_method(base, name) for name in ("forward", *_method_names(base))},
    }

    def subclass(**own: Any) -> Any:
        return types.new_class(base.__name__, (base,), exec_body=lambda namespace: namespace.update(members, **own))

    @functools.cache
    def for_proxies() -> Any:
        original = property(lambda proxy: proxy.get_base())
        return subclass(_tritonops_original=original, _tritonops_runner=property(lambda p: runner_of(p.get_base())))

    def class_of(self: Any) -> Any:
        """Where a model shares a submodule, `torch.export` derives proxies from `__class__`, which a slot forbids."""
        return for_proxies() if is_non_strict_export() else type(self)

    def become(self: Any, kind: type) -> None:
        """Change the class, unless a lazy layer asks. It works as well in its lazy class, and so stays optimized."""
        if kind is not getattr(base, "cls_to_become", None):
            vars(object)["__class__"].__set__(self, kind)

    # All but the runner is in the `__dict__` that it shares with the original.
    return subclass(__slots__=("_tritonops_runner",), __class__=property(class_of, become))


# A model may refer to itself, so its copy must exist before its state is copied. Pickles name these three functions.


def _hollow(base: Any, options: dict[str, Any]) -> Any:
    module = object.__new__(_optimized_class(base))
    object.__setattr__(module, "_tritonops_runner", Runner(**options))
    return module


def _share_state(module: M, source: nn.Module) -> M:
    object.__setattr__(module, "__dict__", vars(source))
    return module


def _wrapped(module: M, options: dict[str, Any]) -> M:
    return _share_state(_hollow(type(module), options), module)


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    plain, options = unoptimized(module), runner_of(module).options
    if type(plain).__reduce__ is not object.__reduce__:  # it may come back with another class, as a GraphModule does
        return _wrapped, (plain, options)
    return _hollow, (type(plain), options), plain, None, None, _share_state


def _deepcopy(module: Any, memo: dict[int, Any]) -> Any:
    plain = unoptimized(module)
    hollow = memo[id(module)] = _hollow(type(plain), runner_of(module).options)
    copied = copy.deepcopy(plain, memo)
    _share_state(hollow, copied)
    return hollow if type(copied) is type(plain) else optimized_like(module, copied)


def _replicate(module: Any) -> Any:
    """DataParallel makes new replicas at every call, so they must share the graphs."""
    replica = module._tritonops_base._replicate_for_data_parallel(module)
    object.__setattr__(replica, "_tritonops_runner", runner_of(module))
    return replica


def optimized_like(example: nn.Module, module: M) -> M:
    return _wrapped(module, runner_of(example).options)


def unoptimized(module: M) -> M:
    base = getattr(type(module), "_tritonops_base", None)
    return module if base is None else _share_state(object.__new__(base), module)


def optimize(
    module: M,
    *,
    exclude: Pattern | Iterable[Pattern] | None = None,
    freeze: bool | None = None,
    cuda_graphs: bool | None = None,
    tune: bool | None = None,
) -> M:
    """Return a version of `module` that runs on fused kernels.

    The result is an instance of the same class, and shares all the state of `module`: parameters, buffers, submodules,
    hooks and mode. So the checkpoint keys are the same. Only the methods differ, and `module` itself still runs on
    PyTorch's kernels.

    Dynamo captures the forward at its first call, and again when something that it depends on has changed. Unlike with
    `torch.compile`, a forward is captured whole or not at all. One that cannot be captured runs in Python, and its
    children are fused one by one. On CPU tensors the model's own code runs, except inside :func:`interpret` or
    :func:`dry_run`. :doc:`fusion` lists what is fused.

    An option that is left out is off, or stays as it is if `module` is optimized already.

    Args:
        module: Any `torch.nn.Module` that is not TorchScript. The module of an exported program works too.
        exclude: The submodules to leave on PyTorch's kernels, with everything below them. Give names as in
            `named_modules`, glob patterns such as `"layer4.*.conv1"`, or classes. A name or pattern that matches
            nothing is an error.
        freeze: Whether to cast, repack and fold the weights once for all calls in eval mode without gradients. They are
            prepared again after any change that PyTorch's version counters show. A write through `.data` or NumPy is
            not noticed.
        cuda_graphs: Whether to replay the launches as CUDA graphs. That skips the Python between launches, but the
            graphs keep the memory of a step.
        tune: Whether the first step times our candidate plans, cuDNN and cuBLAS for each pass, and keeps the fastest.
            Without it, `torch.backends.cudnn.benchmark` times our default plan against cuDNN. See :doc:`performance`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
        >>> optimized = tritonops.optimize(model)
        >>> optimized(torch.ones(2, 3, 8, 8)).shape
        torch.Size([2, 8, 6, 6])
        >>> optimized[0].weight is model[0].weight
        True
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"optimize: module must be a torch.nn.Module, got {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            "optimize: module is TorchScript, which cannot be traced; pass the module that it was made from"
        )
    patterns = None if exclude is None else checked_patterns("optimize", exclude, module)
    given = {"exclude": patterns, "freeze": freeze, "cuda_graphs": cuda_graphs, "tune": tune}
    options = {name: value for name, value in given.items() if value is not None}
    if hasattr(type(module), "_tritonops_base"):
        before = runner_of(module).options
        return module if before | options == before else _wrapped(unoptimized(module), before | options)
    if "forward" in vars(module):
        raise TypeError(
            f"optimize: this {type(module).__name__}'s forward has been replaced on the instance, as torch.compile "
            "does; optimize the model first, and wrap it afterwards"
        )
    return _wrapped(module, options)


optimize.__module__ = "tritonops"  # pickles name it, so they must not depend on where it is kept


def unoptimize(module: M) -> M:
    """Return `module` as an instance of its own class again, so that a pickle of it opens without tritonops.

    Optimized submodules are undone too. The result shares the parameters, buffers and hooks of `module`, which stays
    as it is. A `state_dict` needs none of this, since it is the same either way. An imported ONNX model and the layers
    of :mod:`tritonops.nn` have no other class to go back to, and are kept.

    Args:
        module: Any `torch.nn.Module`. If nothing in it is optimized, it is returned itself.

    Example:
        >>> model = torch.nn.Conv2d(3, 8, 3)
        >>> plain = tritonops.unoptimize(tritonops.optimize(model))
        >>> type(plain) is torch.nn.Conv2d, plain.weight is model.weight
        (True, True)
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"unoptimize: module must be a torch.nn.Module, got {type(module).__name__}")
    undone: dict[int, Any] = {}  # by the id of a module's state, which its optimized version shares

    def undo(each: Any) -> Any:
        if each is None:
            return None
        if id(vars(each)) in undone:
            return undone[id(vars(each))]
        undone[id(vars(each))] = plain = unoptimized(each)
        if any(hasattr(type(inner), "_tritonops_base") for inner in each.modules() if inner is not each):
            undone[id(vars(each))] = plain = object.__new__(type(plain))  # with a table of submodules of its own
            vars(plain).update(vars(each), _modules={name: undo(child) for name, child in each._modules.items()})
        return plain

    return undo(module)
