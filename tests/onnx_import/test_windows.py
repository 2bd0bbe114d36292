"""Convolutions and pools against a reading of the specification, one output element at a time.

Neither onnxruntime nor ONNX's reference evaluator follows it in every corner.
"""

import itertools
import math

import numpy as np
import pytest

from tests.harness import on_kernels
from tests.onnx_import.support import assert_same, floats, one_node, run


def geometry(sizes, kernel, auto_pad="NOTSET", pads=None, strides=None, dilations=None, ceil_mode=0, **_):
    """For each axis: the output's size, the stride, the dilation, and the padding before and after."""
    rank = len(sizes)
    for axis, size in enumerate(sizes):
        stride, dilation = (strides or [1] * rank)[axis], (dilations or [1] * rank)[axis]
        extent = (kernel[axis] - 1) * dilation + 1
        before, after = (pads or [0] * 2 * rank)[axis::rank]
        if auto_pad.startswith("SAME"):
            count = math.ceil(size / stride)
            total = max((count - 1) * stride + extent - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        elif auto_pad == "VALID" or not ceil_mode:
            count = (size + before + after - extent) // stride + 1
        else:
            count = math.ceil((size + before + after - extent) / stride) + 1
            count -= (count - 1) * stride >= size + before
        yield count, stride, dilation, before, after


def windows(sizes, kernel, attributes):
    """The output's sizes, and for each position its taps in the input and the number that lie in the padded input."""
    axes = list(geometry(sizes, kernel, **attributes))
    found = {}
    for output in itertools.product(*(range(axis[0]) for axis in axes)):
        taps, padded = {}, 0
        for tap in itertools.product(*map(range, kernel)):
            source = tuple(o * s + t * d - b for o, t, (_, s, d, b, _) in zip(output, tap, axes, strict=True))
            padded += all(i < size + axis[4] for i, size, axis in zip(source, sizes, axes, strict=True))
            if all(0 <= i < size for i, size in zip(source, sizes, strict=True)):
                taps[tap] = source
        found[output] = taps, padded
    return [axis[0] for axis in axes], found


def pool(op_type, x, **attributes):
    sizes, found = windows(x.shape[2:], attributes["kernel_shape"], attributes)
    y = np.zeros((*x.shape[:2], *sizes))
    for output, (taps, padded) in found.items():
        values = np.stack([x[(..., *source)] for source in taps.values()]).astype(float)
        if op_type == "MaxPool":
            y[(..., *output)] = values.max(0)
        elif op_type == "LpPool":
            y[(..., *output)] = (np.abs(values) ** attributes["p"]).sum(0) ** (1 / attributes["p"])
        else:
            y[(..., *output)] = values.sum(0) / (padded if attributes.get("count_include_pad") else len(taps))
    return y


def block_diagonal(weight, group):
    """The (out, in, ...) weight of the dense convolution that a grouped one is."""
    rows, columns = weight.shape[0] // group, weight.shape[1]
    dense = np.zeros((weight.shape[0], columns * group, *weight.shape[2:]))
    for g in range(group):
        dense[g * rows : (g + 1) * rows, g * columns : (g + 1) * columns] = weight[g * rows : (g + 1) * rows]
    return dense


def conv(x, weight, bias, group=1, **attributes):
    sizes, found = windows(x.shape[2:], weight.shape[2:], attributes)
    dense, y = block_diagonal(weight, group), np.zeros((len(x), len(weight), *sizes))
    for output, (taps, _) in found.items():
        y[(..., *output)] = bias + sum(x[(..., *source)] @ dense[(..., *tap)].T for tap, source in taps.items())
    return y


def conv_transpose(x, weight, bias, strides, group=1, auto_pad="NOTSET", **attributes):
    rank, kernel = x.ndim - 2, weight.shape[2:]
    dilations, extra = attributes.get("dilations", [1] * rank), attributes.get("output_padding", [0] * rank)
    full = [
        s * (n - 1) + e + (k - 1) * d + 1
        for s, n, e, k, d in zip(strides, x.shape[2:], extra, kernel, dilations, strict=True)
    ]
    dense = block_diagonal(weight, group)
    y = np.zeros((len(x), dense.shape[1], *full)) + bias.reshape(-1, *[1] * rank)
    for source, tap in itertools.product(np.ndindex(*x.shape[2:]), np.ndindex(*kernel)):
        target = tuple(i * s + t * d for i, s, t, d in zip(source, strides, tap, dilations, strict=True))
        y[(..., *target)] += x[(..., *source)] @ dense[(..., *tap)]
    pads = attributes.get("pads", [0] * 2 * rank)
    same = [n * s for n, s in zip(x.shape[2:], strides, strict=True)] if auto_pad.startswith("SAME") else None
    if wanted := attributes.get("output_shape", same):
        totals = [max(whole - size, 0) for whole, size in zip(full, wanted, strict=True)]
        halves = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = halves[0] + halves[1] if auto_pad == "SAME_UPPER" else halves[1] + halves[0]
    return y[(..., *(slice(pads[axis], full[axis] - pads[rank + axis]) for axis in range(rank)))]


def assert_follows_specification(op_type, inputs, opset=19, **attributes):
    oracle = {"Conv": conv, "ConvTranspose": conv_transpose}.get(op_type, lambda x, **rest: pool(op_type, x, **rest))
    actual = run(one_node(op_type, inputs, opset, **attributes), inputs[0])
    assert_same(actual, [oracle(*inputs, **attributes).astype(np.float32)])


IMAGE, FILTERS, BIAS = floats(2, 2, 6, 7), floats(2, 2, 3, 3), floats(2)
HALVING = {"kernel_shape": [3, 3], "strides": [2, 2]}


@pytest.mark.parametrize(
    ("op_type", "opset", "attributes"),
    [
        ("Conv", 13, {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("ConvTranspose", 13, {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("AveragePool", 13, {**HALVING, "pads": [0, 0, 1, 1]}),
        ("AveragePool", 13, {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
        ("AveragePool", 18, {**HALVING, "pads": [1, 1, 1, 1], "ceil_mode": 1, "count_include_pad": 1}),
        ("AveragePool", 19, {**HALVING, "pads": [1, 1, 1, 1], "ceil_mode": 1, "count_include_pad": 1}),
        ("MaxPool", 13, {"kernel_shape": [2, 2], "auto_pad": "SAME_UPPER", "dilations": [2, 2]}),
        ("MaxPool", 13, {**HALVING, "auto_pad": "VALID", "ceil_mode": 1}),
    ],
)
def test_corners_on_the_kernels(op_type, opset, attributes):
    with on_kernels(target=None):
        inputs = [IMAGE, FILTERS, BIAS] if "Conv" in op_type else [IMAGE]
        assert_follows_specification(op_type, inputs, opset, **attributes)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"])
def test_random_attributes(op_type):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        rank = int(rng.choice([1, 2, 2, 3]))
        kernel, strides, dilations = (rng.integers(1, high, rank).tolist() for high in (4, 4, 3))
        sizes = [(k - 1) * d + int(rng.integers(2, 5)) for k, d in zip(kernel, dilations, strict=True)]
        auto_pad = str(rng.choice(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
        attributes = {"auto_pad": auto_pad, "strides": strides, "dilations": dilations}
        if auto_pad == "NOTSET":
            attributes["pads"] = [int(rng.integers(k)) for k in kernel * 2]
        inputs = [floats(2, 4, *sizes, seed=seed)]
        if "Conv" in op_type:
            attributes["group"] = group = int(rng.choice([1, 2]))
            channels = (6, 4 // group) if op_type == "Conv" else (4, 6 // group)
            inputs += [floats(*channels, *kernel, seed=seed), floats(6)]
        else:
            attributes |= {"kernel_shape": kernel, "ceil_mode": seed % 2}
            attributes |= {"AveragePool": {"count_include_pad": seed // 2 % 2}, "LpPool": {"p": seed % 3 + 1}}.get(
                op_type, {}
            )
        if op_type == "ConvTranspose":
            attributes["output_padding"] = [int(rng.integers(stride)) for stride in strides]
            if seed % 4 == 0:
                attributes["output_shape"] = [s * (n - 1) + k for s, n, k in zip(strides, sizes, kernel, strict=True)]
        assert_follows_specification(op_type, inputs, **attributes)


@pytest.mark.parametrize("storage_order", [0, 1])
def test_max_pool_indices_count_from_the_start_of_the_tensor(storage_order):
    x = floats(2, 2, 4, 6)
    with on_kernels(target=None):
        y, indices = run(
            one_node("MaxPool", [x], outputs=2, kernel_shape=[2, 2], strides=[2, 2], storage_order=storage_order), x
        )
    assert_same([y], [x.reshape(2, 2, 2, 2, 3, 2).max((3, 5))])
    np.testing.assert_array_equal((x.swapaxes(2, 3) if storage_order else x).reshape(-1)[indices], y)
