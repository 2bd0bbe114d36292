"""A launch's arguments as the parameters that the driver takes. This does at build time what Triton's launcher does."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from tritonops.replay.tape import Descriptor, Step, View
from tritonops.replay.trace import Untraceable

# Triton notes an element type as the GPU numbers it, and the driver numbers three of them otherwise.
_DRIVER_TYPES = {8: 10, 9: 8, 10: 9}
_TF32 = 11
_FLOATS = {"fp16": "<e", "fp32": "<f", "fp64": "<d"}


class TensorMap(NamedTuple):
    """The arguments of `cuTensorMapEncodeTiled`, which lists the innermost axis first."""

    base: View
    element_type: int
    swizzle: int
    fills_nan: bool
    sizes: list[int]
    strides: list[int]  # in bytes, the innermost one too
    box: list[int]


Parameter = View | TensorMap | int  # a pointer, a descriptor, or the bits of a number


def parameters_of(step: Step, kernel: Any) -> list[Parameter]:
    """Flatten a step's arguments for its `CompiledKernel`, without those that were compiled in."""
    plan, *operands = step.args
    metadata = kernel.metadata
    if metadata.global_scratch_size or metadata.profile_scratch_size or metadata.num_ctas > 1:
        raise Untraceable(f"{metadata.name} needs Triton's own launcher")
    values = {each.name: each.default for each in plan.kernel.params} | plan.arguments
    values |= dict(zip(plan.kernel.arg_names, operands, strict=False))
    layouts = iter(getattr(metadata, "tensordesc_meta", None) or ())
    found = [part for name, kind in kernel.src.signature.items() for part in _flattened(kind, values[name], layouts)]
    found += [0, 0]  # the two scratch buffers, which none of our kernels uses
    declared = re.search(r"\.entry [^(]*\(([^)]*)\)", kernel.asm["ptx"])
    if declared is None or declared[1].count(".param ") != len(found):
        raise Untraceable(f"this Triton passes {metadata.name} other parameters than we know")
    return found


def _flattened(kind: Any, value: Any, layouts: Iterator[dict[str, Any]]) -> Iterator[Parameter]:
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _flattened(*pair, layouts)
    elif isinstance(value, Descriptor):
        yield _tensor_map(value, next(layouts))
        yield from (*value.fields["shape"], *value.fields["strides"])
    elif isinstance(value, View):
        yield value
    elif kind in _FLOATS:
        yield int.from_bytes(_packed(kind, value), "little")
    elif kind != "constexpr":
        yield int(value) % 2**64  # A narrower parameter takes the low bytes.


def _packed(kind: str, value: float) -> bytes:
    try:
        return struct.pack(_FLOATS[kind], value)
    except OverflowError:  # C would round it to infinity
        return struct.pack(_FLOATS[kind], value * float("inf"))


def _tensor_map(descriptor: Descriptor, layout: dict[str, Any]) -> TensorMap:
    fields, element = descriptor.fields, layout["elem_type"]
    return TensorMap(
        descriptor.base,
        _TF32 if fields.get("round_f32_to_tf32") else _DRIVER_TYPES.get(element, element),
        layout["swizzle"],
        fields["padding"] == "nan",
        list(fields["shape"])[::-1],
        [stride * layout["elem_size"] for stride in fields["strides"]][::-1],
        list(layout["block_size"])[::-1],
    )
