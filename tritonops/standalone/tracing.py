"""Records an imported model's inference as a tape that holds nothing but launches of our kernels.

What depends on the weights alone is computed here, on the CPU. PyTorch's copies and plain products become launches of
ours. Any other work on an activation makes the model `Untraceable`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

import tritonops
from tritonops import _torch
from tritonops.autograd.common.operator import Operator
from tritonops.codegen import plans
from tritonops.codegen.binding import bind, with_result_strides
from tritonops.codegen.formula import Formula
from tritonops.offline.modes import dry_run
from tritonops.onnx_import.errors import first_line
from tritonops.onnx_import.module import OnnxModule, current_dtype, program_call
from tritonops.replay.tape import Buffer, Recorder, Tape, split_off_constants
from tritonops.replay.trace import ALLOCATIONS, Untraceable
from tritonops.runtime import Launch, Plan, Target, modes
from tritonops.runtime.operands import tensors_in

aten = torch.ops.aten


class Constant(NamedTuple):
    content: bytes  # of the tensor's whole storage
    misalignment: int  # of that storage, in bytes past a multiple of 16. The plans have counted on it


class Inference(NamedTuple):
    """A model as two tapes. `preparation` runs once, and `tape` reads its results at every call."""

    preparation: Tape
    tape: Tape
    inputs: list[Buffer]
    outputs: list[Tensor]  # for their shapes and dtypes
    output_buffers: list[Buffer]
    constants: dict[Buffer, Constant]
    origins: dict[Plan, tuple[str, Launch]]  # of each step's plan: the ONNX node, and the launch to compile


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


class _Tracer(Recorder):
    """A tensor varies if it is an input or was allocated for a launch. Any other is a constant, and has real values."""

    def __init__(self, inputs: Sequence[Tensor], target: Target) -> None:
        self._varying: dict[StorageWeakRef, int] = {}  # with the number of steps before its allocation
        super().__init__(inputs)
        self.target, self.node = target, ""
        self.constants: dict[Buffer, Constant] = {}
        self.origins: dict[Plan, tuple[str, Launch]] = {}
        self.copied_into: list[Buffer] = []

    def _add(self, tensor: Tensor, is_allocated: bool = False) -> Buffer:
        self._varying[_storage(tensor)] = len(self._steps)
        return super()._add(tensor, is_allocated)

    def varies(self, *values: Any) -> bool:
        return any(_storage(tensor) in self._varying for tensor in tensors_in(values))

    def view(self, tensor: Tensor) -> Any:
        if not self.varies(tensor) and (_storage(tensor), tensor.dtype) not in self._buffers:
            self._inputs.append(buffer := super()._add(tensor))
            with _torch.no_dispatch_modes():
                memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
                self.constants[buffer] = Constant(memory.numpy().tobytes(), memory.data_ptr() % 16)
        return super().view(tensor)

    def _forget(self, tensor: Tensor) -> None:
        self._buffers = {key: buffer for key, buffer in self._buffers.items() if key[0] != _storage(tensor)}

    def launch(self, plan: Plan, operands: tuple[Any, ...]) -> None:
        super().launch(plan, operands)
        self.origins[self._steps[-1].args[0]] = self.node, modes.modes[-1].execute(plan, operands)

    def note(self, function: Any, *args: Any) -> None:
        if function == self.fold:
            self.fold(*args)
        else:
            super().note(function, *args)

    def fold(self, definition: type[Operator], results: Any, args: tuple[Any, ...]) -> None:
        """If one of our ops has read only constants, drop its launches, and make constants of its results."""
        made = tensors_in(results)
        is_whole = all(result.untyped_storage().nbytes() == result.nbytes for result in made)  # not part of a `cat`
        if self.varies(args) or not (made and is_whole) or "!" in definition.schema:
            return
        del self._steps[min(self._varying.pop(_storage(result)) for result in made) :]
        with _torch.no_dispatch_modes():
            values = definition.from_flat(*args).reference()
            for result, value in zip(*map(_torch.pytree.tree_leaves, (results, values)), strict=True):
                if result is not None:
                    self._forget(result.copy_(value))

    def copy(self, destination: Tensor, source: Tensor) -> Tensor:
        if not self.varies(destination):
            raise Untraceable("it writes to a constant")
        if destination.numel():
            source = source.expand(destination.shape)
            binding = with_result_strides(bind(_cast_to(destination.dtype), (source,)), destination.stride())
            plans.run(binding, self.target, (source,), (destination,))
            self.copied_into.append(self.view(destination).buffer)
        return destination

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.overloadpacket in ALLOCATIONS or torch.Tag.nondeterministic_seeded in op.tags:
            return super().__torch_dispatch__(op, types, args, kwargs)
        if not self.varies(args, kwargs):
            for tensor in tensors_in(args, kwargs) if _torch.schema_of(op).is_mutable else ():
                self._forget(tensor)  # The launches so far keep the values that they saw.
            return op(*args, **kwargs)
        if (op.is_view or op is _torch.untracked_view) and op is not aten.view.dtype:
            return op(*args, **kwargs)
        if op is aten._local_scalar_dense.default:
            raise Untraceable(_READS_VALUES)
        if op not in _TRANSLATIONS:
            raise Untraceable(f"it needs {op.overloadpacket}, for which we have no kernel")
        with self:
            return _TRANSLATIONS[op](self, *args, **kwargs)


_READS_VALUES = "it reads the values of an activation on the host"


class _NoHostReads(TorchFunctionMode):
    """Stops the reads that never reach the dispatcher, and so would quietly return what the memory happens to hold."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and self.tracer.varies(args[0]):
            raise Untraceable(_READS_VALUES)
        return function(*args, **(kwargs or {}))


