"""Wrote `files/`: copy this folder into a checkout of commit f4c118b, and run `python -m tests.released.write` there.

The files stand for what users have stored, so they are never written again by later code.
"""

import copy
import inspect
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
import torch

import tritonops
from tests.released import programs
from tritonops import nn, onnx_import

FILES = Path(__file__).with_name("files")

NETWORK = """
<ir_version: 9, opset_import: ["" : 19]>
net (float[1, 4, 6, 6] x) => (float[1, 3] y) {
    a = Conv <auto_pad = "SAME_UPPER"> (x, "stem.weight")
    b = BatchNormalization (a, "bn.weight", "bn.bias", "bn.running_mean", "bn.running_var")
    c = Relu (b)
    d = Conv (c, "onnx::Conv_7")
    e = Add (d, c)
    f = GlobalAveragePool (e)
    shape = Constant <value = int64[2] {0, -1}> ()
    g = Reshape (f, shape)
    h = Gemm <transB = 1> (g, "hidden.weight", "hidden.bias")
    ratio = Constant <value = float {0.0}> ()
    i = Dropout (h, ratio)
    j = MatMul (i, "onnx::MatMul_6")
    y = Add (j, "fc.bias")
}
"""
SHAPES = {"stem.weight": (8, 4, 3, 3), "onnx::Conv_7": (8, 8, 1, 1), "hidden.weight": (160, 8), "hidden.bias": (160,)}
SHAPES |= {f"bn.{name}": (8,) for name in ("weight", "bias", "running_mean", "running_var")}
SHAPES |= {"onnx::MatMul_6": (160, 3), "fc.bias": (3,)}


def network():
    model = onnx.parser.parse_model(NETWORK)
    for name, shape in SHAPES.items():
        values = torch.rand(shape) + 0.5 if name.startswith("bn") else torch.randn(shape) / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.numpy(), name))
    return model


def trained(module, x):
    """After a step, so that no statistic has its first value."""
    module.train()(x).square().mean().backward()
    torch.optim.SGD(module.parameters(), 0.01).step()
    module.zero_grad()
    return module.eval()


def layer(name):
    """An instance of a class of `tritonops.nn`, and the shape of its input."""
    rank = int(name[-2]) if name[-2:] in ("1d", "2d", "3d") else 2
    window = (2,) * rank
    starts = {"ConvNormAct": (4, 4), "Conv": (4, 2, window), "Adaptive": (window,), "LPPool": (2, window)}
    starts |= {"MaxPool": (window,), "AvgPool": (window,), "GroupNorm": (2, 4), "Linear": (4, 3), "Local": (3, 0.5)}
    starts |= dict.fromkeys(("BatchNorm", "SyncBatchNorm", "InstanceNorm", "LayerNorm", "PReLU"), (4,))
    starts |= {"Softmax": (1,), "LogSoftmax": (1,), "Inception": (nn.ConvNormAct(4, 2), nn.MaxPool2d(3, 1, 1))}
    module = getattr(nn, name)(*next((each for start, each in starts.items() if name.startswith(start)), ()))
    return module, (1, 4, *[4] * rank) if rank == 3 else (2, 4, *[4] * rank)


def with_results(module, x):
    """The expected values come from the PyTorch path in float64."""
    exact, x64 = copy.deepcopy(module).double(), x.double().requires_grad_()
    y = exact(x64)
    return {"module": module, "x": x, "y": y.detach(), "dx": torch.autograd.grad(y.square().sum(), x64)[0]}


def write_modules():
    layers = {}
    for name in nn.__all__:
        module, shape = layer(name)
        module(torch.randn(shape))
        layers[name] = with_results(module.eval(), torch.randn(shape))
    torch.save(layers, FILES / "layers.pt")

    x = torch.randn(3, 4, 6, 6)
    imported = trained(onnx_import.load(network(), dynamic_batch=True), x)
    optimized = tritonops.optimize(trained(programs.Residual(), x))
    families = trained(programs.Families(), x)
    with tritonops.interpret():
        optimized(x)
    models = {
        "optimized": optimized,
        "optimized_training": copy.deepcopy(optimized).train(),
        "optimized_inside": torch.nn.Sequential(copy.deepcopy(optimized), nn.Tanh()),
        "imported": imported,
        "imported_training": copy.deepcopy(imported).train(),
        "imported_unfused": onnx_import.load(network(), fuse=False, dynamic_batch=True, trainable={"fc.bias": False}),
        "holder": programs.Holder(),
        "families": families,
    }
    for name, module in models.items():
        torch.save(with_results(module, x) | {"state": module.state_dict()}, FILES / f"{name}.pt")
    onnx.save(network(), FILES / "untrained.onnx")
    onnx_import.save(imported, FILES / "saved.onnx")

    for name in ("optimized", "optimized_training", "imported", "families"):
        program = torch.export.export(models[name], (x,))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(program, FILES / f"{name}.pt2")


def write_names():
    def parameters(function):
        return [[p.name, p.kind.name, repr(p.default)] for p in inspect.signature(function).parameters.values()]

    public = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in (tritonops, tritonops.autograd, nn, onnx_import)
        for name in package.__all__
    }
    public = {name: value for name, value in public.items() if callable(value)}
    torch.save(public, FILES / "names.pt")
    signatures = {
        name: parameters(value)
        for name, value in public.items()
        if not (isinstance(value, type) and issubclass(value, (Exception, torch.autograd.Function)))
        and name not in ("tritonops.Launch", "tritonops.onnx_import.OnnxModule")  # only we make these
    }
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in signatures.items())
    (FILES / "signatures.json").write_text(f"{{\n{lines}\n}}\n")
    schemas = sorted(str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("tritonops::"))
    (FILES / "schemas.txt").write_text("\n".join(schemas) + "\n")


def write_tuning():
    """Where there is a choice, the winner is a tile that the time model would not take."""
    from tritonops.kernels import tuner
    from tritonops.runtime import ahead, targets, tuning_cache

    def keep_another(problem):
        modelled, *others = tuner.entrants(problem.simplified)
        winner = next((each for each in others if each.tile[:2] != modelled.tile[:2]), modelled)
        tuning_cache.keep(target, problem.size_class, winner)
        return problem.plan_for(winner)

    target = targets.TARGETS["sm_90"]
    with tempfile.TemporaryDirectory() as os.environ["TRITONOPS_CACHE_DIR"]:
        with tuner.planning_by(keep_another), ahead.planning(target):
            programs.tuned_work()
        (FILES / "tuning.json").write_bytes(tuning_cache.path_for(target).read_bytes())
        with ahead.planning(target) as pending:
            programs.tuned_work()
    tiles = [[plan.arguments["ROWS"], plan.arguments["COLUMNS"]] for plan, _ in pending if plan.issued_flops]
    (FILES / "tuned_tiles.json").write_text(json.dumps(tiles) + "\n")


def write_results():
    bench = [
        sys.executable,
        "-m",
        "tritonops",
        "bench",
        "--conv",
        "2,8,6,6",
        "--layout",
        "channels-last",
        "--jobs",
        "0",
    ]
    subprocess.run([*bench, "--out", FILES / "not_timed.json"], check=True)
    subprocess.run([*bench, "--rehearse", "--out", FILES / "rehearsal.json"], check=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    write_modules()
    write_names()
    write_tuning()
    write_results()
