"""A 1×1 convolution and its batch norm by algebra, which these tests force on at sizes where it would not pay."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import stochastic_depth

import tritonops
from tests.fusion.support import Net, Pair, conv, image
from tests.harness import DEVICE, on_kernels
from tritonops.autograd.blocks import by_algebra

STATS = "algebra_stats_kernel"


@pytest.fixture
def forced():
    with mock.patch.object(by_algebra, "pays", return_value=True):
        yield


def pixels(*shape, dtype=torch.float64):
    return image(*shape).to(dtype).contiguous(memory_format=torch.channels_last)


def widening(inputs=8, outputs=24, **norm):
    return nn.Sequential(conv(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs, **norm))


def layers(function, width=8, **norm):
    first = nn.Sequential(conv(width, bias=False), nn.BatchNorm2d(width), nn.ReLU())
    wide = {name: widening(width, 3 * width, **norm) for name in ("wide", "shortcut")}
    return Net(
        function,
        first=first,
        **wide,
        last=conv(3 * width, width, 1),
        other=nn.Sequential(conv(width, 3 * width), nn.BatchNorm2d(3 * width, eps=0.1)),
        slopes=nn.PReLU(3 * width),
    )


def bottleneck(m, x):
    return m.last((m.wide(m.first(x)) + m.shortcut(x)).relu())


FORMS = {
    "bottleneck": bottleneck,
    "other shortcut": lambda m, x: m.last((m.wide(m.first(x)) + m.other(x)).relu()),
    "drop path": lambda m, x: m.last((stochastic_depth(m.wide(m.first(x)), 0.4, "row") + x.repeat(1, 3, 1, 1)).relu()),
    "expansion": lambda m, x: m.last(F.silu(m.wide(x))),
    "result": lambda m, x: m.wide(m.first(x)),
    "written to": lambda m, x: m.wide(x).transpose(2, 3).mul_(2),
    "activated result": lambda m, x: F.relu6(m.wide(x) + x.repeat(1, 3, 1, 1)),
    "shared input": lambda m, x: m.last(m.slopes(m.wide(y := m.first(x)))) + y,
    "two heads": lambda m, x: (m.wide(y := m.first(x)).relu(), y.sum()),
}


def count(launches, name=STATS):
    return sum(launch.name == name for launch in launches)


@pytest.mark.parametrize("name", ["bottleneck", *(pytest.param(name, marks=pytest.mark.slow) for name in [*FORMS][1:])])
def test_values_gradients_and_running_statistics(name, forced):
    pair = Pair(layers(FORMS[name]))
    for _ in range(2):  # the second call is replayed
        launches = pair.check(pixels(3, 8, 5, 4), kernels=True)
        assert count(launches) == 1 + (name == "bottleneck")
    assert count(launches, "batch_norm_kernel") == (name not in ("expansion", "written to", "activated result"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "sizes"),
    [
        (lambda m, y: F.silu(F.group_norm(y, 2, m.first[1].weight, m.first[1].bias)), (16, 17)),
        (lambda m, y: (y * m.first[1].weight[:, None, None]).sin() + y, (3, 3)),
    ],
    ids=["group norm", "chain"],
)
def test_its_dgrad_begins_the_backward_of_any_producer(before, sizes, forced):
    pair = Pair(layers(lambda m, x: m.last(F.silu(m.wide(before(m, m.first[0](x))))).contiguous()))
    launches = pair.check(pixels(2, 8, *sizes), kernels=True)
    (dgrad,) = [launch for launch in launches if "more K" in launch._plan.variant]
    assert count(launches) == 1 and dgrad._plan.arguments["epilogue"].REDUCES


@pytest.mark.slow
@pytest.mark.parametrize("norm", [{"affine": False}, {"track_running_stats": False}, {"momentum": 0.7, "eps": 0.1}])
def test_other_norms(norm, forced):
    assert count(Pair(layers(bottleneck, **norm)).check(pixels(2, 8, 3, 3), kernels=True)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("trained", ["wide.0.weight", "wide.1.weight", "wide.1.bias", "first.0.weight"])
def test_with_all_else_frozen(trained, forced):
    pair, x = Pair(layers(FORMS["shared input"])), pixels(2, 8, 3, 3)
    pair.both(lambda model: [each.requires_grad_(name == trained) for name, each in model.named_parameters()])
    with on_kernels(None) as launches:
        actual = torch.autograd.grad(pair.ours(x).square().sum(), pair.model.get_parameter(trained))
    expected = torch.autograd.grad(pair.oracle(x).square().sum(), pair.oracle.get_parameter(trained))
    torch.testing.assert_close(actual, expected)
    assert count(launches)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bottleneck", "other shortcut", "expansion", "shared input"])
def test_second_derivatives(name, forced):
    pair, x = Pair(layers(FORMS[name])), pixels(2, 8, 2, 2).requires_grad_()

    def derivatives(function, model):
        leaves = [x, *model.parameters()]
        first = torch.autograd.grad(function(x).sin().sum(), leaves, create_graph=True, materialize_grads=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), leaves, materialize_grads=True)

    with on_kernels(None, sanitize=False) as launches:
        actual = derivatives(pair.ours, pair.model)
    torch.testing.assert_close(actual, derivatives(pair.oracle, pair.oracle))
    assert count(launches)


def large_mean(model, x):
    x += 60


def mean_that_the_filters_cancel(model, x):
    model.wide[0].weight.data -= model.wide[0].weight.mean(1, keepdim=True)
    x += 60


def dead_channels(model, x):
    x[:, :3], x[:, 3], model.wide[0].weight.data[:4] = 0, 5, 0


def zero_gamma(model, x):
    model.wide[1].weight.data[::2] = 0


@pytest.mark.slow
@pytest.mark.parametrize("width", [24, pytest.param(136, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "change", [lambda *_: None, large_mean, mean_that_the_filters_cancel, dead_channels, zero_gamma]
)
def test_bfloat16_is_as_accurate_as_the_usual_way(change, width):
    """Both run on an H100's plans, against float64. The gradient has a mean, as one behind a ReLU does."""
    model = layers(lambda m, x: m.last(F.leaky_relu(m.wide(x), 0.9)), width).to(DEVICE)
    x = pixels(4, width, 17, 17, dtype=torch.float32)
    change(model, x)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    x, grad = x.bfloat16(), (pixels(4, width, 17, 17) + 1).bfloat16()

    def results(model, x, wrap=tritonops.optimize):
        y = wrap(model)(x := x.detach().requires_grad_())
        return y, *torch.autograd.grad(y, [x, *model.wide.parameters()], grad.to(y.dtype)), *model.wide[1].buffers()

    expected, errors = results(copy.deepcopy(model).double(), x.double(), lambda model: model), {}
    for is_forced in (False, True):
        pays = mock.patch.object(by_algebra, "pays", return_value=is_forced)
        with pays, torch.autocast(DEVICE, torch.bfloat16), on_kernels() as launches:
            actual = results(copy.deepcopy(model), x)
        assert count(launches) == is_forced
        errors[is_forced] = [(a - e).double().norm() / e.double().norm() for a, e in zip(actual, expected, strict=True)]
    print(*[f"{usual:.1e} {ours:.1e}" for usual, ours in zip(errors[False], errors[True], strict=True)], sep=" | ")
    assert all(ours <= 1.5 * usual + 1e-4 for usual, ours in zip(errors[False], errors[True], strict=True))


