"""A per-channel scale and shift are applied in the epilogue of the product before them, or at eager's width."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import tritonops
from tests.fusion.support import Net, Pair, conv, image, step
from tests.harness import DEVICE, on_kernels
from tritonops.offline.cuda_autocast import cuda_autocast


def layers(function):
    vectors = {name: nn.Parameter(torch.rand(4, 1, 1) + 0.5) for name in "st"}
    products = {"a": conv(), "b": conv(bias=False), "up": nn.ConvTranspose2d(4, 4, 2, 2), "fc": nn.Linear(4, 4)}
    return Net(function, **vectors, **products, n=nn.BatchNorm2d(4).eval())


FOLDED = {
    "frozen norm": (lambda m, x: (m.b(x) * m.s[None] + m.t + x).relu(), "conv2d+mul+add+add+relu"),
    "standardized": (lambda m, x: m.s * (m.a(x) / m.s.exp()) - m.t + m.s, "conv2d+div+mul+sub+add"),
    "no bias": (lambda m, x: x + m.s * m.b(x), "conv2d+mul+add"),
    "transposed": (lambda m, x: F.silu(m.up(x).mul_(m.s).sub_(m.t)), "conv_transpose2d+mul+sub+silu"),
    "unit": (lambda m, x: ((m.a(x) + x) / 1.0).relu(), "conv2d+add+relu"),
    "unbatched": (lambda m, x: m.a(x[0]) * m.s, "conv2d+mul"),
    "layer scale": (lambda m, x: x + m.s * m.fc(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), "linear+mul"),
    "last axis": (lambda m, x: m.fc(x[..., :4]) * m.s.flatten(), "linear+mul"),
}


@pytest.mark.parametrize("name", FOLDED)
def test_folded(name):
    forward, steps = FOLDED[name]
    Pair(layers(forward)).check(kernels=True)
    report = tritonops.explain(layers(forward).to(DEVICE, torch.float64), image())
    on_cublas = [entry.what.replace(" ", "") for entry in report.not_fused if "cuBLAS" in entry.reason]
    assert steps in ["+".join(entry.steps) for entry in report.fused] + on_cublas


def test_scaled_branches_write_straight_into_their_cat():
    pair = Pair(layers(lambda m, x: torch.cat([(m.a(x) * m.s + m.t).relu(), m.b(x) / m.s], 1)))
    for width in (6, 7, 8):
        with torch.no_grad():
            assert not [launch for launch in pair.check(image(2, 4, 6, width), kernels=True) if "cat" in launch.name]


def written_scale(m, x):
    scale = m.s * 2
    y = m.a(x) * m.t.detach() - scale
    scale.detach().add_(1)
    return y + m.t


@pytest.mark.slow
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.a(x[..., :4]) * m.s.flatten(),  # along the width
        lambda m, x: m.s / (m.a(x).exp() + 1) + (m.t - m.b(x)) * m.s,
        lambda m, x: m.a(x) * m.s[None, None],
        lambda m, x: (m.a(x) - m.t) * m.s + m.t,
        lambda m, x: (y := m.a(x)) * m.s + y,
        lambda m, x: torch.div(m.a(x), m.s, rounding_mode="floor") + torch.add(m.b(x), m.t, alpha=2) * m.s,
        lambda m, x: (m.a(x) * m.s).add_(x).transpose(2, 3).mul_(2),
        written_scale,
    ],
)
def test_what_only_looks_like_it(forward):
    Pair(layers(forward)).check(kernels=True)


def test_a_frozen_norm_in_training_makes_no_pass_of_its_own():
    launches = Pair(layers(lambda m, x: m.a((m.n(m.b(x)) + x).relu()) * m.n(m.up(x))[..., :6, :6])).check(kernels=True)
    assert not [launch.name for launch in launches if "batch_norm" in launch.name]


def frozen_resnet():
    norm = torchvision.ops.FrozenBatchNorm2d
    shortcut = nn.Sequential(conv(8, size=1, bias=False), norm(8))
    blocks = [torchvision.models.resnet.BasicBlock(8, 8, downsample=each, norm_layer=norm) for each in (shortcut, None)]
    model = nn.Sequential(conv(4, 8, bias=False), norm(8), nn.ReLU(True), nn.MaxPool2d(2), *blocks, conv(8))
    for buffer in model.buffers():
        nn.init.uniform_(buffer, 0.5, 1.5)
    return model.to(DEVICE)


def under_autocast(model, x, dtype):
    """Our step and PyTorch's agree in dtypes, and in values as nearly as PyTorch's does with float64."""
    exact = copy.deepcopy(model).double()
    expected, (theirs, ours) = step(exact, exact, [x.double()], {})[0], (copy.deepcopy(model) for _ in range(2))
    with torch.autocast(DEVICE, dtype):
        rounded = step(theirs, theirs, [x], {})[0]
        with on_kernels(None, sanitize=False):
            actual = step(tritonops.optimize(ours), ours, [x], {})[0]
    for a, b, c in zip(*(torch.utils._pytree.tree_leaves(each) for each in (actual, rounded, expected)), strict=True):
        assert (a is None) == (c is None) and getattr(a, "dtype", None) == getattr(b, "dtype", None)
        if a is not None and a.is_floating_point() and a.numel():  # medians, since a few kinks fall the other way
            assert (a - c).abs().median() <= 3 * (b - c).abs().median() + 0.01 * c.abs().mean()


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_a_frozen_resnet_under_autocast(dtype):
    model, x = frozen_resnet(), image(4, 4, 12, 12).float()
    under_autocast(model, x, dtype)
    with torch.autocast(DEVICE, dtype):
        report = tritonops.explain(model, x)
    assert [entry.steps[3:] for entry in report.fused if entry.steps[:3] == ("conv2d", "mul", "add")] == [
        *(("relu",), ("relu",), (), ("add", "relu"), ("relu",), ("add", "relu"))
    ]
    assert report.after.forward.bytes < 0.4 * report.before.forward.bytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_tiny_layer_scale_keeps_its_effect_and_a_float32_skip_connection_its_precision(dtype):
    model, x = layers(lambda m, x: x + m.a(x) * m.s).to(DEVICE), image().float()
    nn.init.constant_(model.s, 1e-6)
    with torch.autocast(DEVICE, dtype), on_kernels(None):
        actual = tritonops.optimize(model)(x) - x
        expected = model(x) - x
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_a_write_to_a_widened_result_is_seen():
    def forward(m, x):
        y = m.a(x) * m.s + m.b(x) * m.t
        y[:, 1:] = 3
        return m.b(y), y.new_empty(0), y

    under_autocast(layers(forward).to(DEVICE), image().float(), torch.bfloat16)


def constants(forward, scale, shift=0.0):
    model = layers(forward).to(DEVICE)
    nn.init.constant_(model.s, scale), nn.init.constant_(model.t, shift)
    return model


WIDE = {
    "result": lambda m, x: m.a(x) * m.s + m.t,
    "through a sum and a pool": lambda m, x: F.max_pool2d((m.a(x) * m.s + m.t).relu() + m.b(x) * m.s, 2),
    "another op": lambda m, x: (y := m.a(x) * m.s + m.t) - y.mean((2, 3), keepdim=True),
    "a convolution too": lambda m, x: ((y := m.a(x) * m.s + m.t), m.b(y).isnan())[0],
    "interpolated": lambda m, x: F.interpolate(m.a(x) * m.s + m.t, scale_factor=2.0, mode="bilinear"),
}
SLOW = {"marks": pytest.mark.slow}


@pytest.mark.parametrize(
    ("dtype", "scale", "shift"),
    [
        (torch.float16, 500, 101325),
        *(pytest.param(*c, **SLOW) for c in [(torch.bfloat16, 0.5, 288), (torch.float16, 1e-8, 0)]),
    ],
)
@pytest.mark.parametrize("name", [*list(WIDE)[:2], *(pytest.param(name, **SLOW) for name in list(WIDE)[2:])])
def test_what_reaches_a_result_or_another_op_has_eagers_range_and_accuracy(name, dtype, scale, shift):
    model, x = constants(WIDE[name], scale, shift), image().float()
    for has_gradients in (False, True):
        with torch.set_grad_enabled(has_gradients), torch.autocast(DEVICE, dtype), on_kernels(None):
            torch.testing.assert_close(tritonops.optimize(model)(x), model(x), rtol=0, atol=0.04 * scale)


def test_an_interpolation_is_narrow_only_on_its_way_to_a_convolution():
    def forward(m, x):
        first, second = (F.interpolate(x, scale_factor=2.0, mode="bilinear") for _ in range(2))
        return first, m.a(second)

    model, x = layers(forward).to(DEVICE), image().bfloat16()
    rules = cuda_autocast() if DEVICE == "cpu" else contextlib.nullcontext()
    with rules, torch.autocast(DEVICE, torch.bfloat16), torch.no_grad(), on_kernels(None) as launches:
        actual, _ = tritonops.optimize(model)(x)
    torch.testing.assert_close(actual, F.interpolate(x.float(), scale_factor=2.0, mode="bilinear"))
    wide, narrow = (launch.bytes for launch in launches if "interpolate" in launch.name)
    assert wide == 2 * narrow


@pytest.mark.parametrize("forward", [lambda m, x: m.a((m.b(x) * m.s).relu()), lambda m, x: m.a(m.n(m.b(x)).relu())])
def test_a_small_scale_before_a_convolution_leaves_float16_weights_their_digits(forward):
    model, x = constants(forward, 1e-6), 1e4 * image().float()
    model.n.running_var.fill_(1e12), nn.init.zeros_(model.a.bias), nn.init.normal_(model.a.weight, std=30)
    model.s.requires_grad_(False), model.n.requires_grad_(False)
    exact = copy.deepcopy(model).double()
    expected = step(exact, exact, [x.double()], {})[0]
    with torch.autocast(DEVICE, torch.float16), on_kernels(None):
        actual = step(tritonops.optimize(model), model, [x], {})[0]
        with torch.no_grad():
            inferred = tritonops.optimize(model)(x)
    pairs = [(inferred, *expected["results"]), (*actual["results"], *expected["results"])]
    for ours, theirs in [*pairs, (actual["gradients"]["b.weight"], expected["gradients"]["b.weight"])]:
        assert (ours - theirs).norm() < 5e-3 * theirs.norm()


@pytest.mark.parametrize("forward", [lambda m, x: m.a(x) / m.s + m.t, lambda m, x: (m.b(x) * (1 / m.s)).sigmoid()])
def test_an_infinite_scale_gives_infinities(forward):
    pair, x = Pair(layers(forward)), image()
    pair.both(lambda model: model.s.data[::2].zero_())
    for has_gradients in (False, True):
        with torch.set_grad_enabled(has_gradients), on_kernels():
            torch.testing.assert_close(pair.ours(x), pair.oracle(x))
