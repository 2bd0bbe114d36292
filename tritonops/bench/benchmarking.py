"""`benchmark`: a user's model beside eager PyTorch and torch.compile, as a whole and block by block."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import gc
import html
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from tritonops.bench import measuring, tables
from tritonops.bench.blocks import blocks_of
from tritonops.bench.cases import BLOCKS, COMPILED, EAGER, LAYOUTS, OURS, TUNED, WHOLE_STEP
from tritonops.bench.contenders import Contender, Generators, Subject, current_casts
from tritonops.bench.isolation import explain
from tritonops.bench.machine import REFERENCE_CEILINGS, REHEARSAL, TIMED, UNTIMED, Machine
from tritonops.bench.results import Results, Row, lost
from tritonops.bench.runner import progress
from tritonops.errors import ArgumentError
from tritonops.fusion.counting import counted
from tritonops.fusion.fallback import is_training, options_in
from tritonops.fusion.passes.delegation import never_to_cudnn
from tritonops.onnx_import.errors import printable
from tritonops.runtime import modes, record
from tritonops.runtime.operands import tensors_in
from tritonops.runtime.targets import device_target, named_target
from tritonops.runtime.timing import Run, Stopwatch


class Benchmark(Results):
    """What :func:`tritonops.benchmark` returns. Print it, save it, or read its rows.

    A row is a dict, as :doc:`performance` describes it for the file of results.
    """

    @property
    def step(self) -> Row:
        """The row of the whole step."""
        return next(row for row in self.rows.values() if row["suite"] == WHOLE_STEP)

    @property
    def blocks(self) -> list[Row]:
        """A row for each distinct fused block, the worst loss first."""
        return [row for row in self.rows.values() if row["suite"] == BLOCKS]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON file that `tritonops report` shows, plots and compares."""
        self.write(Path(path))

    def _notes(self) -> list[str]:
        return [printable(line) for line in (*tables.notes(self), *tables.failures(self), tables.headline(self))]

    def __repr__(self) -> str:
        return "\n".join([*(f"{table.text()}\n" for table in tables.details(self)), *self._notes()])

    def _repr_html_(self) -> str:
        notes = (f"<p>{html.escape(line)}</p>" for line in self._notes())
        return "".join([*(table.html() for table in tables.details(self)), *notes])


@contextlib.contextmanager
def _dropping(row: Row, contender: str) -> Iterator[None]:
    """Turn an error into a note on the row, so that the other contenders and rows go on."""
    try:
        yield
    except Exception as error:
        row["failure"] = "; ".join(filter(None, (row.get("failure"), f"{contender}: {explain(error)}")))


def _values(contender: Contender, step: Callable[[], list[Any]], quieted: list[str]) -> list[Any]:
    """Run a step with the random modules in eval mode, and with the generators as every other contender has them."""
    with contender.settings(), Generators(contender.subject.device), contender.without(quieted):
        return [value if value is None else value.detach() for value in step()]


class _Check:
    """The values that a contender must give. Making it runs the model in eager mode, where any error is its own."""

    def __init__(self, subject: Subject, row: Row) -> None:
        self._row, eager = row, subject.eager()
        with eager.settings():
            self._quieted = eager.random_modules()
            with eager.without(self._quieted):
                self._is_random = bool(self._quieted and eager.random_modules())
        eager = subject.eager()  # Those forwards may have changed its state, as a spectral norm's do.
        actual, self._results = _values(eager, eager.step(), self._quieted), eager.results
        del eager
        self._expected: list[Any] = []
        for self._has_gradients in dict.fromkeys((subject.backward, False)):
            exact = dataclasses.replace(subject, backward=self._has_gradients).eager(is_exact=True)
            with contextlib.suppress(RuntimeError):  # It needs more memory, or the model names its own dtypes.
                self._expected = _values(exact, exact.step(), self._quieted)
                break
        self._limits = measuring.deep_limits(self._errors(EAGER, actual), subject.arithmetic, self._has_gradients)
        if not actual:
            row["note"] = "values were not checked, as it returns no floating-point tensor"
        elif not self._expected or self._has_gradients != subject.backward:
            row["note"] = f"{'gradients' if self._expected else 'values'} were not checked, as it fails in float32"
        elif math.inf in self._limits:
            row["note"] = "some values were not checked, as eager's differ from float32's in shape or by overflow"

    def _errors(self, name: str, actual: list[Any]) -> list[float]:
        compared = actual if self._has_gradients else actual[: len(self._expected)]
        errors = measuring.errors_of(
            compared, self._expected, self._has_gradients, pointwise=False, results=self._results
        )
        self._row["errors"] |= {name: measuring.worst(errors)} if errors else {}
        return errors

    def __call__(self, name: str, contender: Contender, step: Callable[[], list[Any]]) -> None:
        errors = self._errors(name, _values(contender, step, self._quieted))
        known = [0 if math.isinf(limit) else error for error, limit in zip(errors, self._limits, strict=False)]
        if (fault := measuring.fault_in(known, self._limits)) and not self._is_random:
            raise ArgumentError(fault)
        if fault:
            self._row["note"] = "values were not checked, as it draws other random numbers than eager"


