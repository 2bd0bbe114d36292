"""Each fused call of a model as a small model of its own, made of the layers that the call replaces.

A fused node keeps the name of its last member, and the pass erases the others. So the layers of a fused call are found
in the graph from before the pass: they are that node, and the erased nodes that lead to it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from tritonops._torch import pytree
from tritonops.autograd.common.exporting import as_if_exporting
from tritonops.autograd.joins import joined
from tritonops.bench.cases import CHANNELS_LAST
from tritonops.bench.contenders import Subject, current_casts, in_layout, is_imported
from tritonops.fusion.fallback import options_in
from tritonops.fusion.graph.nodes import is_ours, name_of, steps
from tritonops.fusion.partition import FusedGraph, observers
from tritonops.fusion.passes.layout import VIEWS
from tritonops.onnx_import.module import program_call
from tritonops.runtime.operands import tensors_in


class Block(NamedTuple):
    subject: Subject
    steps: str
    places: list[str]  # the module or the ONNX node of each block that is equal to it


class _Region(NamedTuple):
    members: list[fx.Node]  # in order, so the fused node is last
    sources: list[fx.Node]
    steps: str


def _is_input(node: fx.Node) -> bool:
    """Whether the graph is given this value. An imported model's weights come in a list."""
    is_item = name_of(node) == "getitem" and node.all_input_nodes[0].op == "placeholder"
    return node.op in ("placeholder", "get_attr") or (is_item and type(node.args[1]) is int)


def _regions(unfused: fx.Graph, fused: fx.Graph) -> Iterator[_Region]:
    kept, order = {node.name: node for node in fused.nodes}, {node: place for place, node in enumerate(unfused.nodes)}
    ends = {node for node in unfused.nodes if node.name in kept or _is_input(node)}
    ends |= set(unfused.output_node().all_input_nodes)
    for last in unfused.nodes:
        if last not in ends or _is_input(last) or last.op == "output" or _is_checkpoint(last):
            continue
        found, waiting = {last}, [last]
        while waiting:
            erased = set(waiting.pop().all_input_nodes) - ends - found
            found, waiting = found | erased, [*waiting, *erased]
        members, call = sorted(found, key=order.__getitem__), kept.get(last.name)
        work = [node for node in members if name_of(node) not in (*VIEWS, "getitem", "reshape", "view")]
        is_fused = call is not None and is_ours(call)
        is_in_place = call is not None and call.target is joined  # a `cat` that would be a copy only when alone
        if work and (is_fused or len(work) > 1) and not is_in_place:
            names = steps(call) if call and is_fused else [name for node in work for name in steps(node)]
            sources = dict.fromkeys(each for node in members for each in node.all_input_nodes if each not in found)
            yield _Region(members, list(sources), " + ".join(names))


def _is_checkpoint(node: fx.Node) -> bool:
    """Its body is a graph of its own, and has blocks of its own."""
    return "body" in node.meta


def _place(region: _Region) -> str:
    """Name a region by its first layer with weights."""
    weighted = [node for node in region.members if any(map(_is_input, node.all_input_nodes[1:]))]
    meta = (weighted or region.members[-1:])[0].meta
    return re.sub(r"^'(.*)' \(\w+\)$", r"\1", meta.get("onnx_node", "")) or meta.get("module", "")


