"""Makes each `cat` along channels a view of a buffer, into which its parts are written where they are made.

`nest_cats` comes early, and rewrites cats in terms of what is already joined. `assign_slices` decides where each value
will lie, once layouts are known. `write_into_slices` changes the calls, and comes last, since it hides what they are.
"""

from __future__ import annotations

import collections
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import fx

from tritonops.autograd.blocks import ConvLayer, LinearLayer
from tritonops.autograd.interpolation import interpolate_add
from tritonops.autograd.joins import Buffer, joined, placed, split_and_whole
from tritonops.autograd.normalization import group_norm, instance_norm_in_layout
from tritonops.autograd.shapes import cat
from tritonops.fusion.graph.effects import Effects, is_fresh, mode_regions, written_by
from tritonops.fusion.graph.layouts import as_original, restore_layout, with_gradient_layout
from tritonops.fusion.graph.nodes import (
    SIZE_READS,
    arguments,
    as_pair,
    become,
    call_after,
    call_before,
    example,
    is_ours,
    name_of,
    nodes_in,
    only_user,
    with_example,
)
from tritonops.fusion.passes.blocks import block_of, conv_block_of, is_convolution_of
from tritonops.fusion.passes.chains import is_chain
from tritonops.fusion.passes.examples import size_hints
from tritonops.fusion.passes.exposure import private
from tritonops.geometry import Ints

_ALIGNED = 8  # channels. A convolution reads a slice as it is if its bounds are multiples of this.
LAUNCH_BYTES = 6e6  # what a GPU moves in the time of a launch
_SLICING = ("getitem", "chunk", "split", "narrow", split_and_whole.__name__)


class _Slot(NamedTuple):
    """Where a value will lie."""

    root: fx.Node  # the `cat` that is the whole buffer
    buffer: Buffer
    bounds: Ints  # of the value's channels; for a `cat`, of all its parts
    untracked: bool = False


def parts_along_channels(node: fx.Node) -> list[Any]:
    """Return what a `cat` along channels joins, and nothing for any other call."""
    if node.target is not cat:
        return []
    named, like = arguments(node), example(node)
    along_channels = named["dim"] == 1 or (like is not None and named["dim"] == 1 - like.ndim)
    is_plain = named["out"] is None and isinstance(named["tensors"], (tuple, list))
    return list(named["tensors"]) if along_channels and is_plain and nodes_in(named["tensors"]) else []


def _width(value: Any) -> int:
    """Return a value's channels, or 0 if they are not known. An imported model's are a guess, which the call checks."""
    like = example(value)
    sizes = getattr(value.meta.get("onnx_value"), "sizes", None) if like is None else like.shape
    return sizes[1] if sizes and len(sizes) > 2 and type(sizes[1]) is int else 0


def _sealing(graph: fx.Graph, effects: Effects) -> Callable[[fx.Node], bool]:
    """Return a test of whether a value is neither written to nor returned."""
    returned = set(map(effects.memory, graph.output_node().all_input_nodes))
    return lambda value: not effects.is_written(value) and effects.memory(value) not in returned


def _takes_gaps(value: fx.Node) -> bool:
    """Whether its users only compute from it, and so cannot tell if it is a slice of a wider tensor."""
    return all(
        _takes_gaps(user) if name_of(user) in _SLICING else is_fresh(user) and user.target is not private
        for user in value.users
    )


def nest_cats(graph: fx.Graph) -> None:
    """Let a `cat` take an earlier one, or what was split, in place of its parts.

    A dense block then grows by one part at a time, and so its gradient is summed once for each layer.
    """
    effects = Effects(graph)
    is_sealed, region = _sealing(graph, effects), mode_regions(graph)
    earlier: dict[fx.Node, list[tuple[list[fx.Node], fx.Node]]] = collections.defaultdict(list)  # by the first part
    for node in graph.nodes:
        for part in dict.fromkeys(parts_along_channels(node)):
            is_idle = only_user(part) and _is_idle_pad(part) and region[part] == region[node]
            if is_idle and not effects.is_written(source := part.args[0], after=part):
                node.replace_input_with(part, source)
                graph.erase_node(part)
    cats = {node: parts for node in graph.nodes if (parts := parts_along_channels(node))}
    for node, parts in cats.items():
        nested, place = [], 0
        while place < len(parts):
            runs = [
                (len(run), whole)
                for run, whole in earlier[parts[place]]
                if parts[place : place + len(run)] == run and region[whole] == region[node]
            ]
            count, part = max(runs, default=(1, parts[place]))
            nested.append(part)
            place += count
        if nested != parts:
            become(node, cat, nested, 1)
        is_alike = len({getattr(example(each), "dtype", None) for each in (node, *parts)}) == 1
        if is_alike and is_sealed(node) and not any(map(effects.is_written, parts)):
            earlier[parts[0]].append((parts, node))
    for node in cats:
        for split in dict.fromkeys(part.args[0] for part in parts_along_channels(node) if _is_piece(part)):
            whole: Any = split.args[0]
            if is_sealed(whole) and region[split] == region[node] and name_of(split) in ("chunk", "split"):
                _take_whole(node, split)


