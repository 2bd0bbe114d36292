import functools
import json
import math
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import DEVICE, assert_close, check, on_kernels, randn
from tritonops.autograd import fused
from tritonops.codegen.builder import Builder


def gate(x, s, y):
    return (x - x.mean(-1, keepdim=True)) * torch.sigmoid(s) + y


def normalize(x, weight, eps=1e-5):
    wide = x.float() if x.dtype != torch.float64 else x
    centred = wide - wide.mean((0, 2), keepdim=True)
    return (centred * torch.rsqrt(wide.var((0, 2), correction=0, keepdim=True) + eps)).to(x.dtype) * weight[:, None]


# Each with its operands, and the launches of its forward on an H100.
FUNCTIONS = {
    "rows in registers": (gate, lambda: [randn(5, 100), randn(100), randn(5, 1)], 1),
    "long rows": (lambda x: x.softmax(-1), lambda: [randn(2, 9000)], 1),
    "channels-first": (normalize, lambda: [randn(6, 5, 24), randn(5)], 1),
    "channels-last, split": (normalize, lambda: [randn(3, 40, 400, channels_last=True), randn(40)], 2),
    "everything, split": (lambda x: x.std() + x.max(), lambda: [randn(70_001)], 2),
    "indices, split": (lambda x: x.max(0).values + x.argmin(0), lambda: [randn(1100, 64)], 2),
    "without keepdim": (lambda x, w: x.sum(1) * w + x.mean(1), lambda: [randn(4, 9, 6), randn(6)], 1),
    "over one element": (lambda x: x.amax(1) + x.argmax(1) + x.var(1, correction=0), lambda: [randn(4, 1)], 1),
    "vector products": (lambda w, u, v: w.mv(v) / u.dot(u), lambda: [randn(4, 9), randn(4), randn(9)], 2),
    "a reduction of other data": (lambda x, w: x * w.sum(), lambda: [randn(4, 9), randn(7)], 2),
}


@pytest.mark.parametrize("case", FUNCTIONS)
def test_reductions(case):
    function, inputs, count = FUNCTIONS[case]
    launches = check(tritonops.fuse(function), function, *inputs())
    assert sum("backward" not in launch.name for launch in launches) == count


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.logsumexp((0, 2)),
        lambda x: F.log_softmax(x, dim=1),
        lambda x: torch.mul(*torch.var_mean(x, -1, keepdim=True)),
        lambda x: x.sum(axis=1, keepdims=True).expand_as(x) / x.shape[1],
    ],
)
def test_reductions_made_of_others(function):
    check(tritonops.fuse(function), function, randn(3, 4, 5, dtype=torch.float64), target=None)


@pytest.mark.alone
def test_reductions_past_32_bits():
    def function(x):
        return x - x.mean() + x.argmax()

    x = torch.empty(2**31 + 8, dtype=torch.float16, device=DEVICE).as_strided((3, 8), (2**30, 1)).copy_(randn(3, 8))
    check(tritonops.fuse(function), function, x)


def test_a_kept_axis_may_be_contiguous_in_one_operand_only():
    def function(x, y):
        return (x * y).sum(2)

    x, y = randn(2, 8, 1100), randn(2, 1100, 8).mT
    with on_kernels():
        assert_close(tritonops.fuse(function)(x, y), function(x.double(), y.double()))


class Settings:
    def __init__(self):
        self.scale, self.table = 2.0, {"scale": 2.0}

    def apply(self, x):
        return x * self.scale

    __call__ = apply


def through_a_helper(settings):
    def scale():
        return settings.scale

    return lambda x: x * scale()


def through_a_fused_function(settings):
    inner = tritonops.fuse(lambda x: x * settings.scale)
    return lambda x: inner(x) + 0


