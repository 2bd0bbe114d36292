import re
import subprocess
import sys

from tritonops import onnx_import


def test_demo_checks_trains_and_lists_the_kernels():
    result = subprocess.run([sys.executable, "-m", "tritonops", "demo"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    first, last = map(float, re.search(r"from ([\d.]+) to (\d+\.\d+)", result.stdout).groups())
    assert last < first / 2
    kernels = result.stdout.partition("What ran: Triton kernels")[2]
    assert all(family in kernels for family in ("conv", "pool", "norm"))


def test_demo_fails_if_the_result_is_wrong(tritonops_command, monkeypatch):
    load = onnx_import.load
    monkeypatch.setattr(onnx_import, "load", lambda model: load(model).train())
    result = tritonops_command("demo")
    assert result.code == 1
    assert "FAILED. The largest difference" in result.out
