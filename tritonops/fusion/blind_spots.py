"""The Python that Dynamo would freeze or drop without a word. Each kind gets a guard, or else stops the capture.

Dynamo does all the tracing. This only looks at each instruction that it takes, and at the value that comes of it.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import functools
import itertools
import operator
import os
import random
import types
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from tritonops._torch.compiler import (
    AttrSource,
    GuardBuilder,
    InstructionTranslatorBase,
    Unsupported,
    install_guard,
    variables,
)
from tritonops.autograd.common.guarding import guard_on
from tritonops.fusion.extra_python import check_class_in_python, make_leaf

_HOOKING = ("register_hook", "register_prehook", "register_post_accumulate_grad_hook")
_DIFFERENTIATING = ("_jvp_with_argnums", "make_dual", "grad_and_value_impl", "_vjp_with_argnums")
# Python raises these while Dynamo traces, and Dynamo follows the handler. Other errors may come from an op, later.
_SEEN_IN_TRACING = {"AttributeError", "ImportError", "KeyError", "ModuleNotFoundError", "NameError", "StopIteration"}
_SEEN_IN_TRACING |= {"TypeError"}
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, functools._lru_cache_wrapper)
_SIZES = (torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)
_TRUSTED_FOLDERS = (torch.__path__[0] + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_IMMUTABLE_TYPE = 1 << 8
_ABSENT = object()
_code_of = operator.attrgetter("__code__")


class Watch:
    """Looks on while Dynamo traces `code`. The graph's guards hold for no longer than this lives."""

    def __init__(self, code: types.CodeType) -> None:
        self.refusal = ""
        self._code = code

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """The caller holds Dynamo's lock."""
        usual = InstructionTranslatorBase.step

        def step(tx: Any) -> bool:
            if tx.output.root_tx.f_code is not self._code or tx.instruction_pointer is None:
                return usual(tx)
            instruction, last = tx.instructions[tx.instruction_pointer], _last_node(tx)
            self._before(tx, instruction)
            changes = lasting_changes(tx) if _line(tx, instruction) in self._cleanups else None
            goes_on = make_leaf(tx, instruction) or usual(tx)
            if goes_on and tx.stack and isinstance(tx.stack[-1], variables.VariableTracker):
                self._look_at(tx, instruction, tx.stack[-1], _value_of(tx, tx.stack[-1]))
            if changes is not None and (_has_new_op(tx, last) or not lasting_changes(tx) <= changes):
                self._refuse(tx, "its `finally` must run if an op raises")
            if goes_on and (instruction.exn_tab_entry or tx.f_code in self._cached) and _has_new_op(tx, last):
                self._check_handlers(tx, instruction)
                self._check_caches(tx)
            return goes_on

        with mock.patch.object(InstructionTranslatorBase, "step", step):
            yield

    def _refuse(self, tx: Any, reason: str) -> None:
        while tx.parent and _is_trusted(tx.f_code):
            tx = tx.parent
        self.refusal = self.refusal or f"{reason} ({os.path.basename(tx.f_code.co_filename)}:{tx.lineno})"
        raise Unsupported(self.refusal)

    def _before(self, tx: Any, instruction: Any) -> None:
        if self.refusal:  # Dynamo has caught it
            raise Unsupported(self.refusal)
        if tx.instruction_pointer == 0:
            self._enter_frame(tx) if tx.parent else self._start()
        kind, name = instruction.opname, instruction.argval
        if kind in ("LOAD_ATTR", "LOAD_METHOD"):
            self._read_attribute(tx, tx.stack[-1], name)
        elif kind == "CALL" and name in (1, 2, 3):
            self._call_builtin(tx, [_value_of(tx, each) for each in tx.stack[-name - 2 : -name]], tx.stack[-name:])
        elif kind == "LOAD_GLOBAL" and name not in tx.f_globals and not _is_trusted(tx.f_code):  # it is a built-in
            self._watch(tx.f_globals, name)
        elif kind == "IS_OP" and all(isinstance(_value_of(tx, each), nn.Parameter) for each in tx.stack[-2:]):
            self._refuse(tx, "it asks whether two parameters are tied")
        elif kind in ("BINARY_SUBSCR", "BINARY_OP") and instruction.exn_tab_entry:
            _guard_on_missing_key(tx, *tx.stack[-2:])
        elif kind == "YIELD_VALUE":  # a context manager's generator meets the errors of its block here
            self._check_handlers(tx, instruction)
        elif kind == "RETURN_VALUE" and not tx.parent:
            self._finish(tx)

    def _start(self) -> None:
        self._sources: set[Any] = set()
        self._dicts: dict[Any, dict[Any, Any]] = {}  # by source
        self._classes: set[type] = set()
        self._functions: set[types.FunctionType] = set()
        self._names: set[str] = set()
        self._watched: dict[tuple[int, Any], Any] = {}  # a mapping, by its id and the key whose value must stay
        self._cached: set[types.CodeType | None] = set()  # the functions whose cache Dynamo bypasses
        self._cleanups: set[tuple[types.CodeType, int]] = set()  # the lines of each `finally` around an op

    def _watch(self, table: Any, key: Any) -> None:
        self._watched[id(table), key] = table

    def _read_attribute(self, tx: Any, variable: Any, name: str) -> None:
        self._names.add(name)
        if name in _HOOKING:
            self._refuse(tx, "it registers a hook on a gradient")
        elif name in ("is_leaf", "grad_fn") and variable.source and torch.is_tensor(value := _value_of(tx, variable)):
            is_leaf = value.is_leaf
            guard_on(lambda now: now.is_leaf == is_leaf, f"{variable.source.name}.is_leaf has changed", variable.source)
        for key in tx.f_code.co_consts if name == "__dict__" else [name]:  # any constant may be looked up in that
            _guard_against_hiding(tx, variable, key)

    def _call_builtin(self, tx: Any, callees: list[Any], args: list[Any]) -> None:
        if any(callee is vars for callee in callees):
            self._read_attribute(tx, args[0], "__dict__")
        elif any(callee is getattr or callee is hasattr for callee in callees) and len(args) > 1:
            owner, name = _value_of(tx, args[0]), _value_of(tx, args[1])
            if isinstance(name, str):
                self._read_attribute(tx, args[0], name)
                is_constant = isinstance(owner, (type, types.ModuleType, types.FunctionType, enum.Enum, dict))
                if is_constant and hasattr(owner, "__dict__") and not torch.is_tensor(vars(owner).get(name)):
                    self._watch(vars(owner), name)
        elif len(args) == 2:
            check_class_in_python(tx, callees, _value_of(tx, args[1]))

    def _enter_frame(self, tx: Any) -> None:
        code, function = tx.f_code, getattr(tx.funcvar, "fn", None)
        if isinstance(function, types.FunctionType) and "/torch/_dynamo/" not in code.co_filename:
            self._functions.add(function)
            self._names.add(code.co_name)
        if code is type(os.environ).__getitem__.__code__:
            self._watch(vars(os.environ)["_data"], os.fsencode(tx.symbolic_locals["key"].as_python_constant()))
        elif code.co_qualname.startswith("_Environ."):
            self._refuse(tx, "it lists or changes the environment variables")
        elif code.co_name in _DIFFERENTIATING and _is_trusted(code):
            self._refuse(tx, "it takes a derivative")
        elif code.co_name == "__exit__" and _reads_the_error(code):
            self._refuse(tx.parent, "it handles errors that an op may raise")

    def _look_at(self, tx: Any, instruction: Any, variable: Any, value: Any) -> None:
        is_outside_state = variable.source and not isinstance(value, _CODE)
        if is_outside_state and instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"):
            self._check_caches(tx)
        if variable.source and variable.source in self._sources:
            return
        self._sources.add(variable.source)
        if value is random or value is random.Random or isinstance(_owner(value), random.Random):
            self._refuse(tx, "it draws random numbers in Python")
        elif isinstance(value, functools._lru_cache_wrapper) and not _is_trusted(value):
            self._cached.add(getattr(value.__wrapped__, "__code__", None))
        elif isinstance(value, nn.Module):
            if not all(_is_trusted(value._forward_hooks[key]) for key in value._forward_hooks_always_called):
                self._refuse(tx, "it has a hook that handles errors")
            for name in (*value._modules, *value._parameters, *value._buffers):
                _guard_against_hiding(tx, variable, name)
        elif isinstance(value, (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)):
            self._refuse(tx, "it reads a weak container, which Dynamo does not watch")
        elif isinstance(value, dict) and variable.source:
            self._dicts[variable.source] = value
            has_attributes = type(value).__module__ not in ("builtins", "collections") or getattr(value, "__dict__", {})
            if has_attributes and not dict.__len__(value):
                self._refuse(tx, "it reads an empty subclass of dict, whose attributes Dynamo does not watch")
        elif not variable.source and _is_set_out_of_order(variable):
            self._refuse(tx, "it makes a set of numbers, which Dynamo would put in another order")
        self._classes.update((value if isinstance(value, type) else type(value)).__mro__)

    def _check_caches(self, tx: Any) -> None:
        """Dynamo may bypass a cache only for a function of its arguments alone that makes no tensor."""
        while tx and self._cached:
            if tx.f_code in self._cached:
                self._refuse(tx, f"Dynamo would bypass the cache of {tx.f_code.co_name}")
            tx = tx.parent

    def _check_handlers(self, tx: Any, instruction: Any) -> None:
        """An op raises when the graph runs, and by then the handlers around `instruction` are gone."""
        while instruction.exn_tab_entry and not _is_trusted(tx.f_code):
            instruction = instruction.exn_tab_entry.target
            if instruction.opname != "PUSH_EXC_INFO":
                continue
            start = tx.indexof[instruction] + 1
            if _is_except(tx.instructions[start:]):
                if _may_catch(tx, start):
                    self._refuse(tx, "it handles errors that an op may raise")
            elif tx.instructions[start].opname != "WITH_EXCEPT_START":  # `__exit__` is looked at when it is called
                body = tx.instructions[start : tx.indexof[instruction.exn_tab_entry.target]]
                if any(each.opname == "POP_EXCEPT" for each in body):  # as a `return` there does
                    self._refuse(tx, "it handles errors that an op may raise")
                self._cleanups |= {_line(tx, each) for each in body}

    def _finish(self, tx: Any) -> None:
        """One guard covers the classes, the functions' code and the watched keys."""
        for guard in list(tx.output.guards):
            if guard.originating_source in self._dicts and guard.create_fn is GuardBuilder.DICT_KEYS_MATCH:
                _guard_on_order(tx, guard.originating_source, self._dicts.pop(guard.originating_source))
        self._tables = [vars(kind) for kind in self._classes if not kind.__flags__ & _IMMUTABLE_TYPE]
        for table, name in itertools.product(self._tables, self._names):
            if _is_method(table.get(name)):
                self._watch(table, name)
        self._members = [functools.partial(table.get, key) for (_, key), table in self._watched.items()]
        self._dicts, self._expected, alive = {}, self._state(), weakref.ref(self)
        text = "a class, a function's code or an environment variable has changed"
        guard_on(lambda _: (watch := alive()) is not None and watch._state() == watch._expected, text)

    def _state(self) -> list[Any]:
        return [*map(len, self._tables), *map(operator.call, self._members), *map(_code_of, self._functions)]


