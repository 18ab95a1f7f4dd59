"""Launches cuda/comm/messages.cu."""

from torch import Tensor

from moe_kernels.jit.launch import loaded
from moe_kernels.jit.params import messages
from moe_kernels.records import Relayed

_THREADS = 256


def _launch(kernel: str, params: bytes, on: Tensor, threads: int) -> None:
    loaded(on.get_device()).launch("messages", kernel, params, max(-(-threads // _THREADS), 1), _THREADS)


def _addresses(addresses: Tensor) -> messages.MessageAddresses:
    count, slots = addresses.shape
    return messages.MessageAddresses(at=addresses, messages=count, slots=slots, bytes=addresses.itemsize)


def _headers(headers: Tensor | None) -> messages.RankHeaders:
    return messages.RankHeaders(at=headers, ranks=0 if headers is None else len(headers))


def _reading(inbox: Tensor, table: Tensor, out: Tensor, fault: Tensor | None) -> messages.ReadParams:
    return messages.ReadParams(inbox=_addresses(inbox), table=table, out=out, fault=fault, limit=len(table))


def pad_messages(
    addresses: Tensor,
    table: Tensor,
    outbox: Tensor,
    positions: Tensor,
    slot_positions: Tensor | None = None,
    stamp: tuple[Tensor, int] | None = None,
) -> None:
    (tokens, destinations), (tags, tag) = positions.shape, stamp or (None, 0)
    params = messages.PadParams(
        outbox=_addresses(outbox),
        addresses=addresses,
        table=table,
        positions=positions,
        slot_positions=slot_positions,
        tags=tags,
        tag_stride=0 if tags is None else tags.stride(0),
        tag=tag,
        tokens=tokens,
        capacity=len(outbox) // destinations,
    )
    _launch("pad_messages", params, table, destinations * _THREADS)


def read_addresses(inbox: Tensor, table: Tensor, out: Tensor, fault: Tensor | None) -> None:
    _launch("read_addresses", _reading(inbox, table, out, fault), table, inbox.numel())


def route_relayed(
    routing: tuple[Tensor, Tensor],
    scales: Tensor,
    headers: Tensor | None,
    table: Tensor,
    experts_per_rank: int,
    out: Relayed,
    report: tuple[Tensor, int],
) -> None:
    params = messages.RelayParams(
        read=_reading(routing[0], table, out.addresses, None),
        headers=_headers(headers),
        weights=routing[1],
        scales=scales,
        out_weights=out.weights,
        sent=out.sent,
        report=report[0],
        first_report=report[1],
        neighbours=len(out.sent),
        experts_per_rank=experts_per_rank,
        blocks=scales.shape[1],
    )
    _launch("route_relayed", params, table, 32 * len(scales))


def write_headers(out: Tensor, tag: int, status: tuple[Tensor, Tensor, int] | None = None) -> None:
    report, missing, node = status or (None, None, 0)
    params = messages.HeaderParams(out=_headers(out), report=report, missing=missing, tag=tag, node=node)
    _launch("write_headers", params, out, 1)


def judge_replies(headers: Tensor, replies: Tensor, reply_rows: Tensor, fault: Tensor | None) -> None:
    params = messages.JudgeParams(
        headers=_headers(headers),
        replies=replies,
        reply_rows=reply_rows,
        fault=fault,
        tokens=len(reply_rows),
        columns=replies.shape[1],
        last=len(replies) - 1,
    )
    _launch("judge_replies", params, headers, len(reply_rows))
