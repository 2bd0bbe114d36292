"""max_pool(activation(batch norm of z)), as in ResNet's stem, without storing the normalized map or its gradient.

Only each window's winner gets a gradient, so the norm's two sums need only the winners' z, which forward keeps. One
pass then gathers the gradient and makes dz. `backward.py` has the formula. All tensors are dense and channels-last.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from tritonops.geometry import Ints, Window, ceil_div, next_power_of_2
from tritonops.kernels.common.activations import ActivationSpec, KernelActivation
from tritonops.kernels.common.indexing import (
    constants,
    decode_sizes,
    encode_divisors,
    encode_sizes,
    index_type,
    is_inside,
    unravel,
    widen,
)
from tritonops.kernels.common.matrix_view import Block
from tritonops.kernels.common.partial_sums import store_sums
from tritonops.kernels.norm.batch.columns import Parameters, column_terms, encode_steps, load_stats, strides_of
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, spec_of

Tensor = torch.Tensor

MOST_TAPS = 27  # the kernels unroll them
_NO_TAP = tl.constexpr(255)


@triton.jit
def _channels(
    parameters: tl.tuple,
    steps: tl.tuple,
    eps: tl.tensor,
    DTYPE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Return this program's channels, and as rows their mean, gamma × rstd, beta and rstd."""
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    channel = Block(ids, ids < CHANNELS, (ids,))
    mean, var = load_stats(parameters, steps, channel, 1, tl.float64 if tl.float64 == DTYPE else tl.float32)
    gamma, beta, rstd = column_terms(parameters, steps, channel, var, eps, None, False)
    return channel, mean[None, :], (gamma * rstd)[None, :], beta[None, :], rstd[None, :]


@triton.jit
def _tile(pixel: tl.tensor, exists: tl.tensor, channel: Block, CHANNELS: tl.constexpr) -> tl.tuple:
    """Return the offsets of these pixels' channels, and their mask."""
    return tl.where(exists, pixel, 0)[:, None] * CHANNELS + channel.ids[None, :], exists[:, None] & channel.mask[
        None, :
    ]


@triton.jit
def norm_pool_kernel(
    y: tl.tensor,
    chosen: tl.tensor,
    winners: tl.tensor,
    z: tl.tensor,
    parameters: tl.tuple,
    eps: tl.float64,
    slope: tl.float64,
    steps: tl.tuple,
    own_sizes: tl.tuple,
    sizes: tl.tuple,
    STRIDE: tl.tuple,
    SHIFTS: tl.tuple,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program makes a tile of y, and stores each winner's tap and z. It compares rounded values, as a pool would.

    `sizes` are y's pixels in all, then z's spatial sizes. SHIFTS has each tap's distance from its window's origin.
    """
    DTYPE: tl.constexpr = z.dtype.element_ty
    channel, mean, scale, beta, _ = _channels(parameters, steps, eps, DTYPE, CHANNELS, BLOCK_CHANNELS)
    limits, pixel = decode_sizes(sizes, INDEX), tl.program_id(0).to(INDEX) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    place, exists = unravel(pixel, own_sizes), pixel < limits[0]
    best = widen(tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), DTYPE))
    best_z, winner = best, tl.full(best.shape, _NO_TAP, tl.int32)
    for tap in tl.static_range(len(SHIFTS)):
        source, inside = place[0], exists
        for axis in tl.static_range(len(STRIDE)):
            position = place[1 + axis] * STRIDE[axis] + SHIFTS[tap][axis]
            source, inside = source * limits[1 + axis] + position, inside & is_inside(position, limits[1 + axis])
        offsets, mask = _tile(source, inside, channel, CHANNELS)
        loaded = widen(tl.load(z + offsets, mask, 0))
        value = (loaded - mean) * scale + beta
        if ACTIVATION is not None:
            value = ACTIVATION.jit(value, (slope,))
        value = widen(value.to(DTYPE))
        wins = mask & ((value > best) | (value != value) | (winner == _NO_TAP))
        best, best_z, winner = tl.where(wins, value, best), tl.where(wins, loaded, best_z), tl.where(wins, tap, winner)
    offsets, mask = _tile(pixel, exists, channel, CHANNELS)
    tl.store(y + offsets, best, mask)
    tl.store(chosen + offsets, best_z, mask)
    tl.store(winners + offsets, winner.to(tl.uint8), mask)


@triton.jit
def norm_pool_backward_kernel(
    dz: tl.tensor,
    dy: tl.tensor,
    winners: tl.tensor,
    z: tl.tensor,
    sums: tl.tensor,
    dparameters: tl.tuple,
    parameters: tl.tuple,
    eps: tl.float64,
    slope: tl.float64,
    steps: tl.tuple,
    own_sizes: tl.tuple,
    sizes: tl.tuple,
    KERNEL: tl.tuple,
    STRIDE: tl.tuple,
    BEFORE: tl.tuple,
    EARLIER: tl.tuple,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program makes a tile of dz. `sizes` are z's pixels in all, then y's spatial sizes.

    EARLIER lists the windows that may hold a pixel, by how many come after each along each axis.
    """
    channel, mean, scale, beta, rstd = _channels(parameters, steps, eps, z.dtype.element_ty, CHANNELS, BLOCK_CHANNELS)
    limits, pixel = decode_sizes(sizes, INDEX), tl.program_id(0).to(INDEX) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    place, exists = unravel(pixel, own_sizes), pixel < limits[0]
    g = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), mean.dtype)
    for n in tl.static_range(len(EARLIER)):
        window, tap, inside = place[0], tl.zeros_like(pixel), exists
        for axis in tl.static_range(len(STRIDE)):
            padded = place[1 + axis] + BEFORE[axis]
            position = padded // STRIDE[axis] - EARLIER[n][axis]
            within = padded - position * STRIDE[axis]
            window, tap = window * limits[1 + axis] + position, tap * KERNEL[axis] + within
            inside = inside & is_inside(position, limits[1 + axis]) & (within < KERNEL[axis])
        offsets, mask = _tile(window, inside, channel, CHANNELS)
        has_won = tl.load(winners + offsets, mask, 0) == tap[:, None]
        g += tl.where(has_won, widen(tl.load(dy + offsets, mask, 0)), 0)
    offsets, mask = _tile(pixel, exists, channel, CHANNELS)
    centered = widen(tl.load(z + offsets, mask, 0)) - mean
    if ACTIVATION is not None:
        g = ACTIVATION.jit(g, centered * scale + beta, (slope,), mask)[0]
    share = 1 / limits[0].to(g.dtype)
    dbeta, dgamma = (
        tl.load(sums + channel.ids, channel.mask, 0),
        tl.load(sums + CHANNELS + channel.ids, channel.mask, 0),
    )
    tl.store(dz + offsets, (g - dbeta[None, :] * share - centered * (dgamma[None, :] * share * rstd)) * scale, mask)
    store_sums(None, dparameters, (dbeta, dgamma), channel.ids, channel.mask & (tl.program_id(0) == 0), 0)


