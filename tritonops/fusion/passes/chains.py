"""Makes one call of each chain of elementwise operations and reductions, for the generator to write its kernels."""

from __future__ import annotations

import collections
import heapq
import math
import operator
from typing import Any

import torch
from torch import Tensor, fx

from tritonops import _torch
from tritonops.autograd.blocks import ConvLayer
from tritonops.autograd.normalization import layer_norm
from tritonops.autograd.randomness import dropout, seeded_dropout
from tritonops.autograd.shapes import cat
from tritonops.codegen.activations import ACTIVATIONS
from tritonops.codegen.derivatives import FROM_THEIR_RESULT
from tritonops.codegen.expression import HALVES
from tritonops.fusion.graph.effects import Effects, is_unknown
from tritonops.fusion.graph.nodes import (
    COMPOSITES,
    VECTOR_PRODUCTS,
    arguments,
    become,
    call_after,
    example,
    first_argument,
    is_ours,
    name_of,
    nodes_in,
    only_user,
    spelling,
    steps,
    with_example,
)
from tritonops.fusion.passes.blocks import block_of
from tritonops.fusion.passes.chain_calls import Slot, Steps, kept
from tritonops.fusion.passes.examples import size_hints
from tritonops.fusion.passes.gating import glu_of
from tritonops.fusion.passes.links import is_cast, is_link, is_plain, is_reduction, is_reordering, only_moves, part_of
from tritonops.fusion.passes.precision import narrow_readers, note_narrow

# Bounds on one kernel, which keep it in registers.
_MOST_STEPS, _MOST_OPERANDS, _MOST_RESULTS = 32, 12, 3


def fuse_chains(graph: fx.Graph) -> None:
    """Replace each chain with one call. A value that anything else reads is one more result, or ends another chain."""
    effects = Effects(graph)
    places = {node: place for place, node in enumerate(graph.nodes)}
    links, untracked = set(), _without_gradients(graph)
    for node in filter(is_link, graph.nodes):
        if effects.may_keep(node) or (node in untracked and not effects.is_written(node)):
            links.add(node)
        elif not (only_moves(node) or node.target is layer_norm):
            node.meta["reason"] = "a tensor that the kernel would keep for backward may be written to later"
    # The caller may write to these before backward.
    exposed = set(map(effects.memory, (*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes)))
    for last in reversed(list(graph.nodes)):
        if last not in links or (is_reordering(last) and not _is_read_in_two_dtypes(last, links, effects)):
            continue
        for is_careful in (False, True):
            members = _gather(last, links, places, effects, exposed, is_careful)
            chain = members and _Chain(members, effects, exposed)
            if (
                chain
                and chain.is_worth_a_kernel
                and (chain.is_simple or chain.steps.suits_the_generator(chain.results))
            ):
                links.difference_update(chain.members)
                chain.replace()
                break


def _without_gradients(graph: fx.Graph) -> set[fx.Node]:
    """Find the nodes inside a `no_grad` block. A chain of those keeps nothing for backward."""
    found, is_inside = set(), False
    for node in graph.nodes:
        if is_unknown(node):
            is_inside = node.target is _torch.set_grad_enabled and node.args == (False,)
        elif is_inside:
            found.add(node)
    return found


def _is_read_in_two_dtypes(view: fx.Node, links: set[fx.Node], effects: Effects) -> bool:
    """Whether only some users of a link's view would round it, as a convolution does beside a skip connection."""
    source, users = first_argument(view), list(view.users)
    if source not in links or is_reordering(source) or not only_user(source) or effects.obstacle(source, view):
        return False
    return 0 < len(narrow_readers(view, users, effects)[1]) < len(users)


def _size(node: fx.Node) -> int:
    return math.prod(size_hints(getattr(example(node), "shape", ())))


