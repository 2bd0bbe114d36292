"""What a training loop may do around an eager model, it may do around an optimized one."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.fusion.support import Net, Pair, conv, image, reasons, sharing
from tests.harness import DEVICE, on_kernels

WAYS_TO_RUN = {
    "replayed": contextlib.nullcontext,
    "op by op": lambda: torch.autograd.set_detect_anomaly(True, check_nan=False),
}


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def like_eager(model, use, way=contextlib.nullcontext, dtype=torch.float64, **tolerance):
    """`use(model)` gives the same, and leaves the same gradients. Returns both models."""
    pair, found = Pair(model), []
    pair.both(lambda each: each.to(dtype))
    for each, context in (pair.ours, lambda: on_kernels(None, sanitize=False)), (pair.oracle, contextlib.nullcontext):
        torch.manual_seed(3)
        with context(), way():
            found.append((use(each), [parameter.grad for parameter in each.parameters()]))
    torch.testing.assert_close(*found, **tolerance)
    return pair.ours, pair.oracle


def parts(forward):
    tables = {"p": (2, 4, 6, 6), "q": (8, 36), "flat": (4, 36), "r": (144,), "s": (4, 1, 1), "t": (4,)}
    tables = {name: nn.Parameter(torch.randn(shape)) for name, shape in tables.items()}
    return Net(forward, a=conv(), b=conv(padding=0), n=nn.BatchNorm2d(4), **tables)


SUMMED = {
    "filter": lambda m, x: F.conv2d(x, m.a.weight + m.flat.view(4, 4, 3, 3), padding=1).relu(),
    "tables": lambda m, x: m.a(x) + (m.q.view_as(x) + m.p),
    "equal products": lambda m, x: m.a(m.q.view_as(x) * x + m.p[:] * x),
    "bias and shift": lambda m, x: m.a(x) * m.s + m.t.view(4, 1, 1),
    "residuals": lambda m, x: (m.a(x) + m.p) + m.q.view_as(x),
    "residuals of a lower rank": lambda m, x: (m.a(x[:1]) + m.flat.view(4, 6, 6)) + (m.a(x[1:]) + m.r.view(4, 6, 6)),
    "after a chain": lambda m, x: m.a(m.a((x * m.s).sin() + m.p) + m.q.view_as(x)),
    "after an interpolation": lambda m, x: (
        (F.interpolate(x[:1, :, :3, :3], (6, 6)) + m.flat.view(4, 6, 6)) + (m.a(x[1:]) + m.r.view(1, 4, 6, 6))
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_RUN)
@pytest.mark.parametrize("name", SUMMED)
def test_each_gradient_has_memory_of_its_own(name, way):
    def accumulate_and_clip(model):
        for _ in range(2):
            model(image()).square().sum().backward()
        return nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    ours, eager = like_eager(parts(SUMMED[name]), accumulate_and_clip, WAYS_TO_RUN[way])
    assert sharing([p.grad for p in ours.parameters()]) == sharing([p.grad for p in eager.parameters()]) == set()


@pytest.mark.parametrize("way", WAYS_TO_RUN)
def test_so_has_that_of_each_input(way):
    def use(model):
        inputs, grad = [image().requires_grad_() for _ in range(3)], image()
        model(*inputs).backward(grad)
        return [x.grad for x in inputs], list(sharing([grad, *(x.grad for x in inputs)]))

    like_eager(parts(lambda m, x, y, z: m.a(m.a(x).relu()) + (y + z)), use, WAYS_TO_RUN[way])


RESHAPED = {
    "squeezed cat": lambda m, x: torch.cat([m.a(x).relu(), m.a(2 * x).relu()], -2).squeeze_(0) * 2,
    "unsqueezed cat": lambda m, x: torch.cat([m.a(x).relu(), m.a(2 * x).relu()], -4).unsqueeze_(0).flatten(),
    "scale": lambda m, x: (m.a(x) * m.s).transpose_(1, 3).relu(),
    "pad and pool": lambda m, x: m.a(F.avg_pool2d(F.pad(x * 2, (1, 1, 1, 1)), 3, 1).squeeze_(0)),
    "layout": lambda m, x: m.a(m.a(x).relu()).transpose_(2, 3).transpose(2, 3).view(-1),
    "operand": lambda m, x: (m.a(x[..., :4]) * (t := m.t * 2), t.detach().clone().unsqueeze_(1).unsqueeze_(1)),
    "one of several": lambda m, x: m.a(x).chunk(2, 1)[1].clone().unsqueeze_(0).swapaxes_(0, 2),
}


@pytest.mark.parametrize("name", [*list(RESHAPED)[:2], *slow(*list(RESHAPED)[2:])])
def test_a_value_has_its_own_rank_before_a_reshape_in_place(name):
    pair = Pair(parts(RESHAPED[name]))
    for has_gradients in (False, True):
        with torch.set_grad_enabled(has_gradients):
            pair.check(image(1, 4, 6, 6), kernels=True)


KEPT_BY_US = {
    "pad": lambda m, x: m.b(F.pad(x, (1, 1, 1, 1))),
    "chain": lambda m, x: m.a(F.silu(x * 2 + 1)),
    "leaky relu": lambda m, x: F.leaky_relu(m.a(x * 2), 0.1),
    "view of relu6": lambda m, x: F.relu6(m.n(m.a(x * 2)) + x, inplace=True).flatten(2).view_as(x),
    "residual": lambda m, x: F.silu(m.n(m.a(x.relu())) + x),
    "root": lambda m, x: m.a(x.exp()).abs().sqrt() + (x - m.p) ** 2,
    "same padding": lambda m, x: F.conv2d(x, m.a.weight[..., :2, :2], padding="same"),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", [*list(KEPT_BY_US)[:3], *slow(*list(KEPT_BY_US)[3:])])
def test_an_input_and_a_result_may_be_written_to(name):
    def use(model):
        x = (leaf := image().requires_grad_()) * 1
        y = model(x)
        y += x
        x += y
        (slope,) = torch.autograd.grad(x.square().sum(), leaf, create_graph=True)
        (x.sin().sum() + slope.square().sum()).backward()
        return leaf.grad

    like_eager(parts(KEPT_BY_US[name]), use)


def test_a_result_may_be_written_to_after_its_chunks_were_read():
    def forward(m, x):
        y = m.a(x)
        z = y.chunk(2, 1)[0] + 1
        return y.mul_(2), z

    pair = Pair(parts(forward))
    pair.check(kernels=True)
    assert "Python" not in reasons(pair.model)


def test_a_copy_of_a_detached_value_has_no_history():
    Pair(parts(lambda m, x: (m.a(x), m.p.detach().clone().add_(m.q.view_as(x))))).check(kernels=True)


def test_what_pytorch_keeps_too_is_not_copied():
    model = parts(lambda m, x: (m.n(m.a(x)) + x).relu()).to(DEVICE, torch.float64)
    report = tritonops.explain(model, image().requires_grad_())
    assert not [name for name in report.left_to_pytorch if "clone" in name]


@pytest.mark.parametrize("forward", [lambda m, x: m.a(m.n(m.a(x)).relu()), lambda m, x: m.a(F.silu(m.n(x)))])
def test_a_forward_in_training_leaves_the_backward_of_one_in_evaluation_as_it_was(forward):
    pair, x = Pair(parts(forward)), image()
    with on_kernels(None, sanitize=False):
        (pair.ours.eval()(x).square().sum() + pair.ours.train()(x).square().sum()).backward()
    for training in (False, True):  # apart, since PyTorch's backward would read the statistics that have moved
        pair.oracle.train(training)(x).square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (pair.ours, pair.oracle)))


def test_so_it_does_in_our_own_module():
    ours, theirs, x = tritonops.nn.BatchNorm2d(4).to(DEVICE), nn.BatchNorm2d(4).to(DEVICE), image().float()
    with on_kernels(None):
        (ours.eval()(x).square().sum() + ours.train()(x).sin().sum()).backward()
    theirs.eval()(x).square().sum().backward(), theirs.train()(x).sin().sum().backward()
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)


def smooth():
    return nn.Sequential(conv(), nn.Tanh(), conv(), nn.BatchNorm2d(4), nn.SiLU(), conv(out=2, stride=3))


def test_parameters_may_be_frozen_between_a_forward_and_a_penalty():
    def use(model):
        score = model(x := image().requires_grad_()).square().sum()
        model[0].requires_grad_(False)
        torch.autograd.grad(score, x, create_graph=True)[0].square().sum().backward()
        return x.grad

    like_eager(smooth(), use)


def test_a_higher_derivative_keeps_the_precision_of_its_forward():
    def use(model):
        score = model(x := image().float().requires_grad_()).square().sum()
        with torch.autocast(DEVICE, torch.bfloat16):
            return torch.autograd.grad(score, x, create_graph=True)

    like_eager(smooth(), use, dtype=torch.float32, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("way", ["replayed", *slow("op by op")])
@pytest.mark.parametrize("form", ["vectorized", *slow("penalized", "hessian", "vmap")])
def test_a_batch_of_gradients(form, way):
    def use(model):
        x, functional = image(2, 4, 1, 1).requires_grad_(), torch.autograd.functional
        if form == "hessian":
            return functional.hessian(lambda x: model(x).sin().sum(), x, vectorize=True)
        if form == "vmap":
            y = model(x)
            rows = torch.vmap(lambda v: torch.autograd.grad(y, x, v, create_graph=True)[0])(image(3, 2, 2, 1, 1))
        else:
            rows = functional.jacobian(model, x, create_graph=form == "penalized", vectorize=True)
        if rows.requires_grad:
            rows.square().sum().backward()
        return rows

    like_eager(smooth(), use, WAYS_TO_RUN[way])


def derivatives(model, order):
    x = image(2, 4, 4, 4).requires_grad_()
    found = [model(x)]
    for _ in range(order - 1):
        found += torch.autograd.grad(found[-1].sin().sum(), x, create_graph=True)
    found[-1].sin().sum().backward()
    return found, x.grad


BENDING = [nn.Tanh, nn.SiLU, nn.GELU, nn.Sigmoid, nn.ELU, nn.Mish, nn.Hardswish]


@pytest.mark.parametrize("activation", [BENDING[0], *slow(*BENDING[1:])])
def test_the_fourth_derivative_of_an_activation(activation):
    model = nn.Sequential(conv(size=1), activation(), nn.AvgPool2d(2), activation())  # in an epilogue, and generated
    like_eager(model, lambda model: derivatives(model, 4))


LAYERS = {
    "local response": lambda: nn.LocalResponseNorm(3, alpha=0.5),
    "lp pool": lambda: nn.LPPool2d(2, 3, 2, ceil_mode=True),
    "frozen norm": lambda: nn.Sequential(nn.BatchNorm2d(4).eval(), nn.GELU(), conv(size=1)),
    "group norm": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.PReLU()),
    "softmax": lambda: nn.Sequential(nn.Softmax(1), nn.Linear(4, 4), nn.LogSoftmax(2)),
    "resizing": lambda: nn.Sequential(nn.Upsample(size=6, mode="bilinear"), nn.MaxPool2d(2)),
}


@pytest.mark.parametrize("name", [*itertools.islice(LAYERS, 2), *slow(*list(LAYERS)[2:])])
def test_the_third_derivative_of_a_layer(name):
    like_eager(nn.Sequential(conv(size=1), LAYERS[name]()), lambda model: derivatives(model, 3), rtol=1e-6, atol=1e-6)


TIES = {
    "clamp": lambda x, a, b: x.clamp(0, 1) + 2 * x.clamp(min=1) + 4 * x.clamp_max(0) + 8 * x.clamp(1, 1),
    "tensor bounds": lambda x, a, b: x.clamp(a, b) + 2 * x.clamp_min(a) + 4 * x.clip(max=b),
    "extremes": lambda x, a, b: torch.fmax(x, a) + 2 * torch.fmin(x, b) + 4 * torch.maximum(a, b) + torch.atan2(x, a),
    "hardswish": lambda x, a, b: (y := 6 * x - 3) * (y / 6 + 0.5).clamp(0, 1) + F.hardtanh(a) * F.relu6(b),
}


@pytest.mark.parametrize("name", TIES)
def test_gradients_at_ties_are_those_of_the_installed_pytorch(name):
    grid = torch.cartesian_prod(*[torch.arange(-1.0, 3.0, dtype=torch.float64, device=DEVICE)] * 3)
    Pair(Net(lambda m, *operands: TIES[name](*operands))).check(*grid.T.contiguous(), kernels=True)
