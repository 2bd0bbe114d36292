"""Runs a forward on fake tensors and writes its calls into a torch.fx graph.

Unlike fx's proxies, fakes are tensors with sizes, so a model may branch on a shape or a type. Nothing is patched, so
other threads are not disturbed.
"""

from __future__ import annotations

import inspect
import logging
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode

from tritonops.autograd.common.arguments import empty, is_channels_last
from tritonops.codegen.builder import Value
from tritonops.fusion.graph.effects import is_in_place
from tritonops.fusion.graph.nodes import name_of
from tritonops.fusion.own_calls import OWN_FUNCTIONS, called_in
from tritonops.fusion.passes.replacements import PLAIN_TYPES
from tritonops.fusion.state import Place, Reads, Untraceable
from tritonops.fusion.watching import Watcher

_LITERALS = (type(None), bool, int, float, complex, str, type(...), range)
_LITERALS += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
# Questions whose answers follow from what every graph is guarded on.
_TYPE_FACTS = frozenset({
    "dim", "ndim", "ndimension", "dtype", "device", "is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu", "layout",
    "is_floating_point", "is_complex", "is_sparse", "is_nested", "is_quantized", "is_mkldnn", "element_size",
    "itemsize", "type", "get_device", "result_type", "promote_types", "finfo",
})  # fmt: skip
_SIZE_FACTS = frozenset({"shape", "size", "numel", "nelement", "__len__", "stride", "is_contiguous", "is_same_size"})
_AUTOGRAD = frozenset({"requires_grad_", "register_hook", "retain_grad", "backward", "grad", "__set__", "_base"})
_TRACED_THROUGH = (torch.nn.functional.multi_head_attention_forward,)  # for the linear layers inside
_BATCH_NORM_MODULES = ("torch.nn.modules.batchnorm", "tritonops.nn.normalization")
_BATCHES = 2.0**31 - 1  # stands for the value of a batch norm's num_batches_tracked