def _is_idle_pad(node: fx.Node) -> bool:
    """Whether it only copies, as does the pad by which a U-Net fits two maps together when they fit already."""
    sides: Any = node.args[1] if name_of(node) == "pad" and len(node.args) > 1 else None
    before, after = example(node.args[0]) if sides else None, example(node)
    if before is None or after is None or not isinstance(sides, (tuple, list)) or any(sides):
        return False
    return (before.dtype, size_hints(before.stride())) == (after.dtype, size_hints(after.stride()))


def _is_piece(value: Any) -> bool:
    """Whether it is one of the results of a `chunk` or `split` along channels."""
    if value.target is not operator.getitem or type(value.args[1]) is not int:
        return False
    split = value.args[0]
    if name_of(split) not in ("chunk", "split") or not split.args:
        return False
    axis, like = split.args[2] if len(split.args) > 2 else split.kwargs.get("dim", 0), example(value)
    return type(axis) is int and (axis == 1 or (like is not None and axis == 1 - like.ndim))


def _take_whole(node: fx.Node, split: Any) -> None:
    """Give the `cat` the input of `split` in place of its pieces, if it has them all in order."""
    parts, whole, pieces = parts_along_channels(node), split.args[0], list(split.users)
    if not all(map(_is_piece, pieces)):
        return
    pieces.sort(key=lambda piece: piece.args[1])
    sizes = split.args[1] if len(split.args) > 1 else None
    is_listed = isinstance(sizes, (tuple, list)) and not nodes_in(sizes)
    widths = tuple(sizes) if is_listed else tuple(map(_width, pieces) if example(whole) is not None else ())  # type: ignore[arg-type]
    is_whole = all(widths) and (is_listed or sum(widths) == _width(whole))
    starts = [place for place in range(len(parts)) if parts[place : place + len(pieces)] == pieces]
    if not (is_whole and starts and [piece.args[1] for piece in pieces] == list(range(len(widths)))):
        return
    owns_gradient = is_convolution_of(only_user(node), node)  # whose dgrad makes a gradient that nothing else holds
    become(split, split_and_whole, whole, widths, owns_gradient)
    again = with_example(call_after(split, operator.getitem, split, len(widths)), whole)
    parts[starts[0] : starts[0] + len(pieces)] = [again]
    become(node, cat, parts, 1)
    for piece in [piece for piece in pieces if not piece.users]:
        node.graph.erase_node(piece)


def _maker(part: fx.Node) -> fx.Node:
    """Return the call that computes a part."""
    split: Any = part.args[0] if part.target is operator.getitem else None
    is_whole = getattr(split, "target", None) is split_and_whole and part.args[1] == len(split.args[1])
    return _maker(split.args[0]) if is_whole else part


def _is_only_joined(value: fx.Node) -> bool:
    return [user.target for user in value.users if name_of(user) not in SIZE_READS] == [cat]


def read_before_restoring(graph: fx.Graph) -> None:
    """Let convolutions read the channels-last original of a value that gets PyTorch's layout back for other users."""
    effects = Effects(graph)
    for copy in graph.find_nodes(op="call_function", target=restore_layout):
        original: Any = copy.args[0]
        for value in (copy, *(user for user in copy.users if user.target is with_gradient_layout)):
            convs = [
                user for user in value.users if user.kwargs.get("channels_last") and is_convolution_of(user, value)
            ]
            if convs and not effects.is_written(value):
                again = with_example(call_before(min(convs), as_original, value, original), example(copy))
                for conv in convs:
                    conv.replace_input_with(value, again)


