"""Local response normalization, y = x × s^−beta with s = k + alpha × Σ x² over a window of channels.

Backward recomputes s, so nothing is stored but the result:

    dx = grad × s^−beta − 2 alpha beta × x × Σ (grad × x × s^(−beta − 1)), over the windows that hold x

The tensors are seen with the channels as their last axis, and each lane takes a run of them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritonops.geometry import merge_axes
from tritonops.kernels.common.indexing import decode_sizes, encode_sizes, widen
from tritonops.kernels.common.lanes import line_of, locate, run_width, tiling
from tritonops.kernels.common.runs import load_run, store_run
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, spec_of

_RUN = 8
_LONGEST_UNROLLED = 11  # a longer window does not fit in registers, and is walked by a loop


class Response(NamedTuple):
    """The window of channel c is c − before to c + after. `alpha` is already divided by its size."""

    before: int
    after: int
    alpha: float
    beta: float
    k: float


@triton.jit
def _decay(s: tl.tensor, beta: tl.tensor, POWER: tl.constexpr) -> tl.tensor:
    """s^−beta. A general power costs more time than the memory traffic does."""
    if POWER == "three quarters":
        root = tl.rsqrt(s)
        result = root * tl.sqrt(root)
    elif POWER == "positive base":
        result = tl.exp2(-beta.to(s.dtype) * tl.log2(s))
    else:
        result = libdevice.pow(s, tl.broadcast_to(-beta.to(s.dtype), s.shape))
    return result


@triton.jit
def _pull(grad: tl.tensor, x: tl.tensor, s: tl.tensor, decay: tl.tensor, POWER: tl.constexpr) -> tl.tensor:
    """One window's term of the sum in dx."""
    product, root = widen(grad) * widen(x), tl.rsqrt(s)
    pull = product * (decay * root * root if POWER == "three quarters" else decay / s)
    if POWER == "any":  # beyond the ends the term is zero, even where s is
        pull = tl.where(product == 0, 0, pull)
    return pull


