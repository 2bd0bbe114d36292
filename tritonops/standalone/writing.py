"""Writes a program's own two files: plan.h, with its launches, and weights.bin. The others are the same for any model.

plan.h holds numbers and the names of our kernels, and no text from the ONNX file.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import Any, NamedTuple

import torch

from tritonops.replay.tape import Tape, View
from tritonops.runtime import Plan, Target
from tritonops.standalone.memory import Memory, plan_memory
from tritonops.standalone.parameters import TensorMap, parameters_of
from tritonops.standalone.tracing import Inference

TEMPLATE = ("Makefile", "model.h", "model.cpp", "driver.h", "main.cpp")


class Binary(NamedTuple):
    stem: str  # of its .cubin file
    kernel: Any  # Triton's CompiledKernel


def program_files(inference: Inference, binaries: Mapping[Plan, Binary], target: Target) -> dict[str, bytes]:
    """Return the program's files by name, but for the binaries. `binaries` has the kernel of each step's plan."""
    memory = plan_memory(inference)
    content = memory.weights.content + memory.staging.content
    digest = hashlib.sha256(content).hexdigest()[:48]
    header = f"tritonops {digest}\n".ljust(64)
    kernels = dict(binaries.values())
    lines = [
        "// The launches of one model, as `tritonops emit` has planned them. model.cpp runs them.",
        "",
        f"constexpr int CAPABILITY = {target.capability};",
        f'constexpr char WEIGHTS_HEADER[] = "{header.encode("unicode_escape").decode()}";',
        "// The bytes of each region that come from the file, and its whole size.",
        *(
            f"constexpr Extent {name.upper()}_EXTENT = {{{len(region.content)}, {region.size}}};"
            for name, region in (("weights", memory.weights), ("staging", memory.staging), ("arena", memory.arena))
        ),
        "",
        *_ports("INPUTS", [(buffer.dtype, buffer.shape) for buffer in inference.inputs]),
        *_ports("OUTPUTS", [(tensor.dtype, tuple(tensor.shape)) for tensor in inference.outputs]),
        f"constexpr int OUTPUT = INPUT + {len(inference.inputs)};",
        "",
        *(f'EMBED(cubin_{number}, "{stem}.cubin")' for number, stem in enumerate(kernels)),
        "",
        "const std::vector<Kernel> KERNELS = {",
        *(_kernel(number, kernel.metadata) for number, kernel in enumerate(kernels.values())),
        "};",
    ]
    numbers = {stem: number for number, stem in enumerate(kernels)}
    for name, tape in (("preparation", inference.preparation), ("inference", inference.tape)):
        lines += ["", f"void {name}([[maybe_unused]] Line& line) {{", *_launches(tape, binaries, numbers, memory), "}"]
    files = {name: (resources.files(__package__) / "template" / name).read_bytes() for name in TEMPLATE}
    return files | {"plan.h": "\n".join([*lines, ""]).encode(), "weights.bin": header.encode() + content}


def _braced(items: Iterable[Any]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _ports(name: str, forms: list[tuple[torch.dtype, tuple[int, ...]]]) -> list[str]:
    lines, entries = [], []
    for number, (dtype, shape) in enumerate(forms):
        sizes = f"{name}_SHAPE_{number}"
        lines.append(f"constexpr int64_t {sizes}[] = {_braced(shape or [0])};")
        size = torch.Size(shape).numel() * dtype.itemsize
        entries.append(_braced([f'"{str(dtype).removeprefix("torch.")}"', len(shape), sizes, size]))
    return [*lines, f"const std::vector<ModelTensor> {name} = {_braced(entries)};"]


def _kernel(number: int, metadata: Any) -> str:
    overlaps = str(bool(metadata.launch_pdl)).lower()
    return f'    {{cubin_{number}, "{metadata.name}", {32 * metadata.num_warps}, {metadata.shared}, {overlaps}}},'


def _launches(tape: Tape, binaries: Mapping[Plan, Binary], numbers: dict[str, int], memory: Memory) -> Iterable[str]:
    for step in tape.steps:
        plan, texts = step.args[0], []
        stem, kernel = binaries[plan]
        yield f"  // {stem}"
        for parameter in parameters_of(step, kernel):
            if isinstance(parameter, TensorMap):
                base, element_type, swizzle, fills_nan, *axes = parameter
                options = [_braced(memory.address_of(base)), element_type, swizzle, int(fills_nan), *map(_braced, axes)]
                yield f"  line.describe({', '.join(map(str, options))});"
                texts.append("NEXT_MAP")
            elif isinstance(parameter, View):
                texts.append(_braced(memory.address_of(parameter)))
            else:
                texts.append(f"{{BITS, {parameter if parameter < 2**31 else hex(parameter)}}}")
        yield f"  line.launch({numbers[stem]}, {_braced((*plan.grid, 1, 1)[:3])}, {_braced(texts)});"
