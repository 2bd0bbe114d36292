"""A trace, written down as a straight line of allocations, launches and PyTorch ops, and turned into Python.

A tape knows a tensor as a `View` of a buffer. A buffer is an input, an allocation, or the result of a PyTorch op.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import flop_registry
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonops import _torch
from tritonops.geometry import Ints, span
from tritonops.replay.trace import ALLOCATIONS, Trace, Untraceable
from tritonops.runtime.launching import launch, poisoned
from tritonops.runtime.operands import tensors_in, tiny
from tritonops.runtime.plans import Plan
from tritonops.runtime.relaunching import descriptor_like

Tensor = torch.Tensor
Program = Callable[[list[Tensor]], list[Tensor]]  # empties its argument, so that each input is freed after its last use


@dataclasses.dataclass(eq=False)
class Buffer:
    shape: Ints
    strides: Ints
    dtype: torch.dtype
    device: torch.device
    start: int = 0  # the storage offset that it had in the trace
    is_allocated: bool = False  # by the tape itself, just before its first use

    @property
    def whole(self) -> View:
        return View(self, self.shape, self.strides, 0)


@dataclasses.dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: Ints
    strides: Ints
    offset: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided(self.shape, self.strides, tensor.storage_offset() + self.offset)


@dataclasses.dataclass(frozen=True, eq=False)
class Descriptor:
    base: View
    fields: dict[str, Any]


class Step(NamedTuple):
    function: Any  # `launch`, whose first argument is a plan, or a PyTorch op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Buffer | None, ...] = ()  # of an op, for each tensor that it returns

    @property
    def views(self) -> list[View]:
        return list(_views_in((self.args, tuple(self.kwargs.values()))))


def _views_in(value: Any) -> Iterator[View]:
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from _views_in(item)
    elif isinstance(value, (View, Descriptor)):
        yield value if isinstance(value, View) else value.base


class Tape(NamedTuple):
    inputs: list[Buffer]
    steps: list[Step]
    results: list[View]


class Recorder(Trace):
    """Records work as a tape. Run it on `inputs`: the given tensors, or a blank for one that shares memory.

    The tape takes further inputs before those, like the buffers in `earlier`. `blank_for` gives a tensor for each.
    """

    def __init__(self, tensors: Sequence[Tensor], earlier: Sequence[Buffer] = ()) -> None:
        super().__init__()
        self._buffers: dict[Any, Buffer] = {}
        self._steps: list[Step] = []
        self.inputs: list[Tensor] = []
        self._inputs = [dataclasses.replace(each, start=each.start % 16, is_allocated=False) for each in earlier]
        for tensor in tensors:
            form = tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() // tensor.itemsize
            self.inputs.append(blank(*form) if _memory(tensor) in self._buffers else tensor.detach())
            self._inputs.append(self._add(self.inputs[-1]))

    def blank_for(self, place: int) -> Tensor:
        buffer = self._inputs[place]
        tensor = blank(buffer.shape, buffer.strides, buffer.dtype, buffer.device, buffer.start)
        self._buffers[_memory(tensor)] = buffer
        return tensor

    def _add(self, tensor: Tensor, is_allocated: bool = False) -> Buffer:
        form = tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, int(tensor.storage_offset())
        self._buffers[_memory(tensor)] = buffer = Buffer(*form, is_allocated)
        return buffer

    def view(self, tensor: Tensor) -> View:
        if (buffer := self._buffers.get(_memory(tensor))) is None:
            raise Untraceable("it uses a tensor that is none of its inputs")
        return View(buffer, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()) - buffer.start)

    def _written(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.view(value)
        if isinstance(value, TensorDescriptor):
            return Descriptor(self.view(value.base), vars(value) | {"base": None})
        if isinstance(value, (tuple, list)) and not isinstance(value, torch.Size):
            items = map(self._written, value)
            return list(items) if isinstance(value, list) else tuple.__new__(type(value), items)
        return value

    def launch(self, plan: Plan, operands: tuple[Any, ...]) -> None:
        self.note(launch, dataclasses.replace(plan, is_bound=True), *operands)

    def note(self, function: Any, *args: Any) -> None:
        self._steps.append(Step(function, self._written(args), {}))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Untraceable("it draws random numbers")
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if op.overloadpacket in ALLOCATIONS:
            self._add(result, is_allocated=True)
            return result
        made = tensors_in(result)
        if _torch.schema_of(op).is_mutable or any(_memory(tensor) not in self._buffers for tensor in made):
            operands = self._written(tuple(args)), {key: self._written(arg) for key, arg in (kwargs or {}).items()}
            results = tuple(None if _memory(tensor) in self._buffers else self._add(tensor) for tensor in made)
            self._steps.append(Step(op, *operands, results))
        return result

    def tape(self, results: Sequence[View]) -> Tape:
        return Tape(self._inputs, self._steps, list(results))


def _memory(tensor: Tensor) -> tuple[StorageWeakRef, torch.dtype]:
    return StorageWeakRef(tensor.untyped_storage()), tensor.dtype


def blank(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device, start: int) -> Tensor:
    """Return an empty tensor that is aligned as one whose first element is the `start`th of memory."""
    if not start % 16:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    memory = torch.empty(start % 16 + span(shape, strides), dtype=dtype, device=device)
    return memory.as_strided(shape, strides, start % 16).detach()


def signature(tape: Tape) -> str:
    """Return a text that is equal for tapes that compute the same from the same inputs."""
    buffers = [*tape.inputs, *(view.buffer for step in tape.steps for view in step.views)]
    buffers += [view.buffer for view in tape.results]
    numbers = {buffer: number for number, buffer in enumerate(dict.fromkeys(buffers))}
    return repr((tape, [numbers[buffer] for buffer in buffers]))


def split_off_constants(tape: Tape, constant: Collection[Buffer]) -> tuple[Tape, Tape]:
    """Split off the steps that depend on these inputs alone. The rest takes their results after its own inputs.

    A launch does not say which operands it writes, but in a forward ours write only to untouched buffers.
    """
    constant, seen = set(constant), set(tape.inputs)
    varying = {view.buffer for view in tape.results}
    varying |= {step.views[0].buffer for step in tape.steps if step.results == (None,)}  # written in place
    once, always = [], []
    for step in tape.steps:
        views = step.views
        fresh = [view for view in views if view.buffer not in seen]
        made = {view.buffer for view in fresh} | {buffer for buffer in step.results if buffer}
        read = {view.buffer for view in views} - made
        is_whole = all(math.prod(view.shape) == math.prod(view.buffer.shape) for view in fresh)
        seen |= made
        if read and made and read <= constant and is_whole and varying.isdisjoint(read | made):
            constant |= made
            once.append(step)
        else:
            always.append(step)
    touched = {view.buffer for step in once for view in step.views}
    made = {buffer for step in once for buffer in (*step.results, *touched) if buffer} - set(tape.inputs)
    kept = list(dict.fromkeys(view.buffer for step in always for view in step.views if view.buffer in made))
    sources = [buffer for buffer in tape.inputs if buffer in touched]
    return Tape(sources, once, [buffer.whole for buffer in kept]), Tape(tape.inputs + kept, always, tape.results)


def with_constants_copied_out(tape: Tape, constant: Collection[Buffer]) -> Tape:
    """Return copies of the results that depend on these inputs alone, so that the originals can be split off.

    The hook of `weight_norm` leaves such a result in each layer. All are copied in one step.
    """
    once, _ = split_off_constants(tape._replace(results=[]), constant)
    made = {buffer for step in once.steps for buffer in (*step.results, *(view.buffer for view in step.views))}
    returned = [view.buffer for view in tape.results if view.buffer in made and view.buffer not in tape.inputs]
    copies = {buffer: dataclasses.replace(buffer, is_allocated=True, start=0) for buffer in returned}
    if not copies:
        return tape
    step = Step(_torch.copy_each_op, ([each.whole for each in copies.values()], [each.whole for each in copies]), {})
    results = [dataclasses.replace(view, buffer=copies.get(view.buffer, view.buffer)) for view in tape.results]
    return Tape(tape.inputs, [*tape.steps, step], results)


def without_gemms(tape: Tape) -> Tape:
    """Drop the GEMMs that are left to PyTorch, so that in a dry run they only allocate their results, as ours do."""
    is_gemm = [getattr(step.function, "overloadpacket", None) in flop_registry for step in tape.steps]
    for step in itertools.compress(tape.steps, is_gemm):
        for buffer in filter(None, step.results):
            buffer.is_allocated = True
    return tape._replace(steps=[step for step, skip in zip(tape.steps, is_gemm, strict=True) if not skip])


def launches_of(tape: Tape) -> list[tuple[Plan, tuple[Any, ...]]]:
    """List a tape's launches with stand-ins for their operands, to be compiled."""

    def operand(value: Any) -> Any:
        if isinstance(value, View):
            return tiny(
                value.buffer.dtype, bool((value.buffer.start + value.offset) * value.buffer.dtype.itemsize % 16)
            )
        if isinstance(value, Descriptor):
            return descriptor_like(value.fields, operand(value.base))
        return tuple.__new__(type(value), map(operand, value)) if isinstance(value, tuple) else value

    return [(step.args[0], operand(step.args[1:])) for step in tape.steps if step.function is launch]


