"""How many passes over a large tensor an expression with several sets of axes takes."""

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import check, randn


def response_norm(x, weight, bias):
    x = F.gelu(x + bias)
    length = x.norm(dim=(1, 2), keepdim=True)
    return x + torch.addcmul(bias, weight, x * (length / (length.mean(-1, keepdim=True) + 1e-6)))


def rms_norm(x, weight, bias):
    return F.rms_norm(x, weight.shape, weight, 1e-6) + bias


def passes(launches, x):
    return [round(launch.bytes / x.nbytes) for launch in launches]


@pytest.mark.parametrize("function, expected", [(response_norm, [1, 0, 2, 2, 0, 3]), (rms_norm, [2, 3, 0])])
def test_passes(function, expected):
    x = randn(3, 10, 12, 24)
    assert passes(check(tritonops.fuse(function), function, x, randn(24), randn(24)), x) == expected


@pytest.mark.parametrize("shape", [(700, 520), (3, 5000), (0, 8), (5, 1)])
def test_totals_of_columns_whatever_the_shape(shape):
    inputs = (randn(*size, dtype=torch.float64) for size in (shape, shape[1:], shape[1:]))
    check(tritonops.fuse(rms_norm), rms_norm, *inputs)
