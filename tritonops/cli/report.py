"""`tritonops report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tritonops.bench import plots, tables
from tritonops.bench.machine import REHEARSAL, UNTIMED
from tritonops.bench.results import Results
from tritonops.cli.display import say, show_table
from tritonops.errors import ArgumentError


def report(
    file: Annotated[Path, typer.Argument(metavar="RESULTS.json", show_default=False)],
    baseline: Annotated[Path | None, typer.Argument(metavar="[BASELINE.json]", show_default=False)] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw a .png, .svg or .pdf. Needs matplotlib.")] = None,
    brief: Annotated[bool, typer.Option("--brief", help="Only the geometric means and the failures.")] = False,
) -> None:
    """Show a file of benchmark results as tables and a plot, or compare it with a baseline."""
    results, before = Results.read(file), None if baseline is None else Results.read(baseline)
    try:
        if before is None:
            show_results(results, brief)
        else:
            show_comparison(results, before)
        if plot is not None:
            plots.plot(results, plot, before)
            say(f"Wrote {plot}.")
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ArgumentError(f"a row of the results is damaged: {error!r}") from error


def _show(table: tables.Table) -> None:
    say(table.title, "bold")
    show_table(table.columns, table.rows, table.labels)


def show_results(results: Results, brief: bool = False) -> None:
    """Print the results. What a reader needs most comes last, where a terminal leaves it in sight."""
    say()
    for table in () if brief and results.kind != UNTIMED else tables.details(results):
        _show(table)
    if results.rows and results.kind != UNTIMED:
        _show(tables.summary(results))
    for line in tables.notes(results):
        say(line)
    for line in tables.failures(results):
        say(line, "red")
    say(tables.headline(results), "bold red" if results.kind == REHEARSAL else "bold")


def show_comparison(results: Results, baseline: Results) -> None:
    _show(tables.comparison(results, baseline))
    say(f"Baseline: {tables.headline(baseline)}")
    say(f"This run: {tables.headline(results)}")
