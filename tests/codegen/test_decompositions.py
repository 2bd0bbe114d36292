"""Functions that the generator makes of others agree with PyTorch, also at zeros, ties and broadcasts."""

import math

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import DEVICE, check, on_kernels, randn

FUNCTIONS = {
    "norm": lambda x, y: x.norm() + torch.norm(y, p=2, dim=0) + torch.linalg.norm(x, dim=1)[:, None],
    "other norms": lambda x, y: sum(torch.linalg.vector_norm(x * y, p, 1) for p in (0, 0.5, 1, 3, math.inf, -math.inf)),
    "normalize": lambda x, y: F.normalize(x, dim=-1) + F.normalize(y, 1, 0),
    "rms_norm": lambda x, y: F.rms_norm(x, (4,), y[1], 1e-3) + torch.rms_norm(y, y.shape),
    "layer_norm": lambda x, y: F.layer_norm(x, (4,), y[0], y[1]) + F.layer_norm(y, y.shape),
    "cosine_similarity": lambda x, y: F.cosine_similarity(x, y) + F.cosine_similarity(x[:, :1], y[1], -1),
    "pairwise_distance": F.pairwise_distance,
    "shrinks": lambda x, y: F.hardshrink(x) + F.softshrink(y, 1.0),
    "losses": lambda x, y: F.mse_loss(x, y) + F.l1_loss(x, y) + F.smooth_l1_loss(x, y) + F.huber_loss(x, y, "sum"),
    "logits": lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()),
    "softmin": lambda x, y: F.softmin(x + y, 1),
    "angles": lambda x, y: x.deg2rad() + torch.rad2deg(y),
}


@pytest.mark.parametrize("at_edges", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name, at_edges):
    x, y = (randn(3, 4, dtype=torch.float64) for _ in range(2))
    if at_edges:
        x, y = x.mul(2).round().div(2), y.round()
        x[0], y[0] = 0, 0
    check(tritonops.fuse(FUNCTIONS[name]), FUNCTIONS[name], x, y, target=None, sanitize=False)


@pytest.mark.parametrize("name", ["norm", "normalize", "rms_norm"])
def test_half_precision_keeps_its_dtype(name):
    x, y = (randn(3, 4, dtype=torch.bfloat16) for _ in range(2))
    with on_kernels(None):
        torch.testing.assert_close(tritonops.fuse(FUNCTIONS[name])(x, y), FUNCTIONS[name](x, y), rtol=0.03, atol=0.03)


def test_a_decomposition_that_reads_sizes_is_refused():
    def per_column(x):
        if torch.overrides.has_torch_function((x,)):
            return torch.overrides.handle_torch_function(per_column, (x,), x)
        return x / x.shape[-1]

    with pytest.raises(tritonops.FusionError, match="per_column, since what it does depends on the sizes"):
        tritonops.fuse(per_column)(torch.ones(4, device=DEVICE))
