"""Dispatch and combine over all-to-all, on NCCL or gloo.

A token travels once to each rank that holds any of its experts. That rank replies with the sum of its
experts' outputs or, for `batch_invariant`, with one row for each slot.

The contiguous layout sends exact sizes, which the host has to wait for. The masked layout sends
`max_decode_tokens` messages to every rank and marks the unused ones with ids of -1, so it captures in a CUDA graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_dispatch.interface import Batch, Dispatched, Dispatcher, Fault, layout_bytes
from moe_dispatch.link import Link, PeerError
from moe_dispatch.message import Messages, message_bytes, pack_routing
from moe_kernels.formats import ROW_ALIGNMENT, Quantized, Slots, round_up
from moe_scheduling.arena import Arena, dense_bytes, mlp_bytes, rows_bytes
from moe_scheduling.config import LayerConfig
from moe_scheduling.kept import Kept, Traffic
from moe_scheduling.placement import Placement


@dataclass
class _Sizes:
    """Rows to and from each rank."""

    sent: list[int]
    received: list[int]


@dataclass
class _Handle:
    masked: bool
    replies: _Sizes  # as seen by the rank that asked: `sent` are the rows that come back to it
    positions: Tensor  # [T, any]: the replies that make up each token


def _refusal(rank: int) -> PeerError:
    return PeerError(f"rank {rank} refused its input to this layer; the error raised there says why")


def _reply_width(config: LayerConfig) -> int:
    """Whole aligned rows travel, so that both ends' buffers are contiguous."""
    return round_up(config.hidden, ROW_ALIGNMENT // 2)


class CollectiveDispatcher(Dispatcher):
    def __init__(self, config: LayerConfig, placement: Placement, link: Link, device: torch.device) -> None:
        link.check_device(device)
        local = len(placement.experts_by_rank[link.rank])
        super().__init__(config, local, device)
        self._link = link
        self._owners = torch.tensor(placement.owners(), dtype=torch.int32, device=device)
        # Each rank's copy of the shared expert has ids of its own, so that only the token's own rank applies it.
        first = config.num_experts + link.rank * config.shared
        indices = placement.local_indices(link.rank) + [-1] * (link.size * config.shared)
        indices[first : first + config.shared] = range(local, local + config.shared)
        self._local_indices = torch.tensor(indices, dtype=torch.int32, device=device)
        self._shared_ids = torch.arange(first, first + config.shared, dtype=torch.int32, device=device)
        self._ranks = torch.arange(link.size, dtype=torch.int32, device=device)
        self._refusing_peer = Fault(device)  # a rank that refuses sends -2 - rank as an id

    @staticmethod
    def workspace_bytes(config: LayerConfig, ranks: int) -> int:
        """The masked layout's worst case, and the contiguous layout's needs when every rank gets an even share."""

        def total(tokens: int, messages: int, rows: int) -> int:
            replies = rows if config.batch_invariant else messages
            tables = dense_bytes(tokens * ranks) + dense_bytes(tokens * config.slots) + 2 * dense_bytes(ranks)
            wire = rows_bytes(messages, message_bytes(config), torch.uint8)
            wire += rows_bytes(replies, config.hidden, torch.bfloat16)
            experts = layout_bytes(messages, rows, config) + mlp_bytes(rows, config.hidden, config.intermediate)
            return tables + 2 * wire + experts

        prefill, decode, slots = config.max_tokens, config.max_decode_tokens, config.slots
        return max(
            total(prefill, prefill * min(ranks, slots), prefill * slots),
            total(decode, decode * ranks, decode * ranks * slots),
        )

    def token_limit(self, masked: bool) -> int:
        return self.config.max_decode_tokens if masked else self.config.max_tokens

    def take_error(self) -> Exception | None:
        bad_id, marker = super().take_error(), self._refusing_peer.take()
        return self._link.failure or bad_id or (_refusal(-2 - marker) if marker else None)

    def dispatch(self, batch: Batch, arena: Arena) -> Dispatched:
        config, ranks = self.config, self._link.size
        capacity = config.max_decode_tokens if batch.masked else 0
        owners, ids, weights = self._slots_of(batch)
        destinations = torch.where((owners[:, :, None] == self._ranks).any(1), self._ranks, -1)
        message_positions, message_counts = self._route_to_ranks(destinations, capacity, arena)

        if batch.masked:
            messages = _Sizes([capacity] * ranks, [capacity] * ranks)
            slots, more = _Sizes([capacity * config.slots] * ranks, [capacity * config.slots] * ranks), False
            slot_positions = self._padded_slot_positions(owners, message_positions) if config.batch_invariant else None
        else:
            slot_positions, slot_counts = self._route_to_ranks(owners, 0, arena)
            messages, slots, more = self._exchange_sizes(message_counts, slot_counts, batch)

        outbox, inbox = (self._messages(sizes, arena) for sizes in (messages.sent, messages.received))
        if batch.masked:
            outbox.ids.fill_(-1)
            if batch.refused:
                outbox.ids[::capacity, 0] = torch.where(self._ranks == self._link.rank, -1, -2 - self._link.rank)
        routing = pack_routing(ids, weights, config)
        self.kernels.spread_rows((routing, None), (outbox.routing, None), message_positions)
        self.kernels.spread_rows(batch.x, outbox.rows, message_positions)
        self._link.all_to_all(inbox.buffer, outbox.buffer, messages.received, messages.sent)

        local_ids = self.kernels.look_up(inbox.ids, self._local_indices, self._refusing_peer.word)
        # The masked layout has room for every rank's slots, but with even routing gets as many as one rank sends.
        expected = -(-capacity * config.slots // max(len(self._load), 1)) if batch.masked else None
        arrived, rows = (inbox.rows, Slots(local_ids, inbox.weights)), sum(slots.received)
        if batch.keeps:
            kept = self._new_kept(
                len(local_ids), local_ids.shape[1], rows, Traffic(len(ids), messages.sent, messages.received)
            )
            kept.messages.copy_(message_positions)
            dispatched = self._lay_out_to_keep(*arrived, kept, arena)
        else:
            dispatched = self._lay_out(*arrived, rows, arena, expected)
        dispatched.more = more
        if config.batch_invariant and slot_positions is not None:
            dispatched.handle = _Handle(batch.masked, slots, slot_positions)
        else:
            dispatched.handle = _Handle(batch.masked, messages, message_positions)
        return dispatched

    def combine(self, y: Tensor, dispatched: Dispatched, out: Tensor, arena: Arena) -> None:
        handle: _Handle = dispatched.handle
        positions, hidden = dispatched.positions, self.config.hidden
        if self.config.batch_invariant:
            positions = (positions if handle.masked else positions[positions >= 0]).view(-1, 1)
        outbox, inbox = (
            arena.rows((sum(sizes), _reply_width(self.config)), torch.bfloat16)
            for sizes in (handle.replies.received, handle.replies.sent)
        )
        self.kernels.combine_rows(y, positions, outbox[:, :hidden])
        self._link.all_to_all(inbox, outbox, handle.replies.sent, handle.replies.received)
        self.kernels.combine_rows(inbox[:, :hidden], handle.positions, out)

    def dispatch_gradient(self, gradient: Tensor, kept: Kept, arena: Arena) -> Quantized:
        _, sent, received = kept.traffic
        outbox, inbox = (self._messages(sizes, arena) for sizes in (sent, received))
        outbox.routing.zero_()
        self.kernels.spread_rows(gradient, outbox.rows, kept.messages)
        self._link.all_to_all(inbox.buffer, outbox.buffer, list(received), list(sent))
        return inbox.rows

    def combine_gradients(self, of_rows: Tensor | None, of_slots: Tensor, kept: Kept, out: Tensor) -> Tensor:
        """A reply is a token's gradient in BF16, then its slots' in FP32: zero for those of other ranks."""
        (_, sent, received), hidden, slots = kept.traffic, self.config.hidden, of_slots.shape[1]
        start = _reply_width(self.config)
        width = start + round_up(2 * slots, ROW_ALIGNMENT // 2)
        outbox, inbox = (out.new_empty((rows, width), dtype=torch.bfloat16) for rows in (sum(received), sum(sent) + 1))
        inbox[-1].zero_()  # the reply at position -1
        self.kernels.combine_rows(of_rows, kept.positions, outbox[:, :hidden])
        outbox[:, start : start + 2 * slots].view(torch.float32).copy_(of_slots)
        self._link.all_to_all(inbox[:-1], outbox, list(sent), list(received))
        self.kernels.combine_rows(inbox[:, :hidden], kept.messages, out)
        return inbox[:, start : start + 2 * slots].view(torch.float32)[kept.messages].sum(1)

    def _messages(self, sizes: Sequence[int], arena: Arena) -> Messages:
        return Messages(arena.rows((sum(sizes), message_bytes(self.config)), torch.uint8), self.config)

    def _slots_of(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Each slot's rank, id and weight, the shared expert's too. A bad id becomes -1."""
        owners = self.kernels.look_up(batch.ids, self._owners, self._bad_id.word)
        ids = batch.ids.masked_fill(owners < 0, -1)
        if not self.config.shared:
            return owners, ids, batch.weights
        shared_ids = self._shared_ids.expand(len(ids), -1)
        shared_weights = batch.weights.new_ones(len(ids)) if batch.shared_weights is None else batch.shared_weights
        return (
            torch.cat([owners, torch.full_like(shared_ids, self._link.rank)], 1),
            torch.cat([ids, shared_ids], 1),
            torch.cat([batch.weights, shared_weights[:, None].expand(shared_ids.shape)], 1),
        )

    def _route_to_ranks(self, ranks: Tensor, capacity: int, arena: Arena) -> tuple[Tensor, Tensor]:
        positions, counts = arena.dense(ranks.shape), arena.dense(self._ranks.shape)
        self.kernels.route(ranks, positions, counts, capacity)
        return positions, counts

    def _padded_slot_positions(self, owners: Tensor, message_positions: Tensor) -> Tensor:
        """Where each slot's reply lies when every message gets a row back for each slot."""
        messages = message_positions.gather(1, owners.clamp(min=0).long())
        slots = torch.arange(owners.shape[1], dtype=torch.int32, device=self.device)
        return torch.where(owners < 0, -1, messages * self.config.slots + slots)

    def _exchange_sizes(self, messages: Tensor, slots: Tensor, batch: Batch) -> tuple[_Sizes, _Sizes, bool]:
        """Tells each rank what is coming. The contiguous layout's one wait for the device."""
        flags = torch.full_like(messages, batch.more), torch.full_like(messages, batch.refused)
        sent = torch.stack([messages, slots, *flags], 1)
        mine, theirs = self._link.exchange_lists(sent)
        (messages_out, slots_out, _, _), (messages_in, slots_in, more, refused) = (
            [list(column) for column in zip(*rows, strict=True)] for rows in (mine, theirs)
        )
        if any(refused):
            raise _refusal(refused.index(1))
        return _Sizes(messages_out, messages_in), _Sizes(slots_out, slots_in), any(more)
