"""Integer weights behind a DequantizeLinear, which the module holds as floats so that they can train."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from tritonops.onnx_import.files.roles import Use
from tritonops.onnx_import.handlers.quantization import dequantize, weight_levels
from tritonops.onnx_import.registry import MICROSOFT


class Quantization(NamedTuple):
    """How a weight's integers stand for floats. The scale and the zero point are given by their ordinals."""

    scale: int
    zero: int | None
    axis: int
    block_size: int
    exact: tuple[int, ...] = ()  # the file's integers, if float32 cannot tell them all from their neighbours

    def _arguments(self, stored: Callable[[int], Tensor], like: Tensor) -> tuple[Any, ...]:
        zero = None if self.zero is None else stored(self.zero).to(like.device)
        return stored(self.scale).detach().to(like.device), zero, self.axis, self.block_size

    def to_floats(self, levels: Tensor, stored: Callable[[int], Tensor]) -> Tensor:
        """Dequantize `levels`. `stored` gives a tensor of the file by its ordinal."""
        scale, zero, axis, block_size = self._arguments(stored, levels)
        return dequantize(levels, scale, zero, axis, block_size, torch.float32)

    def to_levels(self, weight: Tensor, stored: Callable[[int], Tensor], element_type: int) -> Tensor:
        """Return the integers that the module computes with for `weight`, still as floats."""
        scale, zero, axis, block_size = self._arguments(stored, weight)
        levels = weight_levels(weight.detach(), scale, zero, axis, block_size, int(element_type))
        if len(self.exact) != levels.numel():
            return levels
        exact = levels.new_tensor(self.exact).view(levels.shape)
        return torch.where(self.to_floats(exact, stored).to(weight.dtype) == weight, exact, levels)

    def keeping(self, levels: Tensor, stored: Callable[[int], Tensor], element_type: int) -> Quantization:
        """Return a quantization whose `to_levels` gives these `levels` back, for each float that is unchanged."""
        again = self.to_levels(self.to_floats(levels, stored), stored, element_type)
        return (
            self if torch.equal(again, levels.to(again.dtype)) else self._replace(exact=(*levels.flatten().tolist(),))
        )


def quantization_of(readers: Sequence[Use], ordinals: Mapping[ir.Value, int]) -> Quantization | None:
    """Return the quantization, if all readers dequantize alike, by a scale and a zero point among `ordinals`."""
    found = set()
    for node, slot, _ in readers:
        if node is None or slot or node.op_type != "DequantizeLinear" or node.domain not in ("", MICROSOFT):
            return None
        scale, zero = (*node.inputs, None, None)[1:3]
        axis, block_size = (getattr(node.attributes.get(name), "value", None) for name in ("axis", "block_size"))
        if scale is None or scale not in ordinals or (zero is not None and zero not in ordinals):
            return None
        given = None if zero is None else ordinals[zero]
        found.add(Quantization(ordinals[scale], given, 1 if axis is None else axis, block_size or 0))
    return found.pop() if len(found) == 1 else None
