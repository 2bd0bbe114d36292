"""The registration helper and the launch path, on a toy op that multiplies any number of tensors."""

import math
import threading
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl

import tritonops
from tests.harness import DEVICE, check, on_kernels, randn
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import save, saved
from tritonops.kernels.arguments import Added
from tritonops.runtime import Plan, launch


@triton.jit
def product_kernel(y, factors, scale: tl.float64, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = scale.to(y.dtype.element_ty)
    for position in tl.static_range(len(factors)):
        value = value * tl.load(factors[position] + index, index < count)
    tl.store(y + index, value, index < count)


class _ProductOp(Operator, name="toy_product"):
    scale: float
    twice: bool
    factors: tuple[torch.Tensor, ...]

    def outputs(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        return tuple(
            self.factors[0].new_empty(self.factors[0].shape) if wanted else None for wanted in (True, self.twice)
        )

    def kernels(self, target, results):
        count = self.factors[0].numel()
        plan = Plan(product_kernel, (triton.cdiv(count, 64),), {"count": count, "BLOCK": 64}, bytes=0, flops=count)
        for y in results[: 1 + self.twice]:
            launch(plan, y, tuple(factor.contiguous() for factor in self.factors), self.scale)

    def reference(self):
        return self.scale * math.prod(self.factors), self.scale * math.prod(self.factors)

    def setup_context(self, ctx, output):
        ctx.scale = self.scale
        ctx.save_for_backward(*self.factors)

    @staticmethod
    def backward(ctx, needs, grad, _):
        kept = ctx.saved_tensors
        return {at: _ProductOp(ctx.scale, False, (grad, *kept[:at], *kept[at + 1 :])).run()[0] for at in needs}


def ours(a, b):
    return _ProductOp(0.1, False, (a, b, a)).run()[0]


def oracle(a, b):
    return 0.1 * a * b * a


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_and_gradients(dtype):
    launches = check(ours, oracle, randn(70, dtype=dtype), randn(70, dtype=dtype))
    assert [(entry.name, entry.grid, entry.flops) for entry in launches] == [("product_kernel", (2,), 70)] * 4


def test_opcheck():
    with on_kernels():
        torch.library.opcheck(torch.ops.tritonops.toy_product, (0.5, False, [randn(3).requires_grad_(), randn(3)]))


def _gradient(function):
    return lambda a, b: torch.autograd.grad(function(a, b).sum(), a)[0]


class _Module(torch.nn.Module):
    def forward(self, a, b):
        return ours(a, b)


ROUTES = {
    "function": (lambda a, b: _ProductOp.function.apply(0.1, False, a, b, a)[0], oracle),
    "compile": (_gradient(torch.compile(ours, fullgraph=True, backend="aot_eager")), _gradient(oracle)),
    "export": (_gradient(lambda a, b: torch.export.export(_Module(), (a, b)).module()(a, b)), _gradient(oracle)),
    "vmap": (torch.vmap(ours), oracle),
    "func.grad": (torch.vmap(torch.func.grad(lambda a, b: ours(a, b).sum())), _gradient(oracle)),
    "jacrev": (torch.func.jacrev(ours), torch.func.jacrev(oracle)),
    "negative bit": (lambda a, b: ours(a, torch._neg_view(b)), lambda a, b: oracle(a, -b)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_reaches_the_kernel(route):
    function, expected = ROUTES[route]
    a, b = randn(2, 3).requires_grad_(), randn(2, 3)
    with on_kernels():
        torch.testing.assert_close(function(a, b), expected(a, b))


def test_forward_mode_raises_rather_than_giving_zeros():
    a = randn(3)
    with pytest.raises(NotImplementedError):
        torch.func.jvp(lambda a: ours(a, a), (a,), (a,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        ours(torch.autograd.forward_ad.make_dual(a, a), a)


def test_cpu_tensors_take_the_pytorch_path_and_backward_may_change_mode():
    a = torch.randn(5, requires_grad=True)
    with tritonops.record() as launches:
        y = ours(a, a)
    assert launches == []
    with tritonops.interpret() as launches:
        y.sum().backward()
    assert len(launches) == 3
    torch.testing.assert_close(a.grad, 0.3 * a.detach() ** 2)


def test_dry_run_compiles_for_each_target_and_lists_nest():
    a = torch.randn(5)
    with tritonops.record() as outer:
        for target in ("sm_80", "gfx942"):
            with tritonops.dry_run(target) as launches:
                assert ours(a, a).shape == (5,)
            assert len(launches) == 1
    assert [entry.kernel.metadata.target.arch for entry in outer] == [80, "gfx942"]


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"sm_90.*got 'h100'"):
        tritonops.dry_run("h100")


def test_two_threads():
    inputs, results = [randn(200), randn(200)], {}
    threads = [threading.Thread(target=lambda a=a: results.update({a: [ours(a, a) for _ in range(9)]})) for a in inputs]
    with on_kernels():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    for a in inputs:
        torch.testing.assert_close(results[a], [oracle(a, a)] * 9)
    assert results[inputs[0]][0].device.type == DEVICE


class Shift(NamedTuple):
    bias: torch.Tensor | None
    extra: Added = None


class _MisnamedOp(Operator, name="toy_misnamed", renamed={"times": "factor"}):
    input: torch.Tensor
    shift: Shift
    times: float

    def outputs(self) -> torch.Tensor:
        return torch.empty_like(self.input)

    def reference(self):
        return self.times * self.input + sum(each for each in self.shift if each is not None)

    def setup_context(self, ctx, output):
        save(ctx, self)

    @staticmethod
    def backward(ctx, needs, grad):
        (op,) = saved(ctx)
        return {"inpt" if name == "input" else name: grad * op.shift.bias for name in needs}


@pytest.mark.parametrize("dispatched", [False, True])
def test_a_nested_record_gives_the_schema_and_the_names_of_gradients(dispatched):
    def call(x, bias, *extra):
        op = _MisnamedOp(x, Shift(bias, *extra), 2.0)
        return torch.ops.tritonops.toy_misnamed(x, bias, 2.0, *extra) if dispatched else op.run()

    assert _MisnamedOp.schema == "toy_misnamed(Tensor input, Tensor? bias, float factor, Tensor? extra=None) -> Tensor"
    x, bias, extra = torch.randn(3), torch.randn(3), torch.randn(3, requires_grad=True)
    torch.testing.assert_close(call(x, bias), 2 * x + bias)
    torch.testing.assert_close(torch.autograd.grad(call(x, bias, extra).sum(), extra)[0], bias)
    with pytest.raises(RuntimeError, match="incorrect number of gradients"):
        call(x.requires_grad_(), bias).sum().backward()


def test_a_public_function_compiles_whole():
    def pooled(x):
        return tritonops.autograd.AvgPool.apply(x, (2,), (), False, True, None)

    x = randn(2, 3, 4).requires_grad_()
    with on_kernels(None):
        (dx,) = torch.autograd.grad(torch.compile(pooled, fullgraph=True, backend="aot_eager")(x).sum(), x)
    torch.testing.assert_close(dx, torch.full_like(x, 0.5))
