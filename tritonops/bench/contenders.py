"""A call of a user's model, and the copies of the model that contend on it. The model itself never runs."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tritonops import _torch
from tritonops._torch import pytree
from tritonops.autograd.common.exporting import as_if_exporting
from tritonops.bench.cases import CHANNELS_LAST, Workload, cudnn_searching
from tritonops.fusion.counting import on_cpu, scratch_copy
from tritonops.fusion.fallback import options_in
from tritonops.fusion.optimized import optimize, unoptimized
from tritonops.runtime.accuracy import arithmetic_name
from tritonops.runtime.operands import tensors_in

Casts = tuple[tuple[str, torch.dtype], ...]  # the kinds of device that autocast is on for, with their dtypes


def current_casts() -> Casts:
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind))


def in_layout(tensor: Tensor, layout: str) -> Tensor:
    """Return images, volumes and their filters in one of `LAYOUTS`, and any other tensor as it is."""
    if tensor.ndim not in (4, 5) or tensor.layout != torch.strided or not layout:
        return tensor
    last = torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
    return tensor.to(memory_format=last) if layout == CHANNELS_LAST else tensor.contiguous()


def is_imported(module: nn.Module) -> bool:
    return hasattr(module, "_with_fusion")


def _unfused(module: Any) -> nn.Module:
    """Undo `optimize` and the importer's fusion throughout a private copy."""
    module = unoptimized(module)
    if is_imported(module):
        return module._with_fusion(False)
    if not isinstance(module, torch.jit.ScriptModule):
        module._modules.update({name: _unfused(child) for name, child in module._modules.items() if child is not None})
    return module


class Generators:
    """The state of every random generator that a model on this device may draw from."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._own, self._others = self._of_torch(), (random.getstate(), np.random.get_state())

    def _of_torch(self) -> list[Tensor]:
        return [
            torch.get_rng_state(),
            *([torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []),
        ]

    def have_moved(self) -> bool:
        return not all(map(torch.equal, self._own, self._of_torch()))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        torch.set_rng_state(self._own[0])
        for state in self._own[1:]:
            torch.cuda.set_rng_state(state, self._device)
        random.setstate(self._others[0])
        np.random.set_state(self._others[1])


@dataclasses.dataclass
class Subject:
    """A call to measure. With `is_counted`, its copies are on the CPU, and hold no values."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    backward: bool
    casts: Casts
    device: torch.device
    is_counted: bool
    freeze: bool = False  # of a model that is yet to be optimized
    is_parked: bool = False  # its tensors wait on the CPU, but for scalars
    cotangents: list[Tensor] = dataclasses.field(default_factory=list)  # which every contender gets

    @property
    def tensors(self) -> list[Tensor]:
        return [*tensors_in(self.args, self.kwargs), *self.model.parameters(), *self.model.buffers()]

    @property
    def arithmetic(self) -> str:
        """Name the coarsest arithmetic of the call, as `accuracy.TOLERANCE` does."""
        dtypes = {tensor.dtype for tensor in self.tensors} | {dtype for _, dtype in self.casts}
        order = torch.bfloat16, torch.float16, torch.float32, torch.float64
        dtype = next((each for each in order if each in dtypes), torch.float32)
        switches: Any = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
        return arithmetic_name(dtype, dtype == torch.float32 and any(s.fp32_precision == "tf32" for s in switches))

    def place(self, tensor: Tensor) -> Tensor:
        if self.is_counted:
            return on_cpu(tensor)
        value = tensor.detach().to(self.device if self.is_parked and tensor.ndim else tensor.device, copy=True)
        return nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value

    def private(self, argument: Any) -> Any:
        """Copy an argument that a call may change: a generator, or an object with tensors, such as a dataclass."""
        if isinstance(argument, (torch.Generator, np.random.Generator, np.random.RandomState)):
            return copy.deepcopy(argument)
        if isinstance(argument, Tensor) or not tensors_in(getattr(argument, "__dict__", None)):
            return argument
        if isinstance(argument, nn.Module):
            return scratch_copy(argument, self.place)
        vars(copied := copy.copy(argument)).update(pytree.tree_map_only(Tensor, self.place, vars(argument)))
        return copied

    def eager(self, layout: str = "", is_exact: bool = False) -> Contender:
        """Make a copy that runs on PyTorch's kernels alone. An exact one has float32 at least, and no TF32."""
        model = _unfused(scratch_copy(self.model, self.place))
        for weight in model.parameters():
            if layout and not nn.parameter.is_lazy(weight):
                weight.data = in_layout(weight.data, layout)
        widens = is_exact and self.arithmetic != "fp64"
        return Contender(self, model.float() if widens else model, layout, is_plain=True, widens=widens)

    def ours(self, is_tuned: bool = False) -> Contender:
        """Make a fused copy. Only a tuned one keeps the user's switches for timed choices."""
        model: Any = scratch_copy(self.model, self.place)
        if not is_imported(model):
            model = optimize(model, freeze=self.freeze or None)
        for options in options_in(model):
            options.tune &= is_tuned
        return Contender(self, model, searches=is_tuned and torch.backends.cudnn.benchmark)


