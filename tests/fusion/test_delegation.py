"""What the pass leaves to PyTorch for a real target, and what real models need of it beside that."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.fusion.support import Net, Pair, conv, fused, image, reasons
from tests.harness import DEVICE, on_kernels
from tritonops.fusion.passes import delegation


def gemms(launches):
    return sum(launch.name.startswith(("matmul", "conv_implicit")) for launch in launches)


def test_a_plain_product_stays_with_cublas_and_a_fused_one_does_not():
    model = Net(lambda m, x: m.plain(x) @ m.fused(x).tanh().mT, plain=nn.Linear(6, 5), fused=nn.Linear(6, 5))
    pair, x = Pair(model.eval()), image(2, 3, 6)
    assert fused(model, x) == ["linear+tanh"] and reasons(model, x).count("stays with cuBLAS") == 2
    with torch.no_grad():
        for target, expected in (("sm_90", 1), (None, 3 if DEVICE == "cpu" else 1)):
            with on_kernels(target) as launches:
                torch.testing.assert_close(pair.ours(x), pair.oracle(x))
            assert gemms(launches) == expected


def test_a_lone_channels_first_convolution_goes_by_counted_bytes(monkeypatch):
    monkeypatch.setattr(delegation, "_LARGE", 0)
    narrowing, widening = (nn.Sequential(conv(8, out), nn.ReLU()).eval() for out in (2, 32))
    x = image(2, 8, 6, 6)
    pair = Pair(narrowing)
    with on_kernels() as launches:
        pair.check(x)
    assert not gemms(launches) and "repacking costs more" in reasons(narrowing, x)
    assert fused(widening.double(), x) == fused(narrowing, x.contiguous(memory_format=torch.channels_last))
    assert fused(widening, x) == ["conv2d+relu"]


def scaled_without_gradient(m, x):
    y = m.a(x).relu()
    with torch.no_grad():
        scale = m.b.weight.norm()
    return F.conv2d(y, m.b.weight / scale)


def logs_its_use(m, x):
    y = m.a(x)
    torch._C._log_api_usage_once("a model")
    return ((y + x) / 1.0).relu()


@pytest.mark.parametrize("forward", [scaled_without_gradient, logs_its_use])
def test_what_changes_nothing_ends_no_fusion(forward):
    pair = Pair(Net(forward, a=conv(), b=conv()))
    names = [launch.name for launch in pair.check(kernels=True)]
    assert names.count("epilogue_backward_kernel") == 1, "only the gradient of the result needs a pass of its own"
    assert not any("relu" in name for name in names)


def test_products_share_one_cast_of_their_input():
    model = Net(lambda m, x: m.a(x).tanh() * m.b(x).tanh(), a=nn.Linear(8, 8), b=nn.Linear(8, 8)).to(DEVICE).eval()
    x = torch.randn(4, 8, device=DEVICE)
    with torch.autocast(DEVICE, torch.float16), torch.no_grad(), on_kernels(target=None, sanitize=False):
        torch.testing.assert_close(tritonops.optimize(model)(x), model(x), rtol=0, atol=2e-3)
    with torch.autocast("cpu", torch.float16):
        assert tritonops.explain(model, x).left_to_pytorch == {"aten::_to_copy": 1}


def test_a_float32_linear_layer_after_an_activated_one_has_nothing_to_fuse():
    model = nn.Sequential(nn.Linear(64, 32), nn.Hardswish(), nn.Linear(32, 16))
    (entry,) = tritonops.explain(model, torch.empty(8, 64)).not_fused
    assert entry.where == "2" and "cuBLAS" in entry.reason
