"""A stem's fprop reads a copy of its input that holds the padding."""

import pytest
import torch

from benchmarks.gates import HEADLINE, compile_pass
from benchmarks.shapes import load_rows
from tests.kernels.conv_cases import Case, planned_as_large
from tritonops.offline import sass


@pytest.mark.parametrize(
    "case",
    [
        Case(2, 1, 3, 24, (40, 43), (3, 5), (2, 2), ((1, 1), (2, 1)), (1, 1), channels_last=False),
        pytest.param(Case(1, 1, 1, 32, (90,), (4,), (3,), ((5, 0),), (2,), epilogue=True), marks=pytest.mark.slow),
        pytest.param(
            Case(
                1, 1, 3, 20, (3, 22, 24), (1, 3, 3), (1, 2, 2), ((0, 0), (1, 1), (1, 1)), (1,) * 3, None, torch.float32
            ),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["2-D", "1-D", "3-D"],
)
def test_the_copy_holds_the_padding(case):
    with planned_as_large(lambda configs: configs[0]):
        launches = case.check()
    fprop = next(launch for launch in launches if launch.flops)
    assert launches[0].name == "border_kernel" and "unpadded" in fprop._plan.variant


@pytest.mark.slow
def test_resnets_stem_issues_few_instructions_for_each_load():
    main = compile_pass(*load_rows("resnet50.conv1"), "fprop", HEADLINE)[-1]
    loop = sass.main_loop(sass.instructions(main.kernel))
    assert len(loop) / sum(line.name == "LDGSTS" for line in loop) <= 15
