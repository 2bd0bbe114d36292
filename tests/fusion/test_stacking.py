"""In inference, a 1×1 convolution runs in one kernel with its shortcut's and the next block's."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.convnext import CNBlock, LayerNorm2d
from torchvision.models.resnet import Bottleneck

import tritonops
from tests.fusion.support import WAYS, Net, Pair, conv, image, prepared
from tests.harness import DEVICE, assert_close, on_kernels
from tritonops.autograd.blocks import stacked
from tritonops.offline import gates
from tritonops.offline.cuda_autocast import cuda_autocast

KERNEL = "stacked_matmul_kernel"


@pytest.fixture
def forced():
    with mock.patch.multiple(stacked, pays=lambda *_: True, is_suited=lambda _: True):
        yield


def variants(launches):
    return [launch._plan.variant for launch in launches if launch.name == KERNEL]


def bottlenecks(width=8):
    def block(inputs, planes, stride):
        shortcut = nn.Sequential(conv(inputs, 4 * planes, 1, stride=stride, bias=False), nn.BatchNorm2d(4 * planes))
        return Bottleneck(inputs, planes, stride, shortcut if inputs != 4 * planes else None)

    return nn.Sequential(
        block(width, width, 1), block(4 * width, width, 1), block(4 * width, 2 * width, 2), conv(8 * width, 8)
    )


def convnext(width=24):
    return nn.Sequential(CNBlock(width, 0.5, 0.0), conv(width, 8))


def layers(function):
    return Net(function, up=conv(8, 40, 1), side=conv(8, 40, 1), down=conv(40, 8, 1), last=conv(8), wide=conv(40, 8))


def written_between(m, x):
    y = m.up(x).relu()
    x.mul_(2)
    return m.last(m.down(y) + x)


def normalized(x, shape=(8,)):
    return F.layer_norm(x.permute(0, 2, 3, 1), shape).permute(0, 3, 1, 2)


def mlp(m, x):
    return m.last(m.down(m.up(x).relu()))


def written_after_the_norm(m, x):
    y = normalized(x)
    x.relu_()
    return mlp(m, y)


def gated(m, x):
    z = m.a(x).relu()
    return m.last(m.d(m.c(z * z.amax((2, 3), keepdim=True) + z).relu()))


BOTTLENECKS = ["first+shortcut+second, stored", "first+second, stored", "first+shortcut, stored"]
MODELS = {
    "bottlenecks": (bottlenecks, 8, BOTTLENECKS),
    "convnext": (convnext, 24, ["norm+first+second"]),
    "bare norm": (lambda: layers(lambda m, x: mlp(m, normalized(x))), 8, ["norm+first+second"]),
    "norm as residual": (lambda: layers(lambda m, x: mlp(m, y := normalized(x)) + y), 8, ["first+second"]),
    "norm of two axes": (lambda: layers(lambda m, x: mlp(m, normalized(x, (5, 8)))), 8, ["first+second"]),
    "written after the norm": (lambda: layers(written_after_the_norm), 8, ["first+second"]),
    "biases": (
        lambda: layers(lambda m, x: m.last(F.leaky_relu(m.down((m.up(x) + m.side(x)).sigmoid()), 0.3))),
        8,
        ["first+shortcut+second"],
    ),
    "slice": (lambda: layers(lambda m, x: m.last(m.down(m.up(x[:, 8:]).relu()))), 16, ["first+second"]),
    "cropped": (lambda: layers(lambda m, x: m.last(m.down(m.up(x[..., 1:]).relu()))), 8, []),
    "broadcast shortcut": (lambda: layers(lambda m, x: m.wide((m.up(x) + m.side(x[..., :1, :1])).relu())), 8, []),
    "read before": (lambda: layers(lambda m, x: (m.wide(y := m.up(x).relu()), m.last(m.down(y)))), 8, []),
    "gated input": (lambda: Net(gated, a=conv(8, 8, 1), c=conv(8, 16, 1), d=conv(16, 16, 1), last=conv(16, 8)), 8, []),
    "written between": (lambda: layers(written_between), 8, []),
}


@pytest.mark.parametrize(
    "name", ["bottlenecks", *(pytest.param(name, marks=pytest.mark.slow) for name in [*MODELS][1:])]
)
def test_values(name, forced):
    build, channels, expected = MODELS[name]
    pair, x = Pair(build().eval()), image(2, channels, 7, 5).contiguous(memory_format=torch.channels_last)
    for _ in range(2):  # the second call is replayed
        with torch.no_grad():
            assert variants(pair.check(x, kernels=True)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_new_sizes_gradients_and_the_pytorch_path(way, forced):
    pair = Pair(bottlenecks().eval(), WAYS[way])
    with torch.no_grad():
        for shape, kernels in ((2, 8, 4, 4), False), ((3, 8, 3, 5), True), ((1, 8, 9, 9), True):
            pair.check(image(*shape).contiguous(memory_format=torch.channels_last), kernels=kernels)
    assert not variants(pair.check(image(2, 8, 4, 4), kernels=True))


@pytest.mark.slow
@pytest.mark.parametrize(("build", "width", "count"), [(bottlenecks, 24, 3), (convnext, 96, 1)])
def test_float16_on_the_plans_of_an_h100(build, width, count, forced):
    model = prepared(build(width)).eval().half()
    x = image(2, width, 9, 11).half().contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        with on_kernels() as launches:
            actual = tritonops.optimize(model, freeze=True)(x)
        assert_close(actual, copy.deepcopy(model).double()(x.double()))
    assert len(variants(launches)) == count


def scaled_before_the_permutation(m, x):
    """ConvNeXt's block as transformers spells it."""
    y = m.norm(m.depthwise(x).permute(0, 2, 3, 1))
    return x + (m.scale * m.down(F.gelu(m.up(y)))).permute(0, 3, 1, 2)


