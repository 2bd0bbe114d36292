"""`python -m benchmarks.launches`: ResNet-50's training step at batch 128, launch by launch.

Errors pile up along a network, so a check of its results must be loose, and a wrong tile can hide in it. Here every op
is compared with PyTorch on the very tensors that it got. Then the step is repeated, since a race changes its bits.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import tritonops
from benchmarks import fused_steps
from benchmarks.networks import network_cases
from tritonops.autograd.common.generated import Generated
from tritonops.autograd.common.operator import Operator
from tritonops.bench.cases import Workload, switches
from tritonops.bench.measuring import compile_cases, plan_text
from tritonops.offline.ahead import cores
from tritonops.offline.patches import Patches
from tritonops.runtime import Launch, Target
from tritonops.runtime.accuracy import TOLERANCE, relative_error
from tritonops.runtime.targets import device_target

_ALLOWED = TOLERANCE["bf16"]
# The share of elements that may be far off, since rounding puts a few on the other side of ReLU's kink.
_OUTLIERS = 1e-4


def _fault(actual: Tensor, expected: Tensor) -> str | None:
    error = relative_error(actual, expected, pointwise=False)
    if not error <= _ALLOWED:
        return f"the error is {error:.2g}, and {_ALLOWED:g} is allowed"
    if not expected.is_floating_point() or not expected.numel():
        return None
    outliers = int(((actual - expected).abs() > _ALLOWED * expected.abs().max()).sum())
    return f"{outliers:,} of {actual.numel():,} elements are far off" if outliers > _OUTLIERS * actual.numel() else None


def _mask_fault(mask: Tensor, y: Tensor) -> str | None:
    """Compare a ReLU's mask with the result beside it. PyTorch's result would round a few bits the other way."""
    bits = (mask.view(-1, 1) >> torch.arange(8, dtype=torch.uint8, device=mask.device)).bitwise_and_(1)
    wrong = int((bits.bool() == (y.movedim(1, -1).reshape(-1, 8) <= 0)).sum())
    return f"{wrong:,} bits of the ReLU's mask disagree with its result" if wrong else None


def _copied(value: Any, device: str | None = None, widen: bool = False) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().to(device, torch.float32 if widen and value.is_floating_point() else None, copy=True)


def _by_pytorch(definition: type[Operator], args: list[Any]) -> tuple[list[Any], list[Any]]:
    """Return the reference's results, and its arguments afterwards. Some, such as the pools', need the CPU."""

    def on(device: str | None) -> tuple[list[Any], list[Any]]:
        copies = [_copied(arg, device) for arg in args]
        with torch.no_grad(), switches(tf32=False):
            return pytree.tree_leaves(definition.from_flat(*copies).reference()), copies

    with contextlib.suppress(RuntimeError):
        return on(None)
    return on("cpu")


def _operators(base: type[Operator] = Operator) -> Iterator[type[Operator]]:
    for definition in base.__subclasses__():
        yield definition
        yield from _operators(definition)


class _Inspector:
    """Stands between each op and its kernels."""

    def __init__(self) -> None:
        self.checked: list[Launch] = []
        self.faults: list[str] = []
        self._is_inside = False  # One op may launch another's kernels.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with Patches() as patches:
            for definition, kernels in [(each, each.kernels) for each in _operators() if hasattr(each, "schema")]:
                patches.set(definition, "kernels", lambda *args, kernels=kernels: self._check(kernels, *args))
            fused_steps.watch(patches, self._checked_step)
            yield

    def _checked_step(self, step: Callable[..., Any], oracle: fused_steps.Oracle) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            with torch.no_grad(), switches(tf32=False):
                paired, self._is_inside = oracle(*args), True
            with tritonops.record() as launches:
                results = step(*args)
            self._is_inside = False
            pairs = [(ours.detach(), theirs) for ours, theirs in paired(results) if ours is not None]
            faults = [(_mask_fault if ours.dtype == torch.uint8 else _fault)(ours, theirs) for ours, theirs in pairs]
            name = f"a fused step ({', '.join(plan_text(each._plan) for each in launches)})"
            self.faults += [f"{name}: {fault}" for fault in faults if fault][:1]
            self.checked += launches
            return results

        return run

    def _check(self, kernels: Callable[..., None], op: Operator, target: Target, results: Any) -> None:
        if self._is_inside:
            return kernels(op, target, results)
        definition, args = type(op), op.flat()
        # An expression names the dtypes of its operands, and its reference computes in float32 anyway.
        wide, self._is_inside = [_copied(arg, widen=not issubclass(definition, Generated)) for arg in args], True
        with tritonops.record() as launches:
            kernels(op, target, results)
        self._is_inside = False
        shapes = ", ".join("×".join(map(str, arg.shape)) for arg in args[:2] if isinstance(arg, Tensor))
        name = f"{definition.schema.partition('(')[0]} of {shapes} ({', '.join(plan_text(e._plan) for e in launches)})"
        try:
            expected, written = _by_pytorch(definition, wide)
            pairs = list(zip(pytree.tree_leaves(results), expected, strict=True))
            pairs += zip(args, written, strict=True) if "!" in definition.schema else ()  # It writes to an argument.
            mask = getattr(op, "relu_mask", None)
            faults = [_fault(a.detach(), e.to(a.device)) for a, e in pairs if isinstance(a, Tensor) and a is not mask]
            faults += [] if mask is None else [_mask_fault(mask, pairs[0][0])]
        except Exception as error:  # An illegal access shows here, at the first wait for the GPU.
            error.add_note(f"FAILED {name}: {type(error).__name__}")
            raise
        self.faults += [f"{name}: {fault}" for fault in faults if fault][:1]
        self.checked += launches


def _step(work: Workload, model: nn.Module) -> Callable[[], dict[str, Tensor]]:
    """Make a training step that always starts from one state, and returns the output, gradients and statistics."""
    run, start = work.step(model), copy.deepcopy(model.state_dict())
    names = ["the output", *(f"the gradient of {name}" for name, _ in model.named_parameters())]

    def step() -> dict[str, Tensor]:
        model.load_state_dict(start)
        return {name: each.detach().clone() for name, each in (*zip(names, run(), strict=True), *model.named_buffers())}

    return step


def faults_of(work: Workload, repeats: int) -> list[str]:
    """Check a step op by op, then repeat it on a copy that replays it as a training loop does. List the faults."""
    assert isinstance(work.ours, nn.Module)
    inspector, repeated = _Inspector(), _step(work, copy.deepcopy(work.ours))
    op_by_op = torch.autograd.graph.saved_tensors_hooks(
        Tensor.detach, Tensor.detach
    )  # Under these nothing is replayed.
    with inspector.watching(), op_by_op, tritonops.record() as launches:
        first = _step(work, work.ours)()
    print(f"Compared {len(inspector.checked)} launches with PyTorch, op by op, in float32.")
    faults = inspector.faults
    if len(launches) != len(inspector.checked) or not launches:
        faults.append(f"the step makes {len(launches)} launches, and {len(inspector.checked)} were checked")
    for repeat in range(1, repeats + 1):
        if changed := [name for name, value in repeated().items() if not torch.equal(value, first[name])]:
            # Backward runs from the last layer to the first, and a wrong gradient spoils those that it flows into.
            gradients = [name for name in changed if name.startswith("the gradient")]
            source = changed[0] if changed[0] == "the output" or not gradients else gradients[-1]
            return [*faults, f"a race: repeat {repeat} has other bits in {len(changed)} tensors, from {source} on"]
    print(f"{repeats} repeats of the step gave the same bits.")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a toy network, in the interpreter")
    parser.add_argument("--repeats", type=int, help="of the step, to catch races; by default 50")
    options = parser.parse_args()
    toy, repeats = options.rehearse, options.repeats or (2 if options.rehearse else 50)
    if not toy and not torch.cuda.is_available():
        sys.exit("error: PyTorch sees no GPU; --rehearse goes through the motions without one")
    case = next(case for case in network_cases(toy) if (case.name, case.step) == ("ResNet-50", "training"))
    if not toy:
        print(f"Compiled {next(compile_cases([case], device_target(0), cores()))} kernels.")
    with tritonops.interpret() if toy else contextlib.nullcontext():
        faults = faults_of(case.workload("cpu" if toy else "cuda"), repeats)
    for fault in faults:
        print(f"FAILED {fault}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
