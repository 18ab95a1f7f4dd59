"""The arguments of the kernels in cuda/comm."""

from collections.abc import Sequence
from typing import Annotated

from torch import Tensor

from moe_kernels.jit.arguments import (
    POINTER,
    ByteView,
    DType,
    Int,
    Long,
    Pointer,
    Struct,
    View,
)
from moe_kernels.jit.params.permute import Ids, SlotWeights, SlotWeightTypes
from moe_kernels.peer_layout import MOST_RANKS


class AddressParams(Struct):
    ids: Ids
    weights: SlotWeights
    table: Pointer
    out: Pointer
    out_weights: Pointer
    slots: Int
    table_width: Int
    first_copy: Int
    weights_types: SlotWeightTypes


class PackParams(Struct):
    x: ByteView
    out: ByteView
    out_addresses: ByteView
    out_scales: View
    out_weights: View
    addresses: Pointer
    weights: Pointer
    slot_to_row: Pointer
    tokens: Int
    columns: Int
    slots: Int
    copies: Int
    pieces: Int
    address_bytes: Int
    x_type: DType


class PlaceParams(Struct):
    x: ByteView
    x_scales: View
    weights: View
    out: ByteView
    out_scales: View
    places: Pointer
    slot_to_row: Pointer
    row_weights: Pointer
    row_to_token: Pointer
    tokens: Int
    columns: Int
    slots: Int
    pieces: Int


class SumParams(Struct):
    y: ByteView
    out: ByteView
    slot_to_row: Pointer
    tags: Pointer
    mismatch: Pointer
    tag_stride: Long
    stamp: Long
    tokens: Int
    columns: Int
    slots: Int
    pieces: Int
    ranks: Int


class BufferLayout(Struct):
    memory: Annotated[Sequence[Tensor | None], (POINTER,) * MOST_RANKS]
    masks: Long
    indices: Long
    weights: Long
    scales: Long
    values: Long
    replies: Long
    slot_values: Long
    state: Pointer
    missing: Pointer
    rank: Int
    ranks: Int
    capacity: Int
    columns: Int
    slots: Int
    by_slot: Int


class SendParams(Struct):
    buffers: BufferLayout
    x: ByteView
    addresses: Pointer
    weights: Pointer
    reply_rows: Pointer
    tokens: Int
    experts_per_rank: Int
    listing_ctas: Int
    pieces: Int
    x_type: DType


class Arrivals(Struct):
    places: Pointer
    ids: Pointer
    weights: Pointer


class BarrierParams(Struct):
    buffers: BufferLayout
    arrivals: Arrivals
    timeout_ns: Long
    missing_on_host: Pointer
    report: Pointer
    mismatch: Pointer
    sequence: Pointer
    tag: Long
    reply_rows: Pointer
    phase: Int
    signals: Int
    waits: Int
    flags: Int
    tokens: Int
    most_tokens: Int
    most_rows: Int


class ListParams(Struct):
    buffers: BufferLayout
    out: Arrivals
    most_tokens: Int
    ctas_a_rank: Int


class ReplyParams(Struct):
    buffers: BufferLayout
    y: ByteView
    places: Pointer
    slot_to_row: Pointer
    slot_values: Pointer
    most_tokens: Int
    pieces: Int
