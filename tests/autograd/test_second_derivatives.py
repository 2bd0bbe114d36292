"""Gradient penalties through fused norms and max pools. The contract table has each op alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.harness import DEVICE, assert_close, on_kernels, randn


def penalty_gradients(function, inputs, others=()):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    grads = torch.autograd.grad(function(*leaves).sin().sum(), [*leaves, *others], create_graph=True)
    return torch.autograd.grad(sum(grad.sin().sum() for grad in grads), [*leaves, *others], materialize_grads=True)


def assert_all_close(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("activation", "added", "training", "fix_gamma"),
    [("relu", True, True, False), ("silu", True, False, False), ("gelu", False, True, True)],
)
def test_batch_norm_with_all_that_it_fuses(activation, added, training, fix_gamma):
    x, residual, weight, bias, mean = (randn(*shape, dtype=torch.float64) for shape in [(3, 4, 5)] * 2 + [(4,)] * 3)
    var, inputs = mean.abs() + 0.5, [x, weight, bias, *[residual] * added]

    def ours(x, weight, bias, residual=None):
        fused = {"activation": activation, "residual": residual, "fix_gamma": fix_gamma}
        return tritonops.batch_norm(x, mean.clone(), var.clone(), weight, bias, training, **fused)

    def theirs(x, weight, bias, residual=0):
        gamma = 1 + 0 * weight if fix_gamma else weight
        return getattr(F, activation)(F.batch_norm(x, mean.clone(), var.clone(), gamma, bias, training) + residual)

    with on_kernels(None):
        actual = penalty_gradients(ours, inputs)
    assert_all_close(actual, penalty_gradients(theirs, inputs))


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.SiLU())
        self.outer = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4))
        self.last = nn.Sequential(nn.Conv2d(4, 2, 1), nn.MaxPool2d(3, 2, 1))

    def forward(self, x):
        return self.last(F.relu(self.outer(self.inner(x)) + x))


@pytest.mark.parametrize("training", [True, False])
def test_an_optimized_model_whose_backward_passes_are_chained(training):
    model, x = Unit().to(DEVICE, torch.float64).train(training), randn(2, 4, 5, 5, dtype=torch.float64)
    ours = tritonops.optimize(copy.deepcopy(model))
    with on_kernels(None):
        actual = penalty_gradients(ours, [x], list(ours.parameters()))
    assert_all_close(actual, penalty_gradients(model, [x], list(model.parameters())))


def test_nested_transforms_and_half_precision():
    def curvature(library, x):
        def loss(x):
            return library.softmax(library.group_norm(library.max_pool1d(x, 2), 2), 1).square().sum()

        return torch.func.grad(lambda x: torch.func.grad(loss)(x).square().sum())(x)

    x, weight, along = randn(2, 4, 6, dtype=torch.float64), randn(6, dtype=torch.float16), randn(2, 4, 6).half()

    def bend(library, x, weight, along):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        (slope,) = torch.autograd.grad(library.layer_norm(x, (6,), weight), x, along, create_graph=True)
        return torch.autograd.grad(slope, (x, weight), along)

    with on_kernels(None):
        actual = curvature(tritonops, x), *bend(tritonops, x.half(), weight, along)
    assert_all_close(actual, (curvature(F, x), *bend(F, x.half().double(), weight.double(), along.double())))


THRICE = {
    "batch_norm": lambda x: tritonops.batch_norm(x, None, None, training=True, activation="silu"),
    "instance_norm": tritonops.instance_norm,
    "layer_norm": lambda x: tritonops.layer_norm(x, (3,)),
    "lp_pool": lambda x: tritonops.lp_pool(x, 3, 2, 1, padding=1),
    "global_lp_pool": lambda x: tritonops.global_lp_pool(x, 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", THRICE)
def test_a_third_derivative_that_pytorch_lacks_agrees_with_finite_differences(name):
    def slope(x):
        return torch.autograd.grad(THRICE[name](x).sin().sum(), x, create_graph=True)

    x = (randn(2, 2, 3, dtype=torch.float64).abs() + 0.5).requires_grad_()
    with on_kernels(None, sanitize=False):
        assert torch.autograd.gradgradcheck(slope, x, fast_mode=True)
