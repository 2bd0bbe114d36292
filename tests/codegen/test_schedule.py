"""How many passes over a large tensor an expression with several sets of axes takes."""

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import check, randn
from tritonops.offline import gates


def response_norm(x, weight, bias):
    x = F.gelu(x + bias)
    length = x.norm(dim=(1, 2), keepdim=True)
    return x + torch.addcmul(bias, weight, x * (length / (length.mean(-1, keepdim=True) + 1e-6)))


def rms_norm(x, weight, bias):
    return F.rms_norm(x, weight.shape, weight, 0.1) + bias


def passes(launches, x):
    return [round(launch.bytes / x.nbytes) for launch in launches]


@pytest.mark.parametrize("function, expected", [(response_norm, [1, 0, 2, 2, 0, 3]), (rms_norm, [2, 3, 0])])
def test_passes(function, expected):
    x = randn(3, 10, 12, 24)
    assert passes(check(tritonops.fuse(function), function, x, randn(24), randn(24), target=None), x) == expected


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(700, 520), (3, 5000), (0, 8), (5, 1)])
def test_totals_of_columns_whatever_the_shape(shape):
    inputs = (randn(*size, dtype=torch.float64) for size in (shape, shape[1:], shape[1:]))
    check(tritonops.fuse(rms_norm), rms_norm, *inputs)


def added_layer_norm(x, weight, bias):
    return F.layer_norm(F.dropout(x, 0.1) + x.tanh(), weight.shape, weight, bias).to(x.dtype)


def glu(x, weight, bias):
    return F.glu(x + bias.to(x.dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    "function, shape",
    [
        (response_norm, (64, 14, 14, 1536)),
        (added_layer_norm, (12800, 512)),
        (rms_norm, (4096, 4096)),
        (glu, (12800, 1024)),
    ],
)
def test_gates(function, shape):
    x = torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)
    weight, bias = (torch.empty(shape[-1], requires_grad=True) for _ in range(2))
    with tritonops.dry_run("sm_90") as launches:
        y = tritonops.fuse(function)(x, weight, bias)
        torch.autograd.grad(y, (x, weight, bias), y, allow_unused=True)
    for launch in launches:
        checks = [gates.builds, gates.no_spills] + [gates.wide_accesses] * (launch.bytes >= x.nbytes)
        assert not [(launch.name, verdict) for check in checks if not (verdict := check(launch))]
