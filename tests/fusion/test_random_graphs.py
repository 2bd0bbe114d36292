"""Seeded random programs with shuffled, repeated and unused inputs, shared values, views, writes and scales."""

import copy
import itertools
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import stochastic_depth

import tritonops
from tests.fusion.support import Net, Pair, compiled, conv, image, sharing, step
from tests.fusion.test_precision import as_near_as_eager
from tests.harness import DEVICE, on_kernels
from tritonops.autograd import blocks
from tritonops.fusion.passes import upsampling
from tritonops.kernels.conv import squeeze_excite

INPUTS = 4
# Each line makes {y} of {a} and {b}, or writes to {a}.
LAYERS = ["m.convs[{i}]({a})", "m.convs[{i}]({a})", "m.norms[{i}]({a})", "m.norms[{i}](m.convs[{i}]({a}))"]
# On a CPU, group norm keeps a channels-last layout, but the fake tensors that the pass goes by say that it does not.
LAYERS += ["F.group_norm(m.convs[{i}]({a}), 2, m.norms[{i}].weight).contiguous()"]
LAYERS += ["m.convs[{i}]({a}) * m.norms[{i}].weight[:, None, None] - m.norms[0].bias.view(1, 4, 1, 1)"]
LAYERS += [
    "F.prelu(m.norms[{i}]({a}), m.norms[{i}].bias)",
    "F.prelu(F.group_norm({a}, 2), m.norms[{i}].bias[:1]).contiguous()",
]
LAYERS += [
    "m.convs[2](m.norms[{i}](m.convs[{i}]({a})).add(m.norms[{i} - 1](m.convs[1]({b}))).relu())",
    "m.mlp({a}.repeat(1, 2, 1, 1).permute(0, 2, 3, 1)).permute(0, 3, 1, 2).add({b}.repeat(1, 2, 1, 1))[:, 4:]",
]
# Parameters that are viewed and summed, so that one gradient would serve several.
LAYERS += [
    "F.conv2d({a}, m.convs[1].weight + m.delta.view(4, 4, 3, 3), padding=1)",
    "{a} + (m.table[None] + m.offset.view(1, 4, 5, 5))",
    "m.table * {a} + m.offset.view(4, 5, 5) * {a}",
]
# Chains that are a layer's epilogue: drop path, a scaled residual, a conditioning, and Snake of a shared result.
DROPPED = "stochastic_depth({}, 0.4, 'row')"
FILM = "F.silu({} * (1 + {{b}}[..., :1, :1]) + {{b}}[..., 1:2, :1])"
EPILOGUES = [
    "(" + DROPPED.format("m.norms[{i}](m.convs[{i}]({a}))") + " + {b}).relu()",
    DROPPED.format("m.convs[{i}]({a}) * m.norms[{i}].weight[:, None, None]") + " + {b}",
    "(m.convs[{i}]({a}) * 0.2 + {a}) * 0.2 + {b}",
    *(FILM.format(layer) for layer in ("m.convs[{i}]({a})", "m.norms[{i}]({a})")),
    FILM.format("F.group_norm({a}, 2, m.norms[{i}].weight)") + ".contiguous()",
    "m.convs[0](m.convs[1]((z := m.convs[{i}]({a}) + {b}) + (m.gains * z).sin() ** 2 / (m.gains + 2))) + z",
]
# Squeeze-excites, and norms between convolutions whose input also goes past them.
MAPS = ["F.silu(m.norms[{i}](m.convs[{i}]({a})))", "m.convs[{i}]({a})", "{a}"]
GATES = ["m.convs[0](h.mean((2, 3), keepdim=True)).sigmoid()", "F.adaptive_avg_pool2d(h, 1).tanh().expand_as(h)"]
EXCITED = [f"(h := {each}) * {gate}" for each in MAPS for gate in GATES]
BY_IMAGE = [
    *EXCITED,
    *(f"m.convs[0]({each})" for each in EXCITED[::2]),
    *(f"({each} + {{b}}).relu()" for each in EXCITED[::3]),
]
BY_IMAGE += [
    f"(m.convs[2](F.silu({norm})) + h).contiguous()".replace("X", "h := m.convs[{i}]({a})")
    for norm in ("F.group_norm(X, 2, m.norms[{i}].weight)", "F.instance_norm(X)", "m.norms[{i}](X)")
]
BY_IMAGE += ["F.conv2d(F.silu(m.norms[{i}]({a})), m.convs[1].weight[:, :1], padding=1, groups=4)"]
# Chains with composite functions, chunks, views, casts and several sets of axes. Shared values give several results.
RESPONSE = "(h := {}) + h * (n := h.norm(dim=(2, 3), keepdim=True)) / (n.mean(1, keepdim=True) + 0.1) * m.gains"
GENERATED = [
    *(RESPONSE.format(each) for each in ("F.gelu(m.convs[{i}]({a}))", "{a}")),
    "m.convs[0](" + RESPONSE.format("m.convs[{i}]({a})") + " + m.gains)",
    "F.glu(torch.cat([{a}, {b}], 1), 1)",
    "torch.mul(*m.convs[{i}]({a}).chunk(2, 1)).repeat(1, 2, 1, 1)",
    "((h := {a}.sin())[:, :2].tanh() * h[:, 2:].sigmoid()).repeat(1, 2, 1, 1)",
    *(
        "F.normalize({a} + {b}, dim=1)",
        "F.rms_norm({a} * {b}, (5,), m.offset[:5])",
        "{a} * F.cosine_similarity({a}, {b})[:, None]",
    ),
    "F.layer_norm(({a} + {b}).movedim(1, 3), (4,), m.norms[{i}].weight, m.norms[0].bias).permute(0, 3, 1, 2).tanh()",
    *("{a}.sin().transpose(2, 3) * {b}", "{a} - {a}.mean(1, keepdim=True) * {b}.var((0, 3), keepdim=True)"),
    "({a} > 0).double() * {b}",
]
PURE = [
    *("{a} + {b}", "{b} + {a}", "torch.add({b}, {a})", "{a} * {b}", "{b} - 0.5 * {a}", "{a} + {b}[:1, :, :1]"),
    *("{a}.relu()", "F.relu({a})", "F.silu({a})", "F.leaky_relu({a}, 0.1)", "F.gelu({a})", "{a} * {a}.sigmoid()"),
    *("{a} - {a}.mean((2, 3), keepdim=True)", "F.avg_pool2d(F.pad({a}, (1, 1, 0, 2)), 3, 1)"),
    *("torch.cat([{b}, {a}], 1)[:, 2:6]", "{a}.transpose(2, 3)", "{a}[:]", "{a}.contiguous()", "{a}.double()"),
    *(
        "F.interpolate({a}[..., :3], (5, 5), mode='bilinear') + {b}",
        "torch.cat([{b}, F.interpolate({a}[..., 1:], 5)], 1)[:, 3:7]",
    ),
    *("F.elu({a})", "F.mish({a})"),
    "{a}.contiguous().view(2, -1).view(2, 4, 5, 5)",
]
WRITES = [
    *("{a} += {b}.clone()", "{a}.relu_()", "F.silu({a}, inplace=True)", "{a}.mul_(0.5)", "{a}[:, 1] = 0"),
    *("{a}[:, 2:] -= 1", "F.leaky_relu({a}, 0.2, True)"),
]