@cached_plan
def _plan(
    target: Target,
    z: Spec,
    pooled: Ints,
    window: Window,
    activation: ActivationSpec | None,
    strides: Any,
    backward: bool,
) -> Plan:
    (images, channels, *sizes), kernel, stride = z.shape, window.kernel, window.stride
    own, other = (sizes, pooled) if backward else (pooled, sizes)
    pixels, width = images * math.prod(own), min(next_power_of_2(channels), 4096 if target.is_interpreter else 64)
    height = (
        max(2**16 // width, 1)
        if target.is_interpreter
        else (4096 if backward and z.dtype.itemsize < 8 else 2048) // width
    )
    height = min(height, next_power_of_2(pixels)) if target.is_interpreter else height
    arguments: dict[str, Any] = {
        "steps": encode_steps(strides),
        "own_sizes": encode_divisors(own),
        "sizes": encode_sizes((pixels, *other)),
        "STRIDE": constants(stride),
        "ACTIVATION": activation and (activation.function.backward if backward else activation.function.forward),
        "CHANNELS": channels,
        "BLOCK_PIXELS": height,
        "BLOCK_CHANNELS": width,
        "INDEX": index_type(z.numel + height * math.prod(stride) * math.prod(sizes) * channels),
        "num_warps": 8,
    }
    if backward:
        earlier = itertools.product(*[range(ceil_div(size, step)) for size, step in zip(kernel, stride, strict=True)])
        arguments |= {
            "KERNEL": constants(kernel),
            "BEFORE": constants(window.before),
            "EARLIER": constants(tuple(earlier)),
        }
    else:
        shifts = itertools.product(
            *[range(-before, size - before) for size, before in zip(kernel, window.before, strict=True)]
        )
        arguments["SHIFTS"] = constants(tuple(shifts))
    results = images * channels * math.prod(pooled)
    traffic = z.bytes * (1 + backward) + results * (1 + z.dtype.itemsize * (2 - backward))
    grid = ceil_div(pixels, height), ceil_div(channels, width)
    return Plan(norm_pool_backward_kernel if backward else norm_pool_kernel, grid, arguments, traffic, 4 * z.numel)


def normalize_and_pool(
    target: Target,
    results: tuple[Tensor, ...],
    z: Tensor,
    window: Window,
    norm: Parameters,
    eps: float,
    activation: KernelActivation,
) -> None:
    """Fill y, the z of each winner, and its tap."""
    plan = _plan(target, spec_of(z), tuple(results[0].shape[2:]), window, activation.spec, strides_of(norm), False)
    launch(plan, *results, z, norm, eps, activation.slope)


def pool_and_norm_backward(
    target: Target,
    tensors: tuple[Any, ...],
    window: Window,
    norm: Parameters,
    eps: float,
    activation: KernelActivation,
) -> None:
    """Fill dz, the first of `tensors`. The others are dy, the taps, z, the two sums, and where to copy those."""
    dz, dy, *_ = tensors
    plan = _plan(target, spec_of(dz), tuple(dy.shape[2:]), window, activation.spec, strides_of(norm), True)
    launch(plan, *tensors, norm, eps, activation.slope)
