"""`tritonops run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from tritonops import onnx_import
from tritonops.cli import arrays, checking
from tritonops.cli.devices import Place, choose_place
from tritonops.cli.display import say, shape_text, show_table
from tritonops.errors import ArgumentError
from tritonops.onnx_import.interface import Port


def run(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", show_default=False)],
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            "-i",
            metavar="FILE",
            help="NAME=FILE.npy, FILE.npy for the next input, or FILE.npz with arrays by name. May be repeated. "
            "Without any, the inputs are random.",
        ),
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A .npz file, or .npy for one output.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Compare the outputs with onnxruntime's.")] = False,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="For --check, as a share of an output's largest value: 1e-4, or 1e-2 for float16."),
    ] = None,
    shapes: arrays.ShapeOption = None,
    seed: Annotated[int, typer.Option(min=0, help="For the random inputs.")] = 0,
    device: Annotated[str | None, typer.Option(help="cpu or cuda. By default a GPU, if there is one.")] = None,
    interpret: Annotated[bool, typer.Option("--interpret", help="Run the kernels in Triton's interpreter.")] = False,
    dynamic_batch: Annotated[bool, typer.Option("--dynamic-batch", help="Free a batch size fixed at 1.")] = False,
) -> None:
    """Run an ONNX model on arrays from files, or on random ones."""
    place = choose_place(device, interpret)
    module = onnx_import.load(model, dynamic_batch=dynamic_batch)
    if output is not None:
        arrays.check_output_path(output, len(module.output_names))
    ports = module._onnx_inputs
    if inputs:
        feeds = arrays.read_inputs(ports, inputs)
        if missing := [port.name for port in ports if port.name not in feeds]:
            raise ArgumentError(f"the inputs {missing} are missing; give all of them with --input, or none")
    else:
        generator = np.random.default_rng(seed)
        feeds = {port.name: arrays.random_input(port, generator) for port in arrays.with_sizes(ports, shapes or ())}
    results = checking.run_tritonops(module, feeds, place)

    say(f"Ran {model.name} with {place}.")
    rows = [("input" if inputs else "random input", *_facts(name, array)) for name, array in feeds.items()]
    rows += [("output", *_facts(name, array)) for name, array in results.items()]
    show_table(("", "name", "type", "shape", "min", "max"), rows)
    if output is not None:
        arrays.write_outputs(output, results)
        say(f"Wrote {output}.")
    if check:
        declared = onnx_import.load(model, fuse=False)._onnx_inputs if dynamic_batch else ports
        fixed = [own.name for port, own in zip(ports, declared, strict=True) if _was_freed(port, own)]
        _check(model, feeds, fixed, results, place, tolerance)


def _facts(name: str, array: np.ndarray) -> tuple[str, ...]:
    bounds = [f"{float(bound(array)):.4g}" if array.size else "" for bound in (np.min, np.max)]
    return name, str(array.dtype), shape_text(array.shape), *bounds


def _was_freed(port: Port, declared: Port) -> bool:
    return port.is_batched and (declared.shape or ())[:1] == (1,)


def _check(
    model: Path, feeds: checking.Arrays, fixed: list[str], ours: checking.Arrays, place: Place, tolerance: float | None
) -> None:
    """Compare our results with onnxruntime's, which gets inputs that are `fixed` at a batch of one by the sample."""
    samples = checking.samples_of(feeds, fixed)
    runs = [checking.run_onnxruntime(model, sample) for sample in samples]
    theirs = runs[0]
    if tolerance is None:
        tolerance = 1e-2 if any(array.dtype == np.float16 for array in (*feeds.values(), *ours.values())) else 1e-4
    if ours.keys() != theirs.keys():
        raise ArgumentError(f"--check failed: the outputs are {list(ours)} here and {list(theirs)} in onnxruntime")
    if fixed:
        theirs = {name: checking.joined_like(ours[name], [run[name] for run in runs]) for name in ours}
    gaps = {name: checking.difference(ours[name], theirs[name]) for name in ours}
    worst = max(gaps.values(), default=0.0)
    if worst <= tolerance:
        share = f"{worst:.1e} of an output's largest value"
        say(f"Matches onnxruntime: the largest difference is {share}, and {tolerance:g} is allowed.", "green")
        return
    diagnosis = checking.diagnose(model, samples[0], place, tolerance)
    if diagnosis.is_rounding:
        say(f"Matches onnxruntime: {diagnosis.text}", "green")
        return
    for name, gap in gaps.items():
        if gap > tolerance:
            say(f"Output {name!r} {checking.describe(gap, ours[name], theirs[name])}.", "red")
    say(diagnosis.text)
    raise ArgumentError(f"--check failed: the outputs differ from onnxruntime's by more than {tolerance:g}")
