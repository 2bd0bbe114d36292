"""A user's ONNX model as cases: each distinct layer, and the whole."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx

from tritonops import onnx_import
from tritonops._torch import pytree
from tritonops.bench import rivals
from tritonops.bench.cases import COMPILED, EAGER, LAYOUTS, Case, Maker, Workload
from tritonops.fusion.counting import counted
from tritonops.onnx_import.errors import OnnxError, first_line
from tritonops.onnx_import.module import program_call
from tritonops.runtime import Launch, Target, record

Tensor = torch.Tensor

_KEPT = 2**16  # elements. A smaller weight keeps its values, which may have to be positive or in order.
_PLAIN = (Tensor, int, float, str, type(None))


class Model(NamedTuple):
    path: Path
    inputs: Sequence[Tensor]
    dynamic_batch: bool = False

    def load(self, fuse: bool = True, dtype: torch.dtype | None = None) -> onnx_import.OnnxModule:
        return onnx_import.load(self.path, fuse=fuse, dtype=dtype, dynamic_batch=self.dynamic_batch)

    def inputs_as(self, dtype: torch.dtype | None, device: str = "cpu") -> list[Tensor]:
        return [each.to(device, dtype if each.is_floating_point() else None) for each in self.inputs]


class Call(NamedTuple):
    """One call of a model's program that launches kernels."""

    layer: str  # the ONNX node that it comes from
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    launches: list[Launch]


def calls_of(module: onnx_import.OnnxModule, inputs: Sequence[Tensor], target: Target) -> list[Call]:
    """List a model's calls that launch kernels. Each also runs on PyTorch, so that sizes from values are right."""
    (program, weights, modes), calls = program_call(module), []

    class Walker(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            layer = node.meta.get("onnx_node") or node.name
            try:
                value = super().run_node(node)
            except (RuntimeError, ValueError, LookupError) as error:
                raise OnnxError(f"node {layer} failed: {first_line(error)}") from error
            if node.op in ("call_function", "call_module"):
                function: Any = self.fetch_attr(str(node.target)) if node.op == "call_module" else node.target
                args, kwargs = self.fetch_args_kwargs_from_env(node)
                with counted(target), record() as launches:
                    function(*args, **kwargs)
                calls.extend(
                    [Call(layer, function, pytree.tree_map(_slimmed, (args, kwargs)), launches)] * bool(launches)
                )
            return value

    constants = {id(tensor) for tensor in (*weights, *program.buffers())}

    def _slimmed(value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        if id(value) not in constants:
            return _Noise(tuple(value.shape), 1.0, True)
        return value if value.numel() <= _KEPT else _Noise(tuple(value.shape), float(value.std()), value.requires_grad)

    walker = Walker(program)
    walker.extra_traceback = False
    with torch.no_grad():
        walker.run(weights, modes, *inputs)
    return calls


class _Noise:
    """Stands for a tensor of this shape. It is no tuple, so that it is a leaf of a call's arguments."""

    def __init__(self, shape: tuple[int, ...], std: float, requires_grad: bool) -> None:
        self.shape, self.std, self.requires_grad = shape, std, requires_grad


def _laid_out(tensor: Tensor, make: Maker) -> Tensor:
    tensor = tensor.detach().to(make.device, make.dtype if tensor.is_floating_point() else None)
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if make.channels_last and tensor.ndim > 3 else tensor


def _layer_workload(function: Callable[..., Any], arguments: Any, backward: bool, make: Maker) -> Workload:
    leaves, structure = pytree.tree_flatten(arguments)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, (Tensor, _Noise))]

    def tensor(leaf: Any) -> Tensor:
        if isinstance(leaf, Tensor):
            return _laid_out(leaf, make)
        return make._replace(channels_last=make.channels_last and len(leaf.shape) > 3).noise(*leaf.shape, std=leaf.std)

    def ours(*tensors: Tensor) -> Any:
        filled = list(leaves)
        for place, each in zip(places, tensors, strict=True):
            filled[place] = each
        args, kwargs = pytree.tree_unflatten(filled, structure)
        return function(*args, **kwargs)

    inputs = [tensor(leaves[place]) for place in places]
    wanted = [index for index, place in enumerate(places) if leaves[place].requires_grad] if backward else None
    work = Workload(ours, None, inputs, wanted or None, is_smooth=not backward)
    if make.values:
        graph = rivals.traced(ours, inputs)
        work.theirs, work.exact = (rivals.placed(graph, make.device, dtype) for dtype in (make.dtype, torch.float32))
    return work


def _whole_workload(model: Model, backward: bool, make: Maker) -> Workload:
    inputs = [_laid_out(each, make) for each in model.inputs]
    ours = make.module(model.load())
    work = Workload(ours, None, inputs, [] if backward else None, is_smooth=False, is_deep=True)
    if make.values:
        plain = make._replace(device="cpu").module(model.load(fuse=False)).float()  # with its weights rounded as ours
        names = [name for name, _ in (*plain.named_parameters(), *plain.named_buffers())]

        def state() -> list[Tensor]:
            return [*plain.parameters(), *plain.buffers()]

        def call(*tensors: Tensor) -> Any:
            return torch.func.functional_call(plain, dict(zip(names, tensors, strict=False)), tensors[len(names) :])

        def rival(dtype: torch.dtype) -> rivals.WithWeights:
            copies = [each.detach().to(make.device, dtype if each.is_floating_point() else None) for each in state()]
            weights = [
                torch.nn.Parameter(new) if old.requires_grad else new for new, old in zip(copies, state(), strict=True)
            ]
            return rivals.WithWeights(rivals.placed(graph, make.device, dtype), weights)

        graph = rivals.traced(call, [*state(), *inputs])
        work.theirs, work.exact = rival(make.dtype), rival(torch.float32)
    return work


def _layers(model: Model, target: Target) -> Iterator[tuple[str, Call]]:
    """Yield a model's layers, with equal ones as one. Branches and loops are left to the whole."""
    alike: dict[str, list[Call]] = {}
    for call in calls_of(model.load(fuse=False, dtype=torch.float32), model.inputs_as(torch.float32), target):
        if all(isinstance(leaf, (*_PLAIN, _Noise)) for leaf in pytree.tree_leaves(call.arguments)):
            form = pytree.tree_map(lambda leaf: getattr(leaf, "shape", leaf), call.arguments)
            alike.setdefault(repr((call.function, form)), []).append(call)
    names: list[str] = []
    for first, *rest in alike.values():
        names.append(first.layer)
        again = names.count(first.layer)
        name = re.sub(r"^'(.*)' \((.*)\)$", r"\2 \1", first.layer)  # the operator first
        yield name + f" #{again}" * (again > 1) + f" ×{len(rest) + 1}" * bool(rest), first


def model_cases(model: Model, target: Target, dtype: str, layouts: Sequence[str], backward: bool) -> list[list[Case]]:
    """Make two waves: the layers, then the whole in both layouts, so that each side meets its best."""
    step, name = "forward + backward" if backward else "forward", model.path.name
    layers = [
        Case("layers", layer, step, dtype, layout, functools.partial(_layer_workload, *call[1:3], backward))
        for layer, call in _layers(model, target)
        for layout in layouts
    ]
    build = functools.partial(_whole_workload, model, backward)
    whole = [Case("whole model", name, step, dtype, layout, build, "", (EAGER, COMPILED), 900) for layout in LAYOUTS]
    return [layers, whole]
