import re

import pytest

from benchmarks import refit
from benchmarks.suites import headline
from tritonops.bench import measuring
from tritonops.bench.cases import OURS
from tritonops.bench.machine import TIMED
from tritonops.bench.results import Results
from tritonops.kernels.gemm import time_model
from tritonops.runtime.targets import TARGETS

H100 = TARGETS["sm_90"]
MACHINE = {"kind": TIMED, "card": "made up", "versions": {}, "target": "sm_90", "multiprocessors": 132}


@pytest.mark.slow
def test_it_finds_the_constants_behind_made_up_timings(tmp_path, capsys):
    results, slower = Results(MACHINE), time_model.Rates(dram_bytes=9, launch_latency=9000)
    for case in headline()["resnet50-layers"]:
        planned, work = refit.Planned.of(case, H100), case.workload("cpu", values=False)
        launches = measuring.planned(case, work, work.ours, H100).ours
        estimate = 1e6 * sum(time_model.estimated_seconds(launch._plan, H100) for launch in launches)
        assert planned.microseconds(time_model.RATES) == pytest.approx(estimate)
        results.add(case.label | {"times": {OURS: {"device": planned.microseconds(slower)}}})
    results.write(tmp_path / "timed.json")
    refit.main(tmp_path / "timed.json")
    present, refitted = capsys.readouterr().out.splitlines()
    assert int(re.search(r"(\d+)% in", present)[1]) > 15 and int(re.search(r"(\d+)% in", refitted)[1]) < 4
    assert float(re.search(r"dram_bytes=(\S+)", refitted)[1]) == pytest.approx(9, rel=0.1)


def test_a_file_without_timings_is_refused(tmp_path):
    Results(MACHINE).write(tmp_path / "empty.json")
    with pytest.raises(SystemExit, match="has no convolution that was timed"):
        refit.main(tmp_path / "empty.json")