READERS = {
    "an attribute": lambda s: lambda x: x * s.scale,
    "a choice of objects": lambda s: lambda x: x * (s if x.ndim else math).scale,
    "a dict": lambda s: lambda x: x * s.table["scale"],
    "getattr": lambda s: lambda x: x * getattr(s, "scale", 1),
    "a comprehension": lambda s: lambda x: [x * s.scale for _ in range(1)][0],  # noqa: RUF015
    "a helper": through_a_helper,
    "a fused function": through_a_fused_function,
    "a default": lambda s: lambda x, s=s: x * s.scale,
    "a method": lambda s: s.apply,
    "an object": lambda s: s,
    "a partial": lambda s: functools.partial(Settings.apply, s),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", READERS)
def test_whatever_it_reads_is_followed(name, is_compiled):
    settings, x = Settings(), randn(8)
    function = tritonops.fuse(READERS[name](settings))
    torch.compiler.reset()
    call = torch.compile(lambda x: function(x), backend="eager", fullgraph=True) if is_compiled else function
    for settings.scale in (2.0, 3.0, 2.0):
        settings.table["scale"] = settings.scale
        with on_kernels(target=None, sanitize=False):
            assert_close(call(x), x.double() * settings.scale)


def test_an_object_that_is_passed_in_is_followed():
    function, settings, x = tritonops.fuse(lambda x, s: x * s.scale), Settings(), randn(8)
    for settings.scale in (2.0, 3.0):
        assert_close(function(x, settings), x.double() * settings.scale)


def test_a_function_of_plain_values_is_traced_once():
    settings, x = Settings(), randn(8)
    function = tritonops.fuse(lambda x: F.gelu(gate(x, x, x)) * settings.scale * max(math.pi, 1))
    with mock.patch.object(fused, "trace", wraps=fused.trace) as trace:
        function(x), function(x)
    assert trace.call_count == 1


def test_a_captured_number_that_changes_is_followed():
    scale, x = 2, randn(3)
    function = tritonops.fuse(lambda x: x * scale)
    torch.testing.assert_close(function(x), x * 2)
    scale = 3
    torch.testing.assert_close(function(x), x * 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_accumulate_in_float32(dtype):
    check(tritonops.fuse(normalize), normalize, (randn(65, 2, 33) + 5).to(dtype), randn(2, dtype=dtype), target=None)


def test_a_variance_does_not_cancel():
    x = randn(70_001) + 1e4
    with on_kernels():
        assert abs(tritonops.fuse(lambda x: x.std() + x.max())(x) - x.double().std() - x.max()) < 2e-3


@pytest.mark.parametrize("length", [6, 70_000])
def test_extremes_with_ties_nan_and_infinity(length):
    def extremes(x):
        return x.amax(1), x.amin(1), x.argmax(1), x.argmin(1)

    x = torch.zeros(4, length, device=DEVICE)
    x[1, 3] = x[1, -1] = math.nan
    x[2], x[3, 2], x[3, -2] = -math.inf, math.inf, math.inf
    with on_kernels():
        torch.testing.assert_close(tritonops.fuse(extremes)(x), extremes(x), equal_nan=True)


@pytest.mark.parametrize("function", [lambda x: x.amax(1), lambda x: x.max(1)[0], lambda x: x.min()])
def test_ties_share_the_gradient_as_in_pytorch(function):
    check(tritonops.fuse(function), function, randn(4, 9).round(), target=None)


def test_argmax_numbers_elements_in_logical_order():
    x = randn(4, 5, 6).permute(2, 0, 1)
    with on_kernels(None):
        assert tritonops.fuse(torch.argmax)(x) == x.argmax()


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0)])
def test_empty_operands(shape):
    def function(x, w):
        return x.sum(1), x.mean(1), (x * w).sum(1, keepdim=True) + x, w * 2

    x, w = randn(*shape).requires_grad_(), randn(shape[1]).requires_grad_()
    with on_kernels(None, must_launch=any(shape)):
        results = tritonops.fuse(function)(x, w)
        grads = torch.autograd.grad(sum(y.sum() for y in results), (x, w))
    torch.testing.assert_close(results, function(x, w), equal_nan=True)
    torch.testing.assert_close(grads, (torch.zeros_like(x), torch.full_like(w, 2)))


def test_several_results_of_several_shapes_in_one_launch():
    def function(x, s, other):
        return x * s, s.exp(), x.mean(0), x, x, other + 1, s.sum(0)

    inputs = randn(9, 40), randn(9, 1), randn(9, 40)
    with on_kernels() as launches:
        results = tritonops.fuse(function)(*inputs)
    assert len(launches) == 1
    for ours in (results, tritonops.fuse(function)(*(tensor.cpu() for tensor in inputs))):
        torch.testing.assert_close(ours, function(*inputs), check_device=False)
        assert len({tensor.data_ptr() for tensor in (*ours, *inputs)}) == 10


def test_unused_results_and_operands_cost_nothing_in_backward():
    a, b, c = (randn(5).requires_grad_() for _ in range(3))
    with on_kernels(None) as launches:
        tritonops.fuse(lambda a, b, c: [a + 1, b.log()])(a, b, c)[0].sum().backward()
    assert (len(launches), a.grad.tolist(), b.grad, c.grad) == (1, [1] * 5, None, None)


def test_backward_recomputes_rather_than_saving():
    inputs = [randn(4, 9).requires_grad_() for _ in range(3)]
    result = tritonops.fuse(gate)(*inputs)
    assert [saved.data_ptr() for saved in result.grad_fn.saved_tensors] == [x.data_ptr() for x in inputs[:2]]


