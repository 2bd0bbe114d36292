"""One copy pads a stem's input, does autocast's cast, and serves both fprop and wgrad."""

import copy

import pytest
import torch
from torch import nn

import tritonops
from tests.fusion.support import WAYS, prepared
from tests.harness import DEVICE, assert_close, on_kernels, randn
from tests.kernels.conv_cases import planned_on_a_small_chip
from tritonops.fusion.counting import count_step
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.conv.space_to_depth import Bordered

STEMS = {
    "resnet": lambda: nn.Sequential(nn.Conv2d(3, 24, 3, 2, 1, bias=False), nn.BatchNorm2d(24), nn.ReLU()),
    "patchify": lambda: nn.Sequential(nn.Conv2d(3, 24, 4, 4), nn.ReLU()),
    "audio": lambda: nn.Sequential(nn.Conv1d(1, 24, 5), nn.BatchNorm1d(24)),
}


@pytest.mark.parametrize(
    ("name", "way", "channels_last"),
    [
        ("resnet", "optimize", False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("patchify", "optimize", True), ("audio", "optimize", False), ("resnet", "backend", True)]
        ),
    ],
)
def test_it_gives_the_bits_of_a_cast_beforehand(name, way, channels_last):
    model = prepared(STEMS[name]()).float().eval()
    fast, (_, channels, *kernel) = WAYS[way](model), model[0].weight.shape
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16), on_kernels(None):
        for _ in range(3):  # the last is replayed
            x = randn(2, channels, *[8] * len(kernel), channels_last=channels_last)
            actual, expected = fast(x), fast(x.bfloat16())
            assert torch.equal(actual, expected) and actual.stride() == expected.stride()
            assert actual.dtype == torch.bfloat16


def test_no_kernel_casts_the_input():
    model, x = STEMS["resnet"]().eval(), torch.empty(64, 3, 224, 224)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        wide, narrow = (tritonops.explain(model, each).after.forward.bytes for each in (x, x.bfloat16()))
    assert wide - narrow == x.nbytes // 2


def test_in_training_the_input_may_be_overwritten_before_backward():
    model, x = STEMS["resnet"]().to(DEVICE), randn(2, 3, 8, 8)
    with torch.autocast(DEVICE, torch.bfloat16), on_kernels(None):
        y = tritonops.optimize(model)(x)
        x.fill_(torch.nan)
        y.float().square().sum().backward()
    assert model[0].weight.grad.isfinite().all()


@pytest.mark.skipif(DEVICE == "cuda", reason="it counts for an H100")
@pytest.mark.parametrize("layer", [(64, 7, 2, 3), (32, 3, 2, 1), (96, 4, 4)], ids=["7×7", "3×3", "patchify"])
def test_a_training_step_copies_the_input_once(layer):
    model, x = nn.Sequential(nn.Conv2d(3, *layer), nn.ReLU()), torch.empty(48, 3, 256, 192)
    with torch.autocast("cpu", torch.bfloat16):
        forward, backward = count_step(tritonops.optimize(model), (x,), {}, backward=True)
    copies = [each for each in forward + backward if each.name in ("aten::_to_copy", "border_kernel", "repack_kernel")]
    assert x.nbytes < sum(each.bytes for each in copies) < 1.75 * x.nbytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "sizes", "copies"),
    [
        (lambda: nn.Conv2d(3, 40, 7, 2, 3), (61, 70), 1),
        (lambda: nn.Conv2d(1, 24, (3, 5), (3, 2), (1, 0)), (44, 43), 1),
        (lambda: nn.Conv2d(3, 24, 3, 1, 1), (30, 33), 2),  # with an odd stride, wgrad's windows need wider pixels
        (lambda: nn.Conv1d(2, 32, 9, 4, 4), (301,), 1),
        (lambda: nn.Conv3d(3, 24, 3, 2, 1), (19, 24, 26), 1),
    ],
    ids=["7×7", "uneven", "stride 1", "1-D", "3-D"],
)
def test_a_large_stem_trains_on_the_copy_with_a_border(layer, sizes, copies, monkeypatch):
    monkeypatch.setattr(ConvProblem, "is_huge", True)
    monkeypatch.setattr(Bordered, "pays", True)
    model = nn.Sequential(layer(), nn.Tanh()).to(DEVICE)
    oracle, x = copy.deepcopy(model).bfloat16().double(), randn(2, model[0].in_channels, *sizes)
    expected = oracle(x.bfloat16().double())
    with planned_on_a_small_chip(3, lambda config: config.box), on_kernels() as launches:
        with torch.autocast(DEVICE, torch.bfloat16):
            y = tritonops.optimize(model)(x)
        y.backward(grad := torch.randn_like(y))
    expected.backward(grad.double())
    assert_close(y, expected)
    assert_close(model[0].weight.grad.bfloat16(), oracle[0].weight.grad)
    assert sum(launch.name == "border_kernel" for launch in launches) == copies or DEVICE == "cuda"


@pytest.mark.slow
@pytest.mark.parametrize("is_direct", [True, False])
def test_pixels_that_no_window_reads_do_not_reach_a_large_stems_gradient(is_direct, monkeypatch):
    monkeypatch.setattr(ConvProblem, "is_huge", True)
    monkeypatch.setattr(Bordered, "pays", True)
    model = nn.Sequential(nn.Conv2d(3, 32, 3, 2), nn.Tanh()).to(DEVICE)
    oracle, x = copy.deepcopy(model).bfloat16().double(), randn(2, 3, 24, 28)
    x[..., -1] = x[..., -1, :] = torch.nan
    expected = oracle(x.bfloat16().double())
    with planned_on_a_small_chip(3, lambda config: config.box), on_kernels() as launches:
        with torch.autocast(DEVICE, torch.bfloat16):
            y = tritonops.conv(x, *model.parameters(), 2).tanh() if is_direct else tritonops.optimize(model)(x)
        y.backward(grad := torch.randn_like(y))
    expected.backward(grad.double())
    assert {"border_kernel", "conv_wgrad_tma"} <= {launch.name for launch in launches} or DEVICE == "cuda"
    assert model[0].weight.grad.isfinite().all()
    assert_close(model[0].weight.grad.bfloat16(), oracle[0].weight.grad)
