"""Launches the kernels of cuda/elementwise."""

from collections.abc import Sequence

from torch import Tensor

from moe_kernels.activations import Activation
from moe_kernels.formats import BLOCK, Quantized, blocks, with_aligned_rows
from moe_kernels.jit import programs
from moe_kernels.jit.launch import loaded
from moe_kernels.jit.params.elementwise import (
    ActivationGradientParams,
    BiasGradientParams,
    FindChangesParams,
    FindKBlocksParams,
    Sample,
    SumKBlocksParams,
    SumSlotsParams,
    TransposeBlocksParams,
    TransposeRowsParams,
    WgradOperand,
)
from moe_kernels.native.terms import gate_of
from moe_kernels.records import BAND, ActivationGradients, BiasGradients, KBlocks

_THREADS, _WARPS = 256, 8
_SQUARE_BYTES = BLOCK * BLOCK * 2


def _wgrad_operand(out: Quantized | None, columns: int, factor: float = 1.0) -> WgradOperand:
    values, scales = out or (None, None)
    return WgradOperand(values=values, scales=scales, columns=columns, factor=factor)


def find_k_blocks(counts: Tensor, capacity: int, masked: bool, out: KBlocks) -> None:
    most = out.table.shape[0]
    params = FindKBlocksParams(
        counts=counts,
        table=out.table,
        sizes=out.sizes,
        owners=out.owners,
        experts=counts.shape[0],
        capacity=capacity,
        masked=masked,
        k_blocks=most,
    )
    loaded(counts.get_device()).launch("transpose", "find_k_blocks", params, -(-most // _WARPS), _THREADS)


def _bands(
    x: Quantized, row_to_token: Tensor | None, k_blocks: KBlocks, out: Quantized | None, factor: float
) -> tuple[TransposeRowsParams, int]:
    """With the number of CTAs."""
    most, columns = k_blocks.table.shape[0], x[0].shape[1]
    params = TransposeRowsParams(
        x=x[0],
        x_scales=x[1],
        row_to_token=row_to_token,
        table=k_blocks.table,
        out=_wgrad_operand(out, columns, factor),
        k_blocks=most,
        band=BAND // BLOCK,
    )
    return params, most * -(-columns // BAND)


def transpose_rows(
    x: Quantized, row_to_token: Tensor | None, k_blocks: KBlocks, out: Quantized, factor: float = 1.0
) -> None:
    params, ctas = _bands(x, row_to_token, k_blocks, out, factor)
    loaded(x[0].get_device()).launch("transpose", "transpose_rows", params, ctas, _THREADS)


def transpose_blocks(x: Tensor | Quantized, out: Quantized, plain: Quantized | None = None) -> None:
    if ctas := out[1].numel():
        values, scales = (x, None) if isinstance(x, Tensor) else (with_aligned_rows(x[0]), x[1])
        (_, rows, columns), (plain_values, plain_scales) = values.shape, plain or (None, None)
        params = TransposeBlocksParams(
            x=values,
            x_scales=scales,
            out=out[0],
            out_scales=out[1],
            plain=plain_values,
            plain_scales=plain_scales,
            rows=rows,
            columns=columns,
            x_type=values.dtype,
        )
        loaded(values.get_device()).launch("transpose", "transpose_blocks", params, ctas, _THREADS)


def activation_gradient(
    gradient: Tensor,
    saved: Quantized,
    row_weights: Tensor,
    k_blocks: KBlocks,
    activation: Activation,
    intermediate: int,
    out: ActivationGradients,
) -> None:
    rows, row_scales = out.rows or (None, None)
    params = ActivationGradientParams(
        gradient=gradient,
        saved=saved[0],
        saved_scales=saved[1],
        grad_row_weights=out.row_weights,
        rows=rows,
        row_scales=row_scales,
        columns=_wgrad_operand(out.columns, activation.halves * intermediate),
        activations=_wgrad_operand(out.activations, intermediate),
        sums=out.sums,
        row_weights=row_weights,
        table=k_blocks.table,
        intermediate=intermediate,
        gate=gate_of(activation),
    )
    ctas = k_blocks.table.shape[0] * blocks(intermediate)
    program, shared_bytes = programs.activation_gradient(activation), (activation.halves + 1) * _SQUARE_BYTES
    loaded(gradient.get_device()).launch(program, "activation_gradient", params, ctas, _THREADS, shared_bytes)


def bias_gradient(
    gradient: Quantized,
    row_to_token: Tensor | None,
    row_weights: Tensor,
    k_blocks: KBlocks,
    bias: Tensor,
    out: BiasGradients,
) -> None:
    rows, ctas = _bands(gradient, row_to_token, k_blocks, out.columns, out.factor)
    params = BiasGradientParams(
        gradient=rows,
        bias=bias,
        sums=out.sums,
        grad_row_weights=out.row_weights,
        row_weights=row_weights,
        owners=k_blocks.owners,
    )
    loaded(bias.get_device()).launch("bias_gradient", "bias_gradient", params, ctas, _THREADS)


def sum_k_blocks(sums: Tensor, k_blocks: KBlocks, out: Tensor, accumulate: bool, factor: float) -> None:
    experts, columns = out.shape
    params = SumKBlocksParams(
        sums=sums, out=out, sizes=k_blocks.sizes, columns=columns, accumulate=accumulate, factor=factor
    )
    ctas = experts * -(-columns // _THREADS)
    loaded(out.get_device()).launch("bias_gradient", "sum_k_blocks", params, ctas, _THREADS)


def sum_slots(parts: Tensor, slot_to_row: Tensor, out: Tensor) -> None:
    if slots := out.numel():
        params = SumSlotsParams(
            parts=parts, slot_to_row=slot_to_row, out=out, slots=slots, blocks=parts.shape[0], rows=parts.shape[1]
        )
        loaded(out.get_device()).launch("slot_sums", "sum_slots", params, -(-slots // _THREADS), _THREADS)


def find_changes(values: Sequence[Tensor], kept: Sequence[Tensor], changed: Tensor) -> None:
    first, second = (
        Sample(values=now, kept=before, columns=now.shape[1], itemsize=now.itemsize)
        for now, before in zip(values, kept, strict=True)
    )
    if rows := len(values[0]):
        params = FindChangesParams(samples=(first, second), changed=changed)
        loaded(values[0].get_device()).launch("changes", "find_changes", params, rows, BLOCK)