def block_of_transformers():
    members = {"depthwise": conv(24, groups=24), "norm": nn.LayerNorm(24), "scale": nn.Parameter(torch.rand(24))}
    return Net(scaled_before_the_permutation, up=nn.Linear(24, 96), down=nn.Linear(96, 24), **members)


@pytest.mark.slow
def test_a_norm_of_rows_with_a_large_mean(forced):
    model = layers(lambda m, x: mlp(m, normalized(x))).to(DEVICE).half()
    x = (image(2, 8, 7, 5) + 500).half().contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        with on_kernels() as launches:
            actual = tritonops.optimize(model)(x)
        assert_close(actual, copy.deepcopy(model).double()(x.double()))
    assert variants(launches) == ["norm+first+second"]


@pytest.mark.slow
def test_gradients_of_a_scale_before_the_permutation():
    model, x = nn.Sequential(LayerNorm2d(24), block_of_transformers()).to(DEVICE), image(2, 24, 5, 7).float()
    oracle = copy.deepcopy(model).double()
    with on_kernels(target=None) as launches:
        with cuda_autocast() if DEVICE == "cpu" else contextlib.nullcontext(), torch.autocast(DEVICE, torch.float16):
            y = tritonops.optimize(model)(x)
        forward = [launch.name for launch in launches]
        y.square().sum().backward()
    (expected := oracle(x.double())).square().sum().backward()
    assert (y.dtype, y.stride()) == (torch.float32, expected.stride())
    for ours, theirs in zip(model.parameters(), oracle.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 4e-3 * theirs.grad.norm()
    assert forward.count("layer_norm_kernel") == 2 and not any("add" in name for name in forward)


@pytest.mark.slow
@pytest.mark.parametrize("is_forced", [True, False])
def test_a_float32_stream_under_autocast(is_forced):
    model = nn.Sequential(CNBlock(24, 0.5, 0.0), block_of_transformers()).to(DEVICE).eval()
    x = image(2, 24, 5, 7).float().contiguous(memory_format=torch.channels_last)
    with (
        mock.patch.object(stacked, "pays", lambda *_: is_forced),
        torch.no_grad(),
        torch.autocast(DEVICE, torch.float16),
    ):
        with on_kernels() as launches:
            actual = tritonops.optimize(model)(x)
        torch.testing.assert_close(actual, model(x), rtol=3e-3, atol=3e-3)
    assert variants(launches) == ["norm+first+second"] * 2 * is_forced


def planned(model, shape, dtype=torch.bfloat16, target="sm_90", compile=False):
    x = torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)
    with torch.no_grad(), tritonops.dry_run(target, compile=compile) as launches:
        tritonops.optimize(model.eval().to(dtype))(x)
    return [launch for launch in launches if launch.name == KERNEL]


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="a dry run plans CPU tensors")
def test_it_is_taken_only_where_it_pays():
    assert variants(planned(bottlenecks(64), (64, 64, 56, 56))) == BOTTLENECKS
    assert not planned(convnext(192), (1, 192, 14, 14))  # four programs would do all the work
    assert not planned(convnext(96), (64, 96, 56, 56), torch.float32)
    assert not planned(convnext(96), (64, 96, 56, 56), target="sm_80")


@pytest.mark.exhaustive
@pytest.mark.skipif(DEVICE == "cuda", reason="a dry run plans CPU tensors")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("build", "width"), [(bottlenecks, 64), (convnext, 96), (convnext, 128), (convnext, 192)])
def test_the_gates(build, width, dtype, forced):
    with cuda_autocast(), torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.float32):
        launches = planned(build(width), (64, width, 56, 56), dtype, compile=True)
    checks = gates.builds, gates.no_spills, gates.no_race, gates.tensor_cores, gates.overlapped, gates.no_lost_registers
    assert launches and not [(launch._plan.variant, gate) for launch in launches for gate in checks if not gate(launch)]
