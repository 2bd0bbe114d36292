"""What our functions do while `torch.onnx.export` runs: plain PyTorch, for which it writes standard operators.

`tritonops.reference` will not do for this. It serves the ops, which are given the result's sizes in place of the
padding and `ceil_mode` that led to them, so a graph of it would be right at one image size only.
"""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.errors import ArgumentError
from tritonops.geometry import Ints, Padding, Sliding, Window, make_window, per_axis
from tritonops.kernels.arguments import Activation, Epilogue, Maybe
from tritonops.reference.activations import activate

Function = TypeVar("Function", bound=Callable[..., Any])

_pretences: list[bool] = []  # `only_when_traced` of each open `as_if_exporting`


@contextlib.contextmanager
def as_if_exporting(only_when_traced: bool = False) -> Iterator[None]:
    """Make our functions plain PyTorch in the whole process, or only for Dynamo. That is a benchmark's eager rival."""
    _pretences.append(only_when_traced)
    try:
        yield
    finally:
        _pretences.pop()


def is_onnx_export() -> bool:
    if _pretences and (not _pretences[-1] or torch.compiler.is_dynamo_compiling()):
        return True
    is_traced = not torch.compiler.is_dynamo_compiling() and (torch.compiler.is_exporting() or torch.jit.is_tracing())
    return is_traced and torch.onnx.is_in_onnx_export()  # last, since it imports the exporters


def exported_as(plain: Callable[..., Any]) -> Callable[[Function], Function]:
    """During an ONNX export, call `plain` with the same arguments in place of the decorated function."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def routed(*args: Any, **kwargs: Any) -> Any:
            return plain(*args, **kwargs) if is_onnx_export() else function(*args, **kwargs)

        return cast(Function, routed)

    return decorate


def _constants(sizes: Sequence[Any]) -> Ints:
    """Read a weight's sizes, which never change. TorchScript's tracer gives them as tensors, and would warn."""
    if not torch.jit.is_tracing():  # Dynamo cannot follow a filter of warnings.
        return tuple(int(size) for size in sizes)
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        return tuple(int(size) for size in sizes)


def _window(
    op: str, sizes: Ints, kernel: Any, stride: Any, padding: Padding, dilation: Any, transposed: bool
) -> Window:
    """Resolve the padding. At a stride of 1 none depends on the size, and so it can be an operator's attribute."""
    strides = per_axis(op, "stride", stride, len(sizes))
    sizes = tuple(1 if step == 1 else size for size, step in zip(sizes, strides, strict=True))
    return make_window(op, sizes, kernel, strides, padding, dilation, transposed)


def _is_even(window: Window) -> bool:
    return all(type(a) is int and type(b) is int and a == b for a, b in zip(window.before, window.after, strict=True))


def _pad(x: Tensor, before: Ints, after: Ints, mode: str = "constant", value: float | None = None) -> Tensor:
    return F.pad(x, [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair], mode, value)


def _of_rank(op: str, name: str, rank: int) -> Callable[..., Any]:
    if not 1 <= rank <= 3:
        raise ArgumentError(f"{op}: torch.onnx.export can write 1 to 3 spatial axes, got {rank}")
    return getattr(F, f"{name}{rank}d")


def _per_channel(vector: Tensor, like: Tensor, axis: int = 1) -> Tensor:
    return vector.reshape(-1, *[1] * (like.ndim - 1 - axis))


def _epilogue(product: Tensor, bias: Maybe, channel_axis: int, epilogue: Epilogue) -> Any:
    """Apply an epilogue to a product that includes the bias, which alpha must not scale."""
    residual, alpha, beta = epilogue.residual, epilogue.alpha, epilogue.beta
    z, channel_axis = product, channel_axis % max(product.ndim, 1)
    if alpha != 1:
        z = z * alpha if bias is None else z * alpha + _per_channel(bias, z, channel_axis) * (1 - alpha)
    if residual is not None:
        z = z + (residual if beta == 1 else residual * beta)
    y = activate(z, epilogue.activation, channel_axis)
    if not epilogue.return_stats:
        return y
    axes = [axis for axis in range(y.ndim) if axis != channel_axis]
    return y, torch.stack([y.mean(axes), y.var(axes, unbiased=False)])


