"""The public convolutions: the epilogue, padding modes, derivatives, layouts, and refusals."""

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import DEVICE, assert_close, check, on_kernels, randn
from tests.kernels.conv_cases import oracle_conv, oracle_conv_transpose

f64 = torch.float64
ACTIVATIONS = ["relu", "leaky_relu", "relu6", "silu", "gelu", "sigmoid", "tanh", "hardswish", "elu", "mish"]


def doubles(*shapes):
    return [randn(*shape, dtype=f64).requires_grad_() for shape in shapes]


def on_the_pytorch_path(function, oracle, *inputs):
    inputs = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    actual, expected = function(*inputs), oracle(*inputs)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, inputs, grad), torch.autograd.grad(expected, inputs, grad))


@pytest.mark.parametrize(("activation", "slope"), [*((name, 0.2) for name in ACTIVATIONS), ("leaky_relu", -0.5)])
def test_the_epilogue(activation, slope):
    def ours(x, w, bias, residual):
        epilogue = {"alpha": 0.7, "residual": residual, "beta": -2, "activation": activation, "negative_slope": slope}
        return tritonops.conv(x, w, bias, padding=1, **epilogue)

    def oracle(x, w, bias, residual):
        z = 0.7 * F.conv2d(x, w, padding=1) + bias[:, None, None] - 2 * residual
        return F.leaky_relu(z, slope) if activation == "leaky_relu" else getattr(F, activation)(z)

    inputs = [randn(2, 4, 5, 6, channels_last=True), randn(8, 4, 3, 3, channels_last=True), randn(8), randn(8, 1, 6)]
    names = [launch.name for launch in check(ours, oracle, *inputs)]
    assert names.count("epilogue_backward_kernel") == 1  # the activation's derivative and the bias sum in one pass
    on_the_pytorch_path(ours, oracle, *inputs)


@pytest.mark.parametrize(
    ("weight", "options"),
    [((6, 8, 3, 3), {"padding": 1}), ((16, 8, 1, 1), {}), ((8, 1, 3, 3), {"groups": 8}), ((6, 4, 2, 2), {"groups": 2})],
)
@pytest.mark.parametrize("function", [tritonops.conv, tritonops.conv_transpose])
def test_statistics_are_those_of_the_result_even_far_from_zero(function, weight, options):
    transposed, groups = function is tritonops.conv_transpose, options.get("groups", 1)
    inputs, outputs = (weight[0], groups * weight[1])[:: 1 if transposed else -1]
    x, bias = randn(3, inputs, 7, 9, channels_last=True), 1e3 + randn(outputs)
    with on_kernels():
        y, stats = function(x, randn(*weight).requires_grad_(), bias, 1 + transposed, return_stats=True, **options)
    variance, mean = torch.var_mean(y.double(), (0, 2, 3), correction=0)
    assert_close(stats[0], mean)
    # A tile's mean is a float32 near 1e3, in steps of 2^-14, which moves a variance by up to twice that for each
    # unit of deviation. E[x²] - E[x]² would be off by 2^-4.
    assert ((stats[1] - variance).abs() <= 2**-13 * variance.sqrt()).all()
    assert y.requires_grad and not stats.requires_grad


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_padding_modes(mode, channels_last):
    def ours(x, w):
        return tritonops.conv(x, w, None, (2, 1), ((3, 1), (0, 2)), padding_mode=mode)

    def oracle(x, w):
        return F.conv2d(F.pad(x, (0, 2, 3, 1), mode), w, None, (2, 1))

    inputs = randn(2, 4, 4, 3, channels_last=channels_last), randn(4, 4, 3, 2)
    check(ours, oracle, *inputs)
    on_the_pytorch_path(ours, oracle, *inputs)


