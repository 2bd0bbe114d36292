"""ONNX's attributes for a sliding window, as the ops' arguments."""

from __future__ import annotations

from typing import Any, Literal

from tritonops.onnx_import.errors import OnnxError

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


def pairs(pads: list[int]) -> tuple[tuple[int, int], ...]:
    """ONNX lists every axis's padding before, and then every axis's padding after."""
    if len(pads) % 2:
        raise OnnxError(f"pads must have two entries for each axis, got {pads}")
    return tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def window(
    auto_pad: AutoPad, pads: list[int] | None, strides: list[int] | None, dilations: list[int] | None
) -> dict[str, Any]:
    """`stride`, `padding` and `dilation`, less those that change nothing."""
    arguments: dict[str, Any] = {}
    for name, steps in (("stride", strides), ("dilation", dilations)):
        if steps and min(steps) < 1:
            raise OnnxError(f"{name}s must be at least 1, got {steps}")
        if steps and max(steps) > 1:
            arguments[name] = tuple(steps)
    if pads and min(pads) < 0:
        raise OnnxError(f"pads must not be negative, got {pads}")
    if auto_pad not in ("NOTSET", ""):
        arguments["padding"] = auto_pad.lower()
    elif pads and any(pads):
        sides = pairs(pads)
        symmetric = all(before == after for before, after in sides)
        arguments["padding"] = tuple(before for before, _ in sides) if symmetric else sides
    return arguments