def _value_of(tx: Any, variable: Any) -> Any:
    """The Python object that a variable of Dynamo's stands for, or None. It adds no guard."""
    if not isinstance(variable, variables.VariableTracker):
        return None
    if not variable.is_realized():
        return variable.peek_value()  # type: ignore[attr-defined]
    fields = vars(variable.realize())
    if (value := fields.get("wrapper_obj", fields.get("random", fields.get("value")))) is not None:
        return value
    scope = {"G": tx.output.global_scope, "L": tx.output.local_scope}
    with contextlib.suppress(Exception):  # not every source can be read while Dynamo traces
        return variable.source and variable.source.get_value(scope, {}, {})


def _is_trusted(function: Any) -> bool:
    """Whether a function or its code is PyTorch's or ours, whose handlers and caches are written for Dynamo."""
    if isinstance(function, types.CodeType):
        return function.co_filename.startswith(_TRUSTED_FOLDERS)
    return str(getattr(function, "__module__", "")).startswith(("torch.", "tritonops."))


def _owner(value: Any) -> Any:
    return value.__self__ if isinstance(value, (types.MethodType, types.BuiltinMethodType)) else value


def _is_method(member: Any) -> bool:
    """Dynamo has guards for the other attributes of a class."""
    return hasattr(type(member), "__get__")


