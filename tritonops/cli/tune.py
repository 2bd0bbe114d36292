"""`tritonops tune`."""

from __future__ import annotations

from typing import Annotated

import torch
import typer

from tritonops.bench.cases import Workload
from tritonops.bench.models import Model
from tritonops.bench.runner import progress
from tritonops.cli.arrays import ShapeOption
from tritonops.cli.display import say, show_table
from tritonops.cli.models import CastOption, DynamicBatchOption, ModelArgument, cast, with_random_inputs
from tritonops.errors import ArgumentError
from tritonops.fusion.counting import counted
from tritonops.kernels.gemm.tuner import Tuner, TuningResult, launch_candidates, planning_by
from tritonops.offline.ahead import compile_planned, cores
from tritonops.runtime import Target, record, tuning_cache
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
    """Time the few best plans of a model's convolutions and matmuls on this GPU, and keep the winners."""
    source, cast_to = with_random_inputs(model, shapes, dynamic_batch), cast(dtype)
    if not torch.cuda.is_available():
        raise ArgumentError("tuning times kernels, and PyTorch sees no GPU")
    tune_model(source, cast_to, train, device_target(0), Tuner())


def tune_model(model: Model, dtype: torch.dtype | None, train: bool, target: Target, tuner: Tuner) -> None:
    module = model.load(dtype=dtype)
    if train:
        module.train()

    def step(device: str, values: bool) -> None:
        work = Workload(module.to(device), None, model.inputs_as(dtype, device), [] if train else None)
        work.step(work.ours, values=values)()

    with planning_by(launch_candidates), counted(target), record() as pending:
        step("cpu", values=False)
    progress(f"Compiling the candidates in {cores()} processes.")
    compile_planned(target, pending)
    with planning_by(tuner):
        step(target.device, values=True)
    if tuner.results:
        columns = "size class", "winner", "model's choice, µs", "winner, µs", "timed", "rejected"
        show_table(columns, map(_line, tuner.results), labels=2)
    say(f"Tuned {len(tuner.results)} size classes. {len(tuning_cache.winners(target))} are known for this card.")
    say(f"They are kept in {tuning_cache.path_for(target)}.")


def _line(result: TuningResult) -> tuple[object, ...]:
    times = (
        f"{result.times[entry]:,.1f}" if entry in result.times else "" for entry in (result.modelled, result.winner)
    )
    return result.size_class, str(result.winner), *times, len(result.times), len(result.rejected)