def program(seed, layers):
    rng = random.Random(seed)
    names = [f"x{index}" for index in range(INPUTS)]
    lines = [f"def forward(m, {', '.join(rng.sample(names, INPUTS))}):"]
    names = names[1:]  # one input is never used

    def add(template, makes_a_value=True):
        a = names[-1] if rng.random() < 0.6 else rng.choice(names)
        text = template.format(a=a, b=rng.choice(names), i=rng.randrange(3))
        if makes_a_value:
            names.append(f"v{len(lines)}")
        lines.append(f"    {names[-1]} = {text}" if makes_a_value else f"    {text}")

    for _ in range(rng.randint(6, 14)):
        kind = rng.choices([layers, PURE, WRITES], [4, 6, 2])[0]
        add(rng.choice(kind), kind is not WRITES)
    add("F.relu({b} + m.convs[{i}]({a}))")  # at least this can be fused
    lines.append(f"    return {names[-1]}, {', '.join(rng.choices(names, k=rng.randint(1, 3)))}")
    return "\n".join(lines)


def check(seed, way, layers=LAYERS):
    source, scope = program(seed, layers), {"torch": torch, "F": F, "stochastic_depth": stochastic_depth}
    exec(source, scope)
    print(source)
    convs, norms = nn.ModuleList(conv(size=size) for size in (1, 3, 3)), nn.ModuleList(nn.BatchNorm2d(4) for _ in "abc")
    mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    shapes = {"delta": (4, 36), "table": (4, 5, 5), "offset": (100,), "gains": (4, 1, 1)}
    tables = {name: nn.Parameter(0.2 * torch.randn(shape)) for name, shape in shapes.items()}
    pair = Pair(Net(scope["forward"], convs=convs, norms=norms, mlp=mlp, **tables).train(seed % 3 > 0), way)
    inputs = [image(2, 4, 5, 5) for _ in range(INPUTS)]
    inputs[seed % INPUTS] = inputs[seed % INPUTS].contiguous(memory_format=torch.channels_last)
    spy = mock.patch.object(blocks, "Tail", wraps=blocks.Tail)
    convs = mock.patch.object(blocks, "conv_block", wraps=blocks.conv_block)
    beside = mock.patch.object(squeeze_excite, "convolve", wraps=squeeze_excite.convolve)
    with torch.set_grad_enabled(is_differentiable(pair, inputs)), spy as tails, convs as conv_block, beside as gated:
        pair.check(*inputs, kernels=True)
    assert conv_block.call_count + gated.call_count >= source.count("convs") - source.count(".weight[:, :1]")
    made = [blocks.Tail(*call.args) for call in tails.call_args_list]
    last = [conv_block.call_args.args[2], *made[-1:]]  # a norm may take the sum in
    assert any(tail.residual is not None and tail.activation.name == "relu" for tail in last)
    if any(parameter.grad is not None for parameter in pair.oracle.parameters()):
        accumulate_and_clip(pair, inputs)