def _line(tx: Any, instruction: Any) -> tuple[types.CodeType, int]:
    return tx.f_code, getattr(instruction.positions, "lineno", 0)


def _last_node(tx: Any) -> Any:
    return next(iter(reversed(tx.output.graph.nodes)), None)


def _has_new_op(tx: Any, last: Any) -> bool:
    """Whether the graph has gained a call after `last`, other than arithmetic on sizes."""
    new = itertools.takewhile(lambda node: node is not last, reversed(tx.output.graph.nodes))
    return any(node.op.startswith("call") and not isinstance(node.meta.get("example_value"), _SIZES) for node in new)


def lasting_changes(tx: Any) -> set[tuple[Any, str]]:
    """What the forward has changed so far outside itself, and has not put back."""
    effects, found = tx.output.side_effects, set()
    for variable in [each for each in effects._get_modified_vars() if each.source]:
        owner = _value_of(tx, variable)
        for name, new in effects.store_attr_mutations.get(variable, {"": None}).items():
            value = _ABSENT if isinstance(new, variables.DeletedVariable) else new and _value_of(tx, new)
            is_known = value is not None or (new and new.is_python_constant())
            if not is_known or value is not getattr(owner, name, _ABSENT):
                found.add((variable.source, name))
    return found


def _is_except(handler: list[Any]) -> bool:
    """An `except` opens by naming its errors or, if it is bare, by dropping the one that it has caught."""
    rest = (each.opname for each in handler if not each.opname.startswith(("LOAD_", "BUILD_TUPLE")))
    return next(rest) in ("CHECK_EXC_MATCH", "COPY", "POP_TOP")