@triton.jit
def _base(values: tl.tuple, alpha: tl.tensor, k: tl.tensor, FIRST: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    squares = widen(values[FIRST]) * widen(values[FIRST])
    for tap in tl.static_range(1, SIZE):
        squares += widen(values[FIRST + tap]) * widen(values[FIRST + tap])
    return k.to(squares.dtype) + alpha.to(squares.dtype) * squares


@triton.jit
def lrn_kernel(
    result: tl.tensor,
    x: tl.tensor,
    grad: tl.tensor,
    alpha: tl.float64,
    beta: tl.float64,
    k: tl.float64,
    lanes: tl.tuple,
    result_layout: tl.tuple,
    x_layout: tl.tuple,
    grad_layout: tl.tuple,
    sizes: tl.tuple,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    RUN: tl.constexpr,
    POWER: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """One lane makes y for RUN channels; or dx, if there is a `grad`."""
    SIZE: tl.constexpr = BEFORE + 1 + AFTER
    channels = decode_sizes(sizes, INDEX)[0]
    plane, position, mask = locate(lanes, INDEX, BLOCK_LANES, BLOCK_CHANNELS)
    outer, origin = position[: len(position) - 1], position[len(position) - 1] * RUN
    x_line = line_of(x, x_layout, plane, outer, mask, channels)
    results = ()
    if grad is None:
        values = load_run(x_line, origin, 0, -BEFORE, RUN + AFTER, x_layout.WIDTH)
        for channel in tl.static_range(RUN):
            results += (widen(values[BEFORE + channel]) * _decay(_base(values, alpha, k, channel, SIZE), beta, POWER),)
    else:
        values = load_run(x_line, origin, 0, 1 - SIZE, RUN + SIZE - 1, x_layout.WIDTH)
        grad_line = line_of(grad, grad_layout, plane, outer, mask, channels)
        grads = load_run(grad_line, origin, 0, -AFTER, RUN + BEFORE, grad_layout.WIDTH)
        decays, pulls = (), ()
        for window in tl.static_range(RUN + SIZE - 1):
            s = _base(values, alpha, k, window, SIZE)
            decays += (_decay(s, beta, POWER),)
            pulls += (_pull(grads[window], values[BEFORE + window], s, decays[window], POWER),)
        for channel in tl.static_range(RUN):
            pull = pulls[channel]
            for tap in tl.static_range(1, SIZE):
                pull += pulls[channel + tap]
            pull *= (2 * alpha * beta).to(pull.dtype) * widen(values[SIZE - 1 + channel])
            results += (widen(grads[AFTER + channel]) * decays[AFTER + channel] - pull,)
    store_run(line_of(result, result_layout, plane, outer, mask, channels), origin, results, result_layout.WIDTH)


@triton.jit
def _element(line: tl.tuple, channel: tl.tensor) -> tl.tensor:
    return widen(load_run(line, channel, 0, 0, 1, 1)[0])


@triton.jit
def _looped_base(
    line: tl.tuple, channel: tl.tensor, before: tl.tensor, after: tl.tensor, alpha: tl.tensor, k: tl.tensor
) -> tl.tensor:
    squares = widen(tl.zeros(line[0].shape, line[0].dtype.element_ty))
    for tap in range(-before, after + 1):
        value = _element(line, channel + tap)
        squares += value * value
    return k.to(squares.dtype) + alpha.to(squares.dtype) * squares


@triton.jit
def looped_lrn_kernel(
    result: tl.tensor,
    x: tl.tensor,
    grad: tl.tensor,
    alpha: tl.float64,
    beta: tl.float64,
    k: tl.float64,
    lanes: tl.tuple,
    result_layout: tl.tuple,
    x_layout: tl.tuple,
    grad_layout: tl.tuple,
    sizes: tl.tuple,
    POWER: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """`lrn_kernel` for a window of any size. One lane makes one element."""
    channels, before, after = decode_sizes(sizes, INDEX)
    plane, position, mask = locate(lanes, INDEX, BLOCK_LANES, BLOCK_CHANNELS)
    outer, channel = position[: len(position) - 1], position[len(position) - 1]
    x_line = line_of(x, x_layout, plane, outer, mask, channels)
    own = _element(x_line, channel)
    value = _decay(_looped_base(x_line, channel, before, after, alpha, k), beta, POWER)
    if grad is None:
        value *= own
    else:
        grad_line, pull = line_of(grad, grad_layout, plane, outer, mask, channels), tl.zeros_like(own)
        for shift in range(-after, before + 1):
            s = _looped_base(x_line, channel + shift, before, after, alpha, k)
            pull += _pull(
                _element(grad_line, channel + shift),
                _element(x_line, channel + shift),
                s,
                _decay(s, beta, POWER),
                POWER,
            )
        value = _element(grad_line, channel) * value - (2 * alpha * beta).to(own.dtype) * own * pull
    store_run(line_of(result, result_layout, plane, outer, mask, channels), channel, (value,), 1)


def _channels_as_last_axis(specs: dict[str, Spec]) -> dict[str, Spec]:
    """As `tiling` wants them: (lanes, columns, more lanes..., channels), the columns being contiguous positions."""
    x = specs["x"]
    sizes, strides = merge_axes(x.shape[:1] + x.shape[2:], *(s.strides[:1] + s.strides[2:] for s in specs.values()))

    def arranged(values: tuple[int, ...], unit: int, channel: int) -> tuple[int, ...]:
        *lanes, columns = (*values, unit) if x.strides[1] == 1 or not values else values
        return (*(lanes[:1] or [unit]), columns, *lanes[1:], channel)

    return {
        name: spec._replace(shape=arranged(sizes, 1, x.shape[1]), strides=arranged(steps, 0, spec.strides[1]))
        for (name, spec), steps in zip(specs.items(), strides, strict=True)
    }


@cached_plan
def _plan(target: Target, response: Response, result: Spec, x: Spec, grad: Spec | None) -> Plan:
    channels = x.shape[1]
    before, after = min(response.before, channels - 1), min(response.after, channels - 1)
    size = before + 1 + after
    specs = _channels_as_last_axis({"result": result, "x": x} | ({"grad": grad} if grad else {}))
    unrolled, in_columns = size <= _LONGEST_UNROLLED, specs["x"].shape[1] > 1
    # With a vector of positions in each entry, a thread has room for fewer channels.
    run = 1 if not unrolled else _RUN // 2 if in_columns and grad else _RUN
    widths = {name: run_width(spec) for name, spec in specs.items()} if unrolled and not in_columns else {}
    grid, arguments = tiling(
        target, in_columns, run, widths, 3 * channels + _RUN, **specs, **({} if grad else {"grad": None})
    )
    if response.k <= 0 or response.alpha < 0:
        power = "any"
    else:
        power = "three quarters" if response.beta == 0.75 and x.dtype != torch.float64 else "positive base"
    arguments |= {"sizes": encode_sizes((channels, before, after)), "POWER": power}
    if unrolled:
        arguments |= {"BEFORE": before, "AFTER": after, "RUN": run}
    return Plan(
        lrn_kernel if unrolled else looped_lrn_kernel,
        grid,
        arguments,
        bytes=sum(spec.bytes for spec in specs.values()),
        flops=x.numel * (2 * size + 4) * (2 if grad else 1),
        variant=f"{'backward' if grad else 'forward'} {power}{' in vectors' * (max(widths.values(), default=1) > 1)}",
    )


def local_response(
    target: Target, response: Response, result: torch.Tensor, x: torch.Tensor, grad: torch.Tensor | None = None
) -> None:
    """Fill `result` with y; or with dx, if there is a `grad`."""
    if x.numel():
        launch(_plan(target, response, spec_of(result), spec_of(x), spec_of(grad)), result, x, grad, *response[2:])
