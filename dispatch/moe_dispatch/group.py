"""Drives a `Dispatcher`: addresses the slots that go out, and lays out the tokens that arrive."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from moe_dispatch.checks import check_arrivals
from moe_dispatch.courier import Backward, Batch, Courier, Dispatched, Forward, Steps, experts_bytes
from moe_dispatch.interface import Arrived, Dispatcher, ExpertRows, Outgoing
from moe_dispatch.link import Link, is_capturing
from moe_dispatch.message import message_bytes
from moe_kernels.backend import group_kernels_for
from moe_kernels.formats import PROGRESS_WORDS, SORTED_CHUNK, Layout, Slots, has_aligned_rows
from moe_scheduling.arena import Arena, dense_bytes, rows_bytes
from moe_scheduling.config import LayerConfig
from moe_scheduling.kept import Kept, Traffic
from moe_scheduling.placement import Placement


class GroupCourier(Courier):
    def __init__(
        self, config: LayerConfig, placement: Placement, link: Link, dispatcher: Dispatcher, name: str
    ) -> None:
        device = dispatcher.setup.device
        super().__init__(config, len(placement.experts_by_rank[link.rank]), device)
        group_kernels_for(device)
        self.name, self._link, self._dispatcher = name, link, dispatcher
        self._table = self._table_of(placement).to(device)

    @staticmethod
    def workspace_bytes(config: LayerConfig, ranks: int, has_own_memory: bool) -> int:
        """The masked layout's worst case, and the contiguous layout's needs for `max_rows` or an even share."""

        def total(tokens: int, messages: int, rows: int) -> int:
            own, arrived = tokens * max(ranks, config.slots), messages * config.slots
            tables = sum(map(dense_bytes, (own, own, own, own, arrived, arrived, messages, ranks, ranks)))
            chunks = -(-max(own, arrived) // SORTED_CHUNK)
            tables += 3 * dense_bytes(chunks * max(config.num_experts + config.shared, ranks))
            wire = rows_bytes(messages, message_bytes(config.hidden, config.slots, torch.int32), torch.uint8)
            wire += rows_bytes(rows if config.batch_invariant else messages, config.hidden, torch.bfloat16)
            return tables + (0 if has_own_memory else 2 * wire) + experts_bytes(messages, rows, config)

        prefill, decode, slots = config.max_tokens, config.max_decode_tokens, config.slots
        rows = min(config.max_rows or prefill * slots, prefill * ranks * slots)
        return max(
            total(prefill, min(prefill * ranks, rows), rows), total(decode, decode * ranks, decode * ranks * slots)
        )

    def place(self, placement: Placement) -> None:
        """Addresses later slots by a placement with the same room, under graph replay too."""
        self._table.copy_(self._table_of(placement))

    def token_limit(self, masked: bool) -> int:
        return self.config.max_decode_tokens if masked else self.config.max_tokens

    def waits(self, masked: bool) -> bool:
        return self._dispatcher.waits(masked)

    def replay_key(self, masked: bool) -> Hashable:
        theirs = None if self._bad_id else self._dispatcher._replay_key(masked)
        return theirs and (self.identity, masked, theirs)

    def check_size(self, batch: Batch) -> None:
        tokens, limit = len(batch.x), self.token_limit(batch.masked)
        if batch.masked and tokens > limit:
            raise ValueError(f"x has {tokens} tokens; max_decode_tokens allows a masked call {limit}")
        if not self.waits(batch.masked):
            if tokens > limit:
                raise ValueError(f"x has {tokens} tokens; max_tokens allows {limit} in a call that does not wait")
        elif is_capturing(self.device):
            if batch.keeps or self.waits(True):
                call = "a call with gradients" if batch.keeps else "every call"
                raise RuntimeError(f"a CUDA graph is being captured; over {self.name!r}, {call} waits for the host")
            raise RuntimeError(
                f"layout is 'contiguous' in a CUDA graph's capture; over {self.name!r} it must be 'masked'"
            )

    def take_error(self) -> Exception | None:
        bad_id, theirs = super().take_error(), self._dispatcher.take_error()
        return self._link.failure or bad_id or theirs

    def exchange(self, batch: Batch, arena: Arena, compute: Forward, out: Tensor | None) -> Steps[Dispatched]:
        shape = len(batch.x), self.config.slots
        slots = Slots(batch.ids, batch.weights, self.config.shared, batch.shared_weights)
        addresses, weights = arena.dense(shape), arena.dense(shape, torch.float32)
        self.kernels.address_slots(slots, self._table, self._link.rank, (addresses, weights), self._bad_id.word)
        options = {name: getattr(batch, name) for name in ("masked", "more", "refused", "overlapped", "keeps")}
        outgoing = Outgoing(x=batch.x, addresses=addresses, weights=weights, _arena=arena, **options)
        handle = self._dispatcher.start_dispatch(outgoing)
        self.in_flight += 1
        try:
            yield
            arrived = self._dispatcher.finish_dispatch(handle)
            with self._releasing(handle):
                self._check(arrived, batch.keeps)
                dispatched = self._lay_out(arrived, outgoing, arena)
                y = compute(dispatched)
            if y is None or out is None:
                self._dispatcher.release(handle)
                return dispatched
            self._dispatcher.start_combine(handle, y, dispatched.positions, None)
            yield
            self._dispatcher.finish_combine(handle, out)
            return dispatched
        finally:
            self.in_flight -= 1

    def carry_back(self, gradient: Tensor, kept: Kept, arena: Arena, compute: Backward, out: Tensor) -> Tensor:
        weights = torch.zeros(kept.addresses.shape, dtype=torch.float32, device=self.device)
        handle = self._dispatcher.start_dispatch(
            Outgoing(
                x=gradient, addresses=kept.addresses, weights=weights, keeps=True, memo=kept.traffic.memo, _arena=arena
            )
        )
        arrived = cast(Arrived, self._dispatcher.finish_dispatch(handle))
        with self._releasing(handle):
            self._check(arrived, True)
            tokens = arrived.tokens
            if arrived.places is not None or not has_aligned_rows(tokens[0]):
                tokens = arena.quantized((len(arrived.ids), self.config.hidden))
                self.kernels.place_rows(arrived.tokens, arrived.places, tokens)
            of_rows, of_slots = compute(tokens)
        self._dispatcher.start_combine(handle, cast(Tensor, of_rows), kept.positions, of_slots)
        return cast(Tensor, self._dispatcher.finish_combine(handle, out))

    @contextmanager
    def _releasing(self, handle: Any) -> Iterator[None]:
        """If the experts fail, as for lack of memory, the transport may still be able to tell the peers."""
        try:
            yield
        except Exception:
            self._dispatcher.release(handle)
            raise

    def _check(self, arrived: Arrived | ExpertRows, keeps: bool) -> None:
        if not type(self._dispatcher).__module__.startswith("moe_dispatch."):
            check_arrivals(arrived, self._dispatcher.setup, keeps)

    def _table_of(self, placement: Placement) -> Tensor:
        table = placement.address_table(self._link.rank, self.config.shared)
        return torch.tensor(table, dtype=torch.int32, device="cpu")

    def _lay_out(self, arrived: Arrived | ExpertRows, outgoing: Outgoing, arena: Arena) -> Dispatched:
        # A call that does not wait has room for every rank's slots, but with even routing gets as many as one sends.
        expected = None
        if not self.waits(outgoing.masked):
            tokens = len(outgoing.x) or self.token_limit(outgoing.masked)
            expected = -(-tokens * self.config.slots // max(len(self._load), 1))
        if isinstance(arrived, ExpertRows):
            return self._as_they_lie(arrived, arena, expected)
        rows, kept = arrived.rows, None
        if outgoing.keeps:
            memo = Traffic.padded(arrived.memo, self._link.size)
            kept = self._new_kept(len(arrived.ids), self.config.slots, rows, Traffic(len(outgoing.x), memo))
            kept.addresses.copy_(outgoing.addresses)
            layout, positions = self._layout_in(kept, arena), kept.positions
        else:
            layout = self._new_layout(rows, arrived.tokens if self._gathers(rows, expected) else None, arena, expected)
            positions = arena.dense(arrived.ids.shape)
        self.kernels.route_many(
            arena.dense, arrived.ids, positions, layout.counts, 0, self._bad_id.word, self._load, layout.progress
        )
        self.kernels.place_rows(arrived.tokens, arrived.places, layout.rows, (positions, arrived.weights, layout))
        return Dispatched(layout, (rows,), positions, arrived.more, kept)

    def _as_they_lie(self, arrived: ExpertRows, arena: Arena, expected: int | None) -> Dispatched:
        (values, scales), weights, experts = arrived.rows, arrived.row_weights, len(self._load)
        shape, counts = values.shape[:-1], arrived.counts[:experts]
        if values.dim() == 3:
            values, scales, weights = values[:experts], scales[:experts], None if weights is None else weights[:experts]
        self._load += counts
        layout = Layout((values, scales), counts, weights, arena.dense((PROGRESS_WORDS,)), expected)
        return Dispatched(layout, shape, None, arrived.more)
