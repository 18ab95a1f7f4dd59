"""The arguments of the kernels in cuda/permute."""

from typing import Annotated

import torch
from torch import Tensor

from moe_kernels.jit.arguments import (
    BYTE_COLUMN,
    BYTE_VIEW,
    DTYPE,
    ByteView,
    DType,
    Float,
    Int,
    Long,
    Pointer,
    Struct,
    View,
)

# Of a token's routed slots, and of its shared ones.
SlotWeights = Annotated[tuple[Tensor | None, Tensor | None], (BYTE_VIEW, BYTE_COLUMN)]
SlotWeightTypes = Annotated[tuple[torch.dtype | None, torch.dtype | None], (DTYPE, DTYPE)]


class Ids(Struct):
    data: Pointer
    fault: Pointer
    size: Int
    limit: Int
    are_64_bit: Int
    tokens: Int
    slots: Int
    shared: Int


class RowRecords(Struct):
    weights: View
    places: Pointer
    row_weights: Pointer
    row_to_token: Pointer


class SortParams(Struct):
    ids: Ids
    records: RowRecords
    slot_to_row: Pointer
    counts: Pointer
    load: Pointer
    progress: Pointer


class SortManyParams(Struct):
    ids: Ids
    chunk_counts: Pointer
    slot_to_row: Pointer
    counts: Pointer
    load: Pointer
    progress: Pointer


class LookUpParams(Struct):
    ids: Ids
    table: Pointer
    out: Pointer


class TickParams(Struct):
    counter: Pointer
    host_copy: Pointer


class Scatter(Struct):
    x: ByteView
    x_scales: View
    weights: SlotWeights
    out: ByteView
    out_scales: View
    row_weights: Pointer
    row_to_token: Pointer
    rows: Int
    columns: Int
    slots: Int
    routed_slots: Int
    x_type: DType
    weights_types: SlotWeightTypes


class QuantizeScatterParams(Struct):
    scatter: Scatter
    slot_to_row: Pointer
    counts: Pointer
    capacity: Int


class PermuteParams(Struct):
    ids: Ids
    scatter: Scatter
    slot_to_row: Pointer
    counts: Pointer
    load: Pointer
    progress: Pointer
    sorting_ctas: Int


class QuantizeBlocksParams(Struct):
    x: ByteView
    out: ByteView
    out_scales: View
    rows: Int
    columns: Int
    x_type: DType


class CombineParams(Struct):
    y: ByteView
    out: ByteView
    slot_to_row: Pointer
    rows: Int
    columns: Int
    slots: Int
    out_type: DType


class FindRunsParams(Struct):
    out: ByteView
    layout: Pointer
    counts: Pointer
    starts: Pointer
    owners: Pointer
    rows: Int
    step: Int
    experts: Int
    by_ends: Int
    row_bytes: Int
    clear_empty_steps: Int


class SelectParams(Struct):
    logits: Pointer
    bias: Pointer
    padding: Pointer
    ids: Pointer
    weights: Pointer
    tokens: Long
    token_stride: Long
    expert_stride: Long
    bias_stride: Long
    logits_type: DType
    bias_type: DType
    weights_type: DType
    id_words: Int
    top_k: Int
    groups: Int
    top_groups: Int
    group_size: Int
    lane_bits: Int
    sigmoid: Int
    sqrt_softplus: Int
    renormalize: Int
    scale: Float