def convolve(op: str, _: int | None, input: Tensor, layer: Any, epilogue: Any = None) -> Any:
    weight, bias, stride, padding, dilation, groups, padding_mode, transposed, output_padding = layer
    rank = weight.ndim - 2
    function = _of_rank(op, "conv_transpose" if transposed else "conv", rank)
    window = _window(op, input.shape[-rank:], _constants(weight.shape[2:]), stride, padding, dilation, transposed)
    is_native = _is_even(window) and padding_mode == "zeros"
    options = {"stride": window.stride, "padding": window.before if is_native else 0, "dilation": window.dilation}
    if transposed:
        options["output_padding"] = per_axis(op, "output_padding", output_padding, rank, minimum=0)
    elif not is_native:
        input = _pad(input, window.before, window.after, "constant" if padding_mode == "zeros" else padding_mode)
    y = function(input, weight, bias, groups=groups, **options)
    if transposed and not is_native:
        y = y[
            (..., *(slice(before, -after or None) for before, after in zip(window.before, window.after, strict=True)))
        ]
    return y if epilogue is None else _epilogue(y, bias, -1 - rank, epilogue)


def multiply(op: str, a: Tensor, b: Tensor, epilogue: Epilogue) -> Any:
    return _epilogue(F.linear(a, b.t(), epilogue.bias) if op == "linear" else a @ b, epilogue.bias, -1, epilogue)


def batch_norm(op: str, input: Tensor, norm: Any, fused: Any, fix_gamma: bool = False) -> Tensor:
    mean, var, bias, training, eps = norm.running_mean, norm.running_var, norm.bias, norm.training, norm.eps
    weight = None if fix_gamma else norm.weight
    if op == "batch_norm":
        z = F.batch_norm(input, mean, var, weight, bias, training, norm.momentum or 0.0, eps)
    else:
        axes = [0, *range(2, input.ndim)]
        centered = input - _per_channel(input.mean(axes) if training else mean, input)
        var = (centered * _power_of_2(centered)).mean(axes) if training else var
        scale = _power_of_2((var + eps).rsqrt()) * (1 if weight is None else _power_of_2(weight))
        z = centered * _per_channel(scale, input) + (0 if bias is None else _per_channel(bias, input))
    return activate(z if fused.residual is None else z + fused.residual, fused.activation)


def _power_of_2(value: Tensor) -> Tensor:
    return value.sign() * 2 ** value.abs().log2().round()


def layer_norm(*args: Any, out_dtype: Any = None, **kwargs: Any) -> Tensor:
    y = F.layer_norm(*args, **kwargs)
    return y if out_dtype is None else y.to(out_dtype)


def group_norm(
    *args: Any,
    activation: str | None = None,
    negative_slope: float = 0.01,
    stats: Any = None,
    out_dtype: Any = None,
    **kwargs: Any,
) -> Tensor:
    y = activate(F.group_norm(*args, **kwargs), Activation(activation, negative_slope))
    return y if out_dtype is None else y.to(out_dtype)


def instance_norm(input: Tensor, norm: Any, activation: Activation, *_: Any) -> Tensor:
    mean, var, weight, bias = norm.vectors
    return activate(F.instance_norm(input, mean, var, weight, bias, norm.training, norm.momentum, norm.eps), activation)


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, *, window: str = "torch"
) -> Tensor:
    before = size // 2 if window == "torch" else (size - 1) // 2
    channels = Window((size,), (1,), (1,), (before,), (size - 1 - before,))
    sums = _window_sums((input * input).transpose(1, -1), channels, (input.shape[1],)).transpose(1, -1)
    return input / (k + alpha / size * sums) ** beta


