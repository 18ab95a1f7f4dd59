"""The arguments of the kernels in cuda/elementwise."""

from typing import Annotated

from moe_kernels.jit.arguments import ByteView, DType, Float, Int, Pointer, Struct, View
from moe_kernels.jit.params.sm90 import Gate


class WgradOperand(Struct):
    values: Pointer
    scales: Pointer
    columns: Int
    factor: Float


class FindKBlocksParams(Struct):
    counts: Pointer
    table: Pointer
    sizes: Pointer
    owners: Pointer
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
    plain: ByteView
    plain_scales: View
    rows: Int
    columns: Int
    x_type: DType


class ActivationGradientParams(Struct):
    gradient: View
    saved: ByteView
    saved_scales: View
    grad_row_weights: View
    rows: ByteView
    row_scales: View
    columns: WgradOperand
    activations: WgradOperand
    sums: View
    row_weights: Pointer
    table: Pointer
    intermediate: Int
    gate: Gate


class BiasGradientParams(Struct):
    gradient: TransposeRowsParams
    bias: View
    sums: View
    grad_row_weights: View
    row_weights: Pointer
    owners: Pointer


class SumKBlocksParams(Struct):
    sums: View
    out: View
    sizes: Pointer
    columns: Int
    accumulate: Int
    factor: Float


class SumSlotsParams(Struct):
    parts: Pointer
    slot_to_row: Pointer
    out: Pointer
    slots: Int
    blocks: Int
    rows: Int


class Sample(Struct):
    values: ByteView
    kept: ByteView
    columns: Int
    itemsize: Int


class FindChangesParams(Struct):
    samples: Annotated[tuple[Sample, Sample], (Sample, Sample)]
    changed: Pointer
