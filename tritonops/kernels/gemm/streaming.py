"""A matmul with a short reduction and a long epilogue, such as a 1×1 convolution with a residual or a norm's sums.

Such a layer is bound by memory, and most of its bytes are the epilogue's. So b stays in shared memory, and the loop
runs over tiles of rows, not over K. Triton then pipelines the epilogue's loads as it does those of a.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tritonops.geometry import ceil_div, round_up
from tritonops.kernels.common.indexing import decode_strides, encode_strides, index_type
from tritonops.kernels.common.tile_io import TileIndex
from tritonops.kernels.common.views import tile_reach
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.epilogue import channel_of, channel_terms, finish_tile, merge_sums, no_sums, store_part
from tritonops.kernels.gemm.launches import MainLaunch
from tritonops.kernels.gemm.output import Epilogue, Extras, Output
from tritonops.kernels.gemm.tiling import Arithmetic, GemmConfig, GemmTile
from tritonops.runtime import Plan, Spec, register_limit

_STAGES = tl.constexpr(3)  # so loads run two tiles ahead
_PIPELINES_STRIPS = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8)  # 3.6 loads them late, and spills


@triton.jit
def _blocks(
    matrix: tl.tensor, offsets: tl.tensor, mask: tl.tensor, step: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """Load the runs of K elements that start at `offsets`, as blocks of BLOCK_K."""
    inner, blocks = tl.arange(0, BLOCK_K)[None, :], ()
    for k in tl.static_range(0, K, BLOCK_K):
        blocks += (tl.load(matrix + offsets[:, None] + (k + inner) * step, mask[:, None] & (k + inner < K), other=0),)
    return blocks


@triton.jit
def streaming_matmul_kernel(
    y: tl.tensor,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    slope: tl.float64,
    a: tl.tensor,
    b: tl.tensor,
    epilogue: Epilogue,
    strides: tl.tuple,
    sizes: tl.tuple,
    K: tl.constexpr,
    MORE_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """BLOCK_N columns of a @ b, for a share of the rows. Its sums over those rows are one part for the merge.

    It computes the transpose. A column then lies in four threads, not in every warp, so the epilogue sums it cheaply.
    """
    m, n = decode_strides(sizes, INDEX)
    a_row, b_row, b_column, more_row = decode_strides(strides, INDEX)
    column = tl.program_id(0).to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
    filters, start = _blocks(b, column * b_column, column < n, b_row, K, BLOCK_K), tl.zeros((BLOCK_N,), tl.float32)
    if MORE_K > 0:
        filters += _blocks(extras.more_k.matrix, column * MORE_K, column < n, 1, MORE_K, BLOCK_K)
        start = tl.load(extras.more_k.constant + column, column < n, 0)

    channel = channel_of(column, column < n, epilogue)
    terms = channel_terms(channel, 0, extras, epilogue, tl.float32, INDEX)
    sums, share = no_sums(terms, extras, epilogue), tl.program_id(2)
    for top in tl.range(share.to(INDEX) * BLOCK_M, m, tl.num_programs(2) * BLOCK_M, num_stages=_STAGES):
        row = top + tl.arange(0, BLOCK_M)
        blocks = _blocks(a, row * a_row, row < m, 1, K, BLOCK_K)
        if MORE_K > 0:
            blocks += _blocks(extras.more_k.source, row * more_row, row < m, 1, MORE_K, BLOCK_K)
        acc = start[:, None].broadcast_to(BLOCK_N, BLOCK_M)
        for k in tl.static_range(len(blocks)):
            acc = tl.dot(filters[k], blocks[k].T, acc)
        at = TileIndex((0, row), row < m, (column,), column < n)
        of_tile = finish_tile(acc.T, at, terms, y, extras, (alpha, beta, slope), epilogue, INDEX)
        sums = merge_sums(sums, of_tile, extras, epilogue)
    store_part(sums, share, channel, extras, epilogue)


def _shared_bytes(tile: GemmTile, output: Output) -> float:
    """b, the stages of a and of the epilogue's tiles, and a tile on its way out."""
    itemsize, stages = output.y.dtype.itemsize, _STAGES.value
    read = sum(spec.dtype.itemsize for spec in output.tiles) + itemsize * output.dact_reads
    written = max(itemsize, itemsize * output.further_writes)
    return 2 * (tile.n * tile.k + stages * tile.m * tile.k) + ((stages - 1) * read + written) * tile.area


def _registers(output: Output) -> int:
    """The limit for a thread."""
    return 255 if output.has_dact else 128


def configs(arithmetic: Arithmetic, k: int, output: Output) -> list[GemmConfig]:
    """For one matrix, whose rows of a, y and the residual are contiguous and whole 16 bytes."""
    target, (_, m, n), found = arithmetic.target, output.y.shape, []
    depth = sum(round_up(run, tiling.block_k_for(arithmetic, k)) for run in (k, n * bool(output.more_k)))
    for tile in (GemmTile(64, 64, depth, 4), GemmTile(64, 128, depth, 8)):
        # Where programs share a multiprocessor, one's dots overlap another's epilogue.
        by_registers = 65536 // (32 * tile.warps * _registers(output))
        together = min(int(target.shared_memory // (_shared_bytes(tile, output) + 1024)), by_registers)
        row_tiles, column_tiles = ceil_div(m, tile.m), ceil_div(n, tile.n)
        shares = together * target.multiprocessors // column_tiles
        if 0 < shares < row_tiles:
            found.append(GemmConfig(tile, row_tiles * column_tiles, 1, programs=shares * column_tiles, may_split=False))
    return found


def plan(arithmetic: Arithmetic, a: Spec, b: Spec, config: GemmConfig, output: Output) -> MainLaunch:
    (_, m, n), k, tile = output.y.shape, a.shape[-1], config.tile
    column_tiles = ceil_div(n, tile.n)
    shares = config.programs // column_tiles
    # The pipeline forms the addresses of tiles beyond the last.
    beyond = _STAGES.value * shares * tile.m * max(spec.strides[1] for spec in (a, *output.specs))
    arguments = {
        "epilogue": output.epilogue(arithmetic.target, 2, pipelined=_PIPELINES_STRIPS),
        "strides": encode_strides((a.strides[1], *b.strides[1:], (output.more_k or a).strides[1]), 8),
        "sizes": (*encode_strides([m]), *encode_strides([n], 8)),
        "K": k,
        "MORE_K": n * bool(output.more_k),
        "BLOCK_M": tile.m,
        "BLOCK_N": tile.n,
        "BLOCK_K": tiling.block_k_for(arithmetic, k),
        "INDEX": index_type(max(tile_reach(a), output.reach) + beyond, tile_reach(b)),
        "num_warps": tile.warps,
        **register_limit(arithmetic.target, _registers(output)),
    }
    traffic, flops = a.bytes + b.bytes + output.bytes, 2 * m * n * k
    main = Plan(streaming_matmul_kernel, (column_tiles, 1, shares), arguments, traffic, flops, config.issued_flops)
    return MainLaunch(main, shares)
