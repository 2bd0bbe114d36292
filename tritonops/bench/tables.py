"""Results as tables of text. In a rehearsal every digit that comes from a clock is masked."""

from __future__ import annotations

import html
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tritonops.bench.cases import BLOCKS, COMPILED, EAGER, GRAPHED, LAYOUTS, OURS, TUNED, WHOLE_STEP
from tritonops.bench.machine import REHEARSAL, TIMED, UNTIMED
from tritonops.bench.results import Results, Row, lost, mean_ratio, ratio, title_of
from tritonops.errors import ArgumentError
from tritonops.onnx_import.errors import printable

RIVALS = (EAGER, COMPILED)
_GATES = ("registers", "spilled", "shared KiB", "programs per SM", "issue load", "waste", "wide share")


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: list[Sequence[str]]
    labels: int = 1  # the leading columns, which hold words

    def text(self) -> str:
        lines = [[printable(cell) for cell in line] for line in (self.columns, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        forms = [f"{'<' if place < self.labels else '>'}{width}" for place, width in enumerate(widths)]
        return "\n".join([printable(self.title), *("  ".join(map(format, line, forms)).rstrip() for line in lines)])

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            sides = ["left"] * self.labels + ["right"] * (len(cells) - self.labels)
            pairs = zip(sides, map(html.escape, cells), strict=True)
            return "<tr>{}</tr>".format("".join(f'<{tag} style="text-align: {s}">{cell}</{tag}>' for s, cell in pairs))

        lines = line("th", self.columns), *(line("td", row) for row in self.rows)
        return f'<table class="tex2jax_ignore"><caption>{html.escape(self.title)}</caption>{"".join(lines)}</table>'


def headline(results: Results) -> str:
    machine = results.machine
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    if results.kind == REHEARSAL:
        return (
            "REHEARSAL, NOT A RESULT: toy sizes in Triton's interpreter, with Dynamo's eager backend for "
            f"torch.compile. Every timed figure is masked. {versions}."
        )
    if results.kind == UNTIMED:
        return (
            f"NOT TIMED: nothing ran on a GPU. Work is counted, floors and estimates are for an H100, and any gate "
            f"figures are read from the main kernel as compiled for {machine['target']}. {versions}."
        )
    rates = ""
    if ceilings := machine["ceilings"]:
        copy, gemm = ceilings["copy"], ceilings["bf16"]
        rates = f" which copies {copy / 1e9:,.0f} GB/s and multiplies {gemm / 1e12:.0f} TFLOP/s in bf16,"
    return f"Timed on {machine['card']},{rates} with {machine['tuned plans']} tuned plans. {versions}."


def _figure(kind: str) -> Callable[..., str]:
    def figure(value: float | None, pattern: str = "{:,.1f}") -> str:
        text = "" if value is None else pattern.format(value)
        return text if kind == TIMED else re.sub(r"\d[\d,.]*", "###", text)

    return figure


def verdict(row: Row, kind: str) -> str:
    """Return a few words on a row, for a line of progress."""
    figure, words = _figure(kind), []
    if OURS in row.get("times", {}):
        words.append(figure(row["times"][OURS]["device"], "{:,.1f} µs"))
        words += [f"{figure(ratio(row, rival), '{:.2f}')} × {rival}" for rival in RIVALS if rival in row["times"]]
        if GRAPHED in row["times"]:
            walls = (figure(row["times"][side]["wall"], "{:,.0f} µs") for side in (GRAPHED, OURS))
            words.append("by the wall {} with CUDA graphs and {} without".format(*walls))
        if TUNED in row.get("passes on cuDNN", ()):
            tuned, passes = figure(row["times"][TUNED]["device"]), row["passes on cuDNN"][TUNED]
            words.append(f"tuned {tuned} µs with {passes} passes on cuDNN")
    if "failure" in row:
        words.append(f"FAILED: {row['failure']}")
    return ", ".join(words) or f"{row['launches']} launch{'es' * (row['launches'] != 1)}, not timed"


def grouped(rows: Iterable[Row], *fields: str) -> dict[tuple[str, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[field] for field in fields)].append(row)
    return groups


def _table(title: str, lines: list[dict[str, str]], labels: int) -> Table:
    """Make a table, leaving out the columns that no line fills."""
    columns = [column for column in lines[0] if any(line[column] for line in lines)]
    labels = sum(column in columns for column in list(lines[0])[:labels])
    return Table(title, columns, [[line[column] for column in columns] for line in lines], labels)


def _timed_line(row: Row, results: Results) -> dict[str, str]:
    figure, times = _figure(results.kind), row.get("times", {})
    ours, eager = times.get(OURS), times.get(EAGER, {})
    if ours is None:
        ours, rate, share = {}, "", ""
    else:
        ceilings = results.machine["ceilings"]
        if row["flops"] / ceilings[row["dtype"]] > row["bytes"] / ceilings["copy"]:
            rate = figure(row["flops"] / ours["device"] / 1e6, "{:,.0f} TFLOP/s")
        else:
            rate = figure(row["bytes"] / ours["device"] / 1e3, "{:,.0f} GB/s")
        share = figure(row["floor"] / ours["device"], "{:.0%}")

    def pair(field: str, scale: float = 1) -> str:
        return " / ".join(figure(side[field] * scale, "{:,.0f}") for side in (ours, eager) if side)

    return {
        "row": row["name"],
        "pass": row["step"],
        "µs": figure(ours.get("device")) or "FAILED",
        "spread": figure(ours.get("spread")),
        "rate": rate,
        "of floor": share,
        "eager µs": figure(eager.get("device")),
        **{f"× {rival}": figure(ratio(row, rival), "{:.2f}") for rival in RIVALS},
        "wall µs": pair("wall"),
        "host µs": pair("host"),
        "with CUDA graphs, µs": figure(times.get(GRAPHED, {}).get("device")),
        "their wall µs": figure(times.get(GRAPHED, {}).get("wall"), "{:,.0f}"),
        "tuned µs": figure(times.get(TUNED, {}).get("device")),
        "tuned, × eager": figure(eager["device"] / times[TUNED]["device"], "{:.2f}")
        if eager and TUNED in times
        else "",
        "its passes on cuDNN": str(row.get("passes on cuDNN", {}).get(TUNED, "")),
        "peak MB": pair("memory", 1e-6),
    }


def _contender_lines(row: Row, kind: str) -> Iterator[dict[str, str]]:
    figure, layout = _figure(kind), row.get("eager layout")
    for name, times in row["times"].items():
        yield {
            "contender": f"{name}, {layout}" if layout and name in RIVALS else name,
            "µs": figure(times["device"]),
            "spread": figure(times["spread"]),
            "over ours": figure(ratio(row, name), "{:.2f}"),
            "wall µs": figure(times["wall"], "{:,.0f}"),
            "host µs": figure(times["host"], "{:,.0f}"),
            "peak MB": figure(times["memory"] / 1e6, "{:,.0f}"),
            "error": f"{row['errors'][name]:.1e}" if name in row["errors"] else "",
            "passes on cuDNN": str(row.get("passes on cuDNN", {}).get(name, "")),
        }


def _block_line(row: Row, kind: str) -> dict[str, str]:
    figure, times = _figure(kind), row.get("times", {})
    return {
        "block": row["name"],
        "places": str(len(row["places"])),
        "µs": figure(times.get(OURS, {}).get("device")) or "FAILED",
        "eager µs": figure(times.get(EAGER, {}).get("device")),
        "× eager": figure(ratio(row, EAGER), "{:.2f}"),
        "µs lost in all": figure(lost(row)),
    }


def _counted_line(row: Row) -> dict[str, str]:
    def figure(value: float | None, scale: float = 1) -> str:
        if value is None:
            return ""
        value *= scale
        return f"{value:,.0f}" if value >= 100 else "<0.01" if 0 < value < 0.01 else f"{value:.3g}"

    plan, rivals = " + ".join(row.get("plan", ())), row.get("counted", {})
    plan = "" if row["suite"] == BLOCKS else plan  # A block's many launches would push the figures off the screen.
    return {
        "row": row["name"],
        "pass": row["step"],
        "plan": plan if "launches" in row else "FAILED",
        "places": str(len(row["places"])) if "places" in row else "",
        "GFLOP": figure(row.get("flops") or None, 1e-9),
        "least MB": figure(row.get("bytes") if plan and row["suite"] != "layers" else None, 1e-6),
        "moved MB": figure(row.get("moved"), 1e-6),
        **{f"{rival} MB": figure(rivals.get(rival, {}).get("moved"), 1e-6) for rival in RIVALS},
        "launches": " / ".join(str(side["launches"]) for side in (row, *rivals.values()) if "launches" in side),
        "floor µs": figure(row.get("floor")),
        "estimated µs": figure(row.get("estimate")),
        **{gate: figure(row.get("gates", {}).get(gate)) for gate in _GATES},
    }


def details(results: Results) -> Iterator[Table]:
    for key, rows in grouped(results.rows.values(), "suite", "dtype", "layout").items():
        title = ", ".join(filter(None, key)) + ("" if results.kind == TIMED else f" ({results.kind})")
        if results.kind == UNTIMED:
            yield _table(title, [_counted_line(row) for row in rows], labels=3)
        elif key[0] == WHOLE_STEP:
            for row in [row for row in rows if row["times"]]:
                yield _table(f"{row['name']}, {row['step']}, {title}", [*_contender_lines(row, results.kind)], labels=1)
        elif key[0] == BLOCKS:
            yield _table(f"{title}, the worst loss first", [_block_line(row, results.kind) for row in rows], labels=1)
        else:
            yield _table(title, [_timed_line(row, results) for row in rows], labels=2)


def _best_layouts(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield a row with each contender's better layout, for each problem that was timed in both."""
    for layouts in grouped(rows, "suite", "name", "step", "dtype").values():
        sides = [row.get("times", {}) for row in layouts if row["layout"] in LAYOUTS]
        if len(sides) == 2:
            shared = sides[0].keys() & sides[1].keys()
            times = {name: min((side[name] for side in sides), key=lambda each: each["device"]) for name in shared}
            yield layouts[0] | {"layout": "each at its best", "times": times}


def summary(results: Results) -> Table:
    figure, lines = _figure(results.kind), []
    rows = [*results.rows.values(), *_best_layouts(results.rows.values())]
    suites = list(dict.fromkeys(row["suite"] for row in rows))
    rows.sort(key=lambda row: (suites.index(row["suite"]), row["group"]))
    for key, members in grouped(rows, "suite", "group", "dtype", "layout").items():
        known = [(value, row) for row in members if (value := ratio(row, EAGER)) is not None]
        worst = min(known, key=lambda pair: pair[0], default=None)
        lines.append(
            {
                "rows": ", ".join(filter(None, key)),
                "worst": f"{worst[1]['name']} {worst[1]['step']}" if worst and results.kind == TIMED else "",
                "its ratio": figure(worst and worst[0], "{:.2f}"),
                "timed": f"{len(known)} of {len(members)}",
                "losses": figure(sum(value < 1 for value, _ in known), "{}"),
                **{f"× {r}": figure(mean_ratio(ratio(row, r) for row in members), "{:.2f}") for r in RIVALS},
                "× eager, wall": figure(mean_ratio(ratio(row, EAGER, "wall") for row in members), "{:.2f}"),
            }
        )
    title = "Geometric means of the rival's time over ours; over 1 is a win"
    return _table(title + ("" if results.kind == TIMED else f" ({results.kind})"), lines, labels=2)


def failures(results: Results) -> list[str]:
    return [f"FAILED {title_of(row)}: {row['failure']}" for row in results.failed]


def notes(results: Results) -> list[str]:
    return [f"Note on {row['name']}: {row['note']}." for row in results.rows.values() if "note" in row]


def changes(new: Results, old: Results) -> list[tuple[Row, Row]]:
    """Return the rows that both have a figure for: ours, or without timings the bytes that we move."""
    if new.kind != old.kind:
        raise ArgumentError(f"cannot compare a file that is {new.kind!r} with one that is {old.kind!r}")

    def has_figure(row: Row | None) -> bool:
        return row is not None and ("moved" in row if new.kind == UNTIMED else OURS in row.get("times", {}))

    pairs = [(row, old.rows[key]) for key, row in new.rows.items() if has_figure(row) and has_figure(old.rows.get(key))]
    if not pairs:
        raise ArgumentError("the two files have no measured row in common")
    return pairs


def speed_up(new: Row, old: Row) -> float:
    return old["times"][OURS]["device"] / new["times"][OURS]["device"]


def comparison(new: Results, old: Results) -> Table:
    pairs, figure = changes(new, old), _figure(new.kind)
    left_out = len(new.rows.keys() | old.rows.keys()) - len(pairs)
    note = f"; {left_out} rows failed or are missing in one file" * bool(left_out)
    if new.kind == UNTIMED:
        sides = [(title_of(after), _counted_line(after), _counted_line(before)) for after, before in pairs]
        fields = ("plan", "moved MB", *_GATES)
        lines = [
            {"row": title} | {f: a[f] if a[f] == b[f] else f"{b[f]} → {a[f]}" for f in fields} for title, a, b in sides
        ]
        return _table(f"From the baseline to this run (not timed){note}", lines, labels=2)

    def line(after: Row, before: Row) -> dict[str, Any]:
        a, b = after["times"][OURS], before["times"][OURS]
        is_clear = abs(a["device"] - b["device"]) > a["spread"] + b["spread"] and new.kind == TIMED
        return {
            "row": title_of(after),
            "baseline µs": figure(b["device"]),
            "µs": figure(a["device"]),
            "speed-up": figure(speed_up(after, before), "{:.2f}"),
            "beyond the spread": ("faster" if a["device"] < b["device"] else "slower") * is_clear,
            "× eager, baseline": figure(ratio(before, EAGER), "{:.2f}"),
            "× eager": figure(ratio(after, EAGER), "{:.2f}"),
        }

    mean = figure(mean_ratio(speed_up(*pair) for pair in pairs), "{:.3f}")
    return _table(f"Speed-up over the baseline ({new.kind}): {mean}{note}", [line(*pair) for pair in pairs], labels=1)
