"""The Python state that a traced forward could have read, and the check that it is still the same.

The tracer does not see reads of attributes, but it sees the names in each function that runs. Whatever those names can
reach from the model, or from the function's globals, is taken to have been read.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import operator
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tritonops.autograd.fused import FusedFunction
from tritonops.nn._hooks import GLOBAL_HOOKS, HOOKS

CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), enum.Enum, np.number, np.bool_),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)

_LIBRARIES = (
    *("torch", "tritonops", "builtins", "math", "operator", "functools", "itertools", "collections", "typing"),
    *("abc", "contextlib", "enum", "numbers", "weakref", "_weakrefset"),
)
_HARMLESS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, np.ufunc)
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_MEMBERS = ("_parameters", "_buffers", "_modules")
# PyTorch's own attributes of tensors. FSDP's flat parameter has `_modules`, a name that every module's code reads.
_TENSOR_MARKS = frozenset({"_is_param", "_is_buffer", "persistent", "_modules"})
_MOST_OBJECTS = 200_000


class Untraceable(BaseException):
    """Says why a graph cannot stand for a forward. No `except Exception` in a model can swallow it."""


def is_library(module_name: Any) -> bool:
    """Code whose own state does not change what it computes."""
    return str(module_name).partition(".")[0] in _LIBRARIES


def is_constant(value: Any) -> bool:
    return isinstance(value, CONSTANTS) or (type(value) is tuple and all(map(is_constant, value)))


class _Cells:
    """A function's closure, to be indexed as a list is."""

    def __init__(self, cells: tuple[types.CellType, ...]) -> None:
        self.cells = cells

    def __getitem__(self, index: int) -> Any:
        return self.cells[index].cell_contents


Place = tuple[Any, Any]  # a container and a key