def _gather(
    last: fx.Node, links: set[fx.Node], places: dict[fx.Node, int], effects: Effects, exposed: Any, is_careful: bool
) -> list[fx.Node]:
    """Return the chain that ends in `last`, in order. Later nodes are judged first, so all users of each have been.

    A careful one has nothing that the generator might refuse, but for `last` itself.
    """

    def may_be_a_result(node: fx.Node) -> bool:
        """Whether its other users can wait for `last`, and a backward that reaches either always reaches both."""
        like, others = example(node), node.users.keys() - members
        if like is None or "onnx_node" in node.meta or is_reordering(node) or _size(node) < _size(last):
            return False
        if effects.memory(node) in exposed or any(user.target is cat for user in (*others, *last.users)):
            return False
        is_alike = all(
            getattr(like, name) == getattr(example(last), name, None) for name in ("requires_grad", "device")
        )
        return is_alike and node.meta.get("results") == last.meta.get("results") and all(user > last for user in others)

    members, results = {last}, 1
    operands = set(last.all_input_nodes)
    waiting = [(-places[node], node) for node in operands] if is_plain(last) or not is_careful else []
    heapq.heapify(waiting)
    while waiting and len(members) < _MOST_STEPS:
        _, node = heapq.heappop(waiting)
        new, is_result = set(node.all_input_nodes) - operands, not members.issuperset(node.users)
        if node not in links or len(operands) + len(new) > _MOST_OPERANDS + 1:
            continue
        if is_careful and (is_result or not is_plain(node)):
            continue
        if is_result and not (results < _MOST_RESULTS and may_be_a_result(node)):
            continue
        if reason := effects.obstacle(node, last, members):
            node.meta["reason"] = f"not fused with {steps(last)[0]}: {reason}"
            continue
        members.add(node)
        results, operands = results + is_result, (operands | new) - {node}
        for source in new:
            heapq.heappush(waiting, (-places[source], source))
    ordered = sorted(members, key=places.__getitem__)
    for node in ordered:  # a view of an operand is an operand
        if is_reordering(node) and first_argument(node) not in members:
            members.remove(node)
    return [node for node in ordered if node in members]


