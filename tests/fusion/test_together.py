"""Fusions that meet at one convolution: each way to make its input, with each way to use its result."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.fusion.support import Net, Pair, conv, image
from tests.harness import on_kernels
from tritonops.autograd.blocks import by_algebra, norms
from tritonops.fusion import partition
from tritonops.fusion.passes import delegation, shuffles, upsampling


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(shuffles, "_FULL_TILE", 8)
    monkeypatch.setattr(upsampling, "_pays", lambda *_: True)
    monkeypatch.setattr(by_algebra, "pays", lambda *_: True)


def layers(function, **more):
    widths = {"a": (8, 8), "b": (8, 8), "wide": (8, 16), "after": (16, 16), "joined": (32, 8), "shuffled": (4, 8)}
    convs = {name: conv(*pair, 1) for name, pair in widths.items()}
    batch_norms = {name: nn.BatchNorm2d(width) for name, width in {"n8": 8, "n16": 16, "norm": 16, "n32": 32}.items()}
    vectors = {f"v{width}": nn.Parameter(torch.randn(width, 1, 1)) for width in (8, 16)}
    return Net(function, **convs, **batch_norms, **vectors, g8=nn.GroupNorm(2, 8), g16=nn.GroupNorm(2, 16), **more)


def excited(x, vector):
    return x * torch.sigmoid(x.mean((2, 3), keepdim=True) * vector)


def response_norm(m, x):
    z = m.a(x).relu()
    return z + m.v8 * (z * z.norm(dim=(2, 3), keepdim=True)), None


def dense(m, x):
    z = m.a(x)
    joined = torch.cat([z, m.b(m.n8(z).relu())], 1)
    return m.n16(joined).relu(), joined


def split(m, x):
    first, second = m.wide(x).chunk(2, 1)
    return torch.cat([first, second, m.b(second)], 1), None


def u_net(m, x):
    return torch.cat([F.interpolate(m.a(F.avg_pool2d(x, 2)), scale_factor=2), x], 1), None


# The channels of the convolution's input, and a function that gives that input and a value that is read after it.
BEFORE = {
    "excite": (8, lambda m, x: ((z := F.silu(m.n8(m.a(x)))) * m.b(z.mean((2, 3), keepdim=True)).sigmoid(), None)),
    "excite and skip": (8, lambda m, x: ((excited(m.n8(m.a(x)), m.v8) + x).relu(), None)),
    "response norm": (8, response_norm),
    "chain": (8, lambda m, x: (m.a(x).tanh() * m.v8 + x, None)),
    "shared chain": (8, lambda m, x: ((z := m.a(x)).sin() * m.v8, z)),
    "upsampling": (8, lambda m, x: (F.interpolate(m.a(x).relu(), scale_factor=2), None)),
    "u-net": (16, u_net),
    "dense": (16, dense),
    "split": (24, split),
    "group norm": (8, lambda m, x: (F.silu(m.g8(z := m.a(x))), z)),
    "batch norm": (8, lambda m, x: (m.n8(z := m.a(x)).relu(), z)),
    "shuffle": (4, lambda m, x: (F.pixel_shuffle(m.wide(x), 2).relu(), None)),
    "glu": (8, lambda m, x: (F.glu(m.wide(x), 1), None)),
}
AFTER = {
    "shuffle": lambda m, z: m.shuffled(F.pixel_shuffle(z, 2).relu()),
    "glu": lambda m, z: F.glu(z, 1),
    "excite": lambda m, z: excited(z, m.v16),
    "norm and excite": lambda m, z: excited(m.norm(z).relu(), m.v16),
    "norm": lambda m, z: m.after(m.norm(z).relu()),
    "conditioned": lambda m, z: m.g16(z) * (1 + m.v16),
    "shared chain": lambda m, z: m.after(z.cos() * m.v16) + z,
    "shared part": lambda m, z: m.joined(torch.cat([m.after(z.cos() * m.v16), z], 1)),
    "dense": lambda m, z: m.joined(m.n32(torch.cat([z, m.after(m.norm(z).relu())], 1)).relu()),
}


def pairs():
    """A sample of all pairs, and always those in which a shuffled convolution takes more than a tensor."""
    for before in BEFORE:
        for after in AFTER:
            is_pinned = after == "shuffle" and before in ("excite", "response norm", "shared chain")
            marks = [pytest.mark.slow, *[pytest.mark.sampled(one_in=12)] * (not is_pinned)]
            yield pytest.param(before, after, marks=marks)


@pytest.mark.parametrize("before, after", list(pairs()))
def test_in_training_and_in_inference(before, after):
    (channels, make), use = BEFORE[before], AFTER[after]

    def forward(m, x):
        y, other = make(m, x)
        y = use(m, m.middle(y))
        return y if other is None else y + other.mean(1, keepdim=True).amax((2, 3), keepdim=True)

    pair = Pair(layers(forward, middle=conv(channels, 16, 1, bias=not after.startswith("norm"))))
    pair.check(image(2, 8, 4, 4), kernels=True)
    pair.both(nn.Module.eval)
    with torch.no_grad():
        pair.check(image(2, 8, 4, 4), kernels=True)


@pytest.mark.parametrize(
    "name",
    [name if name == "excite" else pytest.param(name, marks=pytest.mark.exhaustive) for name in BEFORE],
)
def test_a_second_derivative_across_stages(name, monkeypatch):
    """Each layer ends a stage here, so what one node hands to another in backward crosses between them."""
    monkeypatch.setattr(partition, "_MOST_STAGE_BYTES", 0)
    channels, make = BEFORE[name]

    def forward(m, x):
        y, other = make(m, x)
        return m.middle(y * y.mean(1, keepdim=True)).mean() + (0 if other is None else other.sin().mean())

    pair, found = Pair(layers(forward, middle=conv(channels, 8, 1))), []
    x = image(2, 8, 4, 4).requires_grad_()
    for model in (pair.ours, pair.oracle):
        with on_kernels(None, sanitize=False, must_launch=model is pair.ours):
            (slope,) = torch.autograd.grad(loss := model(x), x, create_graph=True)
            wanted = [x, *model.parameters()]
            found.append(torch.autograd.grad(loss + 1e3 * slope.square().sum(), wanted, materialize_grads=True))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", ["n8", pytest.param("g8", marks=pytest.mark.slow)])
def test_a_gradient_of_weights_has_derivatives_where_a_stage_ends_after_a_norm(name, monkeypatch):
    monkeypatch.setattr(partition, "_MOST_STAGE_BYTES", 0)
    monkeypatch.setattr(norms, "FEWEST_PIXELS", 0)
    pair, found = Pair(layers(lambda m, x: m.b(F.silu(getattr(m, name)(z := m.a(x)))) + z)), []
    x = image(2, 8, 4, 4)
    for model in (pair.ours, pair.oracle):
        with on_kernels(None, sanitize=False, must_launch=model is pair.ours):
            (slope,) = torch.autograd.grad(loss := model(x).sum(), model.b.weight, create_graph=True)
            found.append(
                torch.autograd.grad(loss + slope.square().sum(), [*model.parameters()], materialize_grads=True)
            )
    torch.testing.assert_close(*found)


def dense_block(m, x):
    part = m.a(x + 1)
    grown = m.after(m.n16(torch.cat([x, part], 1)).relu())
    return m.joined(m.n32(torch.cat([x, part, grown], 1)).relu()), part


def test_the_caller_may_write_to_the_parts_whose_statistics_are_shared():
    pair, leaf, found = Pair(layers(dense_block)), image(2, 8, 4, 4).requires_grad_(), []
    for model in (pair.ours, pair.oracle):
        with on_kernels(None, sanitize=False, must_launch=model is pair.ours):
            y, part = model(x := leaf.clone())
            loss = (x.add_(y) * part.mul_(2)).sin().sum()
            found.append(torch.autograd.grad(loss, [leaf, model.a.weight, model.n16.weight]))
    torch.testing.assert_close(*found)


def test_halves_that_were_cut_without_gradients_pass_none_on():
    def forward(m, x):
        y = m.wide(x)
        with torch.no_grad():
            values, gates = y.chunk(2, 1)
        return values * gates.sigmoid() + m.a(x)

    Pair(layers(forward)).check(image(2, 8, 4, 4), kernels=True)


def test_a_scale_and_shift_may_follow_a_convolution_that_is_left_to_pytorch(monkeypatch):
    monkeypatch.setattr(delegation, "_LARGE", 0)
    pair = Pair(layers(lambda m, x: m.a(x) * m.v8 + m.v8))
    with on_kernels() as launches:
        pair.check(image(2, 8, 4, 4))
    assert not any(launch.name.startswith(("matmul", "conv")) for launch in launches)