def accumulate_and_clip(pair, inputs):
    """Add a second step's gradients to those of the first, where PyTorch gives each a memory of its own."""
    ours, theirs = ([parameter.grad for parameter in model.parameters()] for model in (pair.model, pair.oracle))
    assert sharing(ours) <= sharing(theirs)
    if sharing(theirs):
        return
    for model in (pair.ours, pair.oracle):
        torch.manual_seed(0)
        with on_kernels(None, sanitize=False, must_launch=model is pair.ours):
            sum(y.sin().sum() for y in model(*[x.clone().requires_grad_().clone() for x in inputs])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)


def is_differentiable(pair, inputs):
    """PyTorch itself refuses the backward of a program that overwrites what it has saved."""
    probe = Pair(pair.oracle, lambda model: model)
    try:
        probe.check(*inputs)
    except RuntimeError as error:
        assert "inplace" in str(error)
        return False
    finally:
        pair.model.load_state_dict(pair.oracle.state_dict())
    return True


@pytest.mark.parametrize("seed", [*range(9), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(9, 36))])
def test_through_optimize(seed):
    check(seed, tritonops.optimize)


@pytest.mark.parametrize("seed", [100, 101, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(102, 110))])
def test_through_the_backend(seed):
    check(seed, compiled)


@pytest.mark.parametrize("seed", [200, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(201, 212))])
def test_chains_as_epilogues(seed):
    check(seed, compiled if seed % 4 == 3 else tritonops.optimize, EPILOGUES)


@pytest.mark.parametrize("seed", [300, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(301, 310))])
def test_sums_for_each_image(seed):
    with mock.patch.object(blocks.norms, "FEWEST_PIXELS", 1):
        check(seed, compiled if seed % 4 == 3 else tritonops.optimize, BY_IMAGE)


@pytest.mark.parametrize("seed", [400, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(401, 410))])
def test_generated_chains(seed):
    check(seed, compiled if seed % 4 == 3 else tritonops.optimize, GENERATED)


