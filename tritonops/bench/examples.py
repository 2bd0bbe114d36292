"""Small calls that together reach every kernel, for the doctor. Its plans treat each GEMM as a large one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import tritonops
from tritonops.autograd.blocks import ConvLayer, LinearLayer, Norm, block
from tritonops.autograd.blocks.by_algebra import run_by_algebra
from tritonops.autograd.blocks.glu import glu_block
from tritonops.autograd.blocks.norms import group_norm_block
from tritonops.autograd.blocks.plan import Tail
from tritonops.autograd.blocks.pooled import max_pool_of_norm
from tritonops.autograd.blocks.products import checked_call
from tritonops.autograd.blocks.squeeze_excite import excite_map, squeeze_map
from tritonops.autograd.blocks.stacked import ChannelNorm, stacked_blocks
from tritonops.autograd.convolution.ops import ConvolutionWgradAsOp, ConvolutionWgradOp
from tritonops.autograd.convolution.upsampled import spread_filter
from tritonops.geometry import Ints
from tritonops.kernels.arguments import Activation, ConvWindow
from tritonops.replay.merging import merge_launches
from tritonops.replay.tape import Recorder, as_program
from tritonops.runtime import target_for

Tensor = torch.Tensor


class Weight(tuple[int, ...]):
    """The shape of a tensor that is scaled by its fan-in, so that a GEMM's result stays near 1."""

    @property
    def std(self) -> float:
        return math.prod(self[1:]) ** -0.5


class Example(NamedTuple):
    function: Callable[..., Any]
    shapes: Sequence[Ints]  # of its inputs, which are noise and all get gradients
    backward: bool = True
    is_smooth: bool = True


def _conv(x: Ints, weight: Ints, transposed: bool = False, **options: Any) -> Example:
    return Example(
        functools.partial(tritonops.conv_transpose if transposed else tritonops.conv, **options), [x, Weight(weight)]
    )


def _conv_of_a_nan(x: Tensor, weight: Tensor) -> Any:
    """Give a NaN to an fprop and a dgrad whose form inserts zeros, so that they compute the layer again."""
    x, groups = x.clone(), x.shape[1] // weight.shape[1]
    x[0, 0, 2, 2] = math.nan
    results = (each(x, weight, padding=1, groups=groups) for each in (tritonops.conv, tritonops.conv_transpose))
    return tuple(y.nan_to_num(1.0) for y in results)


