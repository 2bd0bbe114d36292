"""Under a GPU's autocast, every op that the pass knows has eager's dtype and value. A CPU borrows those rules."""

import contextlib
import functools
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import tritonops
from tests.fusion.support import WAYS, Net
from tests.harness import DEVICE, on_kernels
from tritonops.codegen.builder import FUNCTIONS
from tritonops.fusion.graph.nodes import ELEMENTWISE, NEVER_AUTOCAST, REDUCTIONS
from tritonops.fusion.passes.replacements import REPLACEMENTS
from tritonops.offline.cuda_autocast import cuda_autocast
from tritonops.runtime.autocast import RULED_OPS

HALF = torch.float16


@contextlib.contextmanager
def gpu_autocast():
    with cuda_autocast() if DEVICE == "cpu" else contextlib.nullcontext(), torch.autocast(DEVICE, HALF):
        yield


def elementwise(name):
    """PyTorch's function of this name on copies of one tensor, if it has one that takes floats."""
    function = getattr(torch, name, None) or getattr(F, name, None) or getattr(torch.special, name, None)
    required = [p for p in inspect.signature(FUNCTIONS[name]).parameters.values() if p.default is p.empty]

    def call(x):
        return function(x, 1) if name in REDUCTIONS else function(*[x] * len(required))

    with contextlib.suppress(RuntimeError, TypeError):
        call(torch.ones(2, 2))
        return call


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def of_rank(x, rank):
    return (x.flatten(2), x, x[:, :, None].expand(-1, -1, 2, -1, -1))[rank - 1]


def layers_of_rank(rank):
    def layer(name, *args):
        function = getattr(F, name.partition(" ")[0])
        return name, lambda x: function(of_rank(x, rank), *args)

    def convolution(name):
        return name, lambda x: getattr(F, name)(of_rank(x, rank), wide(x.new_ones(4, 4, *[1] * rank)))

    yield from (convolution(f"{kind}{rank}d") for kind in ("conv", "conv_transpose"))
    yield from (layer(f"{kind}_pool{rank}d", 2) for kind in ("max", "avg", "adaptive_max", "adaptive_avg"))
    yield from (layer(f"lp_pool{rank}d", 2, 2), layer(f"local_response_norm {rank}", 3))
    for mode in ("nearest", "nearest-exact", ("linear", "bilinear", "trilinear")[rank - 1]):
        yield layer(f"interpolate {mode} {rank}", None, 2, mode)


ELEMENTWISE_CALLS = {name: call for name in sorted(ELEMENTWISE | REDUCTIONS) if (call := elementwise(name))}
LAYERS = {name: call for rank in (1, 2, 3) for name, call in layers_of_rank(rank)} | {
    "layer_norm": lambda x: F.layer_norm(x, (4,)),
    "group_norm": lambda x: F.group_norm(x, 2),
    "instance_norm": lambda x: F.instance_norm(x),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: F.log_softmax(x, 1),
    "linear": lambda x: F.linear(x, wide(x[0, 0])),
    "matmul": lambda x: wide(x) @ x,
    "prelu": lambda x: F.prelu(x, wide(x[0, 0, 0])),
    "cat": lambda x: torch.cat([x, wide(x)], 1),
    "dropout": lambda x: F.dropout(x, 1.0),
}
SPELLINGS = {
    "number / tensor": lambda x: 1 / x * 1e5,  # overflows in float16
    "torch.div": lambda x: torch.div(1, x),
    "number ** tensor": lambda x: 1e9**x,
    "tensor ** number": lambda x: (x * 1000) ** 2,
    "in place": lambda x: (x * 2).exp_(),
    "in place, of several steps": lambda x: (x * 2).square_(),
    "sum with a dtype": lambda x: x.sum(1, dtype=HALF),
    "where": lambda x: torch.where(x > 0.5, x.exp(), x),
    "masked_fill": lambda x: x.masked_fill(x > 0.5, x[0, 0, 0, 0]),
    "clamp": lambda x: x.clamp(0.3, 0.6),
    "threshold": lambda x: F.threshold(x, 0.5, 2.0),
    "addcmul with a scalar": lambda x: torch.addcmul(x, x, x[0, 0, 0, 0].float()),
    "snake": lambda x: x + (x * 3).sin().pow(2) / 3,
    "bicubic": lambda x: F.interpolate(x, None, 2, "bicubic").half(),
    "antialias": lambda x: F.interpolate(x, None, 2, "bilinear", antialias=True),
    "a cast after resizing": lambda x: F.interpolate(x, None, 2).to(HALF),
    "the dtype after resizing": lambda x: x.to(F.interpolate(x, None, 2).dtype),
    "a sum after resizing": lambda x: F.interpolate(x, None, 1.0) * 1e5 + x,
}
GROUPS = {"elementwise": ELEMENTWISE_CALLS, "layers": LAYERS, "spellings": SPELLINGS}


