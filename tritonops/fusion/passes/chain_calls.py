"""The steps of a chain, and the function that takes them: in generated kernels, or else one by one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tritonops._torch import no_dispatch_modes, pytree
from tritonops.autograd.fused import fuse
from tritonops.codegen import builder
from tritonops.codegen.expression import HALVES
from tritonops.errors import ArgumentError
from tritonops.fusion.graph.autocast import is_widened
from tritonops.fusion.passes.examples import size_hints
from tritonops.runtime import modes
from tritonops.runtime.autocast import rules_of
from tritonops.runtime.routes import is_exporting_inference

_EAGER_TYPES = frozenset({Tensor, torch.nn.Parameter, int, float, bool})
_REFUSALS = (ArgumentError, TypeError, IndexError)


@dataclasses.dataclass(eq=False)
class Slot:
    """The place of an operand, or of a step's result. Results count from 0, and operands down from -1."""

    index: int


class _Step(NamedTuple):
    name: str  # the generator's; without one, the function takes its values too
    function: Callable[..., Any]  # of tensors
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    may_autocast: bool


class Steps:
    """Collects the operands and the steps of a chain."""

    def __init__(self) -> None:
        self.operands: list[fx.Node] = []
        self._steps: list[_Step] = []

    def operand(self, node: fx.Node) -> Slot:
        self.operands += [node] * (node not in self.operands)
        return Slot(-1 - self.operands.index(node))

    def add(
        self, name: str, function: Any, args: Sequence[Any], kwargs: Any = None, may_autocast: bool = False
    ) -> Slot:
        self._steps.append(_Step(name, function, tuple(args), kwargs or {}, may_autocast))
        return Slot(len(self._steps) - 1)

    def cast(self, value: Slot, dtype: torch.dtype) -> Slot:
        return self.add("to", Tensor.to, (value, dtype))

    def function(self, name: str, results: Sequence[Slot]) -> Any:
        """Return a function of the operands that gives these results, or the one of them."""
        return _chain_function(name, tuple(self._steps), tuple(slot.index for slot in results))

    def suits_the_generator(self, results: Sequence[Slot]) -> bool:
        """Try the steps on the forms of the operands' examples. Without those, only the call can tell."""

        def stand_in(like: Any) -> Any:
            if isinstance(like, Tensor):
                return torch.empty(size_hints(like.shape), dtype=like.dtype, device="meta")
            return 2 if isinstance(like, (int, torch.SymInt)) else 2.0

        if any("example_value" not in node.meta or "onnx_node" in node.meta for node in self.operands):
            return True
        try:
            with no_dispatch_modes():
                self.function("", results).kernel(
                    None, *(stand_in(each.meta["example_value"]) for each in self.operands)
                )
        except _REFUSALS:
            return False
        return True


def kept(value: Any) -> Any:
    """Mark a value that is also a result, so that backward reads it from there and does not compute it again."""
    if not isinstance(value, builder.Value):
        return value
    stored = value.builder.derive("cast", [value], value.dtype) if value.dtype in HALVES else value
    return value.builder.derive("kept", [stored], value.dtype)


def _filled(argument: Any, values: list[Any]) -> Any:
    return values[argument.index] if isinstance(argument, Slot) else argument


def _take(chain: Sequence[_Step], results: Sequence[int], operands: Sequence[Any], apply: Callable[..., Any]) -> Any:
    values = [None] * len(chain) + list(operands[::-1])
    for place, step in enumerate(chain):
        args = tuple([_filled(arg, values) for arg in step.args])
        values[place] = apply(step, args, {key: _filled(arg, values) for key, arg in step.kwargs.items()})
    return values[results[0]] if len(results) == 1 else tuple([values[index] for index in results])


def _on_tensors(step: _Step, args: Any, kwargs: Any) -> Any:
    return step.function(*args, **kwargs)


def _on_values(step: _Step, args: Any, kwargs: Any, autocast_device: str | None) -> Any:
    """Take a step on the generator's values, with the casts that autocast makes on that device."""
    may_widen = autocast_device and step.may_autocast and pytree.tree_any(_is_half, (args, kwargs))
    if may_widen and is_widened(step.function, args, kwargs, autocast_device or ""):
        args, kwargs = pytree.tree_map_only(_is_half, lambda value: value.float(), (args, kwargs))
    if not step.name:
        return step.function(*args, **kwargs)
    if step.name == "rdiv":
        return builder.call("div", *args[::-1])
    if step.function is Tensor.where:
        return args[0].where(*args[1:], **kwargs)
    return builder.call_function(step.function, step.name, *args, **kwargs)


def _is_half(value: Any) -> bool:
    return isinstance(value, builder.Value) and value.dtype in HALVES


def _chain_function(name: str, chain: Sequence[_Step], results: Sequence[int]) -> Callable[..., Any]:
    """Return a function that runs the chain in generated kernels.

    It takes the steps one by one for a tracer, on a CPU, where that is quicker, and if the generator refuses.
    """

    def expression(autocast: tuple[str, str] | None, *operands: Any) -> Any:
        return _take(chain, results, operands, lambda *call: _on_values(*call, autocast and autocast[0]))  # type: ignore[call-arg]

    def run_chain(*operands: Any) -> Any:
        is_eager = not torch.compiler.is_compiling() and _EAGER_TYPES.issuperset(map(type, operands))
        if (is_eager or is_exporting_inference()) and not refusals:
            device = "cuda" if any(isinstance(each, Tensor) and each.is_cuda for each in operands) else "cpu"
            if device == "cuda" or modes.modes or not is_eager:
                try:
                    return kernel((device, rules_of[device]) if torch.is_autocast_enabled(device) else None, *operands)
                except _REFUSALS as error:
                    result = _take(chain, results, operands, _on_tensors)  # raises, if the operands are at fault
                    refusals.append(str(error))
                    return result
        return _take(chain, results, operands, _on_tensors)

    expression.__name__ = name
    run_chain.__name__ = run_chain.__qualname__ = f"chain_{name}"
    kernel = fuse(expression)
    refusals: list[str] = []
    vars(run_chain).update(refusals=refusals, kernel=kernel)
    return run_chain
