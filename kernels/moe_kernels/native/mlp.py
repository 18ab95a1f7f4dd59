"""Launches cuda/sm90/mlp/fused_mlp.cu, or for many rows grouped_gemm.cu twice."""

from torch import Tensor

from moe_kernels import tiles
from moe_kernels.formats import BLOCK, Down, GateUp, Quantized, blocks, has_aligned_rows, with_aligned_rows
from moe_kernels.jit import programs
from moe_kernels.jit.launch import SHARED_BYTES, loaded
from moe_kernels.jit.params.sm90 import ClearParams, MlpGemm, MlpParams, Rows
from moe_kernels.native.gemm import first_gemm, relayed_gemms, second_gemm
from moe_kernels.native.terms import Terms, gate_of
from moe_kernels.native.weight_maps import WeightMaps
from moe_kernels.records import PermutedRows

_THREADS, _SHARED_BYTES = 320, 168 * 1024
_PACKED_THREADS = 384


class _Gemm:
    """One of the two. It keeps alive what its struct points to."""

    def __init__(self, x: Quantized, weights: GateUp | Down, row_to_token: Tensor | None = None) -> None:
        halves, up_offset = weights[:2] if isinstance(weights, GateUp) else ((weights.weight,), 0)
        self._x, self._row_to_token, self._up_offset = (with_aligned_rows(x[0]), x[1]), row_to_token, up_offset
        self.maps, self._terms, self._halves = WeightMaps(halves, streamed=True), Terms(weights), len(halves)
        self.column_tiles = tiles.column_tiles(halves[0].shape[1], len(halves))

    def pack(self, out: Tensor, out_scales: Tensor | None, row_weights: Tensor | None, mean: float) -> MlpGemm:
        (rows, scales), maps = self._x, self.maps
        reads_ahead = tiles.fused_reads_ahead(mean, maps.pitch, maps.is_packed)
        return MlpGemm(
            w_map=(maps.values(0, BLOCK, reads_ahead), maps.values(self._halves - 1, BLOCK, reads_ahead)),
            group_maps=maps.groups,
            x=Rows(data=rows, row_to_token=self._row_to_token, pitch=rows.stride(-2), depth=rows.shape[-1]),
            x_group_stride=rows.stride(0) if rows.dim() == 3 else 0,
            x_scales=scales,
            w_scales=maps.scales,
            out=out,
            out_scales=out_scales,
            row_weights=row_weights,
            columns=out.shape[-1],
            k_blocks=blocks(rows.shape[-1]),
            column_tiles=self.column_tiles,
            up_offset=self._up_offset,
            weights_read_once=not tiles.shares_lines(maps.pitch),
            terms=self._terms.packed,
        )


def gathers(rows: int, experts: int, expected_rows: int | None, hidden: int, intermediate: int, halves: int) -> bool:
    return tiles.gathers(tiles.mean_rows(rows, experts, expected_rows), hidden, intermediate, halves)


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
        relays = tiles.relays(mean, experts, intermediate, down.weight.format, down.bias is not None)
        if relays and writable and permuted.cleared:
            return relayed_gemms(permuted, weights, activations, out, mean)
        first_gemm(permuted.rows, gate_up, counts, row_weights, activations, row_to_token=permuted.row_to_token)
        second_gemm(activations, down, counts, row_weights, out)
        return
    first, second = _Gemm(permuted.rows, gate_up, permuted.row_to_token), _Gemm(activations, down)
    params = MlpParams(
        gemms=(first.pack(*activations, row_weights, mean), second.pack(out, None, row_weights, mean)),
        counts=counts,
        progress=permuted.progress,
        experts=experts,
        masked=masked,
        capacity=capacity,
        first_tiles=tiles.row_tiles(mean, experts) * first.column_tiles,
        gate=gate_of(gate_up.activation),
    )
    device, program = loaded(out.get_device()), programs.both_gemms(gate_up.kind)
    if not permuted.cleared:
        device.launch(program, "clear", ClearParams(progress=permuted.progress), 1, 256)
    threads, shared_bytes = (_PACKED_THREADS, SHARED_BYTES) if first.maps.is_packed else (_THREADS, _SHARED_BYTES)
    device.launch(program, "mlp", params, device.sm_count, threads, shared_bytes)
