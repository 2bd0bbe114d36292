"""What only the graphs of torch.compile have."""

import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tritonops
from tests.fusion.support import Net, Pair, compiled, conv, conv_norm_relu, graphs, image, prepared
from tests.harness import DEVICE, on_kernels


def names(launches):
    return [launch.name for launch in launches]


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["tritonops"]
    assert EntryPoint("tritonops", target, "torch_dynamo_backends").load() is tritonops.compile_backend


def own_modules():
    own = tritonops.nn
    return nn.Sequential(
        *(own.Conv2d(4, 4, 2, padding="same_upper"), own.BatchNorm2d(4), own.LeakyReLU(0.2), own.ConvNormAct(4, 4)),
        *(own.ConvTranspose2d(4, 4, 3, 2, 1, 1), own.BatchNorm2d(4), own.Conv2d(4, 4, 3, stride=2), nn.SiLU()),
        *(nn.Flatten(), own.Linear(100, 3), nn.ReLU()),
    )


@pytest.mark.parametrize("training", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_our_own_modules_are_fused_as_by_optimize(training):
    with torch.set_grad_enabled(training):
        launches = [
            Pair(own_modules().train(training), way).check(kernels=True) for way in (compiled, tritonops.optimize)
        ]
    assert names(launches[0]) == names(launches[1])


@pytest.mark.slow
def test_our_own_modules_are_fused_with_symbolic_sizes():
    own = tritonops.nn
    layers = *own_modules()[:8], own.Conv2d(4, 4, 3, 2, "same_upper"), own.ReLU(), own.GroupNorm(2, 4), own.SiLU()
    pair = Pair(nn.Sequential(*layers))
    with graphs() as made:
        launches = [pair.check(image(2, 4, size, size + 2), kernels=True) for size in (8, 9, 10)]
    assert not made.refused and made.captured <= 3
    assert not [name for some in launches for name in names(some) if "relu" in name or "silu" in name]


@pytest.mark.parametrize("source", [lambda model: model, tritonops.optimize], ids=["aten", "ours"])
def test_an_exported_program_is_fused(source):
    block = Net(lambda m, x: (m.body(x) + x).relu_(), body=nn.Sequential(conv(), nn.BatchNorm2d(4)))
    model, x = (
        prepared(nn.Sequential(block, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3), nn.GELU())).eval(),
        image(),
    )
    launches = []
    for ours in (model, torch.export.export(source(model), (x,)).module()):
        with torch.no_grad(), on_kernels(target=None, sanitize=False) as some:
            torch.testing.assert_close(tritonops.optimize(ours)(x), model(x))
        launches.append(names(some))
    assert launches[0] == launches[1]


@pytest.mark.slow
def test_compiling_an_optimized_module_loses_no_fusion():
    ways = tritonops.optimize, lambda model: compiled(tritonops.optimize(model))
    launches = [Pair(nn.Sequential(conv_norm_relu(), conv_norm_relu()), way).check(kernels=True) for way in ways]
    assert names(launches[0]) == names(launches[1])


def gradients_off(m, x):
    y, z = m.conv(x), m.conv(x)
    with torch.no_grad():
        y += 1
        frozen = z.relu()
    return y * frozen + z


def graph_break(m, x):
    y = m.body(x)
    return m.conv(y).relu().view(len(x), -1) if y.sum() > 0 else y


def sizes_as_numbers(m, x):
    y = F.pad(m.body(x), (0, x.shape[3] % 2))
    return (m.conv(y) + x.shape[0]).relu().view(x.size(0), -1) / (x.shape[2] + 1) ** 0.5


FORWARDS = {
    "no_grad": gradients_off,
    "graph break": graph_break,
    "checkpoint": lambda m, x: m.conv(checkpoint(lambda x: m.tail(m.body(x)), x, use_reentrant=False)),
    "sizes": sizes_as_numbers,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FORWARDS)
def test_it_keeps_the_meaning_as_sizes_change(name):
    pair = Pair(
        Net(FORWARDS[name], body=conv_norm_relu(), conv=conv(), tail=nn.Sequential(conv(), nn.SiLU())), compiled
    )
    for size in (4, 5, 6):
        launches = names(pair.check(image(size - 2, 4, size, size), kernels=True))
        assert name == "no_grad" or not [kernel for kernel in launches if kernel.startswith("silu")]


def test_a_result_may_be_written_to_after_a_graph_break():
    def forward(m, x):
        y = F.leaky_relu(m.conv(x))
        torch._dynamo.graph_break()
        return y.add_(1)

    Pair(Net(forward, conv=conv()), compiled).check(kernels=True)


@pytest.mark.slow
def test_autocast_inside_a_graph_ends_a_block():
    def forward(m, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = m.conv(x)
        return (y + x).relu(), y.relu()

    model, x = Net(forward, conv=conv()).to(DEVICE), image().float()
    with on_kernels(target=None, sanitize=False):
        torch.testing.assert_close(compiled(model)(x), model(x), atol=0.03, rtol=0.03)


def test_it_takes_a_graph_from_symbolic_trace_too():
    pair = Pair(conv_norm_relu(), lambda model: tritonops.compile_backend(torch.fx.symbolic_trace(model), [image()]))
    assert names(pair.check(kernels=True)) == names(Pair(conv_norm_relu()).check(kernels=True))


def test_cuda_graphs_are_not_dropped_in_silence_under_inductor():
    graph = torch.fx.symbolic_trace(torch.nn.ReLU())
    with pytest.raises(tritonops.ArgumentError, match="but not both"):
        tritonops.compile_backend(graph, [], mode="reduce-overhead", options={"inductor": True})


def test_an_unknown_mode_is_refused_by_name():
    compiled = torch.compile(torch.nn.ReLU(), backend=tritonops.compile_backend, mode="lite")
    with pytest.raises(RuntimeError, match="takes no mode or options"):
        compiled(torch.ones(2))