@functools.cache
def _cast_to(dtype: torch.dtype) -> Formula:
    return Formula("copy", lambda input: input.to(dtype))


def _copied(tracer: _Tracer, x: Tensor, **options: Any) -> Tensor:
    form = {name: value for name, value in options.items() if name in ("dtype", "memory_format") and value is not None}
    return tracer.copy(torch.empty_like(x, **form), x)


def _filled(tracer: _Tracer, x: Tensor, value: float = 0) -> Tensor:
    return tracer.copy(x, torch.full((), value, dtype=x.dtype))


def _padded(tracer: _Tracer, x: Tensor, sides: Sequence[int], value: float = 0) -> Tensor:
    shape, inner = list(x.shape), [slice(None)] * x.ndim
    for axis, before, after in zip(range(x.ndim - 1, -1, -1), sides[::2], sides[1::2], strict=False):
        shape[axis] += before + after
        x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        inner[axis] = slice(max(before, 0), max(before, 0) + x.shape[axis])
    y = _filled(tracer, x.new_empty(shape), value)
    tracer.copy(y[tuple(inner)], x)
    return y


def _addmm(_: _Tracer, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if bias.shape == b.shape[1:] and beta == 1:
        return tritonops.linear(a, b.t(), bias, alpha=alpha)
    return tritonops.matmul(a, b, alpha=alpha, residual=bias if beta else None, beta=beta)


def _convolution(_: _Tracer, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = options
    stride, padding, dilation = (each[0] if len(each) == 1 else tuple(each) for each in (stride, padding, dilation))
    if transposed:
        return tritonops.conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return tritonops.conv(x, weight, bias, stride, padding, dilation, groups)


# Each takes the tracer, and then the op's arguments.
_TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.copy_.default: lambda tracer, destination, source, *_: tracer.copy(destination, source),
    **dict.fromkeys((aten._to_copy.default, aten.clone.default), _copied),
    **dict.fromkeys((aten.fill_.Scalar, aten.zero_.default), _filled),
    aten.new_zeros.default: lambda tracer, x, shape, dtype=None, **_: _filled(tracer, x.new_empty(shape, dtype=dtype)),
    aten.constant_pad_nd.default: _padded,
    aten.cat.default: lambda _, *args: tritonops.cat(*args),
    **dict.fromkeys((aten.mm.default, aten.bmm.default), lambda _, a, b: tritonops.matmul(a, b)),
    aten.addmm.default: _addmm,
    aten.convolution.default: _convolution,
}


class _Walker(fx.Interpreter):
    """Tells the tracer which ONNX node it is in."""

    def __init__(self, program: fx.GraphModule, tracer: _Tracer) -> None:
        super().__init__(program)
        self.tracer, self.extra_traceback = tracer, False

    def run_node(self, node: fx.Node) -> Any:
        self.tracer.node = node.meta.get("onnx_node") or node.name
        return super().run_node(node)


def trace_inference(module: OnnxModule, inputs: Sequence[Tensor], target: Target) -> Inference:
    """Record `module` on inputs of these shapes. Its inputs and outputs are contiguous, and of the file's types.

    Raises:
        Untraceable: A node needs more than our kernels. The message names it.
    """
    program, weights, training = program_call(module)
    tracer = _Tracer([torch.empty(each.shape, dtype=each.dtype) for each in inputs], target)
    with dry_run(target, compile=False):
        planning = modes.modes[-1]
    mode = modes.Mode(planning.target, planning.execute, fill_in=tracer.fold, is_dry=True)
    outputs: dict[Buffer, Tensor] = {}
    try:
        with torch.no_grad(), modes.entered(mode), _NoHostReads(tracer), tracer:
            operands = []
            for port, x in zip(module._onnx_inputs, tracer.inputs, strict=True):
                tracer.node = f"input {port.name!r}"
                operands.append(x.to(current_dtype(module, port) or x.dtype))
            results = _Walker(program, tracer).run(weights, training, *operands)
            for port, y in zip(module._onnx_outputs, results, strict=True):
                tracer.node = f"output {port.name!r}"
                if not isinstance(y, Tensor):
                    raise Untraceable("it is no tensor")
                if y.dtype != (port.dtype or y.dtype) or not _can_be_the_callers(tracer, y, outputs):
                    y = tracer.copy(torch.empty(y.shape, dtype=port.dtype or y.dtype), y)
                outputs[tracer.view(y).buffer] = y
    except (Untraceable, RuntimeError, ValueError, LookupError, TypeError) as error:
        raise Untraceable(f"node {tracer.node}: {first_line(error)}") from error
    # The split takes a buffer's first writer for its only one, so it must leave alone what a copy writes part of.
    tape = tracer.tape([buffer.whole for buffer in (*outputs, *tracer.copied_into)])
    preparation, tape = split_off_constants(tape, tracer.constants)
    given = tape.inputs[: len(inputs)]
    return Inference(preparation, tape, given, list(outputs.values()), list(outputs), tracer.constants, tracer.origins)


def _can_be_the_callers(tracer: _Tracer, y: Tensor, taken: dict[Buffer, Tensor]) -> bool:
    """Whether a result is all of a buffer of its own, in order, so that the launches can write it for the caller."""
    if not tracer.varies(y) or not y.is_contiguous() or y.untyped_storage().nbytes() != y.nbytes:
        return False
    buffer = tracer.view(y).buffer
    return buffer.is_allocated and buffer not in taken
