"""Launches cuda/permute/rows.cu."""

from torch import Tensor

from moe_kernels.formats import Quantized, blocks
from moe_kernels.jit.launch import loaded
from moe_kernels.jit.params.permute import CombineParams, QuantizeBlocksParams, QuantizeScatterParams, Scatter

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
) -> Scatter:
    values, scales = (x, None) if isinstance(x, Tensor) else x
    routed, row_weights = weights or (None, None)
    rows, columns = values.shape
    return Scatter(
        x=values,
        x_scales=scales,
        weights=(routed, shared_weights),
        out=out[0],
        out_scales=out[1],
        row_weights=row_weights,
        row_to_token=row_to_token,
        rows=rows,
        columns=columns,
        slots=slots,
        routed_slots=0 if routed is None else routed.shape[1],
        x_type=values.dtype,
        weights_types=(
            None if routed is None else routed.dtype,
            None if shared_weights is None else shared_weights.dtype,
        ),
    )


def launch_scatter(
    x: Tensor | Quantized,
    out: Quantized,
    slot_to_row: Tensor | None,
    weights: tuple[Tensor, Tensor] | None,
    counts: Tensor | None,
    shared_weights: Tensor | None,
    row_to_token: Tensor | None,
) -> None:
    """`quantize_scatter`, with what `permute` adds: shared slots, and rows that only name their tokens."""
    rows, columns = (x if isinstance(x, Tensor) else x[0]).shape
    slots = 1 if slot_to_row is None else slot_to_row.shape[1]
    params = QuantizeScatterParams(
        scatter=pack_scatter(x, out, slots, weights, shared_weights, row_to_token),
        slot_to_row=slot_to_row,
        counts=counts,
        capacity=0 if counts is None else rows // max(len(counts), 1),
    )
    _launch("quantize_scatter", params, out[0], rows * blocks(columns) * 8)


def quantize_scatter(
    x: Tensor | Quantized,
    out: Quantized,
    slot_to_row: Tensor | None = None,
    weights: tuple[Tensor, Tensor] | None = None,
    counts: Tensor | None = None,
) -> None:
    launch_scatter(x, out, slot_to_row, weights, counts, None, None)


def quantize_blocks(x: Tensor, out: Quantized) -> None:
    rows, columns = x.shape[-2:]
    params = QuantizeBlocksParams(x=x, out=out[0], out_scales=out[1], rows=rows, columns=columns, x_type=x.dtype)
    _launch("quantize_blocks", params, x, out[1].numel() * _THREADS)


def combine_rows(y: Tensor, slot_to_row: Tensor, out: Tensor) -> None:
    tokens, columns = out.shape
    params = CombineParams(
        y=y,
        out=out,
        slot_to_row=slot_to_row,
        rows=tokens,
        columns=columns,
        slots=slot_to_row.shape[1],
        out_type=out.dtype,
    )
    _launch("combine_rows", params, out, tokens * -(-columns // 8))
