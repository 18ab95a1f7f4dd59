"""Moves one layer to another group, whose ranks bring any of its experts or none."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_dispatch.communicator import Communicator, together
from moe_kernels.activations import Gate
from moe_runtime.layer import wrappers
from moe_runtime.layer.byte_packing import fields_of, packed_bytes
from moe_runtime.layer.experts import Experts

Read = Callable[[int], tuple[Any, ...]]  # from an expert's id to the other arguments of `load_expert`


def held_experts(layer: Experts) -> list[int]:
    """Those that have weights, with the pieces of a shared expert."""
    store = layer._store
    return [] if store.device.type == "meta" else [expert for expert in store.experts if expert not in store.missing]


def placement_near(held: list[list[int]], experts: int, spare_slots: int) -> list[list[int]]:
    """Even shares, in which ranks keep what they hold where they can."""
    share, extra = divmod(experts + spare_slots, len(held))
    ranks, owns = sorted(range(len(held)), key=lambda rank: -len(held[rank])), list(map(set, held))
    room = {rank: share + (place < extra) for place, rank in enumerate(ranks)}
    placement, copies = [set[int]() for _ in held], [0] * experts

    def put(expert: int, candidates: list[int]) -> None:
        if room.get(rank := max(candidates, key=room.__getitem__, default=-1)):
            placement[rank].add(expert)
            room[rank] -= 1
            copies[expert] += 1

    holders = [[rank for rank in ranks if expert in owns[rank]] for expert in range(experts)]
    for expert in sorted(range(experts), key=lambda expert: len(holders[expert])):
        put(expert, holders[expert])
    for expert in range(experts):
        put(expert, [] if copies[expert] else ranks)
    for rank in ranks:
        others = sorted(set(range(experts)) - placement[rank], key=lambda e: (copies[e], e not in owns[rank]))
        for expert in others[: room[rank]]:
            put(expert, [rank])
    return list(map(sorted, placement))


def _parts(layer: Experts, expert: int) -> list[Tensor]:
    """Views of all that a local expert consists of."""
    index = layer._store.experts.index(expert)
    return [p.detach()[index] for p in layer.parameters()] if layer.trainable else layer._weights.bytes_of(index)


def _empty_twin(old: Experts, group: ProcessGroup | None, placement: Any, wanted: Any, device: torch.device) -> Experts:
    options = {field.name: getattr(old._config, field.name) for field in fields(old._config)}
    name, _, *numbers = old._config.activation
    options["activation"] = Gate(*numbers) if name == "swiglu" else name
    options |= {key: getattr(old, key) for key in ("workspace", "trainable", "gradient_scale")}
    if old.trainable:
        options |= {"dtype": old.down.dtype, "cache_weights": old._masters._cache is not None}
    options |= {"placement": placement, "timeout": old._sharding._timeout, "dispatcher": wanted if group else "auto"}
    new = Experts(group=group, device="meta", **options)
    new._sharding._wanted = wanted  # for a later group
    new.layout = old.layout  # a fault may have left the ranks with different ones
    new._leave_meta(device)
    for parameter, earlier in zip(new.parameters(), old.parameters(), strict=True):
        parameter.requires_grad_(earlier.requires_grad)
    return new


def _moves(held: list[list[int]], wanted: list[list[int]]) -> list[tuple[int, int, int]]:
    """From which rank, to which, and which expert: all that a rank lacks and another holds."""
    moves, owns = [], list(map(set, held))
    for target, experts in enumerate(wanted):
        for expert in sorted(set(experts) - owns[target]):
            if sources := [rank for rank, own in enumerate(owns) if expert in own]:
                moves.append((sources[(expert + target) % len(sources)], target, expert))
    return sorted(moves)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _transfer(old: Experts, new: Experts, moves: list[tuple[int, int, int]], communicator: Communicator) -> None:
    rank, device = communicator.rank, new._store.device
    leaving, coming = ([move for move in moves if move[side] == rank] for side in (0, 1))
    own = _parts(old, leaving[0][2]) if leaving else _parts(new, coming[0][2]) if coming else []
    width = max(communicator.gather(packed_bytes(own), device))
    with together(communicator, device, "make room for the experts that move"):
        outbox, inbox = (torch.empty(len(m), width, dtype=torch.uint8, device=device) for m in (leaving, coming))
        for row, (*_, expert) in zip(outbox, leaving, strict=True):
            _copy(fields_of(row, own), _parts(old, expert))
    sent = [sum(move[1] == other for move in leaving) for other in range(communicator.size)]
    received = [sum(move[0] == other for move in coming) for other in range(communicator.size)]
    communicator.all_to_all(inbox, outbox, received, sent)
    communicator.gather(None, device)  # on NCCL, only a wait shows that the exchange has not failed
    for row, (*_, expert) in zip(inbox, coming, strict=True):
        _copy(_parts(new, expert), fields_of(row, own))
        new._store.missing.discard(expert)


@torch.inference_mode(False)
@torch.no_grad()
def regroup_layer(
    layer: Experts,
    group: ProcessGroup | None,
    held: list[list[int]],
    spare_slots: int,
    wanted: Any,
    read: Read,
    device: torch.device,
) -> None:
    """`held` is each rank's `held_experts`. The layer changes only once this rank has all of its new share."""
    placement = placement_near(held, layer._config.num_experts, spare_slots)
    new = _empty_twin(layer, group, placement, wanted, device)
    store, ep_group = new._store, new._sharding.ep_group
    communicator = ep_group.communicator if ep_group else None
    if communicator and (moves := _moves(held, [[*own, *store.shared] for own in placement])):
        _transfer(layer, new, moves, communicator)
    with together(communicator, device, "take over its experts"):
        for expert in store.missing.intersection(held[new._sharding.rank]):
            _copy(_parts(new, expert), _parts(layer, expert))
            store.missing.discard(expert)
        for expert in sorted(store.missing):
            new.load_expert(expert, *read(expert))
        store.finish_load()
    for name in ("_config", "_sharding", "_runner", "_parameters", "_masters" if layer.trainable else "_modules"):
        vars(layer)[name] = vars(new)[name]
    wrappers._spread.discard(layer)
    wrappers.guard(layer)
