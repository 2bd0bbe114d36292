"""PyTorch's own samples for the equivalents of convolution and matmul, on the kernels."""

import pytest
import torch

import tritonops
from tests.harness import DEVICE, check

pytest.importorskip("expecttest")

TWINS = [f"nn.functional.conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]


@pytest.fixture(scope="module")
def infos():
    with torch.backends.__allow_nonbracketed_mutation():  # importing them would freeze the flags for later tests
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.name: info for info in op_db if not info.variant_test_name}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TWINS, "matmul", "nn.functional.linear"])
def test_samples(infos, name):
    info, ours = infos[name], getattr(tritonops, name.rpartition(".")[2])
    for sample in info.sample_inputs(DEVICE, torch.float64):
        check(
            lambda *args, options=sample.kwargs: ours(*args, **options),
            lambda *args, options=sample.kwargs: info.op(*args, **options),
            sample.input,
            *sample.args,
            target=None,
            must_launch=bool(sample.input.numel() and sample.args[0].numel()),
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", TWINS[:3])
def test_errors(infos, name):
    for error in infos[name].error_inputs(DEVICE):
        sample = error.sample_input
        with pytest.raises(error.error_type):
            getattr(tritonops, name.rpartition(".")[2])(sample.input, *sample.args, **sample.kwargs)
