"""Launches cuda/rows.cu."""

import struct

from torch import Tensor

from moe_kernels.formats import Quantized, blocks
from moe_kernels.jit.launch import TYPES, VIEW, loaded, pointer, view

SPREAD = VIEW * 6 + "2Q7i4x"  # the struct format of Spread in spread.cuh
_SPREAD = struct.Struct(SPREAD + "2Qi4x")
_BLOCKS = struct.Struct(VIEW * 3 + "3i4x")
_COMBINE = struct.Struct(VIEW * 2 + "Q4i")
_THREADS = 256


def _launch(kernel: str, params: bytes, on: Tensor, threads: int) -> None:
    if threads:
        loaded(on.get_device()).launch("rows", kernel, params, -(-threads // _THREADS), _THREADS)


def pack_scatter(
    x: Tensor | Quantized,
    out: Quantized,
    slots: int,
    weights: tuple[Tensor, Tensor] | None,
    shared_weights: Tensor | None,
    row_to_token: Tensor | None,
) -> tuple[int, ...]:
    """The fields of Spread."""
    values, scales = (x, None) if isinstance(x, Tensor) else x
    routed, target = weights or (None, None)
    return (
        *view(values, in_bytes=True),
        *view(scales),
        *view(routed, in_bytes=True),
        *view(None if shared_weights is None else shared_weights.unsqueeze(-1), in_bytes=True),
        *view(out[0]),
        *view(out[1]),
        pointer(target),
        pointer(row_to_token),
        *values.shape,
        slots,
        0 if routed is None else routed.shape[1],
        *(0 if tensor is None else TYPES[tensor.dtype] for tensor in (values, routed, shared_weights)),
    )


def quantize_scatter(
    x: Tensor | Quantized,
    out: Quantized,
    slot_to_row: Tensor | None = None,
    weights: tuple[Tensor, Tensor] | None = None,
    counts: Tensor | None = None,
    shared_weights: Tensor | None = None,
    row_to_token: Tensor | None = None,
) -> None:
    rows, columns = (x if isinstance(x, Tensor) else x[0]).shape
    spread = pack_scatter(
        x, out, 1 if slot_to_row is None else slot_to_row.shape[1], weights, shared_weights, row_to_token
    )
    capacity = 0 if counts is None else rows // max(len(counts), 1)
    params = _SPREAD.pack(*spread, pointer(slot_to_row), pointer(counts), capacity)
    _launch("spread_rows", params, out[0], rows * blocks(columns) * 8)


def quantize_blocks(x: Tensor, out: Quantized) -> None:
    params = _BLOCKS.pack(*view(x, in_bytes=True), *view(out[0]), *view(out[1]), *x.shape[-2:], TYPES[x.dtype])
    _launch("quantize_blocks", params, x, out[1].numel() * _THREADS)


def combine_rows(y: Tensor, slot_to_row: Tensor, out: Tensor) -> None:
    tokens, columns = out.shape
    views = *view(y, in_bytes=True), *view(out, in_bytes=True)
    params = _COMBINE.pack(*views, slot_to_row.data_ptr(), tokens, columns, slot_to_row.shape[1], TYPES[out.dtype])
    _launch("combine_rows", params, out, tokens * -(-columns // 8))
