"""Pooling by brute force, one window at a time, from the definitions. Gradients come from PyTorch's autograd."""

import itertools
import math

import torch


def sliding_axis(size, kernel, stride, dilation, padding, ceil_mode):
    """For each output along one axis, the positions of its taps that lie in the input or its padding."""
    extent = (kernel - 1) * dilation + 1
    if padding in ("same_upper", "same_lower"):
        count = math.ceil(size / stride)
        total = max((count - 1) * stride + extent - size, 0)
        before = total // 2 if padding == "same_upper" else total - total // 2
        after = total - before
    else:
        before, after = (0, 0) if padding == "valid" else padding
        rounded = math.ceil if ceil_mode and padding != "valid" else math.floor
        count = rounded((size + before + after - extent) / stride) + 1
        if ceil_mode and (count - 1) * stride - before >= size:
            count -= 1
    starts = [output * stride - before for output in range(count)]
    return [[at for at in range(start, start + extent, dilation) if at < size + after] for start in starts]


def adaptive_axis(size, count):
    return [list(range(math.floor(o * size / count), math.ceil((o + 1) * size / count))) for o in range(count)]


def pool(x, axes, reduce):
    """`reduce` gets a window's (N, C, elements) values, their indices in the plane, and its size with the padding."""
    sizes, planes, results = x.shape[2:], x.flatten(2), []
    numbers = torch.arange(math.prod(sizes)).view(sizes).numpy()
    for window in itertools.product(*axes):
        taps = list(itertools.product(*window))
        inside = [numbers[tap] for tap in taps if all(0 <= at < size for at, size in zip(tap, sizes, strict=True))]
        indices = torch.tensor(inside, dtype=torch.int64)
        results.append(reduce(planes[..., indices], indices, len(taps)))
    return torch.stack(results, -1).view(*x.shape[:2], *map(len, axes))


def _winner(values):
    """The last NaN, else the first of the greatest."""
    place = torch.arange(values.shape[-1])
    first = place.where(values == values.amax(-1, keepdim=True), len(place)).amin(-1)
    last_nan = place.where(values != values, -1).amax(-1)
    return last_nan.where(last_nan >= 0, first)


def greatest(values, indices, padded):
    return values.gather(-1, _winner(values)[..., None])[..., 0] if len(indices) else values.sum(-1) - math.inf


def index_of_greatest(values, indices, padded):
    return indices[_winner(values)] if len(indices) else torch.full(values.shape[:2], -1)


def mean(count_include_pad=True, divisor_override=None):
    return lambda values, indices, padded: (
        values.sum(-1) / (divisor_override or (padded if count_include_pad else max(len(indices), 1)))
    )


def onnx_norm(p):
    return lambda values, indices, padded: torch.linalg.vector_norm(values, p, -1) if len(indices) else values.sum(-1)


def torch_norm(p, taps):
    return lambda values, indices, padded: (
        ((values**p).sum(-1) * taps / padded) ** (1 / p) if len(indices) else values.sum(-1)
    )
