"""Launches cuda/transpose.cu and cuda/swiglu_gradient.cu."""

import struct

from torch import Tensor

from moe_kernels.formats import BLOCK, Quantized, blocks, with_aligned_rows
from moe_kernels.jit.launch import TYPES, VIEW, loaded, pointer, view
from moe_kernels.records import KBlocks, SwigluGradients

_COLUMNS = "2Qif"  # the struct format of Columns in columns.cuh
_STRETCHES = struct.Struct("3Q4i")
_ROWS = struct.Struct(VIEW * 2 + "2Q" + _COLUMNS + "2i")
_BLOCKS = struct.Struct(VIEW * 4 + "3i4x")
_SWIGLU = struct.Struct(VIEW * 6 + _COLUMNS * 2 + "2Qi4x")
_SLOTS = struct.Struct("3Q3i4x")
_THREADS, _WARPS = 256, 8
_BAND = 4
_SWIGLU_BYTES = 3 * BLOCK * BLOCK * 2


def _pack_columns(out: Quantized | None, factor: float = 1.0) -> tuple[float, ...]:
    return (0, 0, 0, factor) if out is None else (pointer(out[0]), pointer(out[1]), out[1].shape[0], factor)


def find_k_blocks(counts: Tensor, capacity: int, masked: bool, out: KBlocks) -> None:
    most = out.table.shape[0]
    params = _STRETCHES.pack(*map(pointer, (counts, *out)), counts.shape[0], capacity, masked, most)
    loaded(counts.get_device()).launch("transpose", "find_stretches", params, -(-most // _WARPS), _THREADS)


def transpose_rows(
    x: Quantized, row_to_token: Tensor | None, k_blocks: KBlocks, out: Quantized, factor: float = 1.0
) -> None:
    table, most = k_blocks.table, k_blocks.table.shape[0]
    params = _ROWS.pack(
        *view(x[0]), *view(x[1]), pointer(row_to_token), pointer(table), *_pack_columns(out, factor), most, _BAND
    )
    ctas = most * -(-x[1].shape[1] // _BAND)
    loaded(table.get_device()).launch("transpose", "transpose_rows", params, ctas, _THREADS)


def transpose_blocks(x: Tensor | Quantized, out: Quantized) -> None:
    if ctas := out[1].numel():
        values, scales = (x, None) if isinstance(x, Tensor) else (with_aligned_rows(x[0]), x[1])
        views = *view(values, in_bytes=True), *view(scales), *view(out[0]), *view(out[1])
        params = _BLOCKS.pack(*views, *values.shape[1:], TYPES[values.dtype])
        loaded(values.get_device()).launch("transpose", "transpose_blocks", params, ctas, _THREADS)


def swiglu_gradient(
    gradient: Tensor,
    saved: Quantized,
    row_weights: Tensor,
    k_blocks: KBlocks,
    intermediate: int,
    out: SwigluGradients,
) -> None:
    views = [
        field for tensor in (gradient, *saved, out.row_weights, *(out.rows or (None, None))) for field in view(tensor)
    ]
    columns = *_pack_columns(out.columns), *_pack_columns(out.activations)
    params = _SWIGLU.pack(*views, *columns, pointer(row_weights), pointer(k_blocks.table), intermediate)
    ctas = k_blocks.table.shape[0] * blocks(intermediate)
    loaded(gradient.get_device()).launch("swiglu_gradient", "swiglu_gradient", params, ctas, _THREADS, _SWIGLU_BYTES)


def sum_slots(parts: Tensor, slot_to_row: Tensor, out: Tensor) -> None:
    if slots := out.numel():
        params = _SLOTS.pack(pointer(parts), pointer(slot_to_row), pointer(out), slots, *parts.shape)
        loaded(out.get_device()).launch("swiglu_gradient", "sum_slots", params, -(-slots // _THREADS), _THREADS)