def current_modes() -> tuple[Any, ...]:
    casts = [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cuda", "cpu")]
    return torch.is_grad_enabled(), torch.get_default_dtype(), *casts


def share_of_one_batch(batches: Tensor) -> float:
    return 1.0 / float(batches)


class Tracer(TorchFunctionMode):
    """It works under a `FakeTensorMode`.

    `facts` names the attributes of tensors, beside dtype and rank, on which the graph has come to depend.
    """

    def __init__(self, reads: Reads, watcher: Watcher) -> None:
        super().__init__()
        self.graph, self.reads, self.watcher = fx.Graph(), reads, watcher
        self.facts: set[str] = set()
        self.size_readers: list[nn.Module | None] = []  # None is the module whose forward is traced
        self.used: list[list[Place]] = []  # where the tensors are that the graph takes after its inputs
        self._modes = current_modes()
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}
        self._inputs: dict[int, Tensor] = {}
        self._last_placeholder: fx.Node | None = None
        self._share: fx.Node | None = None
        self._own_call: tuple[types.FrameType, Any, Any, Any] | None = None

    def take(self, tensor: Tensor) -> Tensor:
        """A fake for one more argument of the graph."""
        if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Untraceable(f"it uses a {type(tensor).__name__} that is not a plain dense tensor")
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
        last = self._last_placeholder
        with self.graph.inserting_before(None) if last is None else self.graph.inserting_after(last):
            self._last_placeholder = self.graph.placeholder(f"input_{len(self._inputs)}")
        self._inputs[id(fake)] = tensor
        self._name(fake, self._last_placeholder)
        return fake

    def _depend_on_sizes(self) -> None:
        self.facts.add("shape")
        self.size_readers.append(self.watcher.stack[-1] if self.watcher.stack else None)

    def _name(self, fake: Tensor, node: fx.Node) -> None:
        self._nodes[id(fake)] = fake, node
        node.meta["example_value"] = fake

    def _fake(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if isinstance(value, FakeTensor) and (self._own_call or id(value) in self._nodes):
            return value
        if id(value) not in self._nodes:
            if id(value) not in self.reads.tensors:
                raise Untraceable("it uses a tensor that is neither an argument nor held by a module")
            fake = self.take(value)
            self.used.append(self.reads.tensors[id(value)])
            self._nodes[id(value)] = self._nodes[id(fake)]
            self._nodes[id(fake)][1].meta["own_memory"] = True
        return self._nodes[id(value)][0]

    def argument(self, value: Any) -> Any:
        """`value` as the graph writes it."""
        if isinstance(value, Tensor):
            return self._nodes[id(self._fake(value))][1]
        if isinstance(value, np.generic):
            return value.item()
        if type(value) is float and value == 1 / _BATCHES and self._share:
            return self._share
        if type(value) not in _LITERALS:
            raise Untraceable(f"it passes a {type(value).__name__} to PyTorch")
        return value

    def profile(self, frame: types.FrameType, event: str, argument: Any) -> None:
        """A function of tritonops becomes one node, and what it calls does not."""
        if self._own_call is not None:
            if event == "return" and frame is self._own_call[0]:
                (_, function, args, kwargs), self._own_call = self._own_call, None
                if argument is not None:  # else it has raised
                    with torch._C.DisableTorchFunction():
                        self._record_own(function, args, kwargs, argument)
        elif event == "call" and frame.f_code in OWN_FUNCTIONS:
            self._own_call = frame, *called_in(frame)
        else:
            self.watcher(frame, event, argument)

    def _record_own(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Here the result cannot be replaced, so a call that gave back its input, as dropout may, is left out."""
        if function.__name__ == "reshape":
            self._depend_on_sizes()
        if id(result) not in self._nodes or kwargs.get("inplace") or "out" in kwargs:
            self._record(function, args, kwargs, result)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Value in types:  # `fuse` is tracing a function of its own
            return function(*args, **(kwargs or {}))
        if function in _TRACED_THROUGH:
            with self:
                return _body_of(function)(*args, **(kwargs or {}))
        profile = sys.getprofile()
        sys.setprofile(None)
        result = self._call(function, args, kwargs or {}, sys._getframe(1))
        sys.setprofile(profile)  # not after a refusal, so that the stack of modules stays as it is
        return result

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any], caller: types.FrameType) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        fake_args, fake_kwargs = fx.node.map_aggregate((args, kwargs), self._fake)
        if self._own_call is not None:
            return self._on_fakes(name, function, fake_args, fake_kwargs)
        if current_modes() != self._modes:
            raise Untraceable("it switches gradients or autocast on or off")
        if function is torch._assert and args[0] is True:
            return None
        if name == "requires_grad" and id(fake_args[0]) in self._inputs:
            self.facts.add(name)
            return self._inputs[id(fake_args[0])].requires_grad
        if name == "__float__" and caller.f_globals.get("__name__") in _BATCH_NORM_MODULES:  # momentum=None
            self._share = self.graph.call_function(share_of_one_batch, (self.argument(args[0]),))
            self._share.meta["example_value"] = 1.0
            return _BATCHES
        if name in _AUTOGRAD or kwargs.get("requires_grad") or name.startswith("_set_"):
            raise Untraceable(f"it works with autograd itself, by {name}")
        forms = [(fake.shape, fake.stride()) for fake in fake_args[:1] if isinstance(fake, Tensor)]
        result = self._on_fakes(name, function, fake_args, fake_kwargs)
        if name == "batch_norm":  # the fake keeps any order of axes, and the kernels only these two
            result = empty(result, result.shape, is_channels_last(fake_args[0]))
        if name in _SIZE_FACTS:
            self._depend_on_sizes()
        elif name not in _TYPE_FACTS or isinstance(result, Tensor):
            if forms and forms != [(fake_args[0].shape, fake_args[0].stride())]:
                raise Untraceable(f"{name} changes a tensor's shape in place")
            return self._record(function, args, kwargs, result)
        return result

    def _on_fakes(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        logger = logging.getLogger(FakeTensor.__module__)
        was_disabled, logger.disabled = logger.disabled, True
        try:
            return function(*_thawed(args), **_thawed(kwargs))
        except Exception as error:
            if "DataDependent" in type(error).__name__ or "DynamicOutput" in type(error).__name__:
                raise Untraceable(f"it depends on the values in a tensor, by {name}") from None
            self.facts.add("shape")
            raise Untraceable(f"{name} fails on fake tensors: {str(error).partition(chr(10))[0]}") from None
        finally:
            logger.disabled = was_disabled

    def _record(self, function: Any, args: Any, kwargs: Any, result: Any) -> Any:
        node = self._node(function, *fx.node.map_aggregate((tuple(args), kwargs), self.argument))
        if self.watcher.stack:
            node.meta["module"] = self.watcher.stack[-1]
        if isinstance(result, Tensor):
            if id(result) in self._nodes and not (is_in_place(node) or "out" in kwargs):
                result = self._on_fakes("alias", torch.ops.aten.alias.default, (result,), {})
            if name_of(node) == "squeeze":  # its rank follows from sizes
                self._depend_on_sizes()
            self._name(result, node)
        elif isinstance(result, (tuple, list)) and all(part is None or isinstance(part, Tensor) for part in result):
            if not name_of(node).startswith(("max", "min", "conv", "adaptive", "var_mean", "topk", "sort")):
                self._depend_on_sizes()  # so may the number of its results
            node.meta["example_value"] = result
            for index, part in enumerate(result):
                if part is not None:
                    self._name(part, self.graph.call_function(operator.getitem, (node, index)))
        elif node.target != "__setitem__":
            raise Untraceable(f"it takes a Python value from PyTorch, by {name_of(node)}")
        return result

    def _node(self, function: Any, args: Any, kwargs: Any) -> fx.Node:
        if function.__name__ == "__get__":
            return self.graph.call_function(getattr, (args[0], function.__self__.__name__))
        if getattr(function, "__qualname__", "").startswith(("Tensor.", "TensorBase.")):
            return self.graph.call_method(function.__name__, args, kwargs)
        if not _can_be_named(function):
            raise Untraceable(f"it calls {function.__name__}, which torch.fx cannot name")
        return self.graph.call_function(function, args, kwargs)


def _body_of(function: Any) -> Callable[..., Any]:
    """A Python function of PyTorch, without its first step, which would hand it to the tracer again."""
    scope = function.__globals__ | {"has_torch_function": lambda operands: False}
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


def _can_be_named(function: Callable[..., Any]) -> bool:
    """fx writes PyTorch's functions into its code by their qualified names."""
    if not inspect.isroutine(function) or not str(function.__module__).startswith("torch."):
        return True
    return hasattr(sys.modules.get(function.__module__), function.__name__)


def _thawed(value: Any) -> Any:
    """fx's immutable lists and dicts as plain ones again."""
    if isinstance(value, dict):
        return {key: _thawed(entry) for key, entry in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        return (list if isinstance(value, list) else tuple)(map(_thawed, value))
    return value
