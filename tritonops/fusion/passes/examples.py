"""Reads the nodes' examples, and gives each the shape that its result has when it is made.

Dynamo notes one fake tensor for a value and for every write to it. After `squeeze_` or `transpose_`, that tensor shows
the earlier nodes with a later rank, shape and strides.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from tritonops import _torch
from tritonops._torch import pytree
from tritonops.fusion.graph.effects import is_unknown
from tritonops.fusion.graph.nodes import example, nodes_in, spelling
from tritonops.geometry import Ints
from tritonops.runtime.operands import tensors_in

Memories = set[StorageWeakRef]


def memories(*values: Any) -> Memories:
    """Return the storages of the examples of the nodes in `values`."""
    return memories_of([node.meta.get("example_value") for node in nodes_in(values)])


def memories_of(values: Any) -> Memories:
    return {StorageWeakRef(each.untyped_storage()) for each in tensors_in(values) if _torch.has_storage(each)}


def size_hints(sizes: tuple[int, ...]) -> Ints:
    """Return the sizes of this call, adding no guards. One that depends on values counts as 2."""
    return tuple(size if isinstance(size, int) else size.node.hint or 2 for size in sizes)


def surely_equal(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Compare sizes by their formulas, since `==` would make Dynamo guard on a symbolic one."""
    return str(list(left)) == str(list(right))


def all_are(sizes: Any, number: int) -> bool:
    """Whether a size, or each of several, is surely this number. A symbolic one never is."""
    return all(type(each) is int and each == number for each in per_axis(sizes, 1))


def per_axis(value: Any, rank: int) -> list[Any]:
    return list(value) if isinstance(value, (tuple, list)) else [value] * rank


def undo_later_reshapes(graph: fx.Graph) -> None:
    reshaped = {id(like): like for like in map(example, filter(_reshapes_in_place, graph.nodes)) if like is not None}
    for node in graph.nodes if reshaped else ():
        noted = node.meta.get("example_value")
        if node.op.startswith("call") and any(id(tensor) in reshaped for tensor in tensors_in(noted)):
            try:
                node.meta["example_value"] = _made_again(node, noted)
            except (KeyError, RuntimeError):  # the pass does without
                del node.meta["example_value"]


def _reshapes_in_place(node: fx.Node) -> bool:
    name = spelling(node)
    op: Any = getattr(torch.ops.aten, name, None) if name.endswith("_") and not name.endswith("__") else node.target
    overloads = [getattr(op, each) for each in op.overloads()] if hasattr(op, "overloads") else [op]
    return any(torch.Tag.inplace_view in getattr(overload, "tags", ()) for overload in overloads)


def _made_again(node: fx.Node, noted: Any) -> Any:
    """Run the call on stand-ins of its operands, and view `noted` in the shape of that result."""
    if is_unknown(node):
        raise RuntimeError("an unknown call may not be run")
    first: Any = tensors_in(noted)[0]

    def stand_in(tensor: Tensor) -> Tensor:
        """Return an empty tensor like it. Floats get one dtype, since the call may have been under another autocast."""
        dtype = first.dtype if tensor.is_floating_point() and first.is_floating_point() else tensor.dtype
        return tensor.new_empty_strided(tensor.shape, tensor.stride(), dtype=dtype)

    def viewed(old: Any, new: Any) -> Any:
        return old.as_strided(new.shape, new.stride()) if isinstance(old, Tensor) else old

    operands = fx.node.map_arg((node.args, node.kwargs), lambda source: source.meta["example_value"])
    with first.fake_mode, _torch.no_autocast():
        args, kwargs = pytree.tree_map_only(Tensor, stand_in, operands)
        function: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
        return pytree.tree_map(viewed, noted, function(*args, **kwargs))
