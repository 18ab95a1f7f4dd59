"""Launches cuda/rows.cu."""

import struct

from torch import Tensor

from moe_kernels.formats import Quantized, blocks
from moe_kernels.jit.launch import TYPES, VIEW, loaded, pointer, view
from moe_kernels.reference.rows import Rows

_SPREAD = struct.Struct(VIEW * 5 + "3Q6i")
_BLOCKS = struct.Struct(VIEW * 3 + "3i4x")
_COMBINE = struct.Struct(VIEW * 2 + "Q4i")
_THREADS = 256


def _launch(kernel: str, params: bytes, on: Tensor, threads: int) -> None:
    if threads:
        loaded(on.get_device()).launch("rows", kernel, params, -(-threads // _THREADS), _THREADS)


def spread_rows(
    x: Tensor | Rows,
    out: Rows,
    positions: Tensor | None = None,
    weights: tuple[Tensor, Tensor] | None = None,
    counts: Tensor | None = None,
) -> None:
    values, scales = (x, None) if isinstance(x, Tensor) else x
    source_weights, target_weights = weights or (None, None)
    rows, columns = values.shape
    params = _SPREAD.pack(
        *view(values, in_bytes=True),
        *view(scales),
        *view(source_weights, in_bytes=True),
        *view(out[0]),
        *view(out[1]),
        pointer(target_weights),
        pointer(positions),
        pointer(counts),
        rows,
        columns,
        1 if positions is None else positions.shape[1],
        0 if counts is None else rows // max(len(counts), 1),
        TYPES[values.dtype],
        0 if source_weights is None else TYPES[source_weights.dtype],
    )
    _launch("spread_rows", params, values, rows * blocks(columns) * 8)


def quantize_blocks(x: Tensor, out: Quantized) -> None:
    params = _BLOCKS.pack(*view(x, in_bytes=True), *view(out[0]), *view(out[1]), *x.shape[-2:], TYPES[x.dtype])
    _launch("quantize_blocks", params, x, out[1].numel() * _THREADS)


def combine_rows(y: Tensor, positions: Tensor, out: Tensor) -> None:
    tokens, columns = out.shape
    views = *view(y, in_bytes=True), *view(out, in_bytes=True)
    params = _COMBINE.pack(*views, positions.data_ptr(), tokens, columns, positions.shape[1], TYPES[out.dtype])
    _launch("combine_rows", params, out, tokens * -(-columns // 8))
