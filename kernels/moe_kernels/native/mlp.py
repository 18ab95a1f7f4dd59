"""Launches cuda/sm90/mlp/fused_mlp.cu, or for many rows grouped_gemm.cu twice."""

from torch import Tensor

from moe_kernels import tiles
from moe_kernels.formats import BLOCK, GateUp, Quantized, has_aligned_rows, with_aligned_rows
from moe_kernels.jit.launch import loaded
from moe_kernels.jit.params.sm90 import ClearParams, MlpGemm, MlpParams, Rows
from moe_kernels.native.gemm import grouped_gemm, grouped_swiglu
from moe_kernels.records import PermutedRows

_THREADS, _SHARED_BYTES = 320, 168 * 1024


def _pack_gemm(
    x: Quantized,
    halves: tuple[Quantized, Quantized],
    out: Tensor,
    reads_ahead: bool,
    out_scales: Tensor | None = None,
    row_weights: Tensor | None = None,
    row_to_token: Tensor | None = None,
) -> MlpGemm:
    """With `out_scales` it is the first GEMM, whose halves are gate and up."""
    device, columns, rows = loaded(out.get_device()), out.shape[-1], x[0]
    (first, first_scales), (second, second_scales) = halves
    return MlpGemm(
        w_map=(device.tensor_map(first, BLOCK, 0, reads_ahead), device.tensor_map(second, BLOCK, 0, reads_ahead)),
        x=Rows(data=rows, row_to_token=row_to_token, pitch=rows.stride(-2)),
        x_group_stride=rows.stride(0) if rows.dim() == 3 else 0,
        x_scales=x[1],
        w_scales=(first_scales, second_scales),
        out=out,
        out_scales=out_scales,
        row_weights=row_weights,
        columns=columns,
        k_blocks=rows.shape[-1] // BLOCK,
        column_tiles=-(-columns // (2 * BLOCK if out_scales is None else BLOCK)),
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
    values, scales = activations
    first = _pack_gemm(rows, (gate, up), values, reads_ahead, scales, permuted.row_weights, permuted.row_to_token)
    params = MlpParams(
        gemms=(first, _pack_gemm(activations, (down, down), out, reads_ahead)),
        counts=counts,
        progress=permuted.progress,
        experts=experts,
        masked=masked,
        capacity=capacity,
        first_tiles=tiles.first_gemm_tiles(mean, experts, intermediate),
    )
    device = loaded(out.get_device())
    if not permuted.cleared:
        device.launch("mlp", "clear", ClearParams(progress=permuted.progress), 1, 256)
    device.launch("mlp", "mlp", params, device.sm_count, _THREADS, _SHARED_BYTES)
