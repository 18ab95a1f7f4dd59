"""Launches cuda/skinny.cu, or for many rows cuda/gemm.cu."""

import struct

from torch import Tensor

from moe_kernels import tiles
from moe_kernels.formats import Quantized, blocks, has_aligned_ends, with_aligned_rows
from moe_kernels.jit.launch import SHARED_BYTES, VIEW, loaded, view
from moe_kernels.native.gemm import grouped_gemm

_PARAMS = struct.Struct("128s" * 2 + VIEW * 3 + "9i60x")
_THREADS = 384


def dense_gemm(x: Quantized, weights: Quantized, out: Tensor, max_sms: int | None = None) -> None:
    device, (m, n) = loaded(out.get_device()), out.shape
    sms = device.sms(max_sms)
    tile = tiles.choose_dense(m, n, sms)
    if tile is None or out.stride(-1) != 1:
        return grouped_gemm(x, weights, None, out, max_sms=max_sms)
    rows, matrix = with_aligned_rows(x[0]), with_aligned_rows(weights[0])
    row_tiles, column_tiles = tile.grid(m, n)
    count = row_tiles * column_tiles
    params = _PARAMS.pack(
        device.tensor_map(rows, min(tile.rows, m)),  # the copy engine is slow to supply rows past the end
        device.tensor_map(matrix, tile.width),
        *view(x[1]),
        *view(weights[1]),
        *view(out, in_bytes=True),
        *(m, n, blocks(rows.shape[-1]), has_aligned_ends(out)),
        *(tile.rows, tile.width, row_tiles, count, tile.stages(m)),
    )
    kernel = f"skinny_{tile.product}x{tile.blocks}"
    device.launch("skinny", kernel, params, min(count, sms), _THREADS, SHARED_BYTES)
