"""Two processes over gloo on loopback, against one process of torch.nn on the joined batch in float64."""

import contextlib
import copy
import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.harness import DEVICE, assert_close, on_kernels
from tritonops import ArgumentError, conv, nn

SPLITS = [(3, 3), (5, 1), (0, 4), (3, 0)]  # the two batch sizes
ACTIVATIONS = {None: lambda z: z, "silu": F.silu, "leaky_relu": lambda z: F.leaky_relu(z, 0.2)}


def network(package):
    return torch.nn.Sequential(
        package.Conv2d(3, 6, 3, bias=False), package.BatchNorm2d(6, momentum=None), package.Tanh(),
        package.AdaptiveAvgPool2d(1), torch.nn.Flatten(), package.BatchNorm1d(6, affine=False), package.Linear(6, 2),
    )  # fmt: skip


def assert_same_buffers(ours, theirs):
    for (name, buffer), expected in zip(ours.named_buffers(), theirs.buffers(), strict=True):
        assert_close(buffer, expected, name)


def under_ddp(rank, context):
    ours, theirs = nn.SyncBatchNorm.convert_sync_batchnorm(network(nn)).double(), network(torch.nn).double()
    theirs.load_state_dict(ours.state_dict())
    parallel = torch.nn.parallel.DistributedDataParallel(ours.to(DEVICE))
    for sizes in SPLITS:
        x, grad = torch.randn(sum(sizes), 3, 5, 4).double(), torch.randn(sum(sizes), 2).double()
        own = x.split(sizes)[rank].to(DEVICE).requires_grad_()
        expected = theirs(x.requires_grad_())
        expected.backward(grad)
        with context(), mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as collective:
            y = parallel(own)
            assert collective.call_count == 2
            y.backward(2 * grad.split(sizes)[rank].to(DEVICE))  # DistributedDataParallel halves the parameters'
            assert collective.call_count == 4
        pairs = [(y, expected.split(sizes)[rank]), (own.grad / 2, x.grad.split(sizes)[rank])]
        pairs += [(a.grad, b.grad) for a, b in zip(ours.parameters(), theirs.parameters(), strict=True)]
        for actual, wanted in pairs:
            torch.testing.assert_close(actual.cpu(), wanted, rtol=1e-9, atol=1e-10)
        assert_same_buffers(ours, theirs)


def fused(rank, context, dtype, activation, residual_shape, wrap=lambda module: module):
    """A large mean, a channels-last input, and statistics that the caller has."""
    ours, theirs = nn.SyncBatchNorm(6, device=DEVICE), torch.nn.BatchNorm2d(6).double()
    with torch.no_grad():
        ours.weight.normal_(), ours.bias.normal_()
    theirs.load_state_dict(ours.state_dict())
    x, grad = (torch.randn(5, 7, 9, 6).movedim(-1, 1).add(shift).to(dtype) for shift in (10, 0))
    residual = torch.randn(residual_shape or ()).to(dtype)
    exact = [tensor.double().requires_grad_() for tensor in (x, residual)]
    expected = ACTIVATIONS[activation](theirs(exact[0]) + (exact[1] if residual_shape else 0))
    part = slice(0, 2) if rank == 0 else slice(2, 5)
    dx, dresidual = torch.autograd.grad(expected, exact, grad.double(), materialize_grads=True, retain_graph=True)
    own = [tensor.to(DEVICE).requires_grad_() for tensor in (x[part], residual)]
    with context():
        stats = None
        if residual_shape:
            identity = torch.eye(6, device=DEVICE).view(6, 6, 1, 1)
            stats = conv(own[0].detach().float(), identity, return_stats=True)[1]
        y = wrap(ours)(
            own[0], activation=activation, negative_slope=0.2, residual=own[1] if residual_shape else None, stats=stats
        )
        y.backward(grad[part].to(DEVICE))
    assert y.stride() == own[0].stride()
    assert_close(y, expected[part])
    assert_close(own[0].grad, dx[part], "dx")
    expected.backward(grad.double())
    shares = [(ours.weight, theirs.weight.grad), (ours.bias, theirs.bias.grad)]
    for leaf, whole in shares + [(own[1], dresidual)] * bool(residual_shape):
        dist.all_reduce(leaf.grad)
        assert_close(leaf.grad, whole, "a summed gradient")
    assert_same_buffers(ours, theirs)