def example():
    return (0.2 + 0.7 * torch.rand(2, 4, 4, 4)).to(DEVICE, HALF)


@functools.cache
def dtypes_on_a_gpu(group):
    """Fake tensors follow a GPU's rules with no GPU at hand."""
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            x = torch.empty(2, 4, 4, 4, dtype=HALF, device="cuda")
            return {name: call(x).dtype for name, call in GROUPS[group].items()}
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_autocast_has_no_rule_for_an_op_that_the_pass_takes_out_of_place():
    ruled = {name.partition(".")[0] for names in RULED_OPS.values() for name in names}
    widened = {name for name, dtype in dtypes_on_a_gpu("elementwise").items() if dtype == torch.float32}
    assert {"exp", "square"} <= widened and NEVER_AUTOCAST.isdisjoint(ruled | widened)


def test_the_sweep_has_every_function_that_the_pass_replaces():
    replaced = {ours.__name__ for ours in REPLACEMENTS.values()} - {"multi_head_attention_forward"}
    assert replaced == {name.partition(" ")[0] for name in LAYERS} and len(ELEMENTWISE_CALLS) > 100


@pytest.mark.parametrize("group, way", [*((group, "optimize") for group in GROUPS), ("spellings", "backend")])
def test_dtypes_and_values_are_eagers(group, way):
    calls, x = GROUPS[group], example()
    model = WAYS[way](Net(lambda _, x: {name: call(x) for name, call in calls.items()}))
    with gpu_autocast(), on_kernels(target=None, sanitize=False) as launches:
        actual = model(x)
    assert len(launches) >= len(calls) - 4
    assert {name: value.dtype for name, value in actual.items()} == dtypes_on_a_gpu(group)
    for name, call in calls.items():
        value, expected = actual[name].cpu().double(), call(x.cpu().double()).double()
        torch.testing.assert_close(value, expected, rtol=4e-3, atol=2e-3, equal_nan=True, msg=name)


def test_a_chain_with_a_cast_inside_is_one_kernel_each_way():
    x, model = example().requires_grad_(), tritonops.optimize(Net(lambda _, x: SPELLINGS["snake"](x)))
    with on_kernels(target=None, sanitize=False) as launches:
        with gpu_autocast():
            y = model(x)
        y.backward(torch.ones_like(y))
    assert len(launches) == 2 and y.dtype == torch.float32
    torch.testing.assert_close(x.grad.double(), 1 + (6 * x.detach().double()).sin(), rtol=0, atol=4e-3)


def test_other_backends_keep_dynamos_own_examples():
    seen = []

    def backend(module, _):
        seen.extend(node.meta["example_value"].dtype for node in module.graph.output_node().all_input_nodes)
        return module

    with gpu_autocast():
        torch.compile(lambda x: F.interpolate(x, None, 2), backend=backend)(example())
    assert seen == [HALF]


def test_explain_follows_a_gpus_rules_and_gives_the_cpu_its_own_back():
    @torch.autocast("cuda", enabled=False)
    def outside(norm, x):
        return norm(x)

    def forward(model, x):
        assert model.norm(x).dtype == torch.float32 and F.avg_pool3d(x, 1).dtype == outside(model.norm, x).dtype == HALF
        return x + 1

    model, x = Net(forward, norm=nn.GroupNorm(2, 4, affine=False)), example().cpu()
    with torch.autocast("cpu", HALF):
        assert tritonops.explain(model, x).after.forward.launches
        assert (model.norm(x).dtype, F.avg_pool3d(x, 1).dtype) == (HALF, torch.float32)
