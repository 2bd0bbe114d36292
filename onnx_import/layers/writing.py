"""Writes what now sits in a layer's place as ONNX nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from tritonops._torch import BatchNormBase, ConvBase, DropoutBase, InstanceNormBase
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.layers.tree import WEIGHT_HOOKS, current_tensor

_ACTIVATIONS: dict[type[nn.Module], str] = {
    **{nn.Identity: "Identity", nn.ReLU: "Relu", nn.Sigmoid: "Sigmoid", nn.Tanh: "Tanh", nn.LeakyReLU: "LeakyRelu"},
    **{nn.Hardswish: "HardSwish", nn.Softmax: "Softmax", nn.LogSoftmax: "LogSoftmax"},
}
_SINCE = {"HardSwish": 14, "LayerNormalization": 17, "GroupNormalization": 21, "Softmax": 13, "LogSoftmax": 13}
_AUTO_PADS = {"valid": "VALID", "same": "SAME_UPPER", "same_upper": "SAME_UPPER", "same_lower": "SAME_LOWER"}


def _refuse(key: str, module: Any, reason: str) -> OnnxError:
    return OnnxError(f"{key!r}, a {type(module).__name__}, cannot be saved: {reason}")


def _check_hooks(key: str, module: nn.Module) -> None:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    # FSDP's hooks gather the weights, and change no result.
    if not all(
        isinstance(h, WEIGHT_HOOKS) or getattr(h, "__module__", "").startswith("torch.distributed") for h in hooks
    ):
        raise _refuse(key, module, "a file cannot hold its forward hook; remove the hook first")


def _has_own_forward(module: nn.Module) -> bool:
    """Whether it may compute something else than the `torch.nn` class that it derives from."""
    below = [kind for kind in type(module).__mro__ if not kind.__module__.startswith(("torch.nn.", "tritonops."))]
    names = ("forward", "_conv_forward", "_apply_instance_norm", "_normalize")
    return any(name in vars(owner) for owner in (module, *below) for name in names)


class Writer:
    """Collects the nodes for one call of a layer.

    `fresh` makes a name unique, and `store` adds an initializer and returns its name. `is_matrix` says that the input
    has two axes.
    """

    def __init__(
        self, opset: int, fresh: Callable[[str], str], store: Callable[[str, Tensor], str], is_matrix: bool
    ) -> None:
        self.opset, self.fresh, self.store, self.is_matrix = opset, fresh, store, is_matrix
        self.nodes: list[onnx.NodeProto] = []

    def _node(self, key: str, op_type: str, *inputs: str, **attributes: Any) -> str:
        if self.opset < _SINCE.get(op_type, 1):
            raise OnnxError(f"{key!r} cannot be saved: {op_type} needs opset {_SINCE[op_type]}, not {self.opset}")
        name = self.fresh(f"/{key}/{op_type}")
        output = self.fresh(f"{name}_output_0")
        self.nodes.append(onnx.helper.make_node(op_type, [i for i in inputs if i], [output], name, **attributes))
        return output

    def _weight(self, key: str, module: nn.Module, slot: str, default: Tensor | None = None) -> str:
        tensor = current_tensor(module, slot)
        tensor = default if tensor is None else tensor
        return "" if tensor is None else self.store(f"{key}.{slot}", tensor)

    def _scaled(self, key: str, x: str, op_type: str, number: float) -> str:
        return self._node(
            key, op_type, x, self.store(f"/{key}/{op_type}_{number:g}", torch.tensor(number, dtype=torch.float64))
        )

    def write(self, key: str, module: Any, x: str) -> str:
        """Add the nodes that compute `module(x)` in eval mode, and return the result's name."""
        if not isinstance(module, nn.Module) or _has_own_forward(module):
            raise _refuse(
                key, module, "it has a forward of its own; merge it into a plain layer, or use torch.onnx.export"
            )
        _check_hooks(key, module)
        if isinstance(module, nn.Sequential):
            for name, part in module._modules.items():
                x = self.write(f"{key}.{name}", part, x)
            return x if self.nodes else self._node(key, "Identity", x)
        if isinstance(module, nn.Linear):
            return self._linear(key, module, x)
        if isinstance(module, ConvBase):
            return self._convolution(key, module, x)
        if isinstance(module, (BatchNormBase, InstanceNormBase, nn.GroupNorm, nn.LayerNorm)):
            return self._norm(key, module, x)
        if isinstance(module, nn.Embedding) and module.max_norm is None:
            return self._node(key, "Gather", self._weight(key, module, "weight"), x)
        if isinstance(module, nn.Dropout) and self.opset >= 12:
            return self._scaled(key, x, "Dropout", module.p)
        if isinstance(module, DropoutBase):
            return (
                self._node(key, "Dropout", x, ratio=float(module.p))
                if self.opset < 12
                else self._node(key, "Identity", x)
            )
        return self._activation(key, module, x)

    def _activation(self, key: str, module: nn.Module, x: str) -> str:
        if isinstance(module, nn.SiLU):
            return self._node(key, "Mul", x, self._node(key, "Sigmoid", x))
        if isinstance(module, nn.GELU) and self.opset >= 20:
            return self._node(key, "Gelu", x, approximate=module.approximate)
        if isinstance(module, nn.GELU) and module.approximate == "none" and self.opset >= 9:
            error = self._node(key, "Erf", self._scaled(key, x, "Mul", 0.5**0.5))
            return self._node(key, "Mul", self._scaled(key, x, "Mul", 0.5), self._scaled(key, error, "Add", 1))
        op_type = next((name for kind, name in _ACTIVATIONS.items() if isinstance(module, kind)), None)
        if op_type is None or getattr(module, "dim", 0) is None:
            raise _refuse(key, module, "save has no ONNX form for it; use torch.onnx.export")
        options = {"alpha": getattr(module, "negative_slope", None), "axis": getattr(module, "dim", None)}
        return self._node(key, op_type, x, **options)

    def _linear(self, key: str, module: nn.Linear, x: str) -> str:
        weight, bias = (self._weight(key, module, slot) for slot in ("weight", "bias"))
        is_upright, (alpha, beta) = not getattr(module, "fan_in_fan_out", False), getattr(module, "scales", (1.0, 1.0))
        if self.is_matrix and (bias or self.opset >= 11):
            return self._node(key, "Gemm", x, weight, bias, alpha=alpha, beta=beta, transB=int(is_upright))
        if (alpha, beta) != (1, 1):
            raise _refuse(key, module, "only a Gemm can hold its scales")
        product = self._node(
            key, "MatMul", x, self._node(key, "Transpose", weight, perm=[1, 0]) if is_upright else weight
        )
        return self._node(key, "Add", product, bias) if bias else product

    def _convolution(self, key: str, module: Any, x: str) -> str:
        if module.padding_mode != "zeros":
            raise _refuse(key, module, f"ONNX's Conv has no padding_mode={module.padding_mode!r}")
        kernel = list(current_tensor(module, "weight").shape[2:])

        def per_axis(value: Any) -> list[Any]:
            return list(value) if isinstance(value, (tuple, list)) else [value] * len(kernel)

        options = {"strides": per_axis(module.stride), "dilations": per_axis(module.dilation), "group": module.groups}
        padding = module.padding
        if padding == "same" and not module.transposed:  # onnxruntime has no auto_pad with dilation
            spans = [step * (size - 1) for step, size in zip(options["dilations"], kernel, strict=True)]
            padding = [(span // 2, span - span // 2) for span in spans]
        if isinstance(padding, str):
            options["auto_pad"] = _AUTO_PADS[padding]
        else:
            sides = [(side, side) if isinstance(side, int) else side for side in per_axis(padding)]
            options["pads"] = [side[end] for end in (0, 1) for side in sides]
        if module.transposed:
            options["output_padding"] = per_axis(module.output_padding)
        weights = [self._weight(key, module, slot) for slot in ("weight", "bias")]
        return self._node(
            key, "ConvTranspose" if module.transposed else "Conv", x, *weights, kernel_shape=kernel, **options
        )

    def _norm(self, key: str, module: Any, x: str) -> str:
        statistics = getattr(module, "running_mean", None)
        if isinstance(module, BatchNormBase) != (statistics is not None):
            raise _refuse(key, module, "ONNX's batch norm has running statistics, and its instance norm has none")
        sizes = [getattr(module, name, None) for name in ("normalized_shape", "num_channels", "num_features")]
        ones = torch.ones(next(filter(None, sizes)) if statistics is None else statistics.shape)
        inputs = [x, self._weight(key, module, "weight", ones), self._weight(key, module, "bias", 0 * ones)]
        options: dict[str, Any] = {"epsilon": float(module.eps)}
        if isinstance(module, BatchNormBase):
            inputs += [self._weight(key, module, slot) for slot in ("running_mean", "running_var")]
            momentum = None if module.momentum is None else 1.0 - module.momentum
            return self._node(key, "BatchNormalization", *inputs, **options, momentum=momentum)
        if isinstance(module, nn.LayerNorm):
            return self._node(key, "LayerNormalization", *inputs, **options, axis=-ones.ndim)
        if isinstance(module, nn.GroupNorm):
            return self._node(key, "GroupNormalization", *inputs, **options, num_groups=module.num_groups)
        return self._node(key, "InstanceNormalization", *inputs, **options)
