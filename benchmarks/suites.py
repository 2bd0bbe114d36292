"""The cases of each suite. A `toy` suite has the same kinds of case, at sizes that the interpreter can afford."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

import tritonops
from benchmarks.models import model_cases
from benchmarks.networks import network_cases
from benchmarks.shapes import PASSES, Row, load_rows
from tritonops.bench.cases import CHANNELS_LAST, COMPILED, EAGER, GRAPHED, LAYOUTS, TUNED, Case, Maker, Workload
from tritonops.geometry import Ints

Tensor = torch.Tensor

FORWARD, BACKWARD, BOTH = "forward", "backward", "forward + backward"
GEMM_DTYPES = ("bf16", "fp16", "tf32")
STEM, STAGE, VOLUME = (128, 64, 112, 112), (128, 256, 56, 56), (2, 32, 128, 128, 128)


def _text(shape: Ints) -> str:
    return "×".join(map(str, shape))


def _shrunk(shape: Ints, toy: bool) -> Ints:
    return tuple(min(size, 8) for size in shape) if toy else shape


def _toy_row(row: Row) -> Row:
    groups = min(row.groups, 4)
    c_in, c_out = (groups * min(count // row.groups, 8) for count in (row.c_in, row.c_out))
    size = tuple(min(size, 6) for size in row.size)
    return dataclasses.replace(row, batch=2, c_in=c_in, c_out=c_out, groups=groups, size=size)


def convolution(toy: bool) -> Iterator[Case]:
    if not toy:
        for dtype, layout, row, which in itertools.product(GEMM_DTYPES, LAYOUTS, load_rows(), PASSES):
            yield row.case(which, dtype, layout)
        return
    names = ("resnet50.layer2.0.conv2", "mobilenet_v2.features.1.", "mlperf_unet3d.up", "whisper_large_v3.conv2")
    for name, dtype in zip(names, ("bf16", "bf16", "fp16", "tf32"), strict=True):
        for layout, which in itertools.product(LAYOUTS, PASSES):
            yield _toy_row(load_rows(name)[0]).case(which, dtype, layout)


def _applied(function: Callable[..., Tensor], arguments: tuple[Any, ...], x: Tensor) -> Tensor:
    return function(x, *arguments)


def _single_op(name: str, arguments: tuple[Any, ...], shape: Ints, step: str, reads: int, make: Maker) -> Workload:
    """Compare a function of one tensor with PyTorch's. Its backward needs `reads` more tensors like that one."""
    ours, theirs = (functools.partial(_applied, getattr(library, name), arguments) for library in (tritonops, F))
    x = make.noise(*shape)
    result = theirs(torch.empty(shape, device="meta")).numel() * x.itemsize
    least = x.nbytes + result + (step == BACKWARD) * reads * x.nbytes
    return Workload(ours, theirs, [x], [0] if step == BACKWARD else None, times_forward=step == FORWARD, bytes=least)


def pooling(toy: bool) -> Iterator[Case]:
    pools = [
        ("max_pool2d", (3, 2, 1), STEM),
        ("avg_pool2d", (2, 2), STAGE),
        ("avg_pool2d", (3, 1, 1), STAGE),
        ("adaptive_avg_pool2d", (1,), (512, 2048, 7, 7)),
        ("max_pool3d", (2, 2), VOLUME),
    ]
    for layout, (name, arguments, shape), step in itertools.product(LAYOUTS, pools, (FORWARD, BACKWARD)):
        build = functools.partial(_single_op, name, arguments, _shrunk(shape, toy), step, 0)
        yield Case("pooling", f"{name} {'/'.join(map(str, arguments))}, {_text(shape)}", step, "bf16", layout, build)


def lrn(toy: bool) -> Iterator[Case]:
    dtype = "fp32" if toy else "bf16"  # on a CPU, PyTorch's has no half precision
    for layout, shape, step in itertools.product(LAYOUTS, ((128, 96, 55, 55), STEM)[toy:], (FORWARD, BACKWARD)):
        # With AlexNet's alpha of 1e-4, a kernel that only copied would pass the check.
        build = functools.partial(_single_op, "local_response_norm", (5, 0.5), _shrunk(shape, toy), step, 1)
        yield Case("lrn", f"size 5, {_text(shape)}", step, dtype, layout, build)


