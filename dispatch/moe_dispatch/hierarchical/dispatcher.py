"""Dispatch and combine in two levels: an all-to-all between the nodes, and stores within each.

A token travels once to each node that holds any of its experts, to its relay there (`routes`). The relay stores it on
the node's ranks (`node`), sums their replies and sends one row back; for `batch_invariant`, one for each slot.

Rows cross only between a rank and its relays, but a header goes to every rank ahead of each phase. The first has the
tag and, if the host waits, all sizes of both levels, so that it waits only once. The second tells every rank what has
gone wrong within any node. A call that does not wait sends each relay a fixed number of messages.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_dispatch.collective.dispatcher import CollectiveDispatcher
from moe_dispatch.collective.message import Messages, Replies, address_type, message_bytes
from moe_dispatch.collective.sorting import Sorter
from moe_dispatch.communicator import PeerError
from moe_dispatch.ep_group import EPGroup
from moe_dispatch.hierarchical.node import NodeExchange, NodeLevel
from moe_dispatch.hierarchical.routes import Routes
from moe_dispatch.interface import Arrived, Dispatcher, Outgoing, Setup
from moe_dispatch.peer.report import error_of, report_of
from moe_dispatch.steps import Header, Says, StepCheck, Unanswered
from moe_dispatch.tags import Kind, kind_of, with_kind
from moe_kernels.backend import group_kernels_for
from moe_kernels.checks import Fault
from moe_kernels.launch_cache import steps_belong_to
from moe_kernels.peer_layout import BROKEN_REPORT, NODE_BITS, Flag

_HALF = 32  # bits. A header's word holds two sizes.


class _Sizes(NamedTuple):
    """Of an exchange. The lists have a number for each rank of the group."""

    sent: list[int]  # messages
    received: list[int]
    tokens: int  # the most that arrive at this rank's experts
    rows: int
    slots: tuple[list[int], list[int]] | None = None  # sent and received, if each gets a reply of its own

    @classmethod
    def of_memo(cls, memo: Sequence[int]) -> "_Sizes":
        ranks = len(memo) // 2 - 1
        return cls(list(memo[2 : 2 + ranks]), list(memo[2 + ranks :]), -1 - memo[0], memo[1])

    def memo(self) -> list[int]:
        """It starts with a negative number, unlike `collective`'s."""
        return [-1 - self.tokens, self.rows, *self.sent, *self.received]


@dataclass
class _Handle:
    outgoing: Outgoing
    sizes: _Sizes
    header: Header  # of the phase that is under way
    wait: Callable[[], None]
    inbox: Messages
    reply_rows: Tensor  # [T, any]: the replies that make up each token
    report: Tensor  # int64 [1]: what has gone wrong in the node
    node: Any = None  # the `NodeExchange`
    replies: Any = None
    ticket: object = field(default_factory=object)


class _Fallback(NamedTuple):
    handle: Any  # `collective`'s