@pytest.mark.parametrize(("padding", "pads"), [("same_upper", (1, 2)), ("same_lower", (2, 1)), ("valid", (0, 0))])
def test_named_padding_with_a_stride_and_a_dilation(padding, pads):
    x, w = randn(1, 4, 8), randn(4, 4, 3)
    check(
        lambda x, w: tritonops.conv(x, w, None, 2, padding, 2),
        lambda x, w: oracle_conv(x, w, [2], [pads], [2], 1),
        x,
        w,
    )
    check(
        lambda x, w: tritonops.conv_transpose(x, w, None, 2, padding, dilation=2),
        lambda x, w: oracle_conv_transpose(x, w, [2], [pads], [2], 1, [0]),
        x,
        w,
    )


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "padding": ((1, 0), (0, 2))},
        {"groups": 2, "activation": "gelu", "padding": 1, "padding_mode": "reflect"},
        {"activation": "tanh", "alpha": 0.5, "beta": 3},
        {"activation": "relu"},
        *(pytest.param({"activation": name}, marks=pytest.mark.slow) for name in ("silu", "sigmoid", "hardswish")),
    ],
    ids=str,
)
def test_first_and_second_derivatives(options):
    def function(x, w, bias, residual):
        return tritonops.conv(x, w, bias, residual=residual, **options)

    inputs = doubles((1, 2, 3, 4), (2, 2 // options.get("groups", 1), 2, 2), (2,), (2, 1, 1))
    assert torch.autograd.gradgradcheck(function, [tensor.cpu() for tensor in inputs], fast_mode=True)
    with on_kernels(None, sanitize=False):
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_second_derivatives_of_the_transpose():
    with on_kernels(None, sanitize=False):
        assert torch.autograd.gradgradcheck(
            lambda *inputs: tritonops.conv_transpose(*inputs, 2, 1, 1),
            doubles((2, 2, 3), (2, 3, 3), (3,)),
            fast_mode=True,
        )


def op_samples():
    x, w, bias, y = doubles((2, 2, 5, 4), (3, 2, 2, 3), (3,), (2, 3, 3, 2))
    window = [2, 1], [1, 1], [1, 0], 1
    ops = torch.ops.tritonops
    return {
        "fprop": (ops.convolution, (x, w, bias, y, 2.0, 0.5, "silu", 0.0, True, True, [3, 2], *window, False, True)),
        "wgrad": (ops.convolution_wgrad, (x, y, 2.0, [2, 3], *window, True)),
        "epilogue": (ops.epilogue_backward, (y, *doubles(y.shape), "gelu", 0.0, 1, True, True, False, False)),
    }


@pytest.mark.parametrize("name", ["fprop", "wgrad", "epilogue"])
def test_opcheck(name):
    with on_kernels(None, sanitize=False):
        torch.library.opcheck(*op_samples()[name])


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("x_last", "w_last"), [(False, False), (True, False), (False, True)])
def test_the_result_is_laid_out_as_pytorch_lays_it_out(rank, x_last, w_last):
    x, w = randn(2, 4, *[4] * rank, channels_last=x_last), randn(6, 4, *[2] * rank, channels_last=w_last)
    with on_kernels(None):
        equivalent, general = getattr(tritonops, f"conv{rank}d")(x, w), tritonops.conv(x, w)
    assert general.movedim(1, -1).is_contiguous() == (x_last or w_last)
    assert equivalent.stride() == (general.stride() if rank > 1 else general.contiguous().stride())
    assert general.stride() == tritonops.conv(x.cpu(), w.cpu()).stride()


HARD_VIEWS = {
    "sliced": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda t: t.mT.contiguous().mT,
    "expanded": lambda t: t[:1, :, :1].expand(t.shape),
    "misaligned": lambda t: (
        torch.cat([t.new_zeros(1), t.movedim(1, -1).flatten()])[1:].view(t.movedim(1, -1).shape).movedim(-1, 1)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("view", HARD_VIEWS)
@pytest.mark.parametrize(("weight", "groups"), [((8, 8, 3, 3), 1), ((8, 8, 1, 1), 1), ((8, 1, 3, 3), 8)])
def test_any_strides_for_inputs_and_gradients(view, weight, groups):
    x, w = (HARD_VIEWS[view](randn(*shape)).requires_grad_() for shape in [(2, 8, 5, 4), weight])
    expected = F.conv2d(x.double(), w.double(), groups=groups)
    grad = HARD_VIEWS[view](randn(*expected.shape))
    with on_kernels():
        y = tritonops.conv2d(x, w, groups=groups)
        grads = torch.autograd.grad(y, (x, w), grad)
    for pair in zip((y, *grads), (expected, *torch.autograd.grad(expected, (x, w), grad.double())), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(("weight", "groups"), [((8, 8, 3), 1), ((8, 8, 1), 1), ((8, 1, 3), 8)])
@pytest.mark.alone
def test_offsets_past_32_bits(weight, groups):
    x = torch.empty(2**31 + 64, dtype=torch.float16, device=DEVICE).as_strided((3, 8, 5), (2**30, 1, 8))
    x.copy_(randn(3, 8, 5))
    w = randn(*weight, dtype=torch.float16)
    check(
        lambda x, w: tritonops.conv(x, w, padding=weight[2] // 2, groups=groups, residual=x),
        lambda x, w: F.conv1d(x, w, padding=weight[2] // 2, groups=groups) + x,
        x,
        w,
    )


def test_nan_reaches_exactly_the_outputs_that_read_it():
    x, w = randn(1, 8, 6, 6), randn(8, 4, 3, 3)
    x[0, 1, 0, 0] = torch.nan
    with on_kernels():
        y = tritonops.conv(x, w, groups=2, activation="relu")
    assert_close(y, oracle_conv(x.double(), w.double(), (1, 1), [(0, 0)] * 2, (1, 1), 2).relu())


def test_masked_lanes_do_not_wrap_under_a_long_stride():
    x = torch.empty(2**26 + 8, dtype=torch.float16, device=DEVICE).as_strided((3, 8), (2**25, 1)).copy_(randn(3, 8))
    w = randn(8, 8, dtype=torch.float16)
    check(tritonops.linear, F.linear, x, w)
    check(lambda x, w: tritonops.conv1d(x, w[:, :3, None]), lambda x, w: F.conv1d(x, w[:, :3, None]), x, w)


def test_a_gradient_of_zeros_that_has_no_memory():
    x, w = doubles((1, 2, 4), (2, 2, 3))
    with on_kernels(None):
        tritonops.conv(x, w).sgn().sum().backward()
    assert not x.grad.any() and not w.grad.any()


def test_alpha_applies_before_float16_can_overflow():
    x, w = (torch.full(shape, 100, dtype=torch.float16, device=DEVICE) for shape in [(1, 8, 3), (8, 4, 2)])
    with on_kernels(None):
        assert (tritonops.conv_transpose(x, w, stride=2, alpha=1 / 64) == 1250).all()


def test_arguments_of_other_types():
    x, w = randn(1, 4, 5, 5), randn(4, 4, 3, 3)
    with on_kernels(None):
        assert_close(tritonops.conv2d(x, w, stride=torch.tensor(2)), F.conv2d(x.double(), w.double(), stride=2))
    with pytest.raises(TypeError, match="output_padding"):
        tritonops.conv_transpose2d(x, w, output_padding=None)
    with pytest.raises(TypeError, match="input must be a tensor"):
        tritonops.conv2d(None, w)


def test_backward_skips_what_nobody_needs():
    x, w = randn(1, 4, 5, 5, channels_last=True), randn(4, 4, 3, 3, channels_last=True).requires_grad_()
    with on_kernels():
        y = tritonops.conv(x, w)
    with on_kernels() as launches:
        y.backward(torch.ones_like(y))
    assert [launch.name for launch in launches] == ["conv_wgrad_pointers"]


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(1, 3, 5, 5), (4, 2, 3, 3)], {}, r"2 channels, not 3.*\(1, 3, 5, 5\).*\(4, 2, 3, 3\)"),
        ([(1, 4, 5, 5), (3, 2, 3, 3)], {"groups": 2}, "groups must"),
        ([(5, 5), (4, 2, 3, 3)], {}, "input must have 4 dimensions"),
        ([(1, 2, 5, 5), (4, 2, 3, 3)], {"stride": 0}, "stride must be at least 1, got 0"),
        ([(1, 2, 5, 5), (4, 2, 3, 3)], {"padding": -1}, "padding must be at least 0"),
        ([(1, 2, 5, 5), (4, 2, 3, 3)], {"dilation": 3}, r"spans \(7, 7\).*\(5, 5\)"),
        ([(1, 2, 5, 5), (4, 2, 3, 3), (3,)], {}, r"bias must have shape \(4,\)"),
        ([(1, 2, 5, 5), (4, 2, 3, 3)], {"padding": "same", "stride": 2}, "same_upper"),
        ([(1, 2, 5, 5), (4, 2, 3, 3)], {"padding": 5, "padding_mode": "reflect"}, "at most 4"),
        ([(1, 2, 5, 5), (4, 2, 3, 3)], {"padding_mode": "wrap"}, "padding_mode must be one of"),
        ([(1, 2, 5, 5), (4, 2, 3, 3)], {"activation": "softplus"}, "activation must be"),
        ([(1, 2, 5, 5), (4, 2, 3, 3)], {"residual": torch.zeros(2, 4, 3, 3)}, "does not broadcast"),
    ],
)
def test_a_wrong_argument_raises_before_any_launch(shapes, options, message):
    with tritonops.interpret() as launches, pytest.raises(RuntimeError, match=f"conv: .*{message}"):
        tritonops.conv(*map(torch.zeros, shapes), **options)
    assert not launches


def test_a_call_that_passed_does_not_excuse_a_wrong_one_like_it():
    x, w = torch.randn(1, 2, 5, 5), torch.randn(2, 2, 3, 3)
    tritonops.conv(x, w, stride=1)
    with pytest.raises(TypeError, match="stride must be made of ints"):
        tritonops.conv(x, w, stride=1.0)
    with pytest.raises(RuntimeError, match="weight has dtype"):
        tritonops.conv(x, w.double(), stride=1)
    stride = torch.tensor(1)
    assert [tritonops.conv(x, w, stride=(stride.add_(1), 1)).shape[2] for _ in range(2)] == [2, 1]
