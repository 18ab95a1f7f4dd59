"""The bookkeeping of the transports that send messages by all-to-all.

A message's addresses are int16 or int32 [messages, S], with any strides. Headers are int64 [ranks, 3 or more]: the
first word is a tag, and the third may be a status.
"""

import torch
from torch import Tensor

from moe_kernels.peer_layout import BROKEN_REPORT, LEAST_FATAL_STATUS, NODE_BITS
from moe_kernels.records import Relayed
from moe_kernels.reference.routing import look_up


def _tags_differ(headers: Tensor) -> Tensor:
    return (headers[:, 0] != headers[0, 0]).any()


def pad_messages(
    addresses: Tensor,
    table: Tensor,
    outbox: Tensor,
    positions: Tensor,
    slot_positions: Tensor | None = None,
    stamp: tuple[Tensor, int] | None = None,
) -> None:
    """Gives each token a message for each of its destinations, which have equal shares of the outbox.

    Args:
        table: The destination of each address.
        outbox: The messages' addresses. Those of the unused ones become -1.
        positions: int32 [T, destinations]: gets each message's place, or -1.
        slot_positions: int32 [T, S]: gets `S * position + slot`, or -1.
        stamp: An int64 for each destination, and the tag that all of them get.
    """
    owners, (slots, count) = torch.empty_like(addresses), (addresses.shape[1], positions.shape[1])
    look_up(addresses, table, owners)
    destinations, capacity = torch.arange(count, device=table.device), len(outbox) // count
    goes = (owners[:, :, None] == destinations).any(1)
    positions.copy_((goes.cumsum(0) - 1 + capacity * destinations).where(goes, -1))
    is_unused = torch.arange(capacity, device=table.device) >= goes.sum(0)[:, None]
    outbox.masked_fill_(is_unused.view(-1, 1), -1)
    if slot_positions is not None:
        rows = slots * positions.gather(1, owners.clamp(min=0).long()) + torch.arange(slots, device=table.device)
        slot_positions.copy_(rows.where(owners >= 0, -1))
    if stamp:
        stamp[0].fill_(stamp[1])


def read_addresses(inbox: Tensor, table: Tensor, out: Tensor, fault: Tensor | None) -> None:
    """`look_up`, for messages' addresses."""
    look_up(inbox, table, out, fault)


def route_relayed(
    routing: tuple[Tensor, Tensor],
    scales: Tensor,
    headers: Tensor | None,
    table: Tensor,
    experts_per_rank: int,
    out: Relayed,
    report: tuple[Tensor, int],
) -> None:
    """Finds where a relay's messages go within its node. If the headers' tags differ, their scales become NaN.

    `routing` is the messages' addresses and weights, and `table` has each address within the node, or -1.
    `report` is an int64 and the number that it gets.
    """
    look_up(routing[0], table, out.addresses)
    out.weights.copy_(routing[1])
    ranks, messages = (torch.arange(count, device=table.device) for count in out.sent.shape)
    goes = (out.addresses.div(experts_per_rank, rounding_mode="floor") == ranks[:, None, None]).any(2)
    out.sent.copy_(messages.where(goes, -1))
    report[0].fill_(report[1])
    if headers is not None:
        scales.masked_fill_(_tags_differ(headers), torch.nan)


def write_headers(out: Tensor, tag: int, status: tuple[Tensor, Tensor, int] | None = None) -> None:
    """`status` is a node's report, an int32 that is not 0 if one of its barriers has failed, and its number."""
    out[:, 0] = tag
    if status:
        report, missing, node = status
        out[:, 2] = report.masked_fill(missing != 0, BROKEN_REPORT) << NODE_BITS | node


def judge_replies(headers: Tensor, replies: Tensor, reply_rows: Tensor, fault: Tensor | None) -> None:
    """A sum that lacks a reply must not pass for a result, so every token then gets a row of NaN as its first.

    That is the last of the BF16 `replies`. If the worst status has a report, it is written to `fault`.
    """
    worst = headers[:, 2].max()
    if fault is not None and worst >> NODE_BITS > 0:
        fault.copy_(worst)
    if worst >= LEAST_FATAL_STATUS or _tags_differ(headers):
        reply_rows[:, 0], replies[-1] = len(replies) - 1, torch.nan