class HierarchicalDispatcher(Dispatcher):
    _compares_tags = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._ep_group, device = EPGroup.of(setup.group, setup.timeout), setup.device
        self._communicator = communicator = self._ep_group.communicator
        self._routes = routes = Routes(self._ep_group.topology(device).nodes, communicator.rank)
        self._node = NodeLevel(setup, self._ep_group, routes)
        self._collective = CollectiveDispatcher(setup)  # for a call with gradients that the buffer cannot hold
        self._kernels, self._steps = group_kernels_for(device), StepCheck(self._ep_group, device)
        self._unanswered = self._ep_group.shared(Unanswered, Unanswered)
        self._format = setup.hidden, setup.slots, address_type(communicator.size * setup.experts_per_rank)
        self._sorter, self._status = Sorter(routes.relay_indices, setup.experts_per_rank, device), Fault(device)
        self._relays = torch.tensor(routes.relays, device=device)
        self._ranks = torch.arange(communicator.size, dtype=torch.int32, device=device)

    def waits(self, masked: bool) -> bool:
        return not (masked or self.setup.max_rows)

    def take_error(self) -> Exception | None:
        report, node = divmod(self._status.take(), 1 << NODE_BITS)
        if (failure := self._failure()) or not report:
            return failure
        ranks = self._routes.members[node]
        if report >= BROKEN_REPORT:
            return self._communicator.fail(f": a rank on the node of rank {ranks[0]} has missed a barrier there")
        return error_of(report, ranks, self.setup.max_rows)

    def start_dispatch(self, outgoing: Outgoing) -> _Handle | _Fallback:
        if failure := self._failure():
            raise failure
        setup, waits, memo, arena = self.setup, self.waits(outgoing.masked), outgoing.memo, outgoing._arena
        if memo is not None and memo[0] >= 0:
            return _Fallback(self._collective.start_dispatch(outgoing))
        steps_belong_to(self)
        if waits:
            relays = self._sorter.owners(outgoing.addresses, arena)
            positions, counts = self._sorter.tokens(relays, arena)
            reply_rows = positions
        if memo is not None:
            header, sizes = Header(self._steps, outgoing._tag, outgoing), _Sizes.of_memo(memo)
        elif waits:
            slot_positions, slot_counts = self._sorter.slots(relays, arena)
            header = self._header_with_sizes(outgoing, counts, slot_counts)
            if header.any_rank(Says.OVERSIZE):
                warnings.warn("a call with gradients exceeds max_tokens, so it goes over 'collective'", stacklevel=1)
                return _Fallback(self._collective.start_dispatch(outgoing))
            sizes, reply_rows = self._sizes_in(header), slot_positions if setup.batch_invariant else positions
        else:
            tag = with_kind(outgoing._tag, Kind.MASKED_CALL) if outgoing.masked else outgoing._tag
            header = Header(self._steps, tag, outgoing, overlapped=outgoing.overlapped, arena=arena)
            sizes = self._fixed_sizes(outgoing.masked)

        outbox, inbox = (
            Messages(outgoing.empty((sum(each), message_bytes(*self._format)), torch.uint8), *self._format)
            for each in (sizes.sent, sizes.received)
        )
        if not waits:
            by_slot = sizes.slots is not None
            positions, reply_rows = self._sorter.padded(outgoing.addresses, outbox.addresses, by_slot, arena)
        routing = outgoing.addresses, outgoing.weights
        self._kernels.pack_messages(outgoing.x, routing, positions, outbox.rows, (outbox.addresses, outbox.weights))
        report = outgoing.empty((1, 1), torch.int64)[0]
        wait = self._communicator.start(inbox.buffer, outbox.buffer, sizes.received, sizes.sent, outgoing.overlapped)
        handle = _Handle(outgoing, sizes, header, wait, inbox, reply_rows, report)
        self._unanswered.add(handle.ticket)
        return handle

    def finish_dispatch(self, handle: _Handle | _Fallback) -> Arrived:
        if isinstance(handle, _Fallback):
            return self._collective.finish_dispatch(handle.handle)
        outgoing, inbox, sizes = handle.outgoing, handle.inbox, handle.sizes
        handle.header.finish()  # first: if the ranks are out of step, the rows may never arrive
        handle.wait()
        most = sizes.tokens, sizes.rows
        handle.node, arrived = self._node.dispatch(outgoing, inbox, handle.header.unread, most, handle.report)
        if failure := self._node.failure():
            raise failure
        sequence = None if self.waits(outgoing.masked) else self._node.epoch
        return replace(arrived, more=handle.header.any_rank(Says.MORE), memo=sizes.memo(), _sequence=sequence)

    def start_combine(self, handle: _Handle | _Fallback, y: Tensor, positions: Any, slot_values: Tensor | None) -> None:
        if isinstance(handle, _Fallback):
            return self._collective.start_combine(handle.handle, y, positions, slot_values)
        self._node.combine(handle.node, y, positions, slot_values)
        self._send_replies(handle)

    def finish_combine(self, handle: _Handle | _Fallback, out: Tensor) -> Tensor | None:
        if isinstance(handle, _Fallback):
            return self._collective.finish_combine(handle.handle, out)
        handle.header.finish()
        handle.wait()
        fault = None if handle.outgoing.refused else self._status.word
        self._kernels.judge_replies(handle.header.received, handle.replies.rows, handle.reply_rows, fault)
        self._kernels.combine_rows(handle.replies.rows, handle.reply_rows, out)
        return None if handle.outgoing.memo is None else handle.replies.slot_values[handle.reply_rows].sum(1)

    def release(self, handle: _Handle | _Fallback) -> None:
        if isinstance(handle, _Fallback):
            return self._collective.release(handle.handle)
        self._node.release(handle.node)
        if kind_of(handle.outgoing._tag) == Kind.RECOMPUTATION:
            self._unanswered.remove(handle.ticket)
            return
        # This rank's experts have failed. The other nodes are waiting for what it relays, and learn why from that.
        handle.report.fill_(report_of(Flag.ABANDONED, self._routes.index))
        self._send_replies(handle)
        handle.header.finish()
        handle.wait()

    def _replay_key(self, masked: bool) -> Hashable:
        if type(self) is not HierarchicalDispatcher or self.waits(masked) or self._steps.host_waits:
            return None
        self._node.follow()
        return None if self._status or self._failure() else "hierarchical"

    def _failure(self) -> PeerError | None:
        return self._node.failure() or self._steps.failure()

    def _header_with_sizes(self, outgoing: Outgoing, counts: Tensor, slot_counts: Tensor) -> Header:
        """Tells each relay its messages and their slots, and each rank the tokens and rows for its experts."""
        owners = outgoing.addresses.div(self.setup.experts_per_rank, rounding_mode="floor")
        rows = (owners[:, :, None] == self._ranks).sum(1, dtype=torch.int32)
        relayed = self._relays.new_zeros(len(self._ranks))
        relayed[self._relays] = counts | slot_counts.long() << _HALF
        sizes = relayed, rows.count_nonzero(0) | rows.sum(0) << _HALF
        oversize = len(outgoing.x) > max(self.setup.max_tokens, self.setup.max_decode_tokens)
        header = Header(self._steps, outgoing._tag, outgoing, sizes, waits=True, says=Says.OVERSIZE * oversize)
        header.raise_refusal()
        return header

    def _sizes_in(self, header: Header) -> _Sizes:
        (sent, sent_slots), (received, received_slots) = map(_halves, header.sizes(0))
        tokens, rows = map(sum, _halves(header.sizes(1)[1]))
        return _Sizes(
            sent, received, tokens, rows, (sent_slots, received_slots) if self.setup.batch_invariant else None
        )

    def _fixed_sizes(self, masked: bool) -> _Sizes:
        setup, ranks = self.setup, range(self._communicator.size)
        capacity = setup.max_decode_tokens if masked else setup.max_tokens
        sent, received = (
            [capacity * (rank in partners) for rank in ranks]
            for partners in (self._routes.relays, self._routes.sources)
        )
        rows = len(ranks) * capacity * setup.slots
        rows = rows if masked else min(rows, setup.max_rows or rows)
        slots = [size * setup.slots for size in sent], [size * setup.slots for size in received]
        return _Sizes(sent, received, min(len(ranks) * capacity, rows), rows, slots if setup.batch_invariant else None)

    def _send_replies(self, handle: _Handle) -> None:
        """Sums what the node's ranks have stored here, and begins to send it back."""
        outgoing, sizes, node = handle.outgoing, handle.sizes, handle.node
        later, waits = self._unanswered.remove(handle.ticket), self.waits(outgoing.masked)
        if failure := self._node.failure():
            raise failure
        status = handle.report, self._node.missing, self._routes.node
        # On gloo, rows of another size than the receiver expects end the process. So it compares the tags first.
        overlapped = outgoing.overlapped and not (waits and self._steps.host_waits)
        tag = with_kind(outgoing._tag, Kind.REPLIES) | later
        handle.header = Header(self._steps, tag, overlapped=overlapped, status=status, arena=outgoing._arena)

        sent, received = sizes.slots or (sizes.sent, sizes.received)
        slots = 0 if outgoing.memo is None else self.setup.slots
        outbox = Replies(outgoing, sum(received), self.setup.hidden, slots)
        handle.replies = inbox = Replies(outgoing, sum(sent), self.setup.hidden, slots, with_none=True)
        positions = _used_slots(node, sum(received), waits) if sizes.slots else node.phase_end.reply_rows
        self._kernels.sum_rows(node.layouts.replying.replies, positions, outbox.rows)
        if slots:
            outbox.slot_values.copy_(self._node.slot_values(node))
        handle.wait = self._communicator.start(inbox.buffer, outbox.buffer, sent, received, outgoing.overlapped)


def _halves(words: list[int]) -> tuple[list[int], list[int]]:
    return [word & (1 << _HALF) - 1 for word in words], [word >> _HALF for word in words]


def _used_slots(node: NodeExchange, count: int, packed: bool) -> Tensor:
    """[count, 1]: the row in the node's buffer of each reply, when a reply is one slot's."""
    if not packed:
        return node.phase_end.reply_rows.view(-1, 1)
    return (
        (node.addresses < 0).flatten().byte().argsort(stable=True)[:count, None].int()
    )  # needs no wait, unlike a mask
