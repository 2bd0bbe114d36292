"""A gated linear unit, or without gradients a scale for each image, is part of the matmul next to it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.fusion.support import Net, Pair, conv, image
from tests.fusion.test_autocast import HALF, gpu_autocast
from tests.fusion.test_precision import as_near_as_eager, kernels_of
from tests.harness import DEVICE, on_kernels, randn
from tritonops.autograd.blocks import ConvLayer, LinearLayer
from tritonops.autograd.blocks.glu import glu_block
from tritonops.offline import gates


def net(forward):
    layers = {
        "a": conv(16),
        "wide": conv(16, 32, 1),
        "out": conv(16, 16, 1),
        "up": nn.Linear(16, 32),
        "fc": nn.Linear(16, 16),
    }
    return Net(forward, **layers, **{name: nn.Parameter(torch.randn(16)) for name in "wb"})


def rows(x):
    return x.permute(0, 2, 3, 1).contiguous()


def swiglu(m, x):
    gates, values = m.up(rows(x)).chunk(2, -1)
    return m.fc(F.silu(gates) * values)


def simple_gate(m, x):
    y = m.wide(m.a(x))
    return m.a(y[:, :16] * y[:, 16:])


def response_norm(m, x):
    x = m.a(x)
    h = F.gelu(m.fc(x.permute(0, 2, 3, 1)))
    length = h.norm(p=2, dim=(1, 2), keepdim=True)
    h = h + torch.addcmul(m.b, m.w, h * (length / (length.mean(-1, keepdim=True) + 1e-6)))
    return m.fc(h).permute(0, 3, 1, 2) + x


def wide_stream(m, x):
    """Two blocks of ConvNeXt V2's first stage, whose sums are float32 under autocast."""
    for _ in range(2):
        h = m.a(x)
        x = m.out(h / h.abs().amax((2, 3), keepdim=True)) + x
    return x


def scaled(function):
    def forward(m, x):
        h = m.a(x)
        return m.out(function(h, h.abs().amax((2, 3), keepdim=True), m.b[:, None, None]))

    return forward


# Each with the kernel that it must launch, or None if it only looks like one that would.
CASES = {
    "glu": (lambda m, x: m.a(F.glu(m.wide(m.a(x)), 1)), "glu_matmul_kernel"),
    "swiglu": (swiglu, "glu_matmul_kernel"),
    "simple gate": (simple_gate, "glu_matmul_kernel"),
    "along the height": (lambda m, x: F.glu(m.wide(m.a(x)), 2), None),
    "3×3": (lambda m, x: F.glu(m.a(m.a(x)), 1), None),
    "response norm": (response_norm, "gated_matmul_kernel"),
    "divided": (scaled(lambda h, peak, b: b - h / peak), "gated_matmul_kernel"),
    "wide stream": (wide_stream, "gated_matmul_kernel"),
    "a shift for each image": (scaled(lambda h, peak, b: h * peak - peak), None),
    "a square": (scaled(lambda h, peak, b: h * (h / peak) + b), None),
    "a reciprocal": (scaled(lambda h, peak, b: peak / (h + 9) + b), None),
}
QUICK = ("glu", "response norm")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_values_and_kernels(name):
    forward, kernel = CASES[name]
    model, x = net(forward).to(DEVICE), image(2, 16, 8, 8).float()
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(x.double())
        with gpu_autocast(), torch.autocast(DEVICE, HALF if kernel == "glu_matmul_kernel" else torch.bfloat16):
            eager = model(x)
            with on_kernels(None) as launches:
                ours = tritonops.optimize(model)(x)
    assert (ours.dtype, ours.stride()) == (eager.dtype, eager.stride())
    assert (ours - exact).norm() <= 2 * (eager - exact).norm()
    found = {launch.name for launch in launches} & {"glu_matmul_kernel", "gated_matmul_kernel"}
    assert found == {kernel} - {None} or (DEVICE == "cuda" and not found)  # there the time model decides


@pytest.mark.slow
def test_a_gate_and_a_chain_into_a_slice():
    def forward(m, x):
        h = m.a(x)
        return torch.cat([m.out(h * h.amax((2, 3), keepdim=True)).tanh() * 0.2 + x, m.a(h)], 1)

    with torch.no_grad():
        launches = Pair(net(forward)).check(image(2, 16, 8, 8).to(memory_format=torch.channels_last), kernels=True)
    names = {launch.name for launch in launches}
    assert "cat_kernel" not in names and ("gated_matmul_kernel" in names or DEVICE == "cuda")


