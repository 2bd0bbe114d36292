"""`tritonops emit`."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from tritonops.bench.cases import switches
from tritonops.bench.machine import versions
from tritonops.bench.models import calls_of
from tritonops.bench.runner import progress
from tritonops.cli.arrays import ShapeOption
from tritonops.cli.display import say
from tritonops.cli.models import DTYPE_NAMES, DynamicBatchOption, ModelArgument, one_of, with_random_inputs
from tritonops.errors import ArgumentError
from tritonops.offline import listing
from tritonops.offline.ahead import compile_planned, cores
from tritonops.offline.modes import compiled
from tritonops.onnx_import.errors import OnnxError
from tritonops.replay.trace import Untraceable
from tritonops.runtime import Launch, Target
from tritonops.runtime.accuracy import DTYPES
from tritonops.runtime.targets import named_target
from tritonops.standalone.tracing import trace_inference
from tritonops.standalone.writing import Binary, program_files

FORMAT = 1


def emit(
    model: ModelArgument,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="A new or empty folder.", show_default=False)],
    target: Annotated[str, typer.Option(help="sm_80, sm_86, sm_89, sm_90, sm_100, sm_120 or gfx942.")] = "sm_90",
    dtype: Annotated[str | None, typer.Option(help="bf16, fp16, tf32 or fp32. By default the file's types.")] = None,
    shapes: ShapeOption = None,
    dynamic_batch: DynamicBatchOption = False,
) -> None:
    """Write a model's inference as a C++ program, with the Triton source, assembly and binary of every kernel."""
    chip = named_target("--target", target)
    cast_to = None if dtype is None else DTYPES[one_of("--dtype", dtype, DTYPE_NAMES)]
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ArgumentError(f"--out must be a new or empty folder, and {str(out)!r} is not")
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        raise ArgumentError("Triton cannot compile while TRITON_INTERPRET is set; unset it")
    source = with_random_inputs(model, shapes, dynamic_batch)
    module, inference, obstacle = source.load(dtype=cast_to), None, ""
    with switches(tf32=dtype == "tf32"):
        try:
            if chip.backend != "cuda":
                raise Untraceable(f"{target} has no CUDA driver")
            inference = trace_inference(module, source.inputs, chip)
            tapes = {"preparation": inference.preparation, "launches": inference.tape}
            planned = {key: [inference.origins[step.args[0]] for step in tape.steps] for key, tape in tapes.items()}
        except Untraceable as error:
            obstacle = str(error)
            try:
                calls = calls_of(module, source.inputs_as(cast_to), chip)
            except OnnxError as failure:
                raise ArgumentError(f"there is no program: {obstacle}; and on made-up inputs, {failure}") from failure
            planned = {"launches": [(call.layer, each) for call in calls for each in call.launches]}
    pending = [launch for launches in planned.values() for _, launch in launches]
    progress(f"Compiling {len(pending)} launches for {target} in {cores()} processes.")
    compile_planned(chip, pending)

    kernels = _Kernels(chip)
    inputs = [list(tensor.shape) for tensor in source.inputs]
    header = {"format": FORMAT, "model": model.name, "target": target, "inputs": inputs, "versions": versions()}
    text = json.dumps(header)[:-1]
    for key, launches in planned.items():
        lines = ",\n".join(json.dumps(_entry(layer, *kernels.add(launch))) for layer, launch in launches)
        text += f', "{key}": [\n{lines}\n]'
    files = kernels.files | {"launches.json": f"{text}}}\n".encode()}
    if inference:
        binaries = {plan: kernels.binaries.get(id(launch)) for plan, (_, launch) in inference.origins.items()}
        try:
            files |= program_files(inference, {plan: each for plan, each in binaries.items() if each}, chip)
        except Untraceable as error:
            obstacle = str(error)
    _write_folder(out, files)
    say(f"Wrote {len(kernels.stems)} kernels for {len(pending)} launches to {out}; launches.json lists them in order.")
    ports = (f"{port.name!r} {shape}" for port, shape in zip(module._onnx_inputs, inputs, strict=True))
    say(f"The inputs are fixed at {', '.join(ports) or 'none'}. --shape sets the sizes that the file leaves free.")
    say(f"There is no program: {obstacle}." if obstacle else "Run `make` there to build the program and its library.")


class _Kernels:
    """Compiles launches, and gathers the files of their distinct kernels."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.stems: dict[str, str] = {}  # by the hash of a compiled kernel
        self.files: dict[str, bytes] = {}
        self.binaries: dict[int, Binary] = {}  # by the id of a planned launch

    def add(self, planned: Launch) -> tuple[str, Launch]:
        """Return the stem of the kernel's files, and the launch as compiled."""
        launch = compiled(planned, self.target)
        if launch.kernel.hash not in self.stems:
            stem = self.stems[launch.kernel.hash] = f"{len(self.stems):03}_{launch.name}"
            self.files |= {f"{stem}.{suffix}": content for suffix, content in listing.forms(launch).items()}
        self.binaries[id(planned)] = Binary(self.stems[launch.kernel.hash], launch.kernel)
        return self.stems[launch.kernel.hash], launch


def _entry(layer: str, stem: str, launch: Launch) -> dict[str, Any]:
    metadata = launch.kernel.metadata
    return {
        "node": layer,
        "kernel": stem,
        "symbol": metadata.name,
        "grid": launch.grid,
        "warps": metadata.num_warps,
        "stages": metadata.num_stages,
        "shared_bytes": metadata.shared,
        "flops": launch.flops,
        "bytes": launch.bytes,
        "arguments": listing.arguments(launch),
    }


def _write_folder(path: Path, files: dict[str, bytes]) -> None:
    """Write files into a folder, where they appear only once all are written."""
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path) as staging:
        for name, content in files.items():
            try:
                Path(staging, name).write_bytes(content)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path / name)) from error
        for name in files:
            Path(staging, name).rename(path / name)
