"""Folds a pad into the window of the convolution or pool that reads it."""

from __future__ import annotations

import math
from typing import Any

from torch import fx

from tritonops.autograd import pooling
from tritonops.autograd.blocks import ConvLayer, block
from tritonops.fusion.graph.effects import Effects
from tritonops.fusion.graph.nodes import arguments, become, bound, example, name_of, nodes_in, only_user, reads_once
from tritonops.fusion.passes.blocks import conv_block_of

Pairs = tuple[tuple[int, int], ...]


# Each pool whose padding can take a pad in: its form for any rank, and the rank that it insists on.
_POOLS: dict[Any, tuple[Any, int | None]] = {
    **{pooling.max_pool: (pooling.max_pool, None), pooling.avg_pool: (pooling.avg_pool, None)},
    **{pooling.max_pool2d: (pooling.max_pool, 2), pooling.avg_pool2d: (pooling.avg_pool, 2)},
    **{pooling.max_pool3d: (pooling.max_pool, 3), pooling.avg_pool3d: (pooling.avg_pool, 3)},
}


def _pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> None: ...


def fold_pads(graph: fx.Graph) -> None:
    effects = Effects(graph)
    for node in graph.nodes:
        named = bound(_pad, node) if name_of(node) == "pad" else None
        user = only_user(node)
        if named is None or user is None or nodes_in((named["pad"], named["value"])):
            continue
        if not reads_once(user, node) or effects.is_written(named["input"], after=node):
            continue
        source, sides, mode, value = named["input"], named["pad"], named["mode"], named["value"] or 0
        if min(sides, default=-1) < 0 or effects.obstacle(node, user):
            continue
        if (found := conv_block_of(user)) and found.input is node:
            if conv := _padded_conv(found.product, sides, mode, value):
                become(user, block, *found._replace(input=source, product=conv), **user.kwargs)
                effects.absorb(user, [node])
        elif user.target in _POOLS and mode == "constant" and _pad_pool(user, source, sides, value):
            effects.absorb(user, [node])


def _pairs(sides: list[int], rank: int) -> Pairs | None:
    """Turn `F.pad`'s list, which has the last axis first, into a pair for each spatial axis. None if it pads others."""
    pairs = list(zip(sides[::2], sides[1::2], strict=True)) + [(0, 0)] * rank
    return None if any(map(any, pairs[rank:])) else tuple(pairs[:rank][::-1])


def _own_pairs(padding: Any, rank: int) -> Pairs | None:
    if isinstance(padding, str) or nodes_in(padding):
        return ((0, 0),) * rank if padding == "valid" else None
    entries = list(padding) if isinstance(padding, (tuple, list)) else [padding]
    entries = entries * rank if len(entries) == 1 else entries
    pairs = tuple((entry, entry) if isinstance(entry, int) else (entry[0], entry[1]) for entry in entries)
    return pairs if len(pairs) == rank else None


def _padded_conv(conv: Any, sides: list[int], mode: str, value: float) -> ConvLayer | None:
    weight = example(conv.weight)
    if weight is None or conv.transposed or conv.padding_mode != "zeros" or value != 0:
        return None
    extra, own = _pairs(sides, weight.ndim - 2), _own_pairs(conv.padding, weight.ndim - 2)
    if extra is None or own is None:
        return None
    if mode != "constant":
        return None if any(map(any, own)) else conv._replace(padding=extra, padding_mode=mode)
    return conv._replace(padding=tuple((a + c, b + d) for (a, b), (c, d) in zip(extra, own, strict=True)))


def _pad_pool(pool: fx.Node, source: fx.Node, sides: list[int], value: float) -> bool:
    """Rewrite `pool` to read `source`, if its own padding can stand for the pad."""
    (general, fixed_rank), named = _POOLS[pool.target], arguments(pool)
    if named["ceil_mode"] or named.get("return_indices"):
        return False
    kernel, like = named["kernel_size"], example(source)
    if nodes_in(kernel) or (like is None and (fixed_rank or isinstance(kernel, int))):
        return False
    rank = len(kernel) if like is None else like.ndim - 2
    extra, own = _pairs(sides, rank), _own_pairs(named["padding"], rank)
    extents = _own_pairs(kernel, rank)
    if extra is None or own is None or extents is None or fixed_rank not in (None, rank):
        return False
    if general is pooling.max_pool:
        fits = value == -math.inf and _own_pairs(named["dilation"], rank) == ((1, 1),) * rank
    else:
        fits = value == 0 and (named["count_include_pad"] or not any(map(any, own)))
        named["count_include_pad"] = True
    total = tuple((a + c, b + d) for (a, b), (c, d) in zip(extra, own, strict=True))
    if not fits or any(max(pair) >= extent for pair, (extent, _) in zip(total, extents, strict=True)):
        return False
    del named["input"]
    become(pool, general, source, **named | {"padding": total})
    return True
