"""Tells weights from the other constants of a file, by what the graph does with them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import onnx_ir as ir
import torch

from tritonops.onnx_import.files.provenance import Provenance
from tritonops.onnx_import.registry import MICROSOFT

Role = Literal["weight", "statistic", "fixed", "mask", "scalar", "setting", "not float", "unused"]

_ALL = range(1 << 31)

# Inputs that a learned tensor is the usual thing to find at.
_WEIGHT_SLOTS: dict[str, range | tuple[int, ...]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "CausalConvWithState"), (1, 2)),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization", "GroupNormalization"), (1, 2)),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), (1, 2)),
    **dict.fromkeys(("Gemm", "MatMul", "Einsum"), _ALL),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (1, 2, 3, 7)),
    **dict.fromkeys(("DeformConv", "GroupedMatMul"), (1, 3)),
    "PRelu": (1,),
    "Attention": (0, 1, 2),
    "SimplifiedLayerNormalization": (1,),
}
# The same for onnxruntime's own operators. The scales of the quantized ones are no weights.
_MICROSOFT_WEIGHT_SLOTS: dict[str, range | tuple[int, ...]] = {
    **dict.fromkeys(("FusedConv", "Attention", "BiasGelu", "FastGelu"), (1, 2)),
    **dict.fromkeys(("FusedGemm", "FusedMatMul"), _ALL),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (2, 3, 4)),
    "EmbedLayerNormalization": (2, 3, 4, 5, 6),
    "MultiHeadAttention": (3,),
    "DynamicQuantizeLSTM": (3, 7),
    "DynamicQuantizeMatMul": (4,),
    "MatMulIntegerToFloat": (6,),
    "MatMulNBits": (5,),
    "QAttention": (2,),
}
_MICROSOFT_QUANTIZED = re.compile(r"Q[A-Z]|.*[Qq]uantize|MatMul(NBits|IntegerToFloat)")
# Inputs that take biases, gains, embeddings and class tokens, but also masks and epsilons.
_OPERAND_SLOTS: dict[str, range | tuple[int, ...]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Sum", "Mean", "Min", "Max", "Concat", "Loop", "Scan"), _ALL),
    **dict.fromkeys(("Div", "Pow", "Conv", "ConvTranspose", "LayerNormalization"), (0,)),
    "Where": (1, 2),
}
# Operators whose first input comes out rearranged or mapped: the uses of the result decide.
_HANDED_ON = frozenset({
    "Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile", "Slice", "Split", "Pad",
    "Resize", "Cast", "CastLike", "Gather", "GatherElements", "GatherND", "QuantizeLinear", "DequantizeLinear",
    "Dropout", "Neg", "Abs", "Exp", "Sigmoid", "Tanh", "Softplus", "Softmax", "Relu", "Clip", "LpNormalization",
})  # fmt: skip
# So do these, but their first input is more often zeros or ones to be filled in than a weight.
_EDITS = frozenset({"Scatter", "ScatterElements", "ScatterND", "Trilu"})
REARRANGING = ("Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze")
GEMMS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
# Only its name tells a single learned number from an epsilon. PaddlePaddle's end in `.w_0`, `.b_0` and so on.
_LEARNED_NAME = re.compile(r"(weight|bias|gamma|beta|logit_scale|\.[wb]_\d+)$")
# How the TorchScript exporter names what was no parameter in PyTorch: anchors, an image's mean, a table of positions.
_TRACED_CONSTANT = re.compile(r"/Constant(_\d+)?_output_0$")
# How either exporter names a tensor that it has made up.
_UNNAMED = re.compile(rf"^val_\d+$|{_TRACED_CONSTANT.pattern}")
NORMS = ("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LayerNormalization", "RMSNormalization")


class Use(NamedTuple):
    """A place where a value is read: input `slot` of `node`, or an output of a graph, which has no node."""

    node: ir.Node | None
    slot: int
    value: ir.Value

    def at(self, op_types: tuple[str, ...], slots: tuple[int, ...]) -> bool:
        return self.node is not None and self.node.op_type in op_types and self.slot in slots

    @property
    def is_statistic(self) -> bool:
        return self.at(("BatchNormalization",), (3, 4))


def uses(value: ir.Value, through: frozenset[str] = frozenset({"Identity"})) -> Iterator[Use]:
    """Yield the places where a value ends up, looking through the first input of the operators in `through`."""
    pending = [value]
    while pending:
        value = pending.pop()
        if value.is_graph_output():
            yield Use(None, 0, value)
        for node, slot in value.uses():
            if node.graph is None:
                continue
            if slot == 0 and node.domain in ("", MICROSOFT) and node.op_type in through:
                pending += node.outputs
            else:
                yield Use(node, slot, value)


def float_role(name: str, values: list[ir.Value], tensor: torch.Tensor, provenance: Provenance) -> Role:
    """Return the role of a float tensor that the graph knows as `values`.

    What the exporter has noted overrules its uses.
    """
    # One number that is spread over a shape is a fill, such as the zeros that stand for a bias that a layer lacks.
    through = _HANDED_ON if tensor.numel() > 1 else _HANDED_ON - {"Expand", "Tile"}
    through |= _EDITS if _LEARNED_NAME.search(name) else frozenset()
    found = [use for value in values for use in uses(value, through)]
    if found and all(_is_filler(use, name, tensor) for use in found):
        return "setting"
    # A single number with several uses may have been merged with an equal constant.
    if provenance == "parameter" and (tensor.numel() > 1 or len(found) == 1):
        return "weight"
    if provenance != "buffer" and any(
        _in(_WEIGHT_SLOTS, use) or _in(_MICROSOFT_WEIGHT_SLOTS, use, MICROSOFT) for use in found
    ):
        return "weight"
    role = _role_outside_layers(name, values, tensor, found)
    return "setting" if role == "weight" and provenance in ("buffer", "constant") else role


def _role_outside_layers(name: str, values: list[ir.Value], tensor: torch.Tensor, found: list[Use]) -> Role:
    if any(use.is_statistic for use in found) or name.endswith(("running_mean", "running_var")):
        return "statistic"
    # An output may be a lookup in an embedding, and nothing is known of an operator from another domain.
    operands = [
        use
        for use in found
        if _in(_OPERAND_SLOTS, use) or (use.value not in values if use.node is None else _is_foreign(use.node))
    ]
    if not operands or any(_is_beside(use, "Mul", ("DynamicQuantizeLinear",)) for use in operands):
        return "setting"
    bias = tensor.ndim > 0 and any(
        _is_beside(use, "Add", GEMMS) or (tensor.squeeze().ndim < 2 and product_before(use)) for use in operands
    )
    if tensor.numel() <= 1:
        # GPT-2 and its kin call the fill of their attention mask `masked_bias`.
        learned = _LEARNED_NAME.search(name) and not (tensor <= -100).all()
        return "weight" if bias or learned else "scalar"
    if _is_mask(tensor):
        return "mask"
    return "setting" if _TRACED_CONSTANT.search(name) and not bias else "weight"


def _in(slots: dict[str, range | tuple[int, ...]], use: Use, domain: str = "") -> bool:
    return use.node is not None and use.node.domain == domain and use.slot in slots.get(use.node.op_type, ())


def is_layer(node: ir.Node) -> bool:
    """Whether the operator is one that usually has weights."""
    return node.op_type in {"": _WEIGHT_SLOTS, MICROSOFT: _MICROSOFT_WEIGHT_SLOTS}.get(node.domain, ())


def product_before(use: Use) -> ir.Node | None:
    """Return the convolution or matrix product whose result the used value is added to, if there is one."""
    if use.node is None or not use.at(("Add",), (0, 1)) or len(use.node.inputs) != 2:
        return None
    value, is_direct = use.node.inputs[1 - use.slot], True
    while value is not None and (node := value.producer()) is not None and node.inputs:
        if node.op_type in GEMMS and len(node.inputs) > 1:
            return node if is_direct or len(node.inputs) == 2 else None
        value, is_direct = node.inputs[0] if node.op_type in REARRANGING else None, False
    return None


def _is_foreign(node: ir.Node) -> bool:
    return bool(node.domain) and not (node.domain == MICROSOFT and _MICROSOFT_QUANTIZED.match(node.op_type))


def _is_filler(use: Use, name: str, tensor: torch.Tensor) -> bool:
    """Whether these are the ones or zeros that an exporter gives a norm which has no weights.

    That includes the instance norm of a reshaped input, which is how exporters write the first half of a group norm.
    """
    if use.node is None or not use.at(NORMS, (1, 2)):
        return False
    source = None if use.node.inputs[0] is None else use.node.inputs[0].producer()
    grouped = use.node.op_type == "InstanceNormalization" and source is not None and source.op_type == "Reshape"
    return bool((grouped or _UNNAMED.search(name)) and (tensor == int(use.slot == 1)).all())


def _is_beside(use: Use, op_type: str, sources: tuple[str, ...]) -> bool:
    """Whether the use is in an `op_type` whose other operand comes from one of `sources`."""
    if use.node is None or use.node.op_type != op_type:
        return False
    producers = [value.producer() for value in use.node.inputs if value is not None]
    return any(node is not None and node.op_type in sources for node in producers)


def _is_mask(tensor: torch.Tensor) -> bool:
    """Whether it holds zeros and ones, or zeros and one number so low that a softmax makes it nothing."""
    low, high = (bound.item() for bound in torch.aminmax(tensor))
    if low <= -1e9:
        return True
    two_levels = (low, high) == (0, 1) or (low <= -100 and high == 0)
    return two_levels and bool(((tensor == low) | (tensor == high)).all())
