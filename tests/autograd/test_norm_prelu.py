"""A norm and PReLU, ELU or Mish as one op each way, called directly and made by the pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.fusion.support import Net, Pair, conv, fused, image
from tests.fusion.test_scaling import under_autocast
from tests.harness import DEVICE, assert_close, check, on_kernels, randn
from tritonops.offline import gates

NORMS = {
    "batch": lambda f, x, w, b, **fused: f.batch_norm(x, None, None, w, b, True, **fused),
    "group": lambda f, x, w, b, **fused: f.group_norm(x, 2, w, b, **fused),
    "instance": lambda f, x, w, b, **fused: f.instance_norm(x, None, None, w, b, **fused),
}


def pair_of(kind):
    def ours(x, w, b, slopes):
        return NORMS[kind](tritonops, x, w, b, activation="leaky_relu", negative_slope=slopes)

    return ours, lambda x, w, b, slopes: F.prelu(NORMS[kind](F, x, w, b), slopes)


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize(
    "shape, slopes, target",
    [
        ((3, 6, 5), (6,), None),
        ((2, 4, 3, 3), (), None),
        pytest.param((2, 8, 40, 41), (1,), "sm_90", marks=pytest.mark.exhaustive),
        pytest.param((2, 8, 40, 41), (8,), "sm_90", marks=pytest.mark.slow),
    ],
)
def test_values_and_gradients(kind, shape, slopes, target):
    x = randn(*shape, dtype=torch.float64, channels_last=len(shape) > 3)
    inputs = x, *(randn(*size, dtype=torch.float64) for size in (shape[1:2], shape[1:2], slopes))
    launches = check(*pair_of(kind), *inputs, target=target)
    assert not [launch.name for launch in launches if "prelu" in launch.name]
    leaves = [tensor.requires_grad_() for tensor in inputs]
    grads = [torch.autograd.grad(function(*leaves).sin().sum(), leaves) for function in pair_of(kind)]
    torch.testing.assert_close(*grads)  # on a CPU, this is the PyTorch path


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("only", range(4))
def test_one_gradient_alone_and_its_derivative(kind, only):
    inputs = [randn(*shape, dtype=torch.float64) for shape in ((2, 4, 5), (4,), (4,))] + [randn(8).double()[::2]]
    leaf = inputs[only].requires_grad_()

    def derivatives(function):
        (first,) = torch.autograd.grad(function(*inputs).sin().sum(), leaf)
        (again,) = torch.autograd.grad(function(*inputs).sin().sum(), leaf, create_graph=True)
        return first, *torch.autograd.grad(again.square().sum(), leaf)

    ours, theirs = pair_of(kind)
    with on_kernels(None):
        actual = derivatives(ours)
    torch.testing.assert_close(actual, derivatives(theirs))


def test_slopes_that_do_not_fit_are_refused_as_prelu_refuses_them():
    with pytest.raises(tritonops.ArgumentError, match="one slope or one for each channel"):
        pair_of("group")[0](randn(2, 4, 5), None, None, randn(3))
    with pytest.raises(tritonops.ArgumentError, match="must have the dtype of input"):
        pair_of("batch")[0](randn(2, 4, 5), None, None, randn(4, dtype=torch.float64))


def layers(norm, activation, residual=False):
    def forward(m, x):
        y = m.norm(m.a(x))
        return m.b(m.activation(y + x if residual else y))

    if isinstance(activation, nn.PReLU):
        nn.init.uniform_(activation.weight, -0.5, 0.5)
    return Net(forward, a=conv(), b=conv(), norm=norm, activation=activation)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build, steps",
    [
        (lambda: layers(nn.BatchNorm2d(4), nn.PReLU(4)), "conv2d+batch_norm+prelu"),
        (lambda: layers(nn.BatchNorm2d(4), nn.PReLU(), residual=True), "conv2d+batch_norm+add+prelu"),
        (lambda: layers(nn.BatchNorm2d(4), nn.PReLU(4)).eval(), "conv2d+batch_norm+prelu"),
        (lambda: layers(nn.InstanceNorm2d(4), nn.PReLU()), "instance_norm+prelu"),
        (lambda: layers(nn.InstanceNorm2d(4, track_running_stats=True), nn.PReLU()), "instance_norm+prelu"),
        (lambda: layers(nn.GroupNorm(2, 4), tritonops.nn.PReLU(4)), "group_norm+prelu"),
        (lambda: layers(nn.BatchNorm2d(4), nn.Mish(inplace=True)), "conv2d+batch_norm+mish"),
        (lambda: layers(nn.BatchNorm2d(4), nn.ELU(), residual=True), "conv2d+batch_norm+add+elu"),
        (lambda: layers(nn.GroupNorm(2, 4), nn.ELU(inplace=True)), "group_norm+elu"),
        (lambda: layers(nn.GroupNorm(2, 4), nn.ELU(0.5)), "elu"),
        (lambda: layers(nn.Identity(), nn.PReLU(4)), "conv2d+prelu"),
        (lambda: layers(nn.Identity(), nn.Mish()), "conv2d+mish"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_pass(build, steps):
    pair = Pair(build())
    pair.check(kernels=True)
    assert steps in fused(pair.model)


@pytest.mark.parametrize(("kind", "groups"), [("batch", 0), ("group", 2)])
def test_the_op_that_saved_programs_name(kind, groups):
    def ours(x, w, b, slopes):
        return torch.ops.tritonops.norm_prelu(x, w, b, None, slopes, None, groups, 1e-5, False)[0]

    check(ours, pair_of(kind)[1], randn(3, 4, 5), randn(4), randn(4), randn(4), target=None)


@pytest.mark.slow
@pytest.mark.parametrize("norm", [nn.BatchNorm2d(4), nn.InstanceNorm2d(4, affine=True)])
def test_under_autocast(norm):
    under_autocast(layers(norm, nn.PReLU(4)).to(DEVICE), image().float(), torch.bfloat16)


@pytest.mark.parametrize("name", ["elu", "mish"])
def test_two_derivatives_over_the_whole_line(name):
    far = torch.logspace(-30, 18, 500)
    exact = torch.cat([torch.linspace(-25, 25, 5000), far, -far]).double().requires_grad_()
    expected = getattr(F, name)(exact)
    (slope,) = torch.autograd.grad(expected.sum(), exact, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), exact)
    x = exact.detach().float().to(DEVICE).requires_grad_()
    with on_kernels(None):
        y = tritonops.linear(x[:, None], x.new_ones(1, 1), activation=name)[:, 0]
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), x)
    assert ((y.cpu() - expected).abs() <= 1e-6 * (exact.abs().clamp(max=1) + expected.abs())).all()
    assert_close(first, slope)
    assert_close(second[:5000], curvature[:5000])


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="compiles for a named target")
def test_the_kernels_pass_the_gates():
    x = torch.empty(2, 48, 48, 48, 32, dtype=torch.bfloat16).movedim(-1, 1).requires_grad_()
    vector, weight = torch.empty(32, requires_grad=True), x.new_empty(64, 32, 3, 3, 3)
    with tritonops.dry_run("sm_90") as launches, torch.autocast("cpu", torch.bfloat16):
        for name, slope in ("leaky_relu", vector), ("elu", 0), ("mish", 0):
            tritonops.group_norm(x, 8, vector, vector, activation=name, negative_slope=slope).backward(x.detach())
        norms = len(launches)
        for name in "elu", "mish":
            tritonops.conv(x, weight, activation=name)
    for place, launch in enumerate(launches):
        assert gates.builds(launch) and gates.no_spills(launch), launch.name
        assert place >= norms or "batch_norm" not in launch.name or gates.wide_accesses(launch), launch.name
