"""Each correction, against what compiled code is defined to give."""

import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import tritonops
from tritonops.runtime import Plan, launch


@triton.jit
def apply_kernel(y, x, single, double: tl.float64, flag, count, BODY: tl.constexpr):
    index = tl.arange(0, 256)
    tl.store(y + index, BODY(tl.load(x + index), single, double, flag, count))


@triton.jit
def identity(x, single, double, flag, count):
    return x


@triton.jit
def arithmetic(x, single, double, flag, count):
    return tl.where(x > 0.5, x + x * x, -x)


@triton.jit
def total(x, single, double, flag, count):
    return x - x + (x > 0).to(x.dtype).sum()


@triton.jit
def square(x, single, double, flag, count):
    matrix = x.reshape(16, 16)
    return tl.dot(matrix, matrix).reshape(256)


@triton.jit
def scalars(x, single, double, flag, count):
    return x + (single.to(tl.float64) - double)


@triton.jit
def truncating_loop(x, single, double, flag, count):
    for step in range(count):
        x += ((step - 2) // 3).to(x.dtype)
    for step in tl.range(0, count, 2):
        x += ((step - 2) % 3).to(x.dtype)
    return x


@triton.jit
def library(x, single, double, flag, count):
    return libdevice.pow(tl.abs(x), libdevice.tanh(x))


@triton.jit
def masks(x, single, double, flag, count):
    return tl.where((single > 0) & (x > 0) & flag, x, 0)


@triton.jit
def drops_nan(x, single, double, flag, count):
    return tl.maximum(tl.sqrt(x), 0.0)


bf16, f32, f64 = torch.bfloat16, torch.float32, torch.float64
CASES = {
    "round to bfloat16": (identity, f32, bf16, lambda x: x),
    "int to bfloat16": (identity, torch.int32, bf16, lambda x: x),
    "bfloat16 to float64": (identity, bf16, f64, lambda x: x),
    "bfloat16 arithmetic": (arithmetic, bf16, bf16, lambda x: torch.where(x > 0.5, x + x * x, -x)),
    "bfloat16 sum": (total, bf16, bf16, lambda x: (x > 0).sum().expand(256)),
    "bfloat16 dot": (square, bf16, f32, lambda x: x.view(16, 16).double().matrix_power(2).flatten()),
    "float arguments": (scalars, f64, f64, lambda x: x + (torch.tensor(0.1).item() - 0.1)),
    "loop variables": (truncating_loop, f32, f32, lambda x: x - 2),
    "libdevice": (library, f32, f32, lambda x: x.abs() ** x.tanh()),
    "scalar masks": (masks, f32, f32, torch.relu),
    "maximum": (drops_nan, f32, f32, lambda x: x.relu().sqrt()),
}


@pytest.mark.parametrize("case", CASES)
def test_the_interpreter_agrees_with_compiled_code(case):
    body, source, result, expected = CASES[case]
    x, y = (torch.randn(256) * 3).to(source), torch.empty(256, dtype=result)
    plan = Plan(apply_kernel, (1,), {"BODY": body}, bytes=0)
    for mode in (tritonops.interpret(), tritonops.dry_run("sm_90")):  # no patch may leak into the compiler
        with mode:
            launch(plan, y, x, 0.1, 0.1, True, 3)
    tolerance = 1e-5 if result == f32 else 0
    torch.testing.assert_close(y, expected(x).to(result), rtol=tolerance, atol=tolerance)


def test_a_misspelt_keyword_is_refused_as_the_compiler_refuses_it():
    with tritonops.interpret(), pytest.raises(TypeError, match="num_wraps"):
        launch(Plan(apply_kernel, (1,), {"num_wraps": 4}, bytes=0), torch.empty(1))


def test_the_environment_variable_puts_cpu_tensors_on_the_kernels():
    script = (
        "import torch, tritonops\n"
        "x, w = torch.randn(1, 2, 5, 5), torch.randn(3, 2, 3, 3)\n"
        "with tritonops.record() as launches: y = tritonops.conv2d(x, w)\n"
        "torch.testing.assert_close(y, torch.conv2d(x, w))\n"
        "assert launches"
    )
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)
