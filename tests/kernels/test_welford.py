"""Welford statistics of tiles, as an epilogue writes them, and their merge."""

import pytest
import torch
import triton
import triton.language as tl

from tests.harness import assert_close, on_kernels, randn
from tritonops.kernels.common.welford import merge_welford, store_welford, tile_welford
from tritonops.runtime import Plan, launch, scratch, target_for


@triton.jit
def epilogue_kernel(partials, x, rows, channels):
    row, channel = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, 16)
    values = tl.load(x + row[:, None] * channels + channel, (row < rows)[:, None] & (channel < channels))
    store_welford(partials, tl.program_id(0), tile_welford(values, row < rows), channel, channel < channels, channels)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dead_rows_and_dead_tiles_are_not_counted_and_a_large_mean_does_not_cancel(dtype):
    x = 1e4 + randn(70, 11, dtype=dtype)
    with on_kernels():
        partials, stats = scratch(x, (5, 3, 11), dtype), scratch(x, (2, 11), dtype)
        launch(Plan(epilogue_kernel, (5,), {"rows": 70, "channels": 11}, bytes=0), partials, x)
        merge_welford(target_for(x), partials, stats)
    assert_close(stats[0], x.double().mean(0))
    # A tile's mean is rounded to 5e-4 in float32.
    torch.testing.assert_close(stats[1].double(), x.double().var(0, correction=0), rtol=1e-3, atol=0)


@pytest.mark.parametrize(("tiles", "group", "launches"), [(1, 1, 1), (300, 1, 1), (13_000, 1, 2), (7, 3, 1)])
def test_merge(tiles, group, launches):
    x = randn(tiles, 4, 9, dtype=torch.float64) + 3
    mean = x.mean(1)
    partials = torch.stack([torch.full_like(mean, 4), mean, 4 * x.var(1, correction=0)], 1)
    with on_kernels() as launched:
        stats = scratch(x, (2, 9 // group), x.dtype)
        merge_welford(target_for(x), partials, stats, group)
    sets = x.view(-1, 9 // group, group)
    assert_close(stats, torch.stack([sets.mean((0, 2)), sets.var((0, 2), correction=0)]))
    assert len(launched) == launches
