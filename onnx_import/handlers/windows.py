"""ONNX's attributes for a sliding window, as the ops' arguments."""

from __future__ import annotations

from typing import Any

from tritonops.onnx_import.errors import OnnxError


def pairs(pads: list[int]) -> tuple[tuple[int, int], ...]:
    """Pair the paddings by axis. ONNX lists every axis's padding before, and then every axis's padding after."""
    if len(pads) % 2:
        raise OnnxError(f"pads must have two entries for each axis, got {pads}")
    return tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def window(
    rank: int | None,
    *,
    auto_pad: str = "NOTSET",
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
) -> dict[str, Any]:
    """Return `stride`, `padding` and `dilation` of a window over `rank` axes, less those that change nothing."""
    for name, given, each in (("dilations", dilations, 1), ("strides", strides, 1), ("pads", pads, 2)):
        if given and rank is not None and len(given) != each * rank:
            raise OnnxError(f"{name}={given} does not fit a window over {rank} axes")
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise OnnxError(f"the attribute auto_pad={auto_pad!r} is not supported")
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