class _Writer:
    def __init__(self, tape: Tape, sanitizes: bool) -> None:
        self.sanitizes = sanitizes
        self.contexts: list[Callable[[], Any]] = []
        if any(step.function is not launch for step in tape.steps):  # they are recorded as autocast had made them
            self.contexts.append(_torch.no_autocast)
        # Inductor's allocators skip the dispatcher, and so any mode, and take the current device.
        devices, self.allocate = {view.buffer.device for step in tape.steps for view in step.views}, None
        if len(devices) == 1 and not _torch.count_dispatch_modes():
            (device,) = devices
            self.allocate = _torch.EMPTY_STRIDED[device.type]
            self.contexts += [functools.partial(torch.cuda.device, device.index)] * (device.type == "cuda")
        self.names = {buffer: f"t{number}" for number, buffer in enumerate(tape.inputs)}
        self.scope: dict[str, Any] = {"launch": launch, "empty": torch.empty_strided, "poisoned": poisoned}
        self.scope |= {"descriptor": descriptor_like, "new": tuple.__new__, "tensors_in": tensors_in}
        self.lines = [f"[{', '.join(self.names.values())}] = inputs", "inputs.clear()"]

    def constant(self, value: Any) -> str:
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def buffer(self, buffer: Buffer) -> str:
        if buffer not in self.names:
            self.names[buffer] = name = f"t{len(self.names)}"
            if buffer.is_allocated:
                form, dtype = f"{buffer.shape}, {buffer.strides}", self.constant(buffer.dtype)
                new = f"empty({form}, dtype={dtype}, device={self.constant(buffer.device)})"
                new = f"{self.constant(self.allocate)}({form}, {dtype})" if self.allocate else new
                self.lines.append(f"{name} = poisoned({new})" if self.sanitizes else f"{name} = {new}")
        return self.names[buffer]

    def text(self, value: Any, as_pointer: bool) -> str:
        """Write a value as Python. With `as_pointer` only the address matters, so a buffer can stand for its view."""
        if isinstance(value, View):
            name = self.buffer(value.buffer)
            if value == value.buffer.whole or (as_pointer and not value.offset):
                return name
            return f"{name}.as_strided({value.shape}, {value.strides}, {name}.storage_offset() + {value.offset})"
        if isinstance(value, Descriptor):
            return f"descriptor({self.constant(value.fields)}, {self.text(value.base, as_pointer)})"
        if not any(_views_in(value)):
            return self.constant(value)
        items = "".join(f"{self.text(item, as_pointer)}, " for item in value)
        if type(value) in (tuple, list):
            return f"({items})" if type(value) is tuple else f"[{items}]"
        return f"new({self.constant(type(value))}, ({items}))"

    def step(self, step: Step) -> None:
        as_pointer = step.function is launch and not self.sanitizes
        operands = [self.text(arg, as_pointer) for arg in step.args]
        operands += [f"{key}={self.text(arg, False)}" for key, arg in step.kwargs.items()]
        call = f"{'launch' if step.function is launch else self.constant(step.function)}({', '.join(operands)})"
        if any(step.results):
            names = ", ".join(self.buffer(buffer) if buffer else "_" for buffer in step.results)
            is_single = [str(result.type) for result in _torch.schema_of(step.function).returns] == ["Tensor"]
            call = f"{names} = {call}" if is_single else f"[{names}] = tensors_in({call})"
        self.lines.append(call)


