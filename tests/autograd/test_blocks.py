"""Blocks, alone and chained, against the same steps in PyTorch."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_function, nop
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.harness import DEVICE, assert_close, on_kernels, randn
from tests.kernels.conv_cases import planned_as_large
from tritonops import dry_run
from tritonops.autograd.blocks import ConvLayer, LinearLayer, Norm, block
from tritonops.autograd.blocks.plan import ConvBlockPlan, Tail, plan_conv_block
from tritonops.autograd.blocks.products import checked_call
from tritonops.errors import ArgumentError
from tritonops.kernels.arguments import Activation
from tritonops.kernels.gemm import matmul_plan

ACTIVATIONS = [None, "relu", "leaky_relu", "relu6", "silu", "gelu", "hardswish", "tanh"]


def conv_of(module):
    window = module.stride, module.padding, module.dilation, module.groups, module.padding_mode
    return ConvLayer(module.weight, module.bias, *window, module.transposed, module.output_padding)


def norm_of(module):
    if module is None:
        return None
    vectors = module.running_mean, module.running_var, module.weight, module.bias
    training = module.training or module.running_mean is None
    return Norm(*vectors, training, module.momentum, module.eps, True, module.num_batches_tracked)


def activate(y, name):
    return getattr(F, name)(y) if name else y


def batch_norm(channels, **options):
    module = nn.BatchNorm2d(channels, **options)
    for vector in (module.weight, module.bias, module.running_mean, module.running_var):
        if vector is not None:
            nn.init.uniform_(vector, 0.5, 1.5)
    return module


class Chain(nn.Module):
    """first → norm → (+ x) → activation → second, and what `second` took is also added to its result if `skip`."""

    def __init__(self, second, norm=True, activation="relu", residual=False, skip=False, channels=8):
        super().__init__()
        self.first, self.second = nn.Conv2d(channels, channels, 1, bias=not norm), second
        self.norm = batch_norm(channels) if norm else None
        self.activation, self.residual, self.skip = activation, residual, skip

    def forward(self, x):
        y = self.first(x)
        y = self.norm(y) if self.norm else y
        y = activate(y + x if self.residual else y, self.activation)
        return self.second(y), y * y if self.skip else x.sum()

    def fused(self, x):
        residual = x if self.residual else None
        y = block(x, conv_of(self.first), norm_of(self.norm), residual, self.activation, defer_backward=True)
        if not self.skip:
            return block(y, conv_of(self.second)), x.sum()
        result, y = block(y, conv_of(self.second), return_input=True)
        return result, y * y


def compare(model, x, fused=Chain.fused, **context):
    """Results, gradients and buffers against a float64 copy. Returns the launches of backward."""
    exact, model = copy.deepcopy(model).double(), model.to(DEVICE, x.dtype)
    exact.load_state_dict(model.state_dict())
    inputs = x.detach().cpu().double().requires_grad_(), x.detach().requires_grad_()
    expected = exact(inputs[0])
    grads = [torch.randn_like(result).to(x.dtype) for result in expected]
    torch.autograd.backward(expected, [grad.double() for grad in grads])
    with on_kernels(**context) as launches:
        actual = fused(model, inputs[1])
        forward = len(launches)
        torch.autograd.backward(actual, [grad.to(DEVICE) for grad in grads])
    for ours, theirs in zip((*actual, *model.buffers()), (*expected, *exact.buffers()), strict=True):
        assert_close(ours, theirs)
    for (name, ours), theirs in zip(
        [("x", inputs[1]), *model.named_parameters()], [inputs[0], *exact.parameters()], strict=True
    ):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            assert_close(ours.grad, theirs.grad, name)
    return launches[forward:]


def names_of(launches):
    return [launch.name for launch in launches]


SECONDS = {
    "3x3": lambda: nn.Conv2d(8, 16, 3, padding=1),
    "1x1": lambda: nn.Conv2d(8, 16, 1, bias=False),
    "strided, with phases that have no tap": lambda: nn.Conv2d(8, 8, 1, 2, bias=False),
    "depthwise": lambda: nn.Conv2d(8, 8, 3, 2, 1, groups=8),
    "grouped": lambda: nn.Conv2d(8, 8, 3, groups=2),
    "patches": lambda: nn.Conv2d(8, 8, 2, 2),
    "transposed": lambda: nn.ConvTranspose2d(8, 4, 3, 2, output_padding=1),
    "reflect": lambda: nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
}


@pytest.mark.parametrize("seed", range(24))
def test_random_chains(seed):
    rng = random.Random(seed)
    second = list(SECONDS.values())[seed % len(SECONDS)]()
    model = Chain(second, rng.random() < 0.7, rng.choice(ACTIVATIONS), rng.random() < 0.5, rng.random() < 0.5)
    for parameter in model.parameters():
        parameter.requires_grad_(rng.random() < 0.85)
    x = randn(2, 8, 6, 6, dtype=torch.float64, channels_last=rng.random() < 0.7)
    compare(model.train(rng.random() < 0.7), x, target=None)


@pytest.mark.parametrize("second", ["3x3", "1x1", "depthwise"])
def test_dgrad_does_the_start_of_batch_norms_backward(second):
    model = Chain(SECONDS[second](), residual=second != "depthwise", skip=second != "depthwise")
    model = model.to(memory_format=torch.channels_last)
    names = names_of(compare(model, randn(3, 8, 9, 9, channels_last=True)))
    assert names.count("batch_norm_backward_kernel") == 1
    assert names.count("partial_sums_kernel") == 1 + (second == "depthwise")  # whose wgrad sums the bias's gradient
    assert names.count("epilogue_backward_kernel") == (second == "3x3")


def test_dgrad_does_the_start_of_a_convolutions_backward():
    model = Chain(SECONDS["1x1"](), norm=False).to(memory_format=torch.channels_last)
    names = names_of(compare(model, randn(3, 8, 9, 9, channels_last=True)))
    assert "partial_sums_kernel" in names and "epilogue_backward_kernel" not in names


@pytest.mark.parametrize("split", [False, True])
def test_the_tma_kernel_does_dact_too(split):
    def pick(choices):
        boxes = [choice for choice in choices if choice.box is not None] or choices
        return next((choice for choice in boxes if (choice.splits > 1) == split), boxes[0])

    model = Chain(nn.Conv2d(32, 32, 3, padding=1, bias=False), activation="silu", skip=True, channels=32)
    with planned_as_large(pick):
        x = randn(2, 32, 7, 7, dtype=torch.bfloat16, channels_last=True)
        names = names_of(compare(model.to(memory_format=torch.channels_last), x))
    assert "conv_implicit_gemm_tma" in names or DEVICE == "cuda"


@pytest.mark.parametrize("training", [True, False])
def test_a_turned_matmul_makes_statistics_and_does_dact_in_halves(training):
    def pick(choices):  # A norm gets this tile only with ReLU, whose kink would not survive the rounding.
        offered = (choice for choice in choices if choice.tile[:2] == (128, 128))
        return next(offered, choices[0]._replace(tile=choices[0].tile._replace(m=128, n=128), tiles=2))

    tail = {"activation": "silu"} if training else {"residual": True}  # a frozen norm is fused only with a residual
    model = Chain(nn.Conv2d(32, 32, 1, bias=False), **tail, skip=True, channels=32).train(training)
    with planned_as_large(pick), mock.patch.object(matmul_plan, "_WORTH_TMA", 0):
        x = randn(3, 32, 8, 8, dtype=torch.bfloat16, channels_last=True)
        launches = compare(model.to(memory_format=torch.channels_last), x)
    assert any(launch._plan.arguments.get("SLICES") == 2 for launch in launches) or DEVICE == "cuda"


@pytest.mark.parametrize("second", ["3x3", "reflect"])
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("activation", ["leaky_relu", "silu"])
def test_second_derivatives_through_a_chain(activation, norm, second):
    model = Chain(SECONDS[second](), norm, activation, residual=activation != "silu", skip=True)
    model = model.to(DEVICE, torch.float64)
    x = randn(2, 8, 5, 5, dtype=torch.float64).requires_grad_()

    def penalty_gradients(function):
        loss, leaves = sum(result.sin().sum() for result in function(x)), [x, *model.parameters()]
        grads = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    with on_kernels(None):
        actual = penalty_gradients(model.fused)
    for pair in zip(actual, penalty_gradients(model), strict=True):
        assert_close(*pair)


def test_backward_in_another_mode_and_under_checkpointing():
    def elsewhere(model, x):
        with on_kernels(None):
            return model.fused(x)

    model, x = (
        Chain(SECONDS["3x3"](), activation="silu").to(DEVICE, torch.float64),
        randn(2, 8, 5, 5, dtype=torch.float64),
    )
    expected = torch.autograd.grad(model(x)[0].sin().sum(), model.parameters())
    for pair in zip(torch.autograd.grad(elsewhere(model, x)[0].sin().sum(), model.parameters()), expected, strict=True):
        assert_close(*pair)
    compare(model.cpu().eval(), x, lambda model, x: checkpoint(model.fused, x, use_reentrant=False), target=None)


def test_only_the_passed_on_input_is_used():
    model, x = Chain(SECONDS["3x3"](), skip=True).to(DEVICE, torch.float64), randn(2, 8, 5, 5, dtype=torch.float64)
    with on_kernels(None):
        (actual,) = torch.autograd.grad(model.fused(x)[1].sum(), model.first.weight)
    assert_close(actual, torch.autograd.grad(model(x)[1].sum(), model.first.weight)[0])


@pytest.mark.parametrize("options", [{"momentum": None}, {"track_running_stats": False}, {"affine": False}])
def test_options_of_batch_norm(options):
    model = Chain(SECONDS["1x1"]())
    model.norm = batch_norm(8, **options)
    for _ in range(2):
        model.zero_grad()
        compare(model.cpu(), randn(2, 8, 5, 5, dtype=torch.float64), target=None)


@pytest.mark.parametrize("second", ["3x3", "1x1", "depthwise", "transposed"])
def test_inference_applies_batch_norm_in_the_convolution(second):
    conv, x = SECONDS[second]().to(DEVICE), randn(2, 8, 6, 6, channels_last=True)
    norm = batch_norm(conv.out_channels, eps=0.1).to(DEVICE).eval()
    with torch.no_grad():
        y = copy.deepcopy(norm).double()(copy.deepcopy(conv).double()(x.double()))
        residual = randn(*y.shape[1:])
        with on_kernels() as launches:
            assert_close(block(x, conv_of(conv), norm_of(norm), residual, "silu"), F.silu(y + residual))
    assert len([launch for launch in launches if launch.name != "repack_kernel"]) == 1


@pytest.mark.parametrize("product", ["conv", "linear", "conv and norm", "linear and norm"])
@pytest.mark.parametrize("kind", ["larger", "wider", "number"])
def test_a_residual_that_does_not_fit_is_added_apart(product, kind):
    module, x = (nn.Conv1d(4, 6, 1), randn(5, 4, 3)) if "conv" in product else (nn.Linear(4, 6), randn(5, 4))
    module, norm = module.to(DEVICE), nn.BatchNorm1d(6).to(DEVICE) if "norm" in product else None
    y = norm(module(x)) if norm else module(x)
    residual = {"larger": randn(2, *y.shape), "wider": randn(*y.shape, dtype=torch.float64), "number": 0.5}[kind]
    with on_kernels(None):
        first = conv_of(module) if "conv" in product else LinearLayer(module.weight, module.bias)
        actual = block(x, first, norm_of(norm), residual, "relu")
    torch.testing.assert_close(actual, F.relu(y + residual), rtol=1e-5, atol=1e-5)


def test_bad_arguments_are_named_in_inference_too():
    x, conv = randn(1, 8, 5, 5), nn.Conv2d(8, 8, 3).to(DEVICE)
    with torch.no_grad(), on_kernels(None), pytest.raises(ArgumentError, match="running_mean must have shape"):
        block(x, conv_of(conv), norm_of(batch_norm(4).to(DEVICE).eval()))


def test_a_chain_compiles_whole():
    model = Chain(SECONDS["3x3"](), residual=True, skip=True)
    compiled = torch.compile(Chain.fused, backend="aot_eager", fullgraph=True)
    compare(model, randn(2, 8, 5, 5, dtype=torch.float64), compiled, target=None)


@pytest.mark.parametrize(
    "options", [{"residual": True, "skip": True}, {"norm": False}, {"norm": False, "activation": "silu"}], ids=str
)
@pytest.mark.parametrize("mode", ["train", "frozen", "infer"])
def test_a_tracer_keeps_the_fused_launches(options, mode):
    model = Chain(SECONDS["3x3"](), **options).to(DEVICE, torch.float64).train(mode == "train")
    model.forward, x = model.fused, randn(2, 8, 5, 5, dtype=torch.float64, channels_last=True).requires_grad_()

    def step(wrap):
        state = {name: copy.deepcopy(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
        function = wrap(lambda state, x: torch.func.functional_call(model, state, x))
        with on_kernels(None) as launches, torch.set_grad_enabled(mode != "infer"):
            loss = sum(result.sin().sum() for result in function(state, x))
            leaves = [tensor for tensor in (x, *state.values()) if tensor.requires_grad]
            grads = torch.autograd.grad(loss, leaves) if loss.requires_grad else ()
        return [(launch.name, launch.bytes) for launch in launches], (loss, grads, state)

    (launches, expected), (traced, actual) = step(lambda f: f), step(lambda f: aot_function(f, nop))
    assert traced == launches
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("norm", [True, False])
def test_each_edge_between_two_layers_carries_the_true_gradient(norm):
    model = Chain(SECONDS["3x3"](), norm=norm).to(DEVICE, torch.float64)
    x = randn(2, 8, 5, 5, dtype=torch.float64)
    z = model.first(x)
    (expected,) = torch.autograd.grad(model.second((model.norm(z) if norm else z).relu()).sin().sum(), z)
    with on_kernels(None):
        producer = block(x, conv_of(model.first), norm_of(model.norm), None, "relu", defer_backward=True)
        (actual,) = torch.autograd.grad(block(producer, conv_of(model.second)).sin().sum(), producer.inputs.input)
    assert not producer.y.requires_grad
    assert_close(actual, expected)


def test_a_chain_under_autocast():
    model, x = Chain(SECONDS["3x3"](), activation="silu", skip=True).to(DEVICE), randn(4, 8, 6, 6)
    expected = torch.autograd.grad(model(x)[0].square().sum(), model.first.weight)[0]
    with on_kernels(None):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = model.fused(x)[0]
        (actual,) = torch.autograd.grad(y.square().sum(), model.first.weight)
    assert y.dtype == torch.bfloat16
    assert_close(actual.bfloat16(), expected)


@pytest.mark.parametrize(
    ("norm", "flags", "grad", "expected"),
    [
        ("frozen", {}, False, ConvBlockPlan("inference")),
        ("frozen", {}, True, ConvBlockPlan("folded")),
        ("training", {}, True, ConvBlockPlan("plain", finishes=False, measures=True)),
        (None, {"defer_backward": True}, True, ConvBlockPlan("chained", defers=True)),
        (None, {"defer_backward": True}, False, ConvBlockPlan("plain")),
        (None, {"return_input": True}, True, ConvBlockPlan("chained", hands_on_input=True)),
        (None, {"norm_groups": 2}, True, ConvBlockPlan("plain", norm_groups=2)),
    ],
)
def test_the_plan_of_a_block_names_its_route_and_launches_nothing(norm, flags, grad, expected):
    x, conv = torch.empty(2, 8, 5, 5, requires_grad=True), conv_of(nn.Conv2d(8, 8, 1))
    tail = Tail(norm and norm_of(batch_norm(8).train(norm == "training")), None, Activation("relu"), **flags)
    with dry_run("sm_90", compile=False) as launches, torch.set_grad_enabled(grad):
        assert plan_conv_block(x, conv, checked_call(x, conv, False), tail, has_producer=False) == expected
    assert not launches
