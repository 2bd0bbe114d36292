"""Cuts a fused graph into stages, each of which is recorded once and then replayed, and runs it."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx, nn

from tritonops import _torch
from tritonops._torch import pytree
from tritonops.autograd.blocks import block
from tritonops.autograd.blocks.norms import group_norm_block
from tritonops.autograd.blocks.squeeze_excite import excite_map, squeeze_map
from tritonops.autograd.randomness import dropout
from tritonops.fusion.graph.effects import Effects, is_fresh, is_in_place, is_unknown
from tritonops.fusion.graph.layouts import GRADIENT_HOOKS, restore_layout
from tritonops.fusion.graph.nodes import (
    COMPOSITES,
    ELEMENTWISE,
    REDUCTIONS,
    SIZE_READS,
    example,
    is_ours,
    is_tensor,
    name_of,
)
from tritonops.fusion.passes.backward import results_reached
from tritonops.fusion.passes.layout import VIEWS
from tritonops.fusion.passes.replacements import attention
from tritonops.kernels.racing import Racer, racer_for
from tritonops.replay.freezing import Options
from tritonops.replay.merging import may_merge
from tritonops.replay.recording import compile_ahead, compiles
from tritonops.replay.stage import Stage
from tritonops.replay.template import on_this_thread
from tritonops.replay.trace import Trace
from tritonops.runtime import modes, target_for
from tritonops.runtime.choosing import choosing_by, thread
from tritonops.runtime.operands import tensors_in
from tritonops.runtime.routes import is_plain_call

_OF_PYTORCH = ELEMENTWISE | REDUCTIONS | COMPOSITES | SIZE_READS | VIEWS | {"view", "view_as", "contiguous"}
_OF_PYTORCH |= {"clone", "stack", "pad", "interpolate", "pixel_shuffle", "pixel_unshuffle", "flip", "roll"}
_OF_PYTORCH |= {"_weight_norm"}
_OF_SIZES = (torch.Size, torch.sym_int, torch.sym_float, torch.sym_max, torch.sym_min)
_RANDOM_OR_OPAQUE = (dropout, attention)
_HARMLESS = ELEMENTWISE | {"dropout", "randint", "bernoulli", "empty", "new_empty"}
# Gradients are ready when their stage's backward ends, and DistributedDataParallel sends them while the next one runs.
_FEWEST_STAGES, _MOST_STAGE_BYTES = 4, 32 * 2**20

# While `explain` looks, it is shown each graph and its arguments before the call.
observers: list[Callable[[FusedGraph, tuple[Any, ...]], None]] = []


class FusedGraph:
    """Runs a fused graph in stages. Calling it gives what `module.forward` does."""

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self.module, self.options = module, options
        self.parts: list[fx.GraphModule] = []  # the graphs that it has been cut into
        self.stage_of: dict[fx.Node, Stage] = {}  # of the latest cut
        self._staged: dict[bool, Callable[..., Any]] = {}  # with gradients, and without
        self._compiled: set[tuple[bool, Racer | None]] = set()

    def __call__(self, *args: Any) -> Any:
        if observers:
            observers[-1](self, args)
        return self.run(*args)

    def run(self, *args: Any) -> Any:
        if not modes.modes and not torch.cuda.is_initialized():
            return self.module.forward(*args)
        training, racer = torch.is_grad_enabled(), racer_for(self.options.tune)
        if (training, racer) not in self._compiled:
            self._compiled.add((training, racer))
            with choosing_by(racer._replace(only_lists=True) if racer else thread.chooser):
                self._compile_whole_step(args)
        if (staged := self._staged.get(training)) is None:
            staged = self._staged[training] = self._cut(training)
        if racer is None:
            return staged(*args)
        with choosing_by(racer):
            return staged(*args)

    def _compile_whole_step(self, args: tuple[Any, ...]) -> None:
        """Compile the kernels of all stages and of their trials at once, since one long list keeps more cores busy."""
        tensors = tensors_in(args)
        first = next((tensor for tensor in tensors if tensor.is_cuda), tensors[0] if tensors else None)
        if first is None or not is_plain_call(tuple(tensors)) or not compiles(target_for(first)):
            return
        is_checkpointed = _torch.saved_tensor_hooks()
        if is_checkpointed or not all(map(_is_harmless, self.module.graph.nodes)):
            return
        trace = Trace()
        args = pytree.tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), args)
        with contextlib.suppress(Exception), torch.random.fork_rng([first.device] * first.is_cuda), trace:
            results = [result for result in tensors_in(self.module.forward(*args)) if result.requires_grad]
            leaves = [tensor for tensor in tensors_in(args) if tensor.requires_grad]
            with on_this_thread():
                torch.autograd.grad(results, leaves, list(map(torch.empty_like, results)), allow_unused=True)
        compile_ahead(target_for(first), lambda: [each for each in trace.launches if not may_merge(*each)])

    def _cut(self, training: bool) -> Callable[..., Any]:
        nodes = list(self.module.graph.nodes)
        weights = {node for node in nodes if _is_weight(node, self.module)}
        inputs = [node for node in nodes if node.op == "placeholder" or node in weights]
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in inputs:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        for group in _groups(self.module.graph, set(inputs), weights, training, self.options.cuda_graphs):
            if isinstance(group, fx.Node):
                copies[group] = graph.node_copy(group, copies.__getitem__)
                continue
            members = set(group)
            sources = list(dict.fromkeys(s for node in group for s in node.all_input_nodes if s not in members))
            held, others = [s for s in sources if s in weights], [s for s in sources if s not in weights]
            results = [node for node in group if not members.issuperset(node.users)]
            stage = Stage(self._function(_subgraph(held + others, group, results)), self.options)
            self.stage_of |= dict.fromkeys(group, stage)
            operands: Any = tuple(copies[node] for node in held), *(copies[node] for node in others)
            call = graph.call_function(_calling(stage), operands)
            copies |= {node: graph.call_function(operator.getitem, (call, i)) for i, node in enumerate(results)}
        return self._function(graph)

    def _function(self, graph: fx.Graph) -> Callable[..., Any]:
        """Turn a graph into a function. Its `self` is the whole graph's module, whose constants follow `.to()`."""
        part = fx.GraphModule(nn.Module(), fx.Graph())
        part.graph = graph
        self.parts.append(part)
        return functools.partial(type(part).forward, self.module)


