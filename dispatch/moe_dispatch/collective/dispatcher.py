"""Dispatch and combine over all-to-all, on NCCL or gloo.

A token travels once to each rank that holds any of its experts. That rank replies with the sum of its
experts' outputs or, for `batch_invariant`, with one row for each slot.

The contiguous layout sends exact sizes, which the host has to wait for. The masked layout sends
`max_decode_tokens` messages to every rank and marks the unused ones with addresses of -1, so it captures.

Tags travel in the header that brings the sizes, or in the masked layout's own rows. A backward pass has a header for
its tag alone. Replies can only be mistaken for others if some rank overlaps the call, so only then are theirs compared.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_dispatch.collective.message import TAG_BYTES, Messages, Replies, address_type, message_bytes
from moe_dispatch.collective.sorting import Sorter
from moe_dispatch.communicator import refusal
from moe_dispatch.ep_group import EPGroup
from moe_dispatch.interface import Arrived, Dispatcher, Outgoing, Setup
from moe_dispatch.steps import Header, Says, StepCheck, Unanswered, nan_on_mismatch
from moe_dispatch.tags import Kind, with_kind
from moe_kernels.backend import group_kernels_for
from moe_kernels.checks import Fault
from moe_kernels.launch_cache import steps_belong_to
from moe_kernels.peer_layout import TagCheck


class _Sizes(NamedTuple):
    """Rows to and from each rank."""

    sent: list[int]
    received: list[int]


@dataclass
class _Handle:
    outgoing: Outgoing
    messages: _Sizes
    slots: _Sizes  # in a backward pass these are not counted, and equal `messages`
    header: Header | None  # of the step that is under way
    inbox: Messages
    reply_rows: Tensor  # [T, any]: the replies that make up each token
    wait: Callable[[], None]
    replies: Any = None
    has_values: bool = False
    ticket: object = field(default_factory=object)


class CollectiveDispatcher(Dispatcher):
    _compares_tags = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._ep_group = EPGroup.of(setup.group, setup.timeout)
        self._communicator = communicator = self._ep_group.communicator
        communicator.check_device(setup.device)
        self._kernels, each = group_kernels_for(setup.device), setup.experts_per_rank
        self._format = setup.hidden, setup.slots, address_type(communicator.size * each)
        addresses = torch.arange(communicator.size * each, dtype=torch.int32, device=setup.device)
        indices = addresses - communicator.rank * each
        self._local_indices = indices.where((indices >= 0) & (indices < each), -1)
        self._sorter = Sorter(list(range(communicator.size)), each, setup.device)
        self._refusing_peer = Fault(setup.device)  # a rank that refuses sends -2 - rank as an address
        self._steps = StepCheck(self._ep_group, setup.device)
        self._unanswered = self._ep_group.shared(Unanswered, Unanswered)

    def take_error(self) -> Exception | None:
        marker = self._refusing_peer.take()
        return self._steps.failure() or (refusal(-2 - marker) if marker else None)

    def start_dispatch(self, outgoing: Outgoing) -> _Handle:
        setup, ranks, capacity = self.setup, self._communicator.size, self.setup.max_decode_tokens
        steps_belong_to(self)
        arena, header, tag, width = outgoing._arena, None, outgoing._tag, message_bytes(*self._format)
        if not outgoing.masked:
            owners = self._sorter.owners(outgoing.addresses, arena)
            positions, counts = self._sorter.tokens(owners, arena)
            reply_rows = positions
        if outgoing.memo is not None:
            header = Header(self._steps, tag, outgoing)
            messages = slots = _Sizes(list(outgoing.memo[:ranks]), list(outgoing.memo[ranks : 2 * ranks]))
        elif outgoing.masked:
            tag, width = with_kind(tag, Kind.MASKED_CALL), width + TAG_BYTES
            if self._steps.host_waits:
                header = Header(self._steps, tag, outgoing, overlapped=outgoing.overlapped)
            messages, slots = (_Sizes([size] * ranks, [size] * ranks) for size in (capacity, capacity * setup.slots))
        else:
            slot_positions, slot_counts = self._sorter.slots(owners, arena)
            header = Header(self._steps, tag, outgoing, (counts, slot_counts), waits=True)  # the layout's one wait
            header.raise_refusal()
            messages, slots = _Sizes(*header.sizes(0)), _Sizes(*header.sizes(1))
            reply_rows = slot_positions if setup.batch_invariant else positions

        outbox, inbox = (
            Messages(outgoing.empty((sum(sizes), width), torch.uint8), *self._format) for sizes in messages
        )
        if outgoing.masked:
            positions, reply_rows = self._sorter.padded(
                outgoing.addresses, outbox.addresses, setup.batch_invariant, arena, (self._tags_in(outbox.buffer), tag)
            )
            if outgoing.refused:
                rank = self._communicator.rank
                outbox.addresses[::capacity, 0] = torch.where(self._sorter.destinations == rank, -1, -2 - rank)
        routing = outgoing.addresses, outgoing.weights
        self._kernels.pack_messages(outgoing.x, routing, positions, outbox.rows, (outbox.addresses, outbox.weights))
        wait = self._communicator.start(
            inbox.buffer, outbox.buffer, messages.received, messages.sent, outgoing.overlapped
        )
        handle = _Handle(outgoing, messages, slots, header, inbox, reply_rows, wait)
        self._unanswered.add(handle.ticket)
        return handle

    def finish_dispatch(self, handle: _Handle) -> Arrived:
        inbox, messages, header = handle.inbox, handle.messages, handle.header
        self._await(handle, inbox.rows[1])
        ids = handle.outgoing._arena.dense(inbox.addresses.shape)
        self._kernels.read_addresses(inbox.addresses, self._local_indices, ids, self._refusing_peer.word)
        return Arrived(
            tokens=inbox.rows,
            ids=ids,
            weights=inbox.weights,
            rows=sum(handle.slots.received) if handle.outgoing.memo is None else inbox.weights.numel(),
            more=header is not None and header.any_rank(Says.MORE),
            memo=[*messages.sent, *messages.received],
        )

    def start_combine(self, handle: _Handle, y: Tensor, positions: Any, slot_values: Tensor | None) -> None:
        sizes, outgoing = handle.messages, handle.outgoing
        tag, check = with_kind(outgoing._tag, Kind.REPLIES) | self._unanswered.remove(handle.ticket), None
        if handle.header and handle.header.any_rank(Says.OVERLAPPED):
            # A masked call's sizes are fixed, so on gloo too it need not hear from the others before it sends.
            overlapped = outgoing.overlapped and (outgoing.masked or not self._steps.host_waits)
            handle.header = Header(self._steps, tag, overlapped=overlapped)
        if outgoing.masked:
            check = TagCheck(self._tags_in(handle.inbox.buffer), self._steps.mismatch.words, stamp=tag)
        handle.has_values = slot_values is not None
        if self.setup.batch_invariant and not handle.has_values:
            sizes, positions = handle.slots, (positions if outgoing.masked else positions[positions >= 0]).view(-1, 1)
        shape = self.setup.hidden, self.setup.slots * handle.has_values, outgoing.masked
        outbox = Replies(outgoing, sum(sizes.received), *shape)
        inbox = handle.replies = Replies(outgoing, sum(sizes.sent), *shape, with_none=handle.has_values)
        self._kernels.sum_rows(y, positions, outbox.rows, check)
        if slot_values is not None:
            outbox.slot_values.copy_(slot_values)
        handle.wait = self._communicator.start(inbox.buffer, outbox.buffer, *sizes, outgoing.overlapped)

    def finish_combine(self, handle: _Handle, out: Tensor) -> Tensor | None:
        self._await(handle)
        self._kernels.combine_rows(handle.replies.rows, handle.reply_rows, out)
        if handle.header:
            handle.header.nan_on_mismatch(out)
        elif handle.outgoing.overlapped:
            self._steps.compare(tags := self._tags_in(handle.replies.buffer))
            nan_on_mismatch(tags, out)
        return handle.replies.slot_values[handle.reply_rows].sum(1) if handle.has_values else None

    def release(self, handle: _Handle) -> None:
        self._unanswered.remove(handle.ticket)

    def _replay_key(self, masked: bool) -> Hashable:
        if type(self) is not CollectiveDispatcher or not masked or self._steps.host_waits:  # a subclass may do more
            return None
        return None if self._refusing_peer or self._steps.failure() else "collective"

    @staticmethod
    def _await(handle: _Handle, scales: Tensor | None = None) -> None:
        """The header comes first: if the ranks are out of step, the rows may never arrive."""
        if handle.header:
            handle.header.finish()
        handle.wait()
        if handle.header and scales is not None:
            handle.header.nan_on_mismatch(scales)

    def _tags_in(self, rows: Tensor) -> Tensor:
        """Of a masked call: the tag after the first row for each rank."""
        words, ranks = rows.view(torch.int64), self._communicator.size
        count, width = words.shape  # indexing would take twice as long
        return words.as_strided((ranks,), (count // ranks * width,), words.storage_offset() + width - TAG_BYTES // 8)
