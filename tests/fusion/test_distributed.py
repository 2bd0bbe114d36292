"""Two processes over gloo on loopback, against one process of PyTorch on the joined batch."""

import copy
import datetime
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import tritonops
from tests.fusion.support import Net, conv, conv_norm_relu, prepared
from tests.harness import DEVICE, on_kernels
from tests.onnx_import.support import load, small_network

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="both processes would share one GPU")


def optimized():
    """Its norms are frozen, so that the samples do not depend on each other."""
    block = Net(lambda m, x: (m.body(x) + x).relu(), body=nn.Sequential(conv_norm_relu(), conv()))
    model = prepared(nn.Sequential(conv(3, 4), nn.ReLU(), block, nn.Flatten(), nn.Linear(144, 5))).eval()
    return tritonops.optimize(copy.deepcopy(model)), model


def imported():
    """fully_shard refuses the channels-last filters that `load` makes."""
    ours, oracle = (load(small_network(), dtype=torch.float64, fuse=fuse) for fuse in (True, False))
    return ours.to(memory_format=torch.contiguous_format), oracle


def shard_each_layer(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in (model[2], model[4]):
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPPERS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fully_shard": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))),
    "flat": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
    "fully_shard of layers": shard_each_layer,
}


def train(rank, build, wrapper):
    """After two steps, the models still agree."""
    ours, oracle = build()
    ours = WRAPPERS[wrapper](ours)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (ours, oracle)]
    for _ in range(3):
        x = torch.randn(4, 3, 6, 6, dtype=torch.float64)
        expected = oracle(x)
        expected.square().mean().backward()
        with on_kernels(target=None, sanitize=False) as launches:
            actual = ours(x.chunk(2)[rank])
            names = [launch.name for launch in launches]
            actual.square().mean().backward()
        assert not [name for name in names if "relu" in name], f"{wrapper}: not fused"
        torch.testing.assert_close(actual, expected.chunk(2)[rank], msg=lambda text: f"{wrapper}: {text}")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def worker(rank, path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{path}", datetime.timedelta(seconds=200), world_size=2, rank=rank)
    torch.manual_seed(0)
    for wrapper in WRAPPERS:
        train(rank, optimized, wrapper)
    for wrapper in ("ddp", "fully_shard", "flat"):
        train(rank, imported, wrapper)
    dist.destroy_process_group()


@pytest.mark.slow
def test_optimized_and_imported_modules_train_under_ddp_and_fsdp(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)
