"""`explain`: what `optimize` does to a model, and what that saves."""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from tritonops._torch import no_autocast, no_dispatch_modes, pytree
from tritonops.autograd.blocks import Norm, block
from tritonops.autograd.blocks.dense import joined_statistics, measured
from tritonops.autograd.convolution.upsampled import spread_filter
from tritonops.autograd.joins import split_and_whole
from tritonops.autograd.shapes import reshape
from tritonops.fusion.capturing import Refusal
from tritonops.fusion.counting import Cost, Kernel, count_step, counted, scratch_copy, traffic
from tritonops.fusion.fallback import options_in, runner_of
from tritonops.fusion.graph.layouts import GRADIENT_HOOKS, as_original, restore_layout
from tritonops.fusion.graph.nodes import is_ours, steps
from tritonops.fusion.optimized import optimize, unoptimized
from tritonops.fusion.partition import FusedGraph, observers
from tritonops.fusion.passes.chains import is_chain
from tritonops.fusion.passes.delegation import REASONS, channels_first_block
from tritonops.fusion.passes.exposure import private
from tritonops.kernels.gemm.tuner import GemmProblem
from tritonops.kernels.libraries import pass_of
from tritonops.kernels.racing import Racer, racer_for
from tritonops.offline.gates import floor_seconds
from tritonops.runtime.choosing import choosing_by
from tritonops.runtime.modes import record
from tritonops.runtime.operands import tensors_in
from tritonops.runtime.targets import TARGETS, Target, device_target
from tritonops.runtime.tuning_cache import Race

_IN_PYTHON = "it runs in Python, because"
_PLUMBING = (private, restore_layout, reshape, *GRADIENT_HOOKS, as_original)
_PLUMBING += (split_and_whole, spread_filter, measured, joined_statistics)  # type: ignore[assignment]


class Fused(NamedTuple):
    """Operations that now are one call on our kernels."""

    where: str
    steps: tuple[str, ...]


class NotFused(NamedTuple):
    """Something that was left alone. `bytes` are those of its operands and its result."""

    where: str
    what: str
    reason: str
    bytes: int = 0


class Won(NamedTuple):
    """A pass that a library has won. The times are in microseconds, and ours is None if our values were wrong."""

    where: str
    what: str  # "fprop", "dgrad", "wgrad" or "matmul"
    library: str
    ours: float | None
    theirs: float

    def __str__(self) -> str:
        gain = f"{self.ours / self.theirs:.2f} × as fast as our {self.ours:,.1f}" if self.ours else "as ours was wrong"
        return f"{self.what} on {self.library}: {self.theirs:,.1f} µs, {gain}"


class Costs(NamedTuple):
    forward: Cost
    backward: Cost


