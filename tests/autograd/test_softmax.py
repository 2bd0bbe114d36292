"""Softmax and log-softmax against PyTorch in float64."""

import math

import pytest
import torch

import tritonops
from tests.harness import DEVICE, assert_close, check, on_kernels, randn

BOTH = pytest.mark.parametrize("name", ["softmax", "log_softmax"])


def _check(name, x, dim, **context):
    return check(lambda x: getattr(tritonops, name)(x, dim), lambda x: getattr(torch, name)(x, dim), x, **context)


@BOTH
@pytest.mark.parametrize(
    ("shape", "dim", "launches"),
    [((37, 100), -1, 2), ((3, 21, 5, 8), 1, 2), ((), 0, 2), ((5, 1), 1, 2), ((2, 40_000), 1, 4), ((1100, 70), 0, 4)],
)
def test_any_axis_and_length(name, shape, dim, launches):
    assert len(_check(name, 3 * randn(*shape), dim)) == launches


@BOTH
@pytest.mark.slow
def test_a_thread_takes_a_whole_line_of_few_classes_in_channels_last(name):
    forward, _ = _check(name, 3 * randn(2, 11, 5, 7, channels_last=True), 1)
    assert forward._plan.arguments["PIECES"] == 11


@BOTH
def test_one_program_makes_both_passes_over_a_long_line(name):
    assert len(_check(name, randn(2, 140_000), 1, target=None)) == (2 if DEVICE == "cpu" else 4)
    launches = _check(name, randn(1030, 2, dtype=torch.float16), 0)
    assert [entry._plan.arguments["STAGE"] for entry in launches] == ["both", "both"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("length", [50, pytest.param(20_000, marks=pytest.mark.slow)])
def test_dtypes(dtype, length):
    _check("log_softmax", randn(2, length, 2, dtype=dtype, channels_last=True), 1)


@BOTH
@pytest.mark.parametrize("length", [5, 20_000])
def test_infinities_nan_and_large_logits(name, length):
    x = randn(6, length)
    x[0, :-1], x[1], x[2, 1], x[3, 2] = -math.inf, -math.inf, math.inf, math.nan
    x[4] += 1e4
    x[5] = torch.finfo(x.dtype).min
    expected = getattr(torch, name)(x.double(), 1)
    assert_close(getattr(tritonops, name)(x.cpu(), 1), expected)
    with on_kernels():
        assert_close(getattr(tritonops, name)(x, 1), expected)


@pytest.mark.parametrize("length", [3, 20_000])
def test_a_log_probability_near_zero_keeps_its_digits(length):
    x = torch.full((2, length), -30.0, device=DEVICE)
    x[:, 1] = 0
    with on_kernels():
        y = tritonops.log_softmax(x, 1)
    for result in (y, tritonops.log_softmax(x.cpu(), 1)):
        assert result[0, 1].item() == pytest.approx(-(length - 1) * math.exp(-30), rel=1e-4, abs=0)


def test_dtype_argument():
    x = randn(4, 9, dtype=torch.bfloat16).requires_grad_()
    with on_kernels() as launches:
        y = tritonops.softmax(x, 1, torch.float32)
        assert torch.autograd.grad(y[0, 0], x)[0].dtype == torch.bfloat16
        assert tritonops.softmax(torch.arange(3, device=DEVICE), 0, dtype=torch.float64).dtype == torch.float64
    assert y.dtype == torch.float32
    assert launches[0].bytes == 4 * 9 * (2 + 4)
    assert_close(y, x.double().softmax(1))


@pytest.mark.parametrize("dim", [0, 1, 3])
def test_empty(dim):
    with on_kernels(must_launch=False):
        assert tritonops.softmax(randn(1, 0, 128, 512), dim).shape == (1, 0, 128, 512)


def test_bad_arguments():
    with pytest.raises(IndexError, match=r"softmax: dim must lie in \[-2, 1\].*got 2"):
        tritonops.softmax(randn(2, 3), 2)
    with pytest.raises(RuntimeError, match=r"log_softmax: input has dtype torch\.int64"):
        tritonops.log_softmax(torch.arange(3), 0)
    with pytest.warns(UserWarning, match="pass dim=1"):
        tritonops.softmax(torch.ones(2, 3))
