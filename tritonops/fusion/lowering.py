"""From a graph of Dynamo's to a fused one. `optimize` and the compile backend share this."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from tritonops._torch import shares_memory
from tritonops._torch.compiler import LazyGraphModule
from tritonops.fusion.graph.effects import Effects, is_unknown, written_by
from tritonops.fusion.graph.nodes import SIZE_READS, become, example, module_stack, name_of
from tritonops.fusion.partition import FusedGraph, observers
from tritonops.fusion.passes.pipeline import fuse_graph
from tritonops.fusion.passes.raise_ops import raise_ops
from tritonops.fusion.passes.sizes import compute_sizes_from_inputs
from tritonops.replay.freezing import Options

# Takes the id and the class of each module that is being called at a node, outermost first.
IsExcluded = Callable[[Mapping[int, type]], bool]
_SWITCHES = ("_set_grad_enabled", "_enter_autocast", "set_autocast_enabled")


def fuse_captured(module: fx.GraphModule, names: Mapping[int, str], is_excluded: IsExcluded) -> None:
    """Rewrite `module` in place. `names` has the model's modules by id."""
    for node in module.graph.nodes:
        stack = module_stack(node)
        if known := [names[key] for key in stack if key in names]:
            node.meta["module"] = known[-1]
        if str(node.target) == "tag_activation_checkpoint":
            node.meta["body"] = getattr(module, node.args[0].target)
            fuse_captured(node.meta["body"], names, is_excluded)
            _describe_checkpoint(node, node.meta["body"].graph)
        elif node.op.startswith("call") and name_of(node) not in (*SIZE_READS, "getitem") and is_excluded(stack):
            _hide_from_the_pass(node)
    if observers:  # `benchmark` times the layers that each fused call replaces
        module.meta["unfused"] = unfused = fx.Graph()
        unfused.output(unfused.graph_copy(module.graph, {}))
    compute_sizes_from_inputs(module.graph)
    raise_ops(module.graph)
    fuse_graph(module.graph, inference=not torch.is_grad_enabled())
    module.recompile()


def _describe(node: fx.Node, writes: list[Any], fresh: bool) -> None:
    """Tell the pass the effects of a call that it will not know, so that the call's neighbours still fuse."""
    node.meta["own_memory"] = fresh
    if all(each.op == "placeholder" for each in writes):
        node.meta |= {"pure": True, "writes": writes}


def _describe_checkpoint(node: fx.Node, body: fx.Graph) -> None:
    effects, inputs = Effects(body), body.find_nodes(op="placeholder")
    writes = [arg for arg, inner in zip(node.args[1:], inputs, strict=True) if effects.is_written(inner)]
    _describe(node, writes, all(effects.memory(each) not in inputs for each in body.output_node().all_input_nodes))


def _hide_from_the_pass(node: fx.Node) -> None:
    target: Any = node.target

    def on_pytorch(*args: Any, **kwargs: Any) -> Any:
        return getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)

    if isinstance(node.meta.get("example_value"), (torch.Tensor, tuple, list)) and not is_unknown(node):
        sources = [source for source in map(example, node.all_input_nodes) if source is not None]
        result = example(node)
        _describe(node, written_by(node), result is not None and not any(shares_memory(result, s) for s in sources))
        on_pytorch.__module__, node.meta["reason"] = "excluded", "it is excluded"
        become(node, on_pytorch, *node.args, **node.kwargs)


def as_function(module: fx.GraphModule, options: Options) -> Callable[..., Any]:
    """Make `module` a function that runs in stages, with each checkpoint in it run by `torch.utils.checkpoint`.

    Dynamo's own operator for a checkpoint is meant for AOTAutograd. Run as it is, it refuses a batch norm's update.
    """
    for node in module.graph.nodes:
        if body := node.meta.get("body"):
            become(node, _checkpointed(body, as_function(body, options)), *node.args[1:], **node.kwargs)
            node.meta["checkpointed"] = True
            node.meta.pop("reason", None)
    module.recompile()
    LazyGraphModule.force_recompile(module)  # or its forward would go through `__call__`, and so through global hooks
    graph = FusedGraph(module, options)
    switches = any(getattr(node.target, "__name__", "") in _SWITCHES for node in module.graph.nodes)
    return _switches_restored()(graph.__call__) if switches else graph


@contextlib.contextmanager
def _switches_restored() -> Iterator[None]:
    """Restore `no_grad` and `autocast` after an error, which in a graph skips the switch that ends their block."""
    casts = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cuda", "cpu")]
    has_gradients, depth = torch.is_grad_enabled(), _autocast_depth()
    try:
        yield
    except BaseException:
        torch.set_grad_enabled(has_gradients)
        for kind, is_enabled, dtype in casts:
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
        for _ in range(_autocast_depth() - depth):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
        raise


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _checkpointed(body: fx.GraphModule, run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `run` in a checkpoint. Dynamo has made arguments of the parameters and buffers that `body` uses."""
    effects, selective = Effects(body.graph), body.meta.get("_checkpoint_context_fn")
    is_written = [effects.is_written(node) for node in body.graph.find_nodes(op="placeholder")]

    def run_checkpointed(*args: Any, use_reentrant: bool | None = None, **options: Any) -> Any:
        def region(*saved: Any) -> Any:
            return run(*[arg if skip else each for arg, each, skip in zip(args, saved, is_written, strict=True)])

        # A checkpoint would refuse to recompute from a running statistic that has changed since it saved it.
        saved = [None if skip else arg for arg, skip in zip(args, is_written, strict=True)]
        args = tuple(arg if skip else None for arg, skip in zip(args, is_written, strict=True))
        options |= {"context_fn": selective} if selective else {}
        options |= {} if use_reentrant is False else {"early_stop": False}  # the reentrant form recomputes everything
        return checkpoint(region, *saved, use_reentrant=False, **options)

    return run_checkpointed
