"""The pipeline over a group. It addresses the slots that go out, drives a `Dispatcher`, and permutes what arrives."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_dispatch.checks import check_arrivals
from moe_dispatch.collective.message import TAG_BYTES, message_bytes
from moe_dispatch.communicator import is_capturing
from moe_dispatch.interface import Arrived, Dispatcher, ExpertRows, Outgoing
from moe_dispatch.steps import Header, StepCheck
from moe_dispatch.tags import Kind
from moe_kernels.backend import group_kernels_for
from moe_kernels.checks import Fault
from moe_kernels.formats import PROGRESS_WORDS, SORTED_CHUNK, has_aligned_rows
from moe_kernels.launch_cache import mark_not_replayable
from moe_kernels.records import PermutedRows, Routing
from moe_runtime.mlp.pipeline import Batch, Exchange, Pipeline, experts_bytes
from moe_runtime.mlp.saved import SavedActivations, SavedSizes, Traffic
from moe_scheduling.config import LayerConfig
from moe_scheduling.placement import Placement
from moe_scheduling.workspace import Arena, dense_bytes, rows_bytes


@dataclass(eq=False, kw_only=True)
class GroupExchange(Exchange):
    outgoing: Outgoing
    handle: Any  # the dispatcher's
    header: Header | None  # if the dispatcher does not compare the ranks' tags itself
    counted: bool = False
    owes_replies: bool = False  # the tokens have arrived, and their combine has not started
    all_rows: Tensor | None = None  # if `out_rows` is only a part of what the transport takes back


def _addresses_and_sequence(saved: SavedActivations) -> tuple[Tensor, Tensor]:
    """One more row of addresses holds the exchange's sequence number: under graph replay only the device knows it."""
    return saved.addresses[:-1], saved.addresses[-1, :1]


