"""`tritonops inspect`."""

from __future__ import annotations

import json
import math
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from tritonops.cli.arrays import ShapeOption, with_sizes
from tritonops.cli.display import say, shape_text, show_table
from tritonops.onnx_import.errors import UnsupportedError
from tritonops.onnx_import.interface import Port
from tritonops.onnx_import.summary import Summary, summarize


def inspect(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, with every node and weight.")] = False,
    every_node: Annotated[bool, typer.Option("--all", help="List nodes without parameters or FLOPs too.")] = False,
    shapes: ShapeOption = None,
) -> None:
    """Show a model's inputs, outputs and layers, where each operator runs, and all that is unsupported."""
    summary = summarize(model, lambda ports: with_sizes(ports, shapes or ()))
    if as_json:
        print(json.dumps(_report(summary), indent=2))
    else:
        _show(model, summary, every_node)
    if summary.problems:
        raise UnsupportedError(summary.problems)


def _totals(summary: Summary) -> tuple[int, int]:
    parameters = sum(math.prod(weight.shape) for weight in summary.weights if weight.trainable)
    return parameters, sum(layer.flops or 0 for layer in summary.layers)


def _report(summary: Summary) -> dict[str, Any]:
    def ports(listed: list[Port]) -> list[dict[str, Any]]:
        return [{"name": port.name, "type": port.type_text, "shape": port.shape} for port in listed]

    parameters, flops = _totals(summary)
    return {
        "opsets": summary.opsets,
        "inputs": ports(summary.inputs),
        "outputs": ports(summary.outputs),
        "assumed_shapes": {port.name: port.shape for port in summary.assumed},
        "parameters": parameters,
        "flops": flops,
        "layers": [layer._asdict() for layer in summary.layers],
        "weights": [weight._asdict() for weight in summary.weights],
        "unsupported": [problem._asdict() for problem in summary.problems],
    }


def _show(model: Path, summary: Summary, every_node: bool) -> None:
    opsets = ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in summary.opsets.items())
    say(f"{model.name}: {len(summary.layers):,} nodes; opset {opsets}", "bold")
    ports = [("input", port) for port in summary.inputs] + [("output", port) for port in summary.outputs]
    show_table(("", "name", "type", "shape"), [(side, p.name, p.type_text, p.shape_text) for side, p in ports])

    refused = {problem.node for problem in summary.problems}
    rows = [
        (
            layer.name,
            layer.operator,
            layer.place or ("unsupported" if layer.name in refused else "not reached"),
            shape_text(layer.shape),
            layer.parameters,
            "?" if layer.flops is None else layer.flops,
        )
        for layer in summary.layers
    ]
    listed = [row for row in rows if every_node or row[4:] != (0, 0)]
    if listed:
        show_table(("layer", "operator", "runs on", "output", "parameters", "FLOPs"), listed)
    counts = Counter((row[2], row[1]) for row in rows)
    places = [
        place for place in ("kernels", "torch", "host", "unsupported", "not reached") if place in dict(list(counts))
    ]
    show_table(
        ("runs on", "operators"),
        [(place, ", ".join(f"{op} ×{n}" for (at, op), n in counts.most_common() if at == place)) for place in places],
    )

    parameters, flops = _totals(summary)
    bound = "at least " if any(layer.flops is None for layer in summary.layers) else ""
    changed = [
        f"{new.name!r} {new.shape_text}" for old, new in zip(summary.inputs, summary.assumed, strict=True) if old != new
    ]
    say(f"{parameters:,} trainable parameters in {sum(weight.trainable for weight in summary.weights):,} tensors.")
    say(
        f"Convolutions and matrix products take {bound}{flops:,} FLOPs{' for ' if changed else ''}{', '.join(changed)}."
    )
