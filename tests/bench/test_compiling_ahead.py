"""What is compiled ahead must be what a GPU's launch looks for. Run as a script, this is the process that checks."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.shapes import load_rows
from tests.harness import DEVICE
from tests.runtime.mock_launches import checked_launcher, install_mock
from tritonops.bench import measuring
from tritonops.runtime import modes
from tritonops.runtime.targets import TARGETS


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="it needs the mock of the driver")
def test_the_launch_path_finds_every_kernel_and_launcher_in_the_cache(tmp_path):
    command = [sys.executable, "-m", __name__, tmp_path]
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def main(folder):
    cuda, case = install_mock(folder), load_rows("resnet50.layer2.0.conv2")[0].case("fprop", "bf16", "channels-first")
    list(measuring.compile_cases([case], dataclasses.replace(TARGETS["sm_90"], card="mock"), jobs=1))
    ahead, work = set((folder / "cache").rglob("*")), case.workload("cpu", values=False)
    with modes.entered(checked_launcher(cuda)) as launches:
        work.step(work.ours)()
    assert {launch.name for launch in launches} == {"repack_kernel", "conv_implicit_gemm_tma"}
    assert not set((folder / "cache").rglob("*")) - ahead


if __name__ == "__main__":
    main(Path(sys.argv[1]))
