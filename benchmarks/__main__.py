"""`python -m benchmarks`."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks.gpu import results_folder
from benchmarks.suites import SUITES, headline
from tritonops.bench import runner
from tritonops.bench.cases import LAYOUTS
from tritonops.bench.results import Results, title_of
from tritonops.cli import run_app
from tritonops.cli.bench import GatesOption, JobsOption, RehearseOption, TargetOption, TuneOption, run_and_show
from tritonops.cli.models import DTYPE_NAMES, one_of
from tritonops.cli.report import report
from tritonops.errors import ArgumentError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def benchmarks(
    suites: Annotated[
        list[str] | None,
        typer.Argument(help=f"{', '.join(SUITES)}, all, or a wave of the headline rows. By default all those waves."),
    ] = None,
    match: Annotated[str, typer.Option(help="Only the rows whose name and pass hold this.")] = "",
    dtype: Annotated[str | None, typer.Option(help="Only the rows in bf16, fp16 or tf32.")] = None,
    layout: Annotated[str | None, typer.Option(help="Only channels-last or channels-first.")] = None,
    out: Annotated[Path | None, typer.Option(help="By default a file in $OUT, or else in results/.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the rows that the file has, and run the rest.")
    ] = False,
    seconds: Annotated[float, typer.Option(min=0, help="Stop after this long.", show_default=False)] = math.inf,
    rehearse: RehearseOption = False,
    tune: TuneOption = False,
    target: TargetOption = "sm_90",
    gates: GatesOption = True,
    jobs: JobsOption = None,
) -> None:
    """Check and time tritonops beside eager PyTorch on cuDNN, and beside torch.compile."""
    known = headline(rehearse) | {name: list(suite(rehearse)) for name, suite in SUITES.items()}
    is_all = "all" in (suites or ()) or (rehearse and not suites)
    names = list(SUITES if is_all else dict.fromkeys(suites) if suites else headline())
    unknown = [name for name in suites or () if name not in (*known, "all")]
    complaint = f"unknown suite {', '.join(map(repr, unknown))}; the suites and waves are {', '.join(known)} and all"
    waves = [known[name] for name in names if name in known]
    if is_all and not rehearse:  # every suite in bfloat16 before any in another dtype
        waves = [
            [case for case in wave if (case.dtype == "bf16") == first] for first in (True, False) for wave in waves
        ]
    if not rehearse and not torch.cuda.is_available():  # a row that comes twice differs only in its rivals
        waves = [list({title_of(case.label): case for wave in waves for case in wave}.values())]
    dtypes = DTYPE_NAMES if dtype is None else [one_of("--dtype", dtype, DTYPE_NAMES)]
    layouts = ("", *(LAYOUTS if layout is None else [one_of("--layout", layout, LAYOUTS)]))
    waves = [
        [
            case
            for case in wave
            if match in f"{case.name} {case.step}" and case.dtype in dtypes and case.layout in layouts
        ]
        for wave in waves
    ]
    if not any(waves):
        raise ArgumentError(
            complaint if unknown else "no row matches; name a suite, or all, to go beyond the headline rows"
        )
    if unknown:
        print(f"error: {complaint}", file=sys.stderr)
    name = "rehearsal" if rehearse else "benchmarks" if torch.cuda.is_available() else "not-timed"
    out = out or results_folder() / f"{name}.json"
    run_and_show(waves, runner.Options(out, rehearse, target, gates, tune, resume, seconds, jobs))
    if rehearse and not suites and Results.read(out).rows:
        report(out, baseline=out, plot=out.with_suffix(".png"))
        report(out, plot=out.with_suffix(".png"), brief=True)
    if unknown:
        raise ArgumentError(complaint)


def main(arguments: Sequence[str] | None = None) -> None:
    run_app(app, arguments, "python -m benchmarks")


if __name__ == "__main__":
    main()
