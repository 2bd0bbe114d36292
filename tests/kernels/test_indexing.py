import pytest
import torch
import triton
import triton.language as tl

import tritonops
from tests.harness import DEVICE, on_kernels
from tritonops.kernels.common import indexing
from tritonops.kernels.common.indexing import decode_sizes, decode_strides, offset_of, unravel, unravel_static
from tritonops.offline import gates
from tritonops.runtime import Plan, launch


@triton.jit
def division_kernel(result, indices, divisors, STATIC: tl.constexpr):
    lane = tl.arange(0, 64)
    index = tl.load(indices + lane)
    parts = unravel(index, divisors) + unravel_static(index, STATIC)
    for part in tl.static_range(len(parts)):
        tl.store(result + part * 64 + lane, parts[part])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("size", [1, 2, 3, 7, 16, 641, 65537, 2**29 + 1, 2**31 - 1])
def test_division_is_exact_for_every_31_bit_index(size, dtype):
    indices = torch.cat([torch.tensor([0, size - 1, size, 2**31 - 1]), torch.randint(2**31, (60,))]).to(DEVICE, dtype)
    result = indices.new_empty(6, 64)
    arguments = {"divisors": indexing.encode_divisors((5, size)), "STATIC": (5, size)}
    with on_kernels():
        launch(Plan(division_kernel, (1,), arguments, bytes=0), result, indices)
    assert torch.equal(result, torch.stack([indices // size // 5, indices // size % 5, indices % size] * 2))


@triton.jit
def rows_kernel(y, x, sizes, strides):
    row, column = tl.arange(0, 16)[:, None], tl.arange(0, 64)[None, :]
    offset = offset_of((row, column), decode_strides(strides, tl.int32))
    mask = row < decode_sizes(sizes, tl.int32)[0]
    tl.store(y + offset, tl.load(x + offset, mask), mask)


def test_encoded_values_share_one_kernel_that_knows_their_alignment():
    x = torch.empty(4096, dtype=torch.bfloat16)
    with tritonops.dry_run("sm_90") as launches:
        for rows, pitch in [(1, 64), (16, 72), (5, 128)]:
            arguments = {"sizes": indexing.encode_sizes([rows]), "strides": indexing.encode_strides((pitch, 1), 8)}
            launch(Plan(rows_kernel, (1,), arguments, bytes=0), x, x)
    assert len({entry.kernel.hash for entry in launches}) == 1
    assert gates.builds(launches[0])
    assert gates.wide_accesses(launches[0])
