"""The arguments of the kernels in cuda/elementwise."""

from moe_kernels.jit.arguments import (
    ByteView,
    Column,
    DType,
    Float,
    Int,
    Pointer,
    Struct,
    View,
)


class ExpertRows(Struct):
    rows: ByteView
    bias: ByteView
    row_weights: Column
    counts: Pointer
    experts: Int
    capacity: Int
    masked: Int
    columns: Int


class ActivateParams(Struct):
    input: ExpertRows
    out: ByteView
    out_scales: View
    alpha: Float
    limit: Float
    shift: Float


class WgradOperand(Struct):
    values: Pointer
    scales: Pointer
    columns: Int
    factor: Float


class FindKBlocksParams(Struct):
    counts: Pointer
    table: Pointer
    sizes: Pointer
    experts: Int
    capacity: Int
    masked: Int
    k_blocks: Int


class TransposeRowsParams(Struct):
    x: ByteView
    x_scales: View
    row_to_token: Pointer
    table: Pointer
    out: WgradOperand
    k_blocks: Int
    band: Int


class TransposeBlocksParams(Struct):
    x: ByteView
    x_scales: View
    out: ByteView
    out_scales: View
    rows: Int
    columns: Int
    x_type: DType


class SwigluGradientParams(Struct):
    gradient: View
    saved: ByteView
    saved_scales: View
    grad_row_weights: View
    rows: ByteView
    row_scales: View
    columns: WgradOperand
    activations: WgradOperand
    row_weights: Pointer
    table: Pointer
    intermediate: Int


class SumSlotsParams(Struct):
    parts: Pointer
    slot_to_row: Pointer
    out: Pointer
    slots: Int
    blocks: Int
    rows: Int
