"""Lets an interpolation write its result once, where an addition follows it."""

from __future__ import annotations

from torch import fx

from tritonops.autograd.interpolation import interpolate_add
from tritonops.fusion.graph.effects import Effects
from tritonops.fusion.graph.nodes import become, example, only_user, reads_once
from tritonops.fusion.passes.normal_form import addends_of


def fuse_interpolations(graph: fx.Graph) -> None:
    effects = Effects(graph)
    for node in graph.find_nodes(op="call_function", target=interpolate_add):
        user, (input, residual) = only_user(node), node.args
        if user is None or residual is not None or not reads_once(user, node):
            continue
        like, result = example(node), example(user)
        if like is None or result is None or like.dtype != result.dtype or effects.obstacle(node, user):
            continue
        if (addends := addends_of(user)) and example(other := addends[addends[0] is node]) is not None:
            become(user, interpolate_add, input, other, **node.kwargs)
            effects.absorb(user, [node])