def _calling(stage: Stage) -> Callable[..., Any]:
    def replay(*operands: Any) -> Any:  # fx can name only functions
        return stage(*operands)

    return replay


def _is_harmless(node: fx.Node) -> bool:
    """Whether this node is safe to run on uninitialized data. Others may write unannounced, or assert on the device."""
    return not node.op.startswith("call") or _is_replayable(node) or name_of(node) in _HARMLESS


def _is_weight(node: fx.Node, module: nn.Module) -> bool:
    """Whether this node is a tensor that the model holds."""
    if node.op == "get_attr":
        return isinstance(operator.attrgetter(str(node.target))(module), torch.Tensor)
    if node.op == "placeholder":
        is_static = "_dynamo_static_input_type" in node.meta.get("tensor_dict", ())
        return is_static or isinstance(example(node), nn.Parameter)
    is_listed = _is_item(node) and node.all_input_nodes[0].op == "placeholder"  # an imported model's come in a list
    return is_listed and is_tensor(node) and bool(node.meta.get("own_memory"))


def _is_replayable(node: fx.Node) -> bool:
    """Whether its launches follow from the forms of its operands, and running it on rubbish can do no harm."""
    if node.op == "get_attr" or node.meta.get("replayable"):
        return True
    if node.op not in ("call_function", "call_method") or is_unknown(node) or is_in_place(node) or "out" in node.kwargs:
        return False
    if is_ours(node) or getattr(node.target, "namespace", "") == "tritonops":
        return node.target not in _RANDOM_OR_OPAQUE and "checkpointed" not in node.meta
    tensors = [like for like in map(example, (node, *node.all_input_nodes)) if like is not None]
    is_python = getattr(node.target, "__module__", None) in ("_operator", "math") or node.target in _OF_SIZES
    is_size = is_python and not is_tensor(node) and not any(map(is_tensor, node.all_input_nodes))
    is_float = all(like.is_floating_point() or like.dtype == torch.bool for like in tensors)
    return is_size or name_of(node) in SIZE_READS or (name_of(node) in _OF_PYTORCH and is_float)


def _members(graph: fx.Graph, inputs: set[fx.Node]) -> set[fx.Node]:
    """Find the nodes that go into stages. Autograd does not know a stage's result as a view, so no write may follow."""
    effects, members = Effects(graph), set()
    leaves_graph: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        is_view = node.op != "get_attr" and is_tensor(node) and not _is_new(node)
        if node.op == "output" or (is_view and not leaves_graph.isdisjoint(node.users)):
            leaves_graph.add(node)
        elif node not in inputs and _is_replayable(node) and not (is_view and effects.is_written(node)):
            members.add(node)
    return members


def _is_new(node: Any) -> bool:
    """Whether its result is no view of a tensor that others know."""
    if node.target is restore_layout:  # which alone reads its input
        return _is_new(node.args[0])
    return is_fresh(node) or _is_block_or_its_result(node)


