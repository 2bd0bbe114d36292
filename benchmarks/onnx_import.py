"""The importer's load time, peak memory and speed on the CPU: `python -m benchmarks.onnx_import`.

Times are processor times on one thread, which other work on the machine disturbs least. Each load is measured in a
process of its own. Needs Linux, and torchvision for the two real networks.
"""

from __future__ import annotations

import functools
import multiprocessing
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from tritonops import onnx_import

_CHANNELS = 8


def chain(nodes: int) -> onnx.ModelProto:
    """Build a chain of residual blocks of ten nodes each, half of them shape arithmetic, as exporters write it."""
    generator = np.random.default_rng(0)
    arrays: dict[str, np.ndarray] = {"rest": np.array([_CHANNELS, 4, 4]), "first": np.array(0), "axes": np.array([0])}
    made = []
    for i in range(nodes // 10):
        norm = [f"{i}.norm.{part}" for part in ("weight", "bias", "running_mean", "running_var")]
        arrays[f"{i}.conv.weight"] = generator.standard_normal((_CHANNELS, _CHANNELS, 3, 3), np.float32)
        arrays |= {name: generator.random(_CHANNELS, np.float32) for name in norm}
        made += [
            helper.make_node("Conv", [f"x{i}", f"{i}.conv.weight"], [f"conv{i}"], pads=[1] * 4),
            helper.make_node("BatchNormalization", [f"conv{i}", *norm], [f"norm{i}"]),
            helper.make_node("Relu", [f"norm{i}"], [f"relu{i}"]),
            helper.make_node("Add", [f"relu{i}", f"x{i}"], [f"sum{i}"]),
            helper.make_node("Tanh", [f"sum{i}"], [f"tanh{i}"]),
            helper.make_node("Shape", [f"tanh{i}"], [f"shape{i}"]),
            helper.make_node("Gather", [f"shape{i}", "first"], [f"size{i}"]),
            helper.make_node("Unsqueeze", [f"size{i}", "axes"], [f"sizes{i}"]),
            helper.make_node("Concat", [f"sizes{i}", "rest"], [f"target{i}"], axis=0),
            helper.make_node("Reshape", [f"tanh{i}", f"target{i}"], [f"x{i + 1}"]),
        ]
    shape: list[int | str] = ["batch", _CHANNELS, 4, 4]
    x, y = (helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, shape) for i in (0, nodes // 10))
    graph = helper.make_graph(made, "chain", [x], [y], [numpy_helper.from_array(a, n) for n, a in arrays.items()])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _measure_load(path: Path) -> tuple[float, int, int]:
    torch.set_num_threads(1)
    onnx_import.load(chain(10))  # what happens only once in a process is no part of a model's cost
    Path("/proc/self/clear_refs").write_text("5")  # starts this process's peak anew
    before, start = _status_bytes("VmRSS"), time.process_time()
    module = onnx_import.load(path)
    seconds, peak = time.process_time() - start, _status_bytes("VmHWM") - before
    return seconds, peak, sum(tensor.nbytes for tensor in module.state_dict().values())


def measure_load(path: Path) -> tuple[float, int, int]:
    """Load a file in a new process. Return the seconds, the peak growth in bytes, and the weights' bytes."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure_load, (path,))


def median_times(*functions: Callable[[], object], rounds: int = 9) -> list[float]:
    """Time the functions in turn, so that a change in the machine's load meets them alike."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds + 2):
        for function, taken in zip(functions, times, strict=True):
            start = time.process_time()
            function()
            taken.append(time.process_time() - start)
    return [statistics.median(taken[2:]) for taken in times]


def _export(name: str, path: Path) -> torch.nn.Module:
    """Export a network with its batch norms kept, so that the import does the same work as the original."""
    import torchvision

    network = torchvision.models.get_model(name).eval()
    for tensor in network.state_dict().values():
        if tensor.ndim == 1:  # or the exporter merges the equal ones
            tensor.uniform_(0.5, 0.6)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(network, (torch.zeros(1, 3, 224, 224),), path, dynamo=False, do_constant_folding=False)
    return network


def _report_memory(label: str, path: Path) -> None:
    seconds, peak, weights = measure_load(path)
    print(f"{label:28} {seconds:6.2f} s  peak {peak / 1e6:5.0f} MB, {peak / weights:.2f} × the weights")


def main() -> None:
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, onnx {onnx.__version__}; processor time on one thread")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        for nodes in (600, 6_000, 60_000):
            onnx.save(chain(nodes), path)
            seconds, peak, _ = measure_load(path)
            label = f"{nodes:,} nodes"
            each = f"{seconds / nodes * 1e3:.2f} ms and {peak / nodes / 1e3:.0f} kB a node"
            print(f"{label:28} {seconds:6.2f} s  peak {peak / 1e6:5.0f} MB, {each}")
        _export("alexnet", path)
        _report_memory("AlexNet", path)
        network = _export("resnet50", path)
        _report_memory("ResNet-50", path)
        module = onnx_import.load(path, dynamic_batch=True)
        onnx.save(onnx.load(path), path, save_as_external_data=True)
        _report_memory("ResNet-50 with a data file", path)
    for batch in (1, 8):
        x = torch.randn(batch, 3, 224, 224)
        with torch.no_grad():
            torch.testing.assert_close(module(x), network(x), rtol=1e-3, atol=1e-3)
            ours, theirs = median_times(functools.partial(module, x), functools.partial(network, x))
        label = f"ResNet-50 on the CPU, batch {batch}"
        print(f"{label}: {ours * 1e3:.0f} ms, {ours / theirs:.2f} × torchvision's {theirs * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
