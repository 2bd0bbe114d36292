"""Batch norm against its definition in float64, on the kernels and on the PyTorch path."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import tritonops
from tests.harness import DEVICE, assert_close, check, on_kernels, randn
from tritonops.offline import gates
from tritonops.replay.recording import Recording

ACTIVATIONS = ["relu", "leaky_relu", "relu6", "silu", "gelu", "sigmoid", "tanh", "hardswish", "elu", "mish"]
LAYOUTS = pytest.mark.parametrize("channels_last", [False, True])
TRAINING = pytest.mark.parametrize("training", [True, False])
# Compiling every variant takes a while, so the quick tests take the interpreter's own tiles.
TARGETS = pytest.mark.parametrize("target", [None, pytest.param("sm_90", marks=pytest.mark.slow)])
SPLIT = (5, 8, 62, 60)  # several programs share each channel, in both layouts


def _power_of_2(value):
    """With a derivative of 1."""
    return value + (value.sign() * 2 ** value.abs().log2().round() - value).detach()


def oracle(x, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5, **extras):
    axes, shape = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
    rounded = _power_of_2 if extras.get("shift") else lambda value: value
    mean, var = running_mean, running_var
    if training:
        mean, count = x.mean(axes), x.numel() // x.shape[1]
        var = ((x - mean.view(shape)) * rounded(x - mean.view(shape))).mean(axes)
        if running_mean is not None:
            running_mean.lerp_(mean.detach(), momentum)
            running_var.lerp_(var.detach() * count / (count - extras.get("unbiased_running_var", True)), momentum)
    y = (x - mean.view(shape)) * rounded((var + eps) ** -0.5).view(shape)
    if weight is not None:
        y = y * (1 + 0 * weight if extras.get("fix_gamma") else rounded(weight)).view(shape)
    y = y if bias is None else y + bias.view(shape)
    y = y if extras.get("residual") is None else y + extras["residual"]
    if extras.get("activation") == "leaky_relu":
        return F.leaky_relu(y, extras.get("negative_slope", 0.01))
    return getattr(F, extras["activation"])(y) if extras.get("activation") else y


def _check(x, training, residual=None, affine=True, shift=False, target="sm_90", **options):
    """Values, gradients and running statistics on both paths. Returns the kernels' launches."""
    ours = tritonops.shift_batch_norm if shift else tritonops.batch_norm
    wide = torch.promote_types(x.dtype, torch.float32)
    vectors = [randn(x.shape[1], dtype=wide) for _ in range(2 * affine)]
    start = torch.stack([randn(x.shape[1], dtype=wide), 0.5 + randn(x.shape[1], dtype=wide).abs()])
    inputs = [x, *vectors, *([] if residual is None else [residual])]

    def call(function, running, x, *rest):
        added = None if residual is None else rest[-1]
        return function(x, *running, *rest[: 2 * affine], training=training, momentum=0.3, residual=added, **options)

    exact, running, exact_running = functools.partial(oracle, shift=shift), start.clone(), start.cpu().double().clone()
    launches = check(
        functools.partial(call, ours, running), functools.partial(call, exact, exact_running), *inputs, target=target
    )
    assert_close(running, exact_running, "running statistics")

    running, grad, results = start.cpu().clone(), torch.randn(x.shape, dtype=x.dtype), []
    for function, state, cast in [(ours, running, torch.clone), (exact, start.cpu().double(), torch.Tensor.double)]:
        leaves = [cast(tensor.detach().cpu()).requires_grad_() for tensor in inputs]
        y = call(function, state, *leaves)
        results.append([y, *torch.autograd.grad(y, leaves, cast(grad)), state])
    for position, pair in enumerate(zip(*results, strict=True)):
        assert_close(*pair, name=f"result {position} of the PyTorch path")
    return launches


