"""A compiled launch as text and files, to be read or kept."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import triton
import triton.language as tl

from tritonops.runtime.plans import Launch

_COMPILED_FORMS = ("ptx", "cubin", "amdgcn", "hsaco")


def forms(launch: Launch) -> dict[str, bytes]:
    """Return the Triton source, the assembly and the binary, each under its file's suffix."""
    compiled = {form: launch.kernel.asm[form] for form in _COMPILED_FORMS if form in launch.kernel.asm}
    contents = {"py": source(launch._plan.kernel, *_functions_in(launch._plan.arguments.values())), **compiled}
    return {form: content.encode() if isinstance(content, str) else content for form, content in contents.items()}


def _functions_in(values: Iterable[Any]) -> Iterator[Any]:
    """Find the jit functions among a kernel's arguments, such as a generated activation."""
    for value in values:
        if isinstance(value, tuple):
            yield from _functions_in(value)
        elif function := getattr(getattr(value, "value", value), "jit", None):
            yield function


def source(kernel: Any, *passed: Any) -> str:
    """Return the kernel's text, after that of the functions `passed` to it and of every one of ours that they reach."""
    found: dict[Any, None] = {}
    entered = set()

    def visit(function: Any) -> None:
        entered.add(function)
        scope = function.fn.__globals__
        values = [scope.get(name) for name in function.fn.__code__.co_names]
        modules = [value for value in values if getattr(value, "__name__", "").startswith("tritonops.")]
        values += [getattr(module, name, None) for module in modules for name in function.fn.__code__.co_names]
        for value in values:
            if isinstance(value, triton.JITFunction) and value not in entered:
                visit(value)
        found[function] = None

    for function in (*passed, kernel):
        visit(function)
    header = f'"""{kernel.__name__} and its helpers, gathered for reading."""\n\nfrom __future__ import annotations\n\n'
    parts = [f"# From {function.fn.__module__}\n@triton.jit\n{function.src.strip()}\n" for function in found]
    return "\n\n".join([f"{header}import triton\nimport triton.language as tl\n", *parts])


def arguments(launch: Launch) -> dict[str, Any]:
    """Describe the arguments by name for JSON: each operand's type, and every other value as the plan encodes it."""
    types, planned = launch.kernel.src.signature, launch._plan.arguments
    return {name: _plain(planned.get(name, types.get(name))) for name in launch._plan.kernel.arg_names}


def _plain(value: Any) -> Any:
    if isinstance(value, tl.constexpr):
        return _plain(value.value)
    if hasattr(value, "_asdict"):
        return {name: _plain(field) for name, field in value._asdict().items()}
    if isinstance(value, (tuple, list)):
        return list(map(_plain, value))
    if isinstance(value, float) and value - value != 0:  # JSON has no infinity or NaN
        return str(value)
    return value if isinstance(value, (int, float, str, type(None))) else getattr(value, "__name__", None) or str(value)
