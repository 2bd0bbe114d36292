"""What a node of a torch.fx graph does, whichever way the graph was made.

The pass reads and writes these entries of `node.meta`:

    example_value   a fake of the node's result, under Dynamo's name for it. The pass does without where there is none
    own_memory      a value that shares its memory with no earlier one, such as a parameter
    pure            a call that the pass does not know, but that writes to nothing, or only to the inputs in `writes`
    checkpointed    a call that runs a graph of its own under activation checkpointing
    channels_last   a convolution whose result may have that layout, whatever PyTorch's would
    own_layout      a chain whose result may have another layout than PyTorch's, whatever its operands have
    is_pair         a call that gives its result together with a second value, as `as_pair` has noted
    product_dtype   that of a block's convolution or linear layer, whatever the rest of the block makes of it
    results         the places of the graph's results whose backward reaches a node
    steps           the names of the operations that a fused node stands for
    reason          why a node was not fused, or fused no further
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from tritonops.autograd import convolution, pooling
from tritonops.codegen import views
from tritonops.codegen.activations import ACTIVATIONS
from tritonops.codegen.builder import FUNCTIONS

_OPERATOR_NAMES = {
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "bitwise_not", "pos": "positive"},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
}
_BINARY = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_TORCH_MODULES = (
    *("torch", "torch.functional", "torch.nn.functional"),
    *("torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._C._fft"),
)

SIZE_READS = frozenset({"size", "dim", "numel", "shape", "ndim", "dtype", "device", "sym_size"})
REDUCTIONS = frozenset({"sum", "mean", "amax", "amin", "var", "std", "logsumexp"})
VECTOR_PRODUCTS = ("mv", "dot", "vdot")
# The generator makes these of others. Each gives a new tensor.
COMPOSITES = frozenset({
    "norm", "linalg_norm", "linalg_vector_norm", "normalize", "rms_norm", "cosine_similarity", "pairwise_distance",
    "glu", "hardshrink", "softshrink", "deg2rad", "rad2deg", *VECTOR_PRODUCTS,
})  # fmt: skip
CASTS = ("to", "type_as", "float", "double", "half", "bfloat16")
# Each gives a new tensor, and the generator knows it.
ELEMENTWISE = frozenset(FUNCTIONS) - {
    *(*CASTS, "int", "long", "bool", "clone"),
    *("detach", "unsqueeze", "positive", "expand_as", "full_like", "zeros_like", "ones_like"),
    *("max", "min", "argmax", "argmin", "var_mean", "softmax", "log_softmax", "dropout", "prelu", "layer_norm"),
    *COMPOSITES,
    *SIZE_READS,
    *REDUCTIONS,
    *views.VIEWS,
}
# Those that autocast leaves in the dtype of their operands, on every device.
NEVER_AUTOCAST = frozenset({
    "add", "sub", "rsub", "mul", "div", "neg", "abs", "sqrt", "erf", "mean", "amax", "amin", "minimum", "maximum",
    "clamp", "clip", "clamp_min", "clamp_max", "where", "masked_fill", "eq", "ne", "lt", "le", "gt", "ge",
    "hardsigmoid", "hardtanh", "celu", "selu", *(name for name, each in ACTIVATIONS.items() if each.aten_backward),
})  # fmt: skip


def _family(module: Any, *stems: str) -> frozenset[Any]:
    return frozenset(getattr(module, stem + rank) for stem in stems for rank in ("", "1d", "2d", "3d"))


# Our own functions, at every rank.
TRANSPOSED_CONVOLUTIONS = _family(convolution, "conv_transpose")
CONVOLUTIONS = _family(convolution, "conv", "conv_transpose")
LP_POOLS = _family(pooling, "lp_pool")
MAX_AND_AVG_POOLS = _family(pooling, "max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")


def is_ours(node: fx.Node) -> bool:
    module = getattr(node.target, "__module__", None) or ""
    return node.op == "call_function" and module.startswith(("tritonops.autograd", "tritonops.fusion"))


def spelling(node: fx.Node) -> str:
    """Return the name of a function or method of Python, PyTorch or tritonops; empty for any other node."""
    target: Any = node.target
    if node.op == "call_method":
        return target
    if node.op != "call_function":
        return ""
    if target is getattr:
        return str(node.args[1])
    module = getattr(target, "__module__", None)
    if module == "_operator":
        return f"__{target.__name__.rstrip('_')}__"
    if module in _TORCH_MODULES or module == "math" or is_ours(node):
        return target.__name__.removeprefix("special_")
    return ""


def name_of(node: fx.Node) -> str:
    """Return one name for all the spellings of an operation: `a + b`, `a.add_(b)` and `torch.add` are "add"."""
    name = spelling(node)
    if not name.startswith("__"):
        return name.removesuffix("_")
    name = name.strip("_")
    if name[1:] in _BINARY and name[0] == "i":
        name = name[1:]
    return {"radd": "add", "rmul": "mul"}.get(name) or _OPERATOR_NAMES.get(name, name)


def is_augmented(node: fx.Node) -> bool:
    """Whether it is `a += b` or one of its kin."""
    name = spelling(node)
    return name.startswith("__i") and name[3:-2] in (*_BINARY, "matmul")


@functools.cache
def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (ValueError, TypeError):  # a built-in
        return None


def bound(function: Callable[..., Any], node: fx.Node) -> dict[str, Any] | None:
    """Return the node's arguments by the names in `function`, with its defaults, or None if they do not fit."""
    signature = _signature(function)
    if signature is None:
        return None
    try:
        arguments = signature.bind(*node.args, **node.kwargs)
    except TypeError:
        return None
    arguments.apply_defaults()
    return arguments.arguments