class Reads:
    """Grows while a forward is traced."""

    def __init__(self) -> None:
        self.values: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}  # container, key, value
        self.tensors: dict[int, list[Place]] = {}
        self.modules: dict[int, nn.Module] = {}
        self.sized: list[Collection[Any]] = list(GLOBAL_HOOKS)
        self.sets: list[tuple[set[Any], set[Any]]] = []
        self.computes_names = False  # as for `getattr`
        self._snapshots: list[tuple[Any, Any]] = []
        self._members: list[tuple[Any, Any]] = []  # the same, of the many dicts that modules keep
        self._attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._names = {"forward", "training", *_MEMBERS}
        self._namespaces: list[Mapping[str, Any]] = []
        self._seen: dict[int, Any] = {}

    def add_names(self, names: Iterable[str]) -> None:
        new = {name for name in names if name not in self._names and not name.startswith("__")}
        new.difference_update(HOOKS)
        self._names |= new
        for namespace in self._namespaces[:] if new else ():
            self.read(namespace, new)

    def read(self, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in namespace.keys() & names:
            self._entry(namespace, name)

    def _entry(self, container: Any, key: Any) -> None:
        if (id(container), key) in self.values:
            return
        value = container[key]
        self.values[id(container), key] = container, key, value
        if isinstance(value, Tensor):
            self.tensors.setdefault(id(value), []).append((container, key))
        else:
            self.reach(value, key)

    def reach(self, value: Any, name: Any = "") -> None:
        if isinstance(value, CONSTANTS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if len(self.values) > _MOST_OBJECTS:
            raise Untraceable("its code can reach too much Python state to keep watch on")
        if isinstance(value, nn.Module):
            self.modules[id(value)] = value
            self.sized += [getattr(value, hooks) for hooks in HOOKS]
            self._reach_object(value)
        elif isinstance(value, (dict, list, tuple, set, frozenset)):
            self._reach_container(value, name in _MEMBERS)
        elif isinstance(value, types.ModuleType):
            if not is_library(value.__name__):
                self._add_namespace(vars(value))
        elif isinstance(value, type):
            for base in value.__mro__:
                self._reach_class(base)
        elif isinstance(value, types.FunctionType):
            self._reach_function(value)
        elif isinstance(value, (types.MethodType, staticmethod, classmethod)):
            self.reach((value.__func__, getattr(value, "__self__", None)), name)
        elif isinstance(value, (property, functools.partial)):
            self.reach(value.fget if isinstance(value, property) else (value.func, value.args, value.keywords), name)
        elif isinstance(value, FusedFunction):
            self.reach(value._function)
        elif isinstance(value, _HARMLESS + _DESCRIPTORS) or _is_stateless(value):
            return  # the tracer judges each call of a built-in
        elif _is_plain_object(value):
            self._reach_object(value)
        else:
            raise Untraceable(f"its code may use {name!r}, a {type(value).__name__}, whose state cannot be watched")

    def _add_namespace(self, namespace: Mapping[str, Any]) -> None:
        self._namespaces.append(namespace)
        self.read(namespace, set(self._names))

    def _reach_object(self, value: Any) -> None:
        self.sized.append(vars(value))  # a new attribute may hide its class's, or a default
        self._attributes.append((vars(value), dict(vars(value))))
        self._add_namespace(vars(value))
        self.reach(type(value))

    def _reach_class(self, base: type) -> None:
        if base in self._seen:
            return
        self._seen[base] = namespace = vars(base)  # type: ignore[index]
        if not is_library(base.__module__):
            self._add_namespace(namespace)
            self.read(namespace, ("__call__",))
        elif isinstance(namespace.get("forward"), types.FunctionType):  # people patch it, and torch.fx rewrites it
            self._entry(namespace, "forward")

    def _reach_container(self, value: Any, is_member: bool) -> None:
        if isinstance(value, (dict, list, set)):
            self.sized.append(value)
            (self._members if is_member else self._snapshots).append((value, _contents(value)))
        if isinstance(value, set):
            self.sets.append((value, set(value)))
        elif isinstance(value, (dict, list)) or (isinstance(value, tuple) and not is_constant(value)):
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                self._entry(value, key)

    def _reach_function(self, function: types.FunctionType) -> None:
        if is_library(function.__globals__.get("__name__")):
            self.reach(getattr(function, "__wrapped__", None))
            return
        self.reach((function.__defaults__, function.__kwdefaults__), function.__name__)
        cells = _Cells(function.__closure__ or ())
        for index in range(len(cells.cells)):
            with contextlib.suppress(ValueError):  # an empty cell
                self._entry(cells, index)

    def finish(self, inputs: Iterable[Tensor]) -> None:
        """What can only be told once all names and objects are known."""
        for attributes, _ in self._attributes if self.computes_names else ():
            self.read(attributes, [name for name, value in attributes.items() if is_constant(value)])
        held = (value for _, _, value in self.values.values() if isinstance(value, Tensor))
        for tensor in (*inputs, *held):
            if names := (vars(tensor).keys() & self._names) - _TENSOR_MARKS:
                raise Untraceable(f"it may read {min(names)!r}, an attribute that was put on a tensor")

    def has_changed(self) -> bool:
        """Quick enough to ask after each module. It overlooks the modules' own dicts."""
        return any(_differs(*snapshot) for snapshot in self._snapshots)

    def undo_changes(self) -> bool:
        """Put back each attribute, list, dict and set that the forward has changed, and tell whether there was one."""
        changed = False
        for attributes, old in self._attributes:
            for name in attributes.keys() - {"forward"}:  # another thread may be diverting that
                if name not in old:  # as by a cached_property
                    changed = True
                    del attributes[name]
                elif attributes[name] is not old[name]:
                    changed, attributes[name] = True, old[name]
        for container, before in self._snapshots + self._members:
            if _differs(container, before):
                changed = True
                container.clear()
                if isinstance(container, dict):
                    container.update(zip(before[: len(before) // 2], before[len(before) // 2 :], strict=True))
                else:
                    (container.extend if isinstance(container, list) else container.update)(before)
        return changed


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _differs(container: Any, before: list[Any]) -> bool:
    now = _contents(container)
    return len(now) != len(before) or not all(map(operator.is_, now, before))


def _is_stateless(value: Any) -> bool:
    """Library objects such as `torch.ops.aten.add`, `typing.List` and numpy's functions."""
    kind = type(value)
    if isinstance(value, functools._lru_cache_wrapper):  # anyone else's might come to hold a fake tensor
        return is_library(value.__module__)
    is_op = kind.__module__ == "torch._ops" or kind.__name__ in ("_ArrayFunctionDispatcher", "_tuplegetter")
    return is_op or kind.__module__ == "typing" or kind in (object, torch.finfo, torch.iinfo, types.UnionType)


def _is_plain_object(value: Any) -> bool:
    """All its state is in its `__dict__`."""
    bases = type(value).__mro__[:-1]
    has_slots = any(vars(base).get("__slots__") for base in bases)
    is_native = any(isinstance(vars(base).get("__new__"), types.BuiltinFunctionType) for base in bases)
    return isinstance(value, types.SimpleNamespace) or (hasattr(value, "__dict__") and not has_slots and not is_native)
