"""What holds for every op, for the pools and the normalizations."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tritonops
from tests.harness import DEVICE, assert_close, check, on_kernels, randn
from tritonops.runtime import Launch, modes
from tritonops.runtime.targets import TARGETS

quickly = functools.partial(on_kernels, target=None, sanitize=False)


def _frozen(lib, x, w):
    return lib.batch_norm(x, torch.full_like(w, 0.5).detach(), torch.full_like(w, 2).detach(), w)


# Each takes tritonops or torch.nn.functional, an (N, 4, H, 4) input, and a vector of 4 where it has a use for one.
CALLS = {
    "max_pool": lambda lib, x: lib.max_pool2d(x, 3, 2, 1),
    "avg_pool": lambda lib, x: lib.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "lp_pool": lambda lib, x: lib.lp_pool2d(x, 2, 2),
    "adaptive_max_pool": lambda lib, x: lib.adaptive_max_pool2d(x, (2, 3)),
    "global_avg_pool": lambda lib, x: lib.adaptive_avg_pool2d(x, 1),
    "batch_norm": lambda lib, x, w: lib.batch_norm(x, None, None, w, w, True),
    "frozen_batch_norm": _frozen,
    "group_norm": lambda lib, x, w: lib.group_norm(x, 2, w, w),
    "instance_norm": lambda lib, x, w: lib.instance_norm(x, None, None, w, w),
    "layer_norm": lambda lib, x, w: lib.layer_norm(x, [4], w, w),
    "local_response_norm": lambda lib, x: lib.local_response_norm(x, 2, 0.5),
    "softmax": lambda lib, x: lib.softmax(x, 1),
    "log_softmax": lambda lib, x: lib.log_softmax(x, -1),
}
EVERY_OP = pytest.mark.parametrize("name", CALLS)


def _case(name, x=None, dtype=torch.float32):
    """Our function, its twin, and their inputs."""
    call, x = CALLS[name], randn(2, 4, 3, 4, dtype=dtype) if x is None else x
    inputs = (x, randn(8, dtype=x.dtype)[::2])[: call.__code__.co_argcount - 1]
    return functools.partial(call, tritonops), functools.partial(call, F), [t.requires_grad_() for t in inputs]


def _gradients(function, *inputs):
    return torch.autograd.grad(function(*inputs).sin().sum(), inputs)


VIEWS = {
    "sliced": lambda: randn(4, 8, 7, 9)[::2, 1::2, 1:6, 1::2],
    "transposed": lambda: randn(4, 3, 2, 4).permute(2, 3, 1, 0),
    "expanded": lambda: randn(1, 4, 3, 4).expand(2, 4, 3, 4),
    "misaligned": lambda: randn(97)[1:].view(2, 3, 4, 4).permute(0, 3, 1, 2),
}


@EVERY_OP
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(name, view):
    ours, twin, inputs = _case(name, VIEWS[view]())
    on_cpu = [
        torch.empty_strided(t.shape, t.stride()).copy_(t.detach()) if 0 not in t.stride() else t.cpu() for t in inputs
    ]
    on_cpu = [tensor.requires_grad_() for tensor in on_cpu]
    exact = [tensor.detach().double().contiguous().requires_grad_() for tensor in on_cpu]
    for pair in zip(_gradients(ours, *on_cpu), _gradients(twin, *exact), strict=True):
        assert_close(*pair, name="the PyTorch path")
    check(ours, lambda x, *rest: twin(x.contiguous(), *rest), *inputs, target=None)


@EVERY_OP
@pytest.mark.parametrize("tail", [lambda y: y.sum(-1)[..., 0] ** 2, lambda y: torch.cat([y, y.detach()], 1) ** 3])
def test_an_expanded_or_strided_incoming_gradient(name, tail):
    ours, twin, inputs = _case(name, dtype=torch.float64)
    with on_kernels(target=None):
        actual = torch.autograd.grad(tail(ours(*inputs)).sum(), inputs)
    torch.testing.assert_close(actual, torch.autograd.grad(tail(twin(*inputs)).sum(), inputs))


@pytest.mark.slow
@EVERY_OP
def test_offsets_past_32_bits(name):
    x = torch.empty_strided((3, 4, 3, 4), (2**30, 12, 4, 1), dtype=torch.float16, device=DEVICE)
    ours, twin, inputs = _case(name, x.copy_(randn(*x.shape)))
    check(ours, twin, *inputs)


@EVERY_OP
def test_more_than_65535_in_one_dimension(name):
    ours, _, inputs = _case(name, torch.empty(70_000, 4, 3, 4))
    with modes.entered(modes.Mode(TARGETS["sm_90"], lambda plan, operands: Launch._of(plan))) as launches:
        y = ours(*(tensor.cpu() for tensor in inputs))
        y.backward(y.detach())
    assert launches
    assert all(size <= 65535 for entry in launches for size in entry.grid[1:])


@EVERY_OP
def test_an_empty_batch(name):
    ours, twin, inputs = _case(name, randn(0, 4, 3, 4))
    shape = (0, *twin(randn(2, 4, 3, 4), *inputs[1:]).shape[1:])
    with on_kernels(must_launch=False):
        results = [(ours(*inputs), _gradients(ours, *inputs))]
    inputs = [tensor.cpu() for tensor in inputs]
    for y, grads in [*results, (ours(*inputs), _gradients(ours, *inputs))]:
        assert y.shape == shape
        assert all(grad.shape == tensor.shape and not grad.any() for grad, tensor in zip(grads, inputs, strict=True))


@EVERY_OP
def test_gradcheck_and_no_silent_second_derivative(name):
    ours, _, inputs = _case(name, dtype=torch.float64)
    with quickly():
        assert torch.autograd.gradcheck(ours, inputs, fast_mode=True)
        (dx,) = torch.autograd.grad(ours(*inputs).sin().sum(), inputs[0], create_graph=True)
        if "avg_pool" not in name:
            with pytest.raises(NotImplementedError):
                dx.sum().backward()


class _Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def _exported(function, inputs):
    """Traced without gradients, for a batch of another size."""
    examples = (randn(3, *inputs[0].shape[1:]), *(tensor.detach() for tensor in inputs[1:]))
    shapes = ({0: torch.export.Dim.DYNAMIC}, *[None] * len(inputs[1:]))
    return torch.export.export(_Module(function), examples, dynamic_shapes=(shapes,)).module()


def _mapped(function, inputs):
    return lambda x, *rest: torch.vmap(lambda x: function(x, *rest))(torch.stack([-x, x]))[1]


ROUTES = {
    "compile": lambda function, inputs: torch.compile(function, fullgraph=True, backend="aot_eager"),
    "compile dynamic": lambda function, inputs: torch.compile(
        function, fullgraph=True, backend="aot_eager", dynamic=True
    ),
    "export": _exported,
    "vmap": _mapped,
    "checkpoint": lambda function, inputs: functools.partial(checkpoint, function, use_reentrant=False),
}


@EVERY_OP
@pytest.mark.parametrize(
    "route",
    ["compile", "vmap", "checkpoint", "func.grad"]
    + [pytest.param(route, marks=pytest.mark.slow) for route in ("compile dynamic", "export")],
)
def test_every_route_reaches_the_kernels(name, route):
    torch.compiler.reset()
    ours, twin, inputs = _case(name)
    with quickly():
        if route == "func.grad":
            actual = torch.func.grad(lambda *t: ours(*t).sin().sum(), tuple(range(len(inputs))))(*inputs)
        else:
            actual = _gradients(ROUTES[route](ours, inputs), *inputs)
    for pair in zip(actual, _gradients(twin, *(tensor.double() for tensor in inputs)), strict=True):
        assert_close(*pair)


@EVERY_OP
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_dtype_that_the_twin_gives(name, dtype):
    ours, twin, (x, *rest) = _case(name)
    with torch.autocast(DEVICE, torch.bfloat16), quickly():
        assert ours(x.to(dtype), *rest).dtype == twin(x.to(dtype), *rest).dtype


def _opcheck_cases():
    x, w, window = randn(2, 4, 3, 4, channels_last=True), randn(4), [2, 2, 1, 2, 1, 1, 1, 0, 0, 0]
    leaves = [tensor.clone().requires_grad_() for tensor in (x, w, w, x)]
    return {
        "max_pool": (leaves[0], [3, 2], window, True, "winners"),
        "avg_pool": (leaves[0], [3, 2], window, True, False, None),
        "lp_pool": (leaves[0], [3, 2], window, False, 2.0, True),
        "batch_norm": (*leaves, None, None, None, 1e-5, "relu", 0.0, False, False),
        "update_running_stats": (w, w.abs(), 0.1, 5, True, randn(2, 4)),
        "group_norm": (*leaves[:3], 2, 1e-5, True),
        "layer_norm": (*leaves[:3], 1, 1e-5),
        "local_response_norm": (leaves[0], 1, 1, 0.1, 0.75, 1.0),
        "softmax": (leaves[0], 1, True, False),
    }


@pytest.mark.parametrize("op", list(_opcheck_cases()))
def test_opcheck(op):
    with quickly():
        torch.library.opcheck(getattr(torch.ops.tritonops, op), _opcheck_cases()[op])
    arguments = [
        arg.detach().cpu().requires_grad_(arg.requires_grad) if torch.is_tensor(arg) else arg
        for arg in _opcheck_cases()[op]
    ]
    torch.library.opcheck(getattr(torch.ops.tritonops, op), arguments)
