"""Launches cuda/sm90/mlp/fused_mlp.cu, or for many rows grouped_gemm.cu twice."""

from torch import Tensor

from moe_kernels import tiles
from moe_kernels.formats import BLOCK, Quantized, blocks, has_aligned_rows, with_aligned_rows
from moe_kernels.jit import programs
from moe_kernels.jit.launch import loaded
from moe_kernels.jit.params.sm90 import ClearParams, MlpGemm, MlpParams, Rows
from moe_kernels.native.gemm import first_gemm, second_gemm
from moe_kernels.native.terms import Terms, gate_of
from moe_kernels.projections import Down, GateUp
from moe_kernels.records import PermutedRows

_THREADS, _SHARED_BYTES = 320, 168 * 1024


def _pack_gemm(
    x: Quantized,
    halves: list[Quantized],
    terms: Terms,
    out: Tensor,
    row_weights: Tensor | None,
    reads_ahead: bool,
    out_scales: Tensor | None = None,
    row_to_token: Tensor | None = None,
    up_offset: int = 0,
) -> MlpGemm:
    """`halves` are gate and up, or one weight, of which a tile then takes twice as many rows."""
    device, columns, rows = loaded(out.get_device()), out.shape[-1], x[0]
    (first, first_scales), (second, second_scales) = halves[0], halves[-1]
    return MlpGemm(
        w_map=(device.tensor_map(first, BLOCK, 0, reads_ahead), device.tensor_map(second, BLOCK, 0, reads_ahead)),
        x=Rows(data=rows, row_to_token=row_to_token, pitch=rows.stride(-2), depth=rows.shape[-1]),
        x_group_stride=rows.stride(0) if rows.dim() == 3 else 0,
        x_scales=x[1],
        w_scales=(first_scales, second_scales),
        out=out,
        out_scales=out_scales,
        row_weights=row_weights,
        columns=columns,
        k_blocks=blocks(rows.shape[-1]),
        column_tiles=tiles.column_tiles(columns, len(halves)),
        up_offset=up_offset,
        terms=terms.packed,
    )


def gathers(rows: int, experts: int, expected_rows: int | None, hidden: int, intermediate: int) -> bool:
    return tiles.gathers(tiles.mean_rows(rows, experts, expected_rows), hidden, intermediate)


def both_gemms(
    permuted: PermutedRows,
    weights: tuple[GateUp, Down],
    activations: Quantized,
    out: Tensor,
    batch_invariant: bool = False,
) -> None:
    (gate_up, down), counts, row_weights = weights, permuted.counts, permuted.row_weights
    experts, hidden, intermediate = down.weight.shape
    capacity, masked = out.shape[-2], out.dim() == 3
    mean = tiles.mean_rows(capacity * experts if masked else capacity, experts, permuted.expected_rows)
    writable = out.numel() and has_aligned_rows(out) and not permuted.in_place
    if not (writable and tiles.fuses(mean, capacity, experts, hidden, intermediate)):
        first_gemm(permuted.rows, gate_up, counts, row_weights, activations, row_to_token=permuted.row_to_token)
        second_gemm(activations, down, counts, row_weights, out)
        return
    rows, *halves, last = ((with_aligned_rows(x[0]), x[1]) for x in (permuted.rows, *gate_up.halves, down.weight))
    (values, scales), terms, ahead = activations, (Terms(gate_up), Terms(down)), tiles.fused_reads_ahead(mean)
    first = _pack_gemm(
        rows, halves, terms[0], values, row_weights, ahead, scales, permuted.row_to_token, gate_up.up_offset
    )
    params = MlpParams(
        gemms=(first, _pack_gemm(activations, [last], terms[1], out, row_weights, ahead)),
        counts=counts,
        progress=permuted.progress,
        experts=experts,
        masked=masked,
        capacity=capacity,
        first_tiles=tiles.row_tiles(mean, experts) * tiles.column_tiles(intermediate, len(halves)),
        gate=gate_of(gate_up.activation),
    )
    device, program = loaded(out.get_device()), programs.both_gemms(gate_up.kind)
    if not permuted.cleared:
        device.launch(program, "clear", ClearParams(progress=permuted.progress), 1, 256)
    device.launch(program, "mlp", params, device.sm_count, _THREADS, _SHARED_BYTES)