class Contender(nn.Module):
    """A copy of the model, as a function from the call's tensors to the floating-point tensors among its results."""

    def __init__(
        self,
        subject: Subject,
        model: nn.Module,
        layout: str = "",
        is_plain: bool = False,
        widens: bool = False,
        searches: bool = True,
    ) -> None:
        super().__init__()
        self.subject, self.model, self.layout = subject, model, layout
        self._is_plain, self._widens, self._searches = is_plain, widens, searches
        leaves, self._structure = pytree.tree_flatten((subject.args, subject.kwargs))
        self._leaves = list(map(subject.private, leaves))
        self.results = 0  # how many its last forward has returned
        self._call: list[Callable[..., Any]] = [model]  # in a list, or it would be a second submodule

    def compiled(self, backend: str) -> Contender:
        """Give the model to torch.compile. Dynamo keeps its graphs on a function's code, so that is a new one."""
        model = self.model

        def call(*args: Any, **kwargs: Any) -> Any:
            return model(*args, **kwargs)

        fresh = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
        self._call = [torch.compile(fresh, dynamic=False, backend=backend)]
        return self

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        # A leaf may not be written to, and the model may write to its input.
        given = (_torch.untracked_view(each, each.shape) if each.requires_grad else each for each in tensors)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        with contextlib.ExitStack() as stack:
            for kind, dtype in () if self._widens else self.subject.casts:
                stack.enter_context(torch.autocast(kind, dtype))
            stack.callback(torch.clear_autocast_cache)  # or, inside the caller's autocast, it would outlive the step
            results = pytree.tree_leaves(self._call[0](*args, **kwargs))
        fields = [each if isinstance(each, Tensor) else getattr(each, "__dict__", None) for each in results]
        floats = [tensor for tensor in tensors_in(fields) if tensor.is_floating_point()]
        self.results = len(floats)
        return floats

    def workload(self) -> Workload:
        """Make its work, on inputs of its own."""
        subject, given = self.subject, [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        inputs = [in_layout(subject.place(tensor), self.layout) for tensor in given]
        wanted = [place for place, tensor in enumerate(given) if tensor.requires_grad] if subject.backward else None
        prepares = not subject.backward and any(options.freeze for options in options_in(self.model))
        options: Any = {"is_smooth": False, "is_deep": True, "prepares": prepares, "_cotangents": subject.cotangents}
        return Workload(self, None, inputs, wanted, **options)

    def run_forward(self) -> list[Tensor]:
        work = self.workload()
        inputs = [each.requires_grad_(place in (work.wanted or ())) for place, each in enumerate(work.inputs)]
        with torch.set_grad_enabled(self.subject.backward):
            return self(*inputs)

    def step(self) -> Callable[[], list[Any]]:
        """Return the call to time, which gives the results and then the gradients."""
        return self.workload().step(self, self._widens, values=not self.subject.is_counted)

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Set the switches that it runs under."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(cudnn_searching(self._searches))
            if self._is_plain:
                stack.enter_context(as_if_exporting())
            for switches in (torch.backends.cudnn.conv, torch.backends.cuda.matmul) * self._widens:  # type: ignore[attr-defined]
                if switches.fp32_precision == "tf32":
                    stack.callback(setattr, switches, "fp32_precision", "tf32")
                    switches.fp32_precision = "ieee"
            yield

    @contextlib.contextmanager
    def without(self, names: list[str]) -> Iterator[None]:
        """Put these modules, but not their children, in eval mode."""
        modules = [module for module in map(self.model.get_submodule, names) if module.training]
        for module in modules:
            module.training = False
        try:
            yield
        finally:
            for module in modules:
                module.training = True

    def random_modules(self) -> list[str]:
        """Run a forward, and name the modules whose own code draws random numbers."""
        found: dict[str, None] = {}
        running, generators = [""], [Generators(self.subject.device)]

        def look(entered: str | None) -> None:
            if generators[0].have_moved():
                found[running[-1]], generators[0] = None, Generators(self.subject.device)
            running[:] = running[:-1] if entered is None else [*running, entered]

        imported = {inner for module in self.model.modules() if is_imported(module) for inner in module.children()}
        hidden = {inner for module in imported for inner in module.modules()}  # a hook would change the program
        with contextlib.ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if module not in hidden and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: look(name)))
                    hooks.enter_context(module.register_forward_hook(lambda *_: look(None), always_call=True))
            self.run_forward()
        return list(found)