def as_program(tape: Tape, sanitizes: bool) -> Program:
    """Turn a tape into a function that allocates each buffer at its first use, and drops it after its last."""
    writer, returned = _Writer(tape, sanitizes), {view.buffer for view in tape.results}
    last_use = dict.fromkeys(tape.inputs, -1)
    for place, step in enumerate(tape.steps):
        last_use |= dict.fromkeys([*(view.buffer for view in step.views), *filter(None, step.results)], place)
    spent: dict[int, list[Buffer]] = {}
    for buffer, place in last_use.items():
        spent.setdefault(place, []).extend([] if buffer in returned else [buffer])
    for place in range(-1, len(tape.steps)):
        if place >= 0:
            writer.step(tape.steps[place])
        if spent.get(place):
            writer.lines.append(f"del {', '.join(map(writer.buffer, spent[place]))}")
    results = ", ".join([writer.text(view, False) for view in tape.results])
    writer.lines.append(f"return [{results}]")
    for context in writer.contexts:
        writer.lines = [f"with {writer.constant(context)}():", *(f"    {line}" for line in writer.lines)]
    source = "\n    ".join(["def replay(inputs):", *writer.lines])
    exec(compile(source, "<tritonops tape>", "exec"), writer.scope)
    return writer.scope.pop("replay")