def test_in_float16_a_channel_of_zeros_may_be_divided_by_an_epsilon():
    model = net(scaled(lambda h, peak, b: h / (peak + 1e-6))).to(DEVICE)
    model.a.weight.data[0], model.a.bias.data[0], x = 0, 0, image(2, 16, 8, 8).float()
    with torch.no_grad(), gpu_autocast(), on_kernels(None, sanitize=False):
        torch.testing.assert_close(tritonops.optimize(model)(x), model(x), rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    "function",
    [lambda h, peak, b: h - h * (peak > 1.5), lambda h, peak, b: h * (peak > 1.5) + h * (peak > 1)],
    ids=["difference", "sum"],
)
def test_masks_count_as_numbers(function):
    with torch.no_grad():
        Pair(net(scaled(function))).check(image(2, 16, 4, 4), kernels=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glu", "simple gate"])
def test_in_training_a_convolution_stores_both_its_product_and_the_unit(name):
    model, x = net(CASES[name][0]).to(DEVICE), image(2, 16, 8, 8).float()
    as_near_as_eager(model, x)
    names = [kernel.name for kernel in kernels_of(model, x)]
    assert "glu_matmul_kernel" in names and not {"glu_kernel", "gated_kernel", "mul_kernel"} & set(names)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glu", "swiglu"])
def test_an_exported_model_keeps_the_kernel_for_any_batch(name):
    model, x = net(CASES[name][0]).to(DEVICE, HALF).eval(), image(3, 16, 8, 8).to(HALF)
    shapes, some = torch.export.ShapesCollection(), x[:2].clone()
    shapes[some] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(tritonops.optimize(model), (some,), dynamic_shapes=shapes)
    with torch.no_grad(), on_kernels(None) as launches:
        torch.testing.assert_close(program.module()(x), model(x), rtol=0.01, atol=0.01)
    assert "glu_matmul_kernel" in [launch.name for launch in launches]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["swiglu", "response norm", "divided"])
def test_in_float64_with_and_without_gradients(name):
    pair, x = Pair(net(CASES[name][0])), image(2, 16, 8, 8)
    pair.check(x, kernels=True)
    with torch.no_grad():
        pair.check(x, kernels=True)
        pair.check(x)


@pytest.mark.parametrize(
    "m, n, k, kernel",
    [
        (70, 24, 40, "glu_matmul_kernel"),
        (5, 3, 7, "matmul_kernel"),
        pytest.param(300, 136, 264, "glu_matmul_kernel", marks=pytest.mark.slow),
    ],
)
def test_the_kernel_on_an_h100s_plan(m, n, k, kernel):
    x, weight, bias = (randn(*shape, dtype=HALF) / 4 for shape in ((m, k), (2 * n, k), (2 * n,)))
    with on_kernels("sm_90") as launches:
        actual = glu_block(x, LinearLayer(weight, bias), "gelu", False)
    values, opened = F.linear(x.double(), weight.double(), bias.double()).chunk(2, -1)
    torch.testing.assert_close(actual.double(), values * F.gelu(opened), rtol=3e-3, atol=3e-3)
    assert launches[0].name == kernel


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", ["sm_90", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("sm_80", "sm_120", "gfx942"))]
)
@pytest.mark.parametrize("m, n, k", [(12800, 512, 512), (16384, 1280, 320), (200704, 32, 32)])
@pytest.mark.parametrize("training", [False, True])
def test_gates(training, m, n, k, target):
    x, weight, bias = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((m, k), (2 * n, k), (2 * n,)))
    with tritonops.dry_run(target) as launches:
        glu_block(x.T[None].requires_grad_(training), ConvLayer(weight[..., None], bias), "gelu", False)
    (launch,) = launches
    checks = [gates.builds] + [gates.no_spills] * ("sm" in target)
    checks += [gates.tensor_cores, gates.fed_asynchronously] * ("sm" in target and k > 64)
    checks += [gates.overlapped, gates.no_race, gates.no_lost_registers] * (target == "sm_90")
    assert not [(check.__name__, verdict) for check in checks if not (verdict := check(launch))]
