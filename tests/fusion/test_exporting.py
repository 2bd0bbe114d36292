"""`torch.export` of optimized and imported models, and `optimize` of an exported one."""

import copy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.export import Dim

import tritonops
from tests.fusion.support import Net, conv, conv_norm_relu, image, prepared, step
from tests.harness import DEVICE, on_kernels
from tests.onnx_import.support import load, small_network
from tritonops.fusion import exporting
from tritonops.fusion.counting import counted


def launches(model, x):
    """Ours and PyTorch's, on an H100."""
    with counted() as kernels, torch.no_grad():
        model(x)
    return [kernel.name for kernel in kernels]


def ops(program):
    return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


def mixed(m, x):
    y = F.max_pool2d(m.stem(x), 2)
    y = F.silu(m.norm(m.conv(y)) + y)
    y = y * m.gate(y.mean((2, 3), keepdim=True)).sigmoid()
    y = m.last(F.interpolate(y, scale_factor=2.0)[:, :2].float().double())
    return F.gelu(m.head(torch.tanh(y * 2 + 1).mean((2, 3)).view(y.size(0), -1)))


def network():
    layers = {"stem": conv_norm_relu(), "conv": conv(), "norm": nn.BatchNorm2d(4), "gate": conv(size=1)}
    return prepared(Net(mixed, **layers, last=conv(2, 4), head=nn.Linear(4, 3))).eval()


def check(program, oracle, *inputs):
    """Values, layouts and gradients, on the kernels."""
    module = program.module()
    with on_kernels(target=None, sanitize=False):
        actual, forms = step(module, module, inputs, {})
    expected, expected_forms = step(oracle, oracle, inputs, {})
    torch.testing.assert_close(actual, expected)
    assert forms == expected_forms


def test_an_optimized_model_stays_fused_and_can_be_differentiated():
    oracle = copy.deepcopy(model := network())
    program = torch.export.export(ours := tritonops.optimize(model), (x := image(),))
    check(program, oracle, x)
    assert launches(program.module().cpu(), x.cpu()) == launches(ours.cpu(), x.cpu())


@pytest.mark.parametrize("turns_on", [True, False])
def test_an_autocast_block_in_the_forward_is_obeyed(turns_on):
    def forward(m, x):
        y = m.first(x)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=turns_on):
            z = m.second(y.float())
        return y, z, m.last(z.float()).relu()

    model = Net(forward, first=conv_norm_relu(), second=conv_norm_relu(), last=conv()).to(DEVICE).eval()
    x = image().float()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=not turns_on), torch.no_grad():
        with on_kernels(target=None, sanitize=False):
            actual = torch.export.export(tritonops.optimize(model), (x,)).module()(x)
        torch.testing.assert_close(actual, model(x), rtol=0.03, atol=0.03)


def test_an_imported_model_stays_fused():
    ours, x = load(small_network()).double(), image(2, 3, 6, 6)
    program = torch.export.export(ours, (x,), dynamic_shapes=(({0: Dim("batch", max=4096)},),))
    check(program, load(small_network(), fuse=False).double(), x := image(3, 3, 6, 6))
    assert launches(program.module().cpu(), x.cpu()) == launches(ours.cpu(), x.cpu())


@pytest.mark.slow
def test_fusing_narrows_no_range_of_sizes():
    model = prepared(nn.Sequential(conv_norm_relu(), conv(), nn.InstanceNorm2d(4), nn.ReLU(), conv())).eval()
    sizes = {0: Dim("batch", max=64), 2: Dim("height", min=4, max=4096), 3: Dim("width", min=4, max=4096)}
    program = torch.export.export(tritonops.optimize(copy.deepcopy(model)), (image(),), dynamic_shapes=(sizes,))
    assert ops(program).count("tritonops.convolution_norm.default") == 1 and "batch_norm" not in str(ops(program))
    for shape in (3, 4, 5, 9), (1, 4, 70, 70):
        check(program, model, image(*shape))


def test_what_a_hook_keeps_is_exported_and_what_is_excluded_stays():
    def build(wrap):
        torch.manual_seed(0)
        body, kept = nn.Sequential(conv_norm_relu(), conv_norm_relu(), conv_norm_relu()), []
        body[1][2] = body[0][2]  # For a shared module, the export runs the forward on proxies.
        body[0].register_forward_hook(lambda module, args, result: kept.append(result))
        return prepared(Net(lambda m, x: {"y": m.body(x), "kept": kept.pop()}, body=wrap(body))).eval()

    program = torch.export.export(build(lambda body: tritonops.optimize(body, exclude="2")), (x := image(),))
    assert ops(program).count("tritonops.convolution_norm.default") == 2 and "aten.conv2d.default" in ops(program)
    check(program, build(lambda body: body), x)


def test_exclusion_goes_by_the_modules_and_not_by_the_exports_proxies(monkeypatch):
    """A proxy's id is used again once it is freed. Here none is, so no id of one can match by chance."""
    seen, modules = [], nn.Module.modules
    monkeypatch.setattr(nn.Module, "modules", lambda self: (seen.append(each) or each for each in modules(self)))
    test_what_a_hook_keeps_is_exported_and_what_is_excluded_stays()


@pytest.mark.slow
def test_a_size_among_the_results_stays_fused():
    model = prepared(Net(lambda m, x: (y := m.body(x), 2 * y.shape[0]), body=conv_norm_relu())).eval()
    sizes = (({0: Dim("batch", max=64)},),)
    program = torch.export.export(tritonops.optimize(model), (image(),), dynamic_shapes=sizes)
    assert "tritonops.convolution_norm.default" in ops(program)
    torch.testing.assert_close(program.module()(x := image(5, 4, 6, 6)), model(x))


