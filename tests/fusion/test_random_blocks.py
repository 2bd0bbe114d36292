"""Seeded programs of the blocks that fuse across layers, disturbed at each step as a user's code may disturb them."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import stochastic_depth

import tritonops
from tests.fusion.support import Net, Pair, compiled, conv, image, sharing, strides_that_matter
from tests.harness import DEVICE, on_kernels
from tritonops.autograd.blocks import by_algebra, stacked
from tritonops.fusion import partition

LAYERS = {
    "widen": lambda: conv(8, 16, 1, bias=False),
    "strided": lambda: conv(8, 16, 1, bias=False, stride=2),
    "biased": lambda: conv(8, 16, 1),
    "dense": lambda: conv(8, 16, bias=False),
    "narrow": lambda: conv(16, 8, 1, bias=False),
    "depthwise": lambda: conv(16, groups=16, bias=False),
    "halving": lambda: conv(16, groups=16, stride=2),
    "norm": lambda: nn.BatchNorm2d(16),
    "bare_norm": lambda: nn.BatchNorm2d(16, affine=False),
    "last_norm": lambda: nn.BatchNorm2d(8),
    "gate": lambda: conv(16, 16, 1),
    "layer_norm": lambda: nn.LayerNorm(8),
    "up": lambda: nn.Linear(8, 16),
    "down": lambda: nn.Linear(16, 8),
}
# A block takes x, of 8 channels, to 8 channels of the same size. Each step is one of the choices between bars. In it,
# h is the result of the step before, s the one that was last marked with "s =", and a name in capitals is a layer.
ACTIVATION = "h.relu() | h.relu_() | F.silu(h) | F.leaky_relu(h, 0.1) | F.hardswish(h) | h.tanh() | h"
NORM = "NORM(h) | NORM(h) | BARE_NORM(h)"
NARROW = ["NARROW(h)", "LAST_NORM(h) | h", "h + x | h.relu() | h"]
POOL = "F.max_pool2d(h, 3, 2, 1) | F.max_pool2d(h, 2)"
MLP = [
    "x.permute(0, 2, 3, 1)",
    "LAYER_NORM(h) | h",
    "UP(h)",
    "F.gelu(h) | h.relu()",
    "DOWN(h)",
    "h.permute(0, 3, 1, 2)",
]
RESTORE = "F.interpolate(h, x.shape[2:])"
ADD = ["h | h | stochastic_depth(h, 0.4, 'row')", "h + s | h.add_(s) | s + h", "h.relu() | h.relu_() | F.silu(h)"]
EXCITE = [
    "s = h",
    "h.mean((2, 3), keepdim=True) | F.adaptive_avg_pool2d(h, 1)",
    "GATE(h)",
    "h.sigmoid() | F.hardsigmoid(h)",
    "s * h | h * s",
]
BLOCKS = {
    "expansion": ["WIDEN(x)", NORM, ACTIVATION, *NARROW],
    "residual": ["s = DENSE(x).relu() | x.repeat(1, 2, 1, 1)", "WIDEN(x)", NORM, *ADD, *NARROW],
    "shortcut": ["WIDEN(x) | DENSE(x)", "s = NORM(h)", "WIDEN(x) | BIASED(x)", NORM, *ADD, *NARROW],
    "stride": ["STRIDED(x)", "s = NORM(h)", "F.avg_pool2d(x, 2)", "WIDEN(h)", NORM, *ADD, "NARROW(h)", RESTORE],
    "stem": ["DENSE(x) | WIDEN(x)", NORM, ACTIVATION, POOL, "NARROW(h)", RESTORE],
    "mlp": [*MLP, "h * m.gains | h", "x + h"],
    "depthwise": ["WIDEN(x) | BIASED(x)", NORM + " | h", ACTIVATION, "DEPTHWISE(h)", NORM, ACTIVATION, *NARROW],
    "halving": ["WIDEN(x) | DENSE(x)", NORM, ACTIVATION, "HALVING(h)", ACTIVATION, "NARROW(h)", RESTORE],
    "excite": ["BIASED(x)", "DEPTHWISE(h) | h", NORM + " | h", ACTIVATION, *EXCITE, *NARROW],
    "excite and add": ["WIDEN(x)", NORM, *EXCITE, "h + x.repeat(1, 2, 1, 1)", ACTIVATION, "NARROW(h)"],
}
# What may follow a step. {v} is one of the latest values.
DISTURBANCES = [
    *("results.append({v})", "results.append({v}.sin().sum(1))", "results.append({v}.detach() * 2)"),
    *("{v}.mul_(0.5)", "{v}[:, 1] = 0", "with torch.no_grad(): results.append({v}.cos())"),
    "results.append(m.layers[0].weight.square().sum())",
]
# What may be done to a layer.
CHANGES = [
    lambda layer: layer.requires_grad_(False),
    lambda layer: [each.requires_grad_(False) for each in [*layer.parameters()][:1]],
    lambda layer: [each.requires_grad_(False) for each in [*layer.parameters()][1:]],
    lambda layer: [each.register_hook(torch.sin) for each in layer.parameters() if each.requires_grad],
    lambda layer: layer.train(not layer.training),
    lambda layer: layer.register_forward_hook(lambda _, inputs, y: y * 0.5),
    lambda layer: layer.register_forward_hook(lambda own, inputs, y: setattr(own, "seen", (inputs[0], y))),
    lambda layer: layer.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1),
]


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(by_algebra, "pays", lambda *_: True)
    monkeypatch.setattr(stacked, "pays", lambda *_: True)
    monkeypatch.setattr(stacked, "is_suited", lambda _: True)


def program(rng, blocks):
    """Return the source of a forward, and the kinds of its layers. One that is called twice shares its weights."""
    lines, kinds, values = ["results = []", "x = x0"], [], ["x0"]
    for block in blocks:
        for step in BLOCKS[block]:
            marks, text = step.startswith("s = "), rng.choice(step.removeprefix("s = ").split(" | "))
            for kind in (kind for kind in LAYERS if text.startswith(kind.upper() + "(")):
                is_shared = kind in kinds and rng.random() < 0.3
                kinds += [kind] * (not is_shared)
                text = text.replace(kind.upper(), f"m.layers[{kinds.index(kind) if is_shared else len(kinds) - 1}]")
            values.append(f"v{len(values)}")
            lines.append(
                "with torch.no_grad(): " * (rng.random() < 0.03) + f"{'s = ' * marks}h = {values[-1]} = {text}"
            )
            if rng.random() < 0.12:
                lines.append(rng.choice(DISTURBANCES).format(v=rng.choice(values[-4:])))
        lines.append("x = h")
    return "\n    ".join(["def forward(m, x0):", *lines, "return [x, *results]"]), kinds


def differentiate(function, model, x, seed):
    """Take one of several kinds of step, and return all that it shows."""
    rng, leaf = random.Random(seed), x.clone().requires_grad_(seed % 7 > 0)
    kind = rng.choice(["plain", "plain", "twice", "some", "second", "overwriting"])
    torch.manual_seed(seed)
    results = function(given := leaf.clone())
    results += [each for layer in model.layers for each in vars(layer).pop("seen", ())]
    shown = {"results": [each.detach().clone() for each in (*results, given)]}
    shown["forms"] = [(each.requires_grad, strides_that_matter(each)) for each in results]
    if kind == "overwriting":
        rng.choice([given, *results]).mul_(2)
    loss = sum((each + place).sin().sum() for place, each in enumerate(results) if not place or rng.random() < 0.7)
    leaves = [each for each in (leaf, *model.parameters()) if each.requires_grad]
    if loss.requires_grad:
        if kind == "second":
            slopes = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
            loss = loss + 0.01 * sum(each.tanh().sum() for each in slopes)
        elif kind == "twice":
            loss.backward(retain_graph=True)
        loss.backward(inputs=rng.sample(leaves, min(2, len(leaves))) if kind == "some" else None)
    grads = [each.grad for each in leaves]
    return shown | {"gradients": grads, "state": dict(model.state_dict())}, sharing(grads)


def draw(seed, trains):
    """Draw until PyTorch itself accepts the step. It refuses one that overwrites what it has saved."""
    rng = random.Random(seed)
    while True:
        source, kinds = program(rng, [[*BLOCKS][seed % len(BLOCKS)], *rng.sample([*BLOCKS], rng.randrange(2))])
        exec(source, scope := {"torch": torch, "F": F, "stochastic_depth": stochastic_depth})
        layers, gains = nn.ModuleList(LAYERS[kind]() for kind in kinds), nn.Parameter(torch.randn(8, 1, 1))
        model = Net(scope["forward"], layers=layers, gains=gains).train(trains).to(DEVICE, torch.float64)
        changes = [(place, rng.choice(CHANGES)) for place in range(len(kinds)) if rng.random() < 0.15]
        x = image(2, 8, 4, 4).contiguous(memory_format=rng.choice([torch.channels_last, torch.contiguous_format]))
        try:
            differentiate(probe := changed(copy.deepcopy(model), changes), probe, x, seed)
        except RuntimeError as error:
            assert "inplace" in str(error) or "in-place" in str(error) or "not implemented" in str(error)
        else:
            print(source, kinds, [(place, CHANGES.index(change)) for place, change in changes], sep="\n")
            return model, changes, x


def changed(model, changes):
    for place, change in changes:
        change(model.layers[place])
    return model


def check(seed, trains):
    """Return the names of the kernels that ran."""
    model, changes, x = draw(seed, trains)
    pair = Pair(model, compiled if seed % 11 == 10 else tritonops.optimize)
    changed(pair.model, changes), changed(pair.oracle, changes)
    with torch.set_grad_enabled(trains or seed % 9 == 8), on_kernels(None, sanitize=False) as launches:
        for _ in range(2):  # the second call is replayed, and adds to the gradients of the first
            expected, shared = differentiate(pair.oracle, pair.oracle, x, seed)
            actual, ours = differentiate(pair.ours, pair.model, x, seed)
            torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-7)
            assert ours <= shared
    return {launch.name for launch in launches}


ALGEBRA, POOLED, DEPTHWISE = "algebra_gradients_kernel", "norm_pool_backward_kernel", "conv_depthwise_backward"
EXCITED, STACKED = "excite_kernel", "stacked_matmul_kernel"


def seeds(count, reaching):
    """The seeds that are known to reach some kernels run with the slow tests, and the others with the exhaustive."""
    marks = {True: pytest.mark.slow, False: pytest.mark.exhaustive}
    return [pytest.param(seed, reaching.get(seed, set()), marks=marks[seed in reaching]) for seed in range(count)]


@pytest.mark.parametrize(
    "seed, kernels",
    seeds(60, {0: {DEPTHWISE}, 2: {ALGEBRA}, 14: {POOLED}, 26: {ALGEBRA, EXCITED}, 27: set(), 38: {POOLED, EXCITED}}),
)
def test_in_training(seed, kernels, monkeypatch):
    if seed % 4 == 3:
        monkeypatch.setattr(partition, "_MOST_STAGE_BYTES", 0)
    assert kernels <= check(seed, trains=True)


@pytest.mark.parametrize("seed, kernels", seeds(30, {0: {STACKED}, 5: {STACKED}, 8: {EXCITED}}))
def test_in_inference(seed, kernels):
    assert kernels <= check(seed, trains=False)
