"""The stages of `make gpu`, in the order of what we most need to know."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

RESNET18 = "timm/resnet18.a1_in1k"  # Its weights must be in Hugging Face's cache, since the machine may be offline.

_TEST_PACKAGES = ("pytest", "xdist", "hypothesis", "onnxruntime", "torchvision", "timm")
_QUICK = "not slow and not exhaustive"


class Stage(NamedTuple):
    name: str
    arguments: Sequence[str]  # of Python. A stage with "--seconds" last is told its time, and stops by itself.
    needs: Sequence[str] = ()  # packages, or RESNET18
    is_essential: bool = False  # A run that does not reach it has failed.
    environment: tuple[tuple[str, str], ...] = ()


def stages_for(folder: Path, workers: int, rehearse: bool = False, full: bool = False) -> list[Stage]:
    """List the stages. Tests run in `workers` processes, and a rehearsal leaves them out, since CI runs them."""
    toy = ["--rehearse"] * rehearse

    def timing(name: str, *arguments: str) -> Stage:
        command = ["-m", "benchmarks", *(arguments or [name]), *toy, "--out", str(folder / f"{name}.json"), "--seconds"]
        return Stage(name, command, ("torchvision",))

    def tests(name: str, *paths: str, marks: str = _QUICK, alone: bool = False) -> list[Stage]:
        command = ["-m", "pytest", "--quiet", "--tb=short", "--show-capture=stderr", "-p", "no:cacheprovider"]
        if marks == _QUICK:  # A test that hangs would hold up every later stage.
            command += ["-o", "faulthandler_timeout=240", "-o", "faulthandler_exit_on_timeout=true"]
        command += ["-m", f"({marks}) and {'not ' * (not alone)}alone", f"--numprocesses={1 if alone else workers}"]
        return [Stage(name, [*command, *paths], _TEST_PACKAGES)] * (not rehearse)

    main_job = tests("main-job", "tests/onnx_import/test_main_job.py", marks="slow")
    own_cache = (("TRITONOPS_CACHE_DIR", str(folder / "tuning")),)  # The other stages stay untuned.
    stages = [
        Stage("launches", ["-m", "benchmarks.launches", *toy], ("torchvision",), is_essential=True),
        timing("resnet50")._replace(is_essential=True),
        timing("resnet50-fp16"),
        timing("resnet50-tuned")._replace(environment=own_cache),
        timing("resnet50-layers"),
        *[Stage("time-model", ["-m", "benchmarks.refit", str(folder / "resnet50-layers.json")])] * (not rehearse),
        *tests("device-tests", "tests/test_device.py", alone=True),
        timing("resnet50-graphs"),
        timing("autocast"),
        timing("resnet50-compiled"),
        Stage("doctor", ["-m", "tritonops", "doctor", *["--match", "pool"] * rehearse, "--seconds"]),
        *tests("convolution-tests", "tests/kernels/test_conv.py", "tests/autograd/test_convolution.py"),
        *tests("fusion-tests", "tests/fusion", "tests/replay"),
        timing("other-rows", "other-ops", "other-layers", "channels-first", "fused-compiled"),
        *tests("contract-tests", "tests/autograd/test_contract.py"),
        *tests("large-tests", "tests", "--ignore=tests/test_device.py", alone=True),
        *(stage._replace(needs=(*stage.needs, RESNET18)) for stage in main_job),
    ]
    if full:
        tuned = timing("tuned", "convolution", "--dtype", "bf16", "--tune")
        stages += [
            *tests("all-tests", "tests"),
            tuned._replace(environment=own_cache),
            timing("all-rows", "all")._replace(needs=("torchvision", "timm")),
            *tests("slow-tests", "tests/kernels/test_conv.py", "tests/autograd", marks="slow"),
        ]
    return stages
