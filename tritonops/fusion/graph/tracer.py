"""Tells whether the graph that Dynamo is tracing will reach our pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tritonops._torch.compiler import innermost_backend, symbolic_convert

_F = TypeVar("_F", bound=Callable[..., Any])
_backends: list[Any] = []


def our_backend(function: _F) -> _F:
    """Mark a backend of torch.compile as one that runs the pass."""
    _backends.append(function)
    return function


def is_tracing_for_us() -> bool:
    """Whether Dynamo is capturing a graph for one of our backends, which `functools.partial` may have given options."""
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    backend = tracer and innermost_backend(tracer.output.compiler_fn or print)
    backend = getattr(backend, "compiler_fn", backend)
    return getattr(backend, "func", backend) in _backends
