"""From a caller's arguments to those of the `Convolution` op: checks, casts, padding and the result's sizes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops import _torch
from tritonops.autograd.common.arguments import autocast, check_dtype, check_tensors, is_channels_last, require_tensors
from tritonops.autograd.convolution.ops import BorderOp, ConvolutionOp
from tritonops.autograd.epilogue import checked_epilogue
from tritonops.errors import ArgumentError
from tritonops.geometry import Padding, PerAxis, Window, make_window, per_axis
from tritonops.kernels.arguments import ConvWindow, Epilogue, Geometry
from tritonops.runtime.routes import PLAIN_TYPES

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class ConvLayer(NamedTuple):
    """A convolution's arguments after its input, as the caller gave them."""

    weight: Tensor
    bias: Tensor | None = None
    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    groups: int = 1
    padding_mode: str = "zeros"
    transposed: bool = False
    output_padding: PerAxis = 0

    @property
    def options(self) -> tuple[Any, ...]:
        _, _, *options = self
        return tuple(options)


class ConvCall(NamedTuple):
    """A convolution whose arguments are checked, cast, batched and, in any mode but zeros, padded."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    shape: tuple[int, ...]  # of the result as its caller sees it
    geometry: Geometry

    def op(self, name: str, epilogue: Epilogue) -> ConvolutionOp:
        """Check a caller's epilogue, and return the op that has it and this layer's bias."""
        epilogue = checked_epilogue(name, self.shape, self.shape[1 - self.input.ndim], self.input, epilogue, self.bias)
        return ConvolutionOp(self.input, self.weight, epilogue, self.geometry)

    @property
    def is_batched(self) -> bool:
        return len(self.shape) == self.input.ndim

    def as_asked(self, y: Tensor) -> Tensor:
        return y if self.is_batched else y.squeeze(0)


# The shape and geometry of calls that passed their checks, which take longer than all the rest of a call.
_accepted: dict[Any, tuple[tuple[int, ...], Geometry]] = {}


def checked(op: str, rank: int | None, input: Tensor, layer: ConvLayer, channels_last: bool = False) -> ConvCall:
    """Check a call. `rank` is None for any. `channels_last` asks for that layout whatever the operands have."""
    weight, bias, options = layer.weight, layer.bias, layer.options
    is_traced = torch.compiler.is_compiling() or _torch.jit_trace()
    if is_traced or not {type(input), type(weight), type(weight if bias is None else bias)}.issubset(PLAIN_TYPES):
        return _check(op, rank, input, layer, channels_last)
    input, weight, bias = autocast(input, weight, bias)
    key = (
        op,
        rank,
        _form(input),
        _form(weight),
        bias is None or _form(bias),
        channels_last,
        options,
        *map(type, options),
    )
    try:
        return ConvCall(input, weight, bias, *_accepted[key])
    except (KeyError, TypeError):  # a list has no hash
        pass
    call = _check(op, rank, input, layer._replace(weight=weight, bias=bias), channels_last)
    if call.input is input and _is_literal(options):
        if len(_accepted) > 4096:
            _accepted.clear()
        _accepted[key] = call.shape, call.geometry
    return call


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if type(value) is tuple else type(value) in (int, bool, str)


def _check(op: str, rank: int | None, input: Tensor, layer: ConvLayer, channels_last: bool) -> ConvCall:
    weight, bias, stride, padding, dilation, groups, padding_mode, transposed, output_padding = layer
    require_tensors(op, input=input, weight=weight)
    check_tensors(op, input=input, weight=weight, bias=bias)
    input, weight, bias = autocast(input, weight, bias)
    channels = _checked_channels(op, rank, input, weight, bias, groups, transposed)
    batched = input.ndim == weight.ndim
    x = input if batched else input.unsqueeze(0)
    window = make_window(op, x.shape[2:], weight.shape[2:], stride, padding, dilation, transposed)
    if isinstance(padding, str) and padding == "same" and not transposed and max(window.stride) > 1:
        raise ArgumentError(f"{op}: padding='same' needs stride 1, got {stride}; 'same_upper' takes any stride")
    sizes = _checked_sizes(op, x, window, transposed, output_padding)
    shape = (x.shape[0], channels, *sizes) if batched else (channels, *sizes)
    # PyTorch's 1-D convolutions always give a contiguous result.
    channels_last = channels_last or (rank != 1 and (is_channels_last(x) or is_channels_last(weight)))

    before = window.before
    if padding_mode != "zeros":
        _check_padding(op, x, window, padding_mode)
        if any(window.before) or any(window.after):
            # The padded copy is also the channels-last one that a dense convolution would make.
            x = BorderOp(
                x, window.before, window.after, padding_mode, False, channels_last or weight.shape[1] > 1
            ).run()
            before = (0,) * len(before)
    geometry = Geometry(sizes, ConvWindow(window.stride, window.dilation, before, groups), transposed, channels_last)
    return ConvCall(x, weight, bias, shape, geometry)


def _checked_channels(
    op: str, rank: int | None, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool
) -> int:
    """The result's channel count, once ranks, channels and dtypes are seen to agree."""

    def refusal(reason: str) -> ArgumentError:
        return ArgumentError(
            f"{op}: {reason}; got input {tuple(input.shape)}, weight {tuple(weight.shape)}, groups={groups}"
        )

    if weight.ndim < 3 or (rank is not None and weight.ndim != rank + 2):
        raise refusal(f"weight must have {rank + 2 if rank else '3 or more'} dimensions")
    if input.ndim not in (weight.ndim, weight.ndim - 1):
        raise refusal(f"input must have {weight.ndim} dimensions, or {weight.ndim - 1} if unbatched")
    if isinstance(groups, bool) or not (isinstance(groups, int) or hasattr(groups, "__index__")):
        raise TypeError(f"{op}: groups must be an int, got {groups!r}")
    if groups < 1 or weight.shape[0] % groups:
        raise refusal("groups must be positive and divide the weight's first dimension")
    if weight.numel() == 0:
        raise refusal("no dimension of weight may be zero")
    first, second = weight.shape[0], weight.shape[1] * groups
    expected, channels = (first, second) if transposed else (second, first)
    if input.shape[1 - weight.ndim] != expected:
        raise refusal(f"input must have {expected} channels, not {input.shape[1 - weight.ndim]}")
    if bias is not None and tuple(bias.shape) != (channels,):
        raise refusal(f"bias must have shape ({channels},), not {tuple(bias.shape)}")
    check_dtype(op, "input", input)
    check_dtype(op, "weight", weight, (input.dtype,))
    if bias is not None:
        check_dtype(op, "bias", bias, (input.dtype,))
    return channels