class _Measurer(NamedTuple):
    machine: Machine
    watch: Stopwatch | None  # None where work is only counted
    gates: bool

    def row(self, subject: Subject, suite: str, name: str) -> Row:
        label = {"suite": suite, "name": name, "step": "forward + backward" if subject.backward else "forward"}
        row: Row = label | {"dtype": subject.arithmetic, "layout": "", "group": ""}
        if self.watch is None:
            self._count(subject, row)
        else:
            self._time(subject, row)
        subject.cotangents.clear()
        return row

    def _count(self, subject: Subject, row: Row) -> None:
        def planned(contender: Contender) -> measuring.Planned:
            with contender.settings():
                return measuring.planned_work(contender.workload(), contender, self.machine.target)

        eager = planned(subject.eager())
        with _dropping(row, OURS):
            ours = planned(subject.ours())
            row |= measuring.work_of(ours.ours, row["dtype"], self.machine, lists_plans=row["suite"] == BLOCKS)
            row |= ours.cost | {"counted": {EAGER: eager.cost}}
            if self.gates and ours.ours and row["suite"] == BLOCKS:
                row["gates"] = measuring.gate_figures(ours.ours, self.machine.target)

    def _time(self, subject: Subject, row: Row) -> None:
        row |= {"times": {}, "errors": {}}
        is_whole, check = row["suite"] == WHOLE_STEP, None
        try:
            check = _Check(subject, row)
        except torch.OutOfMemoryError:
            row["note"] = "values were not checked, as eager PyTorch ran out of memory"
        is_tuned = torch.backends.cudnn.benchmark or any(options.tune for options in options_in(subject.model))
        for name in (OURS, TUNED) if is_whole and is_tuned else (OURS,):
            with _turn(row, name):
                self._time_ours(subject.ours(name == TUNED), name, check, row)
        with _turn(row, EAGER):
            row["times"][EAGER], row["eager layout"] = self._time_eager(subject, is_whole)
        if is_whole:
            with _turn(row, COMPILED):
                backend = "inductor" if self.machine.kind == TIMED else "eager"
                rival = subject.eager(row.get("eager layout", "")).compiled(backend)
                row["times"][COMPILED] = self._timing(rival, rival.step(), is_whole)

    def _timing(self, contender: Contender, step: Run, is_whole: bool, check: Run = lambda: None) -> dict[str, Any]:
        """Check, warm up and time a step. A whole step's memory includes what it keeps between calls."""
        assert self.watch
        has_graphs = any(options.cuda_graphs for options in options_in(contender.model))
        held = functools.partial(_held_memory, contender.subject.device) if is_whole else int
        before = held()
        check()
        with contender.settings():
            for _ in range(measuring.CAPTURING_CALLS if has_graphs else 1):
                step()
            kept = max(held() - before, 0)
            timing = self.watch.time(step)
        return timing._replace(memory=timing.memory + kept)._asdict()

    def _time_ours(self, contender: Contender, name: str, check: _Check | None, row: Row) -> None:
        step, is_whole = contender.step(), row["suite"] == WHOLE_STEP
        row["times"][name] = self._timing(contender, step, is_whole, lambda: check and check(name, contender, step))
        with contender.settings(), record() as launches:
            if is_whole:
                row.setdefault("passes on cuDNN", {})[name] = measuring.passes_on_cudnn(step)
            else:
                step()
        if name == OURS:
            row |= measuring.work_of(launches, row["dtype"], self.machine, lists_plans=not is_whole)

    def _time_eager(self, subject: Subject, is_whole: bool) -> tuple[dict[str, Any], str]:
        """Return the faster layout's times, and its name. The model may fail in one, as by a `view`."""
        found, errors = [], []
        for layout in LAYOUTS if any(tensor.ndim in (4, 5) for tensor in subject.tensors) else ("",):
            try:
                rival = subject.eager(layout)
                found.append((self._timing(rival, rival.step(), is_whole), layout))
            except RuntimeError as error:
                errors.append(error.with_traceback(None))
        if not found:
            raise errors[-1]
        return min(found, key=lambda each: each[0]["device"])


def _turn(row: Row, contender: str) -> contextlib.AbstractContextManager[None]:
    if row["suite"] == WHOLE_STEP:
        progress(f"Timing the whole step: {contender}.")
    return _dropping(row, contender)


def _held_memory(device: torch.device) -> int:
    """Return the bytes in use, with all that CUDA graphs have reserved."""
    if device.type != "cuda":
        return 0
    gc.collect()  # Dynamo leaves tensors in cycles.
    torch.cuda.empty_cache()  # and with it the pools of graphs that are gone
    segments = [each for each in torch.cuda.memory_snapshot() if each["device"] == device.index]
    return sum(each["total_size" if any(each["segment_pool_id"]) else "allocated_size"] for each in segments)