@LAYOUTS
@TRAINING
@pytest.mark.parametrize("shape", [(7, 70), (3, 5, 11), SPLIT, (2, 3, 2, 3, 2, 3)])
def test_any_rank(shape, training, channels_last):
    launches = _check(2 + randn(*shape, channels_last=channels_last), training)
    if shape == SPLIT:
        assert len(launches) == (6 if training else 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtypes(dtype):
    x = randn(*SPLIT, dtype=dtype, channels_last=True)
    _check(x, True, torch.randn_like(x), activation="relu")


@pytest.mark.sampled(one_in=2)
@TARGETS
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_activations(activation, with_residual, target):
    x = randn(6, 5, 4, dtype=torch.float64)
    _check(x, True, 3 * torch.randn_like(x) if with_residual else None, target=target, activation=activation)


@TRAINING
@pytest.mark.parametrize("options", [{"activation": "silu"}, {"activation": "leaky_relu", "negative_slope": -0.5}])
@TARGETS
def test_activations_whose_output_hides_their_derivative(options, training, target):
    _check(randn(*SPLIT, channels_last=True), training, randn(*SPLIT), target=target, **options)


def test_a_broadcast_residual():
    _check(randn(6, 5, 4), True, randn(5, 1), activation="relu")


@TRAINING
@pytest.mark.parametrize("shape", [(6, 5, 4), SPLIT])
@pytest.mark.parametrize("options", [{"affine": False}, {"fix_gamma": True}, {"unbiased_running_var": False}])
@TARGETS
def test_options(options, shape, training, target):
    _check(randn(*shape, channels_last=True), training, target=target, **options)


@TRAINING
@pytest.mark.parametrize(("shape", "dtype"), [((6, 5, 4), torch.float32), (SPLIT, torch.float64)])
def test_shift_batch_norm(shape, dtype, training):
    _check(1 + 3 * randn(*shape, dtype=dtype, channels_last=True), training, shift=True)


def test_shift_batch_norm_scales_by_an_exact_power_of_two():
    x, mean, var = (torch.tensor(v, device=DEVICE) for v in ([[3.0, 3.0, 3.0]], [0.0] * 3, [5.0, 1.0, 1.0]))
    with on_kernels():
        y = tritonops.shift_batch_norm(x, mean, var, torch.tensor([-2.9, 0.0, 1.41], device=DEVICE))
    assert y.tolist() == [[3 * 0.5 * -4, 0, 3]]


def _stats_of(x):
    return torch.stack(torch.var_mean(x.detach().float(), [0, 2, 3], correction=0)[::-1])


@pytest.mark.parametrize("arrange", [lambda stats: stats, lambda stats: stats.double().T.contiguous().T])
def test_given_statistics_save_two_launches_and_give_the_whole_gradient(arrange):
    running, exact_running = torch.ones(2, 8, device=DEVICE), torch.ones(2, 8, dtype=torch.float64)
    launches = check(
        lambda x, w: tritonops.batch_norm(x, *running, w, training=True, stats=arrange(_stats_of(x))),
        lambda x, w: oracle(x, *exact_running, w, training=True),
        *(randn(*SPLIT, channels_last=True), randn(8)),
    )
    assert len(launches) == 1 + 3
    assert_close(running, exact_running)


@pytest.mark.parametrize(("name", "x", "weight"), [("conv2d", (3, 4, 9, 8), (8, 4, 3, 3)), ("linear", (70, 4), (8, 4))])
def test_statistics_from_a_convolution_or_a_linear_layer(name, x, weight):
    def fused(x, weight):
        y, stats = getattr(tritonops, name.removesuffix("2d"))(x, weight, return_stats=True)
        return tritonops.batch_norm(y, None, None, training=True, stats=stats, activation="relu")

    def plain(x, weight):
        return F.batch_norm(getattr(F, name)(x, weight), None, None, training=True).relu()

    launches = check(fused, plain, randn(*x), randn(*weight), target=None)
    assert "welford_kernel" not in [entry.name for entry in launches]


@LAYOUTS
@pytest.mark.parametrize(("shape", "dtype", "mean"), [(SPLIT, torch.float32, 1e4), ((65, 2, 33), torch.float16, 5)])
def test_a_large_mean_does_not_cancel_the_variance(shape, dtype, mean, channels_last):
    x = mean + randn(*shape, dtype=dtype, channels_last=channels_last)
    running, exact = torch.zeros(2, shape[1], device=DEVICE), torch.zeros(2, shape[1], dtype=torch.float64)
    with on_kernels():
        y = tritonops.batch_norm(x, *running, training=True, momentum=1.0)
    expected = oracle(x.cpu().double(), *exact, training=True, momentum=1.0)
    torch.testing.assert_close(y.cpu().double(), expected, rtol=1e-3, atol=1e-3)  # 1e4 is rounded to 5e-4
    torch.testing.assert_close(running.cpu().double(), exact, rtol=1e-4, atol=0)


@TRAINING
@pytest.mark.parametrize("needed", ["x", "weight", "bias", "residual"])
def test_gradients_that_nobody_needs_are_skipped(needed, training):
    inputs = {"x": randn(*SPLIT, channels_last=True), "weight": randn(8), "bias": randn(8), "residual": randn(*SPLIT)}
    exact = {name: tensor.cpu().double() for name, tensor in inputs.items()}

    def gradient(function, tensors):
        x, weight, bias, residual = (tensor.requires_grad_(name == needed) for name, tensor in tensors.items())
        running = torch.ones(2, 8).to(weight)
        y = function(x, *running, weight, bias, training, activation="relu", residual=residual)
        return torch.autograd.grad(y.sum(), tensors[needed])[0]

    with on_kernels() as launches:
        assert_close(gradient(tritonops.batch_norm, inputs), gradient(oracle, exact))
    backward = {"x": 3 if training else 1, "weight": 2, "bias": 2, "residual": 1}[needed]
    assert len(launches) == (3 if training else 1) + backward


@pytest.mark.skipif(DEVICE == "cuda", reason="the interpreter counts the bytes")
@LAYOUTS
def test_passes_over_the_tensor(channels_last):
    shape = (16, 64, 14, 14) if channels_last else (8, 4, 56, 56)
    x = randn(*shape, dtype=torch.bfloat16, channels_last=channels_last).requires_grad_()
    weight, bias, running = randn(shape[1]).requires_grad_(), randn(shape[1]).requires_grad_(), torch.ones(2, shape[1])
    for extras, forward_passes, backward_passes in [
        ({}, 3, 5),
        ({"stats": _stats_of(x)}, 2, 5),
        ({"residual": torch.randn_like(x).requires_grad_()}, 4, 7),
    ]:
        with on_kernels() as forward:
            y = tritonops.batch_norm(x, *running, weight, bias, True, activation="relu", **extras)
        with on_kernels() as backward:
            y.backward(torch.randn_like(y))
        assert gates.few_passes(forward, forward_passes * x.nbytes)
        assert gates.few_passes(backward, backward_passes * x.nbytes)
        assert len(backward) == 3


def test_backward_neither_copies_nor_fills_nor_allocates_a_large_temporary():
    x = randn(*SPLIT, channels_last=True).requires_grad_()
    inputs = x, randn(8).requires_grad_(), randn(8).requires_grad_(), torch.randn_like(x).requires_grad_()
    grad = randn(*SPLIT)
    with on_kernels(target="sm_90" if DEVICE == "cuda" else None, sanitize=False):
        y = tritonops.batch_norm(
            x, None, None, *inputs[1:3], True, activation="relu", residual=inputs[3], fix_gamma=True
        )
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            torch.autograd.grad(y, inputs, grad)
    names = [event.name for event in profile.events()]
    assert not {"aten::fill_", "aten::zero_", "aten::clone", "aten::_to_copy"} & set(names)
    allocations = [
        event.concrete_inputs[0] for event in profile.events() if event.name in ("aten::empty", "aten::empty_strided")
    ]
    assert sum(math.prod(shape) >= x.numel() // 8 for shape in allocations) == 2


class _Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("route", ["eager", "inference mode", "dispatcher", "compile", "func.grad"])
def test_strided_running_statistics_move_exactly_once(route):
    x, running = randn(6, 5, 4), torch.ones(5, 2, device=DEVICE).T
    exact = torch.ones(2, 5, dtype=torch.float64)
    oracle(x.cpu().double(), *exact, training=True)

    def step(x, mean, var):
        return tritonops.batch_norm(x, mean, var, training=True).sum()

    mean, var = (running[0], running[1]) if route != "compile" else (running[0].clone(), running[1].clone())
    routes = {"compile": torch.compile(step, fullgraph=True, backend="aot_eager"), "func.grad": torch.func.grad(step)}
    routes["inference mode"] = torch.inference_mode()(step)
    with on_kernels():
        if route == "dispatcher":
            with _Passing():
                step(x, mean, var)
        else:
            routes.get(route, step)(x, mean, var)
    assert_close(torch.stack([mean, var]), exact)


def test_frozen_statistics_that_change_before_backward_are_noticed():
    x, mean, var = randn(6, 5).requires_grad_(), randn(5), randn(5).abs()
    with on_kernels():
        y = tritonops.batch_norm(x, mean, var)
        tritonops.batch_norm(x, mean, var, training=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_an_empty_batch_leaves_the_running_statistics():
    running = torch.ones(2, 5, device=DEVICE)
    with on_kernels():
        tritonops.batch_norm(randn(0, 5, 3), *running, training=True)
    assert running.eq(1).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": (1, 3, 1)}, ValueError, "more than 1 value per channel"),
        ({"input": (3,)}, ValueError, r"input must be \(N, C, ...\)"),
        ({"running_var": (4,)}, RuntimeError, r"running_var must have shape \(3,\), one per channel, got \(4,\)"),
        ({"running_var": None}, ValueError, "both be tensors or both be None"),
        ({"running_mean": None, "running_var": None, "training": False}, RuntimeError, "evaluation mode"),
        ({"weight": (2,)}, RuntimeError, r"weight must have shape \(3,\)"),
        ({"stats": (2, 4)}, RuntimeError, r"stats must have shape \(2, 3\), got \(2, 4\)"),
        ({"residual": (2, 2, 3, 4)}, RuntimeError, r"residual must broadcast to \(2, 3, 4\)"),
        ({"activation": "softplus"}, ValueError, "activation must be None or one of"),
        ({"eps": 0.0}, ValueError, "eps must be positive"),
        ({"momentum": None}, TypeError, "momentum must be a number, got None"),
    ],
)
def test_bad_arguments_raise_before_anything_changes(change, error, message):
    running = torch.ones(2, 3, device=DEVICE)
    arguments = {"input": randn(2, 3, 4), "running_mean": running[0], "running_var": running[1], "training": True}
    arguments |= {name: randn(*value) if isinstance(value, tuple) else value for name, value in change.items()}
    with on_kernels(must_launch=False) as launches, pytest.raises(error, match=f"batch_norm: .*{message}"):
        tritonops.batch_norm(**arguments)
    assert not launches
    assert running.eq(1).all()


def test_opcheck_with_every_operand():
    x, w = randn(2, 4, 3, 4, channels_last=True), randn(4)
    leaves = [tensor.clone().requires_grad_() for tensor in (x, w, w, x)]
    with on_kernels(None, sanitize=False):
        torch.library.opcheck(torch.ops.tritonops.batch_norm, (*leaves, *[None] * 3, 1e-5, "relu", 0.0, False, False))
        torch.library.opcheck(torch.ops.tritonops.update_running_stats, (w, w.abs(), 0.1, 5, True, randn(2, 4)))


@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_call_that_keeps_coming_is_replayed_with_pytorchs_results(activation, monkeypatch):
    replays, call = [], Recording.__call__
    monkeypatch.setattr(Recording, "__call__", lambda *args: replays.append(1) or call(*args))

    def train(normalize):
        torch.manual_seed(0)
        mean, var, weight, bias = torch.rand(4, 3, dtype=torch.float64).to(DEVICE).unbind()
        mean, var, weight, bias = mean.clone(), var.clone(), weight.clone(), bias.clone()
        found = [weight.requires_grad_(), bias.requires_grad_()]
        for step in range(21):
            x, dy = (torch.randn(2, 3, 5, dtype=torch.float64).to(DEVICE).requires_grad_() for _ in range(2))
            y = normalize(x, mean, var, weight, bias, True, 0.25)
            y = y + normalize(x * 2, mean, var, weight, bias, True, 0.25) if step > 18 else y  # moves them again
            y = y.mul_(2) if step == 18 and not activation else y
            grads = torch.autograd.grad(y, (x, weight, bias), dy, create_graph=step == 19)
            found += [y, *grads, *(torch.autograd.grad(grads[0].square().sum(), (x, weight)) if step == 19 else ())]
        return found, mean, var

    with on_kernels(target=None, sanitize=False) as launches:
        actual = train(lambda *args: tritonops.batch_norm(*args, activation=activation))
    expected = train(lambda *args: (F.relu if activation else torch.positive)(F.batch_norm(*args)))
    torch.testing.assert_close(actual, expected)
    assert launches and len(replays) >= 4