def resnet(block, widths):
    """Each stage halves the map. Shortcuts are ResNet-D's, since a convolution with a stride never runs by algebra."""
    stack, inputs = [conv(3, 8, bias=False), nn.BatchNorm2d(8), nn.ReLU()], 8
    for width in widths:
        stride = 1 if inputs in (8 * (width == 8), width * block.expansion) else 2
        outputs = width * block.expansion
        shortcut = nn.Sequential(*[nn.AvgPool2d(2)] * (stride - 1), *widening(inputs, outputs))
        stack.append(block(inputs, width, stride, None if inputs == outputs else shortcut))
        inputs = outputs
    return nn.Sequential(*stack, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 4))


NETWORKS = {  # and how many of their layers run by algebra
    "ResNet-18": (BasicBlock, [8, 8, 16, 16, 24, 24, 32, 32], 3),
    "bottleneck": (Bottleneck, [8, 16, 16], 8),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NETWORKS)
def test_a_hundred_steps_follow_eagers_loss_curve(name, forced):
    """In float64, where rounding is too slight to make two right curves part."""
    (block, widths, layers), size = NETWORKS[name], 16
    pair, labels = Pair(resnet(block, widths)), torch.arange(8, device=DEVICE) % 4
    patterns = torch.eye(4, 3).to(image())[labels, :, None, None]  # each class has a tint
    batches = [0.3 * patterns + image(8, 3, size, size) for _ in range(100)]

    def losses(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
        for x in batches:
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), labels)).backward()
            optimizer.step()
            yield loss.item()

    expected = list(losses(pair.oracle))
    with on_kernels(None, sanitize=False) as launches:
        actual = list(losses(pair.ours))
    assert count(launches) == 100 * layers and sum(expected[-10:]) < 0.7 * sum(expected[:10])
    assert actual == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(pair.model.state_dict(), pair.oracle.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(DEVICE == "cuda", reason="a dry run plans CPU tensors")
@pytest.mark.parametrize(
    ("shape", "outputs", "dtype", "pays"),
    [
        ((64, 64, 56, 56), 256, torch.bfloat16, True),
        ((64, 128, 56, 56), 64, torch.bfloat16, False),
        ((4, 64, 14, 14), 256, torch.bfloat16, False),
        ((64, 64, 56, 56), 256, torch.float16, False),
    ],
)
def test_it_is_taken_only_for_large_widening_layers(shape, outputs, dtype, pays):
    model = nn.Sequential(widening(shape[1], outputs), nn.SiLU(), conv(outputs, 8, 1))
    with tritonops.dry_run("sm_90", compile=False) as launches, torch.autocast("cpu", dtype):
        tritonops.optimize(model)(torch.empty(shape, dtype=dtype, memory_format=torch.channels_last))
    assert count(launches) == pays