def test_second_derivatives():
    function = tritonops.fuse(lambda x, w: F.silu(x * w).var(1, keepdim=True) * F.gelu(x).relu())
    x, w = (randn(*shape, dtype=torch.float64).requires_grad_() for shape in ((2, 3), (3,)))
    with on_kernels(None):
        assert torch.autograd.gradgradcheck(function, (x, w), fast_mode=True)


def test_numbers_and_sizes_are_not_compiled_in():
    function = tritonops.fuse(lambda x, scale, *, shift, square=False: (x * x if square else x) * scale + shift)
    sources = set()
    for size, scale in ((32, 0.1), (4096, 1.0), (160, 2.5)):
        x = randn(size, dtype=torch.float64)
        with on_kernels(None):
            assert_close(function(x, scale, shift=size), x * scale + size)
            assert_close(function(x, scale, shift=1, square=True), x * x * scale + 1)
        sources.add(function.source(x, scale, shift=size))
    assert len(sources) == 1


def test_source_is_python_and_computes_a_common_subexpression_once():
    source = tritonops.fuse(lambda x, y: (x + y).exp() / (1 + torch.exp(x + y))).source(randn(9), randn(9))
    compile(source, "source", "exec")
    assert source.count("exp(") == 1 and source.count("tl.load(") == 2 and "@triton.jit" in source


def test_fused_functions_and_our_ops_nest():
    inner = tritonops.fuse(lambda x: tritonops.relu(tritonops.pow(x, 2) - 1))
    outer = tritonops.fuse(lambda x, w: tritonops.prelu(tritonops.clamp(inner(x) - 1, max=2), w))
    launches = check(
        outer, lambda x, w: F.prelu(((x**2 - 1).relu() - 1).clamp(max=2), w), randn(2, 3, 4), randn(3), target=None
    )
    assert len(launches) == 2


_CAPTURED = torch.ones(4)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x @ x, "matmul"),
        (lambda x: torch.cumsum(x, 0), "cumsum"),
        (lambda x: x.sort().values, "sort"),
        (lambda x: x.real, "real"),
        (lambda x: (x + 1)[1:], "slicing of a computed value"),
        (lambda x: x[x > 0], "slicing by anything but integers"),
        (lambda x: x.split(2), "split by one size"),
        (lambda x: x.chunk(3)[0] + 1, "3 does not divide 4"),
        (lambda x: x.softmax(0).chunk(2), "chunk after"),
        (lambda x: x.sinc(), "sinc"),
        (lambda x: x.norm("nuc"), "norm"),
        (lambda x: torch.nanmean(x.diag()), "diag"),
        (lambda x: x.add_(1), "add_"),
        (lambda x: F.relu(x, inplace=True), "relu"),
        (lambda x: torch.add(x, x, out=x), "add"),
        (lambda x: tritonops.cat([x, x]), "cat"),
        (lambda x: x if x.sum() > 0 else -x, "control flow"),
        (lambda x: x + _CAPTURED, "arguments of the function"),
        (lambda x: x - x.mean(1), "keepdim"),
        (lambda x: 3, "must return a tensor"),
    ],
)
def test_what_cannot_be_fused_is_named(function, named):
    with pytest.raises(NotImplementedError, match=named):
        tritonops.fuse(function)(randn(4, 4))


def test_an_augmented_assignment_may_not_change_an_argument():
    def accumulates(x):
        y = x * 2
        alias = y
        y += 1
        return alias

    def overwrites(x):
        x += 1
        return x

    x = randn(3)
    torch.testing.assert_close(tritonops.fuse(accumulates)(x), accumulates(x))
    with pytest.raises(NotImplementedError, match="in-place add"):
        tritonops.fuse(overwrites)(x)


_gate, _normalize = tritonops.fuse(gate), tritonops.fuse(normalize)


class _Model(torch.nn.Module):
    def forward(self, x, s):
        return _normalize(_gate(x, s, 0.5), s, eps=0.01)


