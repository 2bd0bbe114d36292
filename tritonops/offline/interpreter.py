"""Triton's interpreter, in the same process as its compiler and without TRITON_INTERPRET.

Every patch lasts for one launch. This module and those that make the patches use private names of Triton.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.compiler.code_generator  # these two must not be first imported while triton.language is patched
import triton.experimental.gluon  # noqa: F401
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.errors import InterpreterError
from triton.runtime.jit import JITFunction

from tritonops.errors import SanitizerError
from tritonops.offline import corrections, tf32_imitation
from tritonops.offline.compiler import TRITON_LOCK
from tritonops.offline.patches import Patches
from tritonops.offline.sanitizer import Sanitizer
from tritonops.runtime.plans import Plan, Traffic

_JIT_METHODS = {name: member for name, member in vars(tl.tensor).items() if isinstance(member, JITFunction)}
_LAUNCH_OPTIONS = frozenset({"num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "launch_pdl"})


@functools.cache
def _rewritten(function: types.FunctionType) -> Callable[..., Any]:
    """Rewrite `function` for the interpreter. The rewriter writes into a function's globals, so it gets a copy."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    names = {
        **function.__globals__,
        **{name: cell.cell_contents for name, cell in cells},
        "range": corrections.run_time_range,
        "_patched_language": tl,
        "_patched_core": tl.core,
    }
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    return stock.FunctionRewriter(copy).rewrite_ast()


def _call_jit_function(callee: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(callee.fn)(*args, **kwargs)


def _as_method(callee: JITFunction) -> Callable[..., Any]:
    return lambda *args, **kwargs: _call_jit_function(callee, *args, **kwargs)


def run_interpreted(plan: Plan, operands: tuple[Any, ...], sanitize: bool, tf32: bool) -> Traffic | None:
    """Run one launch. Under the sanitizer, return what it counted."""
    function = plan.kernel.fn
    arguments = dict(zip(plan.kernel.arg_names, operands, strict=False))
    arguments |= {name: value for name, value in plan.arguments.items() if name not in _LAUNCH_OPTIONS}
    if unknown := arguments.keys() - plan.kernel.arg_names:
        raise TypeError(f"{function.__name__} has no argument {', '.join(sorted(unknown))}")
    arguments = corrections.typed_arguments(function, arguments)
    sanitizer = Sanitizer(function.__name__, arguments) if sanitize else None

    def patch_language(stock_patch: Callable[..., Any], kernel: Any) -> Any:
        scope = stock_patch(kernel)
        corrections.correct_language(scope)
        if sanitizer:
            sanitizer.watch_hints(scope)
        return scope

    with TRITON_LOCK, Patches() as patches, np.errstate(all="ignore"):
        patches.set(JITFunction, "__call__", _call_jit_function)
        patches.set(stock.InterpretedFunction, "__call__", _call_jit_function)
        for name, method in _JIT_METHODS.items():
            patches.set(tl.tensor, name, _as_method(method))
        patches.wrap(stock, "_patch_lang", patch_language)
        corrections.correct_builder(patches)
        tf32_imitation.install(patches, tf32)
        if sanitizer:
            sanitizer.watch_builder(patches)
        try:
            stock.GridExecutor(_rewritten(function), plan.kernel.arg_names, plan.grid)(**arguments)
        except InterpreterError as error:
            if isinstance(error.__cause__, SanitizerError):
                raise error.__cause__ from None
            raise
    return sanitizer.traffic if sanitizer else None