class _Chain:
    """The steps for some nodes of a graph. Nothing changes in the graph until `replace`."""

    def __init__(self, members: list[fx.Node], effects: Effects, exposed: set[fx.Node]) -> None:
        self.members, self.last, self.effects = members, members[-1], effects
        self.steps, self.values = Steps(), dict[fx.Node, Slot]()
        self.views: set[fx.Node] = set()  # the parts whose place their whole takes, and the calls that cut them
        self.tails: list[fx.Node] = []  # the blocks that leave their bias and activation to the chain
        self.seeds: dict[fx.Node, fx.Node] = {}
        self._take_wholes()
        stored = [node for node in members[:-1] if not set(members).issuperset(node.users)]
        for node in members:
            value = self._step(node)
            self.values[node] = self.steps.add("", kept, [value]) if node in stored else value
        # For each result: the value, its users, and the dtype that it is rounded to for them, if any.
        self.readers: list[tuple[fx.Node, list[fx.Node], torch.dtype | None]] = []
        for node in (self.last, *stored):
            users = [user for user in node.users if user not in members]
            # A cast would keep its backward from working with the result alone.
            is_bound = name_of(node) in FROM_THEIR_RESULT and effects.memory(first_argument(node)) in exposed
            dtype, narrow = (None, []) if is_bound else narrow_readers(node, users, effects)
            if node in stored or len(narrow) < len(users) or not narrow:
                self.readers.append((node, [user for user in users if user not in narrow], None))
            self.readers += [(node, narrow, dtype)] if narrow else []
        self.results = [
            self.steps.cast(self.values[node], dtype) if dtype else self.values[node] for node, _, dtype in self.readers
        ]

    @property
    def is_worth_a_kernel(self) -> bool:
        work = [node for node in self.members if not is_reordering(node)]
        is_more = len(work) > 1 or any(dtype for _, _, dtype in self.readers) or self.tails
        # With its seed drawn apart, a dropout does not end a stage of replay.
        return bool(is_more or self.seeds) or not (is_ours(self.last) or is_cast(self.last))

    @property
    def is_simple(self) -> bool:
        """Whether there is nothing in it that a trial could find at fault."""
        return (
            len(self.results) == 1
            and not self.views
            and all(map(is_plain, self.members[:-1]))
            and (is_plain(self.last) or is_reduction(self.last))
        )

    def _take_wholes(self) -> None:
        """Read a tensor in place of its equal parts, so that their gradients are written straight into its own."""
        sources = dict.fromkeys(each for node in self.members for each in node.all_input_nodes)
        wholes = collections.defaultdict(list)
        for source in sources:
            if source not in self.members and set(self.members).issuperset(source.users) and (part := part_of(source)):
                wholes[part[0], part[1], part[3]].append((part[2], source))
        for (whole, dim, count), parts in wholes.items():
            views = {source for _, source in parts}
            cuts = {first_argument(source) for source in views} - {whole}
            is_whole = len(dict(parts)) == count and all(views >= cut.users.keys() for cut in cuts)
            # Parts that were cut under `no_grad` pass no gradient on.
            may_move = not any(self.effects.obstacle(view, self.last, self.members) for view in views | cuts)
            if is_whole and may_move and whole not in self.members:
                self.views |= views | cuts
                chunks = self.steps.add("chunk", torch.chunk, (self._value(whole), count, dim))
                self.values |= {source: self.steps.add("", operator.getitem, (chunks, i)) for i, source in parts}

    def _value(self, argument: Any) -> Any:
        if not isinstance(argument, fx.Node):  # Dynamo cannot pass on fx's own kind of list
            return list(argument) if isinstance(argument, list) else argument
        if argument not in self.values:
            self.values[argument] = self._with_tail(argument)
        return self.values[argument]

    def _with_tail(self, node: fx.Node) -> Slot:
        """Return an operand. In training, take over the bias and the activation of a product that nothing else reads.

        The chain's backward then does theirs on its way, and the product stores one tensor, not two.
        """
        value = self.steps.operand(node)
        if not (_has_movable_tail(node, self.effects) and self.views.union(self.members).issuperset(node.users)):
            return value
        found: Any = block_of(node)
        weight, bias, groups = found.product.weight, found.product.bias, getattr(found.product, "groups", 1)
        # A depthwise wgrad sums the gradient anyway, and beside other reductions that sum may take a pass of its own.
        reduces = any(is_reduction(each) or name_of(each) in COMPOSITES - {"glu", "rms_norm"} for each in self.members)
        if not (found.activation or (groups == 1 and not reduces)) or _size(node) < _size(self.last):
            return value
        self.tails.append(node)
        if bias:
            trailing = weight.meta["example_value"].ndim - 2 if isinstance(found.product, ConvLayer) else 0
            vector = self.steps.cast(self.steps.operand(bias), node.meta["example_value"].dtype)
            vector = self.steps.add("", operator.getitem, (vector, (slice(None), *[None] * trailing)))
            value = self.steps.add("add", torch.add, (value, vector))
        if activation := ACTIVATIONS.get(found.activation):
            parameters = [found.slope] * activation.parameters
            value = self.steps.add(activation.name, activation.function, (value, *parameters))
        return value

    def _step(self, node: fx.Node) -> Slot:
        name = name_of(node)
        dtype: Any = getattr(example(node), "dtype", None)
        if is_cast(node):
            return self.steps.cast(self._value(first_argument(node)), dtype)
        args = tuple(map(self._value, node.args))
        kwargs = {key: self._value(value) for key, value in node.kwargs.items() if key != "out"}
        if node.target is dropout:
            p, self.seeds[node] = arguments(node)["p"], _seed_for(node)
            return self.steps.add("", seeded_dropout, (args[0], self.steps.operand(self.seeds[node]), p, 1 / (1 - p)))
        if node.target is layer_norm:
            kwargs["out_dtype"] = dtype
        elif name in VECTOR_PRODUCTS:  # as autocast would, if it is on
            args = tuple(self.steps.cast(arg, dtype) for arg in args)
        elif name in COMPOSITES and dtype == torch.float32:  # likewise
            is_half = [getattr(example(arg), "dtype", None) in HALVES for arg in node.args]
            args = tuple(self.steps.cast(arg, dtype) if half else arg for arg, half in zip(args, is_half, strict=True))
        function = getattr(Tensor, spelling(node)) if node.op == "call_method" else node.target
        return self.steps.add(name, function, args, kwargs, may_autocast=is_plain(node) or is_reduction(node))

    def replace(self) -> None:
        last, graph = self.last, self.last.graph
        last.meta["own_layout"] = not self.is_simple
        taken = [step for node in self.tails for step in _drop_tail(node)]
        if [dtype for *_, dtype in self.readers] == [None] and not taken:
            last.meta["glu"] = glu_of(self.members)
        work = [name_of(node) for node in self.members if not (is_reordering(node) or is_cast(node))]
        name = "_".join(list(dict.fromkeys(taken + work))[:4]) or "to"
        seeds = {}
        for node, seed in self.seeds.items():
            with graph.inserting_before(node):
                seeds[seed] = graph.node_copy(seed)
        reason = last.meta.get("reason")
        examples: Any = [
            node.meta["example_value"].to(dtype) if dtype else example(node) for node, _, dtype in self.readers
        ]
        become(last, self.steps.function(name, self.results), *(seeds.get(each, each) for each in self.steps.operands))
        if examples[0] is not None:
            last.meta["example_value"] = tuple(examples) if len(examples) > 1 else examples[0]
        for place, (node, users, dtype) in enumerate(self.readers):
            result = last
            if len(self.readers) > 1:
                result = with_example(call_after(last, operator.getitem, last, place), examples[place])
            for user in users:
                user.replace_input_with(node, result)
            if dtype:
                note_narrow(result, dtype)
        self.effects.absorb(last, self.members[:-1])
        last.meta["steps"] = [*taken, *last.meta["steps"]]
        for view in sorted(self.views, reverse=True):
            graph.erase_node(view)
        if reason:
            last.meta["reason"] = reason


