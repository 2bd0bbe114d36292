"""A norm between two convolutions takes one pass in backward, with the skip gradient and the bias's sum."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.fusion.support import WAYS, Net, Pair, conv, fused, image, step
from tests.harness import DEVICE, assert_close, on_kernels
from tritonops.fusion.counting import count_step, scratch_copy

NORMS = {
    "group": lambda channels: nn.GroupNorm(2, channels),
    "instance": lambda channels: nn.InstanceNorm2d(channels, affine=True),
    "bare instance": nn.InstanceNorm2d,
    "batch": nn.BatchNorm2d,
}


def residual_block(m, x):
    x = m.first(x)
    return m.last(m.activation(m.norm(x))) + x.contiguous()


def network(norm, forward=residual_block, activation=nn.SiLU, channels=4, size=3):
    layers = {"first": conv(channels), "last": conv(channels, size=size), "norm": NORMS[norm](channels)}
    for parameter in layers["norm"].parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return Net(forward, activation=activation(), **layers)


def counts(launches):
    return collections.Counter(launch.name.removesuffix("_kernel") for launch in launches)


@pytest.mark.parametrize("norm", ["group", *(pytest.param(name, marks=pytest.mark.slow) for name in list(NORMS)[1:])])
def test_a_pre_activation_block(norm):
    pair = Pair(network(norm))
    launches = pair.check(image(2, 4, 16, 17), kernels=True)
    *others, last = [launch._plan.variant for launch in launches if "norm_backward" in launch.name]
    assert "skip" in last and "SUM" not in last and not others
    pair.check(image(3, 4, 5, 4), kernels=True)
    pair.check(image(1, 4, 16, 16), kernels=True)
    pair.check()


def two_heads(m, x):
    x = m.first(x)
    return m.last(m.activation(m.norm(x))), x.sin()


def two_norms(m, x):
    x = m.first(x)
    return m.last(m.activation(m.norm(x))) + m.last(F.group_norm(x, 1)) + x


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "norm, forward, change",
    [
        ("group", two_heads, None),
        ("group", two_norms, None),
        ("group", residual_block, lambda m: setattr(m.last, "padding_mode", "reflect")),
        ("group", residual_block, lambda m: setattr(m, "activation", nn.PReLU(4))),
        ("instance", residual_block, lambda m: m.norm.requires_grad_(False)),
        ("group", lambda m, x: residual_block(m, x.detach()), lambda m: m.first.requires_grad_(False)),
        ("group", lambda m, x: residual_block(m, x.detach()), lambda m: m.first.weight.requires_grad_(False)),
        ("batch", residual_block, nn.Module.eval),
        ("batch", lambda m, x: torch.cat([x := x.sin(), m.last(m.norm(x).relu())], 1), None),
    ],
)
@pytest.mark.sampled(one_in=2)
def test_other_neighbours(norm, forward, change, way):
    model = network(norm, forward)
    (change or id)(model)
    Pair(model, WAYS[way]).check(image(2, 4, 16, 16), kernels=True)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["group", "batch"])
def test_second_derivatives_and_a_backward_in_another_mode(norm):
    pair, x, found = Pair(network(norm)), image(2, 4, 16, 16).requires_grad_(), []
    for run, model in (pair.ours, pair.model), (pair.oracle, pair.oracle):
        leaves = [x, *model.parameters()]
        with on_kernels(None, sanitize=False, must_launch=run is pair.ours):
            y = run(x)
            first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
            second = torch.autograd.grad(sum(each.square().sum() for each in first), leaves, retain_graph=True)
        found.append((second, torch.autograd.grad(y.sin().sum(), leaves)))
    torch.testing.assert_close(*found, rtol=1e-7, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("norm, size", [("group", 1), ("instance", 3), ("batch", 3)])
@pytest.mark.sampled(one_in=3)
def test_in_half_precision_on_the_plans_of_a_gpu(norm, size):
    model = network(norm, channels=64, size=size).to(DEVICE, torch.float16)
    exact, x = copy.deepcopy(model).double(), image(2, 64, 18, 18).half().contiguous(memory_format=torch.channels_last)
    expected, _ = step(exact, exact, [x.double()], {})
    with on_kernels() as launches:
        actual, _ = step(tritonops.optimize(model), model, [x], {})
    for name, gradient in actual["gradients"].items():
        assert_close(gradient, expected["gradients"][name], name)
    assert_close(actual["gradients of inputs"][0], expected["gradients of inputs"][0])
    assert counts(launches)["batch_norm_backward"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("then", [lambda y: y, torch.relu_])
def test_a_float32_skip_connection_that_is_added_in_place(then):
    def forward(m, x):
        y = m.last(m.activation(m.norm(x)))
        y += x
        return then(y)

    model, x = network("group", forward, channels=8).to(DEVICE), image(2, 8, 6, 6).float()
    eager = copy.deepcopy(model)
    with torch.autocast(DEVICE, torch.float16):
        expected, forms = step(eager, eager, [x], {})
        with on_kernels(None):
            actual, our_forms = step(tritonops.optimize(model), model, [x], {})
        assert "conv2d+add" in " ".join(fused(model, x))
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=2e-2)
    assert our_forms == forms


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["group", "instance", "batch"])
def test_no_other_pass_is_left_in_backward(norm):
    model = network(
        norm, lambda m, x: m.stem(residual_block(m, x)).contiguous(memory_format=torch.channels_last), channels=64
    )
    model.stem = conv(64, bias=False)
    x = torch.empty(4, 64, 128, 128, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    _, backward = count_step(tritonops.optimize(scratch_copy(model.bfloat16())), (x,), {}, True)
    passes = [
        each.name
        for each in backward
        if each.bytes >= x.nbytes
        and "conv" not in each.name
        and "split_k" not in each.name
        and "paired" not in each.name
    ]
    assert passes == ["batch_norm_backward_kernel"]
