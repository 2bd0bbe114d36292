"""Snake, an activation that is only a formula with a parameter for each channel, in every op that fuses one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.fusion.support import WAYS, Net, Pair, conv, fused, image
from tests.fusion.test_scaling import under_autocast
from tests.harness import DEVICE, assert_close, check, on_kernels, randn
from tests.kernels.conv_cases import planned_as_large


def snake(x, alpha):
    return x + torch.sin(alpha * x) ** 2 / alpha


def frozen(x):
    return x.new_full((4,), 0.1), x.new_full((4,), 2.0)


# Of x, a filter, a vector and the keywords of an activation. `f` is tritonops or PyTorch.
OPS = {
    "conv": lambda f, x, w, b, **fused: getattr(f, "conv", F.conv2d)(x, w, b, padding=1, **fused),
    "linear": lambda f, x, w, b, **fused: f.linear(x.movedim(1, -1), w[..., 0, 0], b, **fused).movedim(-1, 1),
    "batch norm": lambda f, x, w, b, **fused: f.batch_norm(x, None, None, w[0, :, 0, 0], b, True, **fused),
    "frozen norm": lambda f, x, w, b, **fused: f.batch_norm(x, *frozen(x), w[0, :, 0, 0], b, **fused),
    "group norm": lambda f, x, w, b, **fused: f.group_norm(x, 2, w[0, :, 0, 0], b, **fused),
    "instance norm": lambda f, x, w, b, **fused: f.instance_norm(x, None, None, w[0, :, 0, 0], b, **fused),
}


def ours_and_theirs(name):
    def ours(x, w, b, alpha):
        return OPS[name](tritonops, x, w, b, activation="snake", negative_slope=alpha)

    def theirs(x, w, b, alpha):
        return snake(OPS[name](F, x, w, b), alpha.reshape(-1, 1, 1) if torch.is_tensor(alpha) else alpha)

    return ours, theirs


def operands(alpha_shape=(4,), dtype=torch.float64):
    x, weight, bias, alpha = (randn(*shape, dtype=dtype) for shape in ((2, 4, 3, 5), (4, 4, 3, 3), (4,), alpha_shape))
    return x, weight / 4, bias, alpha.abs() + 0.5


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("alpha", [(4,), (1, 4, 1, 1), (), 1.5], ids=str)
def test_values_and_gradients(name, alpha):
    inputs = (*operands(dtype=torch.float32)[:3], alpha) if alpha == 1.5 else operands(alpha, torch.float32)
    launches = check(*ours_and_theirs(name), *inputs, target=None)
    assert not [launch.name for launch in launches if "snake" in launch.name or "activate" in launch.name]


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("kernels", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_second_derivatives(name, kernels):
    leaves = [tensor.requires_grad_() for tensor in operands()]

    def derivatives(function):
        first = torch.autograd.grad(function(*leaves).sin().sum(), leaves, create_graph=True)
        return *first, *torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    ours, theirs = ours_and_theirs(name)
    with on_kernels(None, sanitize=False) if kernels else torch.enable_grad():
        actual = derivatives(ours)
    torch.testing.assert_close(actual, derivatives(theirs))


@pytest.mark.parametrize("name", ["conv", "batch norm", "group norm"])
def test_a_parameter_that_does_not_fit_is_refused(name):
    x, weight, bias, alpha = operands()
    for wrong, message in (
        (alpha[:3], "one for each channel"),
        (alpha.view(2, 2), "each channel"),
        (alpha.int(), "dtype"),
    ):
        with pytest.raises(tritonops.ArgumentError, match=message):
            ours_and_theirs(name)[0](x, weight, bias, wrong)
    with pytest.raises(TypeError, match="negative_slope must be a Python number"):
        OPS[name](tritonops, x, weight, bias, activation="silu", negative_slope=alpha)


class Snake(nn.Module):
    def __init__(self, *shape, formula=snake):
        super().__init__()
        self.alpha, self.formula = nn.Parameter(torch.rand(shape or (1, 4, 1, 1)) + 0.5), formula

    def forward(self, x):
        return self.formula(x, self.alpha)


def between_convolutions(norm=None, activation=None, residual=False):
    def forward(m, x):
        y = m.norm(m.a(x))
        return m.b(m.activation(y + x if residual else y))

    return Net(forward, a=conv(), b=conv(), norm=norm or nn.Identity(), activation=activation or Snake())


def reordered(x, alpha):
    return alpha.reciprocal() * (x * alpha).sin().pow(2) + x


MODELS = {
    "conv2d+snake": between_convolutions,
    "conv2d+add+snake": lambda: between_convolutions(activation=Snake(4, 1, 1, formula=reordered), residual=True),
    "conv2d+batch_norm+snake": lambda: between_convolutions(nn.BatchNorm2d(4), Snake(1)),
    "conv2d+batch_norm+add+snake": lambda: between_convolutions(nn.BatchNorm2d(4), residual=True),
    "group_norm+snake": lambda: between_convolutions(nn.GroupNorm(2, 4)),
    "instance_norm+snake": lambda: between_convolutions(nn.InstanceNorm2d(4)),
    "conv2d+batch_norm+relu+snake": lambda: between_convolutions(  # along the width, so it is part of a chain
        nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()), Snake(6)
    ),
}


@pytest.mark.parametrize(
    "steps", [next(iter(MODELS)), *(pytest.param(s, marks=pytest.mark.slow) for s in [*MODELS][1:])]
)
def test_the_pass_finds_it(steps):
    pair = Pair(MODELS[steps]())
    assert steps in fused(pair.model)
    pair.check(kernels=True)
    pair.both(nn.Module.eval)
    pair.check(kernels=True)
    with torch.no_grad():
        pair.check(kernels=True)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("norm", [None, nn.BatchNorm2d(4)], ids=["bias", "norm"])
def test_a_step_has_the_launches_of_silu_but_for_a_sum(norm, way):
    def launches(activation):
        pair = Pair(between_convolutions(copy.deepcopy(norm), activation), WAYS[way])
        steps = [pair.check(kernels=True) for _ in range(3)]  # the later ones are replayed
        return [launch.name for launch in steps[-1] if "sums" not in launch.name]

    assert launches(Snake()) == launches(nn.SiLU())


@pytest.mark.slow
def test_only_its_parameter_trains():
    pair = Pair(between_convolutions(nn.BatchNorm2d(4)).requires_grad_(False))
    pair.both(lambda model: [each.requires_grad_(name.endswith("alpha")) for name, each in model.named_parameters()])
    for mode in (nn.Module.train, nn.Module.eval):
        pair.both(mode)
        x, alphas = image(), [model.activation.alpha for model in (pair.model, pair.oracle)]
        with on_kernels(None):
            actual = torch.autograd.grad(pair.ours(x).square().sum(), alphas[0])
        torch.testing.assert_close(actual, torch.autograd.grad(pair.oracle(x).square().sum(), alphas[1]))


@pytest.mark.slow
def test_under_autocast_it_is_stored_narrow_for_a_convolution():
    model, x = between_convolutions().to(DEVICE), image().float()
    under_autocast(model, x, torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert "conv2d+snake" in fused(model, x)
        assert "conv2d+snake" not in fused(nn.Sequential(model.a, model.activation), x)  # float32, as in PyTorch


@pytest.mark.slow
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize(("kernel", "groups"), [(3, 1), (1, 1), (3, 72)])
def test_on_the_tiles_of_a_large_layer(kernel, groups, norm):
    layers = [conv(72, size=kernel, groups=groups) for _ in range(2)]
    model = nn.Sequential(layers[0], nn.BatchNorm2d(72) if norm else nn.Identity(), Snake(72, 1, 1), layers[1])
    model, x = (
        model.to(DEVICE, torch.float16, memory_format=torch.channels_last),
        randn(2, 72, 9, 11, channels_last=True),
    )
    exact = copy.deepcopy(model).double()
    with planned_as_large(), on_kernels():
        y = tritonops.optimize(model)(x.half())
        actual = torch.autograd.grad(y, (model[2].alpha, model[0].weight), x.half())
    expected = exact(x.half().double())
    grads = torch.autograd.grad(expected, (exact[2].alpha, exact[0].weight), x.half().double())
    for pair in zip((y, *actual), (expected, *grads), strict=True):
        assert_close(*pair)


@pytest.mark.slow
def test_a_program_keeps_the_parameter_through_export_and_the_pass():
    class Layer(Snake):
        def forward(self, x):
            return tritonops.conv(x, x.new_ones(4, 4, 1, 1), activation="snake", negative_slope=self.alpha)

    model, x = Layer(4).to(DEVICE, torch.float64), image()
    expected = snake(x.sum(1, keepdim=True), model.alpha.view(4, 1, 1))
    for made in torch.export.export(model, (x,)).module(), WAYS["backend"](model), tritonops.optimize(model):
        assert_close(made(x), expected)