@pytest.mark.slow
def test_a_forward_that_cannot_be_traced_apart_says_that_it_is_unfused(monkeypatch):
    monkeypatch.setattr(exporting, "make_fx", mock.Mock(side_effect=RuntimeError("the cause")))
    model = prepared(conv_norm_relu()).eval()
    with pytest.warns(UserWarning, match="Sequential is exported unfused: the cause"):
        program = torch.export.export(tritonops.optimize(model), (x := image(),))
    torch.testing.assert_close(program.module()(x), model(x))


@pytest.mark.slow
def test_under_autocast_with_a_layer_scale_and_composite_functions():
    def forward(m, x):
        y = x + m.conv(x) * m.scale
        return F.glu(y / (1 + torch.linalg.vector_norm(y, dim=1, keepdim=True)), 1)

    model = Net(forward, conv=conv(8), scale=nn.Parameter(torch.rand(8, 1, 1))).to(DEVICE).eval()
    x = torch.randn(2, 8, 6, 6, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        program = torch.export.export(tritonops.optimize(model), (x,))
        torch.testing.assert_close(program.module()(x), model(x), rtol=0, atol=0.02)
    assert not [name for name in ops(program) if "norm" in name.partition("aten")[2] or "glu" in name]


def gated(m, x):
    y = F.silu(m.norm(m.conv(x)))
    return m.last(y * m.gate(y.mean((2, 3), keepdim=True)).sigmoid())


@pytest.mark.slow
@pytest.mark.parametrize("has_statistics", [True, False])
@pytest.mark.parametrize(
    "forward", [gated, lambda m, x: torch.tanh(m.norm(m.conv(x)) * x.mean((2, 3), keepdim=True) + 0.2 * x)]
)
def test_the_gradients_of_ops_that_only_inference_has(forward, has_statistics):
    norm = nn.BatchNorm2d(8, track_running_stats=has_statistics)
    model = prepared(Net(forward, conv=conv(8), norm=norm, gate=conv(8, size=1), last=conv(8, size=1))).eval()
    program = torch.export.export(tritonops.optimize(copy.deepcopy(model)), (x := image(2, 8, 6, 6),))
    check(program, model, x)


def with_gradients_off(m, x):
    with torch.no_grad():
        y = m.first(x)
    return m.second(y + x)


def with_writes(m, x):
    x.mul_(2)
    return (2 * m.second(m.first(x))).add_(x), x


@pytest.mark.parametrize(
    "forward",
    [
        with_gradients_off,
        pytest.param(with_writes, marks=pytest.mark.slow),
        pytest.param(lambda m, x: m.second(y := m.first(x))[y > 0.1].exp(), marks=pytest.mark.slow, id="masked"),
    ],
)
def test_python_that_the_export_records(forward):
    model = prepared(Net(forward, first=conv_norm_relu(), second=tritonops.optimize(conv_norm_relu()))).eval()
    oracle = copy.deepcopy(tritonops.unoptimize(model))
    program = torch.export.export(tritonops.optimize(model), (image(),))
    assert program.graph_module.print_readable(False).count("tritonops.convolution_norm.default") == 2
    check(program, oracle, image())


@pytest.mark.slow
def test_resnet50_makes_the_launches_of_optimize_in_a_new_process(tmp_path):
    model, x = torchvision.models.resnet50().eval(), torch.randn(2, 3, 64, 64)
    ours = tritonops.optimize(model)
    torch.export.save(torch.export.export(ours, (x,)), tmp_path / "model.pt2")
    with torch.no_grad():
        torch.save((x, copy.deepcopy(model)(x), launches(ours, x)), tmp_path / "expected.pt")
    script = (
        "import sys, torch, tritonops\n"
        "torch.backends.cudnn.allow_tf32 = False\n"
        "module, (x, y, names) = torch.export.load(sys.argv[1]).module(), torch.load(sys.argv[2])\n"
        "torch.testing.assert_close(module(x), y, rtol=0, atol=1e-4 * y.abs().max())\n"
        "from tests.fusion.test_exporting import launches\n"
        "assert (found := launches(module, x)) == names and not any('norm' in name for name in names), (found, names)"
    )
    command = [sys.executable, "-c", script, tmp_path / "model.pt2", tmp_path / "expected.pt"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)


@torch.no_grad()
def test_an_exported_programs_module_can_be_frozen():
    model, x = nn.Sequential(conv(8), nn.Tanh()).to(DEVICE).eval(), torch.randn(2, 8, 4, 4, device=DEVICE)
    ours = tritonops.optimize(torch.export.export(model, (x,)).module(), freeze=True)
    with on_kernels(target=None, sanitize=False) as launches, torch.autocast(DEVICE, torch.float16):
        *_, y = [ours(x) for _ in range(3)]
    assert [launch.name for launch in launches].count("cast_kernel") == 1
    torch.testing.assert_close(y.float(), model(x), rtol=0, atol=0.02)


@pytest.mark.slow
@torch.no_grad()
def test_a_fused_program_is_replayed_frozen_and_joined_in_place():
    def forward(m, x):
        return m.last(torch.cat([m.left(x), F.max_pool2d(m.right(x), 3, 1, 1)], 1))

    model = prepared(Net(forward, left=conv_norm_relu(8), right=conv_norm_relu(8), last=conv_norm_relu(16))).eval()
    ours, x = tritonops.optimize(model, freeze=True), image(2, 8, 6, 6)
    loaded = tritonops.optimize(torch.export.export(ours, (x,)).module(), freeze=True)
    names = []
    for each in (ours, loaded):
        with on_kernels(target=None, sanitize=False):
            each(x)
            with tritonops.record() as second:
                torch.testing.assert_close(each(x), model(x))
        names.append([launch.name for launch in second])
    assert names[0] == names[1] and "cat_kernel" not in names[1]
