"""Weights under autocast and in the default layout: prepared together, or with `freeze` only once."""

import copy
import functools

import pytest
import torch
import torchvision
from torch import nn

import tritonops
from tests.fusion.support import conv, conv_norm_relu, image, prepared
from tests.harness import DEVICE, assert_close, on_kernels
from tests.onnx_import.support import load, small_network
from tritonops.autograd.common.weights import _CastOp
from tritonops.offline import gates


def network():
    layers = conv(8, 16), nn.Tanh(), conv_norm_relu(16), conv(16, 8, 1), conv(8, groups=8), nn.Tanh()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 8)).to(DEVICE)


def autocast():
    return torch.autocast(DEVICE, torch.float16)


def names(launches):
    return [launch.name for launch in launches]


@pytest.mark.parametrize("shape", [(5, 8, 3, 3), (3, 5, 2), (300, 16, 2, 1, 2), (7,), (40, 64)])
@pytest.mark.parametrize("start", [0, 1])
def test_a_cast_gives_pytorchs_bits(shape, start):
    x = torch.randn(torch.Size(shape).numel() + start, device=DEVICE)[start:].view(shape)
    with on_kernels():
        y = _CastOp(x, torch.bfloat16, x.ndim > 2).run()
    assert torch.equal(y, x.bfloat16()) and (x.ndim < 3 or y.stride(1) == 1)
    torch.library.opcheck(torch.ops.tritonops.cast, (x.cpu().requires_grad_(), torch.float64, x.ndim > 2))


@pytest.mark.parametrize("target", [None, pytest.param("sm_90", marks=pytest.mark.slow)])
def test_training_casts_many_weights_in_a_launch_and_writes_gradients_straight(target):
    model, x = network(), torch.randn(4, 8, 6, 6, device=DEVICE)
    model[2][2] = nn.SiLU()  # rounding would put some values on the other side of ReLU's kink
    oracle, grad = copy.deepcopy(model).double(), torch.randn(4, 8, device=DEVICE)
    with on_kernels(target) as launches:
        with autocast():
            y = tritonops.optimize(model)(x)
        y.backward(grad.half())
    expected = oracle(x.double())
    expected.backward(grad.double())
    assert_close(y, expected)
    for ours, theirs in zip(model.parameters(), oracle.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.double(), theirs.grad, rtol=0, atol=0.01 * theirs.grad.abs().max())
    weight = model[0].weight.grad
    assert weight.is_contiguous() and not torch.equal(weight, weight.half().float()), "it went through float16"
    assert (
        names(launches).count("cast_kernel") < 9 + 5
    )  # one for each weight, and for each bias's and the last gradient


def test_second_derivatives_reach_the_float32_weights():
    model, x = nn.Sequential(conv(8), nn.Tanh(), conv(8), nn.Tanh()).to(DEVICE), torch.randn(2, 8, 4, 4, device=DEVICE)

    def penalty(model, x):
        with autocast():
            y = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    with on_kernels(target=None, sanitize=False):
        actual = penalty(tritonops.optimize(model), x)
    for ours, theirs in zip(actual, penalty(copy.deepcopy(model).double(), x.detach().double()), strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=0.01 * theirs.abs().max())


def unseen_update(model, x):
    """As a fused optimizer's, after a call that trains."""
    with torch.enable_grad():
        model(x)
    next(model.parameters()).data.mul_(-2)


def replace_parameter(model, x):
    name, weight = next(model.named_parameters())
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, nn.Parameter(weight.flip(0)))


CHANGES = {
    "load_state_dict": lambda model, x: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
    "to": lambda model, x: model.to(torch.float8_e5m2).float(),
    "in place": lambda model, x: next(model.parameters()).mul_(-2),
    "training": unseen_update,
    "replaced": replace_parameter,
}


