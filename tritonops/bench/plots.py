"""Results as one picture, with a panel for each suite. Needs matplotlib."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tritonops.bench import tables
from tritonops.bench.cases import COMPILED, EAGER, OURS
from tritonops.bench.machine import REHEARSAL, UNTIMED
from tritonops.bench.results import Results, Row, counted_share, key_of, ratio
from tritonops.errors import ArgumentError
from tritonops.runtime.files import replacing

_LINE_INCHES = 0.2
_MARKERS = "os^Dv"


class _Chart(NamedTuple):
    """One column of panels."""

    label: str
    value: Callable[[Row], float | None]
    is_ratio: bool = True  # on a logarithmic axis around 1; else a share


def _share_of_floor(row: Row) -> float | None:
    return row["floor"] / row["times"][OURS]["device"] if OURS in row.get("times", {}) and "floor" in row else None


def _charts(results: Results, baseline: Results | None) -> list[_Chart]:
    if results.kind == UNTIMED:
        if all(counted_share(row, EAGER) for row in results.rows.values()):
            shares = [
                _Chart("our bytes over torch.compile's (counted)", lambda row: counted_share(row, COMPILED), False),
                _Chart("our bytes over eager PyTorch's (counted)", lambda row: counted_share(row, EAGER), False),
            ]
            return [chart for chart in shares if any(map(chart.value, results.rows.values()))]
        return [
            _Chart(
                "bytes moved over the least (counted)", lambda r: r["moved"] / r["bytes"] if r.get("bytes") else None
            )
        ]
    if baseline is not None:
        gains = {key_of(new): tables.speed_up(new, old) for new, old in tables.changes(results, baseline)}
        return [_Chart("the baseline's time over this run's", lambda row: gains.get(key_of(row)))]
    charts = [
        _Chart("eager PyTorch's time over ours", lambda row: ratio(row, EAGER)),
        _Chart("the floor over our time", _share_of_floor, is_ratio=False),
        _Chart("torch.compile's time over ours", lambda row: ratio(row, COMPILED)),
    ]
    return [chart for chart in charts if any(map(chart.value, results.rows.values()))] or charts[:1]


def _shortened(name: str) -> str:
    return name if len(name) <= 50 else f"{name[:16]}…{name[-33:]}"


def _draw(axes: Any, rows: list[Row], chart: _Chart, kind: str) -> None:
    """Draw a line for each name. The colour tells the pass, and the marker the layout."""
    names, steps = (list(dict.fromkeys(row[field] for row in rows)) for field in ("name", "step"))
    values = []
    for (step, layout), members in tables.grouped(rows, "step", "layout").items():
        points = [(value, names.index(row["name"])) for row in members if (value := chart.value(row))]
        colour, hollow = f"C{steps.index(step)}", layout == "channels-first"
        style = {"marker": _MARKERS[steps.index(step) % len(_MARKERS)], "markerfacecolor": "none" if hollow else colour}
        label = ", ".join(filter(None, (step, layout)))
        axes.plot([x for x, _ in points], [y for _, y in points], ls="", ms=5, color=colour, label=label, **style)
        values += [x for x, _ in points]
    failed = {row["name"] for row in rows if "failure" in row}
    axes.set_yticks(
        range(len(names)), [f"{_shortened(name)}{' (FAILED)' * (name in failed)}" for name in names], parse_math=False
    )
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(alpha=0.25)
    if chart.is_ratio:
        reach = max([1, *(math.ceil(abs(math.log2(value))) for value in values)])
        ticks = [2.0**power for power in range(-reach, reach + 1) if power % (1 + reach // 5) == 0]
        axes.set_xscale("log")
        axes.minorticks_off()
        axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
        axes.set_xlim(1 / 1.1 / (1 if kind == UNTIMED else 2**reach), 1.1 * 2**reach)
        if kind != UNTIMED:
            axes.axvspan(2**-reach / 1.1, 1, color="red", alpha=0.05)
    else:
        axes.set_xlim(0, max([1.0, *values]) * 1.05)
    axes.set_xlabel(chart.label)
    if kind == REHEARSAL:
        axes.tick_params(labelbottom=False)
        mark = {"color": "red", "alpha": 0.5, "weight": "bold", "size": 13, "ha": "center", "va": "center"}
        axes.text(0.5, 0.5, "REHEARSAL, NOT A RESULT", transform=axes.transAxes, **mark)


def plot(results: Results, path: Path, baseline: Results | None = None) -> None:
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise ArgumentError("a plot needs matplotlib: pip install matplotlib") from None
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ArgumentError(f"a plot's file must end in .png, .svg or .pdf, got {str(path)!r}")
    panels, charts = tables.grouped(results.rows.values(), "suite", "dtype"), _charts(results, baseline)
    if not panels:
        raise ArgumentError("there is no row to plot")
    heights = [max(len({row["name"] for row in rows}), 3) * _LINE_INCHES for rows in panels.values()]
    with matplotlib.rc_context({"font.size": 8}):
        width = 5.5 + 3.6 * len(charts)
        figure = Figure(figsize=(width, sum(heights) + 0.75 * len(heights) + 0.7), layout="constrained")
        grid = figure.subplots(len(panels), len(charts), squeeze=False, sharey="row", height_ratios=heights)
        for line, (key, rows) in zip(grid, panels.items(), strict=True):
            for axes, chart in zip(line, charts, strict=True):
                _draw(axes, rows, chart, results.kind)
                axes.set_visible(axes is line[0] or any(map(chart.value, rows)))
            line[0].set_title(", ".join(key), loc="left", weight="bold", parse_math=False)
            last = [axes for axes in line if axes.get_visible()][-1]
            last.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, labelspacing=0.2)
        colour = "red" if results.kind == REHEARSAL else "black"
        figure.suptitle(textwrap.fill(tables.headline(results), int(width * 11)), color=colour, parse_math=False)
        with replacing(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)
