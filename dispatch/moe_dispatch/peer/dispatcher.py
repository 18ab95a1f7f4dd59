"""Dispatch and combine by stores into a node's other ranks. `moe_kernels.peer_layout` explains the protocol.

The kernels read every count on the device. In a contiguous call the host also reads the totals, so that the call takes
only the memory that it needs and can run in chunks. It does not in a capture, or if the layer states `max_rows`.
"""

import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moe_dispatch.collective.dispatcher import CollectiveDispatcher
from moe_dispatch.communicator import is_capturing, refusal
from moe_dispatch.ep_group import EPGroup
from moe_dispatch.interface import Arrived, Dispatcher, Outgoing, Setup
from moe_dispatch.peer.buffers import BufferPool
from moe_dispatch.peer.report import clash, error_of
from moe_dispatch.steps import StepCheck
from moe_kernels.backend import group_kernels_for
from moe_kernels.checks import Fault
from moe_kernels.peer_layout import COMBINE, DISPATCH, SEQUENCE_BITS, TOTALS, BufferSizes, Flag, PhaseEnd

_NO_LIMIT = 2**31 - 1
_OWN = -1  # starts the memo of an exchange that did not fall back to `collective`


@dataclass
class _Handle:
    outgoing: Outgoing
    buffer: Any = None  # the `SymmetricBuffer` that this exchange holds
    buffer_layout: Any = None
    phase_end: Any = None
    places: Any = None
    sent: torch.cuda.Event | None = None  # on the side stream
    replies: tuple[Tensor | None, ...] = (None,)  # held until they are sent; the slot values come last
    fallback: Any = None  # the collective's handle, if it carries this exchange