@pytest.mark.parametrize("imported", [False, True])
@torch.no_grad()
def test_frozen_weights_are_prepared_once_and_again_after_each_change(imported):
    ours = load(small_network(), freeze=True).to(DEVICE) if imported else tritonops.optimize(network(), freeze=True)
    ours, x = copy.deepcopy(ours).eval(), torch.randn(2, 3 if imported else 8, 6, 6, device=DEVICE)
    for name, change in {"nothing": lambda model, x: None, **CHANGES}.items():
        with on_kernels(target=None, sanitize=False), autocast():
            change(ours, x)
            with tritonops.record() as first:
                ours(x)
            with tritonops.record() as second:
                y = ours(x)
        assert "cast_kernel" in names(first) and "cast_kernel" not in names(second), name
        expected = copy.deepcopy(ours).cpu().double()(x.cpu().double())
        torch.testing.assert_close(y.cpu().double(), expected, rtol=0, atol=0.01 * expected.abs().max(), msg=name)


class ThroughData(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad.sign())


@pytest.mark.parametrize("kind", [functools.partial(torch.optim.Adam, fused=True), ThroughData], ids=["fused", "data"])
def test_input_shapes_share_what_is_prepared_and_any_optimizer_ends_it(kind):
    model = nn.Sequential(conv(8), nn.Tanh()).to(DEVICE).eval()
    ours = tritonops.optimize(model, freeze=True)
    optimizer = kind(model.parameters(), lr=1.0)
    for _ in range(2):
        with on_kernels(target=None, sanitize=False) as launches, torch.no_grad():
            for batch in (2, 3, 4):
                x = torch.randn(batch, 8, 4, 4, device=DEVICE)
                with autocast():
                    y = ours(x)
                torch.testing.assert_close(y.float(), model(x), rtol=0, atol=0.02)
        assert names(launches).count("cast_kernel") == 1
        model(x).sum().backward()
        optimizer.step()


@pytest.mark.slow
def test_frozen_resnet50_under_autocast_launches_little_more_than_its_layers():
    with torch.device("meta"):
        model, x = torchvision.models.resnet50().eval(), torch.empty(128, 3, 224, 224)
    with torch.autocast("cpu", torch.bfloat16):
        report = tritonops.explain(tritonops.optimize(model, freeze=True), x)
    assert report.after.forward.launches <= 62


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", ["sm_90", *(pytest.param(t, marks=pytest.mark.exhaustive) for t in ("sm_80", "gfx942"))]
)
def test_merged_casts_pass_the_gates(target):
    model = nn.Sequential(*[conv(64, size=size, bias=False) for size in (1, 3) * 10]).eval()
    with tritonops.dry_run(target) as launches, torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        tritonops.optimize(model)(torch.empty(2, 64, 8, 8))
    straight, transposing = (launch for launch in launches if launch.name == "cast_kernel")
    assert gates.builds(straight) and gates.builds(transposing)
    if target != "gfx942":
        assert gates.no_spills(straight) and gates.no_spills(transposing) and gates.wide_accesses(straight)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_weight_that_a_hook_leaves_in_its_layer_is_frozen_and_handed_out_afresh():
    def build():
        torch.manual_seed(1)
        return prepared(nn.Sequential(*(nn.utils.weight_norm(conv()) for _ in range(3)))).eval()

    model, oracle, x = tritonops.optimize(build(), freeze=True), build(), image()
    with torch.no_grad():
        left = tritonops.explain(model, x).left_to_pytorch
        for _ in range(2):
            with on_kernels(target=None):
                torch.testing.assert_close(model(x), oracle(x))
                earlier = model[1].weight.zero_()
                torch.testing.assert_close(model(x), oracle(x))
            torch.testing.assert_close(model[1].weight, oracle[1].weight)
            assert not earlier.any()
            for each in (model, oracle):
                each[1].weight_g.mul_(2)
    assert left["aten::_foreach_copy_"] == 1 and not any("weight_norm" in name for name in left)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_in_training_such_weights_do_not_make_a_stage_of_each_layer():
    def build():
        torch.manual_seed(1)
        return prepared(nn.Sequential(*(nn.utils.weight_norm(conv(8)) for _ in range(12))))

    model, oracle, x = tritonops.optimize(build()), build(), image(1, 8, 3, 3)
    for _ in range(2):
        with on_kernels(target=None, sanitize=False) as launches:
            for each in (model, oracle):
                (each(x).square().sum() + each[5].weight.sum()).backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, oracle)))
    assert 0 < names(launches).count("cast_kernel") <= 5  # each stage turns all its filters channels-last at once
