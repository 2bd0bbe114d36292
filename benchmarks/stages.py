"""What `make gpu` does, in the order of what we most need to know. docs/performance.md explains the budgets."""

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
    budget: float = 0  # seconds, on 16 cores with nothing compiled yet; 0 if it has none
    needs: Sequence[str] = ()  # packages, or RESNET18
    is_essential: bool = False  # A run that does not reach it has failed.
    environment: tuple[tuple[str, str], ...] = ()


def stages_for(folder: Path, workers: int, rehearse: bool = False, full: bool = False) -> list[Stage]:
    """Tests run in `workers` processes. A rehearsal has no stage of tests, which CI runs in the interpreter anyway."""
    toy = ["--rehearse"] * rehearse

    def timing(name: str, *arguments: str, budget: float = 0, file: str = "benchmarks.json") -> Stage:
        command = ["-m", "benchmarks", *arguments, *toy, "--out", str(folder / file), "--resume", "--seconds"]
        return Stage(name, command, budget, ("torchvision",))

    def tests(name: str, *arguments: str, marks: str = _QUICK, alone: bool = False, budget: float = 0) -> list[Stage]:
        command = ["-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider"]
        command += ["-p", "benchmarks.resuming", f"--passed={folder / 'passed-tests.txt'}"]
        if marks == _QUICK:  # A test that hangs would hold up every later run.
            command += ["-o", "faulthandler_timeout=240", "-o", "faulthandler_exit_on_timeout=true"]
        command += [
            "-m",
            f"({marks}) and {'alone' if alone else 'not alone'}",
            f"--numprocesses={1 if alone else workers}",
        ]
        return [Stage(name, [*command, *arguments], budget, _TEST_PACKAGES)] * (not rehearse)

    launches = Stage("ResNet-50, each launch's values", ["-m", "benchmarks.launches", *toy], 40, ("torchvision",))
    main_job = tests("ResNet-18 from ONNX", "tests/onnx_import/test_main_job.py", marks="slow", budget=60)
    refit = Stage("the time model's error", ["-m", "benchmarks.refit", str(folder / "benchmarks.json")], 15)
    stages = [
        launches._replace(is_essential=True),
        timing("ResNet-50 beside eager cuDNN", "resnet50", budget=45)._replace(is_essential=True),
        timing("ResNet-50's layers", "resnet50-layers", budget=30),
        *[refit] * (not rehearse),
        *tests("the clock, streams and graph capture", "tests/test_device.py", alone=True, budget=25),
        timing("ResNet-50 with CUDA graphs", "resnet50-graphs", budget=30),
        timing("ResNet-50 with float32 weights under autocast", "autocast", budget=45),
        timing("ResNet-50 beside torch.compile", "resnet50-compiled", budget=130),
        Stage("doctor", ["-m", "tritonops", "doctor", *["--match", "pool"] * rehearse, "--seconds"], 70),
        *tests("tests of convolution", "tests/kernels/test_conv.py", "tests/autograd/test_convolution.py", budget=50),
        *tests("tests of fusion", "tests/fusion", budget=60),
        timing("the other headline rows", "other-ops", "other-layers", "channels-first", "fused-compiled", budget=120),
        *tests("tests of the ops' contract", "tests/autograd/test_contract.py", budget=100),
        *tests("tests that need the card alone", "tests", alone=True, budget=100),
        *(stage._replace(needs=(*stage.needs, RESNET18)) for stage in main_job),
    ]
    if full:
        tuned = timing("tuned benchmarks", "convolution", "--dtype", "bf16", "--tune", file="tuned.json")
        stages += [
            timing("benchmarks in bf16", "all", "--dtype", "bf16")._replace(needs=("torchvision", "timm")),
            *tests("the other tests", "tests"),
            tuned._replace(environment=(("TRITONOPS_CACHE_DIR", str(folder / "tuning")),)),  # The others stay untuned.
            timing("all benchmarks", "all")._replace(needs=("torchvision", "timm")),
            *tests("slow tests of the kernels", "tests/kernels/test_conv.py", "tests/autograd", marks="slow"),
        ]
    return stages
