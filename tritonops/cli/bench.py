"""`tritonops bench`."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Annotated

import torch
import typer

from tritonops.bench import runner
from tritonops.bench.benchmarking import measure_model
from tritonops.bench.cases import LAYOUTS, Case, switches
from tritonops.bench.contenders import in_layout
from tritonops.bench.convolution import PASSES, Row
from tritonops.bench.models import Model
from tritonops.bench.results import Results
from tritonops.cli.arrays import ShapeOption
from tritonops.cli.display import say
from tritonops.cli.models import DTYPE_NAMES, BackwardOption, DynamicBatchOption, one_of, with_random_inputs
from tritonops.cli.report import show_results
from tritonops.errors import ArgumentError
from tritonops.geometry import Ints, per_axis
from tritonops.offline.modes import interpret
from tritonops.runtime.accuracy import DTYPES

_CONV = "One convolution, in place of a model"

TargetOption = Annotated[str, typer.Option(help="The chip to plan for where there is no GPU.")]
GatesOption = Annotated[bool, typer.Option(help="Without a GPU, compile each row's main kernel for its gate figures.")]
TuneOption = Annotated[
    bool, typer.Option("--tune", help="Tune each row's plans first. A model gets a tuned step beside ours.")
]
RehearseOption = Annotated[bool, typer.Option("--rehearse", help="Go through the motions in the interpreter.")]
JobsOption = Annotated[
    int | None, typer.Option(min=0, help="Processes that compile: by default one a core. 0 keeps to this process.")
]


def bench(
    model: Annotated[Path | None, typer.Argument(metavar="[MODEL.onnx]", show_default=False)] = None,
    dtype: Annotated[str, typer.Option(help="bf16, fp16, tf32 or fp32.")] = "bf16",
    layout: Annotated[str | None, typer.Option(help="channels-last or channels-first.")] = None,
    backward: BackwardOption = False,
    shapes: ShapeOption = None,
    dynamic_batch: DynamicBatchOption = False,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A JSON file for `tritonops report`.")] = None,
    tune: TuneOption = False,
    target: TargetOption = "sm_90",
    gates: GatesOption = True,
    rehearse: RehearseOption = False,
    jobs: JobsOption = None,
    conv: Annotated[
        str | None, typer.Option(metavar="128,64,56,56", help="The input's shape.", rich_help_panel=_CONV)
    ] = None,
    filters: Annotated[
        int | None, typer.Option(min=1, help="By default as many as the input has channels.", rich_help_panel=_CONV)
    ] = None,
    kernel: Annotated[str, typer.Option(help="One size, or one for each axis: 3,5.", rich_help_panel=_CONV)] = "3",
    stride: Annotated[str, typer.Option(rich_help_panel=_CONV)] = "1",
    padding: Annotated[str, typer.Option(rich_help_panel=_CONV)] = "0",
    dilation: Annotated[str, typer.Option(rich_help_panel=_CONV)] = "1",
    groups: Annotated[int, typer.Option(min=1, rich_help_panel=_CONV)] = 1,
    transposed: Annotated[bool, typer.Option("--transposed", rich_help_panel=_CONV)] = False,
) -> None:
    """Time an ONNX model, whole and block by block, or one convolution, beside PyTorch on cuDNN."""
    one_of("--dtype", dtype, DTYPE_NAMES)
    layouts = [one_of("--layout", layout, LAYOUTS)] if layout else list(LAYOUTS)
    options = runner.Options(out, rehearse, target, gates, tune, jobs=jobs)
    if model is not None and conv is None:
        _bench_model(with_random_inputs(model, shapes, dynamic_batch), dtype, layouts[0], backward, options)
    elif conv is not None and model is None:
        row = _convolution(conv, filters, groups, transposed, kernel, stride, padding, dilation)
        run_and_show([[row.case(which, dtype, each) for each in layouts for which in PASSES]], options)
    else:
        raise ArgumentError("bench takes either MODEL.onnx, or --conv with an input's shape")


def _bench_model(source: Model, dtype: str, layout: str, backward: bool, options: runner.Options) -> None:
    if options.out:
        runner.make_way_for(options.out)
    device = "cuda" if torch.cuda.is_available() and not options.rehearse else "cpu"
    module = source.load(DTYPES[dtype], options.tune).to(device)
    inputs = tuple(in_layout(each, layout) for each in source.inputs_as(DTYPES[dtype], device))
    with switches(tf32=dtype == "tf32"), interpret() if options.rehearse else contextlib.nullcontext():
        results = measure_model(module, inputs, {}, backward, source.path.name, options.target, options.gates)
    try:
        if options.out:
            results.save(options.out)
    except OSError:
        show_results(results)  # so that the timings are not lost
        raise
    _show(results, options.out)


def run_and_show(waves: list[list[Case]], options: runner.Options) -> None:
    _show(runner.run(waves, options), options.out)


def _show(results: Results, out: Path | None) -> None:
    show_results(results)
    if out:
        say(f"Wrote {out}.")
    if results.failed:
        raise ArgumentError(f"{len(results.failed)} of {len(results.rows)} rows failed")


def _ints(option: str, text: str) -> Ints:
    if not re.fullmatch(r"\d{1,12}([,x]\d{1,12})*", text):
        raise ArgumentError(f"{option} takes whole numbers with commas between them, got {text!r}")
    return tuple(map(int, re.findall(r"\d+", text)))


def _convolution(conv: str, filters: int | None, groups: int, transposed: bool, *window: str) -> Row:
    shape = _ints("--conv", conv)
    if not 3 <= len(shape) <= 5 or 0 in shape:
        raise ArgumentError(f"--conv takes a batch size, channels, and one to three sizes, none zero; got {conv!r}")
    batch, channels, *sizes = shape
    kernel, stride, padding, dilation = (
        per_axis("bench", option, _ints(option, text), len(sizes), minimum=int(option != "--padding"))
        for option, text in zip(("--kernel", "--stride", "--padding", "--dilation"), window, strict=True)
    )
    name = f"{'×'.join(map(str, shape))} by {filters or channels} of {'×'.join(map(str, kernel))}"
    geometry = tuple(sizes), kernel, stride, padding, dilation
    row = Row("", name, batch, channels, filters or channels, *geometry, groups, transposed)
    row.check()
    return row
