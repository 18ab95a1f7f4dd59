"""Counts a live layer's load, and moves its experts between the ranks."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from moe_dispatch.communicator import Communicator, PeerError, is_capturing
from moe_dispatch.tags import Kind
from moe_runtime.layer.byte_packing import fields_of, packed_bytes
from moe_runtime.layer.group import GroupPipeline
from moe_runtime.layer.runner import Runner
from moe_runtime.layer.sharding import digest_of
from moe_runtime.layer.weights import QuantizedStore
from moe_scheduling.moves import Move, moves_between
from moe_scheduling.placement import Placement, resolve_placement
from moe_scheduling.planning import plan_placement

TakeFormat = Callable[[str], object]


def expert_load(runner: Runner, reset: bool) -> Tensor:
    with runner.sharding.lock:
        return _load_on_all_ranks(runner, reset)


def _load_on_all_ranks(runner: Runner, reset: bool) -> Tensor:
    sharding, pipeline = runner.sharding, runner.pipeline()
    if is_capturing(device := pipeline.device):
        raise RuntimeError("a CUDA graph is being captured; the load can only be read outside it")
    if isinstance(pipeline, GroupPipeline):
        pipeline.barrier(Kind.LOAD)
    load = torch.zeros(runner.config.num_experts, dtype=torch.int64, device=device)
    load[sharding.local_experts] = sharding.load
    if reset:
        sharding.load.zero_()
    if sharding.ep_group is None:
        return load.cpu()
    _, loads = sharding.ep_group.communicator.exchange_lists(load.expand(sharding.ranks, -1))
    return torch.tensor(loads, device="cpu").sum(0)


def _checked(runner: Runner, placement: Any) -> Placement:
    sizes, pipeline = [len(experts) for experts in runner.sharding.placement.experts_by_rank], runner.pipeline()
    new = resolve_placement(placement, runner.config.num_experts, len(sizes), replicas=True)
    if (given := [len(experts) for experts in new.experts_by_rank]) != sizes:
        raise ValueError(f"placement gives the ranks {given} experts; it must keep their {sizes} slots")
    if runner.store.missing:
        raise ValueError(f"experts {sorted(runner.store.missing)} have no weights; load them before a rebalance")
    if isinstance(pipeline, GroupPipeline) and pipeline.in_flight:
        raise ValueError("a call that start() began is in flight; finish it before a rebalance")
    return new


class _Transfer:
    """One rank's part in the moves. Nothing is overwritten until all has arrived."""

    def __init__(self, moves: list[Move], communicator: Communicator, weights: QuantizedStore) -> None:
        self._communicator, self._weights = communicator, weights
        own = communicator.rank
        leaving = [move for move in sorted(moves, key=lambda move: move.to_rank) if move.from_rank == own]
        self._coming = [move for move in sorted(moves, key=lambda move: move.from_rank) if move.to_rank == own]
        self._sent = [sum(move.to_rank == rank for move in leaving) for rank in range(communicator.size)]
        self._received = [sum(move.from_rank == rank for move in self._coming) for rank in range(communicator.size)]
        width = packed_bytes(weights.bytes_of(0)) if weights.experts else 16
        self._outbox, self._inbox = (
            torch.empty((len(rows), width), dtype=torch.uint8, device=weights.device)
            for rows in (leaving, self._coming)
        )
        for row, move in zip(self._outbox, leaving, strict=True):
            parts = weights.bytes_of(move.from_index)
            for field, part in zip(fields_of(row, parts), parts, strict=True):
                field.copy_(part)

    def deliver(self) -> None:
        self._communicator.all_to_all(self._inbox, self._outbox, self._received, self._sent)
        # On NCCL, only a wait shows that the exchange has not failed.
        self._communicator.gather(None, self._weights.device)
        for row, move in zip(self._inbox, self._coming, strict=True):
            parts = self._weights.bytes_of(move.to_index)
            for part, field in zip(parts, fields_of(row, parts), strict=True):
                part.copy_(field)


def _share_format(runner: Runner, communicator: Communicator, take_format: TakeFormat) -> None:
    """Experts move as bytes, and a load may have changed the format of FP8 on only some ranks."""
    device = runner.pipeline().device
    if len(set(communicator.gather(runner.config.weight_format, device))) > 1:
        take_format("fp8")
        communicator.agree({"weight_format": runner.config.weight_format}, device)


def rebalance(runner: Runner, weights: QuantizedStore, placement: Any, take_format: TakeFormat) -> None:
    with runner.sharding.lock:
        _rebalance(runner, weights, placement, take_format)


@torch.inference_mode()  # the caller's shards may have been made in it
def _rebalance(runner: Runner, weights: QuantizedStore, placement: Any, take_format: TakeFormat) -> None:
    sharding, device, load = runner.sharding, runner.pipeline().device, expert_load(runner, reset=False)
    if sharding.ep_group is None:  # every expert is here, and their order does not matter
        _checked(runner, placement)
        sharding.load.zero_()
        return
    communicator, old = sharding.ep_group.communicator, sharding.placement
    _share_format(runner, communicator, take_format)
    topology, failure = sharding.ep_group.topology(device), None
    try:
        if placement is None:
            spare = sum(map(len, old.experts_by_rank)) - len(load)
            placement = plan_placement(load, communicator.size, spare, topology.even_nodes, old)
        new = _checked(runner, placement)
        moves = moves_between(old, new, topology.nodes)
        transfer = _Transfer(moves, communicator, weights)
    except (TypeError, ValueError, torch.OutOfMemoryError) as error:
        failure = error
    failed = communicator.gather(failure is not None, device)
    if any(failed):
        raise failure or PeerError(f"rank {failed.index(True)} cannot rebalance; the error raised there says why")
    communicator.agree(digest_of(new), device)
    if moves:
        transfer.deliver()
    sharding.placement, weights.experts = new, [*new.experts_by_rank[communicator.rank], *weights.shared]
    cast(GroupPipeline, runner.pipeline()).place(new)
    sharding.load.zero_()
