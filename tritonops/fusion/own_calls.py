"""Tells from a frame which function of tritonops was called, and how.

Those functions do not go through `__torch_function__`, which would cost every eager call some time.
"""

from __future__ import annotations

import inspect
import types
from typing import Any

from tritonops.autograd import (
    activations,
    batch_normalization,
    blocks,
    convolution,
    elementwise,
    matmuls,
    normalization,
    pooling,
    randomness,
    shapes,
)

_FAMILIES = (
    activations,
    batch_normalization,
    convolution,
    elementwise,
    matmuls,
    normalization,
    pooling,
    randomness,
    shapes,
)
_EXPORTED = [getattr(family, name) for family in _FAMILIES for name in family.__all__]
_FUNCTIONS: list[Any] = [*filter(inspect.isfunction, _EXPORTED), blocks.block, blocks.joined]

# The twins of one function share their code.
OWN_FUNCTIONS: dict[types.CodeType, list[Any]] = {}
for _function in _FUNCTIONS:
    OWN_FUNCTIONS.setdefault(_function.__code__, []).append(_function)


def called_in(frame: types.FrameType) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function, args and kwargs of a frame that has just been entered. Defaults are left out."""
    values = frame.f_locals

    def made_this_frame(function: Any) -> bool:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        return all(cell.cell_contents is values[name] for name, cell in cells)

    function = next(filter(made_this_frame, OWN_FUNCTIONS[frame.f_code]))
    args: list[Any] = []
    kwargs = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            args += values[name]
        elif parameter.default is parameter.empty:
            args.append(values[name])
        elif values[name] is not parameter.default:
            kwargs[name] = values[name]
    return function, tuple(args), kwargs