@dataclass(frozen=True, repr=False)
class Explanation:
    """The report that :func:`tritonops.explain` returns. Print it, or read its fields.

    Attributes:
        fused: One entry for each call on our kernels, with `where` it is in the model and the `steps` that it does.
        not_fused: One entry for each thing that was left alone, with `where` it is, `what` it is, the `reason` and
            the `bytes` that it reads and writes in forward. What runs in Python comes first, and then the largest.
        before: The costs in eager PyTorch, or with `fuse=False` for an imported model. It has a `forward` and a
            `backward`, each with `launches`, `flops` and `bytes`.
        after: The same costs with fusion.
        left_to_pytorch: How often each of PyTorch's own kernels is still launched.
        estimate: The seconds that the launches would take on an H100, by a model that no timing has checked. It
            takes each of PyTorch's to run at its floor.
        floor: The least seconds that an H100's arithmetic and memory allow for those launches.
        won_by_libraries: One entry for each pass that goes to cuDNN or cuBLAS because an earlier step has timed it,
            with `where` and `what` it is, the `library`, and the microseconds `ours` and `theirs`.
        target: The chip that the costs are counted for.
    """

    fused: tuple[Fused, ...]
    not_fused: tuple[NotFused, ...]
    before: Costs
    after: Costs
    left_to_pytorch: dict[str, int]
    estimate: float = 0
    floor: float = 0
    won_by_libraries: tuple[Won, ...] = ()
    target: str = "sm_90"

    def __repr__(self) -> str:
        patterns = _grouped([(" + ".join(entry.steps), entry.where, 0) for entry in self.fused])
        reasons = _grouped([(f"{entry.what}: {entry.reason}", entry.where, entry.bytes) for entry in self.not_fused])
        left = ", ".join(f"{count} × {name}" for name, count in self.left_to_pytorch.items())
        lines = ["Fused", *patterns, "Not fused", *reasons]
        if self.won_by_libraries:
            lines += ["Won by a library", *_grouped([(str(entry), entry.where, 0) for entry in self.won_by_libraries])]
        lines += [f"Left to PyTorch: {left or 'nothing'}", ""]
        lines.append(f"{f'Counted for {self.target}':<20}{'launches':>20}{'FLOPs':>24}{'bytes':>24}")
        for name, before, after in zip(Costs._fields, self.before, self.after, strict=True):
            if before.launches or after.launches or name == "forward":
                flops, moved = (f"{_scaled(a)} -> {_scaled(b)}" for a, b in zip(before[1:], after[1:], strict=True))
                lines.append(f"  {name:<18}{f'{before.launches} -> {after.launches}':>20}{flops:>24}{moved:>24}")
        times = f"{self.estimate * 1e3:.3g} ms, and their floor is {self.floor * 1e3:.3g} ms"
        lines += [f"By an estimate, not a timing, the launches take {times}."] * bool(self.estimate)
        return "\n".join(lines)


def _rank(text: str, moved: int) -> tuple[bool, int]:
    """Order what is not fused. Python comes first, since it parts all that is around it."""
    return _IN_PYTHON not in text, -moved


def _grouped(entries: Sequence[tuple[str, str, int]]) -> list[str]:
    """Make one line for the entries of each text, with their places and the sum of their bytes."""
    places, moved = collections.defaultdict(list), collections.Counter[str]()
    for text, where, size in entries:
        places[text].append(where)
        moved[text] += size
    lines = []
    for text in sorted(places, key=lambda text: _rank(text, moved[text])):
        named = [where for where in dict.fromkeys(places[text]) if where]
        shown = f"  ({', '.join(named[:3])}{', ...' if len(named) > 3 else ''})" if named else ""
        amount = f"  [{_scaled(moved[text])} bytes]" if moved[text] else ""
        lines.append(f"  {len(places[text]):>4} × {text}{shown}{amount}")
    return lines or ["  nothing"]


def _scaled(count: float) -> str:
    for prefix in ("", " k", " M", " G"):
        if count < 999.5:
            return f"{count:.3g}{prefix}"
        count /= 1000
    return f"{count:.3g} T"


_Entries = dict[fx.Node, list[Fused | NotFused | Won]]


class _Wins:
    """The passes that libraries have won. Cached plans refer to it, so it holds no graph and no tensor."""

    def __init__(self) -> None:
        self.by_node, self.is_backward = dict[str, list[Won]](), False

    def note(self, node: str, where: str, problem: GemmProblem, race: Race) -> None:
        what = pass_of(problem)
        if what in ("fprop", "dgrad"):  # A transposed convolution has them the other way round.
            what = "dgrad" if self.is_backward else "fprop"
        self.by_node.setdefault(node, []).append(Won(where, what, race.library, race.ours, race.theirs or 0))


