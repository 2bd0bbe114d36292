"""Dynamo traces through our functions down to their custom ops. This turns those back into the functions."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from tritonops.autograd import activations, batch_normalization, convolution, elementwise, matmuls, shapes
from tritonops.fusion.graph.nodes import become, example, name_of
from tritonops.geometry import Window

_ops = torch.ops.tritonops
_ELEMENTWISE = {
    **{name: getattr(activations, name) for name in ("relu", "relu6", "leaky_relu", "silu", "gelu")},
    **{name: getattr(activations, name) for name in ("hardswish", "sigmoid", "tanh")},
    **{name: getattr(elementwise, name) for name in ("add", "sub", "mul", "div")},
}


def lift_own_ops(graph: fx.Graph) -> None:
    """From last to first, so that a batch norm lets go of a product's statistics before the product is met."""
    for node in reversed(graph.nodes):
        if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "tritonops" and not node.kwargs:
            named = dict(zip((entry.name for entry in node.target._schema.arguments), node.args, strict=False))
            name = node.target.overloadpacket.__name__
            if name in _ELEMENTWISE:
                _lift_elementwise(node, name, named)
            elif name == "cat":
                _replace(node, node, shapes.cat, named["tensors"], named["dim"])
            elif name == "batch_norm":
                _lift_batch_norm(node, named)
            elif name in ("convolution", "matmul") and (result := _results(node)).keys() == {0}:
                (_lift_convolution if name == "convolution" else _lift_matmul)(node, result[0], named)


def _results(node: fx.Node) -> dict[Any, fx.Node]:
    """The nodes that take each of its results out of its tuple. Those that nothing reads are erased."""
    for user in list(node.users):
        if user.target is operator.getitem and not user.users:
            node.graph.erase_node(user)
    found = {user.args[1] if user.target is operator.getitem else None: user for user in node.users}
    return found if len(found) == len(node.users) else {}


def _replace(node: fx.Node, result: fx.Node, function: Any, *args: Any, **kwargs: Any) -> None:
    become(node, function, *args, **kwargs)
    node.meta["steps"] = [function.__name__]
    if result is not node:
        node.meta["example_value"] = result.meta.get("example_value")
        result.replace_all_uses_with(node)
        node.graph.erase_node(result)


def _lift_elementwise(node: fx.Node, name: str, named: dict[str, Any]) -> None:
    numbers = iter(named.pop("numbers", None) or ())
    operands = [next(numbers) if operand is None else operand for operand in named.values()]
    options = {"negative_slope" if name == "leaky_relu" else "alpha": number for number in numbers}
    _replace(node, node, _ELEMENTWISE[name], *operands, **options)


def _epilogue(named: dict[str, Any]) -> dict[str, Any]:
    return {key: named[key] for key in ("residual", "alpha", "beta", "activation")} | {"negative_slope": named["slope"]}


def _lift_convolution(node: fx.Node, result: fx.Node, named: dict[str, Any]) -> None:
    x, weight = example(named["input"]), example(named["weight"])
    if x is None or weight is None:
        return
    sizes, wanted, before = x.shape[2:], named["sizes"], tuple(named["before"])
    if not all(type(size) is int for size in (*sizes, *wanted, *before, *weight.shape)):
        return
    # The op knows the result's sizes, and the function the padding that leads to them.
    window = Window(tuple(weight.shape[2:]), named["stride"], named["dilation"], before, (0,) * len(before))
    options = {key: named[key] for key in ("stride", "dilation", "groups")} | _epilogue(named)
    if named["transposed"]:
        after = list(map(operator.sub, window.transposed_sizes(sizes, window.after), wanted))
        options["output_padding"] = tuple(max(-size, 0) for size in after)
    else:
        after = list(map(operator.sub, window.transposed_sizes(wanted, window.after), sizes))
    padding = tuple((first, max(last, 0)) for first, last in zip(before, after, strict=True))
    function = convolution.conv_transpose if named["transposed"] else convolution.conv
    _replace(node, result, function, named["input"], named["weight"], named["bias"], padding=padding, **options)
    node.meta["channels_last"] = named["channels_last"]


def _lift_matmul(node: fx.Node, result: fx.Node, named: dict[str, Any]) -> None:
    matrix = example(named["b"])
    if matrix is not None and matrix.ndim == 2:
        with node.graph.inserting_before(node):
            weight = node.graph.call_method("t", (named["b"],))
        weight.meta["example_value"] = matrix.t()
        _replace(node, result, matmuls.linear, named["a"], weight, named["bias"], **_epilogue(named))


def _lift_batch_norm(node: fx.Node, named: dict[str, Any]) -> None:
    results, stats, x = _results(node), named["stats"], named["input"]
    is_own = stats is None or (stats.target is x.target is operator.getitem and stats.args[0] is x.args[0])
    if named["shift"] or 0 not in results or None in results or not is_own:
        return
    between, update = [], node.next
    while update in results.values() or (name_of(update) == "detach" and update.args[0] is stats):
        between.append(update)
        update = update.next
    options = {key: named[key] for key in ("weight", "bias", "eps", "activation", "negative_slope", "residual")}
    options |= {"training": named["mean"] is None, "fix_gamma": named["fix_gamma"]}
    running, spent = (named["mean"], named["var"]), [step for step in between if step is not results[0]]
    if update.target is _ops.update_running_stats.default and update.args[-1] in spent:
        running, spent = (update.args[0], update.args[1]), [*spent, update]
        options |= {"momentum": update.args[2], "unbiased_running_var": update.args[4]}
    if all(user in spent for step in (*spent, results.get(1)) if step for user in step.users):
        for step in reversed(spent):
            node.graph.erase_node(step)
        _replace(node, results[0], batch_normalization.batch_norm, x, *running, **options)
