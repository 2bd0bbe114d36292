"""`tritonops tune`."""

from __future__ import annotations

from typing import Annotated

import torch
import typer

from tritonops.bench.cases import Workload
from tritonops.bench.models import Model
from tritonops.cli.arrays import ShapeOption
from tritonops.cli.display import say, show_table
from tritonops.cli.models import CastOption, DynamicBatchOption, ModelArgument, cast, with_random_inputs
from tritonops.errors import ArgumentError
from tritonops.kernels import racing
from tritonops.kernels.gemm.tuner import TuningResult
from tritonops.runtime import Target, tuning_cache
from tritonops.runtime.targets import device_target


def tune(
    model: ModelArgument,
    dtype: CastOption = None,
    train: Annotated[
        bool, typer.Option("--train", help="Tune a training step: batch statistics and gradients.")
    ] = False,
    shapes: ShapeOption = None,
    dynamic_batch: DynamicBatchOption = False,
) -> None:
    """Time the few best plans, cuDNN and cuBLAS for each pass of a model on this GPU, and keep the winners."""
    source, cast_to = with_random_inputs(model, shapes, dynamic_batch), cast(dtype)
    if not torch.cuda.is_available():
        raise ArgumentError("tuning times kernels, and PyTorch sees no GPU")
    tune_model(source, cast_to, train, device_target(0))


def tune_model(model: Model, dtype: torch.dtype | None, train: bool, target: Target) -> None:
    module = model.load(dtype, tune=True).to(target.device)
    if train:
        module.train()
    work = Workload(module, None, model.inputs_as(dtype, target.device), [] if train else None)
    work.step(module)()
    if results := racing.TUNER.results:
        columns = "size class", "our best", "model's choice, µs", "our best, µs", "library, µs", "timed", "rejected"
        show_table(columns, map(_line, results), labels=2)
    say(f"Timed {len(results)} passes. {len(tuning_cache.winners(target))} size classes are tuned for this card.")
    say(f"They are kept in {tuning_cache.path_for(target)}.")


def _line(result: TuningResult) -> tuple[object, ...]:
    times = *map(result.times.get, (result.modelled, result.winner)), min(result.libraries.values(), default=None)
    cells = ("" if time is None else f"{time:,.1f}" for time in times)
    return result.size_class, str(result.winner or ""), *cells, len(result.times), len(result.rejected)