class _Reporter(fx.Interpreter):
    """Runs a fused graph, and notes what each node turned out to do: blocks and chains decide that at the call."""

    def __init__(self, module: fx.GraphModule, entries: _Entries, racer: Racer | None = None) -> None:
        super().__init__(module)
        self.entries, self.extra_traceback = entries, False
        self._racer, self._wins = racer, _Wins()

    def run_step(self, *args: Any) -> None:
        """Run the graph and, where a library may have won some of its passes, the backward too."""
        if self._racer is None:
            self.run(*args)
            return
        leaves = pytree.tree_map_only(torch.Tensor, lambda each: each.detach().requires_grad_(each.requires_grad), args)
        results = self.run(*pytree.tree_map_only(torch.Tensor, torch.clone, leaves))  # a leaf may not be written to
        if roots := [each for each in tensors_in(results) if each.requires_grad]:
            self._wins.is_backward = True
            with no_autocast():
                torch.autograd.backward(roots, list(map(torch.empty_like, roots)))
        for node in self.graph.nodes:
            self.entries[node] += dict.fromkeys(self._wins.by_node.get(node.name, ()))

    def run_node(self, node: fx.Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        norms = [arg for arg in args if isinstance(arg, Norm)]
        racer = self._racer and self._racer._replace(
            witness=functools.partial(self._wins.note, node.name, _where(node))
        )
        with record() as launches, choosing_by(racer):
            result = super().run_node(node)
        kernels = {launch.name.removesuffix("_kernel") for launch in launches}
        kernels |= {"conv_on_library"} if node.name in self._wins.by_node else set()
        # In training a norm needs a pass of its own in any case, which uses the statistics from the convolution.
        kernels -= {"batch_norm"} if any(norm.training for norm in norms) else set()
        moved = traffic(args, kwargs, result)
        found = (each._replace(bytes=moved) if isinstance(each, NotFused) else each for each in _entries(node, kernels))
        self.entries[node] = self.entries.get(node) or list(found)
        return result


def _observe(ran: _Entries, graphs: list[FusedGraph], target: Target, graph: FusedGraph, args: tuple[Any, ...]) -> None:
    """Run a graph once more, uncounted: node by node for the report, and to prepare the weights if it is frozen."""

    def spare(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.is_floating_point() else tensor.clone()  # an index must not be written to twice

    with no_dispatch_modes(), counted(target):
        if graph not in graphs:
            graphs.append(graph)
            # These hooks hide what it saves from a checkpoint.
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
                reporter = _Reporter(graph.module, ran, racer_for(graph.options.tune))
                reporter.run_step(*pytree.tree_map_only(torch.Tensor, spare, args))
        if graph.options.freeze and not torch.is_grad_enabled():
            graph.run(*args)


def _outside_cuda_graphs(graph: FusedGraph, ran: dict[fx.Node, Any]) -> Iterator[NotFused]:
    for node in graph.module.graph.nodes:
        stage = graph.stage_of.get(node)
        if ran.get(node) and (stage is None or stage.refusal):
            why = stage.refusal if stage else "it may draw random numbers, write in place or depend on values"
            yield NotFused(_where(node), " + ".join(steps(node)), f"it runs outside the CUDA graphs, because {why}")


def _where(node: fx.Node) -> str:
    return node.meta.get("onnx_node", "").partition(" + ")[0] or node.meta.get("module", "")


def _entries(node: fx.Node, kernels: set[str]) -> Iterator[Fused | NotFused]:
    where, names = _where(node), steps(node)
    reasons = [node.meta.get("reason"), *getattr(node.target, "refusals", ())]
    function = inspect.unwrap(node.target) if callable(node.target) else node.target
    is_block = function in (block, channels_first_block)
    is_work = is_ours(node) and node.target not in _PLUMBING and "checkpointed" not in node.meta
    apart = [place for place, name in enumerate(names) if place and name in kernels and is_block]
    if function in REASONS and not any(kernel.startswith(("matmul", "conv")) for kernel in kernels):
        has_tail = bool(kernels - {"cast"})  # or else any further steps were folded into the weight
        yield NotFused(where, names[0] if has_tail else " + ".join(names), REASONS[function])
        yield from [Fused(where, tuple(names[1:]))] * has_tail
    elif is_chain(node) and not kernels:
        reasons.append(None if any(reasons) else "its steps ran on PyTorch's kernels, as an operand is of a subclass")
    elif apart:
        yield from (Fused(where, tuple(names[a:b])) for a, b in itertools.pairwise([0, *apart, len(names)]))
        reasons.append(f"{names[apart[0]]} ran apart, as the operands' shapes or dtypes do not fit one kernel")
    elif is_work or getattr(node.target, "namespace", "") == "tritonops":
        yield Fused(where, tuple(names))
    for reason in filter(None, reasons):
        yield NotFused(where, " + ".join(names), reason)


def _costs(kernels: tuple[list[Kernel], list[Kernel]]) -> Costs:
    return Costs(*map(Cost.of, kernels))


def _target(model: nn.Module, *arguments: Any) -> Target:
    """Races are kept for each card, so a model that runs them is counted for its own."""
    on_gpu = next((each for each in (*tensors_in(arguments), *model.parameters()) if each.is_cuda), None)
    racer = racer_for(any(options.tune for options in options_in(model)))
    return device_target(on_gpu.get_device()) if racer and on_gpu is not None else TARGETS["sm_90"]


def explain(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Explanation:
    """Report what is fused in one call of a model, what is not and why, and the costs before and after.

    It needs no GPU. A copy of the model runs on the CPU with the arithmetic left out, so the model's statistics and
    gradients stay as they are, though its hooks do fire. The costs are counts for sm_90, not timings. They include the
    backward if the model is training and gradients are enabled. With `tune=True` or `torch.backends.cudnn.benchmark`,
    they are for the model's own GPU, and the report lists the passes that earlier steps have given to a library.

    Args:
        model: A plain, optimized or imported module on any device, including the meta device.
        *inputs, **keywords: The arguments of the call.

    Returns:
        An :class:`~tritonops.fusion.explaining.Explanation`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
        >>> report = tritonops.explain(model, torch.empty(2, 8, 8, 8))
        >>> report.fused[0].steps
        ('conv2d', 'batch_norm', 'relu')
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"explain: model must be a torch.nn.Module, got {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)  # what torch.compile has wrapped
    backward = model.training and torch.is_grad_enabled()
    plain: Any = unoptimized(scratch_copy(model))
    ran: _Entries = {}
    refusals: list[tuple[str, str, Refusal]] = []
    if hasattr(model, "_with_fusion"):
        plain, fused = plain._with_fusion(False), unoptimized(scratch_copy(model))._with_fusion(True)  # type: ignore[operator]
        for body in [module for module in fused._onnx_program.modules() if isinstance(module, fx.GraphModule)][1:]:
            body.forward = _Reporter(body, ran).run
    else:
        fused = optimize(scratch_copy(model))
    for module in fused.modules():
        if hasattr(type(module), "_tritonops_base"):
            runner_of(module).refusals = refusals
    target, graphs = _target(model, inputs, keywords), list[FusedGraph]()
    before = count_step(plain, inputs, keywords, backward, target)
    observers.append(functools.partial(_observe, ran, graphs, target))
    try:
        after = count_step(fused, inputs, keywords, backward, target)
    finally:
        observers.pop()

    entries = [entry for some in ran.values() for entry in some]
    entries += [entry for graph in graphs if graph.options.cuda_graphs for entry in _outside_cuda_graphs(graph, ran)]
    entries += dict.fromkeys(NotFused(at, what, f"{_IN_PYTHON} {why.reason}") for at, what, why in refusals)
    not_fused = [entry for entry in entries if isinstance(entry, NotFused)]
    kernels = after[0] + after[1]
    left = collections.Counter(kernel.name for kernel in kernels if kernel.name.startswith("aten::"))
    return Explanation(
        tuple(entry for entry in entries if isinstance(entry, Fused)),
        tuple(sorted(not_fused, key=lambda entry: _rank(entry.reason, entry.bytes))),
        _costs(before),
        _costs(after),
        dict(left.most_common()),
        sum(kernel.seconds for kernel in kernels),
        sum(floor_seconds(kernel.flops, kernel.bytes) for kernel in kernels),
        tuple(entry for entry in entries if isinstance(entry, Won)),
        target.name,
    )
