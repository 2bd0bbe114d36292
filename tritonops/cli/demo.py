"""`tritonops demo`: a small network from its ONNX graph to a trained module, with nothing to download."""

from __future__ import annotations

from collections import Counter

import numpy as np
import onnx
import torch
import typer
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tritonops import Launch, onnx_import
from tritonops.cli.checking import difference
from tritonops.cli.devices import choose_place
from tritonops.cli.display import say, show_table

_SIZE, _CHANNELS, _CLASSES, _BATCH, _STEPS = 15, 16, 4, 16, 12
_TOLERANCE = 1e-4


def build_network(generator: np.random.Generator) -> onnx.ModelProto:
    """Build a residual classifier with what importers tend to get wrong: SAME padding, ceil_mode and broadcasting."""

    def random(*shape: int) -> np.ndarray:
        return generator.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))

    weights = {
        "stem.weight": random(_CHANNELS, 3, 4, 4),
        "norm.weight": np.ones(_CHANNELS),
        "norm.bias": np.zeros(_CHANNELS),
        "norm.running_mean": np.zeros(_CHANNELS),
        "norm.running_var": np.ones(_CHANNELS),
        "block.weight": random(_CHANNELS, _CHANNELS, 2, 2),
        "block.gain": random(_CHANNELS, 1, 1),
        "head.weight": random(_CLASSES, _CHANNELS),
        "head.bias": np.zeros(_CLASSES),
    }
    statistics = ["norm.running_mean", "norm.running_var"]
    nodes = [
        helper.make_node("Conv", ["image", "stem.weight"], ["stem"], auto_pad="SAME_UPPER", strides=[2, 2]),
        helper.make_node("BatchNormalization", ["stem", "norm.weight", "norm.bias", *statistics], ["norm"]),
        helper.make_node("Relu", ["norm"], ["active"]),
        helper.make_node("MaxPool", ["active"], ["pooled"], kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
        helper.make_node("Conv", ["pooled", "block.weight"], ["block"], auto_pad="SAME_LOWER"),
        helper.make_node("Mul", ["block", "block.gain"], ["scaled"]),
        helper.make_node("Add", ["scaled", "pooled"], ["joined"]),
        helper.make_node("GlobalAveragePool", ["joined"], ["mean"]),
        helper.make_node("Flatten", ["mean"], ["features"]),
        helper.make_node("Gemm", ["features", "head.weight", "head.bias"], ["logits"], transB=1),
    ]
    graph = helper.make_graph(
        nodes,
        "stripes",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, _SIZE, _SIZE])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", _CLASSES])],
        [numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 19)])


def stripes(generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Make noisy images of stripes, with their directions as labels."""
    labels = np.arange(_BATCH) % _CLASSES
    angles = (labels * np.pi / _CLASSES).reshape(-1, 1, 1, 1)
    rows, columns = np.mgrid[:_SIZE, :_SIZE]
    phases = generator.uniform(0, 2 * np.pi, angles.shape)
    images = np.sin(1.2 * (rows * np.cos(angles) + columns * np.sin(angles)) + phases)
    return (images + 0.3 * generator.standard_normal((_BATCH, 3, _SIZE, _SIZE))).astype(np.float32), labels


def demo() -> None:
    """Import a small ONNX network, check it and train it: on the GPU, or without one in Triton's interpreter."""
    place = choose_place(None, interpret=not torch.cuda.is_available())
    generator = np.random.default_rng(0)
    model = build_network(generator)
    module = onnx_import.load(model).to(place.device)
    parameters = sum(parameter.numel() for parameter in module.parameters())
    say("1. Import a network with SAME padding, ceil_mode and broadcasting", "bold")
    say(f"   {len(model.graph.node)} ONNX nodes became a torch module with {parameters:,} parameters.")

    with place.running() as launches:
        say("2. Check it against ONNX's reference evaluator", "bold")
        images = stripes(generator)[0][:4]
        (expected,) = ReferenceEvaluator(model).run(None, {"image": images})
        with torch.no_grad():
            gap = difference(module(torch.from_numpy(images).to(place.device)).cpu().numpy(), np.asarray(expected))
        _verdict(gap <= _TOLERANCE, f"The largest difference is {gap:.1e}, and {_TOLERANCE:g} is allowed.")

        say("3. Train it to tell the direction of stripes", "bold")
        losses = _train(module, generator, place.device)
        _verdict(losses[-1] < losses[0] / 2, f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")

    say(f"4. What ran: {place}", "bold")
    _show_kernels(launches)


def _train(module: torch.nn.Module, generator: np.random.Generator, device: torch.device) -> list[float]:
    optimizer, losses = torch.optim.Adam(module.train().parameters(), lr=0.03), []
    for step in range(1, _STEPS + 1):
        images, labels = (torch.from_numpy(array).to(device) for array in stripes(generator))
        loss = torch.nn.functional.cross_entropy(module(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step == 1 or step % 3 == 0:
            say(f"   step {step:2}   loss {losses[-1]:.3f}")
    return losses


def _verdict(passed: bool, text: str) -> None:
    say(f"   {text}" if passed else f"   FAILED. {text}", "green" if passed else "red")
    if not passed:
        raise typer.Exit(1)


def _show_kernels(launches: list[Launch]) -> None:
    counts = Counter(launch.name for launch in launches)
    rows = []
    for name, count in counts.items():
        own = [launch for launch in launches if launch.name == name]
        rows.append((name, count, sum(launch.flops for launch in own), sum(launch.bytes for launch in own)))
    show_table(("kernel", "launches", "FLOPs", "bytes"), rows)
