"""Which values may share memory, and which calls write to it. This alone decides whether a call may move."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from tritonops import _torch
from tritonops.autograd.joins import split_and_whole
from tritonops.autograd.randomness import dropout
from tritonops.autograd.shapes import reshape
from tritonops.fusion.graph.layouts import GRADIENT_HOOKS, restore_layout
from tritonops.fusion.graph.nodes import (
    COMPOSITES,
    ELEMENTWISE,
    REDUCTIONS,
    SIZE_READS,
    argument,
    arguments,
    example,
    first_argument,
    is_augmented,
    is_ours,
    is_tensor,
    name_of,
    nodes_in,
    spelling,
    steps,
)

_CALLS = ("call_function", "call_method", "call_module")
_NEW_TENSOR = ELEMENTWISE | REDUCTIONS | COMPOSITES
_NEW_TENSOR |= {"clone", "pad", "interpolate", "stack", "max", "min", "rsub", "rdiv"}
_NEW_TENSOR |= {"pixel_shuffle", "pixel_unshuffle", "_weight_norm"}
_MAY_RETURN_THEIR_INPUT = (reshape, dropout, restore_layout, split_and_whole, *GRADIENT_HOOKS)
_WITH_STATISTICS = ("batch_norm", "native_batch_norm", "instance_norm", "shift_batch_norm")


def _schema(node: fx.Node) -> torch.FunctionSchema | None:
    target = node.target
    if isinstance(target, _torch.OpOverloadPacket) and len(target.overloads()) == 1:
        target = getattr(target, target.overloads()[0])
    return _torch.schema_of(target) if isinstance(target, _torch.OpOverload) else None


def is_unknown(node: fx.Node) -> bool:
    """Whether a call may do anything, such as write to its arguments, or switch autocast or gradients."""
    if node.op not in _CALLS or node.meta.get("pure") or _schema(node):
        return False
    if node.op == "call_method":  # it may be that of a stream, say
        return "example_value" in node.args[0].meta and not is_tensor(node.args[0])  # type: ignore[union-attr]
    return not spelling(node) or spelling(node).startswith("set_")


def mode_regions(graph: fx.Graph) -> dict[fx.Node, int]:
    """Give each node the number of its mode region. A region spans no unknown call, but may skip a `no_grad` block."""
    suspended: Any = None  # the region before a switch of gradients, and what that switch was given
    found, region = {}, 0
    for place, node in enumerate(graph.nodes):
        is_switch = node.target is _torch.set_grad_enabled
        if is_switch and suspended and suspended[1] != node.args:
            region, suspended = suspended[0], None
        elif is_unknown(node):
            region, suspended = place + 1, (region, node.args) if is_switch else None
        found[node] = region
    return found


def is_in_place(node: fx.Node) -> bool:
    """Whether it writes to its first argument, and returns that."""
    name = spelling(node)
    flagged = (name.endswith("_") and not name.endswith("__")) or is_augmented(node) or argument(node, "inplace")
    return bool(name and flagged and is_tensor(first_argument(node)))


def written_by(node: fx.Node) -> list[fx.Node]:
    if "writes" in node.meta:
        return node.meta["writes"]
    if node.op not in _CALLS:
        return []
    if is_unknown(node) or ((schema := _schema(node)) is not None and schema.is_mutable):
        return node.all_input_nodes
    name, named = name_of(node), arguments(node)
    if is_in_place(node) or name == "setitem" or name.startswith("_foreach"):
        return nodes_in(first_argument(node))
    if name in _WITH_STATISTICS and "running_mean" not in named:  # a built-in, whose arguments have no names
        return node.all_input_nodes[1:]
    if name in _WITH_STATISTICS and (named.get("training") or named.get("use_input_stats")):
        return nodes_in((named["running_mean"], named["running_var"]))
    norm = named.get("norm") if is_ours(node) else None  # of a block
    if norm and (isinstance(norm, fx.Node) or norm.training):
        return nodes_in(norm if isinstance(norm, fx.Node) else (norm.running_mean, norm.running_var, norm.batches))
    if name in ("embedding", "embedding_bag") and named.get("max_norm") is not None:
        return nodes_in(named["weight"])
    return nodes_in(named.get("out"))


def is_fresh(node: fx.Node) -> bool:
    """Whether its result shares memory with none of its arguments."""
    if is_in_place(node) or node.kwargs.get("out") is not None:
        return False
    if is_ours(node):
        return node.target not in _MAY_RETURN_THEIR_INPUT and not node.kwargs.get("return_input")
    if (schema := _schema(node)) is not None:
        return schema.name.startswith("tritonops::") and not schema.is_mutable
    return name_of(node) in _NEW_TENSOR or name_of(node) in SIZE_READS


class Effects:
    """Tracks which nodes of a graph share memory and write to it. It stays true while `absorb` merges nodes.

    It knows no node that is added later, so each step of the pass makes its own.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self._parents: dict[fx.Node, fx.Node] = {}
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        inputs = [node for node in graph.nodes if node.op == "placeholder" and not _has_own_memory(node)]
        self._join([node for node in inputs if is_tensor(node)])
        for node in graph.nodes:
            if node.op in _CALLS and not is_fresh(node) and not _has_own_memory(node):
                returns_first = is_in_place(node) or (is_ours(node) and node.kwargs.get("return_input"))
                shared = nodes_in(first_argument(node)) if returns_first else node.all_input_nodes
                self._join([node, *(source for source in shared if not _is_size(source))])
        self._writes = {node: {self.memory(target) for target in written_by(node)} for node in graph.nodes}
        self._last_write = {memory: self._places[node] for node, some in self._writes.items() for memory in some}
        # These lists are in the graph's order, so that `obstacle` need not walk past the nodes that cannot be one.
        self._unknown = list(filter(is_unknown, graph.nodes))
        self._writers: dict[fx.Node, list[fx.Node]] = {}
        self._writers_of_inputs: list[fx.Node] = []
        self._members: dict[fx.Node, list[fx.Node]] = {}
        for node, memories in self._writes.items():
            self._members.setdefault(self.memory(node), []).append(node)
            self._note_writes(node, memories)

    def _join(self, nodes: Sequence[fx.Node]) -> None:
        roots = dict.fromkeys(map(self.memory, nodes))
        if roots:
            oldest = min(roots, key=self._places.__getitem__)
            self._parents.update({root: oldest for root in roots if root is not oldest})

    def memory(self, node: fx.Node) -> fx.Node:
        """Return the one node that stands for all that may share memory with `node`."""
        root = node
        while root in self._parents:
            root = self._parents[root]
        if root is not node:
            self._parents[node] = root
        return root

    def is_written(self, value: fx.Node, after: fx.Node | None = None) -> bool:
        """Whether `value` is written later. Any write to an input counts, as a second call may precede backward."""
        memory = self.memory(value)
        since = -1 if after is None or memory.op == "placeholder" else self._places[after]
        return self._last_write.get(memory, -1) > since

    def may_keep(self, node: fx.Node) -> bool:
        """Whether a kernel in its place may keep its operands or its result for backward, as PyTorch's might not."""
        return not any(self.is_written(value, after=node) for value in (node, *node.all_input_nodes))

    def obstacle(self, node: fx.Node, anchor: fx.Node, among: Collection[fx.Node] = ()) -> str:
        """Say why `node` cannot run where the later `anchor` does, or return "". Those `among` move too."""
        reads, writes = {self.memory(value) for value in node.all_input_nodes}, self._writes.get(node, set())
        span = node, anchor, among
        writers = [self._writers.get(memory, []) for memory in reads]
        writers += [self._writers_of_inputs] if any(map(_is_input, reads)) else []
        readers = [user for memory in writes for value in self._members.get(memory, [memory]) for user in value.users]
        found = [
            *((each, ", which the pass does not know, comes") for each in _first(self._unknown, *span, is_unknown)),
            *((each, " writes to one of its inputs") for some in writers for each in _first(some, *span)),
            *((each, " reads its statistics") for each in _first(sorted(readers), *span)),
        ]
        if not found:
            return ""
        between, deed = min(found, key=lambda pair: pair[0])
        return f"{steps(between)[0]}{deed} in between"

    def _note_writes(self, node: fx.Node, memories: set[fx.Node]) -> None:
        lists = [self._writers.setdefault(memory, []) for memory in memories]
        for writers in lists + [self._writers_of_inputs] * any(map(_is_shared_input, memories)):
            bisect.insort(writers, node)

    def absorb(self, anchor: fx.Node, nodes: Sequence[fx.Node]) -> None:
        """Erase `nodes`, which are in order, now that `anchor` does their work."""
        anchor.meta["steps"] = [step for node in (*nodes, anchor) for step in steps(node)]
        anchor.meta.pop("reason", None)
        if nodes and "module" in nodes[0].meta:
            anchor.meta["module"] = nodes[0].meta["module"]
        if "onnx_node" in anchor.meta:  # an error may be that of any of them
            anchor.meta["onnx_node"] = " + ".join(dict.fromkeys(node.meta["onnx_node"] for node in (*nodes, anchor)))
        for node in reversed(nodes):
            moved = self._writes.pop(node, set()) - self._writes[anchor]
            self._writes[anchor] |= moved
            self._note_writes(anchor, moved)
            anchor.graph.erase_node(node)


def _first(
    nodes: Sequence[fx.Node], start: fx.Node, end: fx.Node, among: Collection[fx.Node], wanted: Any = bool
) -> list[fx.Node]:
    """Find the first `wanted` one of the sorted `nodes` between `start` and `end`, as a list."""
    for place in range(bisect.bisect_right(nodes, start), bisect.bisect_left(nodes, end)):
        if not nodes[place]._erased and nodes[place] not in among and wanted(nodes[place]):
            return [nodes[place]]
    return []


def _is_input(memory: fx.Node) -> bool:
    return memory.op == "placeholder"


def _is_shared_input(memory: fx.Node) -> bool:
    """Whether a write to another input may change this one. A caller may pass a view of a buffer or a parameter."""
    return _is_input(memory) and not memory.meta.get("own_memory")


def _has_own_memory(node: fx.Node) -> bool:
    return bool(node.meta.get("own_memory")) or isinstance(example(node), torch.nn.Parameter)


def _is_size(node: fx.Node) -> bool:
    if "example_value" in node.meta:
        return isinstance(node.meta["example_value"], (int, float, torch.SymInt, torch.SymFloat, torch.Size))
    return not is_tensor(node)
