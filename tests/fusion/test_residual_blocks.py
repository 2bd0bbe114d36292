"""ResNet's block with a normalized shortcut, and ConvNeXt's block with its permutations."""

import copy

import pytest
import torch
from torch import nn

import tritonops
from tests.fusion.support import Net, Pair, conv, fused, image, prepared
from tests.harness import DEVICE, on_kernels
from tests.kernels.conv_cases import planned_as_large
from tritonops.offline import gates

JOINT = "batch_norm_backward_with_shortcut_kernel"


def names(launches):
    return [launch.name for launch in launches]


def downsampling(width=8, size=1, activation=torch.relu, tail=None, **norm):
    def forward(m, x):
        y = activation(m.main(x) + m.shortcut(x))
        return m.tail(y).tanh() + y

    main = nn.Sequential(conv(width, stride=2, bias=False), nn.BatchNorm2d(width))
    shortcut = nn.Sequential(conv(width, size=1, stride=2, bias=False), nn.BatchNorm2d(width, **norm))
    return Net(forward, main=main, shortcut=shortcut, tail=tail or conv(width, size=size))


@pytest.mark.parametrize(("size", "layout"), [(1, torch.channels_last), (3, torch.contiguous_format)])
def test_both_norms_take_one_pass_each_way(size, layout):
    pair = Pair(downsampling(size=size))
    for _ in range(2):  # the second call is replayed
        launched = names(pair.check(image(3, 8, 7, 7).contiguous(memory_format=layout), kernels=True))
        assert launched.count("batch_norm_kernel") == launched.count(JOINT) == 1
        assert "batch_norm_backward_kernel" not in launched


UNALIKE = {
    "eps": lambda: downsampling(eps=1e-2),
    "no parameters": lambda: downsampling(affine=False),
    "no running statistics": lambda: downsampling(track_running_stats=False),
    "smooth activation": lambda: downsampling(activation=nn.functional.silu),
    "no dgrad": lambda: downsampling(tail=conv(8, padding_mode="reflect")),
}


@pytest.mark.parametrize("name", [*UNALIKE, "frozen weight", "frozen statistics", "frozen main statistics"])
def test_other_shortcuts_are_normalized_apart(name):
    model = UNALIKE.get(name, downsampling)()
    model.shortcut[1].requires_grad_(name != "frozen weight").train(name != "frozen statistics")
    model.main[1].train(name != "frozen main statistics")
    assert JOINT not in names(Pair(model).check(image(3, 8, 7, 7), kernels=True))


def convnext(width=8):
    def forward(m, x):
        for _ in range(2):
            h = m.mlp(m.norm(m.depthwise(x).permute(0, 2, 3, 1)))
            x = x + h.permute(0, 3, 1, 2) * m.scale
        return x

    mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
    scale, depthwise = nn.Parameter(torch.rand(width, 1, 1)), conv(width, size=7, groups=width)
    return Net(forward, depthwise=depthwise, norm=nn.LayerNorm(width), mlp=mlp, scale=scale)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_permuted_mlp_takes_in_the_residual(layout):
    x = image(2, 8, 5, 5).contiguous(memory_format=layout)
    launched = names(Pair(convnext()).check(x, kernels=True))
    assert fused(prepared(convnext()), x).count("linear+mul+add") == 2
    # Only the last layer's bias needs a pass. wgrad or the next dgrad sums the others.
    assert launched.count("epilogue_backward_kernel") == 1 or layout == torch.contiguous_format


def test_a_permuted_linear_layer_takes_an_empty_sequence():
    pair = Pair(Net(lambda m, x: x + m.fc(x.permute(0, 2, 1)).permute(0, 2, 1), fc=nn.Linear(8, 8)))
    with on_kernels(target=None, must_launch=False):
        assert pair.ours(image(2, 8, 0)).shape == (2, 8, 0)


def test_a_float32_mlp_keeps_the_precision_of_a_matmul(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    with tritonops.dry_run("sm_90", compile=False) as launches, torch.no_grad():
        tritonops.optimize(convnext())(torch.empty(2, 8, 5, 5))
    assert {launch._plan.arguments["PRECISION"] for launch in launches if launch._plan.issued_flops} == {"ieee"}


@pytest.mark.parametrize("build", [downsampling, convnext])
@pytest.mark.slow
def test_second_derivatives(build):
    pair, x = Pair(build()), image(2, 8, 5, 5).requires_grad_()

    def penalty_gradients(model):
        leaves = [x, *model.parameters()]
        grads = torch.autograd.grad(model(x).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    with on_kernels(target=None, sanitize=False):
        actual = penalty_gradients(pair.ours)
    torch.testing.assert_close(actual, penalty_gradients(pair.oracle), rtol=1e-8, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("build", [downsampling, convnext])
def test_on_the_plans_of_an_h100_under_the_sanitizer(build):
    pair, x = Pair(build(24)), image(2, 24, 7, 7).contiguous(memory_format=torch.channels_last)
    with on_kernels() as launches:
        pair.check(x)
    assert (JOINT if build is downsampling else "conv_depthwise_wgrad") in names(launches)


@pytest.mark.slow
def test_a_tma_dgrad_makes_the_shortcuts_sums():
    """float16 against float64, through a kink so slight that it survives rounding."""
    model = prepared(downsampling(32, size=3, activation=nn.LeakyReLU(0.99))).half()
    exact, x = copy.deepcopy(model).double(), image(2, 32, 8, 8).half().contiguous(memory_format=torch.channels_last)
    grad = image(2, 32, 4, 4).half()
    with planned_as_large(lambda choices: next((c for c in choices if c.box), choices[0])), on_kernels() as launches:
        tritonops.optimize(model)(x).backward(grad)
    exact(x.double()).backward(grad.double())
    assert JOINT in names(launches)
    assert DEVICE == "cuda" or any("tma" in each.name and "dgrad" in each._plan.variant for each in launches)
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 4e-3 * theirs.grad.norm()


@pytest.mark.exhaustive
@pytest.mark.skipif(DEVICE == "cuda", reason="a dry run plans CPU tensors")
@pytest.mark.parametrize(("build", "width"), [(downsampling, 192), (convnext, 160)])
def test_nothing_spills(build, width):
    model = tritonops.optimize(build(width).to(torch.bfloat16, memory_format=torch.channels_last))
    x = torch.empty(64, 40, 40, width, dtype=torch.bfloat16).movedim(-1, 1)
    with tritonops.dry_run("sm_90") as launches:
        y = model(x)
        y.backward(y.detach())
    assert not [launch.name for launch in launches if not (gates.no_spills(launch) and gates.no_race(launch))]


def test_a_backward_on_the_pytorch_path_after_a_forward_on_the_kernels():
    pair, x = Pair(downsampling()), image(3, 8, 7, 7)
    with on_kernels(target=None, sanitize=False):
        y = pair.ours(x)
    expected = torch.autograd.grad(pair.oracle(x).sin().sum(), list(pair.oracle.parameters()))
    torch.testing.assert_close(torch.autograd.grad(y.sin().sum(), list(pair.ours.parameters())), expected)
