"""A map times a gate of its own mean takes eight passes in training, and none of its own in inference."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.fusion.support import WAYS, Net, Pair, conv, fused, image, step
from tests.harness import DEVICE, assert_close, on_kernels
from tests.onnx_import.support import floats, load, parse
from tritonops.fusion.counting import count_step, scratch_copy


def gate(m, means):
    return m.expand(F.relu(m.reduce(means))).sigmoid()


def by_linear(m, means):
    return m.fc(means.reshape(-1, 8)).sigmoid().view(-1, 8, 1, 1)


def efficient_channel_attention(m, a):
    y = m.along(a.mean((2, 3)).view(a.shape[0], 1, -1))
    return a * y.sigmoid().view(a.shape[0], -1, 1, 1).expand_as(a)


def in_place(m, a):
    a = a * gate(m, a.mean((-1, -2), keepdim=True))
    a += m.skip
    return a.relu_()


SPELLINGS = {
    "torchvision": lambda m, a: gate(m, F.adaptive_avg_pool2d(a, 1)) * a,
    "timm": lambda m, a: a * gate(m, a.mean((2, 3), keepdim=True)),
    "ECA": efficient_channel_attention,
    "a window": lambda m, a: a * by_linear(m, F.avg_pool2d(a, a.shape[2:])),
    "flattened": lambda m, a: torch.mul(a, by_linear(m, a.flatten(2).mean(dim=-1))),
    "axis by axis": lambda m, a: a * by_linear(m, a.mean(axis=3, keepdims=True).mean(2).mean(2)),
    "one for each image": lambda m, a: a * a.mean((2, 3), keepdim=True).amax(1, keepdim=True),
    "a residual": in_place,
    "more factors": lambda m, a: F.silu(m.skip + a * gate(m, a.mean((2, 3), keepdim=True)) * 2 * m.scale),
    "no gradient for the mean": lambda m, a: a * gate(m, a.mean((2, 3), keepdim=True).detach()),
}


def network(excite, groups=8, norm=True, activation=nn.SiLU, size=6):
    before = nn.Sequential(conv(8, groups=groups, bias=not norm), *[nn.BatchNorm2d(8)] * norm, activation())
    members = {
        "reduce": conv(8, 2, 1),
        "expand": conv(2, 8, 1),
        "fc": nn.Linear(8, 8),
        "along": nn.Conv1d(1, 1, 3, 1, 1),
    }
    members |= {"skip": nn.Parameter(torch.randn(2, 8, size, size)), "scale": nn.Parameter(torch.randn(8, 1, 1))}
    return Net(lambda m, x: m.after(excite(m, m.before(x))), before=before, after=conv(8, 16, 1), **members)


def counts(launches):
    return collections.Counter(launch.name.removesuffix("_kernel") for launch in launches)


def slow_but(quick, cases):
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize("name", slow_but(["torchvision"], SPELLINGS))
def test_each_spelling_in_training_and_in_inference(name):
    pair, x = Pair(network(SPELLINGS[name])), image(2, 8, 6, 6)
    made = counts(pair.check(x, kernels=True))
    assert [made[kernel] for kernel in ("squeeze", "excite", "excite_sums", "squeeze_excite_backward")] == [1] * 4
    assert not made["batch_norm"] and not made["batch_norm_backward"]
    pair.both(nn.Module.eval)
    with torch.no_grad():
        made = counts(pair.check(x, kernels=True))
    has_sum = name in ("a residual", "more factors")
    assert (made["excite"], made["gated_matmul"]) == (has_sum, not has_sum)
    assert not made["squeeze"] or DEVICE == "cuda"  # whose tiles are larger than these images


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["no norm", "frozen norm", "PReLU", "only the gate trains", "the gate is frozen"])
@pytest.mark.sampled(one_in=2)
def test_maps_of_other_kinds(kind, way):
    model = network(SPELLINGS["timm"], 1, kind != "no norm", (lambda: nn.PReLU(8)) if kind == "PReLU" else nn.ReLU)
    model.train(kind != "frozen norm").before.requires_grad_(kind != "only the gate trains")
    for layer in (model.reduce, model.expand):
        layer.requires_grad_(kind != "the gate is frozen")
    if kind == "only the gate trains":
        model.function = lambda m, x, whole=model.function: whole(m, x.detach())
    pair = Pair(model, WAYS[way])
    for shape in (2, 8, 6, 6), (3, 8, 5, 7), (1, 8, 4, 3):
        assert counts(pair.check(image(*shape), kernels=True))["excite_sums"] == 1
    pair.check(image(2, 8, 6, 6))
    pair.check(image(0, 8, 6, 6))


@pytest.mark.slow
@pytest.mark.parametrize("rank", [1, 3])
def test_other_ranks_and_an_input_as_the_map(rank):
    layer, norm, pool = (getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "BatchNorm", "AdaptiveAvgPool"))

    def forward(m, x):
        a = m.before(x * m.gate(m.pool(x)).tanh())
        return a * m.gate(means := m.pool(a)).sigmoid(), means

    before = nn.Sequential(layer(4, 4, 3, padding=1), norm(4), nn.Hardswish())
    pair = Pair(Net(forward, before=before, gate=layer(4, 4, 1), pool=pool(1)))
    assert counts(pair.check(image(2, 4, *[3, 4, 5][:rank]), kernels=True))["excite"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm", "a residual", "more factors"])
def test_second_derivatives_and_a_backward_in_another_mode(name):
    pair, x, found = Pair(network(SPELLINGS[name])), image(2, 8, 6, 6).requires_grad_(), []
    for run, model in (pair.ours, pair.model), (pair.oracle, pair.oracle):
        with on_kernels(None, sanitize=False, must_launch=run is pair.ours):
            y = run(x)
            (dx,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
            leaves = [x, *model.parameters()]
            second = torch.autograd.grad(dx.square().sum() + y.sum(), leaves, retain_graph=True, allow_unused=True)
        found.append((second, torch.autograd.grad(y.sin().sum(), leaves, allow_unused=True)))
    torch.testing.assert_close(*found, rtol=1e-8, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("stride", [1, 2])
def test_in_inference_a_bottleneck_takes_the_means_of_its_input(stride):
    before = nn.Sequential(conv(4, 8, 1, stride=stride), nn.BatchNorm2d(8))
    members = {"reduce": conv(8, 2, 1), "expand": conv(2, 8, 1), "skip": nn.Parameter(torch.randn(2, 8, 6, 6))}
    pair = Pair(Net(lambda m, x: in_place(m, m.before(x)), before=before, **members).eval())
    with torch.no_grad():
        made = counts(pair.check(image(2, 4, 6 * stride, 6 * stride), kernels=True))
    assert (made["global_pool"], made["excite"]) == ((1, 0) if stride == 1 else (0, 1))


@pytest.mark.slow
def test_an_exported_inference_keeps_the_fusion():
    pair, x = Pair(network(SPELLINGS["timm"]).eval()), image(2, 8, 6, 6)
    program = torch.export.export(pair.ours, (x,))
    assert str(program.graph).count("tritonops.gated_convolution") == 2
    with torch.no_grad(), on_kernels(None):
        torch.testing.assert_close(program.module()(x), pair.oracle(x))
    torch.testing.assert_close(program.module()(x), pair.oracle(x))


@pytest.mark.slow
def test_an_imported_model_trains_as_it_does_unfused():
    constants = {"w": floats(4, 1, 3, 3), "v": floats(4, 4, 1, 1), "scale": floats(4), "var": floats(4) ** 2 + 1}
    body = """c = Conv <pads = [1, 1, 1, 1], group = 4> (x, w)  n = BatchNormalization (c, scale, scale, scale, var)
        a = HardSwish (n)  m = ReduceMean <axes = [2, 3]> (a)  e = Conv (m, v)  g = Sigmoid (e)  p = Mul (a, g)
        y = Conv (p, v)"""
    model, x = parse(f"(float[N, 4, 6, 6] x) => (float[N, 4, 6, 6] y) {{ {body} }}", 17, **constants), image()
    plain, ours = (load(model, fuse=fuse, dtype=torch.float64).train() for fuse in (False, True))
    expected = step(plain, plain, [x], {})
    with on_kernels(None) as launches:
        actual = step(ours, ours, [x], {})
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-9, atol=1e-9)
    assert counts(launches)["excite_sums"] == 1 and not counts(launches)["batch_norm"]
    with torch.no_grad(), on_kernels(None) as launches:
        torch.testing.assert_close(ours.eval()(x), plain.eval()(x))
    assert counts(launches)["gated_matmul"] == 1


def written_between(m, a):
    factors = gate(m, a.mean((2, 3), keepdim=True))
    a[:, 0] = 1
    return a * factors


@pytest.mark.slow
@pytest.mark.parametrize(
    "excite",
    [
        written_between,
        lambda m, a: a * gate(m, a.mean(3, keepdim=True)),
        lambda m, a: a * (a.mean((2, 3), keepdim=True) + m.skip),
        lambda m, a: a * gate(m, F.avg_pool2d(a, 6, divisor_override=5)),
        lambda m, a: a * gate(m, F.avg_pool2d(a, 5)),
    ],
)
def test_what_is_no_squeeze_excite(excite):
    assert not counts(Pair(network(excite, norm=False)).check(image(2, 8, 6, 6), kernels=True))["excite"]


def test_explain_names_its_steps():
    assert "mul+add+relu" in fused(network(in_place).double().to(DEVICE), image(2, 8, 6, 6))


@pytest.mark.slow
@pytest.mark.parametrize("groups, size", [(64, 14), (1, 7), (4, 16)])
@pytest.mark.sampled(one_in=3)
def test_in_half_precision_on_the_plans_of_a_gpu(groups, size):
    before = nn.Sequential(conv(64, groups=groups, bias=False), nn.BatchNorm2d(64), nn.SiLU())
    members = {"before": before, "reduce": conv(64, 8, 1), "expand": conv(8, 64, 1), "after": conv(64, 24, 1)}
    model = Net(lambda m, x: m.after(SPELLINGS["timm"](m, m.before(x))), **members).to(DEVICE, torch.float16)
    exact, ours = copy.deepcopy(model).double(), tritonops.optimize(model)
    x = image(2, 64, size, size).half().contiguous(memory_format=torch.channels_last)
    for training in True, False:
        with torch.set_grad_enabled(training):
            expected, _ = step(exact.train(training), exact, [x.double()], {})
            with on_kernels() as launches:
                actual, _ = step(ours.train(training), model, [x], {})
        assert_close(actual["results"][0], expected["results"][0])
        for name in ["before.0.weight", "before.1.weight", "before.1.bias", "expand.weight"] * training:
            assert_close(actual["gradients"][name], expected["gradients"][name], name)
        assert counts(launches)["excite"] == counts(launches)["squeeze"] == training


@pytest.mark.slow
def test_the_passes_over_the_map():
    def moved(excite, training):
        before = nn.Sequential(conv(256, groups=256, bias=False), nn.BatchNorm2d(256), nn.SiLU())
        members = {"before": before, "reduce": conv(256, 8, 1), "expand": conv(8, 256, 1), "after": conv(256, 32, 1)}
        model = Net(lambda m, x: m.after(excite(m, m.before(x))), **members).bfloat16().train(training)
        forward, backward = count_step(tritonops.optimize(scratch_copy(model)), (x,), {}, training)
        return forward + backward

    x = torch.empty(16, 256, 56, 56, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    own = [
        kernel.bytes
        for kernel in moved(SPELLINGS["timm"], True)
        if "conv" not in kernel.name and "matmul" not in kernel.name
    ]
    assert 8 < sum(each for each in own if each > x.nbytes / 4) / x.nbytes < 8.1
    with_it, without = (sum(k.bytes for k in moved(excite, False)) for excite in (SPELLINGS["timm"], lambda m, a: a))
    assert with_it - without < 0.1 * x.nbytes