def _checked_sizes(op: str, x: Tensor, window: Window, transposed: bool, output_padding: PerAxis) -> tuple[int, ...]:
    sizes = tuple(x.shape[2:])
    if any(size == 0 for size in sizes):
        raise ArgumentError(f"{op}: only the batch of input may be empty, got shape {tuple(x.shape)}")
    if not transposed:
        results = window.output_sizes(sizes)
        if any(size < 1 for size in results):
            padded = tuple(size + a + b for size, a, b in zip(sizes, window.before, window.after, strict=True))
            raise ArgumentError(
                f"{op}: the filter spans {window.extent}, which is larger than the padded input {padded}"
            )
        return results
    extras = per_axis(op, "output_padding", output_padding, len(sizes), minimum=0)
    if any(extra >= max(s, d) for extra, s, d in zip(extras, window.stride, window.dilation, strict=True)):
        raise ArgumentError(
            f"{op}: output_padding {extras} must be smaller than stride {window.stride} or dilation {window.dilation}"
        )
    results = window.transposed_sizes(sizes, extras)
    if any(size < 1 for size in results):
        raise ArgumentError(f"{op}: the padding leaves an output of sizes {results} from an input of sizes {sizes}")
    return results


def _check_padding(op: str, x: Tensor, window: Window, mode: str) -> None:
    if mode not in _PADDING_MODES:
        raise ArgumentError(f"{op}: padding_mode must be one of {_PADDING_MODES}, got {mode!r}")
    for size, before, after in zip(x.shape[2:], window.before, window.after, strict=True):
        most = size - 1 if mode == "reflect" else size
        if mode != "replicate" and max(before, after) > most:
            raise ArgumentError(
                f"{op}: {mode} padding of an axis of size {size} is at most {most}, got {(before, after)}"
            )
