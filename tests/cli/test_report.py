"""Tables, plots and comparisons, of results with made-up times."""

import json
import re

import pytest

from tritonops.bench import tables
from tritonops.bench.machine import REFERENCE_CEILINGS, REHEARSAL, TIMED, UNTIMED
from tritonops.bench.results import Results


def made_up(kind=TIMED, slowdown=1):
    machine = {"kind": kind, "card": "Made-up", "target": "sm_90", "tuned plans": 0, "versions": {"torch": "x"}}
    results = Results(machine | {"ceilings": REFERENCE_CEILINGS})
    for name, layout, ours, eager in [
        ("win", "channels-last", 100, 400),
        ("win", "channels-first", 200, 100),
        ("$loss^[b]", "channels-last", 100, 64),
    ]:
        times = {
            who: {"device": time, "spread": 1, "wall": 2 * time, "host": 30, "memory": 5e6}
            for who, time in (("tritonops", ours * slowdown), ("eager", eager))
        }
        label = {"suite": "convolution", "name": name, "step": "fprop", "dtype": "bf16", "layout": layout, "group": ""}
        work = {"flops": 4e10 if name == "win" else 0, "bytes": 3e7, "moved": 3e7, "launches": 1, "floor": 50}
        results.add(label | work | {"times": times})
    results.add(label | {"name": "broken", "failure": "out of memory"})
    return results


def lines(table):
    return [dict(zip(table.columns, row, strict=True)) for row in table.rows]


def test_losses_and_failures_are_shown_like_wins():
    win, loss, broken = lines(next(tables.details(made_up())))
    assert (win["rate"], win["of floor"], win["× eager"], win["peak MB"]) == ("400 TFLOP/s", "50%", "4.00", "5 / 5")
    assert (loss["rate"], loss["× eager"], broken["µs"]) == ("300 GB/s", "0.64", "FAILED")
    last, first, best = lines(tables.summary(made_up()))
    assert (last["× eager"], last["losses"], last["timed"], last["its ratio"]) == ("1.60", "1", "2 of 3", "0.64")
    assert (first["× eager"], best["× eager"]) == ("0.50", "1.00")


def test_a_rehearsal_shows_no_digit_of_a_clock():
    rehearsal = made_up(REHEARSAL)
    shown = [*tables.details(rehearsal), tables.summary(rehearsal), tables.comparison(rehearsal, rehearsal)]
    cells = [cell for table in shown for row in table.rows for cell in row[1:] if " of " not in cell]
    cells += [tables.verdict(row, REHEARSAL) for row in rehearsal.rows.values()]
    assert "###" in cells and not re.search(r"\d", "".join(cells))
    assert all("rehearsal" in table.title for table in shown)


def test_report_plots_and_compares(tritonops_command, tmp_path):
    made_up().write(tmp_path / "new.json")
    made_up(slowdown=2).write(tmp_path / "old.json")
    shown = tritonops_command("report new.json --plot new.png")
    assert shown.code == 0 and "$loss^[b]" in shown.out and "FAILED broken" in shown.out and "Made-up" in shown.out
    assert (tmp_path / "new.png").read_bytes().startswith(b"\x89PNG")
    compared = tritonops_command("report new.json old.json")
    assert "2.000; 1 rows failed" in compared.out and compared.out.count("faster") == 3


def test_a_new_run_keeps_the_timings_that_its_file_held(tritonops_command, tmp_path):
    made_up().write(tmp_path / "out.json")
    assert tritonops_command("bench --conv 1,8,4,4 --layout channels-last --rehearse --jobs 0 -o out.json").code == 0
    assert Results.read(tmp_path / "out.previous.json") == made_up()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:90], "not a file of benchmark results"),
        (lambda text: "[]", "not a file of benchmark results"),
        (lambda text: json.dumps(json.loads(text) | {"format": 2}), "its format is 2"),
        (lambda text: text.replace('"device"', '"other"'), "damaged"),
        (lambda text: text.replace(TIMED, UNTIMED), "cannot compare"),
    ],
)
def test_a_file_that_is_no_result_is_refused(tritonops_command, tmp_path, damage, message):
    made_up().write(tmp_path / "good.json")
    (tmp_path / "bad.json").write_text(damage((tmp_path / "good.json").read_text()))
    refused = tritonops_command("report bad.json good.json")
    assert refused.code == 1 and message in refused.err