class PeerDispatcher(Dispatcher):
    _compares_tags = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._ep_group = EPGroup.of(setup.group, setup.timeout)
        self._communicator, self._kernels = self._ep_group.communicator, group_kernels_for(setup.device)
        capacity = max(setup.max_tokens, setup.max_decode_tokens)
        self._sizes = BufferSizes(self._communicator.size, capacity, setup.hidden, setup.slots, setup.batch_invariant)
        self._summing = self._sizes._replace(by_slot=False)  # a gradient's replies are always sums
        self._largest = max(self._sizes, self._summing, key=lambda sizes: sizes.replies_a_token)
        self._pool = self._ep_group.shared(
            (BufferPool, setup.device), lambda: BufferPool(setup.device, self._ep_group.new_missing_ranks(setup.device))
        )
        self._pool.idle_buffer(self._communicator, self._largest)
        self._first = self._pool.first_buffer(self._largest)  # saves a warm call the search
        self._report, self._mismatch = Fault(setup.device), StepCheck(self._ep_group, setup.device).mismatch
        self._collective = CollectiveDispatcher(setup)  # for a call with gradients that the memory cannot hold

    def waits(self, masked: bool) -> bool:
        return not (masked or self.setup.max_rows or is_capturing(self.setup.device))

    def take_error(self) -> Exception | None:
        report = self._report.take()
        if self._mismatch:  # the fallback may have met it
            return self._communicator.fail()
        if (failure := self._pool.failure(self._communicator)) or not report:
            return failure
        return error_of(report, range(self._communicator.size), self.setup.max_rows)

    def start_dispatch(self, outgoing: Outgoing) -> _Handle:
        if failure := self._pool.failure(self._communicator):
            raise failure
        if outgoing.memo is not None and outgoing.memo[0] != _OWN:
            return _Handle(outgoing, fallback=self._collective.start_dispatch(outgoing))
        buffer = self._pool.idle_buffer(self._communicator, self._largest)
        sizes = self._sizes if outgoing.memo is None else self._summing
        fixed, oversize = outgoing.memo is not None or not self.waits(outgoing.masked), len(outgoing.x) > sizes.capacity
        flags = Flag.FIXED * fixed | Flag.OVERSIZE * oversize | Flag.MORE * outgoing.more
        flags |= Flag.REFUSED * outgoing.refused
        x, addresses = (outgoing.x[:0], outgoing.addresses[:0]) if oversize else (outgoing.x, outgoing.addresses)
        reply_rows = outgoing._arena.dense((len(x), sizes.replies_a_token))
        capacity = self._capacity(outgoing) if fixed else (_NO_LIMIT, _NO_LIMIT)
        words = self._pool.missing_on_host.word, self._report.word
        # Each buffer counts its own exchanges, so a backward pass also names its forward pass's buffer.
        tag = outgoing._tag | (0 if outgoing.memo is None else outgoing.memo[3] % 16 << SEQUENCE_BITS)
        phase_end = PhaseEnd(
            *(DISPATCH, Flag(flags), len(x), reply_rows, *capacity, self.setup.timeout, *words),
            tag=tag,
            sequence=outgoing._sequence,
            mismatch=self._mismatch.words,
        )
        handle = _Handle(outgoing, buffer, buffer.layout_for(sizes), phase_end)
        buffer.order.follow()
        buffer.busy = True
        with self._sending(handle):
            self._kernels.send_rows(
                handle.buffer_layout, x, addresses, outgoing.weights, self.setup.experts_per_rank, reply_rows
            )
        return handle

    def finish_dispatch(self, handle: _Handle) -> Arrived:
        if handle.fallback:
            return self._collective.finish_dispatch(handle.fallback)
        phase_end, flags = handle.phase_end, 0
        tokens, rows = phase_end.most_tokens, phase_end.most_rows
        if Flag.FIXED in phase_end.flags:
            self._await(handle, arrivals := self._new_arrivals(handle, tokens))
        else:
            self._await(handle)
            _, tokens, rows, flags, refusing = handle.buffer_layout.state[:TOTALS].tolist()
            error = self._pool.failure(self._communicator) or (clash() if flags & Flag.CLASH else None)
            if error or flags & (Flag.REFUSED | Flag.OVERSIZE):
                self.release(handle)
                if error or refusing:
                    raise error or refusal((refusing & -refusing).bit_length() - 1)
                return self._fall_back(handle)
            self._kernels.list_arrivals(handle.buffer_layout, *(arrivals := self._new_arrivals(handle, tokens)))
        handle.places, ids, weights = arrivals
        return Arrived(
            tokens=handle.buffer_layout.tokens,
            ids=ids,
            weights=weights,
            rows=rows,
            more=bool(flags & Flag.MORE),
            places=handle.places,
            memo=(_OWN, tokens, rows, self._pool.number_of(handle.buffer)),
            _sequence=handle.buffer.epoch,
        )

    def start_combine(self, handle: _Handle, y: Tensor, positions: Any, slot_values: Tensor | None) -> None:
        if handle.fallback:
            return self._collective.start_combine(handle.fallback, y, positions, slot_values)
        handle.phase_end = handle.phase_end._replace(phase=COMBINE, flags=Flag(0))
        handle.replies = y, positions, slot_values
        with self._sending(handle):
            self._kernels.reply_rows(handle.buffer_layout, y, handle.places, positions, slot_values)

    def finish_combine(self, handle: _Handle, out: Tensor) -> Tensor | None:
        if handle.fallback:
            return self._collective.finish_combine(handle.fallback, out)
        self._await(handle)
        handle.buffer.busy = False
        self._kernels.combine_rows(handle.buffer_layout.replies, handle.phase_end.reply_rows, out)
        if handle.replies[-1] is None:
            return None
        slot_values = handle.buffer_layout.field(self._communicator.rank, "slot_values")[: len(out)]
        return slot_values.where(handle.outgoing.addresses >= 0, 0)

    def release(self, handle: _Handle) -> None:
        if handle.fallback:
            return self._collective.release(handle.fallback)
        self._kernels.barrier(handle.buffer_layout, handle.phase_end._replace(phase=COMBINE, flags=Flag.ABANDONED))
        handle.buffer.busy = False

    def _replay_key(self, masked: bool) -> Hashable:
        if type(self) is not PeerDispatcher:  # a subclass may do more than launch our kernels
            return None
        if (not masked and self.waits(masked)) or self._report or self._pool.failure(self._communicator):
            return None
        buffer = self._pool.idle_buffer(self._communicator, self._largest) if self._first.busy else self._first
        buffer.order.follow()
        return id(buffer)

    def _capacity(self, outgoing: Outgoing) -> tuple[int, int]:
        """The most tokens and rows that an exchange takes if its host does not read their numbers."""
        setup = self.setup
        if outgoing.memo is not None:
            return outgoing.memo[1], outgoing.memo[2]
        tokens = self._communicator.size * (setup.max_decode_tokens if outgoing.masked else self._sizes.capacity)
        rows = min(tokens * setup.slots, _NO_LIMIT if outgoing.masked else setup.max_rows or _NO_LIMIT)
        return min(tokens, rows), rows

    @contextmanager
    def _sending(self, handle: _Handle) -> Iterator[None]:
        """Wraps a phase's stores. With overlap they and the barrier's signal run on a side stream, if there is one.

        Without overlap nothing is added: the barrier kernel that waits also signals.
        """
        side = self._pool.side_stream if handle.outgoing.overlapped else None
        if side is None:
            yield
            if handle.outgoing.overlapped:
                self._kernels.barrier(handle.buffer_layout, handle.phase_end, waits=False)
            return
        side.wait_stream(torch.cuda.current_stream(side.device))
        with torch.cuda.stream(side):
            yield
            self._kernels.barrier(handle.buffer_layout, handle.phase_end, waits=False)
            handle.sent = side.record_event()

    def _new_arrivals(self, handle: _Handle, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        """Their places, ids and weights."""
        arena, shape = handle.outgoing._arena, (tokens, self.setup.slots)
        return arena.dense(shape[:1]), arena.dense(shape), arena.dense(shape, torch.float32)

    def _await(self, handle: _Handle, arrivals: tuple[Tensor, Tensor, Tensor] | None = None) -> None:
        if handle.sent is not None:
            torch.cuda.current_stream(self.setup.device).wait_event(handle.sent)
        self._kernels.barrier(handle.buffer_layout, handle.phase_end, not handle.outgoing.overlapped, True, arrivals)

    def _fall_back(self, handle: _Handle) -> Arrived:
        warnings.warn("a call with gradients exceeds max_tokens, so it goes over 'collective'", stacklevel=1)
        handle.fallback = self._collective.start_dispatch(replace(handle.outgoing, overlapped=False))
        return replace(self._collective.finish_dispatch(handle.fallback), _sequence=handle.buffer.epoch)
