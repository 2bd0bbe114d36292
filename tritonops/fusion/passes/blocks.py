"""Grows each convolution, linear layer and batch norm into the longest `block` that keeps the graph's meaning."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import fx

from tritonops.autograd.activations import prelu
from tritonops.autograd.batch_normalization import batch_norm
from tritonops.autograd.blocks import ConvLayer, LinearLayer, Norm, block
from tritonops.autograd.matmuls import linear, matmul
from tritonops.autograd.normalization import group_norm, instance_norm
from tritonops.autograd.scaling import Scaling
from tritonops.fusion.graph.effects import Effects, is_in_place, mode_regions
from tritonops.fusion.graph.nodes import (
    CONVOLUTIONS,
    TRANSPOSED_CONVOLUTIONS,
    arguments,
    become,
    call_before,
    evaluated,
    example,
    is_tensor,
    name_of,
    nodes_in,
    only_user,
    reads_once,
    steps,
)
from tritonops.fusion.passes.examples import all_are
from tritonops.fusion.passes.normal_form import addends_of
from tritonops.fusion.passes.spelled_out import activation_of
from tritonops.kernels.common.indexing import accumulator_dtype

_SEEDS = CONVOLUTIONS | {block, linear, matmul, batch_norm}
_PARTS = {ConvLayer: "conv", LinearLayer: "linear", Norm: "norm", Scaling: "scaling"}


class Block(NamedTuple):
    """The positional arguments of a node that calls `block`. `norm` may be a node that gives a `Norm`."""

    input: Any
    product: ConvLayer | LinearLayer | None = None
    norm: Any = None
    residual: Any = None
    activation: str | None = None
    slope: Any = 0.01

    @property
    def has_tail(self) -> bool:
        return any(step is not None for step in (self.norm, self.residual, self.activation))


def block_of(node: Any) -> Block | None:
    is_block = isinstance(node, fx.Node) and node.target is block and len(node.args) == len(Block._fields)
    return Block(*node.args) if is_block else None


def conv_block_of(node: Any) -> Block | None:
    found = block_of(node)
    return found if found and isinstance(found.product, ConvLayer) else None


def is_product_of(user: Any, value: fx.Node) -> bool:
    """Whether `user` is a block whose convolution or linear layer reads `value`, and which reads it in no other way."""
    found = block_of(user)
    return bool(found and found.product and found.input is value) and reads_once(user, value)


def is_convolution_of(user: Any, value: fx.Node) -> bool:
    return conv_block_of(user) is not None and is_product_of(user, value)


def start_blocks(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target in _SEEDS and (seed := _seed(node)):
            is_forced = arguments(node).get("channels_last") or node.meta.get("channels_last")
            flags = {"channels_last": True} if is_forced else {}
            if node.target is block:
                parts = [_PARTS[type(part)] for part in (seed.product, seed.norm) if type(part) in _PARTS]
                extras = ["add"] * (seed.residual is not None) + [seed.activation] * bool(seed.activation)
                node.meta.setdefault("steps", parts + extras)
            become(node, block, *seed, **flags)
            if seed.product and not seed.has_tail:
                node.meta["product_dtype"] = getattr(example(node), "dtype", None)
            if isinstance(norm := seed.norm, Norm):  # to Dynamo, buffers are inputs like any other
                for buffer in nodes_in((norm.running_mean, norm.running_var, norm.batches)):
                    buffer.meta["own_memory"] = buffer.op == "placeholder"


def _seed(node: fx.Node) -> Block | None:
    """Return the block that means what one of our functions does with these arguments, if there is one."""
    function, named = node.target, arguments(node)
    if function is block:
        is_chained = named["defer_backward"] or named["defer_norm"] or named["return_input"]
        found = Block(*(named[part] for part in Block._fields))
        return found if (found.product is not None or found.has_tail) and not is_chained else None
    if (named.get("alpha", 1), named.get("beta", 1)) != (1, 1):
        return None
    if any(named.get(option) for option in ("return_stats", "stats", "fix_gamma", "out")):
        return None
    # Under autocast these functions cast their residual, where an addition would promote.
    residual, result = example(named.get("residual")), example(node)
    if named.get("residual") is not None and (residual is None or result is None or residual.dtype != result.dtype):
        return None
    rest = named.get("residual"), named.get("activation"), named.get("negative_slope", 0.01)
    if example(rest[2]) is not None and function in (linear, matmul):  # a block's channels are axis 1
        return None
    if function is batch_norm:
        fields = {field: named[field] for field in Norm._fields if field in named}
        batches: Any = _take_counter(node) if named["training"] else None
        norm = Norm(**fields, unbiased=named["unbiased_running_var"], batches=batches)
        return Block(named["input"], None, norm, *rest)
    if function in CONVOLUTIONS:
        options = {field: named[field] for field in ConvLayer._fields if field in named}
        return Block(named["input"], ConvLayer(**options, transposed=function in TRANSPOSED_CONVOLUTIONS), None, *rest)
    if function is linear:
        return Block(named["input"], LinearLayer(named["weight"], named["bias"]), None, *rest)
    matrix = example(named["other"])
    if matrix is None or matrix.ndim != 2 or not matrix.is_floating_point():
        return None
    return Block(named["input"], LinearLayer(evaluated(call_before(node, "t", named["other"]))), None, *rest)


def _take_counter(norm: fx.Node) -> fx.Node | None:
    """Erase the `num_batches_tracked.add_(1)` that a module does just before its batch norm, and give that tensor."""
    step = norm.prev
    while step.op in ("placeholder", "get_attr"):
        step = step.prev
    if not (is_in_place(step) and name_of(step) == "add" and step.args[1:] == (1,) and not step.kwargs):
        return None
    counter: Any = step.args[0]
    like = example(counter)
    if like is None or like.dtype != torch.int64 or like.ndim or counter in norm.all_input_nodes:
        return None
    if like.device != getattr(example(norm), "device", None):
        return None
    step.replace_all_uses_with(counter)
    norm.graph.erase_node(step)
    return counter


def grow_blocks(graph: fx.Graph) -> None:
    """Merge each block with its user. It moves into that user's place, and so is met again and may grow further."""
    effects = Effects(graph)
    for node in graph.nodes:
        start = block_of(node)
        if start is None or start.activation:
            continue
        options = [(user, grown) for user in node.users if (grown := _grown(node, start, user))]
        if not options:
            continue
        user, grown = options[0]
        if not only_user(node) and (addends := addends_of(user)) and max(addends) is not node:
            continue  # it is a skip connection, which the other addend's block may take in
        if not only_user(node):
            reason = "its result has another user"
        elif not _may_end_a_block(user, grown, effects):
            reason = "a tensor that the kernel would keep for backward may be written to later"
        else:
            reason = effects.obstacle(node, user)
        if reason:
            node.meta["reason"] = f"not fused with {steps(user)[0]}: {reason}"
        else:
            become(user, block, *grown, **node.kwargs)
            user.meta["product_dtype"] = node.meta.get("product_dtype")
            effects.absorb(user, [node])