def _seed_for(node: fx.Node) -> fx.Node:
    """Return a call, in a graph of its own, that draws the seed of a dropout as that would."""
    like = node.meta["example_value"]
    seed = fx.Graph().call_function(
        torch.randint, (-(2**63), 2**63 - 1, ()), {"dtype": torch.int64, "device": like.device}
    )
    seed.meta |= {"example_value": like.new_empty((), dtype=torch.int64), "reason": None}
    return seed


def _has_movable_tail(node: fx.Node, effects: Effects) -> bool:
    """Whether it is a product in training, with a trained bias or one of PyTorch's activations, and nothing more."""
    found: Any = block_of(node)
    if not (found and found.product and getattr(example(node), "requires_grad", False)) or "onnx_node" in node.meta:
        return False
    bias, name = found.product.bias, found.activation
    if found.norm or found.residual is not None or not (bias or name):
        return False
    if name and not (isinstance(name, str) and ACTIVATIONS[name].aten_backward and not nodes_in(found.slope)):
        return False
    vector = example(bias)
    return not bias or (isinstance(vector, torch.nn.Parameter) and vector.ndim == 1 and not effects.is_written(bias))


def _drop_tail(node: fx.Node) -> list[str]:
    """Leave a block its product alone, without a bias. Returns the name of the activation that it had, if any."""
    found: Any = block_of(node)
    node.args = tuple(found._replace(product=found.product._replace(bias=None), activation=None))
    node.meta["steps"] = steps(node)[: -1 if found.activation else None]
    return [found.activation] * bool(found.activation)


def is_chain(node: fx.Node) -> bool:
    return hasattr(node.target, "refusals")
