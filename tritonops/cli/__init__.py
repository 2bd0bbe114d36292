"""The `tritonops` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import torch
import typer

from tritonops.cli.bench import bench
from tritonops.cli.demo import demo
from tritonops.cli.doctor import doctor
from tritonops.cli.emit import emit
from tritonops.cli.inspection import inspect
from tritonops.cli.report import report
from tritonops.cli.run import run
from tritonops.cli.tune import tune
from tritonops.errors import ArgumentError
from tritonops.onnx_import.errors import printable

__all__ = ["main"]

app = typer.Typer(
    help="Run, inspect, time and tune ONNX models on Triton kernels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (demo, run, inspect, bench, report, tune, doctor, emit):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 on success, 1 for bad input or a failed check, and 2 for a wrong command line."""
    run_app(app, arguments, "tritonops")


def run_app(commands: typer.Typer, arguments: Sequence[str] | None, name: str) -> None:
    try:
        commands(arguments, prog_name=name)
    except (ArgumentError, OSError, MemoryError, torch.OutOfMemoryError) as error:
        named = isinstance(error, OSError) and error.filename is not None
        message = f"{error.strerror}: {str(error.filename)!r}" if named else str(error)  # type: ignore[union-attr]
        lines = f"error: {message or 'out of memory'}".split("\n")
        print(*map(printable, lines), sep="\n", file=sys.stderr)
        sys.exit(1)