def nearly_empty(rank, context):
    norm = nn.SyncBatchNorm(3, device=DEVICE)
    before = copy.deepcopy(norm)
    with context():
        norm(torch.empty(0, 3, device=DEVICE, requires_grad=True)).sum().backward()
        assert torch.equal(norm.running_mean, before.running_mean) and torch.equal(norm.running_var, before.running_var)
        assert not norm.weight.grad.any() and not norm.bias.grad.any()
        y = norm(torch.ones(rank, 3, device=DEVICE))  # one value in all: its variance counts as zero
    assert not y.any()
    assert_close(norm.running_var, torch.full((3,), 0.9))


def worker(rank, path, compiled):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{path}", datetime.timedelta(seconds=200), world_size=2, rank=rank)
    torch.manual_seed(0)
    if compiled:
        whole_graph = torch.compile(backend="aot_eager", fullgraph=True)
        fused(rank, lambda: on_kernels(None), torch.float32, "silu", (6, 1, 9), whole_graph)
    for context in () if compiled else (lambda: on_kernels(None), contextlib.nullcontext):
        under_ddp(rank, context)
        nearly_empty(rank, context)
        fused(rank, context, torch.float32, "silu", (6, 1, 9))
        fused(rank, context, torch.float32, None, (7, 9))
        fused(rank, context, torch.bfloat16, "leaky_relu", None)
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_two_processes_give_the_gradients_of_one_on_the_joined_batch(tmp_path, compiled):
    torch.multiprocessing.spawn(worker, (tmp_path / "store", compiled), nprocs=2)


def test_the_ops_merge_many_processes_on_a_gpus_plans():
    ops, parts = torch.ops.tritonops, [torch.randn(size, 70, 3, device=DEVICE) + 1e3 for size in (4, 0, 1, 9, 2)]
    running = torch.zeros(70, device=DEVICE), torch.ones(140, device=DEVICE)[::2]
    with on_kernels():
        messages = sum(ops.sync_batch_norm_message(part, None, rank, 5) for rank, part in enumerate(parts))
        stats, count = ops.sync_batch_norm_join(messages, *running, 1.0)
        torch.library.opcheck(ops.sync_batch_norm_join, (messages, *running, 0.5), test_utils="test_schema")
    var, mean = torch.var_mean(torch.cat(parts).double(), (0, 2))
    assert (count == 48).all()
    torch.testing.assert_close(stats.double(), torch.stack([mean, var * 47 / 48]), rtol=1e-4, atol=0)
    torch.testing.assert_close(torch.stack(running).double(), torch.stack([mean, var]), rtol=1e-4, atol=0)


def test_conversion_shares_state_and_alone_it_is_batch_norm():
    model = network(torch.nn).eval()
    original, state = copy.deepcopy(model), model.state_dict(keep_vars=True)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert [type(converted[place]) for place in (1, 5)] == [nn.SyncBatchNorm] * 2 and not converted[1].training
    assert list(converted.state_dict()) == list(state)
    assert all(tensor is state[key] for key, tensor in converted.state_dict(keep_vars=True).items())
    x = torch.randn(4, 3, 5, 4)
    torch.testing.assert_close(converted.train()(x), original.train()(x))
    with pytest.raises(ArgumentError, match="run the model once"):
        nn.SyncBatchNorm.convert_sync_batchnorm(torch.nn.LazyBatchNorm2d())
    activated = type("Activated", (torch.nn.BatchNorm2d,), {"forward": lambda self, x: x.relu()})(3)
    with pytest.raises(ArgumentError, match="7, a Activated, has a forward of its own"):
        nn.SyncBatchNorm.convert_sync_batchnorm(original.append(activated))
    assert type(original[1]) is torch.nn.BatchNorm2d
