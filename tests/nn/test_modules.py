"""Each module against its equivalent in torch.nn, or against a padded or reshaped one where it has none."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F

from tests.harness import DEVICE, assert_close, on_kernels, randn
from tritonops import ArgumentError, nn

LINE, PLANE, VOLUME = (2, 4, 9), (2, 4, 7, 6), (2, 4, 4, 5, 4)
TRACKED = {"affine": True, "track_running_stats": True}

TWINS = [
    ("Conv1d", (4, 6, 3, 2, 1), {}, LINE),
    ("Conv1d", (4, 6, 4), {"padding": "same", "padding_mode": "circular"}, LINE[1:]),
    ("Conv2d", (4, 6, (3, 2), 1, (1, 2), 2, 2, False, "reflect"), {}, PLANE),
    ("Conv3d", (4, 6, 2), {"padding": "valid"}, VOLUME),
    ("ConvTranspose1d", (4, 6, 3, 2, 1, 1), {}, LINE),
    ("ConvTranspose2d", (4, 6, 3, 2, 1, 0, 2, False, 2), {}, PLANE),
    ("ConvTranspose3d", (4, 6, 2), {}, VOLUME[1:]),
    ("MaxPool1d", (3, 2, 1, 2, False, True), {}, LINE),
    ("MaxPool2d", (3, 2, 1), {"return_indices": True}, PLANE),
    ("MaxPool3d", (2,), {"ceil_mode": True}, VOLUME),
    ("AvgPool1d", (3, 2, 1, True, False), {}, LINE),
    ("AvgPool2d", (3, 2, 1), {"divisor_override": 5}, PLANE),
    ("AvgPool3d", (2, None, 1, True, False), {}, VOLUME),
    ("LPPool1d", (2, 3, 2), {}, LINE),
    ("LPPool2d", (2, 2), {"ceil_mode": True}, PLANE),
    ("LPPool3d", (4, 2), {}, VOLUME),
    ("AdaptiveMaxPool1d", (4, True), {}, LINE),
    ("AdaptiveMaxPool2d", ((3, None),), {}, PLANE),
    ("AdaptiveMaxPool3d", (2,), {}, VOLUME),
    ("AdaptiveAvgPool1d", (4,), {}, LINE),
    ("AdaptiveAvgPool2d", (1,), {}, PLANE),
    ("AdaptiveAvgPool3d", ((2, 3, None),), {}, VOLUME),
    ("BatchNorm1d", (4,), {"momentum": None}, (9, 4)),
    ("BatchNorm1d", (4,), {"affine": False, "track_running_stats": False}, LINE),
    ("BatchNorm2d", (4, 1e-3, 0.3), {}, PLANE),
    ("BatchNorm3d", (4,), {}, VOLUME),
    ("InstanceNorm1d", (4,), TRACKED, LINE[1:]),
    ("InstanceNorm2d", (4,), {}, PLANE),
    ("InstanceNorm3d", (4,), TRACKED | {"momentum": None}, VOLUME),
    ("GroupNorm", (2, 4), {}, PLANE),
    ("LayerNorm", ((7, 6),), {"bias": False}, PLANE),
    ("LocalResponseNorm", (2, 0.1, 0.5, 2), {}, PLANE),
    ("Linear", (9, 5), {}, LINE),
    ("PReLU", (4, 0.1), {}, PLANE),
    ("Softmax", (1,), {}, PLANE),
    ("LogSoftmax", (-1,), {}, PLANE),
    ("Dropout", (1.0,), {}, LINE),
    ("LeakyReLU", (0.2, True), {}, LINE),
    ("GELU", ("tanh",), {}, LINE),
    *[(name, (), {}, LINE) for name in ("ReLU", "ReLU6", "SiLU", "Hardswish", "Sigmoid", "Tanh")],
]
equivalents = pytest.mark.parametrize(("name", "args", "kwargs", "shape"), TWINS, ids=[case[0] for case in TWINS])


def pair(name, args, kwargs):
    modules = []
    for package in (nn, torch.nn):
        torch.manual_seed(1)
        modules.append(getattr(package, name)(*args, **kwargs))
    return modules


def assert_same_step(ours, theirs, shape):
    """One forward and backward of our float32 module, and of a float64 oracle."""
    x = randn(*shape).requires_grad_()
    exact = x.detach().cpu().double().requires_grad_()
    actual, expected = ours(x.clone()), theirs(exact.clone())
    if isinstance(expected, tuple):
        assert_close(actual[1], expected[1], "indices")
        actual, expected = actual[0], expected[0]
    assert_close(actual, expected)
    grad = torch.randn_like(actual)
    grads = torch.autograd.grad(actual, [x, *ours.parameters()], grad)
    parameters = theirs.parameters() if isinstance(theirs, torch.nn.Module) else ()
    for both in zip(grads, torch.autograd.grad(expected, [exact, *parameters], grad.cpu().double()), strict=False):
        assert_close(*both, "gradient")


def test_every_equivalent_is_in_the_table():
    assert {name for name in nn.__all__ if hasattr(torch.nn, name)} - {"SyncBatchNorm"} == {case[0] for case in TWINS}


@equivalents
def test_a_equivalent_is_built_and_saved_as_pytorchs(name, args, kwargs, shape):
    ours, theirs = pair(name, args, kwargs)
    assert isinstance(ours, type(theirs))
    our_arguments, their_arguments = (inspect.signature(type(module)).parameters.values() for module in (ours, theirs))
    assert [(a.name, a.default, a.kind) for a in our_arguments] == [
        (a.name, a.default, a.kind) for a in their_arguments
    ]
    for module in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(module) is type(ours) and repr(module) == repr(theirs)
        assert list(module.state_dict()) == list(theirs.state_dict())
        torch.testing.assert_close(module.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@equivalents
def test_a_equivalent_trains_and_evaluates_as_pytorchs(name, args, kwargs, shape):
    ours, theirs = pair(name, args, kwargs)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.normal_()
    ours.to(DEVICE).load_state_dict(theirs.state_dict())
    theirs.double()
    with on_kernels(target=None, sanitize=False):
        for training in (True, True, False) if "Norm" in name or name == "Dropout" else (True,):
            assert_same_step(ours.train(training), theirs.train(training), shape)
    for key, value in theirs.state_dict().items():
        assert_close(ours.state_dict()[key], value, key)


def convolved(function, module, pad=(), crop=(), **options):
    def oracle(x):
        y = function(F.pad(x, pad), *(p.detach().cpu().double() for p in module.parameters()), **options)
        return F.pad(y, crop)

    return oracle


def as_line(function):
    return lambda x: function(x.flatten(2)).view(x.shape)


EXTRAS = {
    "same_upper": (
        lambda: nn.Conv2d(4, 6, 3, 2, "same_upper"),
        lambda m: convolved(F.conv2d, m, (0, 1, 1, 1), stride=2),
    ),
    "uneven": (
        lambda: nn.Conv(4, 6, (2, 3), padding=[(0, 2), (1, 0)]),
        lambda m: convolved(F.conv2d, m, (1, 0, 0, 2)),
    ),
    "transposed": (
        lambda: nn.ConvTranspose(4, 6, (3, 3), 2, "same"),
        lambda m: convolved(F.conv_transpose2d, m, crop=(0, -1, 0, -1), stride=2),
    ),
    "max": (
        lambda: nn.MaxPool(3, 2, "same_lower"),
        lambda m: lambda x: F.max_pool2d(F.pad(x, (1, 0, 1, 1), value=-torch.inf), 3, 2),
    ),
    "avg": (
        lambda: nn.AvgPool(2, 1, [(1, 0), (0, 1)], divisor_override=3, dilation=2),
        lambda m: lambda x: F.unfold(F.pad(x, (0, 1, 1, 0)), 2, 2).view(2, 4, 4, 6, 5).sum(2) / 3,
    ),
    "avg1d": (
        lambda: torch.nn.Sequential(torch.nn.Flatten(2), nn.AvgPool1d(2, 1, "same")),
        lambda m: lambda x: F.avg_pool1d(F.pad(x.flatten(2), (0, 1)), 2, 1),
    ),
    "lp": (lambda: nn.LPPool(2, 3, padding=1), lambda m: lambda x: F.lp_pool2d(F.pad(x, (1,) * 4), 2, 3)),
    "adaptive_max": (lambda: nn.AdaptiveMaxPool(2, True), lambda m: torch.nn.AdaptiveMaxPool2d(2, True)),
    "adaptive_avg": (lambda: nn.AdaptiveAvgPool(2), lambda m: torch.nn.AdaptiveAvgPool2d(2)),
    "batch": (lambda: nn.BatchNorm(4), lambda m: as_line(torch.nn.BatchNorm1d(4).double())),
    "instance": (lambda: nn.InstanceNorm(4), lambda m: as_line(F.instance_norm)),
}


@pytest.mark.parametrize("name", EXTRAS)
def test_paddings_and_ranks_that_pytorch_lacks(name):
    build, oracle = EXTRAS[name]
    module = build().to(DEVICE)
    with on_kernels(target=None, sanitize=False):
        assert_same_step(module, oracle(module), PLANE)


def test_four_spatial_axes():
    model = torch.nn.Sequential(nn.Conv(2, 3, (1, 3, 3, 3), padding="same"), nn.BatchNorm(3), nn.MaxPool((1, 2, 2, 2)))
    equivalent = torch.nn.Sequential(
        torch.nn.Conv3d(2, 3, 3, padding=1), torch.nn.BatchNorm3d(3), torch.nn.MaxPool3d(2)
    )
    equivalent[0].load_state_dict({"weight": model[0].weight.squeeze(2), "bias": model[0].bias})
    x = torch.randn(2, 2, 3, 4, 4, 4)
    expected = equivalent.double()(x.double().transpose(1, 2).flatten(0, 1)).unflatten(0, (2, 3)).transpose(1, 2)
    with on_kernels(target=None, sanitize=False):
        assert_close(model.to(DEVICE)(x.to(DEVICE)), expected)


def test_output_size_chooses_the_output_padding():
    ours, theirs = pair("ConvTranspose2d", (4, 6, 3, 3, 1), {})
    x = torch.randn(PLANE)
    for size in ((19, 18), (2, 6, 21, 16)):
        assert_close(ours(x, size), theirs.double()(x.double(), size))
    assert nn.ConvTranspose2d(4, 6, 3, 2, "same_lower")(x, output_size=(15, 12)).shape == (2, 6, 15, 12)
    with pytest.raises(ValueError, match=r"from \(19, 16\) to \(21, 18\)"):
        ours(x, (22, 16))
    with pytest.raises(ValueError, match="2 or 4 entries"):
        ours(x, (19,))


def test_batch_norm_takes_a_residual_and_an_activation():
    x, residual = randn(*PLANE), randn(*PLANE)
    with on_kernels(target=None, sanitize=False):
        y = nn.BatchNorm2d(4, device=DEVICE)(x, residual=residual, activation="leaky_relu", negative_slope=0.3)
    assert_close(y, F.leaky_relu(F.batch_norm(x.double(), None, None, training=True) + residual, 0.3))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: nn.Conv(4, 6, 3), ArgumentError, "one entry for each spatial axis"),
        (lambda: nn.Conv2d(4, 6, 3, padding="full"), ArgumentError, "same_upper"),
        (lambda: nn.Conv2d(4, 6, 3, 2, "same"), ValueError, "strided"),
        (lambda: nn.Conv2d(4, 6, 3, groups=4), ValueError, "divisible"),
        (lambda: nn.ConvTranspose2d(4, 6, 3, padding_mode="reflect"), ValueError, "zeros"),
        (lambda: nn.Conv2d(4, 6, 3)(torch.ones(VOLUME)), RuntimeError, "4 dimensions"),
        (lambda: nn.BatchNorm2d(4)(torch.ones(LINE)), ValueError, "expected 4D"),
        (lambda: nn.BatchNorm(4)(torch.ones(4)), ValueError, "at least 2D"),
        (lambda: nn.InstanceNorm1d(4)(torch.ones(PLANE)), ValueError, "2D or 3D"),
    ],
)
def test_wrong_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_the_modules_compile_in_one_graph_and_export():
    model = torch.nn.Sequential(
        nn.Conv2d(4, 6, 3, 2, "same_upper"), nn.BatchNorm2d(6), nn.ReLU(True), nn.ConvTranspose2d(6, 4, 2),
        nn.InstanceNorm2d(4), nn.MaxPool2d(2), nn.AvgPool(2), torch.nn.Flatten(), nn.Linear(4, 3), nn.Softmax(1),
    )  # fmt: skip
    x = torch.randn(PLANE)
    compiled, exported = copy.deepcopy(model), torch.export.export(copy.deepcopy(model), (x,)).module()
    expected = model(x)
    torch.testing.assert_close(torch.compile(compiled, backend="aot_eager", fullgraph=True)(x), expected)
    torch.testing.assert_close(exported(x), expected)
    torch.testing.assert_close(compiled.state_dict(), model.state_dict())
