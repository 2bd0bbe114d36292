"""An elementwise chain after a convolution, a linear layer or a norm runs in that layer's kernels, both ways."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.convnext import CNBlock
from torchvision.ops import stochastic_depth

import tritonops
from tests.fusion.support import WAYS, Net, Pair, conv, fused, image, step
from tests.fusion.test_scaling import under_autocast
from tests.harness import DEVICE, on_kernels
from tests.kernels.conv_cases import planned_as_large
from tritonops.offline import gates


def layers(function, width=8, size=3, groups=1):
    products = {name: conv(width, size=size, groups=groups) for name in "abc"}
    products |= {"up": nn.ConvTranspose2d(width, width, 2, 2), "fc": nn.Linear(width, width)}
    norms = {"n": nn.BatchNorm2d(width), "frozen": nn.BatchNorm2d(width).eval(), "g": nn.GroupNorm(2, width)}
    vectors = {name: nn.Parameter(torch.rand(width, 1, 1) + 0.5) for name in ("alpha", "beta")}
    return Net(function, **products, **norms, **vectors, gain=nn.Parameter(torch.tensor(0.7)))


def snake(x, alpha):
    return (x.reshape(x.shape) + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).pow(2)).reshape(x.shape)


def film(y, x):
    """Condition y on x, by a scale and a shift for each image and channel."""
    return F.silu(y * (1 + x[..., :1, :1]) + x[..., 1:2, :1])


def dropped(x):
    return stochastic_depth(x, 0.4, "row")


def rows(x):
    return x.permute(0, 2, 3, 1).contiguous()


def residual_units(m, x, activation):
    z = m.a(x)
    for _ in range(2):
        z = z + m.c(activation(m.b(activation(z))))
    return z


# A forward, and the steps of one of its fused calls.
CHAINS = {
    "scaled residual": (lambda m, x: m.b(m.a(x) * 0.2 + x), "conv2d+mul+add"),
    "nested": (lambda m, x: m.b((m.a(y := m.c(x)) * 0.2 + y) * 0.2 + x), "conv2d+mul+add+mul+add"),
    "drop path": (lambda m, x: m.b((dropped(m.a(x) * m.alpha) + x).relu()), "conv2d+mul+mul+add+relu"),
    "own input": (lambda m, x: m.c((y := m.n(m.b(x)).relu()) + m.a(y).tanh() * m.alpha), "conv2d+tanh+mul+add"),
    "own input of a norm": (lambda m, x: (y := m.b(x).relu()) + F.silu(m.n(m.a(y))), "conv2d+batch_norm+silu+add"),
    "conditioned": (lambda m, x: m.b(film(m.a(x), x)), "conv2d+add+mul+add+silu"),
    "snake": (lambda m, x: m.b(snake(m.up(x), m.alpha)), "conv_transpose2d+add+reciprocal+mul+sin+pow+mul+add"),
    "shared snake": (
        lambda m, x: residual_units(m, x, lambda z: snake(z, m.alpha)),
        "conv2d+add+add+reciprocal+mul+sin+pow+mul+add",
    ),
    "group norm": (lambda m, x: m.b(film(m.g(m.a(x)), x)), "group_norm+add+mul+add+silu"),
    "batch norm": (lambda m, x: m.b(film(m.n(m.a(x)), x)), "conv2d+batch_norm+add+mul+add+silu"),
    "shared leaky": (lambda m, x: residual_units(m, x, F.leaky_relu), "conv2d+add+leaky_relu"),
    "two vectors": (lambda m, x: m.b((y := m.a(x) + x) + (m.alpha * y).sin() ** 2 / m.beta), None),
    "a result": (lambda m, x: m.a(x).tanh() * m.gain + x, "conv2d+tanh+mul+add"),
    "gated by a map": (lambda m, x: m.c(m.a(x) * m.b(x).sigmoid() - 1), "conv2d+sigmoid+mul+sub"),
    "along the width": (lambda m, x: m.b(m.a(x) * x[0, 0, 0] + x[:, :1]), "conv2d+mul+add"),
    "frozen norm": (lambda m, x: m.b(x + F.silu(m.frozen(m.a(x)))), "conv2d+batch_norm+silu+add"),
    "residual after a norm": (lambda m, x: m.b(x + F.silu(m.n(m.a(x)))), "conv2d+batch_norm+silu+add"),
    "scaled norm": (lambda m, x: m.n(x) * m.gain * m.alpha + x, "batch_norm+mul+mul+add"),
    "frozen norm alone": (lambda m, x: film(m.frozen(x), x), "batch_norm+add+mul+add+silu"),
    "instance norm": (lambda m, x: film(F.instance_norm(m.a(x)), x[:, :1]), "instance_norm+add+mul+add+silu"),
    "PReLU": (lambda m, x: m.b(F.prelu(m.a(x), m.alpha.flatten() - 1) + x), "conv2d+prelu+add"),
    "PReLU of a norm": (lambda m, x: F.prelu(F.instance_norm(m.a(x)), m.gain) + x, "instance_norm+prelu+add"),
    "linear": (lambda m, x: m.fc(snake(m.fc(rows(x)), m.alpha.flatten())), None),
    "transformer": (lambda m, x: rows(x) + dropped(m.fc(F.gelu(m.fc(rows(x))))), "linear+mul+add"),
    "matrix": (lambda m, x: m.fc(x[..., 0, 0].contiguous()) * x[:, :1, 1, 0] + 1, "linear+mul+add"),
}
QUICK = "drop path", "group norm"


def cases(quick=()):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in CHAINS]


def generated(launches):
    """The launches of generated kernels that make a pass over a whole map."""
    return [
        each.name
        for each in launches
        if not each._plan.kernel.fn.__module__.startswith("tritonops.kernels") and each.bytes > 7000
    ]


@pytest.mark.parametrize("name", cases(QUICK))
def test_values_and_gradients(name):
    (forward, steps), x = CHAINS[name], image(3, 8, 5, 5)
    pair = Pair(layers(forward))
    pair.check(x, kernels=True)
    with torch.no_grad():
        assert not generated(pair.check(x, kernels=True))
    assert steps is None or steps in fused(pair.model, x)


@pytest.mark.parametrize(
    "name",
    [
        "shared snake",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("scaled residual", "two vectors", "shared leaky", "own input", "linear", "batch norm")
        ),
    ],
)
def test_backward_takes_no_pass_of_its_own_before_a_product(name):
    pair, x = Pair(layers(CHAINS[name][0])), image(3, 8, 5, 5).contiguous(memory_format=torch.channels_last)
    for _ in range(2):  # the second call is replayed
        assert not generated(pair.check(x, kernels=True))


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["drop path", "shared snake", "batch norm", "group norm", "transformer"])
def test_new_sizes_and_the_pytorch_path(name, way):
    pair = Pair(layers(CHAINS[name][0]), WAYS[way])
    for shape, kernels in ((2, 8, 4, 4), False), ((3, 8, 3, 5), True), ((1, 8, 4, 3), True):
        pair.check(image(*shape), kernels=kernels)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["conditioned", "own input", "shared snake", "two vectors", "group norm", "batch norm", "frozen norm"]
)
def test_second_derivatives(name):
    pair, x = Pair(layers(CHAINS[name][0], size=1)), image(2, 8, 2, 2).requires_grad_()

    def derivatives(function, model):
        leaves = [x, *model.parameters()]
        first = torch.autograd.grad(function(x).sin().sum(), leaves, create_graph=True, materialize_grads=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), leaves, allow_unused=True)

    with on_kernels(None, sanitize=False):
        actual = derivatives(pair.ours, pair.model)
    torch.testing.assert_close(actual, derivatives(pair.oracle, pair.oracle))


@pytest.mark.slow
@pytest.mark.parametrize("trained", ["alpha", "a.bias", "c.weight"])
def test_with_all_else_frozen(trained):
    pair, x = Pair(layers(CHAINS["shared snake"][0])), image(2, 8, 3, 3)
    pair.both(lambda model: [each.requires_grad_(name == trained) for name, each in model.named_parameters()])
    with on_kernels(None):
        actual = torch.autograd.grad(pair.ours(x).square().sum(), pair.model.get_parameter(trained))
    torch.testing.assert_close(
        actual, torch.autograd.grad(pair.oracle(x).square().sum(), pair.oracle.get_parameter(trained))
    )


def two_heads(m, x):
    z = m.a(x)
    return m.b(snake(z, m.alpha)), z * 2


def padded_consumer(m, x):
    z = m.a(x)
    return z + m.reflecting(snake(z, m.alpha))


@pytest.mark.slow
@pytest.mark.parametrize("forward", [two_heads, padded_consumer, lambda m, x: (m.a(x) * 0.2 + x).mul_(x.sum())])
def test_what_no_dgrad_can_take(forward):
    model = layers(forward)
    model.reflecting = conv(8, padding_mode="reflect")
    Pair(model).check(image(2, 8, 4, 4), kernels=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scaled residual", "residual after a norm", "a result"])
def test_the_caller_may_write_to_the_result(name):
    def gradients(function):
        x = leaf * 2
        y = function(x.clone())
        y += x
        return torch.autograd.grad(y.sin().sum(), leaf)

    pair, leaf = Pair(layers(CHAINS[name][0])), image(2, 8, 3, 3).requires_grad_()
    with on_kernels(None):
        actual = gradients(pair.ours)
    torch.testing.assert_close(actual, gradients(pair.oracle))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shared snake", "a result", "linear", "group norm"])
def test_under_autocast(name):
    under_autocast(layers(CHAINS[name][0]).to(DEVICE), image(3, 8, 5, 5).float(), torch.bfloat16)


@pytest.mark.slow
def test_a_float32_residual_stream_keeps_its_precision():
    model, x = layers(lambda m, x: x + m.a(x) * 1e-5).to(DEVICE), image(2, 8, 5, 5).float()
    with torch.autocast(DEVICE, torch.bfloat16), on_kernels(None):
        actual, expected = tritonops.optimize(model)(x) - x, model(x) - x
        assert "conv2d+mul+add" in fused(model, x)
    assert (actual - expected).norm() < 0.05 * expected.norm()


def convnext(width):
    return nn.Sequential(*[CNBlock(width, 0.5, 0.4) for _ in range(2)], conv(width, size=1))


@pytest.mark.slow
def test_convnexts_layer_scale_and_drop_path():
    pair, x = Pair(convnext(8)), image(4, 8, 4, 4).contiguous(memory_format=torch.channels_last)
    assert not generated(pair.check(x, kernels=True))
    assert fused(pair.model, x).count("linear+mul+mul+add") == 2


@pytest.mark.slow
def test_a_float32_stream_is_cast_by_the_kernel_that_makes_it():
    model = nn.Sequential(conv(8, size=1), *[CNBlock(8, 0.5, 0.0) for _ in range(3)]).to(DEVICE)
    x = image(4, 8, 4, 4).float().contiguous(memory_format=torch.channels_last)
    under_autocast(model, x, torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        left = tritonops.explain(model, x.bfloat16()).left_to_pytorch
        with torch.no_grad(), on_kernels(None):
            torch.testing.assert_close(tritonops.optimize(model)(x), model(x), rtol=0.03, atol=0.03)
    assert not left.get("aten::_to_copy") and left.get("aten::add", 0) <= 1  # for the first block's narrow input


LARGE = ["nested", "drop path", "shared snake", "conditioned", "batch norm", "group norm"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "groups"),
    [("drop path", 1, 1), ("shared snake", 3, 1), ("drop path", 3, 72)]
    + [pytest.param(name, *form, marks=pytest.mark.exhaustive) for name in LARGE for form in ((1, 1), (3, 1), (5, 72))],
)
def test_on_the_tiles_of_a_large_layer(name, size, groups):
    """float16 against float64. The masks are drawn in one dtype, so that both get the same."""
    mask = torch.tensor([2.0, 0, 2]).view(3, 1, 1, 1).to(DEVICE)
    forward = CHAINS[name][0]
    if name == "drop path":
        forward = lambda m, x: m.b(F.silu(m.a(x) * mask.to(x.dtype) + x))  # noqa: E731
    model = layers(forward, 72, size, groups).to(DEVICE, torch.float16, memory_format=torch.channels_last)
    x, exact = image(3, 72, 9, 11).half().contiguous(memory_format=torch.channels_last), copy.deepcopy(model).double()
    with planned_as_large(), on_kernels():
        actual = step(tritonops.optimize(model), model, [x], {})[0]
    expected = step(exact, exact, [x.double()], {})[0]
    for ours, theirs in zip(
        *([*each["results"], *each["gradients of inputs"], *each["gradients"].values()] for each in (actual, expected)),
        strict=True,
    ):
        assert (ours is None) == (theirs is None)
        assert theirs is None or (ours - theirs).norm() < 5e-3 * theirs.norm() + 0.05


@pytest.mark.exhaustive
@pytest.mark.skipif(DEVICE == "cuda", reason="a dry run plans CPU tensors")
@pytest.mark.parametrize(("size", "groups"), [(1, 1), (3, 1), (7, 192)])
@pytest.mark.parametrize("name", LARGE)
def test_nothing_spills(name, size, groups):
    model = layers(CHAINS[name][0], 192, size, groups).to(torch.bfloat16, memory_format=torch.channels_last)
    x = torch.empty(64, 40, 40, 192, dtype=torch.bfloat16).movedim(-1, 1)
    with tritonops.dry_run("sm_90") as launches:
        y = tritonops.optimize(model)(x.requires_grad_())
        y.backward(y.detach())
    assert not [launch.name for launch in launches if not (gates.no_spills(launch) and gates.no_race(launch))]
