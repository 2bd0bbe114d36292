"""Turns operators back into the functions that the pass knows.

Dynamo traces through our functions down to their custom ops, and an exported program calls ATen's operators.
"""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from tritonops import _torch
from tritonops.autograd import (
    activations,
    batch_normalization,
    convolution,
    elementwise,
    interpolation,
    matmuls,
    normalization,
    shapes,
)
from tritonops.autograd.common.operator import DIRECT_CALLS
from tritonops.fusion.graph.nodes import COMPOSITES, ELEMENTWISE, REDUCTIONS, become, example, name_of, steps
from tritonops.fusion.passes.examples import undo_later_reshapes
from tritonops.fusion.passes.sizes import sizes_before
from tritonops.geometry import Window

_ops = torch.ops.tritonops
_ELEMENTWISE = {
    **activations.OWN_OPS,
    **{name: getattr(elementwise, name) for name in ("add", "sub", "mul", "div", "pow", "where", "clamp")},
    **{name: getattr(elementwise, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
# The ATen operators whose function takes the same arguments by position, and those that it takes by name.
_LAYERS = ("conv1d", "conv2d", "conv3d", "conv_transpose", "avg_pool", "adaptive_avg_pool", "linear")
_BY_POSITION = (*_LAYERS, "matmul", "cat", "softmax", "log_softmax", "prelu", "stack", "pixel_")
_BY_NAME = ("batch_norm", "layer_norm", "group_norm", "instance_norm", "max_pool1d", "max_pool2d", "max_pool3d")
_BY_NAME += ("dropout", "pad")  # type: ignore[assignment]
_ATTRIBUTES = {torch.ops.aten.mT: "mT", torch.ops.aten.numpy_T: "T", _torch.get_data: "data"}
_METHODS = ("view", "reshape", "flatten", "permute", "transpose", "t", "unsqueeze", "squeeze", "chunk", "split")
_METHODS += ("expand", "expand_as", "view_as", "unflatten", "movedim", "narrow", "select", "unbind")  # type: ignore[assignment]
_METHODS += ("contiguous", "clone", "detach", "type_as", "flip", "roll")  # type: ignore[assignment]
_RESIZE = re.compile(r"_?upsample_(nearest|nearest_exact|linear|bilinear|trilinear)\dd\.vec")


def raise_ops(graph: fx.Graph) -> None:
    """Lift each operator, from last to first, so that a batch norm lets go of a product's statistics in time."""
    undo_later_reshapes(graph)  # this is the first step that reads the examples
    for node in graph.find_nodes(op="call_function", target=_torch.assert_metadata):  # The examples have passed these.
        graph.erase_node(node)
    for node in reversed(graph.nodes):
        if node.target in _ATTRIBUTES:
            node.target, node.args = getattr, (*node.args, _ATTRIBUTES[node.target])
        if not isinstance(node.target, _torch.OpOverload):
            continue
        name = node.target.overloadpacket.__name__
        named = _arguments(node)
        if named.get("parameter") is not None:  # our functions take an activation's tensor in its number's place
            named["slope"] = named["negative_slope"] = named["parameter"]
        if node.target.namespace == "aten":
            _lift_aten(node, name, named)
        elif node.target.namespace != "tritonops":
            continue
        elif name in _ELEMENTWISE:
            _lift_elementwise(node, name, named)
        elif node.target is _ops.cat.default:
            _replace(node, node, shapes.cat, named["tensors"], named["dim"])
        elif node.target is _ops.interpolate.default and named["residual"] is None:
            _lift_interpolate(node, named)
        elif node.target is _ops.batch_norm.default:
            _lift_batch_norm(node, named)
        elif node.target in _FIRST_RESULT and (result := _results(node)).keys() == {0}:
            _FIRST_RESULT[node.target](node, result[0], named)
        else:
            node.meta["steps"] = [_with_rank(name, named)]
    for node in () if torch.is_grad_enabled() else graph.nodes:
        if node.target in DIRECT_CALLS and not (node.kwargs or _torch.schema_of(node.target).is_mutable):
            _lift_as_it_is(node)


def _arguments(node: Any) -> dict[str, Any]:
    """Return the arguments of a call of an operator by their names in its schema."""
    return (
        dict(zip((entry.name for entry in _torch.schema_of(node.target).arguments), node.args, strict=False))
        | node.kwargs
    )


def _lift_aten(node: fx.Node, name: str, named: dict[str, Any]) -> None:
    overload = getattr(node.target, "__name__", "")
    if name in _BY_NAME:
        named = {{"self": "input", "train": "training"}.get(key, key): value for key, value in named.items()}
        named.pop("cudnn_enabled", None), named.pop("cudnn_enable", None)
        named = {key: value for key, value in named.items() if (key, value) != ("stride", [])}
        become(node, getattr(F, name), named.pop("input"), **named)
    elif overload in ("to.dtype", "to.device"):  # The method takes its options only by name.
        options = {key: value for key, value in named.items() if key not in ("self", "device", "dtype") and value}
        node.op, node.target, node.kwargs = "call_method", name, options
        node.args = tuple(named[key] for key in ("self", "device", "dtype") if key in named)
    elif name in _METHODS or overload in ("split_with_sizes.default", "sym_size.int"):
        node.op, node.target = "call_method", {"split_with_sizes": "split", "sym_size": "size"}.get(name, name)
    elif overload == "slice.Tensor" and (axis := named.get("dim", 0)) >= 0:
        part = slice(named.get("start"), named.get("end"), named.get("step"))
        become(node, operator.getitem, named["self"], (*[slice(None)] * axis, part))
    elif name in COMPOSITES and name.startswith("linalg_"):
        become(node, getattr(torch.linalg, name.removeprefix("linalg_")), *node.args, **node.kwargs)
    elif resize := _RESIZE.fullmatch(overload):
        options = {"mode": resize[1].replace("_", "-"), "align_corners": named.get("align_corners")}
        become(node, F.interpolate, named["input"], named["output_size"], named["scale_factors"], **options)
    elif name.startswith(_BY_POSITION) or name.removesuffix("_") in ELEMENTWISE | REDUCTIONS | COMPOSITES:
        functions = (F, _torch.nn_builtins, torch) if name.startswith(_LAYERS) else (_torch.nn_builtins, torch)
        if function := next((getattr(home, name) for home in functions if hasattr(home, name)), None):
            become(node, function, *node.args, **node.kwargs)
        elif hasattr(torch.Tensor, name):
            node.op, node.target = "call_method", name
    node.meta.pop("steps", None)


def _results(node: fx.Node) -> dict[Any, fx.Node]:
    """Return the nodes that take each of its results out of its tuple. Those that nothing reads are erased."""
    for user in list(node.users):
        if user.target is operator.getitem and not user.users:
            node.graph.erase_node(user)
    found = {user.args[1] if user.target is operator.getitem else None: user for user in node.users}
    return found if len(found) == len(node.users) else {}


def _with_rank(name: str, named: dict[str, Any]) -> str:
    """Return the name that PyTorch has for a convolution or a sliding pool, such as "conv2d" for "conv"."""
    rank = len(named.get("stride", ())) or len(named.get("window", ())) // 5
    return f"{name}{rank}d" if 1 <= rank <= 3 else name


def _replace(node: fx.Node, result: fx.Node, function: Any, *args: Any, **kwargs: Any) -> None:
    become(node, function, *args, **kwargs)
    node.meta["steps"] = [_with_rank(function.__name__, kwargs)]
    if result is not node:
        node.meta["example_value"] = result.meta.get("example_value")
        result.replace_all_uses_with(node)
        node.graph.erase_node(result)


def exported_op(op: Any, only_first: bool, *args: Any) -> Any:
    """Call one of our operators. Replay can follow it only past the dispatcher, whose derivative it otherwise takes."""
    results = op(*args) if torch.is_grad_enabled() else DIRECT_CALLS[op](*args)
    return results[0] if only_first else results


def _lift_as_it_is(node: fx.Node) -> None:
    """Make a call of ours of an operator that has no function, so that it is replayed and can write into a `cat`."""
    results, names = _results(node) if example(node) is None else {}, steps(node)
    only_first = results.keys() == {0}
    _replace(node, results[0] if only_first else node, exported_op, node.target, only_first, *node.args)
    node.meta["steps"] = names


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
    sizes, rank = x.shape[2:], x.ndim - 2
    wanted, before = fx.node.map_arg((named["sizes"], named["before"]), lambda size: size.meta["example_value"])
    # The op knows the result's sizes, and the function the padding that leads to them.
    window = Window(tuple(weight.shape[2:]), named["stride"], named["dilation"], tuple(before), (0,) * rank)
    small, large = (sizes, wanted) if named["transposed"] else (wanted, sizes)
    after = list(map(operator.sub, window.transposed_sizes(small, window.after), large))
    extra = [-size if named["transposed"] else 0 for size in after]
    sides = sizes_before(node, [torch.sym_max(size, 0) for size in after + extra])
    if sides is None:
        return
    padding = tuple(zip(named["before"], sides[:rank], strict=True))
    options = {key: named[key] for key in ("stride", "dilation", "groups")} | _epilogue(named)
    if named["transposed"]:
        options["output_padding"] = tuple(sides[rank:])
    function = convolution.conv_transpose if named["transposed"] else convolution.conv
    _replace(node, result, function, named["input"], named["weight"], named["bias"], padding=padding, **options)
    node.meta["channels_last"] = named["channels_last"]


def _lift_interpolate(node: fx.Node, named: dict[str, Any]) -> None:
    mode, extent = (
        named["mode"],
        {"scale_factor": named["scales"]} if any(named["scales"]) else {"size": named["sizes"]},
    )
    options = {"mode": "linear", "align_corners": True} if mode == "linear-corners" else {"mode": mode}
    _replace(node, node, interpolation.interpolate, named["input"], **extent, **options)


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
    moved = _arguments(update) if update.target is _ops.update_running_stats.default else {}
    if moved and moved["stats"] in spent and moved.get("batches") is None:
        running, spent = (moved["running_mean"], moved["running_var"]), [*spent, update]
        options |= {"momentum": moved["momentum"], "unbiased_running_var": moved["unbiased"]}
    if all(user in spent for step in (*spent, results.get(1)) if step for user in step.users):
        for step in reversed(spent):
            node.graph.erase_node(step)
        _replace(node, results[0], batch_normalization.batch_norm, x, *running, **options)


def _lift_group_norm(node: fx.Node, result: fx.Node, named: dict[str, Any]) -> None:
    x, channels_last = example(named["input"]), named["channels_last"]
    options = {key: named[key] for key in ("weight", "bias", "eps", "activation", "negative_slope")}
    if x is None or isinstance(named["groups"], fx.Node):
        return
    is_by_channel = named["groups"] == x.shape[1] and x.ndim > 2 and x.shape[2:].numel() != 1
    if named.get("out_dtype"):
        options["out_dtype"] = named["out_dtype"]
    if is_by_channel and not channels_last and "out_dtype" not in options:
        _replace(node, result, normalization.instance_norm, named["input"], **options)
    elif channels_last or x.is_contiguous():
        _replace(node, result, normalization.group_norm, named["input"], named["groups"], **options)


_FIRST_RESULT = {
    _ops.convolution.default: _lift_convolution,
    _ops.matmul.default: _lift_matmul,
    _ops.group_norm.default: _lift_group_norm,
}
