"""The arguments of the kernels in cuda/comm/messages.cu."""

from moe_kernels.jit.arguments import ByteView, Int, Long, Pointer, Struct, View


class MessageAddresses(Struct):
    at: ByteView
    messages: Int
    slots: Int
    bytes: Int


class RankHeaders(Struct):
    at: View
    ranks: Int


class PadParams(Struct):
    outbox: MessageAddresses
    addresses: Pointer
    table: Pointer
    positions: Pointer
    slot_positions: Pointer
    tags: Pointer
    tag_stride: Long
    tag: Long
    tokens: Int
    capacity: Int


class ReadParams(Struct):
    inbox: MessageAddresses
    table: Pointer
    out: Pointer
    fault: Pointer
    limit: Int


class RelayParams(Struct):
    read: ReadParams
    headers: RankHeaders
    weights: View
    scales: View
    out_weights: Pointer
    sent: Pointer
    report: Pointer
    first_report: Long
    neighbours: Int
    experts_per_rank: Int
    blocks: Int


class HeaderParams(Struct):
    out: RankHeaders
    report: Pointer
    missing: Pointer
    tag: Long
    node: Int


class JudgeParams(Struct):
    headers: RankHeaders
    replies: View
    reply_rows: View
    fault: Pointer
    tokens: Int
    columns: Int
    last: Int