def arguments(node: fx.Node) -> dict[str, Any]:
    """Return a Python function's arguments by name. For a built-in or a method, return only the keywords."""
    return (bound(node.target, node) if inspect.isfunction(node.target) else None) or dict(node.kwargs)


def argument(node: fx.Node, name: str) -> Any:
    """Return one of its `arguments`, or None. This is quick where the function has no such parameter."""
    signature = _signature(node.target) if inspect.isfunction(node.target) else None
    return (arguments(node) if signature and name in signature.parameters else node.kwargs).get(name)


def first_argument(node: fx.Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input")


def nodes_in(value: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg(value, found.append)
    return found


def example(value: Any) -> torch.Tensor | None:
    result = value.meta.get("example_value") if isinstance(value, fx.Node) else None
    return result if isinstance(result, torch.Tensor) else None


def is_tensor(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return False
    if "example_value" in value.meta:
        return example(value) is not None
    # Without examples, Python's operators are those of shape arithmetic.
    is_python = getattr(value.target, "__module__", None) in ("_operator", "math", "builtins")
    return name_of(value) not in SIZE_READS and (not is_python or value.target is operator.getitem)


def is_number(value: Any, expected: float | None = None) -> bool:
    """Whether it is a literal number and, if `expected` is given, that one as nearly as float32 can hold it."""
    return type(value) in (int, float) and (expected is None or math.isclose(value, expected, rel_tol=1e-7))


def module_stack(node: fx.Node) -> dict[int, type]:
    """Map the id of each module that was being called when Dynamo made the node to its class, outermost first."""
    entries = node.meta.get("nn_module_stack", {}).items()
    return {int(key.partition("@")[0]): kind for key, (_, kind) in entries if key[0].isdigit()}


def permutation_of(node: fx.Node, rank: int) -> list[int] | None:
    order: Any = node.args[1] if len(node.args) == 2 else node.args[1:]
    is_known = name_of(node) == "permute" and isinstance(order, (tuple, list)) and not node.kwargs
    return [axis % rank for axis in order] if is_known and not nodes_in(order) else None


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def reads_once(user: fx.Node, value: fx.Node) -> bool:
    return nodes_in((user.args, user.kwargs)).count(value) == 1


def steps(node: fx.Node) -> list[str]:
    target = node.target
    return node.meta.get("steps") or [name_of(node) or getattr(target, "__name__", None) or str(target)]


def become(node: fx.Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Make `node` another call. It keeps its place, its users, its example and the names of its steps."""
    node.meta["steps"] = steps(node)
    node.op, node.target, node.args, node.kwargs = "call_function", function, args, kwargs


def call_after(node: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
    with node.graph.inserting_after(node):
        return node.graph.call_function(function, args)


def call_before(node: fx.Node, function: Callable[..., Any] | str, *args: Any) -> Any:
    """Add a call of a function, or of the method with this name."""
    with node.graph.inserting_before(node):
        return node.graph.create_node("call_method" if isinstance(function, str) else "call_function", function, args)


def with_example(node: fx.Node, like: Any) -> Any:
    """Note the node's example. If `like` is a node, it is described as that one is. None says that it is no tensor."""
    if isinstance(like, fx.Node):
        node.meta |= {key: like.meta[key] for key in ("example_value", "onnx_value") if key in like.meta}
    else:
        node.meta["example_value"] = like
    return node


def evaluated(node: fx.Node) -> Any:
    """Give the node the example that its call makes of its operands' examples."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: source.meta["example_value"])
    function: Any = getattr(torch.Tensor, str(node.target)) if node.op == "call_method" else node.target
    return with_example(node, function(*args, **kwargs))


def as_pair(node: fx.Node, second: Any = None) -> tuple[fx.Node, fx.Node]:
    """Return the two items of a call that now gives a pair. Its users get the first, and `second` is like the other."""
    users, node.meta["is_pair"] = list(node.users), True
    other = with_example(call_after(node, operator.getitem, node, 1), second)
    result = with_example(call_after(node, operator.getitem, node, 0), node)
    for user in users:
        user.replace_input_with(node, result)
    return result, other


def maker_of(value: Any) -> Any:
    """Return the node itself or, for the first item of a pair, the call that gives it."""
    while _is_first_of_pair(value):
        value = value.args[0]
    return value


def _is_first_of_pair(value: Any) -> bool:
    is_item = getattr(value, "target", None) is operator.getitem and isinstance(value.args[0], fx.Node)
    return is_item and "is_pair" in value.args[0].meta and value.args[1] == 0