def _conv_with_epilogue(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Any:
    options = {"alpha": 0.5, "residual": residual, "beta": 2, "activation": "silu", "return_stats": True}
    groups = x.shape[1] // weight.shape[1]
    return tritonops.conv(x, weight, bias, padding="same", groups=groups, **options)  # type: ignore[arg-type]


def _statistics(like: Tensor) -> tuple[Tensor, Tensor]:
    """Return a running mean and variance that every dtype holds exactly."""
    steps = (torch.arange(len(like), device=like.device) % 4).to(like.dtype)
    return steps / 8, steps / 4 + 0.5


def _two_blocks(x: Tensor, first: Tensor, second: Tensor, gamma: Tensor, beta: Tensor, training: bool = True) -> Tensor:
    """Run a residual unit, whose second dgrad begins the first norm's backward. Its slight kink survives rounding."""
    convs = [ConvLayer(weight, padding="same", groups=x.shape[1] // weight.shape[1]) for weight in (first, second)]
    norms = [Norm(*_statistics(gamma), gamma, beta, training) for _ in convs]
    inner, skip = block(x, convs[0], norms[0], None, "leaky_relu", 0.9, defer_backward=True, return_input=True)
    return block(inner, convs[1], norms[1], skip, "silu")


def _with_shortcut(x: Tensor, first: Tensor, second: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    """Run a block and its shortcut on filters of any layout, then a layer that runs both norms' backward."""
    layer, norms = ConvLayer(first, padding="same"), [Norm(*_statistics(gamma), gamma, beta, True) for _ in range(2)]
    shortcut = block(x, ConvLayer(second), norms[0], channels_last=True, defer_norm=True)
    inner = block(x, layer, norms[1], shortcut, "leaky_relu", 0.9, channels_last=True, defer_backward=True)
    return block(inner, ConvLayer(second))


def _squeeze_excite(x: Tensor, first: Tensor, second: Tensor, gamma: Tensor, beta: Tensor, training: bool) -> Tensor:
    """Run a depthwise block, whose result times a gate of its own means goes into a 1×1 convolution."""
    layer, norm = ConvLayer(first, padding="same", groups=len(first)), Norm(*_statistics(gamma), gamma, beta, training)
    with torch.set_grad_enabled(training):
        squeezed = squeeze_map(block(x, layer, norm, None, "silu", channels_last=True, squeezed=True))
        return block(excite_map(squeezed, squeezed.means.sigmoid(), defer_gate=True), ConvLayer(second))


def _swiglu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    with torch.no_grad():
        return glu_block(x, LinearLayer(weight, bias), "silu", gates_first=True)


def _pre_activation(x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    """Run a group norm whose sums come from the next dgrad, and whose input also goes past it."""
    inner, skip = group_norm_block(x, 4, gamma, beta, 1e-5, "silu", 0.0, defer_backward=True, return_input=True)
    return block(inner, ConvLayer(weight, padding="same"), None, skip)


def _by_algebra(x: Tensor, first: Tensor, second: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    """Run a 1×1 convolution and its batch norm by algebra, though so small a layer would not repay that."""
    x, layer = x.contiguous(memory_format=torch.channels_last), ConvLayer(first)
    tail = Tail(Norm(*_statistics(gamma), gamma, beta, True), None, Activation("silu"), defer_backward=True)
    if target_for(x) is None:
        return block(block(x, layer, tail.norm, None, "silu"), ConvLayer(second))
    return block(run_by_algebra(checked_call(x, layer, True), first, tail, None)[0], ConvLayer(second))


def _stacked(x: Tensor, first: Tensor, shortcut: Tensor, second: Tensor, gamma: Tensor, beta: Tensor) -> Any:
    """Run a bottleneck's last convolution in one kernel with its shortcut's and the next block's first."""
    x, norm = x.contiguous(memory_format=torch.channels_last), Norm(*_statistics(gamma), gamma, beta)
    blocks = (shortcut, norm, None), (first, norm, "relu"), (second, None, "gelu")
    layers = [part for weight, own, name in blocks for part in (ConvLayer(weight), own, None, name, 0.0)]
    with torch.no_grad():
        return stacked_blocks(x, *layers, shortcut_input=x, returns_hidden=True, always=True)


def _narrow_mlp(x: Tensor, first: Tensor, second: Tensor, gamma: Tensor, beta: Tensor) -> Any:
    """Run ConvNeXt's layer norm and both layers of its MLP as one kernel."""
    layers = ConvLayer(first), None, None, "gelu", 0.0, ConvLayer(second), None, None, None, 0.0
    with torch.no_grad():
        x = x.contiguous(memory_format=torch.channels_last)
        return stacked_blocks(x, *layers, input_norm=ChannelNorm(gamma, beta, 1e-5), always=True)


def _pooled_norm(x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    """Pool a block of coarse values, so that its winners are the same in every dtype."""
    x, weight = (each - each.detach() + (each.detach() * 4).round() / 4 for each in (x / 4, weight))
    norm = Norm(*_statistics(gamma), gamma.abs() + 1, beta / 4, True)
    inner = block(x, ConvLayer(weight), norm, None, "leaky_relu", 0.9, channels_last=True, defer_norm=True)
    return max_pool_of_norm(inner, 3, 2, 1, False)


def _batch_norm(x: Tensor, gamma: Tensor, beta: Tensor, residual: Tensor | None = None, **options: Any) -> Any:
    running = _statistics(gamma)
    return tritonops.batch_norm(x, *running, gamma, beta, residual=residual, **options), *running


def _normalizing(shape: Ints, added: bool = False, **options: Any) -> Example:
    shapes = [shape, shape[1:2], shape[1:2], *[shape] * added]
    return Example(functools.partial(_batch_norm, **options), shapes, is_smooth=options.get("activation") != "relu")


def _instance_norm(x: Tensor, gamma: Tensor, beta: Tensor) -> Any:
    running = _statistics(gamma)
    return tritonops.instance_norm(x, *running, gamma, beta), *running


def _joined_statistics(*batches: Tensor) -> Any:
    ops = torch.ops.tritonops
    messages = sum(ops.sync_batch_norm_message(x, None, rank, len(batches)) for rank, x in enumerate(batches))
    return ops.sync_batch_norm_join(messages, None, None, 0.1)


def _at_argmax(x: Tensor, other: Tensor) -> Tensor:
    arguments = (8, 8), (2, 2, 2, 2, 1, 1, 0, 0, 0, 0), False
    return torch.ops.tritonops.at_winners(other, *arguments, torch.ops.tritonops.max_pool(x, *arguments, "winners")[1])


def _paired_sums(x: Tensor, dy: Tensor) -> Any:
    """Compute the gradients of a depthwise filter and of its bias, whose last launches become one on a tape."""

    def gradients(x: Tensor, dy: Tensor) -> Any:
        wgrad = ConvolutionWgradOp(x, dy, 1.0, (3, 3), ConvWindow((1, 1), (1, 1), (1, 1), x.shape[1]), True)
        return ConvolutionWgradAsOp(wgrad, x.dtype, True).run()

    if target_for(x) is None:
        return gradients(x, dy)
    with Recorder((x, dy)) as recorder:
        results = [recorder.view(each) for each in gradients(*recorder.inputs)]
    return as_program(merge_launches(recorder.tape(results)), sanitizes=False)([x, dy])


def _random_mask(x: Tensor) -> Tensor:
    return torch.ops.tritonops.dropout_mask(x, torch.tensor(7, device=x.device), [0.3])


def _integers(x: Tensor) -> Tensor:
    return (x * 4).to(torch.int32)


@tritonops.fuse
def _chain(x: Tensor, scale: Tensor, y: Tensor) -> Tensor:
    return (x - x.mean(-1, keepdim=True)) * torch.sigmoid(scale) + y


_IMAGE, _ODD, _PLANES = (2, 32, 16, 16), (2, 5, 9, 11), (2, 8, 96, 96)
_UNITS = {"3×3": (32, 32, 3, 3), "1×1": (32, 32, 1, 1), "depthwise": (32, 1, 3, 3)}
_TALL = (1, 8, 4400, 16)  # long enough for a thread to walk down a strip of rows, and still fill a GPU
_POOLS: dict[str, Callable[[Tensor], Any]] = {
    "max pool 3/2": lambda x: tritonops.max_pool(x, 3, 2, 1),
    "max pool with indices": lambda x: tritonops.max_pool(x, 2, return_indices=True),
    "avg pool 2/2": lambda x: tritonops.avg_pool(x, 2),
    "avg pool 3/1": lambda x: tritonops.avg_pool(x, 3, 1, 1, count_include_pad=False),
    "avg pool with an overhang": lambda x: tritonops.avg_pool(x, 3, 2, ceil_mode=True),
    "lp pool": lambda x: tritonops.lp_pool(x, 2, 2),
    "adaptive avg pool": lambda x: tritonops.adaptive_avg_pool(x, 5),
    "adaptive max pool": lambda x: tritonops.adaptive_max_pool(x, 5),
    "lp pool of power 3": lambda x: tritonops.lp_pool(x, 3, 2),
    "global avg pool": tritonops.global_avg_pool,
    "global max pool": tritonops.global_max_pool,
    "global lp pool": lambda x: tritonops.global_lp_pool(x, 2),
}

EXAMPLES: dict[str, Example] = {
    "conv 3×3": _conv((2, 128, 8, 8), (256, 128, 3, 3), padding=1),
    "conv 3×3, half a wave": _conv((1, 128, 7, 7), (128, 128, 3, 3), padding=1),
    "conv 3×3, 64 channels": _conv((2, 64, 9, 9), (64, 64, 3, 3), padding=1),
    "conv 3×3, 32 channels": _conv((2, 32, 9, 9), (32, 32, 3, 3), padding=2, dilation=2),
    "conv 5×5": _conv((1, 32, 8, 8), (16, 32, 5, 5), padding=2),
    "conv 3×3, stride 2": _conv((2, 128, 9, 8), (128, 128, 3, 3), padding=1, stride=2),
    "conv 1×1": _conv((2, 256, 16, 16), (256, 256, 1, 1)),
    "conv 1×1, stride 2": _conv((2, 256, 8, 8), (256, 256, 1, 1), stride=2),
    "conv 1-D": _conv((2, 128, 100), (128, 128, 4), padding=1),
    "conv 3-D": _conv((1, 32, 5, 6, 6), (64, 32, 3, 3, 3), padding=1, stride=2),
    "conv 3-D, 64 channels": _conv((1, 64, 3, 4, 4), (64, 64, 2, 2, 2)),
    "conv stem": _conv((2, 3, 20, 20), (64, 3, 7, 7), padding=3, stride=2),
    "conv stem, 32 filters": _conv((2, 1, 20, 24), (32, 1, 5, 8), stride=2),
    "conv patches": _conv((2, 3, 32, 32), (128, 3, 16, 16), stride=16),
    "conv in groups": _conv((2, 64, 8, 8), (64, 4, 3, 3), padding=1, groups=16),
    "conv in groups, of a NaN": Example(_conv_of_a_nan, [(2, 64, 8, 8), Weight((64, 4, 3, 3))], backward=False),
    "conv, 32 channels, of a NaN": Example(_conv_of_a_nan, [(2, 32, 8, 8), Weight((32, 32, 3, 3))], backward=False),
    "conv transposed": _conv((2, 64, 6, 6), (64, 32, 4, 4), transposed=True, padding=1, stride=2),
    "conv depthwise 3×3": _conv((2, 32, 14, 14), (32, 1, 3, 3), padding=1, groups=32),
    "conv depthwise, stride 2": _conv((2, 32, 15, 15), (32, 1, 5, 5), padding=2, stride=2, groups=32),
    "conv depthwise 7×7": _conv((1, 32, 14, 14), (32, 1, 7, 7), padding=3, groups=32),
    "conv depthwise 1-D": _conv((2, 32, 60), (32, 1, 31), padding=15, groups=32),
    "conv depthwise 3-D": _conv((1, 8, 6, 6, 8), (8, 1, 5, 5, 5), padding=2, groups=8),
    "conv depthwise 9×9": _conv((2, 2, 6, 32), (2, 1, 9, 9), padding=4, groups=2),
    **{
        f"conv, {mode} padding": _conv((1, 8, 7, 7), (8, 8, 3, 3), padding=1, padding_mode=mode)
        for mode in ("reflect", "replicate", "circular")
    },
    **{
        f"conv {name} with an epilogue": Example(_conv_with_epilogue, [_IMAGE, Weight(weight), (32,), _IMAGE])
        for name, weight in _UNITS.items()
    },
    **{
        f"{name} blocks, {'training' if training else 'inference'}": Example(
            functools.partial(_two_blocks, training=training),
            [_IMAGE, Weight(weight), Weight(weight), (32,), (32,)],
            backward=training,
            is_smooth=False,
        )
        for name, weight in _UNITS.items()
        for training in (True, False)
    },
    "blocks with a normalized shortcut": Example(
        _with_shortcut, [_IMAGE, Weight(_UNITS["3×3"]), Weight(_UNITS["1×1"]), (32,), (32,)], is_smooth=False
    ),
    **{
        f"squeeze-excite, {'training' if training else 'inference'}": Example(
            functools.partial(_squeeze_excite, training=training),
            [_IMAGE, Weight(_UNITS["depthwise"]), Weight(_UNITS["1×1"]), (32,), (32,)],
            backward=training,
        )
        for training in (True, False)
    },
    "SwiGLU": Example(_swiglu, [(70, 40), Weight((48, 40)), (48,)], backward=False),
    "SwiGLU, large": Example(_swiglu, [(300, 264), Weight((272, 264)), (272,)], backward=False),
    "group norm before a conv": Example(_pre_activation, [_IMAGE, Weight(_UNITS["3×3"]), (32,), (32,)]),
    "batch norm by algebra": Example(
        _by_algebra, [_IMAGE, Weight((96, 32, 1, 1)), Weight((32, 96, 1, 1)), (96,), (96,)]
    ),
    "three 1×1 convolutions as one": Example(
        _stacked, [_IMAGE, *[Weight((96, 32, 1, 1))] * 2, Weight((32, 96, 1, 1)), (96,), (96,)], False
    ),
    "layer norm and MLP as one": Example(
        _narrow_mlp, [_IMAGE, Weight((96, 32, 1, 1)), Weight((32, 96, 1, 1)), (32,), (32,)], False
    ),
    "max pool of a batch norm": Example(_pooled_norm, [_IMAGE, Weight(_UNITS["1×1"]), (32,), (32,)], is_smooth=False),
    "conv of a slice": Example(lambda x, weight: tritonops.conv(x[:, 16:], weight), [_IMAGE, Weight((64, 16, 3, 3))]),
    "conv depthwise with a bias": Example(
        functools.partial(tritonops.conv, groups=32), [_IMAGE, Weight(_UNITS["depthwise"]), (32,)]
    ),
    "follow-up launches in a pair": Example(_paired_sums, [(8, 32, 16, 16)] * 2, backward=False),
    **{
        f"interpolate, {mode}": Example(functools.partial(tritonops.interpolate, scale_factor=2, mode=mode), [_IMAGE])
        for mode in ("nearest", "bilinear")
    },
    "filter for nearest upsampling": Example(
        functools.partial(spread_filter, factors=(2, 2)), [Weight((40, 24, 3, 3))]
    ),
    "matmul": Example(tritonops.matmul, [(512, 128), (128, 256)]),
    "matmul, batched and odd": Example(tritonops.matmul, [(3, 33, 45), (3, 45, 70)]),
    "matmul of integers": Example(
        lambda a, b: tritonops.matmul(_integers(a), _integers(b)), [(40, 24), (24, 36)], False
    ),
    "linear + gelu": Example(
        functools.partial(tritonops.linear, activation="gelu"), [(256, 256), Weight((256, 256)), (256,)]
    ),
    **{f"{name}, {'×'.join(map(str, x))}": Example(pool, [x]) for name, pool in _POOLS.items() for x in (_IMAGE, _ODD)},
    "global avg pool of large planes": Example(tritonops.global_avg_pool, [(1, 2, 256, 256)]),
    "global max pool of large planes": Example(tritonops.global_max_pool, [(1, 2, 256, 256)]),
    "avg pool of tall planes": Example(lambda x: tritonops.avg_pool(x, 3, 1, 1), [_TALL]),
    "max pool of tall planes": Example(lambda x: tritonops.max_pool(x, 3, 1, 1), [_TALL]),
    "max pool for inference": Example(_POOLS["max pool 3/2"], [_IMAGE], backward=False),
    "max pool's second derivative": Example(_at_argmax, [_IMAGE, _IMAGE], backward=False),
    "adaptive avg pool of many planes": Example(_POOLS["adaptive avg pool"], [(2, 64, 9, 11)]),
    "max pool 3-D": Example(lambda x: tritonops.max_pool(x, 2), [(1, 16, 6, 8, 16)]),
    "batch norm of rows": _normalizing((32, 48), training=True),
    "batch norm": _normalizing(_PLANES, training=True),
    "batch norm + relu": _normalizing(_PLANES, training=True, activation="relu"),
    "batch norm + add + relu": _normalizing(_PLANES, added=True, training=True, activation="relu"),
    "batch norm + relu, small": _normalizing((4, 24, 7, 7), training=True, activation="relu"),
    "batch norm + add + relu, small": _normalizing((4, 24, 7, 7), added=True, training=True, activation="relu"),
    "batch norm's statistics across processes": Example(_joined_statistics, [_IMAGE, _IMAGE], backward=False),
    "batch norm, frozen": _normalizing(_IMAGE, added=True, activation="hardswish")._replace(is_smooth=False),
    "shift batch norm": Example(lambda x: tritonops.shift_batch_norm(x, None, None, training=True), [_IMAGE], False),
    "batch norm + prelu": Example(
        lambda x, *v: _batch_norm(x, *v[:2], training=True, activation="leaky_relu", negative_slope=v[2]),
        [_PLANES, (8,), (8,), (8,)],
        is_smooth=False,
    ),
    "instance norm": Example(_instance_norm, [_PLANES, (8,), (8,)]),
    "group norm": Example(lambda x, *affine: tritonops.group_norm(x, 4, *affine), [_IMAGE, (32,), (32,)]),
    **{
        f"layer norm over {length}": Example(
            lambda x, *affine: tritonops.layer_norm(x, x.shape[-1:], *affine), [(rows, length), (length,), (length,)]
        )
        for rows, length in ((200, 96), (2, 40_000))
    },
    **{
        f"{softmax.__name__} over {length}": Example(functools.partial(softmax, dim=-1), [(rows, length)])
        for softmax in (tritonops.softmax, tritonops.log_softmax)
        for rows, length in ((20, 100), (2, 40_000))
    },
    "softmax over few classes": Example(functools.partial(tritonops.softmax, dim=1), [(2, 21, 32, 32)]),
    **{
        f"local response over {size}, beta {beta}": Example(
            functools.partial(tritonops.local_response_norm, size=size, alpha=0.5, beta=beta), [_IMAGE]
        )
        for size, beta in ((5, 0.75), (4, 0.6), (25, 0.75))
    },
    "cat": Example(lambda *parts: tritonops.cat(parts, 1), [_IMAGE, (2, 24, 16, 16)]),
    "add of a bias": Example(tritonops.add, [_IMAGE, (32, 1, 1)]),
    "mul by a scale for each image and channel": Example(tritonops.mul, [_IMAGE, (2, 32, 1, 1)]),
    "a fused chain with a mean": Example(_chain, [(40, 300), (300,), (40, 300)]),
    "random mask": Example(_random_mask, [_IMAGE], backward=False),
    **{
        name: Example(getattr(tritonops, name), [_ODD], is_smooth=name not in ("relu6", "hardswish"))
        for name in ("relu", "relu6", "silu", "gelu", "sigmoid", "tanh", "hardswish")
    },
}
