"""What every op of the generator promises, and the arguments that PyTorch's samples do not reach."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import tritonops
from tests.harness import DEVICE, check, on_kernels, randn
from tritonops.codegen import plans
from tritonops.codegen.binding import Binding, Operand
from tritonops.codegen.builder import FUNCTIONS
from tritonops.codegen.formula import Formula
from tritonops.runtime import target_for

# Each takes the library (tritonops, or PyTorch), a (3, 4) tensor and a (4,) tensor.
_BINARY = "add sub mul div remainder fmod minimum maximum eq ne lt le gt ge logical_and logical_or logical_xor"
CALLS = {
    **{name: lambda lib, a, b, name=name: getattr(lib, name)(a, b) for name in _BINARY.split()},
    **{
        name: lambda lib, a, b, name=name: getattr(lib, name)(a * b)
        for name in ("relu", "relu6", "leaky_relu", "silu", "gelu", "sigmoid", "tanh", "hardswish", "logical_not")
    },
    **{
        f"bitwise_{name}": lambda lib, a, b, name=name: getattr(lib, f"bitwise_{name}")(a.int(), b.long())
        for name in ("and", "or", "xor")
    },
    "bitwise_not": lambda lib, a, b: lib.bitwise_not(a.int()),
    "trunc_divide": lambda lib, a, b: lib.div(a, b, rounding_mode="trunc"),
    "floor_divide": lambda lib, a, b: lib.div(a, b, rounding_mode="floor"),
    "gelu_tanh": lambda lib, a, b: lib.gelu(a * b, approximate="tanh"),
    "pow": lambda lib, a, b: lib.pow(lib.pow(a, 2), b),
    "prelu": lambda lib, a, b: lib.prelu(a, b),
    "where": lambda lib, a, b: lib.where(a > 0, a, b),
    "clamp": lambda lib, a, b: lib.clamp(a, b, b + 1),
    "clamp_min": lambda lib, a, b: lib.clamp(a, min=b),
    "clamp_max": lambda lib, a, b: lib.clamp(a, max=b),
}
RANDOM_CALLS = {
    "dropout": lambda lib, a, b: lib.dropout(a, 0.3),
    "dropout_mask": lambda lib, a, b: lib.dropout_mask(a, 0.3),
    "uniform": lambda lib, a, b: lib.uniform(a, 9),
    "normal": lambda lib, a, b: lib.normal(0, b, (2, 4)),
    "binarize": lambda lib, a, b: lib.binarize(a),
    "stochastic_binarize": lambda lib, a, b: lib.binarize(a, True),
    "stochastic_round_float16": lambda lib, a, b: lib.stochastic_round(a, torch.float16),
    "stochastic_round_bfloat16": lambda lib, a, b: lib.stochastic_round(a),
}


class _PyTorch:
    def __getattr__(self, name):
        return getattr(F, name, None) or getattr(torch, name)


def _operands(dtype):
    return randn(3, 4, dtype=dtype).requires_grad_(), randn(4, dtype=dtype).requires_grad_()


class _OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen[op.name()] = args
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", CALLS | RANDOM_CALLS)
def test_opcheck(name):
    with _OurCalls() as calls:
        (CALLS | RANDOM_CALLS)[name](tritonops, *_operands(torch.float32))
    args = torch.utils._pytree.tree_map_only(
        torch.Tensor,
        lambda x: x.detach().clone().requires_grad_(x.is_floating_point()),
        calls.seen[f"tritonops::{name}"],
    )
    assert issubclass(getattr(tritonops.autograd, name.title().replace("_", "")), torch.autograd.Function)
    with on_kernels(None):
        torch.library.opcheck(getattr(torch.ops.tritonops, name), args)


DIFFERENTIABLE = [name for name, call in CALLS.items() if call(_PyTorch(), *_operands(torch.float32)).requires_grad]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradcheck_to_second_order(name):
    def function(a, b):
        return CALLS[name](tritonops, a, b)

    with on_kernels(None):
        assert torch.autograd.gradcheck(function, _operands(torch.float64), fast_mode=True)
        assert torch.autograd.gradgradcheck(function, _operands(torch.float64), fast_mode=True)


def test_a_third_derivative_is_right_or_raises():
    x = randn(3).requires_grad_()
    y = tritonops.gelu(x)
    for _ in range(2):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="gelu"):
        y.sum().backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["add", "mul", "div", "prelu", "maximum", "relu", "sigmoid", "gelu"])
def test_half_gradients(name, dtype):
    ours, theirs = (lambda a, b, lib=lib: CALLS[name](lib, a, b) for lib in (tritonops, _PyTorch()))
    check(ours, theirs, randn(300, 4, dtype=dtype), randn(4, dtype=dtype), target=None)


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


def test_clamp_passes_the_gradient_at_a_bound_and_not_at_nan():
    x = torch.tensor([-1, 0, 1, 2, 3, math.nan], device=DEVICE, requires_grad=True)
    with on_kernels(None):
        tritonops.clamp(x, 0, 2).sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 1, 0, 0]


def test_prelu_with_the_slope_on_the_trailing_axes():
    x, slope = randn(2, 4, 4), randn(4)
    check(lambda x, w: tritonops.prelu(x, w, broadcast=True), lambda x, w: x.where(x > 0, x * w), x, slope, target=None)
    integers = torch.tensor([[-3, 3]], device=DEVICE)
    with on_kernels(None):
        assert tritonops.prelu(integers, integers[0].abs(), broadcast=True).tolist() == [[-9, 3]]


def test_autocast():
    x, slope = randn(2, 4), randn(4)
    with torch.autocast(DEVICE, torch.bfloat16), on_kernels(None):
        for name in ("prelu", "pow", "add", "silu"):
            for a in (x, x.bfloat16()):
                ours, theirs = (CALLS[name](lib, a, slope) for lib in (tritonops, _PyTorch()))
                torch.testing.assert_close(ours, theirs, equal_nan=True)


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
