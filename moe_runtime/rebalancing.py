"""Counts a live layer's load, and moves its experts between the ranks."""

from typing import Any, cast

import torch
from torch import Tensor

from moe_dispatch.courier import Courier
from moe_dispatch.group import GroupCourier
from moe_dispatch.link import Link, PeerError, is_capturing
from moe_dispatch.topology import topology_of
from moe_runtime.parcels import fields_of, parcel_bytes
from moe_runtime.transport import Transport, digest_of
from moe_runtime.weights import ExpertWeights
from moe_scheduling.moves import Move, moves_between
from moe_scheduling.placement import Placement, resolve_placement
from moe_scheduling.planning import plan_placement


def expert_load(transport: Transport, courier: Courier, reset: bool) -> Tensor:
    link, device = transport.link, courier.device
    if is_capturing(device):
        raise RuntimeError("a CUDA graph is being captured; the load can only be read outside it")
    load = torch.zeros(courier.config.num_experts, dtype=torch.int64, device=device)
    load[transport.local_experts] = courier.load
    if reset:
        courier.load.zero_()
    if link is None:
        return load.cpu()
    return torch.tensor(link.exchange_lists(load.expand(link.size, -1))[1], device="cpu").sum(0)


def _checked(transport: Transport, courier: Courier, weights: ExpertWeights, placement: Any) -> Placement:
    sizes = [len(experts) for experts in transport.placement.experts_by_rank]
    new = resolve_placement(placement, courier.config.num_experts, len(sizes), replicas=True)
    if (given := [len(experts) for experts in new.experts_by_rank]) != sizes:
        raise ValueError(f"placement gives the ranks {given} experts; it must keep their {sizes} slots")
    if weights.missing:
        raise ValueError(f"experts {sorted(weights.missing)} have no weights; load them before a rebalance")
    if courier.in_flight:
        raise ValueError("a call that start() began is in flight; finish it before a rebalance")
    return new


class _Shipment:
    """One rank's part in the moves. Nothing is overwritten until all has arrived."""

    def __init__(self, moves: list[Move], link: Link, weights: ExpertWeights) -> None:
        self._link, self._weights = link, weights
        leaving = [move for move in sorted(moves, key=lambda move: move.to_rank) if move.from_rank == link.rank]
        self._coming = [move for move in sorted(moves, key=lambda move: move.from_rank) if move.to_rank == link.rank]
        self._sent = [sum(move.to_rank == rank for move in leaving) for rank in range(link.size)]
        self._received = [sum(move.from_rank == rank for move in self._coming) for rank in range(link.size)]
        width = parcel_bytes(weights.bytes_of(0)) if weights.experts else 16
        self._outbox, self._inbox = (
            torch.empty((len(rows), width), dtype=torch.uint8, device=weights.device)
            for rows in (leaving, self._coming)
        )
        for row, move in zip(self._outbox, leaving, strict=True):
            parts = weights.bytes_of(move.from_index)
            for field, part in zip(fields_of(row, parts), parts, strict=True):
                field.copy_(part)

    def deliver(self) -> None:
        self._link.all_to_all(self._inbox, self._outbox, self._received, self._sent)
        self._link.gather(None, self._weights.device)  # on NCCL, only a wait shows that the exchange has not failed
        for row, move in zip(self._inbox, self._coming, strict=True):
            parts = self._weights.bytes_of(move.to_index)
            for part, field in zip(parts, fields_of(row, parts), strict=True):
                part.copy_(field)


@torch.inference_mode()  # the caller's shards may have been made in it
def rebalance(transport: Transport, courier: Courier, weights: ExpertWeights, placement: Any) -> None:
    link, old, device = transport.link, transport.placement, courier.device
    load = expert_load(transport, courier, reset=False)
    if link is None:  # every expert is here, and their order does not matter
        _checked(transport, courier, weights, placement)
        courier.load.zero_()
        return
    topology, failure = topology_of(link, device), None
    try:
        if placement is None:
            spare = sum(map(len, old.experts_by_rank)) - len(load)
            placement = plan_placement(load, link.size, spare, topology.even_nodes, old)
        new = _checked(transport, courier, weights, placement)
        moves = moves_between(old, new, topology.nodes)
        shipment = _Shipment(moves, link, weights)
    except (TypeError, ValueError, torch.OutOfMemoryError) as error:
        failure = error
    failed = link.gather(failure is not None, device)
    if any(failed):
        raise failure or PeerError(f"rank {failed.index(True)} cannot rebalance; the error raised there says why")
    link.agree(digest_of(new), device)
    if moves:
        shipment.deliver()
    transport.placement, weights.experts = new, [*new.experts_by_rank[link.rank], *weights.shared]
    cast(GroupCourier, courier).place(new)
    courier.load.zero_()