def _may_catch(tx: Any, start: int) -> bool:
    """Whether the `except` at `start`, or a later one of its statement, may catch an op's error."""
    for place, instruction in enumerate(tx.instructions[start:], start):
        if instruction.opname == "CHECK_EXC_MATCH":
            jump = next(each for each in tx.instructions[place:] if each.target)
            return _may_catch(tx, tx.indexof[jump.target])
        if instruction.opname != "BUILD_TUPLE" and instruction.argval not in _SEEN_IN_TRACING:
            break
    return instruction.opname != "RERAISE"


def _reads_the_error(code: types.CodeType) -> bool:
    """Whether an `__exit__` looks at its arguments. That of `contextmanager` only hands them to its generator."""
    if code is contextlib._GeneratorContextManager.__exit__.__code__ or _is_trusted(code):
        return False
    arguments = set(code.co_varnames[1 : 4 if code.co_argcount > 1 else 2])
    loads = [each.argval for each in dis.get_instructions(code) if "LOAD_FAST" in each.opname]
    return any(arguments.intersection(load if isinstance(load, tuple) else [load]) for load in loads)


def _is_set_out_of_order(variable: Any) -> bool:
    """Dynamo keeps the order of insertion. That of strings changes from run to run, so nothing relies on it."""
    if not variable.is_realized() or not isinstance(variable, variables.SetVariable):
        return False
    members = [key.vt.as_python_constant() for key in variable.items if key.vt.is_python_constant()]
    return all(isinstance(member, (int, float)) for member in members) and members != list(set(members))


def _guard_against_hiding(tx: Any, variable: Any, name: Any) -> None:
    """An instance attribute would hide a submodule, a parameter, a buffer or an attribute of the class."""
    value = _value_of(tx, variable) if variable.source and isinstance(name, str) and name.isidentifier() else None
    if not type(value).__dictoffset__ or isinstance(value, (type, types.ModuleType, torch.Tensor)):
        return
    if name not in vars(value):
        install_guard(
            variable.source.make_guard(functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name))
        )


def _guard_on_order(tx: Any, source: Any, value: dict[Any, Any]) -> None:
    """Dynamo's own guard reads the order of insertion, which `move_to_end` does not change."""
    tx.output.guard_on_key_order.add(source)
    if isinstance(value, collections.OrderedDict) and len(order := list(map(hash, value))) > 1:
        text = f"{source.name} is in another order"
        guard_on(lambda keys: list(map(hash, keys())) == order, text, AttrSource(source, "__iter__"))


def _guard_on_missing_key(tx: Any, table: Any, key: Any) -> None:
    value = _value_of(tx, table) if table.source else None
    if isinstance(value, dict) and key.is_python_constant() and (missing := key.as_python_constant()) not in value:
        text = f"{table.source.name} has gained {missing!r}"
        guard_on(lambda has: not has(missing), text, AttrSource(table.source, "__contains__"))
