"""Launches cuda/mlp.cu, or for many rows cuda/gemm.cu twice."""

import struct

from torch import Tensor

from moe_kernels import tiles
from moe_kernels.formats import BLOCK, GateUp, Quantized, has_aligned_rows, with_aligned_rows
from moe_kernels.jit.launch import VIEW, loaded, pointer, view
from moe_kernels.native.gemm import ROWS, grouped_gemm, grouped_swiglu
from moe_kernels.records import PermutedRows

_GEMM = struct.Struct("128s" * 2 + ROWS + "q" + VIEW * 6 + "3i20x")
_PARAMS = struct.Struct(f"{_GEMM.size}s" * 2 + "2Q3iI32x")
_CLEAR = struct.Struct("Q")
_THREADS, _SHARED_BYTES = 320, 168 * 1024


def _pack_gemm(
    x: Quantized,
    halves: tuple[Quantized, Quantized],
    out: Tensor,
    reads_ahead: bool,
    gated: tuple[Tensor, PermutedRows] | None,
) -> bytes:
    """`gated` are the first GEMM's scales to write, and its rows' weights and sources."""
    device, columns = loaded(out.get_device()), out.shape[-1]
    out_scales, row_weights, row_to_token = (
        (gated[0], gated[1].row_weights, gated[1].row_to_token) if gated else (None,) * 3
    )
    return _GEMM.pack(
        *(device.tensor_map(values, BLOCK, 0, reads_ahead) for values, _ in halves),
        pointer(x[0]),
        pointer(row_to_token),
        x[0].stride(-2),
        view(x[0])[1],
        *view(x[1]),
        *view(halves[0][1]),
        *view(halves[1][1]),
        *view(out, in_bytes=True),
        *view(out_scales),
        *view(None if row_weights is None else row_weights.unsqueeze(-1)),
        columns,
        x[0].shape[-1] // BLOCK,
        -(-columns // (BLOCK if gated else 2 * BLOCK)),
    )


def gathers(rows: int, experts: int, expected_rows: int | None, hidden: int, intermediate: int) -> bool:
    return tiles.gathers(tiles.mean_rows(rows, experts, expected_rows), hidden, intermediate)


def swiglu_mlp(
    permuted: PermutedRows,
    weights: tuple[GateUp, Quantized],
    activations: Quantized,
    out: Tensor,
    batch_invariant: bool = False,
) -> None:
    (gate_up, down), counts = weights, permuted.counts
    experts, hidden, intermediate = down[0].shape
    capacity, masked = out.shape[-2], out.dim() == 3
    mean = tiles.mean_rows(capacity * experts if masked else capacity, experts, permuted.expected_rows)
    writable = out.numel() and has_aligned_rows(out) and not permuted.in_place
    if not (writable and tiles.fuses(mean, capacity, experts, hidden, intermediate)):
        grouped_swiglu(
            permuted.rows, gate_up, counts, permuted.row_weights, activations, row_to_token=permuted.row_to_token
        )
        grouped_gemm(activations, down, counts, out)
        return
    rows, gate, up, down = (
        (with_aligned_rows(values), scales) for values, scales in (permuted.rows, *gate_up[:2], down)
    )
    reads_ahead = tiles.fused_reads_ahead(mean)
    params = _PARAMS.pack(
        _pack_gemm(rows, (gate, up), activations[0], reads_ahead, (activations[1], permuted)),
        _pack_gemm(activations, (down, down), out, reads_ahead, None),
        pointer(counts),
        pointer(permuted.progress),
        experts,
        masked,
        capacity,
        tiles.first_gemm_tiles(mean, experts, intermediate),
    )
    device = loaded(out.get_device())
    if not permuted.cleared:
        device.launch("mlp", "clear", _CLEAR.pack(pointer(permuted.progress)), 1, 256)
    device.launch("mlp", "mlp", params, device.sm_count, _THREADS, _SHARED_BYTES)
