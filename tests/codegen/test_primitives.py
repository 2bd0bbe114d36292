"""Every function that `fuse` knows: its value, its gradient, and that it compiles for each kind of dtype."""

import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import DEVICE, check, on_kernels, randn
from tritonops.codegen.primitives import LIBDEVICE
from tritonops.offline import gates

_UNARY = "neg abs sign floor ceil trunc round sqrt sigmoid tanh square logit reciprocal frac isnan isinf isfinite"
_ACTIVATIONS = (
    "relu relu6 silu gelu hardswish hardtanh elu softplus mish celu selu softsign tanhshrink logsigmoid leaky_relu"
)
_BINARY = (
    "add sub mul div fmod remainder pow atan2 hypot logaddexp fmax fmin minimum maximum eq ne lt le gt ge logical_xor"
)
FLOATING = {
    **{name: lambda a, b, name=name: getattr(torch, name)(a) for name in (*LIBDEVICE, *_UNARY.split())},
    **{name: lambda a, b, name=name: getattr(F, name)(8 * a - 4) for name in _ACTIVATIONS.split()},
    **{name: getattr(torch, name) for name in _BINARY.split()},
    "acosh": lambda a, b: (a + 1).acosh(),
    "trunc_divide": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "floor_divide": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "hardsigmoid": lambda a, b: F.hardsigmoid(8 * a.detach() - 4),  # PyTorch's gradient has a float32 sixth
    "copysign": lambda a, b: torch.copysign(a, b - 0.5),
    "threshold": lambda a, b: F.threshold(a, 0.5, 2.0) + torch.heaviside(a.detach().round(), b.detach()).detach(),
    "nan_to_num": lambda a, b: torch.nan_to_num(a.masked_fill(b > 0.5, math.nan).masked_fill(b < 0.2, math.inf), 2, 3),
    "gelu_tanh": lambda a, b: F.gelu(a, approximate="tanh"),
    "clamp": lambda a, b: a.clamp(b, b + 0.2) + a.clamp(min=b) + torch.clamp_max(a, b),
    "where": lambda a, b: a.where(a > b, b).masked_fill(a > 0.7, 3) + torch.where(a < b, 1.0, 0.5),
    "lerp": lambda a, b: torch.lerp(a, b, 0.3) + torch.addcmul(a, a, b, value=2) + torch.addcdiv(a, a, b),
    "powers": lambda a, b: a**3 + a**-2 + a**-0.5 + a**0 + 2**b,
    "detach": lambda a, b: a.detach() * a + torch.ones_like(b),
}


def _unit_interval(dtype=torch.float64):
    return (torch.rand(3, 37, device=DEVICE, dtype=torch.float64) * 0.9 + 0.05).to(dtype)


@pytest.mark.parametrize("name", FLOATING)
def test_floating_point(name):
    def function(a, b):
        result = FLOATING[name](a, b)
        return result + a + b if result.dtype != torch.bool else result

    check(tritonops.fuse(function), function, _unit_interval(), _unit_interval(), target=None)


_OPERATORS = "add sub mul floordiv mod pow and_ or_ xor lshift rshift eq ne lt le gt ge"
INTEGER = {name: getattr(operator, name) for name in _OPERATORS.split()}
INTEGERS = [torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.int8, torch.int16, torch.int32, torch.int64]


def _edges(dtype):
    limits = torch.iinfo(dtype)
    values = [0, 1, 2, 7, limits.max // 2 + 1, limits.max] + [-1, -2, -7, limits.min] * dtype.is_signed
    return np.array(values, dtype=str(dtype).removeprefix("torch."))


def _all_integer_ops(a, b):
    library = np if isinstance(a, np.ndarray) else torch
    exponent = b & 63
    results = [op(a, exponent if name == "pow" else b) for name, op in INTEGER.items()]
    extremes = [library.minimum(a, b), library.maximum(a, b), library.fmod(a, b), library.where(a > b, a, b)]
    return [*results, *extremes, ~a, -a, abs(a), library.sign(a), library.clip(a, 1, 100), a + 1, 100 - a]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_divide_by_zero_as_in_numpy(dtype):
    a, b = _edges(dtype)[:, None], _edges(dtype)[None, :]
    with np.errstate(all="ignore"):
        expected = _all_integer_ops(a, b)
    fused = tritonops.fuse(_all_integer_ops)
    with on_kernels(None) as launches:
        actual = fused(torch.from_numpy(a).to(DEVICE), torch.from_numpy(b).to(DEVICE))
    assert len(launches) == 1
    for results in (actual, fused(torch.from_numpy(a), torch.from_numpy(b))):
        for position, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
            np.testing.assert_array_equal(ours.cpu().numpy(), theirs, f"result {position}", strict=True)


@pytest.mark.parametrize("dtype", INTEGERS[1:4], ids=str)
def test_wide_unsigned_operands(dtype):
    values = _edges(dtype)
    x, top = torch.from_numpy(values).to(DEVICE), torch.iinfo(dtype).max
    with on_kernels(None):
        assert tritonops.eq(x, top).tolist() == [False] * 5 + [True]
        assert tritonops.div(x, 2, rounding_mode="trunc").tolist() == (values // 2).tolist()
        assert tritonops.mul(x, 0.5).tolist() == (values.astype(np.float32) / 2).tolist()
        assert tritonops.cat([x, x]).tolist() == values.tolist() * 2
        assert [y.item() for y in tritonops.fuse(lambda x: (x.amax(), x.argmax()))(x)] == [top, 5]
    with pytest.raises(TypeError, match=f"add: got .*{dtype}"):
        tritonops.add(x, torch.ones(6, dtype=torch.int64, device=DEVICE))


def _all_bool_ops(a, b):
    return a + b, a * b, a & b, a | b, a ^ b, ~a, a < b, a >= b, a == b, torch.maximum(a, b), a.where(b, ~a), a / b


def _all_casts(a, b):
    return [a.to(dtype) for dtype in (*INTEGERS, torch.bool, torch.half, torch.bfloat16, torch.float, torch.double)]


def _all_reductions(a, b):
    results = [a.sum(1), a.amax(1), a.amin(1), a.argmax(1), a.argmin(1)]
    return results + ([a.var(1), a.mean(1), a.max(1).values] if a.dtype.is_floating_point else [])


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(_all_bool_ops, torch.bool)]
    + [(f, dtype) for f in (_all_casts, _all_reductions) for dtype in (torch.bool, torch.int8, torch.float64)],
)
def test_other_dtypes(function, dtype):
    a, b = ((randn(5, 9).abs() * 2).to(torch.int64 if dtype == torch.bool else dtype).to(dtype) for _ in range(2))
    with on_kernels(None):
        actual = tritonops.fuse(function)(a, b)
    expected = function(a.to(torch.uint8) if (function, dtype) == (_all_reductions, torch.bool) else a, b)
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs.to(ours.dtype), equal_nan=True)
        assert ours.dtype == theirs.dtype or (ours.dtype, theirs.dtype) == (torch.bool, torch.uint8)