# Each keeps 8 channels, as the gates in a matmul and half precision need.
UNDER_AUTOCAST = [
    *("F.glu(m.halves({a}), 1)", "F.gelu((h := m.halves({a}).chunk(2, 1))[0]) * h[1]", "m.pointwise({a}) + {b}"),
    "m.pointwise(" + RESPONSE.format("F.gelu(m.pointwise({a}))") + ")",
    "F.layer_norm({a}.permute(0, 2, 3, 1), (8,)).permute(0, 3, 1, 2)",
    *("F.group_norm({a}, 2)", "F.normalize({a}, dim=1) + {b}", "{a}.sin().pow(2) + {a}", "{a}.transpose(2, 3)"),
    "F.rms_norm({a}.float() + {b}, (4,)).type_as({a})",
]


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=pytest.mark.slow) for seed in range(8)])
def test_narrow_values_and_gates_under_autocast(seed):
    rng, names, lines = random.Random(seed), ["x"], ["def forward(m, x):"]
    for _ in range(6):
        lines.append(f"    v{len(names)} = " + rng.choice(UNDER_AUTOCAST).format(a=names[-1], b=rng.choice(names)))
        names.append(f"v{len(names)}")
    source, scope = "\n".join([*lines, f"    return m.pointwise({names[-1]}), {rng.choice(names)}"]), {"F": F}
    exec(source, scope)
    print(source)
    members = {"halves": conv(8, 16, 1), "pointwise": conv(8, 8, 1), "gains": nn.Parameter(torch.randn(8, 1, 1))}
    with torch.set_grad_enabled(seed % 2 == 0):
        as_near_as_eager(Net(scope["forward"], **members).to(DEVICE), image(2, 8, 4, 4).float())


# Each makes 8 channels, so that slices are aligned. `join` gives a cat of values to the convolution of its width.
PARTS = ["m.convs[0]({a})", "m.norms[{i}](m.convs[0]({a})).relu()", "F.silu(m.norms[{i}]({a}))", "{a} * {b}.sigmoid()"]
PARTS += ["F.leaky_relu(m.convs[0]({a}) + {b}, 0.1)", "F.max_pool2d({a}, 3, 1, 1)", "{a}.flip(2)", "{a}.cumsum(3)"]
PARTS += ["F.interpolate({a}[..., :2], (4, 4), mode='bilinear')"]
PARTS += ["m.convs[1](F.interpolate(m.halves({a})[..., ::2, :2], scale_factor=2))"]
PARTS += ["join(m, F.interpolate({a}[..., :2, :2], scale_factor=2), {b}).relu()"]
PARTS += ["m.convs[3](F.leaky_relu(F.pixel_shuffle(m.shuffled({a}[..., :2, 1:3]), 2), 0.2))"]
JOINS = ["join(m, {some})", "join(m, {latest})", "join(m, {latest}, normed=True)"]
JOINS += ["join(m, {a}, {b}, join(m, {a}, {b}, normed=True), normed=True)"]
JOINS += ["join(m, *(h := m.halves({a}).relu().chunk(2, 1)), h[{i} % 2] + m.convs[0](h[1]))"]
JOINS += ["join(m, {a}, torch.cat([m.convs[0]({b}), {b}.tanh()], 1))", "torch.cat([{latest}], 1)[:, -8:]"]