def share_casts(graph: fx.Graph) -> None:
    """Cast a float32 input once for all its products, such as the query, key and value layers under autocast."""
    effects = Effects(graph)
    region = mode_regions(graph)
    for node in list(graph.nodes):
        products = [user for user in sorted(node.users) if (found := block_of(user)) and found.product]
        products = [user for user in products if user.args[0] is node and example(user) is not None]
        dtypes, like = {user.meta["example_value"].dtype for user in products}, example(node)
        if len(products) < 2 or len(dtypes) > 1 or like is None or like.dtype in dtypes or effects.is_written(node):
            continue
        if len({region[user] for user in products}) == 1:
            cast = evaluated(call_before(products[0], "to", node, *dtypes))
            for user in products:
                user.update_arg(0, cast)


def activate_norms(graph: fx.Graph) -> None:
    """Fuse each group or instance norm with its activation. That keeps nothing new for backward."""
    effects = Effects(graph)
    for node in graph.nodes:
        if node.target not in (group_norm, instance_norm):
            continue
        user, named = only_user(node), arguments(node)
        activation = None if user is None or named["activation"] else _activation_after(node, user)
        if user and activation and not effects.obstacle(node, user):
            fused = {"activation": activation[0], "negative_slope": activation[1]}
            become(user, node.target, *node.args, **(node.kwargs | fused))
            effects.absorb(user, [node])


def _activation_after(input: fx.Node, user: fx.Node) -> tuple[str, Any] | None:
    """Return the name and parameter of the activation that `user` applies to `input`, whose channels are axis 1."""
    found = activation_of(user) or _prelu_of(user, input)
    if found is None or not isinstance(found[1], fx.Node) or found[0] == "leaky_relu":
        return found
    like, parameter = example(input), example(found[1])
    if like is None or parameter is None or found[1] is input or parameter.device != like.device:
        return None
    sizes = [1] * (like.ndim - parameter.ndim) + list(parameter.shape)
    is_vector = like.ndim > 1 and all_are(sizes[:1] + sizes[2:], 1)
    return found if is_vector and parameter.dtype in (like.dtype, accumulator_dtype(like.dtype)) else None


