"""The second level: relays store the tokens that they have received on their node's ranks, and get the replies.

It is `peer`'s protocol, with `peer`'s kernels. But `send_rows` quantises, and these tokens are in FP8 already. So it
sends only their routing, beside a row of one unused value, and `place_rows` stores the real rows before the barrier.

Both phases of an exchange lie within one step of a call, so one buffer serves any number of calls in flight.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_dispatch.collective.message import Messages
from moe_dispatch.communicator import PeerError
from moe_dispatch.ep_group import EPGroup
from moe_dispatch.hierarchical.routes import Routes
from moe_dispatch.interface import Arrived, Outgoing, Setup
from moe_dispatch.peer.report import report_of
from moe_dispatch.peer.symmetric import share
from moe_dispatch.tags import Mismatch
from moe_kernels.backend import group_kernels_for
from moe_kernels.formats import FP8, Quantized
from moe_kernels.peer_layout import (
    COMBINE,
    DISPATCH,
    HEADER_BYTES,
    STATE_WORDS,
    BufferLayout,
    BufferSizes,
    Flag,
    PhaseEnd,
)
from moe_kernels.records import Relayed
from moe_scheduling.streams import StreamOrder


def _node_sizes(routes: Routes, node: int, tokens: int, hidden: int, slots: int, by_slot: bool) -> BufferSizes:
    return BufferSizes(len(routes.members[node]), routes.most_sources(node) * tokens, hidden, slots, by_slot)


def buffer_bytes(routes: Routes, tokens: int, hidden: int, slots: int, by_slot: bool) -> tuple[int, int, int]:
    """For the routing, the rows and the replies. All nodes take the most that any needs, so all allocate together."""
    every = [
        _node_sizes(routes, node, tokens, hidden, slots, replies_by_slot)
        for node in range(len(routes.members))
        for replies_by_slot in {False, by_slot}  # a gradient's replies are always sums
    ]
    return (
        max(sizes._replace(hidden=1).nbytes(DISPATCH) for sizes in every),
        max(sizes.nbytes(DISPATCH) for sizes in every),
        max(sizes.nbytes(COMBINE) for sizes in every),
    )


class _NodeBuffer:
    """A block on each of the node's ranks: the headers, the routing, the rows and the replies, in this order."""

    def __init__(self, ep_group: EPGroup, routes: Routes, device: torch.device, capacity: tuple[int, int, int]) -> None:
        self.capacity, self.order = capacity, StreamOrder(device)
        self.state, self.missing = (torch.zeros(size, dtype=torch.int32, device=device) for size in (STATE_WORDS, 1))
        self.missing_on_host = ep_group.new_missing_ranks(device)
        self.mismatch = Mismatch(len(routes.neighbours), device)
        self.memory = share(ep_group.communicator, device, HEADER_BYTES + sum(capacity), routes.neighbours)


def _buffer_for(needed: tuple[int, int, int], ep_group: EPGroup, routes: Routes, device: torch.device) -> _NodeBuffer:
    """The group's first that is large enough, or a new one. Buffers last as long as the process group."""
    buffers: list[_NodeBuffer] = ep_group.shared((_NodeBuffer, device), list)
    for buffer in buffers:
        if all(size <= capacity for size, capacity in zip(needed, buffer.capacity, strict=True)):
            return buffer
    buffers.append(_NodeBuffer(ep_group, routes, device, needed))
    return buffers[-1]


class _Layouts:
    """A buffer, as it looks to one kind of exchange."""

    def __init__(self, buffer: _NodeBuffer, sizes: BufferSizes, index: int) -> None:
        rows_start, replies_start = buffer.capacity[0], HEADER_BYTES + sum(buffer.capacity[:2])
        rest = replies_start, buffer.state, buffer.missing
        # The routing's fields come first in a layout, so these two have them at the same offsets.
        self.sending = BufferLayout(sizes._replace(hidden=1), index, buffer.memory, *rest)
        self.replying = BufferLayout(sizes, index, buffer.memory, *rest)
        rows = BufferLayout(sizes, index, [block[rows_start:] for block in buffer.memory], HEADER_BYTES, *rest[1:])
        own = slice(index * sizes.capacity, (index + 1) * sizes.capacity)
        self.arrived = rows.tokens
        self.targets: list[Quantized] = [  # where this rank's rows go on each rank
            (rows.field(rank, "values")[own, : sizes.hidden].view(FP8), rows.field(rank, "scales")[own])
            for rank in range(sizes.ranks)
        ]


@dataclass
class NodeExchange:
    layouts: _Layouts
    phase_end: PhaseEnd
    addresses: Tensor  # of the relayed tokens' slots within the node, or -1
    places: Tensor  # of the arrivals