def join(m, *parts, normed=False):
    y = torch.cat(parts, 1)
    return m.convs[y.shape[1] // 8 - 1](m.wide_norms[y.shape[1] // 8 - 1](y).relu() if normed else y)


def joining_program(seed):
    """Runs of values are joined again as they grow, as in a dense block. Some are written to, and some returned."""
    rng, names, lines = random.Random(seed), ["x"], ["def forward(m, x):"]
    for _ in range(rng.randint(5, 10)):
        a, b = names[-1], rng.choice(names)
        latest, some = ", ".join(names[-(len(names) % 4 or 4) :]), ", ".join(rng.choices(names, k=rng.randint(1, 4)))
        text = rng.choice(rng.choice([PARTS, JOINS])).format(a=a, b=b, i=rng.randrange(3), latest=latest, some=some)
        names.append(f"v{len(names)}")
        lines += [f"    {names[-1]} = {text}"] + [f"    {b}.mul_(0.5)"] * (rng.random() < 0.05)
    return "\n".join([*lines, f"    return join(m, {names[-1]}, m.convs[0](x)), {rng.choice(names)}"])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
def test_cats_of_shared_values(seed):
    source, scope = joining_program(seed), {"torch": torch, "F": F, "join": join}
    exec(source, scope)
    print(source)
    members = {
        "convs": nn.ModuleList(conv(width, 8, 1 if width % 16 else 3) for width in (8, 16, 24, 32)),
        "halves": conv(8, 16, 1),
        "shuffled": conv(8, 128),
        "norms": nn.ModuleList(nn.BatchNorm2d(8) for _ in "abc"),
        "wide_norms": nn.ModuleList(nn.BatchNorm2d(width) for width in (8, 16, 24, 32)),
    }
    pair, x = (
        Pair(
            Net(
                scope["forward"],
                **members,
            ).train(seed % 3 < 2)
        ),
        image(2, 8, 4, 4),
    )
    x = x.contiguous(memory_format=torch.channels_last) if seed % 2 else x
    at_any_size = mock.patch.object(upsampling, "_pays", return_value=True)
    with torch.set_grad_enabled(seed % 5 < 4 and is_differentiable(pair, [x])), at_any_size:
        pair.check(x, kernels=True, tolerance=1e-8)


# A value in the units of m.scales[{i}] and m.shifts[{i}] may pass through these, and keeps its units.
IN_UNITS = ["{y}.relu()", "F.max_pool2d({y}, 3, 1, 1)", "F.leaky_relu({y}, 0.1)", "F.avg_pool2d({y}, 1)", "{y}[:]"]
IN_UNITS += ["{y} + m.convs[0](x) * m.scales[{i}]"]
UNITS = [(500.0, 101325.0), (0.5, 288.0), (1e-7, 0.0), (3e4, 0.0), (1.0, 0.1)]


def spread_of(tensor):
    """Within a channel, so that a large shift does not count."""
    return tensor.std((0, 2, 3)).mean() if tensor.ndim == 4 else tensor.abs().mean()


def scaled_program(seed):
    """Each layer is scaled and shifted. It then is a result, goes through another op, or goes on to a convolution."""
    rng, lines, results = random.Random(seed), ["def forward(m, x):"], []
    for layer in range(3):
        y, i = f"y{layer}", rng.randrange(len(UNITS))
        lines.append(f"    {y} = m.convs[{layer}](x) * m.scales[{i}] + m.shifts[{i}]")
        lines += [f"    {y} = " + rng.choice(IN_UNITS).format(y=y, i=i) for _ in range(rng.randrange(3))]
        ends = [f"({y} - m.shifts[{i}]) / m.scales[{i}]", "x"] + [f"m.convs[0]({y})"] * (2 if UNITS[i][0] == 1 else 0)
        lines.append(f"    x = {rng.choice(ends)}")
        results += [y] * (lines[-1].endswith("= x") or rng.random() < 0.3)
    return "\n".join([*lines, f"    return m.convs[1](x), {', '.join(results)}"])


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 16))])
def test_large_and_small_scales_under_autocast(seed):
    """Results are as near to float64's as PyTorch's own are, and so are the gradients where those are finite."""
    source, scope, dtype = scaled_program(seed), {"F": F}, (torch.float16, torch.bfloat16)[seed % 2]
    exec(source, scope)
    print(source)
    spread = (torch.rand(4, 1, 1) + 0.5 for _ in itertools.count())
    scales, shifts = (nn.ParameterList(value * next(spread) for value in part) for part in zip(*UNITS, strict=True))
    model = Net(scope["forward"], convs=nn.ModuleList(conv() for _ in range(3)), scales=scales, shifts=shifts)
    model, x = model.to(DEVICE), image().float()
    scales.requires_grad_(seed % 4 > 1), shifts.requires_grad_(False)
    exact, eager = copy.deepcopy(model).double(), copy.deepcopy(model)
    found = [step(exact, exact, [x.double()], {})[0]]
    with torch.autocast(DEVICE, dtype):
        found.append(step(eager, eager, [x], {})[0])
        with on_kernels(None, sanitize=False):
            found.append(step(tritonops.optimize(model), model, [x], {})[0])
    assert not sharing([parameter.grad for parameter in model.parameters()])
    for wanted, theirs, ours in zip(*([*each["results"], *each["gradients"].values()] for each in found), strict=True):
        assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
        if theirs is not None and theirs.isfinite().all():  # medians, since a few kinks fall the other way
            errors = [(each - wanted).abs().median() for each in (ours, theirs)]
            assert ours.isfinite().all() and errors[0] <= 3 * errors[1] + 0.01 * spread_of(wanted)
