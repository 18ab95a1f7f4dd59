"""Launches cuda/gemm.cu."""

import struct

from torch import Tensor

from moe_kernels.formats import ROW_ALIGNMENT, GateUp, Quantized, blocks, has_aligned_rows, with_aligned_rows
from moe_kernels.jit.launch import VIEW, loaded, view

_PARAMS = struct.Struct("128s" * 5 + VIEW * 6 + "Q8i24x")
_SHARED_BYTES = 227 * 1024
_THREADS = 384
_TILE_ROWS, _SLAB_ROWS = 128, 16


def _launch(
    program: str,
    x: Quantized,
    halves: GateUp,
    counts: Tensor,
    out: Tensor,
    out_scales: Tensor | None = None,
    row_weights: Tensor | None = None,
) -> None:
    if not out.numel() or not len(counts):
        return
    device = loaded(out.get_device())
    rows, first = with_aligned_rows(x[0]), with_aligned_rows(halves.gate[0])
    second = first if halves.up is halves.gate else with_aligned_rows(halves.up[0])
    out_aligned = has_aligned_rows(out) and out.shape[-1] * out.itemsize % ROW_ALIGNMENT == 0
    ctas = device.sm_count // 2 * 2
    busy_experts = min(len(counts), rows.shape[:-1].numel())  # at most
    few_tiles = out_scales is None and busy_experts * blocks(out.shape[-1]) <= ctas
    params = _PARAMS.pack(
        device.tensor_map(rows, _TILE_ROWS),
        device.tensor_map(rows, _SLAB_ROWS),
        device.tensor_map(first, _TILE_ROWS),
        device.tensor_map(second, _TILE_ROWS),
        device.tensor_map(out, _SLAB_ROWS) if out_aligned else b"",
        *view(x[1]),
        *view(halves.gate[1]),
        *view(halves.up[1]),
        *view(out, in_bytes=True),
        *view(out_scales),
        *view(None if row_weights is None else row_weights.unsqueeze(-1)),
        counts.data_ptr(),
        len(counts),
        rows.shape[-2],
        rows.dim() == 3,
        out.shape[-1],
        blocks(rows.shape[-1]),
        halves.up_offset,
        out_aligned,
        few_tiles,
    )
    device.launch(program, "grouped_gemm", params, ctas, _THREADS, _SHARED_BYTES)


def grouped_gemm(x: Quantized, weights: Quantized, counts: Tensor, out: Tensor, batch_invariant: bool = False) -> None:
    dense = out if out.stride(-1) == 1 else out.contiguous()
    _launch("gemm", x, GateUp(weights, weights), counts, dense)
    if dense is not out:
        out.copy_(dense)


def grouped_swiglu(
    x: Quantized,
    weights: GateUp,
    counts: Tensor,
    row_weights: Tensor | None,
    out: Quantized,
    batch_invariant: bool = False,
) -> None:
    _launch("swiglu_straddling" if weights.up_offset else "swiglu", x, weights, counts, *out, row_weights)
