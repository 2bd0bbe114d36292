"""Launches, FLOPs and bytes of a model's step, without a GPU, a compiler or the arithmetic.

Our kernels and PyTorch's are counted alike: each pass of a kernel over a tensor moves that tensor once.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from tritonops import _torch
from tritonops._torch import no_dispatch_modes, pytree
from tritonops.autograd.common.arguments import empty, is_channels_last
from tritonops.autograd.common.operator import Operator
from tritonops.geometry import span
from tritonops.kernels.gemm.time_model import RATES, estimated_seconds
from tritonops.offline.cuda_autocast import cuda_autocast
from tritonops.offline.gates import floor_seconds
from tritonops.offline.modes import dry_run
from tritonops.replay.trace import ALLOCATIONS
from tritonops.runtime import Launch, Plan, Target, modes
from tritonops.runtime.operands import tensors_in
from tritonops.runtime.routes import PassiveMode, open_traces

aten = torch.ops.aten

_FREE = (aten._unsafe_view, aten._local_scalar_dense, aten.resize_, aten.set_)
_OVERWRITE = (aten.copy_, aten._foreach_copy_, aten.fill_, aten.zero_, aten.bernoulli_, aten.uniform_, aten.normal_)
_ONLY_SHAPE = (aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.new_zeros, aten.new_ones)
_LOOKUPS = (aten.embedding, aten.index_select, aten.gather, aten.index)
_SMALL = 2**16  # elements. Smaller tensors get values, as they may hold sizes, indices or conditions.


class Kernel(NamedTuple):
    """One launch. PyTorch's have names such as "aten::add"."""

    name: str
    flops: int
    bytes: int
    seconds: float  # by the time model


class Cost(NamedTuple):
    launches: int
    flops: int
    bytes: int

    @classmethod
    def of(cls, kernels: Sequence[Kernel]) -> Cost:
        return cls(len(kernels), sum(kernel.flops for kernel in kernels), sum(kernel.bytes for kernel in kernels))


def traffic(*values: Any) -> int:
    """Count the bytes of each distinct tensor once, and of an expanded axis once."""
    distinct = {id(tensor): tensor for tensor in tensors_in(*values) if tensor.layout == torch.strided}
    return sum(min(t.numel(), span(t.shape, t.stride())) * t.itemsize for t in distinct.values())