def _model_oracle(x, s):
    return normalize(gate(x, s, 0.5), s, eps=0.01)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(_Model(), fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for batch in (2, 3):
        check(compiled, _model_oracle, randn(batch, 4, 4), randn(4), target=None)


def test_compile_tells_fused_functions_apart():
    x = randn(3)
    compiled = torch.compile(lambda function, x, n: function(x, n), fullgraph=True, backend="aot_eager")
    adds, multiplies = tritonops.fuse(lambda x, n: x + n), tritonops.fuse(lambda x, n: x * n)
    for number in (2, 3, 0.5):
        torch.testing.assert_close(compiled(adds, x, number), x + number)
        torch.testing.assert_close(compiled(multiplies, x, number), x * number)


def test_an_exported_program_needs_no_python_function(tmp_path):
    inputs, batch = (randn(2, 4, 4), randn(4)), torch.export.Dim("batch")
    torch.export.save(torch.export.export(_Model(), inputs, dynamic_shapes=({0: batch}, None)), tmp_path / "m.pt2")
    check(torch.export.load(tmp_path / "m.pt2").module(), _model_oracle, randn(5, 4, 4), randn(4), target=None)


@tritonops.fuse
def _decorated(x):
    return x + 1


def test_vmap_and_pickle():
    assert pickle.loads(pickle.dumps(_decorated)) is _decorated
    mapped = torch.vmap(pickle.loads(pickle.dumps(_gate)), (0, None, 0))
    check(mapped, gate, randn(2, 3, 4), randn(4), randn(2, 3, 1), target=None)


def _text_of_graph():
    builder = Builder("graph")
    graph = torch.fx.symbolic_trace(lambda x, y: torch.ops.aten.relu.default(x * y + 1).sum(1))
    values = torch.fx.Interpreter(graph).run(builder.tensor(0, torch.float32, 2), builder.tensor(1, torch.float32, 1))
    return builder.finish([values]).text


@pytest.mark.parametrize("width, length", [(9, 1), (1, 9)])
@pytest.mark.parametrize(
    "function",
    [
        lambda w, v: w.mv(v),
        lambda w, v: w.sum(0).dot(v),
        lambda w, v: torch.nn.functional.layer_norm(w, w.shape[1:], v),
        lambda w, v: torch.nn.functional.layer_norm(w, w.shape[1:], None, v),
    ],
)
def test_a_size_of_one_is_refused_where_pytorch_does_not_broadcast(function, width, length):
    with pytest.raises(RuntimeError):
        function(randn(4, width), randn(length))
    with pytest.raises(RuntimeError, match="the last sizes must be equal"):
        tritonops.fuse(function)(randn(4, width), randn(length))


def test_an_expression_can_be_built_from_graph_nodes():
    text, x, y = _text_of_graph(), randn(3, 4).requires_grad_(), randn(4)
    with on_kernels(None):
        torch.testing.assert_close(torch.ops.tritonops.fused(text, None, [x, y])[0], (x * y + 1).relu().sum(1))
        torch.library.opcheck(torch.ops.tritonops.fused, (text, None, [x, y]))
    with pytest.raises(ValueError, match=r"operand 1 must be a tensor of dtype \S+32 and rank 1"):
        torch.ops.tritonops.fused(text, None, [x, x])


@pytest.mark.parametrize(
    "damage",
    [
        lambda parts: parts.__setitem__(0, 2),
        lambda parts: parts[2][2].__setitem__(0, "print"),
        lambda parts: parts[2][2].__setitem__(1, [0, 99]),
        lambda parts: parts[2][0].__setitem__(4, "text"),
        lambda parts: parts.__setitem__(3, [-1]),
    ],
)
def test_a_damaged_expression_is_refused(damage):
    parts = json.loads(_text_of_graph())
    damage(parts)
    with pytest.raises(ValueError, match="not the text of an expression"):
        torch.ops.tritonops.fused(json.dumps(parts), None, [randn(3, 4), randn(4)])


@pytest.mark.parametrize("steps", [200, pytest.param(1200, marks=pytest.mark.slow)])
def test_a_chain_longer_than_the_limit_on_recursion(steps):
    def long(x):
        for _ in range(steps):
            x = x + 0.001 * (1 - x)
        return x - x.mean(-1, keepdim=True)

    check(tritonops.fuse(long), long, randn(2, 8, dtype=torch.float64), target=None, sanitize=False)


def sines(x, count):
    for _ in range(count[0]):
        x = x.sin()
    return x - x.mean(-1, keepdim=True) if count[1] else x


@pytest.mark.slow
@pytest.mark.parametrize("reduces", [False, True])
def test_many_long_calls_get_a_small_tile(reduces):
    def function(x):
        return sines(x, (40, reduces))

    launches = check(tritonops.fuse(function), function, randn(3, 200, dtype=torch.float64), sanitize=False)
    assert reduces or all(launch.grid[0] > 1 for launch in launches)  # 600 elements would be one tile


@pytest.mark.slow
def test_two_hundred_sines_compile():
    with tritonops.dry_run("sm_90") as launches:
        tritonops.fuse(sines)(torch.empty(4096, dtype=torch.float64), (200, False))
    assert [launch.kernel.name for launch in launches] == ["sines_kernel"]


def test_more_long_calls_than_would_compile_are_refused():
    with (
        pytest.raises(tritonops.FusionError, match="500 calls of functions such as sin"),
        on_kernels(must_launch=False),
    ):
        tritonops.fuse(sines)(randn(8), (500, False))


def test_a_result_that_no_gradient_passes_needs_none():
    mask, scaled = tritonops.fuse(lambda x: ((x > 0).float(), x * 2))(randn(4).requires_grad_())
    assert scaled.requires_grad and not mask.requires_grad
