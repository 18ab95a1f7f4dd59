"""Launches cuda/gemm.cu."""

import struct

from torch import Tensor

from moe_kernels import tiles
from moe_kernels.formats import GateUp, Quantized, blocks, contiguous, has_aligned_ends, with_aligned_rows
from moe_kernels.jit.launch import SHARED_BYTES, VIEW, loaded, pointer, view
from moe_kernels.records import Runs

ROWS = "2QI4x"  # the struct format of Rows in gather.cuh
_PARAMS = struct.Struct("128s" * 2 + "512s128s" + VIEW * 6 + "3Q12i5f4x" + ROWS + VIEW * 2 + "8x")
_THREADS = 384
_TILE_ROWS, _SLAB_ROWS = 128, 16


def _launch(
    program: str,
    x: Quantized,
    halves: GateUp,
    counts: Tensor | Runs | None,
    out: Tensor,
    out_scales: Tensor | None = None,
    row_weights: Tensor | None = None,
    max_sms: int | None = None,
    row_to_token: Tensor | None = None,
    saved: Quantized | tuple[None, None] = (None, None),
) -> None:
    sizes, starts, owners = counts if isinstance(counts, Runs) else (counts, None, None)
    runs = 1 if sizes is None else sizes.shape[0]
    if not out.numel() or not runs:
        return
    device = loaded(out.get_device())
    rows, first = with_aligned_rows(x[0]), with_aligned_rows(halves.gate[0])
    k_blocks = blocks(rows.shape[-1])
    if out_scales is None:
        weight_maps = [device.tensor_map(first, w // 2, 0, tiles.reads_ahead(k_blocks, w)) for w in tiles.WIDTHS]
    else:
        second = with_aligned_rows(halves.up[0])
        weight_maps = [device.tensor_map(half, _TILE_ROWS, 0, tiles.reads_ahead(k_blocks)) for half in (first, second)]
    out_aligned = has_aligned_ends(out)
    ctas = device.sms(max_sms) // 2 * 2
    params = _PARAMS.pack(
        device.tensor_map(rows, _TILE_ROWS),
        device.tensor_map(rows, _SLAB_ROWS),
        b"".join(weight_maps),
        device.tensor_map(out, _SLAB_ROWS) if out_aligned else b"",
        *view(x[1]),
        *view(halves.gate[1]),
        *view(halves.up[1]),
        *view(out, in_bytes=True),
        *view(out_scales),
        *view(None if row_weights is None else row_weights.unsqueeze(-1)),
        *map(pointer, (sizes, starts, owners)),
        runs,
        out.shape[-2],
        rows.dim() == 3,
        out.shape[-1],
        k_blocks,
        halves.up_offset,
        out_aligned,
        tiles.rows_read_once(k_blocks),
        *(-(-out.shape[-1] // width) for width in tiles.WIDTHS),
        *tiles.tile_costs(k_blocks),
        pointer(rows),
        pointer(row_to_token),
        0 if row_to_token is None else rows.stride(0),
        *view(saved[0]),
        *view(saved[1]),
    )
    device.launch(program, "grouped_gemm", params, ctas, _THREADS, SHARED_BYTES)


def grouped_gemm(
    x: Quantized,
    weights: Quantized,
    counts: Tensor | Runs | None,
    out: Tensor,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> None:
    dense = out if out.stride(-1) == 1 else contiguous(out)
    _launch("gemm", x, GateUp(weights, weights), counts, dense, max_sms=max_sms)
    if dense is not out:
        out.copy_(dense)


def grouped_swiglu(
    x: Quantized,
    weights: GateUp,
    counts: Tensor,
    row_weights: Tensor | None,
    out: Quantized,
    batch_invariant: bool = False,
    row_to_token: Tensor | None = None,
    saved: Quantized | None = None,
) -> None:
    program = "swiglu_straddling" if weights.up_offset else "swiglu" if row_to_token is None else "swiglu_gathering"
    program = program if saved is None else f"{program}_keeping"
    _launch(program, x, weights, counts, *out, row_weights, row_to_token=row_to_token, saved=saved or (None, None))
