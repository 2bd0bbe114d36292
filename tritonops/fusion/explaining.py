"""`explain`: what `optimize` does to a model, and what that saves."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from tritonops.fusion.captures import Graph, Refusal
from tritonops.fusion.counting import Cost, Kernel, count_step, scratch_copy
from tritonops.fusion.graph.nodes import is_ours, name_of, steps
from tritonops.fusion.optimized import optimize, runner_of, unoptimized

_PLUMBING = ("restore_layout", "reshape", "share_of_one_batch", "Branch")


class Fused(NamedTuple):
    """Operations that now are one call on our kernels."""

    where: str
    steps: tuple[str, ...]


class NotFused(NamedTuple):
    where: str
    what: str
    reason: str


class Costs(NamedTuple):
    forward: Cost
    backward: Cost


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns. Print it, or read its fields."""

    fused: tuple[Fused, ...]
    not_fused: tuple[NotFused, ...]
    before: Costs
    after: Costs
    left_to_pytorch: dict[str, int]  # its kernels that are still launched, and how often

    def __repr__(self) -> str:
        patterns = _grouped([(" + ".join(entry.steps), entry.where) for entry in self.fused])
        reasons = _grouped([(f"{entry.what}: {entry.reason}", entry.where) for entry in self.not_fused])
        left = ", ".join(f"{count} × {name}" for name, count in self.left_to_pytorch.items())
        lines = ["Fused", *patterns, "Not fused", *reasons, f"Left to PyTorch: {left or 'nothing'}", ""]
        lines.append(f"{'Counted for sm_90':<20}{'launches':>20}{'FLOPs':>24}{'bytes':>24}")
        for name, before, after in zip(Costs._fields, self.before, self.after, strict=True):
            if before.launches or after.launches or name == "forward":
                flops, traffic = (f"{_scaled(a)} -> {_scaled(b)}" for a, b in zip(before[1:], after[1:], strict=True))
                lines.append(f"  {name:<18}{f'{before.launches} -> {after.launches}':>20}{flops:>24}{traffic:>24}")
        return "\n".join(lines)


def _grouped(entries: Sequence[tuple[str, str]]) -> list[str]:
    places = collections.defaultdict(list)
    for text, where in entries:
        places[text].append(where)
    lines = []
    for text, found in places.items():
        named = [where for where in dict.fromkeys(found) if where]
        shown = f"  ({', '.join(named[:3])}{', ...' if len(named) > 3 else ''})" if named else ""
        lines.append(f"  {len(found):>4} × {text}{shown}")
    return lines or ["  nothing"]


def _scaled(count: float) -> str:
    for prefix in ("", " k", " M", " G"):
        if count < 999.5:
            return f"{count:.3g}{prefix}"
        count /= 1000
    return f"{count:.3g} T"


def _entries(graph: fx.Graph, names: dict[int, str], home: str) -> Iterator[Fused | NotFused]:
    for node in graph.nodes:
        where = node.meta.get("onnx_node", "").partition(" + ")[0] or names.get(id(node.meta.get("module")), home)
        if is_ours(node) and name_of(node) not in _PLUMBING:
            yield Fused(where, tuple(steps(node)))
        for reason in filter(None, (node.meta.get("reason"), *getattr(node.target, "refusals", ()))):
            yield NotFused(where, " + ".join(steps(node)), reason)


def _refused(modules: Sequence[nn.Module], refusal: Refusal, names: dict[int, str]) -> NotFused:
    culprit = (refusal.stack or modules)[-1]
    reason = f"it runs in Python, as do the modules that call it, because {refusal.reason}"
    return NotFused(names.get(id(culprit), ""), type(culprit).__name__, reason)


def _costs(kernels: tuple[list[Kernel], list[Kernel]]) -> Costs:
    return Costs(*map(Cost.of, kernels))


def explain(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Explanation:
    """What is fused when `model` is called with these arguments, what is not and why, and the costs before and after.

    `model` may be optimized or imported already. It is left as it is: a copy on the CPU is run without its arithmetic.
    Backward is counted too if the model is training and gradients are enabled.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"explain: model must be a torch.nn.Module, got {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)  # what torch.compile has wrapped
    backward = model.training and torch.is_grad_enabled()
    plain, fused = (unoptimized(scratch_copy(model)) for _ in range(2))
    log: list[tuple[Sequence[nn.Module], Graph | Refusal]] = []
    if is_imported := hasattr(model, "_with_fusion"):
        plain, fused = plain._with_fusion(False), fused._with_fusion(True)  # type: ignore[operator]
    else:
        fused = optimize(fused)
        runner_of(fused).log = log
    before, after = (count_step(side, inputs, keywords, backward) for side in (plain, fused))

    names = {id(module): name for name, module in fused.named_modules()}
    entries: list[Fused | NotFused] = []
    for module in fused.modules() if is_imported else ():
        entries += _entries(module.graph, names, "") if isinstance(module, fx.GraphModule) else ()
    for modules, outcome in log:
        if isinstance(outcome, Graph):
            entries += _entries(outcome.module.graph, names, names.get(id(modules[0]), ""))
        elif (entry := _refused(modules, outcome, names)) not in entries:
            entries.append(entry)
    left = collections.Counter(kernel.name for kernel in after[0] + after[1] if kernel.name.startswith("aten::"))
    return Explanation(
        tuple(entry for entry in entries if isinstance(entry, Fused)),
        tuple(entry for entry in entries if isinstance(entry, NotFused)),
        _costs(before),
        _costs(after),
        dict(left.most_common()),
    )