def _window_sums(x: Tensor, window: Window, outputs: Ints) -> Tensor:
    """Sum each window over the last axes. One stride more of padding holds the window that `ceil_mode` adds."""
    x = _pad(x, window.before, tuple(after + step for after, step in zip(window.after, window.stride, strict=True)))
    steps = window.kernel, window.stride, window.dilation
    for axis, (count, kernel, stride, dilation) in enumerate(zip(outputs, *steps, strict=True), -len(outputs)):
        rest = (slice(None),) * (-1 - axis)
        taps = [slice(tap * dilation, tap * dilation + (count - 1) * stride + 1, stride) for tap in range(kernel)]
        x = functools.reduce(torch.add, [x[cast(Any, (..., tap, *rest))] for tap in taps])
    return x


def _pool(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `function` an (N, C, *pooled axes) tensor, and a `Window` or else an adaptive pool's output size."""

    @functools.wraps(function)
    def pool(op: str, rank: int | None, input: Tensor, where: Any, *options: Any, **keywords: Any) -> Any:
        kernel = where.kernel_size if isinstance(where, Sliding) else None
        adds_axis = input.ndim - 1 == (len(kernel) if rank is None and isinstance(kernel, (tuple, list)) else rank)
        x, ceil_mode = input.unsqueeze(1) if adds_axis else input, False
        if isinstance(where, Sliding):
            ceil_mode = bool(where.ceil_mode) and not isinstance(where.padding, str)
            where = _window(op, x.shape[2:], kernel, where.stride or kernel, where.padding, where.dilation, False)
        results = function(op, x, where, ceil_mode, *options, **keywords)
        if not adds_axis:
            return results
        return tuple(result.squeeze(1) for result in results) if isinstance(results, tuple) else results.squeeze(1)

    return pool


def _is_native(window: Window) -> bool:
    return _is_even(window) and all(2 * pad <= size for pad, size in zip(window.before, window.kernel, strict=True))


def _is_global(output_size: Any) -> bool:
    return all(size == 1 for size in (output_size if isinstance(output_size, (tuple, list)) else [output_size]))


@_pool
def max_pool(op: str, x: Tensor, window: Any, ceil_mode: bool, return_indices: bool) -> Any:
    sizes = x.shape[2:]
    if not isinstance(window, Window):
        if not _is_global(window):
            return _of_rank(op, "adaptive_max_pool", len(sizes))(x, window, return_indices)
        y = x.amax(list(range(2, x.ndim)), keepdim=True)
        return (y, x.flatten(2).argmax(2).reshape_as(y)) if return_indices else y
    function = _of_rank(op, "max_pool", len(sizes))
    if _is_native(window):
        return function(x, window.kernel, window.stride, window.before, window.dilation, ceil_mode, return_indices)
    after = tuple(after + step for after, step in zip(window.after, window.stride, strict=True))
    padded = _pad(x, window.before, after, value=-math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min)
    results = function(padded, window.kernel, window.stride, 0, window.dilation, return_indices=return_indices)
    kept = (..., *map(slice, window.output_sizes(sizes, ceil_mode)))
    if not return_indices:
        return results[kept]
    places = _pad(torch.arange(math.prod(sizes), device=x.device).view(sizes), window.before, after, value=-1)
    return results[0][kept], places.flatten()[results[1][kept]]


@_pool
def avg_pool(
    op: str, x: Tensor, window: Any, ceil_mode: bool, with_padding: bool = True, divisor: Any = None
) -> Tensor:
    if not isinstance(window, Window):
        if _is_global(window):
            return x.mean(list(range(2, x.ndim)), keepdim=True)
        return _of_rank(op, "adaptive_avg_pool", x.ndim - 2)(x, window)
    # The exporters drop a divisor, and runtimes differ on what a window that `ceil_mode` adds is divided by.
    if _is_native(window) and x.ndim <= 5 and max(window.dilation) == 1 and not (divisor or ceil_mode):
        return _of_rank(op, "avg_pool", x.ndim - 2)(x, window.kernel, window.stride, window.before, False, with_padding)
    outputs = window.output_sizes(x.shape[2:], ceil_mode)
    return _window_sums(x, window, outputs) / (divisor or _tap_counts(x, window, outputs, with_padding))


def _tap_counts(x: Tensor, window: Window, outputs: Ints, with_padding: bool) -> Tensor:
    ones, none = torch.ones_like(x[:1, :1]), (0,) * len(outputs)
    padded = _pad(ones, window.before, window.after, value=float(with_padding))
    return _window_sums(padded, window._replace(before=none, after=none), outputs).clamp(min=1)


@_pool
def lp_pool(op: str, x: Tensor, window: Any, ceil_mode: bool, power: float, absolute: bool) -> Tensor:
    if abs(power) == math.inf:
        sign = math.copysign(1, power)
        return sign * max_pool.__wrapped__(op, sign * x.abs(), window, ceil_mode, False)  # type: ignore[attr-defined]
    terms = (x.abs() if absolute else x) ** power
    if not isinstance(window, Window):
        return terms.sum(list(range(2, x.ndim)), keepdim=True) ** (1 / power)
    outputs = window.output_sizes(x.shape[2:], ceil_mode)
    sums = _window_sums(terms, window, outputs)
    if ceil_mode and not absolute:
        sums = sums * math.prod(window.kernel) / _tap_counts(x, window, outputs, with_padding=True)
    return sums ** (1 / power)


def interpolate(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", *args: Any, **kwargs: Any
) -> Tensor:
    _of_rank("interpolate", "conv", input.ndim - 2)
    mode = ("linear", "bilinear", "trilinear")[input.ndim - 3] if mode == "linear" else mode
    return F.interpolate(input, size, scale_factor, mode, *args, **kwargs)


def reshape(input: Tensor, shape: Sequence[int], *, allowzero: bool = False) -> Tensor:
    copies = [not allowzero and type(size) is int and size == 0 for size in shape]
    return input.reshape([input.shape[axis] if copies[axis] else size for axis, size in enumerate(shape)])


def _binarize(x: Tensor, is_positive: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, is_positive.to(x.dtype) * 2 - 1)


# By the name of the op. Any other is the function of that name in PyTorch. The seed of a random op goes unused.
_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "add": lambda a, b, alpha=None: a + (b if alpha is None else b * alpha),
    "sub": lambda a, b, alpha=None: a - (b if alpha is None else b * alpha),
    "trunc_divide": functools.partial(torch.div, rounding_mode="trunc"),
    "floor_divide": functools.partial(torch.div, rounding_mode="floor"),
    "minimum": lambda *inputs: functools.reduce(torch.minimum, inputs),
    "maximum": lambda *inputs: functools.reduce(torch.maximum, inputs),
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "dropout": lambda x, _, p, scale, inplace=False: F.dropout(x, p, True, inplace),
    "dropout_mask": lambda x, _, p: torch.rand_like(x) >= p,
    "uniform": lambda like, _, low, high: low + torch.rand_like(like) * (high - low),
    "normal": lambda like, _, mean, std: mean + torch.randn_like(like) * std,
    "binarize": lambda x: _binarize(x, x >= 0),
    "stochastic_binarize": lambda x, _: _binarize(x, x > 2 * torch.rand_like(x) - 1),
}


def elementwise(name: str, operands: Sequence[Any], parameters: Sequence[Any], out: Maybe, inplace: bool) -> Tensor:
    """Our ops take a number for any operand, and PyTorch's for some, so each becomes a tensor."""
    function = _ELEMENTWISE.get(name) or getattr(F, name, None) or getattr(torch, name, None)
    if function is None:
        raise ArgumentError(f"{name}: ONNX has no standard operator for it")
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    like = max(tensors, key=lambda tensor: (tensor.is_floating_point(), tensor.dtype != torch.bool, tensor.ndim > 0))

    def as_tensor(value: Any) -> Tensor:
        fits = like.is_floating_point() or isinstance(value, bool) or (like.dtype != torch.bool and type(value) is int)
        return torch.full((), value, dtype=like.dtype if fits else None, device=like.device)

    operands = [each if isinstance(each, Tensor) else as_tensor(each) for each in operands]
    y = function(*operands, *parameters, **({"inplace": True} if inplace else {}))
    return y if out is None else out.copy_(y)


def prelu(input: Tensor, weight: Tensor, *, broadcast: bool = False) -> Tensor:
    return torch.where(input > 0, input, input * weight) if broadcast else F.prelu(input, weight)