def assign_slices(graph: fx.Graph) -> None:
    """Note a `slot` on each `cat` that can do without a copy, and on the calls that will write its parts.

    A block, norm or chain whose result would only be copied to channels-first gets such a buffer for itself.
    """
    effects = Effects(graph)
    is_sealed, region = _sealing(graph, effects), mode_regions(graph)

    def slots_in(node: fx.Node, root: fx.Node, start: int, taken: set[fx.Node]) -> Iterator[tuple[fx.Node, Ints]]:
        """Yield each value that can lie in the buffer of `root` as part of this `cat`, and its bounds."""
        parts = parts_along_channels(node)
        bounds = tuple(itertools.accumulate(map(_width, parts), initial=start))
        found, copied = list[tuple[fx.Node, Ints]](), list[tuple[int, int]]()
        for value, span in zip(map(_maker, parts), itertools.pairwise(bounds), strict=True):
            is_aligned = not any(bound % _ALIGNED for bound in (*span, _width(root)))
            may_share = _is_only_joined(value) or (is_aligned and is_sealed(root) and _takes_gaps(value))
            is_free = value not in taken and "slot" not in value.meta and region[value] == region[root]
            is_free = is_free and not isinstance(getattr(block_of(value), "product", None), LinearLayer)
            is_placed = may_share and is_free and is_ours(value) and is_fresh(value) and is_sealed(value)
            if is_placed and (value.target is not cat or _has_known_parts(value)):
                taken.add(value)
                found += slots_in(value, root, span[0], taken) if value.target is cat else [(value, span)]
            else:
                copied.append(span)
        runs = len({end for _, end in copied} - {first for first, _ in copied})
        yield from found if _repays(node, sum(end - first for first, end in copied), runs - 1) else ()
        yield node, bounds

    for root in reversed(graph.nodes):
        user: Any = only_user(root)
        is_restored = getattr(user, "target", None) is restore_layout and list(user.args[1]) == sorted(user.args[1])
        if is_restored and _width(root) and _stores_in_any_layout(root):
            root.meta["slot"] = _Slot(root, Buffer(_width(root), channels_first=True), (0, _width(root)))
        if "slot" in root.meta or not _has_known_parts(root):
            continue
        slots = dict(slots_in(root, root, 0, set()))
        buffer = Buffer(
            slots[root][-1], is_restored and all(_is_only_joined(each) for each in slots if each is not root)
        )
        for value, bounds in slots.items() if len(slots) > 1 else ():
            value.meta["slot"] = _Slot(root, buffer, bounds, not (is_sealed(root) or _keeps_no_result(value)))


def _stores_in_any_layout(node: fx.Node) -> bool:
    """Whether its kernel is as quick if its result has another layout than its input. One with a window is not."""
    found = block_of(node)
    if found:
        return found.product is None or (isinstance(found.product, ConvLayer) and found.product.groups == 1)
    return is_chain(node) or node.target in (group_norm, instance_norm_in_layout)


def _repays(node: fx.Node, copied: int, launches: int) -> bool:
    """Whether copying only so many channels of a `cat` saves more time than these further launches take."""
    like = example(node)
    shape = (0,) if like is None else size_hints(like.shape)
    saved = 2 * math.prod(shape) * getattr(like, "itemsize", 0) * (1 - copied / _width(node))
    return saved >= launches * LAUNCH_BYTES


def _has_known_parts(node: fx.Node) -> bool:
    """Whether they fill one buffer. With several dtypes, it would only lie beside the copy that promotes them."""
    parts = parts_along_channels(node)
    widths, dtypes = list(map(_width, parts)), {like.dtype for like in map(example, parts) if like is not None}
    return bool(widths) and all(widths) and sum(widths) == _width(node) and len(dtypes) <= 1


def _keeps_no_result(node: fx.Node) -> bool:
    found = conv_block_of(node)
    return not found.has_tail if found else node.target is interpolate_add


def write_into_slices(graph: fx.Graph) -> None:
    """Give each call that has a `slot` its buffer, as the call before it left that."""
    buffers: dict[fx.Node, Any] = {}
    for node in [node for node in graph.nodes if "slot" in node.meta]:
        root, buffer, bounds, untracked = node.meta.pop("slot")
        into = buffers.get(root, buffer)
        node.meta["writes"] = written_by(node)
        if parts := parts_along_channels(node):
            become(node, joined, parts, into=into, bounds=bounds, any_layout=node.meta.get("any_layout", False))
            node.meta["steps"] = ["cat in place"]
        else:
            become(node, placed(node.target), *node.args, **node.kwargs, into=into, span=bounds, untracked=untracked)
        _, buffers[root] = as_pair(node)
        if node is root:  # nothing is written after it
            graph.erase_node(buffers[root])