def test_constants_keep_their_bits():
    function = tritonops.fuse(lambda x: (x * -0.0, x + 0.1, x * math.inf, x + math.nan, x.float() * 1e300))
    with on_kernels():
        results = function(torch.ones(1, dtype=torch.float64, device=DEVICE))
    assert [str(y.item()) for y in results] == ["-0.0", "1.1", "inf", "nan", "inf"]


def _all_floating_ops(a, b):
    return sum(function(a, b) for function in FLOATING.values()), tritonops.stochastic_round(a, torch.float16)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        *((_all_floating_ops, dtype) for dtype in (torch.bfloat16, torch.float64)),
        *((_all_integer_ops, dtype) for dtype in (torch.int8, torch.uint16, torch.int32, torch.uint64)),
        *((_all_casts, dtype) for dtype in (torch.bool, torch.uint32, torch.float16, torch.float64)),
        *((_all_reductions, dtype) for dtype in (torch.bool, torch.int8, torch.uint64, torch.float16, torch.float64)),
        (_all_bool_ops, torch.bool),
    ],
)
@pytest.mark.sampled(one_in=2)
def test_every_primitive_compiles(function, dtype, target):
    a = torch.empty(2, 9, dtype=dtype).requires_grad_(dtype.is_floating_point)
    with tritonops.dry_run(target) as launches:
        results = [y for y in tritonops.fuse(function)(a, a) if y.requires_grad]
        torch.autograd.backward(results, [torch.empty_like(y) for y in results])
    assert launches and all(gates.builds(launch) for launch in launches)


AT_THE_EDGES = {
    **{name: getattr(torch, name) for name in ("logaddexp", "fmax", "fmin")},
    "logit": lambda a, b: a.logit() + b,
    "max": lambda a, b: a.max() + b.min(),
    "max of numbers": lambda a, b: a.nan_to_num().max() + b,
}


@pytest.mark.parametrize("name", AT_THE_EDGES)
def test_gradients_at_nan_at_infinity_and_outside_the_domain_are_pytorchs(name):
    points = torch.tensor([-math.inf, -2, 0, 0.25, 1, 3, math.inf, math.nan], dtype=torch.float64, device=DEVICE)
    operands = [each.contiguous().requires_grad_() for each in torch.cartesian_prod(points, points).T]

    def with_gradients(function):
        result = function(*operands)
        return result, torch.autograd.grad(result, operands, torch.full_like(result, 3))

    with on_kernels(None) as launches:
        actual = with_gradients(tritonops.fuse(AT_THE_EDGES[name]))
    assert launches
    torch.testing.assert_close(actual, with_gradients(AT_THE_EDGES[name]), equal_nan=True)


WITH_OPERAND_COUNTS = {name: (getattr(F, name), 1) for name in (*_ACTIVATIONS.split(), "hardsigmoid", "softshrink")}
WITH_OPERAND_COUNTS |= {"lerp": (torch.lerp, 3), "lerp by a number": (lambda a, b: a.lerp(b, 0.75), 2)}


@pytest.mark.parametrize("name", WITH_OPERAND_COUNTS)
def test_values_and_gradients_at_nan_and_infinity(name):
    """The oracle takes one element at a time, since PyTorch's vector code on a CPU differs from that on a GPU."""
    function, count = WITH_OPERAND_COUNTS[name]
    edges = torch.tensor([math.nan, math.inf, -math.inf, 0.25, 1, -3], dtype=torch.float64)
    points = torch.cartesian_prod(*[edges] * count).view(-1, count)

    def with_gradients(function, points):
        y = function(*(operands := [each.clone().requires_grad_() for each in points.unbind(1)]))
        return torch.stack([y, *torch.autograd.grad(y.sum(), operands)], 1).cpu()

    with on_kernels(None):
        actual = with_gradients(tritonops.fuse(lambda *operands: function(*operands)), points.to(DEVICE))
    expected = torch.cat([with_gradients(function, point[None]) for point in points])
    torch.testing.assert_close(actual, expected, equal_nan=True)
