"""The arguments of the kernels in cuda/sm90."""

from collections.abc import Sequence
from typing import Annotated

from torch import Tensor

from moe_kernels.jit.arguments import (
    FLOAT,
    INT,
    POINTER,
    TENSOR_MAP,
    UINT,
    VIEW,
    ByteView,
    Column,
    DType,
    Float,
    Int,
    Long,
    Pointer,
    Struct,
    TensorMap,
    UInt,
    View,
)
from moe_kernels.jit.params.permute import Ids, SlotWeights, SlotWeightTypes
from moe_kernels.tiles import WIDTHS

TwoMaps = Annotated[tuple[bytes, bytes], (TENSOR_MAP, TENSOR_MAP)]
TwoViews = Annotated[tuple[Tensor | None, Tensor | None], (VIEW, VIEW)]


class Rows(Struct):
    data: Pointer
    row_to_token: Pointer
    pitch: UInt
    depth: Int


class Staging(Struct):
    rows: Pointer
    arrived: Pointer
    pitch: UInt
    batch: UInt
    span_bits: UInt
    first_row: UInt
    ahead: UInt


class Relay(Struct):
    progress: Pointer
    column_tiles: UInt


class Feed(Struct):
    finished: Pointer
    ctas: UInt


class Gate(Struct):
    alpha: Float
    limit: Float
    shift: Float


class ColumnTerms(Struct):
    scales: View
    bias: View


class GroupMaps(Struct):
    scales: TensorMap
    zeros: TensorMap


TwoGroupMaps = Annotated[tuple[GroupMaps, GroupMaps], (GroupMaps, GroupMaps)]
TwoTerms = Annotated[tuple[ColumnTerms, ColumnTerms], (ColumnTerms, ColumnTerms)]


class GemmParams(Struct):
    x_map: TensorMap
    x_slab_map: TensorMap
    w_map: Annotated[Sequence[bytes], (TENSOR_MAP,) * len(WIDTHS)]
    out_map: TensorMap
    group_maps: TwoGroupMaps
    x_scales: View
    w_scales: TwoViews
    out: ByteView
    out_scales: View
    row_weights: Column
    counts: Pointer
    starts: Pointer
    owners: Pointer
    runs: Int
    capacity: Int
    masked: Int
    columns: Int
    k_blocks: Int
    up_offset: Int
    out_aligned: Int
    rows_read_once: Int
    column_tiles: Annotated[Sequence[int], (UINT,) * len(WIDTHS)]
    tile_costs: Annotated[Sequence[float], (FLOAT,) * len(WIDTHS)]
    short_tile_cost: Float
    x: Rows
    staging: Staging
    relay: Relay
    saved: ByteView
    saved_scales: View
    terms: TwoTerms
    gate: Gate
    feed: Feed


class FeederParams(Struct):
    map: TensorMap
    out: ByteView
    out_scales: View
    feed: Feed
    counts: Pointer
    experts: Int
    rows: Int
    staying: Int
    left: Int
    down: UInt
    across: UInt


class SkinnyParams(Struct):
    x_map: TensorMap
    w_map: TensorMap
    x_scales: View
    w_scales: View
    out: ByteView
    rows: Int
    columns: Int
    k_blocks: Int
    out_aligned: Int
    tile_rows: Int
    width: Int
    row_tiles: Int
    tiles: Int
    stages: Int


class MlpGemm(Struct):
    w_map: TwoMaps
    group_maps: TwoGroupMaps
    x: Rows
    x_group_stride: Long
    x_scales: View
    w_scales: TwoViews
    out: ByteView
    out_scales: View
    row_weights: Column
    columns: Int
    k_blocks: Int
    column_tiles: Int
    up_offset: Int
    weights_read_once: Int
    terms: TwoTerms


class MlpParams(Struct):
    gemms: Annotated[tuple[MlpGemm, MlpGemm], (MlpGemm, MlpGemm)]
    counts: Pointer
    progress: Pointer
    experts: Int
    masked: Int
    capacity: Int
    first_tiles: UInt
    gate: Gate


class ClearParams(Struct):
    progress: Pointer


class SlotGemm(Struct):
    columns: Int
    depth: Int
    parts: Int
    strips: Int
    stages: Int
    up_offset: Int
    weights_read_once: Int
    w_scales: TwoViews
    terms: TwoTerms
    w_map: TwoMaps
    group_maps: TwoGroupMaps


class ExpertMap(Struct):
    table: Pointer
    size: Int


class Tokens(Struct):
    x: ByteView
    x_scales: View
    weights: SlotWeights
    slots: Int
    routed_slots: Int
    x_type: DType
    weights_types: SlotWeightTypes


class SlotParams(Struct):
    ids: Ids
    expert_map: ExpertMap
    sums: Pointer
    rows: Pointer
    arrived: Pointer
    load: Pointer
    counters: Int
    out_type: DType
    gate: Gate
    out: ByteView
    tokens: Tokens
    gemm: SlotGemm


class WgradParams(Struct, scratch="group_maps"):
    maps: TwoMaps
    out_map: TensorMap
    ahead_map: TensorMap
    scales: TwoViews
    values: Annotated[tuple[Tensor, Tensor], (POINTER, POINTER)]
    sizes: Pointer
    depth: Long
    rows: Annotated[tuple[int, int], (INT, INT)]
    groups: Int
    k_blocks: Int
    flat: Int
    by_blocks: Int
    adds: Int
    width: Int


class MqaParams(Struct):
    q_map: TensorMap
    key_map: TensorMap
    scale_map: TensorMap
    weights: View
    starts: View
    ends: View
    block_table: View
    out: ByteView
    sequences: Int
    queries: Int
    keys: Int
    columns: Int
    staggered: Int
    relative: Int
    fill: Int
    bf16: Int