class _Walker(fx.Interpreter):
    """Runs a graph from before the pass, and makes a block of each region from the values that it meets."""

    def __init__(self, finder: _Finder, root: nn.Module, graph: fx.Graph, fused: fx.Graph, weights: set[int]) -> None:
        super().__init__(root, graph=graph)
        self.extra_traceback, self._finder, self._weights = False, finder, weights
        self._regions = {region.members[-1]: region for region in _regions(graph, fused)}
        self._values: dict[fx.Node, dict[fx.Node, Any]] = {last: {} for last in self._regions}
        self._readers: dict[fx.Node, list[fx.Node]] = {}
        for last, region in self._regions.items():
            for source in region.sources:
                self._readers.setdefault(source, []).append(last)
        self.found: list[tuple[Hashable, str]] = []

    def run_node(self, node: fx.Node) -> Any:
        if _is_checkpoint(node):
            body, *args = self.fetch_args_kwargs_from_env(node)[0]
            value = fx.Interpreter(body, graph=body.meta["unfused"]).run(*args)
        else:
            value = super().run_node(node)
        for last in self._readers.get(node, ()):
            self._values[last][node] = value
        if region := self._regions.get(node):
            self._note(region, self._values.pop(node), any(each.requires_grad for each in tensors_in(value)))
        return value

    def _note(self, region: _Region, values: dict[fx.Node, Any], backward: bool) -> None:
        def form(value: Any) -> Any:
            return (value.shape, value.stride(), value.dtype, value.requires_grad) if torch.is_tensor(value) else value

        def numbered(node: fx.Node) -> Any:
            return (*region.sources, *region.members).index(node), fx.Node

        calls = [
            (type(self.fetch_attr(str(node.target))) if node.op == "call_module" else node.target,
             fx.node.map_arg((node.args, node.kwargs), numbered))
            for node in region.members
        ]  # fmt: skip
        key = repr((calls, pytree.tree_map(form, [values[each] for each in region.sources]), current_casts(), backward))
        self.found.append((key, _place(region)))
        if key not in self._finder.blocks:
            self._finder.blocks[key] = Block(self._subject(region, values, backward), region.steps, [])

    def _subject(self, region: _Region, values: dict[fx.Node, Any], backward: bool) -> Subject:
        """Its tensors wait on the CPU, so that the blocks do not fill the GPU's memory."""

        def parked(tensor: Tensor) -> Tensor:
            return tensor.detach().to("cpu" if tensor.ndim else tensor.device).requires_grad_(tensor.requires_grad)

        graph, copies, args = fx.Graph(), dict[fx.Node, fx.Node](), list[Any]()
        held: dict[str, Any] = {}
        for source in sorted(region.sources, key=lambda node: id(values[node]) in self._weights):
            if id(value := values[source]) in self._weights:
                held[source.name] = nn.Parameter(parked(value)) if value.requires_grad else parked(value)
                copies[source] = graph.get_attr(source.name)
            else:
                copies[source] = graph.placeholder(f"input_{len(args)}")
                args.append(pytree.tree_map_only(Tensor, parked, value))
        for node in region.members:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
            held |= {str(node.target): self.fetch_attr(str(node.target))} if node.op == "call_module" else {}
        graph.output(copies[region.members[-1]])
        model = fx.GraphModule(held, graph)
        model.training = backward
        changes: Any = {"args": tuple(args), "kwargs": {}, "casts": current_casts(), "cotangents": []}
        return dataclasses.replace(self._finder.subject, model=model, backward=backward, **changes)


class _Finder:
    """Is shown each fused graph of a model before it runs."""

    def __init__(self, subject: Subject) -> None:
        freeze = any(options.freeze for options in options_in(subject.model))
        self.subject, self.blocks = dataclasses.replace(subject, freeze=freeze, is_parked=True), dict[Hashable, Block]()
        self.contender = subject.ours()
        self._programs: dict[nn.Module, Any] = {}  # of imported models: without fusion, by the fused one
        for module in self.contender.model.modules():
            if is_imported(module):
                self._programs[program_call(module).program] = program_call(module._with_fusion(False)).program  # type: ignore[arg-type, operator]

    def __call__(self, fused: FusedGraph, args: tuple[Any, ...]) -> None:
        root = self._programs.get(fused.module, fused.module)
        graph = fused.module.meta.get("unfused") if root is fused.module else root.graph
        if graph is None:
            return
        try:
            found = self._walk(root, graph, fused, args, CHANNELS_LAST)
        except RuntimeError:  # a `view` that needs the model's own layout
            found = self._walk(root, graph, fused, args, "")
        for key, place in found:
            self.blocks[key].places.append(place)

    def _walk(self, root: nn.Module, graph: fx.Graph, fused: FusedGraph, args: Any, layout: str) -> list[Any]:
        model = self.contender.model
        state, weights = (
            {id(tensor) for tensor in (*model.parameters(), *model.buffers())},
            set(map(id, root.buffers())),
        )

        def copied(tensor: Tensor) -> Tensor:
            copy = in_layout(tensor.detach(), layout).requires_grad_(tensor.requires_grad).clone()
            weights.update([id(copy)] * (id(tensor) in state))
            return copy

        args = pytree.tree_map_only(Tensor, copied, args)
        walker = _Walker(self, root, graph, fused.module.graph, weights)
        # No backward follows, so nothing is saved for one.
        with as_if_exporting(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
            walker.run(*args)
        return walker.found


def blocks_of(subject: Subject) -> list[Block]:
    """Run a forward of a fused copy of the model, and return its distinct blocks."""
    finder = _Finder(subject)
    contender = finder.contender
    with contextlib.ExitStack() as stack:
        stack.enter_context(contender.settings())
        stack.enter_context(as_if_exporting(only_when_traced=True))  # Our own layers must reach the graph as PyTorch's.
        observers.append(finder)
        stack.callback(observers.remove, finder)
        contender.run_forward()
    return [block for block in finder.blocks.values() if block.places]
