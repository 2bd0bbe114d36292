"""Which calls of a graph can be steps of one generated kernel."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from tritonops._torch import shares_memory
from tritonops.autograd.normalization import layer_norm
from tritonops.autograd.randomness import dropout
from tritonops.codegen.expression import DTYPES
from tritonops.codegen.schedule import LONGEST_TOTALLED_ROW
from tritonops.fusion.graph.effects import is_fresh
from tritonops.fusion.graph.nodes import (
    CASTS,
    COMPOSITES,
    ELEMENTWISE,
    REDUCTIONS,
    arguments,
    example,
    first_argument,
    is_number,
    is_tensor,
    name_of,
    nodes_in,
    spelling,
)
from tritonops.fusion.passes.replacements import suits_kernels

_DTYPES = tuple(DTYPES.values())
_REORDERINGS = frozenset({"permute", "transpose", "movedim", "t", "unsqueeze"})


def is_link(node: fx.Node) -> bool:
    return is_plain(node) or is_reduction(node) or _is_typed_link(node)


def is_plain(node: fx.Node) -> bool:
    """Whether it is an elementwise call, which any chain can take."""
    name = name_of(node)
    if name == "addcdiv" and len(node.args) > 3:  # an old signature, with the factor second
        return False
    is_complete = len(node.args) + len(node.kwargs) != (name == "where")
    return (name in ELEMENTWISE or name == "rdiv") and is_complete and is_fresh(node) and _has_fit_tensors(node)


def is_reduction(node: fx.Node) -> bool:
    return name_of(node) in REDUCTIONS and len(node.all_input_nodes) == 1 and is_fresh(node) and _has_fit_tensors(node)


def _has_fit_tensors(node: fx.Node) -> bool:
    direct = [arg for arg in (*node.args, *node.kwargs.values()) if isinstance(arg, fx.Node)]
    result, known = example(node), [example(source) for source in direct]
    if not is_tensor(node) or set(direct) != set(node.all_input_nodes):
        return False
    if not all(suits_kernels(tensor, _DTYPES) for tensor in (result, *known) if tensor is not None):
        return False
    # Integer division by zero raises in PyTorch, and the CPU's scalars are not worth a launch.
    return result is None or result.is_floating_point() or result.dtype == torch.bool


def _is_typed_link(node: fx.Node) -> bool:
    """Whether it is one of the links that go by the dtypes of their examples. An imported graph's may yet change."""
    if not node.op.startswith("call") or "onnx_node" in node.meta or not node.args:
        return False
    if any(example(each) is None for each in (node, first_argument(node), *node.all_input_nodes)):
        return False
    if is_reordering(node):
        return is_link(first_argument(node))  # a view of anything else is an operand
    if node.target is dropout:
        named = arguments(node)
        is_known = is_number(named["p"]) and 0 < named["p"] < 1 and named["training"] is True
        return is_known and not (named["inplace"] or named["generator"]) and _has_fit_tensors(node)
    if node.target is layer_norm:  # for longer rows, its own kernels take fewer passes
        shape = arguments(node)["normalized_shape"]
        return len(shape) == 1 and type(shape[0]) is int and shape[0] <= LONGEST_TOTALLED_ROW and _has_fit_tensors(node)
    return (is_cast(node) or (name_of(node) in COMPOSITES and is_fresh(node))) and _has_fit_tensors(node)


def is_reordering(node: fx.Node) -> bool:
    """Whether it is a view that only reorders axes or adds some."""
    if node.target is operator.getitem:
        key: Any = node.args[1]
        return all(
            each is None or each is ... or each == slice(None) for each in (key if isinstance(key, tuple) else [key])
        )
    return spelling(node) in _REORDERINGS and len(nodes_in((node.args, node.kwargs))) == 1


def is_cast(node: fx.Node) -> bool:
    """Whether it changes the dtype, and nothing else."""
    before, after = example(first_argument(node)), example(node)
    if node.op != "call_method" or node.target not in CASTS or before is None or after is None:
        return False
    return before.dtype != after.dtype and before.device == after.device and "memory_format" not in node.kwargs


def only_moves(node: fx.Node) -> bool:
    """Whether a link keeps nothing for its backward, and is not worth a kernel of the generator by itself."""
    return is_reordering(node) or is_cast(node) or node.target is dropout


def part_of(node: fx.Node) -> tuple[fx.Node, int, int, int] | None:
    """For one of the equal parts of a tensor, return that tensor, the dim, the part's place and the number of parts."""
    source, like = first_argument(node), example(node)
    if like is None or "onnx_node" in node.meta or not isinstance(source, fx.Node):
        return None
    is_piece = node.target is operator.getitem and spelling(source) in ("chunk", "split", "tensor_split")
    base = first_argument(source) if is_piece else source
    whole = example(base)
    if whole is None or not (node.target is operator.getitem or spelling(node) == "narrow") or whole.ndim != like.ndim:
        return None
    if not shares_memory(whole, like) or str(whole.stride()) != str(like.stride()):
        return None
    dims = [dim for dim in range(like.ndim) if str(like.shape[dim]) != str(whole.shape[dim])]
    if len(dims) != 1 or len(nodes_in((source if is_piece else node).args)) != 1:
        return None
    size, length = whole.shape[dims[0]], like.shape[dims[0]]
    if type(size) is not int or type(length) is not int or not length or size % length:
        return None
    offset, step = like.storage_offset() - whole.storage_offset(), whole.stride(dims[0]) * length
    places = [place for place in range(size // length) if str(offset) == str(place * step)]
    return (base, dims[0], places[0], size // length) if len(places) == 1 else None
