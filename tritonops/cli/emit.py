"""`tritonops emit`."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from tritonops.bench.machine import versions
from tritonops.bench.models import calls_of
from tritonops.bench.runner import progress
from tritonops.cli.arrays import ShapeOption
from tritonops.cli.display import say
from tritonops.cli.models import CastOption, DynamicBatchOption, ModelArgument, cast, with_random_inputs
from tritonops.errors import ArgumentError
from tritonops.offline import listing
from tritonops.offline.ahead import compile_planned, cores
from tritonops.offline.modes import compiled
from tritonops.runtime import Launch
from tritonops.runtime.targets import named_target

FORMAT = 1


def emit(
    model: ModelArgument,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="A new or empty folder.", show_default=False)],
    target: Annotated[str, typer.Option(help="sm_80, sm_86, sm_89, sm_90, sm_100, sm_120 or gfx942.")] = "sm_90",
    dtype: CastOption = None,
    shapes: ShapeOption = None,
    dynamic_batch: DynamicBatchOption = False,
) -> None:
    """Write the Triton source, assembly and binary of every kernel that a model needs, and the list of launches."""
    chip, cast_to = named_target("--target", target), cast(dtype)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ArgumentError(f"--out must be a new or empty folder, and {str(out)!r} is not")
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        raise ArgumentError("Triton cannot compile while TRITON_INTERPRET is set; unset it")
    source = with_random_inputs(model, shapes, dynamic_batch)
    calls = calls_of(source.load(dtype=cast_to), source.inputs_as(cast_to), chip)
    pending = [each for call in calls for each in call.launches]
    progress(f"Compiling {len(pending)} launches for {target} in {cores()} processes.")
    compile_planned(chip, pending)

    stems: dict[str, str] = {}  # by the hash of a compiled kernel
    files: dict[str, bytes] = {}
    entries = []
    for layer, launch in ((call.layer, compiled(each, chip)) for call in calls for each in call.launches):
        if launch.kernel.hash not in stems:
            stem = stems[launch.kernel.hash] = f"{len(stems):03}_{launch.name}"
            files |= {f"{stem}.{suffix}": content for suffix, content in listing.forms(launch).items()}
        entries.append(_entry(layer, stems[launch.kernel.hash], launch))
    inputs = [list(tensor.shape) for tensor in source.inputs]
    header = {"format": FORMAT, "model": model.name, "target": target, "inputs": inputs, "versions": versions()}
    lines = ",\n".join(map(json.dumps, entries))
    files["launches.json"] = f'{json.dumps(header)[:-1]}, "launches": [\n{lines}\n]}}\n'.encode()
    _write_folder(out, files)
    say(f"Wrote {len(stems)} kernels for {len(entries)} launches to {out}; launches.json lists them in order.")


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
