"""Group and instance norms take their statistics from a convolution, and autocast makes no needless copies."""

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_function, nop
from torch import fx, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import tritonops
from tests.fusion.support import Net, Pair, conv, image
from tests.harness import DEVICE, assert_close, check, on_kernels, randn
from tests.kernels.conv_cases import planned_as_large
from tritonops.autograd.blocks import ConvLayer, block
from tritonops.fusion.passes.pipeline import fuse_graph

# The input's shape, the weight's, other arguments, and whether some plan keeps each tile within one image.
PROBLEMS = {
    "3x3": ((3, 64, 16, 16), (64, 64, 3, 3), {"padding": 1}, True),
    "pairs of pixels": ((2, 32, 16, 32), (32, 32, 3, 3), {"padding": 1}, True),
    "3-D, strided": ((2, 16, 16, 16, 16), (32, 16, 3, 3, 3), {"padding": 1, "stride": 2}, True),
    "transposed": ((2, 32, 16, 16), (32, 64, 4, 4), {"padding": 1, "stride": 2, "transposed": True}, True),
    "odd sizes": ((3, 32, 7, 9), (64, 32, 3, 3), {}, False),
    "1x1": ((3, 64, 16, 16), (64, 64, 1, 1), {}, True),
    "depthwise": ((2, 32, 16, 16), (32, 1, 3, 3), {"groups": 32}, False),
}


@pytest.mark.slow
@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("form", ["pointers", "tma", "split-K"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_each_form_of_the_kernels_gives_each_images_statistics(name, form):
    def pick(configs):
        wanted = (form == "tma", form == "split-K")
        return next((each for each in configs if (each.box is not None, each.splits > 1) == wanted), configs[0])

    x_shape, weight_shape, options, can_align = PROBLEMS[name]
    x, weight = (randn(*shape, dtype=torch.float16, channels_last=True) for shape in (x_shape, weight_shape))
    x = x * torch.arange(1, len(x) + 1, device=DEVICE).view(-1, *[1] * (x.ndim - 1))
    with planned_as_large(pick), on_kernels() as launches:
        y, stats = block(x, ConvLayer(weight, **options), activation="relu", norm_groups=4)
    variance, mean = torch.var_mean(y.double().reshape(4 * len(y), -1), 1, correction=0)
    assert_close(stats[0], mean)
    assert_close(stats[1], variance)
    assert not can_align or form != "pointers" or "welford_kernel" not in [launch.name for launch in launches]


def skip_connection(m, x):
    y = m.a(x)
    return m.b(F.silu(m.norm(m.b(y) + x))) + y


def two_norms(m, x):
    y = m.a(x)
    return m.norm(y) + F.group_norm(y, 1)


def written(m, x):
    y = m.a(x)
    y[:, 0] += 1
    return m.norm(y)


@pytest.mark.slow
@pytest.mark.parametrize(
    "forward, norm, passes",
    [
        (lambda m, x: m.norm(m.a(x)).relu(), nn.GroupNorm(2, 4), 0),
        (lambda m, x: m.b(F.prelu(m.norm(m.a(x)), m.a.bias)), nn.InstanceNorm2d(4, affine=True), 0),
        (lambda m, x: m.norm(m.a(x)), nn.InstanceNorm2d(4, track_running_stats=True), 0),
        (lambda m, x: m.norm(m.a(x) + x[:, :1].expand(2, 2, 4, -1, -1)[0]) + x, nn.GroupNorm(2, 4), 0),
        (skip_connection, nn.GroupNorm(2, 4), 0),
        (two_norms, nn.GroupNorm(2, 4), 1),
        (written, nn.GroupNorm(2, 4), 1),
    ],
)
def test_the_pass(forward, norm, passes):
    pair = Pair(Net(forward, a=conv(), b=conv(), norm=norm))
    launches = pair.check(image(2, 4, 64, 64), kernels=True)
    assert [launch.name for launch in launches].count("welford_kernel") == passes or DEVICE == "cuda"
    pair.check(image(2, 4, 5, 7), kernels=True)
    pair.check()


def test_an_instance_norm_that_gives_channels_first():
    """Its convolution is then no candidate for PyTorch's kernels, which would not give the statistics."""
    Pair(Net(lambda m, x: (m.norm(y := m.a(x)), y.view(-1)), a=conv(), norm=nn.InstanceNorm2d(4))).check(kernels=True)


def test_a_tracer_keeps_the_statistics_in_the_convolution():
    def function(x, weight):
        y, stats = block(x, ConvLayer(weight), norm_groups=2)
        return tritonops.group_norm(y, 2, stats=stats)

    def oracle(x, weight):
        return F.group_norm(F.conv2d(x, weight), 2)

    inputs = randn(1, 4, 6, 6, dtype=torch.float64), randn(4, 4, 3, 3, dtype=torch.float64)
    launches = check(aot_function(function, nop), oracle, *inputs, target=None)
    assert "welford_kernel" not in [launch.name for launch in launches]


class Copies(TorchDispatchMode):
    """Counts the casts of large tensors."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._to_copy.default and args[0].numel() > 1000
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "function, copies",
    [
        (lambda x, w: F.conv2d(F.silu(F.group_norm(F.conv2d(x, w), 2)), w), 0),
        (lambda x, w: F.linear(F.layer_norm(x, (16,)), w.view(4, 16)), 0),
        (lambda x, w: F.layer_norm(x, (16,)) + 1, 0),
        (lambda x, w: F.conv2d(torch.cat([F.interpolate(x[:, :4, ::2], (16, 16)), x[:, :4]], 1), w), 0),
        (lambda x, w: F.conv2d(F.interpolate(x[:, :, ::2], (16, 16), mode="bilinear") + x, w), 0),
        (lambda x, w: F.interpolate(x, scale_factor=2), 1),
    ],
)
def test_autocast_on_a_gpu(function, copies, monkeypatch):
    """Its rules differ from the CPU's, and fake tensors follow them with no GPU at hand."""
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    module = fx.symbolic_trace(function)
    with FakeTensorMode(), torch.autocast("cuda", torch.float16), torch.no_grad():
        inputs = torch.empty(2, 8, 16, 16, dtype=torch.float16, device="cuda"), torch.empty(8, 8, 1, 1, device="cuda")
        examples = fx.Interpreter(module, garbage_collect_values=False)
        expected = examples.run(*inputs)
        for node, value in examples.env.items():
            node.meta["example_value"] = value
        fuse_graph(module.graph, inference=True)
        with Copies() as casts:
            actual = fx.Interpreter(module).run(*inputs)
    assert (actual.dtype, actual.shape, casts.count) == (expected.dtype, expected.shape, copies)


@pytest.mark.slow
@pytest.mark.parametrize("is_returned", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_group_norm_between_1d_convolutions_keeps_their_layout(training, is_returned):
    def forward(m, x):
        y = F.gelu(m.norm(m.first(x)))
        return (m.second(y), y) if is_returned else m.second(y).sum(2)

    pair = Pair(Net(forward, first=nn.Conv1d(8, 8, 3), norm=nn.GroupNorm(2, 8), second=nn.Conv1d(8, 8, 3)))
    with torch.set_grad_enabled(training):
        launches = pair.check(image(2, 300, 8).transpose(1, 2), kernels=True)
    assert is_returned or not [each for each in launches if each.name == "repack_kernel" and each.bytes > 20_000]