def _prelu_of(node: fx.Node, input: fx.Node) -> tuple[str, Any] | None:
    """Return the name and the slopes, if `node` is PReLU of `input` with one slope or one for each channel."""
    if node.target is prelu:
        named = arguments(node)
        operand, slopes, is_vector = named["input"], named["weight"], not named["broadcast"]
    elif node.target is torch.ops.tritonops.prelu.default:  # which Dynamo makes of our own function
        (operand, slopes, *_), is_vector = node.args, False
    else:
        return None
    if operand is not input or not isinstance(slopes, fx.Node) or slopes is input:
        return None
    like, shape = example(input), getattr(example(slopes), "shape", None)
    if not is_vector and name_of(slopes) == "view" and like is not None and shape is not None:
        slopes, is_along = slopes.args[0], len(shape) == like.ndim - 1 and all_are(shape[1:], 1)
        is_vector = (is_along or not shape) and getattr(example(slopes), "ndim", 2) <= 1
    return ("leaky_relu", slopes) if is_vector else None


def _may_end_a_block(user: fx.Node, grown: Block, effects: Effects) -> bool:
    if not grown.activation or block_of(user):  # a sum keeps nothing, and a norm nothing new
        return True
    # A norm makes its activation's argument anew in backward, where a product keeps that.
    keeps_residual = grown.norm and grown.activation != "relu" and isinstance(grown.residual, fx.Node)
    return effects.may_keep(user) and not (keeps_residual and effects.is_written(grown.residual, after=user))


def _grown(node: fx.Node, start: Block, user: fx.Node) -> Block | None:
    if activation := _activation_after(node, user):
        name, slope = activation
        is_fit = not isinstance(slope, fx.Node) or _takes_a_vector(node, start, user)
        return start._replace(activation=name, slope=slope) if is_fit else None
    if start.residual is not None:
        return None
    if (after := block_of(user)) and after.input is node and after.residual is not node:
        return after._replace(input=start.input, product=start.product) if not (start.norm or after.product) else None
    if gate := _gate_of(node, start, user):
        return start._replace(norm=start.norm._replace(gate=gate))
    addends = addends_of(user)
    if addends is None or addends.count(node) != 1:
        return None
    other = addends[addends[0] is node]
    if not is_tensor(other) or not _adds_in_epilogue(node, other, user):
        return None
    if isinstance(start.product, LinearLayer) and not start.norm and _is_bias(other, start.product):
        return start._replace(product=start.product._replace(bias=other))
    return start._replace(residual=other)


def _gate_of(node: fx.Node, start: Block, user: fx.Node) -> Any:
    """Return the factor for each image, if `user` is a drop path after a norm in training."""
    if not (isinstance(start.norm, Norm) and start.norm.training is True and start.norm.gate is None):
        return None
    if name_of(user) != "mul" or is_in_place(user) or user.kwargs or user.args.count(node) != 1:
        return None
    gate = user.args[user.args[0] is node]
    like, factors = example(node), example(gate)
    if like is None or factors is None or factors.requires_grad or factors.dtype != like.dtype:
        return None
    is_for_images = factors.ndim == like.ndim and all_are(factors.shape[0], 1) == all_are(like.shape[0], 1)
    return gate if is_for_images and all_are(factors.shape[1:], 1) else None


def _takes_a_vector(node: fx.Node, start: Block, activation: fx.Node) -> bool:
    """Whether the block's channels are axis 1, and the activation keeps its dtype, as PReLU under autocast may not."""
    own, result, weight = example(node), example(activation), example(getattr(start.product, "weight", None))
    if own is not None and result is not None and own.dtype != result.dtype:
        return False
    if isinstance(start.product, LinearLayer) or start.product is None:
        return start.norm is not None and not isinstance(start.norm, Scaling)
    return isinstance(start.norm, Norm) or (own is not None and weight is not None and own.ndim == weight.ndim)


def _adds_in_epilogue(node: fx.Node, other: fx.Node, total: fx.Node) -> bool:
    """Whether `block` would add it in the same kernel. Where the examples show otherwise, a chain does better."""
    own, addend, result = example(node), example(other), example(total)
    if own is None or addend is None or result is None:
        return True
    grows = own.ndim != result.ndim or any(
        all_are(a, 1) != all_are(b, 1) for a, b in zip(own.shape, result.shape, strict=True)
    )
    return not grows and (own.dtype, own.device) == (addend.dtype, addend.device)


def _is_bias(value: fx.Node, product: LinearLayer) -> bool:
    vector, weight = example(value), example(product.weight)
    if product.bias is not None or vector is None or weight is None or (vector.ndim, weight.ndim) != (1, 2):
        return False
    return all_are(vector.shape[0], 1) == all_are(weight.shape[0], 1) and vector.dtype == weight.dtype
