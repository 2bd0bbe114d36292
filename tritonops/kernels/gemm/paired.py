"""Two follow-up launches as one: the reduction of a split wgrad, and the next sum of a norm's or a bias's parts.

Each keeps only some of the GPU busy. Both run their own code, so their results keep their bits.
"""

from __future__ import annotations

import operator
from typing import Any

import triton
import triton.language as tl

from tritonops.kernels.common.indexing import decode_sizes, encode_sizes
from tritonops.kernels.common.partial_sums import partial_sums_kernel
from tritonops.kernels.gemm.output import NO_EXTRAS, Extras
from tritonops.kernels.gemm.split_k import split_k_reduce_kernel
from tritonops.runtime import Plan


@triton.jit
def paired_sums_kernel(
    y: tl.tensor,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    slope: tl.float64,
    split_sums: tl.tensor,
    parts: tl.tensor,
    apart: tl.tuple,
    zeros: tl.tensor,
    of_reduction: tl.tuple,
    of_sum: tl.tuple,
    sum_blocks: tl.tuple,
    first_program: tl.tuple,
    REDUCTION_INDEX: tl.constexpr,
    SUM_INDEX: tl.constexpr,
) -> None:
    """The sum gets the first programs, since the next launch waits for it and it has only a few."""
    if tl.program_id(0) < decode_sizes(first_program, tl.int32)[0]:
        partial_sums_kernel(parts, apart, zeros, *of_sum, SUM_INDEX, *sum_blocks)
    else:
        split_k_reduce_kernel(y, extras, alpha, beta, slope, split_sums, *of_reduction, REDUCTION_INDEX, first_program)


def is_reduction(plan: Plan, operands: tuple[Any, ...]) -> bool:
    """Whether it is a split-K reduction that writes its first operand and nothing else."""
    return plan.kernel is split_k_reduce_kernel and all(map(operator.is_, operands[1], NO_EXTRAS))


def is_sum(plan: Plan) -> bool:
    return plan.kernel is partial_sums_kernel and plan.grid[1:] <= (1,)


def _arguments(plan: Plan) -> tuple[tuple[Any, ...], Any, tuple[Any, ...]]:
    """Return those before INDEX, itself, and those after. Triton cannot show its hooks a dtype within a tuple."""
    given = [each for each in plan.kernel.params if each.name in plan.arguments and each.name != "first_program"]
    values = [(tl.constexpr if each.is_constexpr else lambda x: x)(plan.arguments[each.name]) for each in given]
    place = [each.name for each in given].index("INDEX")
    return tuple(values[:place]), plan.arguments["INDEX"], tuple(values[place + 1 :])


def plan_pair(reduction: Plan, summing: Plan) -> Plan:
    """Its operands are the reduction's, and then the sum's."""
    options = {name: value for name, value in summing.arguments.items() if name not in summing.kernel.arg_names}
    arguments = dict(zip(("of_reduction", "REDUCTION_INDEX"), _arguments(reduction), strict=False))
    arguments |= zip(("of_sum", "SUM_INDEX", "sum_blocks"), _arguments(summing), strict=True)
    arguments |= {"first_program": encode_sizes(summing.grid[:1]), **options}
    grid, traffic = (reduction.grid[0] + summing.grid[0],), reduction.bytes + summing.bytes
    return Plan(
        paired_sums_kernel, grid, arguments, traffic, summing.flops, variant=f"{reduction.variant}; {summing.variant}"
    )
