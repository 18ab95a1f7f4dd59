"""Launches cuda/sm90/gemm/skinny_gemm.cu, or for many rows grouped_gemm.cu."""

from torch import Tensor

from moe_kernels import tiles
from moe_kernels.formats import Down, Fp8Weight, Quantized, blocks, has_aligned_ends, with_aligned_rows
from moe_kernels.jit.launch import SHARED_BYTES, loaded
from moe_kernels.jit.params.sm90 import SkinnyParams
from moe_kernels.native.gemm import bf16_gemm

_THREADS = 384


def dense_gemm(x: Quantized, weights: Quantized, out: Tensor, max_sms: int | None = None) -> None:
    device, (m, n) = loaded(out.get_device()), out.shape
    sms = device.sms(max_sms)
    tile = tiles.choose_dense(m, n, sms)
    if tile is None or out.stride(-1) != 1:
        return bf16_gemm(x, Down(Fp8Weight(*weights)), None, out, max_sms)
    rows, matrix = with_aligned_rows(x[0]), with_aligned_rows(weights[0])
    row_tiles, column_tiles = tile.grid(m, n)
    count = row_tiles * column_tiles
    params = SkinnyParams(
        x_map=device.tensor_map(rows, min(tile.rows, m)),  # TMA is slow to supply rows past the end
        w_map=device.tensor_map(matrix, tile.width),
        x_scales=x[1],
        w_scales=weights[1],
        out=out,
        rows=m,
        columns=n,
        k_blocks=blocks(rows.shape[-1]),
        out_aligned=has_aligned_ends(out),
        tile_rows=tile.rows,
        width=tile.width,
        row_tiles=row_tiles,
        tiles=count,
        stages=tile.stages(m),
    )
    kernel = f"skinny_{tile.wgmma_n}x{tile.blocks}"
    device.launch("skinny", kernel, params, min(count, sms), _THREADS, SHARED_BYTES)