def _is_block_or_its_result(node: Any) -> bool:
    """Whether it is a block or a step of a `cat`, or an item of the tuple that one returns."""
    is_block = node.target in (block, group_norm_block, squeeze_map, excite_map)
    return is_block or "into" in node.kwargs or (_is_item(node) and _is_block_or_its_result(node.args[0]))


def _groups(graph: fx.Graph, inputs: set[fx.Node], weights: set[fx.Node], training: bool, copies: bool) -> list[Any]:
    """List in order the nodes that run as they are, and a list of nodes for each stage.

    All of a stage leads to the same results of the graph, so that a backward needs either all of it or none.
    Where a stage `copies` its inputs and results, as a CUDA graph does, the buffer of a `cat` stays within one.
    """
    members, reached = _members(graph, inputs), results_reached(graph) if training else {}
    returned_weights = _returned_weights(graph, weights) & members if training else set()
    limit = min(_bytes(weights) // _FEWEST_STAGES, _MOST_STAGE_BYTES)
    groups: list[Any] = []
    apart: set[fx.Node] = set()
    writers: set[fx.Node] = set()  # that are yet to get a buffer which is in use
    leads_to, size, previous = None, 0, None
    for node in [node for node in graph.nodes if node not in inputs]:
        writers.discard(node)
        is_writing = bool(writers) or isinstance(node.kwargs.get("into"), fx.Node)
        writers.update(user for user in node.users if user.kwargs.get("into") is node)
        if node in returned_weights or node not in members:
            if node in returned_weights or _is_drawn_apart(node, apart):
                apart.add(node)
                size += _bytes(weights.intersection(node.all_input_nodes))
            # No stage draws random numbers, so such a node may come before the open one, and need not end it.
            groups.insert(len(groups) - (node in apart and isinstance((groups or [node])[-1], list)), node)
            continue
        is_part = _is_item(node) and not isinstance(node.args[1], (tuple, slice)) and example(node.args[0]) is None
        own = reached[node] if training and is_tensor(node) and node.op != "get_attr" and not is_part else None
        is_full = training and size > limit and previous is not None and _is_block_or_its_result(previous)
        is_full = is_full and not _is_item(node) and not (copies and is_writing)
        is_another_head = None not in (own, leads_to) and own != leads_to
        if not groups or isinstance(groups[-1], fx.Node) or is_full or is_another_head:
            groups.append([])
            leads_to, size = None, 0
        groups[-1].append(node)
        leads_to, previous = leads_to if own is None else own, node
        size += _bytes(weights.intersection(node.all_input_nodes))
    is_kept = [isinstance(group, fx.Node) or any(map(_launches, group)) for group in groups]
    return [each for group, kept in zip(groups, is_kept, strict=True) for each in ([group] if kept else group)]


def _returned_weights(graph: fx.Graph, weights: set[fx.Node]) -> set[fx.Node]:
    """Find the results that are made of unchanged weights alone, as the hook of `weight_norm` leaves in each layer.

    Each leads to a result of its own, so in its place it would make a stage of every layer.
    """
    results = [node for node in graph.output_node().all_input_nodes if weights.issuperset(node.all_input_nodes)]
    effects = Effects(graph) if results else None
    return {node for node in results if effects and not any(map(effects.is_written, node.all_input_nodes))}


def _is_drawn_apart(node: fx.Node, earlier: set[fx.Node]) -> bool:
    """Whether it makes or fills a tensor from nothing but sizes, as drop path does its mask."""
    sources = [source for source in node.all_input_nodes if source.op != "placeholder" or is_tensor(source)]
    is_alone = all(source in earlier and len(source.users) == 1 for source in sources)
    return is_alone and node.op.startswith("call") and example(node) is not None and not is_unknown(node)


def _is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def _launches(node: fx.Node) -> bool:
    """Whether this node launches a kernel."""
    if node.target in GRADIENT_HOOKS:
        return False
    return is_ours(node) or (is_tensor(node) and (is_fresh(node) or name_of(node) in ("contiguous", "to")))


def _bytes(weights: Iterable[fx.Node]) -> int:
    tensors = [like for like in map(example, weights) if like is not None]
    return sum(like.numel() * like.itemsize for like in tensors if isinstance(like.numel(), int))


def _subgraph(sources: Sequence[fx.Node], nodes: Sequence[fx.Node], results: Sequence[fx.Node]) -> fx.Graph:
    graph = fx.Graph()
    copies = {source: graph.placeholder(source.name) for source in sources}
    for copy in copies.values():
        copy.target = copy.name
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in results))
    return graph
