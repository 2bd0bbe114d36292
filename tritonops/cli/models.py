"""The options that `bench`, `tune` and `emit` share, and a model with random inputs from them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from tritonops import onnx_import
from tritonops.bench.models import Model
from tritonops.cli import arrays
from tritonops.errors import ArgumentError
from tritonops.onnx_import.tensors import from_numpy
from tritonops.runtime.accuracy import DTYPES

DTYPE_NAMES = ("bf16", "fp16", "tf32", "fp32")

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL.onnx", show_default=False)]
DynamicBatchOption = Annotated[bool, typer.Option("--dynamic-batch", help="Free a batch size fixed at 1.")]
BackwardOption = Annotated[bool, typer.Option("--backward", help="Include the gradients.")]
CastOption = Annotated[str | None, typer.Option("--dtype", help="bf16, fp16 or fp32. By default the file's types.")]


def one_of(option: str, value: str, accepted: Collection[str]) -> str:
    if value not in accepted:
        raise ArgumentError(f"{option} must be one of {', '.join(accepted)}, got {value!r}")
    return value


def cast(dtype: str | None) -> torch.dtype | None:
    return None if dtype is None else DTYPES[one_of("--dtype", dtype, ("bf16", "fp16", "fp32"))]


def with_random_inputs(path: Path, shapes: Sequence[str] | None, dynamic_batch: bool) -> Model:
    ports = onnx_import.load(path, fuse=False, dynamic_batch=dynamic_batch)._onnx_inputs
    generator = np.random.default_rng(0)
    inputs = [from_numpy(arrays.random_input(port, generator)) for port in arrays.with_sizes(ports, shapes or ())]
    return Model(path, inputs, dynamic_batch)