def _passes(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[int]:
    """Return the bytes of each kernel that an ATen op needs."""
    if op is aten.convolution_backward:
        dy, x, weight = args[:3]
        reads = (dy, weight), (dy, x), (dy,)
        return [traffic(read, grad) for read, grad, wanted in zip(reads, result, args[-1], strict=True) if wanted]
    # In training, batch norm makes one pass for its sums and another to use them.
    if op is aten.native_batch_norm and args[5]:
        return [traffic(args[0]), traffic(args, result)]
    if op is aten.native_batch_norm_backward and args[7]:
        return [traffic(args[:2]), traffic(args, result)]
    if op in _LOOKUPS:
        return [traffic(args[1:]) + 2 * traffic(result)]
    return [traffic(args[1:] if op in _OVERWRITE + _ONLY_SHAPE else args, kwargs) + traffic(result)]


def _blank(tensor: Tensor) -> Tensor:
    """Fill a small tensor with zeros. A large one is never touched, so it costs neither time nor memory."""
    return tensor.zero_() if tensor.numel() <= _SMALL else tensor


def _without_arithmetic(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def like(tensor: Tensor, device: str) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    meta_args, meta_kwargs = pytree.tree_map_only(Tensor, lambda tensor: like(tensor, "meta"), (args, kwargs))
    try:
        form = function(*meta_args, **(meta_kwargs | ({"device": "meta"} if "device" in kwargs else {})))
    except RuntimeError:  # the result's shape depends on values
        return function(*args, **kwargs)
    given = dict(zip(map(id, tensors_in(meta_args, meta_kwargs)), tensors_in(args, kwargs), strict=True))
    is_convolution = function.overloadpacket in (aten.convolution, aten.convolution_backward)
    channels_last = is_convolution and any(t.ndim > 3 and is_channels_last(t) for t in tensors_in(args))

    def real(tensor: Tensor) -> Tensor:
        if id(tensor) in given:  # written in place
            return given[id(tensor)]
        result = empty(args[0], tensor.shape, tensor.ndim > 3) if channels_last else like(tensor, "cpu")
        return _blank(result) if result.is_floating_point() else result.zero_()

    return pytree.tree_map_only(Tensor, real, form)


class _AtenCounter(PassiveMode):
    def __init__(self, kernels: list[Kernel]) -> None:
        super().__init__()
        self.kernels = kernels

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let torch.compile go on compiling a model while it is counted."""
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = function.overloadpacket, kwargs or {}
        if op in ALLOCATIONS:
            return _blank(function(*args, **kwargs))
        if function.namespace != "aten" or function.is_view or op in _FREE or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        costly = op in flop_registry or any(tensor.numel() > _SMALL for tensor in tensors_in(args))
        try:
            result = _without_arithmetic(function, args, kwargs) if costly else function(*args, **kwargs)
        except NotImplementedError:  # A CPU lacks some of a GPU's kernels in half precision.
            result = _without_arithmetic(function, args, kwargs)
        written = args[0] if result is None and _torch.schema_of(function).is_mutable else result
        if traffic(written) and not open_traces:
            passes, flops = _passes(op, args, kwargs, written), _flops(op, args, kwargs, result)
            for work in itertools.zip_longest([flops], passes, fillvalue=0):
                seconds = RATES.launch_latency / RATES.clock + floor_seconds(*work)
                self.kernels.append(Kernel(f"aten::{op.__name__}", *work, seconds))
        return result


def _flops(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    if op is aten.convolution_backward:  # PyTorch's formula overlooks groups in the weight's gradient
        dy, x, weight, transposed, wanted = *args[:3], args[7], args[-1]
        return 2 * (x if transposed else dy).numel() * weight[0].numel() * sum(wanted[:2])
    return int(flop_registry[op](*args, **kwargs, out_val=result)) if op in flop_registry else 0


def _fill_in(definition: type[Operator], results: Any, args: tuple[Any, ...]) -> None:
    """Compute our ops' small results by the reference, uncounted, since they may be indices, sizes or conditions."""
    is_large = any(t.numel() > _SMALL and t.is_floating_point() for t in tensors_in(results, args))
    with no_dispatch_modes(), _torch.no_autocast():
        if is_large or "!" in definition.schema:
            for result in tensors_in(results):
                if not result.is_floating_point():
                    result.zero_()
            return
        with contextlib.suppress(RuntimeError):  # a division by an integer that has no true value either
            values = definition.from_flat(*args).reference()
            for result, value in zip(*map(pytree.tree_leaves, (results, values)), strict=True):
                if result is not None:
                    result.data.copy_(value)  # as a kernel would, since it may be a slice of what is saved


@contextlib.contextmanager
def counted(target: str | Target = "sm_90") -> Iterator[list[Kernel]]:
    """Yield a list of the kernels that ops on CPU tensors would launch on `target`, under a GPU's autocast rules.

    Large results are rubbish.
    """
    kernels: list[Kernel] = []

    def execute(plan: Plan, operands: tuple[Any, ...]) -> Launch:
        launch = planning.execute(plan, operands)
        kernels.append(Kernel(launch.name, launch.flops, launch.bytes, estimated_seconds(plan, planning.target)))
        return launch

    with dry_run(target, compile=False):
        planning = modes.modes[-1]
    with cuda_autocast(), modes.entered(modes.Mode(planning.target, execute, fill_in=_fill_in)), _AtenCounter(kernels):
        yield kernels


def on_cpu(tensor: Tensor) -> Tensor:
    """Copy a tensor to count with. A large one gets no values."""
    value = tensor.detach()
    if value.is_meta or (value.numel() > _SMALL and value.is_floating_point()):
        value = _blank(torch.empty_like(value, device="cpu"))
    else:
        value = value.to("cpu", copy=True)
    return nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value


def scratch_copy(model: nn.Module, place: Callable[[Tensor], Tensor] = on_cpu) -> nn.Module:
    """Return a copy to run, so that the model keeps its statistics and gradients. `place` copies each tensor."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    tensors = *model.parameters(), *model.buffers(), *(value for value in attributes if isinstance(value, Tensor))
    groups = {id(value): value for value in attributes if type(value).__name__ == "ProcessGroup"}  # cannot be copied
    return copy.deepcopy(model, groups | {id(t): place(t) for t in tensors if not nn.parameter.is_lazy(t)})


def count_step(
    model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], backward: bool, target: str | Target = "sm_90"
) -> tuple[list[Kernel], list[Kernel]]:
    """Return the kernels of the forward and of the backward of `model`, which must be a `scratch_copy`."""

    def example(tensor: Tensor) -> Tensor:
        copied = on_cpu(tensor).detach()
        return copied.requires_grad_().clone() if tensor.requires_grad else copied  # a leaf may not be written to

    with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(backward):
        args, kwargs = pytree.tree_map_only(Tensor, example, (args, kwargs))
        with counted(target) as forward_kernels:
            results = model(*args, **kwargs)
        roots = [result for result in tensors_in(results) if result.requires_grad]
        grads = [_blank(torch.empty_like(root)) for root in roots]
        with counted(target) as backward_kernels, _torch.no_autocast():
            if backward and roots:
                torch.autograd.backward(roots, grads)
    return forward_kernels, backward_kernels