def _machine(device: torch.device, target: str) -> Machine:
    """A card's ceilings take a gigabyte to measure, so a user's rows have no floor."""
    if device.type == "cuda":
        return Machine(TIMED, device_target(device.index), {})
    is_interpreted = bool(modes.modes) and not modes.modes[-1].is_dry and device.type == "cpu"
    return Machine(REHEARSAL if is_interpreted else UNTIMED, named_target("--target", target), REFERENCE_CEILINGS)


def _has_gradients(subject: Subject) -> bool:
    """Whether a backward would find anything to do."""
    contender = subject.eager()
    with contender.settings():
        return any(result.requires_grad for result in contender.run_forward())


def measure_model(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    backward: bool,
    name: str = "",
    target: str = "sm_90",
    gates: bool = False,
) -> Benchmark:
    """Do what `benchmark` does. Without a GPU it counts for `target`, and `gates` compiles a kernel of each block."""
    tensors = [*tensors_in(args, kwargs), *model.parameters(), *model.buffers()]
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    if len(gpus) > 1:
        raise ArgumentError(f"benchmark: the model and its inputs must be on one GPU, got {sorted(map(str, gpus))}")
    device = gpus.pop() if gpus else torch.device("meta" if any(tensor.is_meta for tensor in tensors) else "cpu")
    machine = _machine(device, target)
    is_counted = machine.kind == UNTIMED
    subject = Subject(model, args, kwargs, backward, current_casts(), device, is_counted)
    results = Benchmark(machine.describe())
    planning: Any = functools.partial(counted, machine.target) if is_counted else contextlib.nullcontext
    with contextlib.ExitStack() as stack:
        stack.enter_context(Generators(device))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind, _ in subject.casts:  # Each forward turns it on again. A backward should run without.
            stack.enter_context(torch.autocast(kind, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        with planning(), contextlib.suppress(torch.OutOfMemoryError):
            subject.backward = backward and _has_gradients(subject)
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        measurer = _Measurer(machine, None if is_counted else Stopwatch(str(device), in_step=has_ranks), gates)
        whole, blocks = measurer.row(subject, WHOLE_STEP, name or type(model).__name__), []
        with _dropping(whole, "finding the blocks"), planning():
            blocks = blocks_of(subject)
        rows, names = [], collections.Counter[str]()
        for number, (block, steps, places) in enumerate(blocks, 1):
            names[title := ": ".join(filter(None, (places[0], steps)))] += 1
            title += f" #{names[title]}" * (names[title] > 1)
            row: Row = {"suite": BLOCKS, "name": title, "step": "", "dtype": whole["dtype"], "layout": "", "group": ""}
            with _dropping(row, EAGER), never_to_cudnn():
                row = measurer.row(block, BLOCKS, title)
            progress(f"[{number}/{len(blocks)}] {title}: {tables.verdict(row, machine.kind)}")
            rows += [row | {"places": places}] * bool(row.get("plan") or "failure" in row)  # or nothing of ours ran
    for row in whole, *sorted(rows, key=lambda row: ("failure" not in row, -(lost(row) or 0))):
        results.add(row)
    return results


def _holds_our_ops(module: nn.Module) -> bool:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return any(getattr(node.target, "namespace", "") == "tritonops" for graph in graphs for node in graph.nodes)


def benchmark(module: nn.Module, /, *inputs: Any, **keywords: Any) -> Benchmark:
    """Measure a model on our kernels beside eager PyTorch on cuDNN, and beside `torch.compile`.

    The model is measured as you run it: in its mode, with its options, under the caller's autocast, and with the
    backward if it is training and gradients are enabled. Its values are checked first. Then the whole step is timed,
    and then each distinct fused block alone, beside the layers that it replaces. If the model has `tune=True`, or
    `torch.backends.cudnn.benchmark` is on, the tuned step is timed too, apart from ours.

    Copies of the model do the work, so its state, its gradients and the random generators stay as they are, though its
    hooks do fire. Progress goes to stderr. A contender that fails or runs out of memory is noted, and the others go on.
    For a model that is not on a GPU, launches and bytes are counted for an H100 instead, and the result says so.

    Args:
        module: A plain, optimized or imported model.
        *inputs, **keywords: The arguments of the call, on the model's device.

    Returns:
        A :class:`~tritonops.bench.benchmarking.Benchmark`, which prints as tables, also in a notebook.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
        >>> result = tritonops.benchmark(model, torch.randn(2, 8, 8, 8))
        >>> [row["name"] for row in result.blocks]
        ['0: conv2d + batch_norm + relu']
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"benchmark: module must be a torch.nn.Module, got {type(module).__name__}")
    while hasattr(module, "_orig_mod") or isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        module = next(module.children())  # what has been wrapped
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            "benchmark: module is TorchScript, which cannot be fused; pass the module that it was made from"
        )
    if _holds_our_ops(module):
        raise TypeError(
            "benchmark: module is a program of our ops, so it has no eager rival; pass the model that was exported"
        )
    return measure_model(module, inputs, keywords, is_training(module) and torch.is_grad_enabled())
