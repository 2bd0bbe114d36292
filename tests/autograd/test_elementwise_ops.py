"""The arguments of the generator's ops that PyTorch's samples do not reach."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.autograd.ops import OPS
from tests.harness import DEVICE, assert_close, check, on_kernels, randn
from tritonops.codegen import plans
from tritonops.codegen.binding import Binding, Operand
from tritonops.codegen.builder import FUNCTIONS
from tritonops.codegen.formula import Formula
from tritonops.runtime import target_for


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["add", "mul", "div", "prelu", "maximum", "relu", "sigmoid", "gelu"])
def test_half_gradients(name, dtype):
    inputs = [randn(300, 4, dtype=dtype), randn(4, dtype=dtype)][: len(OPS[name].shapes)]
    check(OPS[name].ours(name), OPS[name].theirs(name), *inputs, target=None)


_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int64, torch.half, torch.bfloat16, torch.float, torch.double)


@pytest.mark.parametrize("name", ["add", "div", "lt"])
def test_promotion(name):
    operands = [torch.full(shape, 3, device=DEVICE).to(dtype) for dtype in _DTYPES for shape in ((), (2,))]
    with on_kernels(None, sanitize=False):
        for a, b in itertools.product([*operands, True, 2, 2.5], operands):
            expected = torch.gt(b, a) if name == "lt" else getattr(torch, name)(a, b)
            torch.testing.assert_close(getattr(tritonops, name)(a, b), expected)


def test_the_default_dtype_is_followed():
    x = torch.arange(3, device=DEVICE)
    assert tritonops.div(x, 2).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert tritonops.div(x, 2).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_minimum_of_many_is_one_launch():
    def oracle(a, b, c):
        return torch.minimum(torch.minimum(a, b), c).clamp(max=0.5)

    launches = check(
        lambda *xs: tritonops.minimum(*xs, 0.5), oracle, randn(4, 1), randn(5), randn(3, 1, 1), target=None
    )
    assert [launch.name for launch in launches].count("minimum_kernel") == 1


def test_clamp_has_pytorchs_gradient_at_a_bound_and_at_nan():
    x = torch.tensor([-1, 0, 1, 2, 3, math.nan], device=DEVICE, requires_grad=True)
    with on_kernels(None):
        tritonops.clamp(x, 0, 2).sum().backward()
    assert torch.equal(x.grad, *torch.autograd.grad(x.clamp(0, 2).sum(), x))


def test_prelu_with_the_slope_on_the_trailing_axes():
    x, slope = randn(2, 4, 4), randn(4)
    check(lambda x, w: tritonops.prelu(x, w, broadcast=True), lambda x, w: x.where(x > 0, x * w), x, slope, target=None)
    integers = torch.tensor([[-3, 3]], device=DEVICE)
    with on_kernels(None):
        assert tritonops.prelu(integers, integers[0].abs(), broadcast=True).tolist() == [[-9, 3]]


def test_a_host_tensor_without_axes_is_passed_by_value():
    """A GPU needs this. Here the binding is told that `x` is on another device than `scale`."""
    x, scale, y = randn(5), torch.tensor(1.5, dtype=torch.float16), randn(5)
    forms = [Operand(x.dtype, (5,), (1,), torch.device("cuda", 0)), Operand(scale.dtype, (), (), scale.device)]
    expression = Formula("mul", FUNCTIONS["mul"]).expression(((x.dtype, 1), (scale.dtype, 0)), x.dtype)
    with on_kernels() as launches:
        plans.run(Binding(expression, forms), target_for(x), (x, scale), (y,))
    assert launches[0]._plan.kernel.arg_names[:3] == ["y0", "x0", "number1"]
    torch.testing.assert_close(y, x * 1.5)
    check(tritonops.mul, torch.mul, torch.tensor(1.5), x, target=None)


@pytest.mark.parametrize("name", ["relu", "silu", "leaky_relu"])
@pytest.mark.parametrize("view", [False, True])
def test_inplace(name, view):
    def function(lib, x):
        hidden = x * 2
        target = hidden[:, ::2] if view else hidden
        assert getattr(lib, name)(target, inplace=True) is target
        return hidden

    check(lambda x: function(tritonops, x), lambda x: function(F, x), randn(3, 8), target=None)
    with torch.no_grad(), on_kernels(None):
        x = randn(3, 8)
        torch.testing.assert_close(function(tritonops, x), function(F, x))


def test_inplace_is_seen_by_autograd():
    leaf, constant = randn(3).requires_grad_(), randn(3)
    before, product = leaf.detach().clone(), leaf * constant
    with on_kernels(None):
        with pytest.raises(RuntimeError, match="leaf"):
            tritonops.relu(leaf, inplace=True)
        tritonops.relu(constant, inplace=True)
    assert torch.equal(leaf, before)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize(
    "destination",
    [lambda x: x, lambda x: x.mT, lambda x: x.new_empty(0), lambda x: x.double(), lambda x: x.new_empty(4, 8)[:, ::2]],
    ids=["an operand", "overlapping", "resized", "wider", "strided"],
)
def test_out(destination):
    x, y = randn(4, 4), randn(4)
    expected, out = x + y, destination(x)
    with on_kernels(None):
        assert tritonops.add(x, y, out=out) is out
    torch.testing.assert_close(out.float(), expected)


def test_out_and_inplace_compile():
    def function(x, out):
        return tritonops.relu(tritonops.add(x, 1, out=out), inplace=True)

    x, out = randn(5), randn(5)
    with on_kernels(None):
        torch.compile(function, fullgraph=True, backend="aot_eager")(x, out)
    torch.testing.assert_close(out, (x + 1).relu())


def test_cat_writes_into_a_slice():
    x, whole = randn(3, 4), torch.zeros(3, 11, device=DEVICE)
    with on_kernels(None):
        tritonops.cat([x, x], 1, out=whole[:, 1:9])
    assert torch.equal(whole, F.pad(torch.cat([x, x], 1), (1, 2)))


def _ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tritonops.add(_ones(2, 3), _ones(4)), RuntimeError, r"add: shapes \(2, 3\) and \(4,\)"),
        (lambda: tritonops.mul(_ones(2, 3), _ones(3).to("meta")), RuntimeError, r"mul: .*\(2, 3\).*\(3,\) is on meta"),
        (lambda: tritonops.add(_ones(2), "1"), TypeError, "add: .* got str"),
        (lambda: tritonops.add(_ones(2), 1j), TypeError, "add: .* got complex"),
        (lambda: tritonops.add(_ones(2, dtype=torch.cfloat), 1), RuntimeError, "add: got dtype torch.complex64"),
        (lambda: tritonops.add(_ones(2, dtype=torch.int32), 1, alpha=0.5), RuntimeError, "add: .*alpha"),
        (lambda: tritonops.add(_ones(2, dtype=torch.int64), 2**64), OverflowError, "add: .* 64 bits"),
        (lambda: tritonops.add(_ones(2), 1, out=_ones(2, dtype=torch.int64)), RuntimeError, "add: .*can't be cast"),
        (lambda: tritonops.sub(_ones(2, dtype=torch.bool), 1), RuntimeError, "sub: .*bool"),
        (lambda: tritonops.div(_ones(2), 1, rounding_mode="up"), RuntimeError, "div: rounding_mode .*'up'"),
        (lambda: tritonops.pow(_ones(2, dtype=torch.int64), -1), RuntimeError, "pow: .*negative"),
        (lambda: tritonops.bitwise_and(_ones(2), 1), RuntimeError, "bitwise_and: .*float32; accepted: integer"),
        (lambda: tritonops.clamp(_ones(2, dtype=torch.int8), max=1000), RuntimeError, "clamp: 1000 .*int8"),
        (lambda: tritonops.where(_ones(2), 1, 0), RuntimeError, "where: condition .*float32"),
        (lambda: tritonops.prelu(_ones(2, 3), _ones(2)), RuntimeError, r"prelu: .*\(2,\).*\(2, 3\)"),
        (lambda: tritonops.prelu(_ones(3), _ones(2, 3), broadcast=True), RuntimeError, r"prelu: .*\(2, 3\).*\(3,\)"),
        (lambda: tritonops.maximum(), TypeError, "maximum: at least one"),
        (lambda: tritonops.normal(0, -1, (2,)), RuntimeError, "normal: std .*-1"),
        (lambda: tritonops.uniform((2, 3)), TypeError, "uniform: .*size="),
        (lambda: tritonops.stochastic_round(_ones(2), torch.float32), ValueError, "stochastic_round: dtype"),
    ],
)
def test_bad_input_is_named_before_anything_is_launched(call, error, message):
    with on_kernels(None, must_launch=False) as launches, pytest.raises(error, match=message):
        call()
    assert not launches


@pytest.mark.parametrize("name", ["minimum", "maximum"])
def test_the_extreme_of_hundreds_of_inputs(name):
    inputs = [tensor.requires_grad_() for tensor in randn(500, 8).unbind()]
    with on_kernels(None, sanitize=False) as launches:
        actual = getattr(tritonops, name)(*[0.5] * 70, *inputs)
        assert len(launches) == 10
    expected = getattr(torch.stack(inputs), f"a{name[:3]}")(0)
    assert_close(actual, expected)
    for pair in zip(*(torch.autograd.grad(y.sum(), inputs) for y in (actual, expected)), strict=True):
        assert torch.equal(*pair)