def _batch_norm(shape: Ints, relu: bool, add: bool, step: str, make: Maker) -> Workload:
    x, training = make.noise(*shape), step != "inference"
    weight, bias = (make.noise(shape[1], dtype=torch.float32) for _ in range(2))
    mean, var = torch.zeros_like(weight), torch.ones_like(weight)

    def ours(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
        options = {"activation": "relu" if relu else None, "residual": residual}
        return tritonops.batch_norm(x, mean, var, weight, bias, training, **options)  # type: ignore[arg-type]

    def theirs(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
        y = F.batch_norm(x, mean, var, weight, bias, training)
        y = y if residual is None else y.add_(residual)
        return y.relu_() if relu else y

    inputs = [x, weight, bias, *([make.noise(*shape)] if add else [])]
    # Training reads x twice forward, and x and the gradient twice backward. A residual adds itself, its gradient,
    # and the result for ReLU's mask.
    passes = {"inference": 2 + add, FORWARD: 3 + add, BOTH: 8 + 3 * add}[step]
    wanted = range(len(inputs)) if step == BOTH else None
    return Workload(ours, theirs, inputs, wanted, bytes=passes * x.nbytes, is_smooth=not (relu and step == BOTH))


def batch_norm(toy: bool) -> Iterator[Case]:
    forms: list[tuple[str, Ints]] = [
        ("norm + relu", STEM),
        ("norm + add + relu", STAGE),
        ("norm + add + relu", (128, 1024, 14, 14)),
    ]
    forms += [("norm + relu", (128, 512, 7, 7)), ("norm", VOLUME)]
    for layout, (form, shape), step in itertools.product(
        LAYOUTS, forms[1::3] if toy else forms, (BOTH, FORWARD, "inference")
    ):
        build = functools.partial(_batch_norm, _shrunk(shape, toy), "relu" in form, "add" in form, step)
        rivals = (EAGER, COMPILED) if "+" in form else (EAGER,)
        yield Case("batch_norm", f"{form}, {_text(shape)}", step, "bf16", layout, build, rivals=rivals)


def _gated(x: Tensor, scale: Tensor, y: Tensor) -> Tensor:
    return x * torch.sigmoid(scale) + y


def _centered(x: Tensor, scale: Tensor, y: Tensor) -> Tensor:
    return (x - x.mean(1, keepdim=True)) * torch.sigmoid(scale) + y


def _elementwise(function: str | Callable[..., Tensor], shapes: list[Ints], step: str, make: Maker) -> Workload:
    """Compare an elementwise `function`, which is the name of one that PyTorch has too, or a chain to fuse."""
    inputs = [make.noise(*shape) for shape in shapes]
    result = math.prod(torch.broadcast_shapes(*shapes)) * inputs[0].itemsize
    least = sum(each.nbytes for each in inputs) + result
    if isinstance(function, str):
        ours, theirs = getattr(tritonops, function), getattr(torch, function)
    else:
        ours, theirs = tritonops.fuse(function), function
    if step == FORWARD:
        return Workload(ours, theirs, inputs, bytes=least)
    # Each of these reads its first operand and the gradient again, and writes the first operand's gradient.
    return Workload(ours, theirs, inputs, range(len(inputs)), bytes=least + 3 * result)


def broadcast(toy: bool) -> Iterator[Case]:
    channel, scale = (1, 256, 1, 1), (128, 256, 1, 1)
    rows: list[tuple[str, Any, list[Ints], tuple[str, ...]]] = [
        ("add, same shapes", "add", [STAGE, STAGE], (FORWARD,)),
        ("add, per channel", "add", [STAGE, channel], (FORWARD,)),
        ("mul, per image and channel", "mul", [STAGE, scale], (FORWARD, BOTH)),
        ("maximum, outer", "maximum", [(128, 256, 56, 1), (1, 256, 1, 56)], (FORWARD,)),
        ("x × sigmoid(s) + y", _gated, [STAGE, scale, STAGE], (FORWARD, BOTH)),
        ("(x − mean) × sigmoid(s) + y", _centered, [STAGE, channel, STAGE], (FORWARD, BOTH)),
    ]
    for layout, (name, function, shapes, steps) in itertools.product(LAYOUTS[: 2 - toy], rows):
        for step in steps:
            build = functools.partial(_elementwise, function, [_shrunk(shape, toy) for shape in shapes], step)
            rivals = (EAGER,) if isinstance(function, str) else (EAGER, COMPILED)
            yield Case("broadcast", name, step, "bf16", layout, build, rivals=rivals)


def _linear_gelu(library: ModuleType, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias)) if library is F else tritonops.linear(x, weight, bias, activation="gelu")


def _matmul(sizes: Ints, fused: bool, step: str, make: Maker) -> Workload:
    *batch, m, k, n = sizes
    inputs = [make.noise(*batch, m, k), make.noise(*batch, *((n, k) if fused else (k, n)), std=k**-0.5)]
    passes = 3 if step == BOTH else 1
    least = passes * math.prod(batch) * (m * k + k * n + m * n) * make.dtype.itemsize
    ours, theirs = (
        functools.partial(_linear_gelu, each) if fused else each.matmul for each in (tritonops, F if fused else torch)
    )
    inputs += [make.noise(n)] if fused else []
    wanted = range(len(inputs)) if step == BOTH else None
    return Workload(ours, theirs, inputs, wanted, flops=passes * 2 * math.prod(sizes), bytes=least)


def matmul(toy: bool) -> Iterator[Case]:
    plain = [(4096, 4096, 4096), (8192, 8192, 8192), (128, 2048, 1000), (64, 512, 64, 512)]
    rows = [(sizes, False) for sizes in plain[3 * toy :]] + [((25088, 384, 1536), True)]
    for dtype, (sizes, fused), step in itertools.product(GEMM_DTYPES[: 1 if toy else 3], rows, (FORWARD, BOTH)):
        name = f"{'linear + gelu, ' * fused}{_text(sizes)}"
        build = functools.partial(_matmul, _shrunk(sizes, toy), fused, step)
        yield Case("matmul", name, step, dtype, "", build, rivals=(EAGER, COMPILED) if fused else (EAGER,))


def _under_autocast(toy: bool) -> list[Case]:
    return [case for case in model_cases(toy) if toy or case.name == "ResNet-50"]


def _in_float16(toy: bool) -> list[Case]:
    """List ResNet-50's cases in float16, where PyTorch gives cuDNN the batch norms, as it does not in bfloat16."""
    changes: dict[str, Any] = {"suite": "networks", "dtype": "fp16", "layout": CHANNELS_LAST, "group": ""}
    return [case._replace(name=f"{case.name} under autocast", **changes) for case in _under_autocast(toy)]


def _tuned(toy: bool) -> list[Case]:
    """List ResNet-50's cases with the tuned step beside ours, training first."""
    cases = [case for case in network_cases(toy) if case.name == "ResNet-50" and case.layout == CHANNELS_LAST]
    return [case._replace(name="ResNet-50 and tuned", group="tuned", rivals=(EAGER, TUNED)) for case in cases[::-1]]


SUITES: dict[str, Callable[[bool], Iterator[Case]]] = {
    "convolution": convolution,
    "networks": lambda toy: itertools.chain(network_cases(toy), _in_float16(toy), _tuned(toy)),
    "models": model_cases,
    "batch_norm": batch_norm,
    "pooling": pooling,
    "lrn": lrn,
    "broadcast": broadcast,
    "matmul": matmul,
}


def headline(toy: bool = False) -> dict[str, list[Case]]:
    """Return the waves by name, in order of importance. torch.compile takes minutes to warm up, so it is late."""
    cases = [case for suite in SUITES.values() for case in suite(toy) if case.dtype == "bf16"]
    first = [case for case in cases if case.layout in (CHANNELS_LAST, "")]

    def of(suite: str, name: str = "") -> list[Case]:
        return [case for case in first if case.suite == suite and name in case.name]

    def eager_only(wave: list[Case]) -> list[Case]:
        return [case._replace(rivals=(EAGER,)) for case in wave]

    network = [case for case in of("networks") if case.name == "ResNet-50"][::-1]  # Training comes first.
    layers = [case for case in of("convolution") if case.name.startswith("resnet50")]
    fused = of("batch_norm", _text(STAGE))[:1] + of("broadcast", "x × sigmoid")[:1]
    others = of("pooling", "max_pool2d") + of("lrn", _text(STEM)) + of("broadcast", "add") + of("matmul", "4096")[:1]
    return {
        "resnet50": eager_only(network),
        "resnet50-fp16": eager_only(_in_float16(toy)),
        "resnet50-tuned": _tuned(toy),
        "resnet50-layers": layers,
        "resnet50-graphs": [case._replace(rivals=(EAGER, GRAPHED)) for case in network],
        "resnet50-compiled": network,
        "other-ops": eager_only(fused) + others,
        "other-layers": [case for case in of("convolution") if case not in layers],
        "channels-first": [case._replace(layout=LAYOUTS[1]) for case in layers],
        "fused-compiled": fused,
        "autocast": eager_only(_under_autocast(toy)),
    }