class NodeLevel:
    """One layer's exchanges within this rank's node. All of the group's ranks build it together."""

    def __init__(self, setup: Setup, ep_group: EPGroup, routes: Routes) -> None:
        self._setup, self._communicator, self._routes = setup, ep_group.communicator, routes
        self._kernels, device, each = group_kernels_for(setup.device), setup.device, setup.experts_per_rank
        shape = max(setup.max_tokens, setup.max_decode_tokens), setup.hidden, setup.slots
        self._buffer = _buffer_for(buffer_bytes(routes, *shape, setup.batch_invariant), ep_group, routes, device)
        self._forward, self._backward = (
            _Layouts(self._buffer, _node_sizes(routes, routes.node, *shape, by_slot), routes.index)
            for by_slot in (setup.batch_invariant, False)
        )
        table = torch.full((self._communicator.size, each), -1, dtype=torch.int32, device="cpu")
        table[routes.neighbours] = torch.arange(len(routes.neighbours) * each, device="cpu").view(-1, each).int()
        self._addresses_here = table.flatten().to(device)
        self._unused = torch.zeros(self._forward.sending.sizes.capacity, 1, dtype=torch.bfloat16, device=device)

    @property
    def epoch(self) -> Tensor:
        """int32 [1]: the number of the buffer's latest exchange, which is the same on every node."""
        return self._buffer.state[:1]

    @property
    def missing(self) -> Tensor:
        """int32 [1], on the device. It is not 0 once a barrier has timed out, or met another tag."""
        return self._buffer.missing

    def follow(self) -> None:
        """Makes the current stream wait for the buffer's last user."""
        self._buffer.order.follow()

    def failure(self) -> PeerError | None:
        """The communicator's, if a neighbour has missed a barrier. The next header names one that is out of step."""
        if self._buffer.missing_on_host and not self._buffer.mismatch:
            return self._communicator.fail(self._buffer.missing_on_host.describe(self._routes.neighbours))
        return None

    def dispatch(
        self, outgoing: Outgoing, inbox: Messages, headers: Tensor | None, most: tuple[int, int], report: Tensor
    ) -> tuple[NodeExchange, Arrived]:
        """Sends the relayed tokens on, and waits for this rank's own on the device.

        Args:
            headers: Those ahead of the messages, unless the host has compared their tags.
            most: The most tokens and rows that may arrive here.
            report: An int64 on the device, which gets what goes wrong in the node. See `PhaseEnd`.
        """
        kernels, arena, setup, buffer = self._kernels, outgoing._arena, self._setup, self._buffer
        layouts, count = self._forward if outgoing.memo is None else self._backward, len(inbox.buffer)
        addresses, weights = arena.dense((count, setup.slots)), arena.dense((count, setup.slots), torch.float32)
        sent, rows, each = arena.dense((len(self._routes.neighbours), count)), inbox.rows, setup.experts_per_rank
        routing, relayed = (inbox.addresses, inbox.weights), Relayed(addresses, weights, sent)
        first_report = report_of(Flag.REFUSED, self._routes.index) * outgoing.refused
        kernels.route_relayed(routing, rows[1], headers, self._addresses_here, each, relayed, (report, first_report))
        reply_rows = arena.dense((count, layouts.sending.sizes.replies_a_token))
        shape = most[0], setup.slots  # allocated first: an error between the two barriers would leave the others there
        places, ids, arrived_weights = arena.dense(shape[:1]), arena.dense(shape), arena.dense(shape, torch.float32)
        phase_end = PhaseEnd(
            *(DISPATCH, Flag.FIXED, count, reply_rows, *most, setup.timeout, buffer.missing_on_host.word, report),
            tag=outgoing._tag,
            mismatch=buffer.mismatch.words,
        )

        self.follow()
        kernels.send_rows(layouts.sending, self._unused[:count], addresses, weights, each, reply_rows)
        for step in range(len(sent)):  # each begins with itself, so that they do not all write to one rank at once
            rank = (self._routes.index + step) % len(sent)
            kernels.place_rows(rows, sent[rank], layouts.targets[rank])
        self._barrier(layouts, phase_end, (places, ids, arrived_weights))
        arrived = Arrived(tokens=layouts.arrived, ids=ids, weights=arrived_weights, rows=most[1], places=places)
        return NodeExchange(layouts, phase_end, addresses, places), arrived

    def combine(self, exchange: NodeExchange, y: Tensor, positions: Any, slot_values: Tensor | None) -> None:
        """Stores this rank's replies on their relays, and waits on the device for those that it has to relay."""
        self._kernels.reply_rows(exchange.layouts.replying, y, exchange.places, positions, slot_values)
        self._barrier(exchange.layouts, exchange.phase_end._replace(phase=COMBINE, flags=Flag(0)))

    def release(self, exchange: NodeExchange) -> None:
        """Takes the place of `combine`."""
        self._barrier(exchange.layouts, exchange.phase_end._replace(phase=COMBINE, flags=Flag.ABANDONED))

    def slot_values(self, exchange: NodeExchange) -> Tensor:
        """Those of the relayed tokens, with zeros for the slots of other nodes."""
        values = exchange.layouts.replying.field(self._routes.index, "slot_values")[: len(exchange.addresses)]
        return values.where(exchange.addresses >= 0, 0)

    def _barrier(
        self, layouts: _Layouts, phase_end: PhaseEnd, arrivals: tuple[Tensor, Tensor, Tensor] | None = None
    ) -> None:
        """On gloo the host waits anyway. It does so on the neighbours' connections, which tell of a death at once."""
        communicator, neighbours = self._communicator, self._routes.neighbours
        if not communicator.is_nccl(self._setup.device):
            sizes = [int(rank in neighbours) for rank in range(communicator.size)]
            inbox, outbox = torch.zeros(2, len(neighbours), dtype=torch.uint8, device=self._setup.device)
            communicator.all_to_all(inbox, outbox, sizes, sizes)
        self._kernels.barrier(layouts.replying, phase_end, arrivals=arrivals)
