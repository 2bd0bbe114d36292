"""The backend for torch.compile."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from tritonops._torch.compiler import (
    GuardBuilder,
    InstructionTranslator,
    LocalSource,
    OptimizedModule,
    compile_with_inductor,
    install_guard,
)
from tritonops.errors import ArgumentError
from tritonops.fusion.exclusion import checked_patterns, excluded_modules
from tritonops.fusion.fallback import all_excluded
from tritonops.fusion.graph.tracer import our_backend
from tritonops.fusion.lowering import IsExcluded, as_function, fuse_captured
from tritonops.fusion.optimized import is_on_supported_card, optimize
from tritonops.replay.freezing import Options

_NAME = "the tritonops backend"
_MODES: dict[str | None, dict[str, Any]] = {
    None: {},
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"cuda_graphs": True, "tune": True},
    "max-autotune-no-cudagraphs": {"tune": True},
}


@our_backend
def compile_backend(module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Fuse the graphs of `torch.compile`, when it is passed as the `backend`.

    Once tritonops is installed, `backend="tritonops"` means the same. Unlike with :func:`optimize`, `torch.compile` is
    in charge, so it splits a forward at each graph break and decides when to compile again. It supplies all the
    arguments below.

    Args:
        module: The graph that `torch.compile` has captured.
        example_inputs: The inputs that it was captured with.
        **settings: The `mode` and `options` that were given to `torch.compile`. As with Inductor,
            `mode="reduce-overhead"` replays the launches as CUDA graphs, `"max-autotune-no-cudagraphs"` tunes them as
            :func:`optimize` does, and `"max-autotune"` does both. The option `"exclude"` is as in :func:`optimize`, but
            names need a compiled module and not a function. With the option `"inductor": True`, Inductor compiles
            whatever our pass leaves. That cannot be combined with a `mode`, and times nothing against cuDNN.

    Example:
        >>> compiled = torch.compile(lambda x: (x + 1).relu(), backend=tritonops.compile_backend)
        >>> compiled(torch.tensor([-3.0, 2.0]))
        tensor([0., 3.])
    """
    mode, options = settings.pop("mode", None), {**(settings.pop("options", None) or {}), **settings}
    exclude, inductor = options.pop("exclude", ()), options.pop("inductor", False)
    if options or mode not in list(_MODES):
        known = "'reduce-overhead', 'max-autotune', 'max-autotune-no-cudagraphs', 'exclude' and 'inductor'"
        raise ArgumentError(f"{_NAME} takes no mode or options but {known}, got {options or mode!r}")
    if inductor and _MODES[mode]:
        raise ArgumentError(f"{_NAME} takes the mode {mode!r} or the option 'inductor', but not both")
    if not any("example_value" in node.meta for node in module.graph.nodes):  # not one of Dynamo's graphs
        return optimize(module, exclude=exclude, **_MODES[mode])
    tensors = [each for each in example_inputs if isinstance(each, torch.Tensor) and (each.is_cuda or each.is_cpu)]
    if all(map(is_on_supported_card, tensors)):
        fuse_captured(module, {}, _exclusion(exclude))
    if inductor:
        return compile_with_inductor(module, example_inputs)
    return as_function(module, Options(**_MODES[mode]))


def _compiled_module() -> nn.Module | None:
    """What was given to `torch.compile`. After a graph break, Dynamo knows only the submodule that it is in."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "_wrapped_call_impl" else None
        if isinstance(owner, OptimizedModule) or getattr(owner, "_compiled_call_impl", None):
            return getattr(owner, "_orig_mod", owner)
    return None


def _exclusion(exclude: Any) -> IsExcluded:
    model = _compiled_module()
    patterns = checked_patterns(_NAME, exclude, model)
    classes = tuple(pattern for pattern in patterns if isinstance(pattern, type))
    ids = set() if model is None else excluded_modules(model, patterns) | all_excluded(model)
    home = InstructionTranslator.current_tx().f_locals.get("self") if patterns or ids else None
    if isinstance(home, nn.Module):  # or a module of the same class, but not excluded, would get this graph
        install_guard(LocalSource("self", is_input=True).make_guard(GuardBuilder.ID_MATCH))
    is_whole = id(home) in ids or isinstance(home, classes)
    return lambda stack: is_whole or any(key in ids or issubclass(kind, classes) for key, kind in stack.items())