class GroupPipeline(Pipeline):
    _load: Tensor

    def __init__(
        self,
        config: LayerConfig,
        placement: Placement,
        steps: StepCheck,
        tag: int,
        dispatcher: Dispatcher,
        name: str,
        load: Tensor,
    ) -> None:
        """`tag` has the bits that name the layer."""
        device, communicator = dispatcher.setup.device, steps.communicator
        super().__init__(config, len(placement.experts_by_rank[communicator.rank]), device, Fault(device), load)
        group_kernels_for(device)
        self.name, self._communicator, self._dispatcher = name, communicator, dispatcher
        self._steps, self._tag = steps, tag
        self._sequence = 0  # counts the exchanges in which the host waits: no rank can replay those
        self._table = self._table_of(placement).to(device)
        self.in_flight: weakref.WeakSet[Exchange] = weakref.WeakSet()

    @staticmethod
    def workspace_bytes(config: LayerConfig, ranks: int, has_own_memory: bool) -> int:
        """The masked layout's worst case, and the contiguous layout's needs for `max_rows` or an even share."""

        def total(tokens: int, messages: int, rows: int, tag_bytes: int) -> int:
            own, arrived = tokens * max(ranks, config.slots), messages * config.slots
            tables = sum(map(dense_bytes, (*[own] * 7, *[arrived] * 4, messages, ranks, ranks)))
            chunks = -(-max(own, arrived) // SORTED_CHUNK)
            tables += 3 * dense_bytes(chunks * max(config.num_experts + config.shared, ranks))
            wire = rows_bytes(
                messages, message_bytes(config.hidden, config.slots, torch.int32) + tag_bytes, torch.uint8
            )
            wire += rows_bytes(rows if config.batch_invariant else messages, 2 * config.hidden + tag_bytes, torch.uint8)
            return tables + (0 if has_own_memory else 2 * wire) + experts_bytes(messages, rows, config)

        prefill, decode, slots = config.max_tokens, config.max_decode_tokens, config.slots
        rows = min(config.max_rows or prefill * slots, prefill * ranks * slots)
        return max(
            total(prefill, min(prefill * ranks, rows), rows, 0),
            total(decode, decode * ranks, decode * ranks * slots, TAG_BYTES),
        )

    def place(self, placement: Placement) -> None:
        """Addresses later slots by a placement with as many experts on each rank, under graph replay too."""
        self._table.copy_(self._table_of(placement))

    def token_limit(self, masked: bool) -> int:
        """The most tokens in one batch."""
        return self.config.max_decode_tokens if masked else self.config.max_tokens

    def waits(self, masked: bool) -> bool:
        """Whether the host does, in such a batch."""
        return self._dispatcher.waits(masked)

    def replay_key(self, masked: bool) -> Hashable:
        theirs = super().replay_key(masked) and self._dispatcher._replay_key(masked)
        return theirs and (self.identity, masked, theirs)

    def check_size(self, batch: Batch) -> None:
        """Raises if no exchange can take the batch."""
        tokens, limit = len(batch.x), self.token_limit(batch.masked)
        if batch.masked and tokens > limit:
            raise ValueError(f"x has {tokens} tokens; max_decode_tokens allows a masked call {limit}")
        if not self.waits(batch.masked):
            if tokens > limit:
                raise ValueError(f"x has {tokens} tokens; max_tokens allows {limit} in a call that does not wait")
        elif is_capturing(self.device):
            if self.name == "hierarchical":
                raise RuntimeError(
                    "max_rows is None in a CUDA graph's capture; over 'hierarchical' it must be set, "
                    "unless the call is masked and has no gradients"
                )
            if batch.saves or self.waits(True):
                call = "a call with gradients" if batch.saves else "every call"
                raise RuntimeError(f"a CUDA graph is being captured; over {self.name!r}, {call} waits for the host")
            raise RuntimeError(
                f"layout is 'contiguous' in a CUDA graph's capture; over {self.name!r} it must be 'masked'"
            )

    def take_error(self) -> Exception | None:
        bad_id, theirs = super().take_error(), self._dispatcher.take_error()
        return self._steps.failure() or bad_id or theirs

    def barrier(self, kind: Kind) -> None:
        """Waits for all ranks, and raises unless they are here for the same."""
        Header(self._steps, self._tag | kind, waits=True)

    def start_dispatch(self, batch: Batch, arena: Arena, saved: SavedActivations | None = None) -> GroupExchange:
        shape, rank = (len(batch.x), self.config.slots), self._communicator.rank
        routing = Routing(batch.ids, batch.weights, self.config.shared, batch.shared_weights)
        addresses, weights = arena.dense(shape), arena.dense(shape, torch.float32)
        self.kernels.address_slots(routing, self._table, rank, (addresses, weights), self._bad_id.word)
        outgoing = Outgoing(
            x=batch.x,
            addresses=addresses,
            weights=weights,
            masked=batch.masked,
            more=batch.more,
            refused=batch.refused,
            overlapped=batch.overlapped,
            keeps=batch.saves,
            _arena=arena,
            _tag=self._tag | (Kind.RECOMPUTATION if batch.unanswered else Kind.CALL),
        )
        exchange = self._start(outgoing)
        exchange.counted = batch.counted
        self.in_flight.add(exchange)
        return exchange

    def finish_dispatch(self, exchange: Any) -> None:
        arrived, outgoing, expected = self._await_arrivals(exchange), exchange.outgoing, None
        exchange.more = arrived.more
        if self.waits(outgoing.masked):
            self._sequence += 1
        else:
            # Such a call has capacity for every rank's slots, but with even routing gets as many as one rank sends.
            tokens = len(outgoing.x) or self.token_limit(outgoing.masked)
            expected = -(-tokens * self.config.slots // max(self._experts, 1))
        if isinstance(arrived, ExpertRows):
            self._use_in_place(arrived, exchange, expected)
        else:
            self._permute(arrived, exchange, expected)

    def start_gradient_dispatch(self, grad_output: Tensor, saved: SavedActivations, arena: Arena) -> GroupExchange:
        mark_not_replayable()
        addresses, sequence = _addresses_and_sequence(saved)
        outgoing = Outgoing(
            x=grad_output,
            addresses=addresses,
            weights=torch.zeros(addresses.shape, dtype=torch.float32, device=self.device),
            keeps=True,
            memo=saved.traffic.memo,
            _arena=arena,
            _tag=self._tag | Kind.BACKWARD,
            _sequence=sequence,
        )
        exchange = self._start(outgoing)
        exchange.saved, exchange.slot_to_row = saved, saved.slot_to_row
        return exchange

    def finish_gradient_dispatch(self, exchange: Any) -> None:
        arrived: Any = self._await_arrivals(exchange)
        exchange.rows = arrived.tokens
        if arrived.places is not None or not has_aligned_rows(arrived.tokens[0]):
            exchange.rows = exchange.arena.quantized((len(arrived.ids), self.config.hidden))
            exchange.rows[1].fill_(torch.nan)  # if the gradients fail to arrive, so are those of the weights
            self.kernels.place_rows(arrived.tokens, arrived.places, exchange.rows)
        if exchange.header:
            exchange.header.nan_on_mismatch(exchange.rows[1])

    def start_combine(self, exchange: Any, y: Tensor, slot_values: Tensor | None = None) -> None:
        exchange.owes_replies = False
        y = y if exchange.all_rows is None else exchange.all_rows
        self._dispatcher.start_combine(exchange.handle, y, exchange.slot_to_row, slot_values)

    def finish_combine(self, exchange: Any, out: Tensor) -> Tensor | None:
        slot_values = self._dispatcher.finish_combine(exchange.handle, out)
        if exchange.header:
            exchange.header.nan_on_mismatch(out)
        return slot_values

    def close(self, exchange: Any) -> None:
        """If the experts have failed, as for lack of memory, the transport may still tell the other ranks."""
        self.in_flight.discard(exchange)
        if exchange.owes_replies:
            exchange.owes_replies = False
            self._dispatcher.release(exchange.handle)

    def _table_of(self, placement: Placement) -> Tensor:
        table = placement.address_table(self._communicator.rank, self.config.shared)
        return torch.tensor(table, dtype=torch.int32, device="cpu")

    def _start(self, outgoing: Outgoing) -> GroupExchange:
        header = None
        if not self._dispatcher._compares_tags and self.waits(outgoing.masked):
            header = Header(self._steps, outgoing._tag, outgoing, overlapped=outgoing.overlapped)
        handle = self._dispatcher.start_dispatch(outgoing)
        return GroupExchange(outgoing._arena, outgoing=outgoing, handle=handle, header=header)

    def _await_arrivals(self, exchange: GroupExchange) -> Arrived | ExpertRows:
        if exchange.header:
            exchange.header.finish()
        arrived = self._dispatcher.finish_dispatch(exchange.handle)
        exchange.owes_replies = True
        if exchange.header and (failure := self._steps.failure()):  # the dispatcher has waited for the comparison
            raise failure
        if not type(self._dispatcher).__module__.startswith("moe_dispatch."):
            check_arrivals(arrived, self._dispatcher.setup, exchange.outgoing.keeps)
        return arrived

    def _permute(self, arrived: Arrived, exchange: GroupExchange, expected: int | None) -> None:
        config, arena, outgoing = self.config, exchange.arena, exchange.outgoing
        if outgoing.keeps:
            mark_not_replayable()
            matrices = self._experts, config.hidden, config.intermediate, config.activation.halves
            sizes = SavedSizes(len(arrived.ids), config.slots, arrived.rows, *matrices)
            traffic = Traffic(len(outgoing.x) + 1, Traffic.padded(arrived.memo, self._communicator.size))
            exchange.saved = saved = SavedActivations(sizes, self.device, traffic=traffic)
            addresses, sequence = _addresses_and_sequence(saved)
            addresses.copy_(outgoing.addresses)
            if arrived._sequence is None:
                sequence.fill_(self._sequence % (1 << 31))
            else:
                sequence.copy_(arrived._sequence)
            rows, slot_to_row = saved.permuted_rows(arena), saved.slot_to_row
        else:
            tokens = arrived.tokens if self._gathers(arrived.rows, expected) else None
            rows, slot_to_row = self._new_rows(arrived.rows, tokens, arena, expected), arena.dense(arrived.ids.shape)
        load = self._load if exchange.counted else None
        routing, fault = Routing(arrived.ids, arrived.weights), self._bad_id.word
        self.kernels.permute_arrivals(
            arena.dense, arrived.tokens, arrived.places, routing, rows, slot_to_row, fault, load
        )
        exchange.rows, exchange.slot_to_row = rows, slot_to_row

    def _use_in_place(self, arrived: ExpertRows, exchange: GroupExchange, expected: int | None) -> None:
        """The transport has sorted the rows. A masked layout may have more experts than this rank holds."""
        (values, scales), weights, experts = arrived.rows, arrived.row_weights, self._experts
        counts, arena = arrived.counts[:experts], exchange.arena
        exchange.all_rows = exchange.out_rows = arena.rows(values.shape, torch.bfloat16)
        if values.dim() == 3:
            values, scales, weights = values[:experts], scales[:experts], None if weights is None else weights[:experts]
            exchange.out_rows = exchange.all_rows[:experts]
        mark_not_replayable()
        if exchange.counted:
            self._load += counts
        exchange.rows = PermutedRows((values, scales), counts, weights, arena.dense((PROGRESS_WORDS,)), expected)
