"""fprop and dgrad round their operands to TF32, wherever those are loaded from."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F

import tritonops
from benchmarks.gates import Setting, compile_pass
from benchmarks.shapes import Row
from tests.kernels.conv_cases import planned_as_large
from tritonops.kernels.gemm.tf32 import TMA_ROUNDS
from tritonops.offline import gates


@pytest.fixture(autouse=True)
def _tf32():
    with torch.backends.cudnn.flags(allow_tf32=True):
        yield


def rounded(tensor):
    """To 11 significant bits, by arithmetic."""
    fraction, exponent = torch.frexp(tensor.double())
    return torch.ldexp((fraction * 2**11).round() / 2**11, exponent)


def operands(channels, filters, kernel, channels_last):
    """Positive, so that a bias shows in every sum; and with the last bit set, so that none lies on a tie."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    shapes = (2, channels, 8, 8), (filters, channels, kernel, kernel), (2, filters, 8, 8)
    return [(torch.rand(s).view(torch.int32) | 1).view(torch.float32).contiguous(memory_format=layout) for s in shapes]


def passes(library, x, weight, dy):
    x = x.detach().requires_grad_()
    y = library.conv2d(x, weight, padding=weight.shape[-1] // 2)
    return y.double(), torch.autograd.grad(y, x, dy)[0].double()


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("layer", [(32, 32, 3), (32, 64, 1), (3, 32, 3)], ids=str)
@pytest.mark.parametrize("place", [None, "sm_80", "sm_90", "sm_90, large"])
def test_both_operands_are_rounded_to_nearest(place, layer, channels_last, monkeypatch):
    tensors, large = operands(*layer, channels_last), place == "sm_90, large"
    if large:
        monkeypatch.setattr("tritonops.kernels.gemm.matmul_plan._WORTH_TMA", 1)
    with (
        planned_as_large(lambda configs: configs[0]) if large else contextlib.nullcontext(),
        tritonops.interpret(place and place[:5], sanitize=True, tf32=True) as launches,
    ):
        actual = passes(tritonops, *tensors)
    assert launches
    # Triton 3.6 truncates the activations that it loads by TMA. That is half of the bias of truncating both operands.
    most, bias = (2**-10, 5e-4) if large and not TMA_ROUNDS else (2e-6, 2e-6)
    for ours, expected in zip(actual, passes(F, *map(rounded, tensors)), strict=True):
        error = ours / expected - 1
        assert error.abs().max() < most and error.mean().abs() < bias


def test_the_imitation_truncates_what_is_not_rounded_and_is_off_by_default():
    x, weight, dy = operands(32, 32, 3, channels_last=True)
    exact = torch.nn.grad.conv2d_weight(x.double(), weight.shape, dy.double(), padding=1)
    for tf32, bias in ((False, 0), (True, -7e-4)):
        with tritonops.interpret("sm_90", tf32=tf32):
            y = tritonops.conv2d(x, weight.requires_grad_(), padding=1)
            (dw,) = torch.autograd.grad(y, weight, dy)
        assert (dw / exact - 1).mean().item() == pytest.approx(bias, rel=0.2, abs=1e-6)
        assert torch.allclose(y.double(), F.conv2d(x.double(), weight.double(), padding=1), 2e-6, 0) != tf32


def test_exact_values_and_nan_pass_through_the_rounding():
    x = torch.ones(1, 4, 5, 5)
    x[0, 0, 0, 0], x[0, 0, 4, 4] = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32), torch.inf
    with tritonops.interpret("sm_90", tf32=True):
        y = tritonops.conv2d(x, torch.ones(32, 4, 3, 3))
    torch.testing.assert_close(y, F.conv2d(x, torch.ones(32, 4, 3, 3)), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "filters", "kernel", "channels_last"),
    [(1, 64, 3, True), (1, 64, 1, True), (128, 32, 3, True), (128, 256, 1, False)],
)
def test_rounding_in_the_loop_does_not_race(batch, filters, kernel, channels_last, monkeypatch):
    monkeypatch.setenv("TRITONOPS_PORTABLE", "1")
    row = Row("", "", batch, 32, filters, (32, 32), (kernel,) * 2, (1, 1), (kernel // 2,) * 2, (1, 1))
    main = compile_pass(row, "fprop", Setting("sm_90", torch.float32, channels_last, tf32=True))[-1]
    assert main._plan.arguments["ROUND"][0] and gates.no_race(main) and gates.overlapped(main)


def logit_errors(target):
    """Of pretrained ResNet-50 on a photograph: ours with TF32 imitated, and that of rounding to nearest."""
    import matplotlib.cbook
    import matplotlib.image
    import timm

    pixels = torch.tensor(matplotlib.image.imread(matplotlib.cbook.get_sample_data("grace_hopper.jpg")))
    x = (F.interpolate(pixels.permute(2, 0, 1)[None] / 255, (224, 224), mode="area") - 0.45) / 0.225
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval().requires_grad_(False)
    exact, nearest = copy.deepcopy(model).double()(x.double()), copy.deepcopy(model)
    for layer in nearest.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight.copy_(rounded(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]).float())
    with tritonops.interpret(target, tf32=True) as launches:
        ours = tritonops.optimize(model)(x)
    assert sum(launch._plan.arguments.get("PRECISION") == "tf32" for launch in launches) == 53
    return [((logits - exact).norm() / exact.norm()).item() for logits in (ours, nearest(x))]


@pytest.mark.slow
@pytest.mark.parametrize("target", [None, pytest.param("sm_90", marks=pytest.mark.exhaustive)])
def test_pretrained_resnet_50_is_as_accurate_as_with_rounding(target):
    ours, nearest = logit_errors(target)
    assert 0.5 * nearest < ours < 1.5 * nearest
