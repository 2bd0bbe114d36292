"""Nearest upsampling before a convolution, and pixel shuffle after one."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.fusion.support import Net, Pair, compiled, conv, fused, image, step
from tests.harness import DEVICE, check, on_kernels, randn
from tritonops.autograd.convolution.upsampled import spread_filter
from tritonops.fusion.passes import upsampling


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def at_any_size():
    with mock.patch.object(upsampling, "_pays", return_value=True):
        yield


def names(launches):
    return " ".join(launch.name for launch in launches)


@pytest.mark.parametrize(
    "taps, factors", [((3, 3), (2, 2)), slow((5,), (3,)), slow((1, 2), (2, 1)), slow((3, 1, 3), (1, 2, 2))]
)
def test_the_spread_filter_upsamples(taps, factors):
    rank, padding = len(taps), [size - 1 for size in taps]
    x = randn(1, 20, *[3] * rank, dtype=torch.float64)

    def ours(weight):
        return getattr(F, f"conv_transpose{rank}d")(x, spread_filter(weight, factors), None, factors, padding)

    def oracle(weight):
        return getattr(F, f"conv{rank}d")(F.interpolate(x.cpu(), scale_factor=factors), weight)

    weight = randn(17, 20, *taps, dtype=torch.float64)
    assert names(check(ours, oracle, weight)) == "spread_filter_kernel spread_filter_kernel"
    torch.testing.assert_close(ours(weight).cpu(), oracle(weight.cpu()))  # on a CPU, by the reference


def up(x, factor=2, mode="nearest"):
    return F.interpolate(x, scale_factor=factor, mode=mode)


def layers(function):
    convs = {"a": conv(8), "b": conv(8), "wide": conv(16, 8), "wider": conv(24, 8, 1), "down": conv(8, stride=2)}
    convs |= {"valid": conv(8, padding=0), "even": conv(8, size=4, padding="same"), "dilated": conv(8, dilation=2)}
    return Net(function, **convs, n=nn.BatchNorm2d(8), mirrored=conv(8, padding_mode="reflect"))


def written_after(m, x):
    y = m.a(x)
    z = m.b(up(y))
    y[:, 0] = 0
    return z, y


UPSAMPLED = {
    "block": lambda m, x: m.b(m.n(m.a(up(m.b(x).relu()))).relu()),
    "u-net": lambda m, x: m.a(m.n(m.wide(torch.cat([up(m.down(x)), x], 1))).relu()),
    "skips first": lambda m, x: F.gelu(m.wider(torch.cat([x, m.a(x), up(m.down(x))], 1))),
    "by size": lambda m, x: m.valid(F.interpolate(x, (3 * x.shape[2], x.shape[3]), mode="nearest-exact")),
    "padded": lambda m, x: m.valid(F.pad(up(x), (0, 2, 1, 0))) * 2,
    "even": lambda m, x: m.even(up(x, 4)),
}
LEFT = {
    "fraction": lambda m, x: m.a(up(x, 2.5)),
    "bilinear": lambda m, x: m.a(up(x, mode="bilinear")),
    "read twice": lambda m, x: m.a(y := up(x)) + y,
    "strided": lambda m, x: m.down(up(x)),
    "dilated": lambda m, x: m.dilated(up(x)),
    "mirrored": lambda m, x: m.mirrored(up(x)),
    "in the middle": lambda m, x: m.wider(torch.cat([x, up(m.down(x)), x], 1)),
    "written after": written_after,
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", [name if name == "u-net" else slow(name) for name in UPSAMPLED])
def test_an_upsampled_map_is_never_stored(name, at_any_size):
    pair, x = Pair(layers(UPSAMPLED[name])), image(2, 8, 4, 4)
    assert "interpolate" not in names(pair.check(x, kernels=True))
    pair.both(nn.Module.eval)
    if name in ("block", "u-net"):
        assert "interpolate" not in names(pair.check(x, kernels=True))
    with torch.no_grad():
        launched = names(pair.check(x, kernels=True))
    assert "interpolate" not in launched and "batch_norm" not in launched


@pytest.mark.slow
@pytest.mark.parametrize("name", LEFT)
def test_other_interpolations_are_left(name, at_any_size):
    assert "spread" not in names(Pair(layers(LEFT[name])).check(image(2, 8, 4, 4), kernels=True))


@pytest.mark.slow
@pytest.mark.parametrize("size, steps", [(2, "conv2d"), (64, "interpolate+conv2d")])
def test_a_small_map_does_not_repay_the_larger_filter(size, steps):
    assert fused(Net(lambda m, x: m.a(up(x)), a=conv(256)), torch.empty(1, 256, size, size))[-1] == steps


def shuffling(function):
    convs = {"a": conv(4, 128), "third": conv(4, 216, 1, bias=False), "last": conv(32, 4), "narrow": conv(4, 16)}
    return Net(function, **convs, b=conv(4), one=nn.PReLU(), each=nn.PReLU(32), n=nn.BatchNorm2d(32), end=conv(24, 4))


STORED = {
    "leaky": lambda m, x: m.last(F.leaky_relu(F.pixel_shuffle(m.a(m.b(x).relu()), 2), 0.2, inplace=True)),
    "prelu": lambda m, x: m.last(m.one(F.pixel_shuffle(m.a(x), 2))),
    "slopes": lambda m, x: m.last(m.each(F.pixel_shuffle(m.a(x), 2))),
    "gelu first": lambda m, x: m.last(F.pixel_shuffle(F.gelu(m.a(x)), 2)),
    "norm and skip": lambda m, x: m.last(m.n(F.pixel_shuffle(m.a(y := m.b(x)), 2)).relu()).mean() * y,
    "by three": lambda m, x: m.end(F.pixel_shuffle(m.third(x), 3).tanh()),
}
COPIED = {
    "narrow": lambda m, x: m.b(F.pixel_shuffle(m.narrow(x), 2).relu()),
    "unshuffled": lambda m, x: m.b(F.pixel_unshuffle(m.b(x), 2)[:, 4:8]),
    "returned": lambda m, x: F.pixel_shuffle(m.a(x), 2).relu(),
}


@pytest.mark.parametrize("name", [name if name == "leaky" else slow(name) for name in STORED | COPIED])
def test_pixel_shuffle(name):
    pair, x = Pair(shuffling((STORED | COPIED)[name])), image(2, 4, 4, 2)
    launched = names(pair.check(x, kernels=True))
    report = tritonops.explain(pair.model, x)
    assert any({"conv2d", "pixel_shuffle"} <= set(entry.steps) for entry in report.fused) == (name in STORED)
    assert any("shuffle" in kernel for kernel in report.left_to_pytorch) == (name == "returned")
    assert name != "leaky" or launched.count("epilogue_backward") <= 1  # for the gradient that comes in
    with torch.no_grad():
        pair.check(x, kernels=True)


BOTH = [(layers, UPSAMPLED["u-net"], 8), (shuffling, STORED["prelu"], 4), (shuffling, STORED["gelu first"], 4)]


@pytest.mark.slow
@pytest.mark.parametrize("build, function, channels", BOTH)
def test_other_sizes_and_second_derivatives(build, function, channels, at_any_size):
    pair, found = Pair(build(function), compiled), []
    for shape in ((2, channels, 4, 4), (3, channels, 6, 2)):
        pair.check(image(*shape), kernels=True)
    x = image(2, channels, 4, 4).requires_grad_()
    for model, function in ((pair.model, tritonops.optimize(pair.model)), (pair.oracle, pair.oracle)):
        with on_kernels(None, must_launch=model is pair.model):
            (slope,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
            found.append(torch.autograd.grad(slope.square().sum(), [x, *model.parameters()], materialize_grads=True))
    torch.testing.assert_close(*found)


@pytest.mark.exhaustive
@pytest.mark.parametrize("build, function, channels", BOTH[:2])
def test_under_autocast_on_the_plans_of_a_gpu(build, function, channels, at_any_size):
    pair, x = Pair(build(function)), image(2, channels, 4, 4)
    model, exact = copy.deepcopy(pair.model).float(), step(pair.oracle, pair.oracle, [x], {})[0]
    with torch.autocast(DEVICE, torch.float16), on_kernels():
        found = step(tritonops.optimize(model), model, [x.float()], {})[0]
    for ours, theirs in zip(*([*each["results"], *each["gradients"].values()] for each in (found, exact)), strict=True):
        assert theirs is None or (ours - theirs).abs().median() <= 0.01 * (1 + theirs.abs().mean())


@pytest.mark.slow
@torch.no_grad()
def test_an_infinity_spoils_the_results_that_it_spoils_in_pytorch(at_any_size):
    pair, x = Pair(layers(lambda m, x: m.a(up(x)))), image(2, 8, 4, 4)
    x[0, 0, 1, 2], x[1, 3, 3, 3] = torch.inf, -torch.inf
    with on_kernels(None, sanitize=False) as launches:
        actual, expected = pair.ours(x), pair.oracle(x)
    assert "spread_filter" in names(launches) and torch.equal(actual.isfinite(), expected.isfinite())
    torch.testing.assert_close(actual[expected.isfinite()], expected[expected.isfinite()])
