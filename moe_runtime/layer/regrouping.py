"""Moves one layer to another group, whose ranks bring any of its experts or none."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from moe_dispatch.communicator import Communicator, together
from moe_kernels.activations import Gate
from moe_runtime.layer import optimizer_state, wrappers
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


class _Share(NamedTuple):
    """A rank's experts, with the optimisers' state of each parameter."""

    layer: Experts
    states: list[dict[str, Any]]

    def parts(self, expert: int) -> list[Tensor]:
        """Views of all that a local expert consists of."""
        layer, index = self.layer, self.layer._store.experts.index(expert)
        if not layer.trainable:
            return layer._weights.bytes_of(index)
        return [stack.detach()[index] for stack in (*layer.parameters(), *optimizer_state.stacks_in(self.states))]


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


def _transfer(old: _Share, new: _Share, moves: list[tuple[int, int, int]], communicator: Communicator) -> None:
    rank, device = communicator.rank, new.layer._store.device
    leaving, coming = ([move for move in moves if move[side] == rank] for side in (0, 1))
    own = old.parts(leaving[0][2]) if leaving else new.parts(coming[0][2]) if coming else []
    width = max(communicator.gather(packed_bytes(own), device))
    with together(communicator, device, "make room for the experts that move"):
        outbox, inbox = (torch.empty(len(m), width, dtype=torch.uint8, device=device) for m in (leaving, coming))
        for row, (*_, expert) in zip(outbox, leaving, strict=True):
            _copy(fields_of(row, own), old.parts(expert))
    sent = [sum(move[1] == other for move in leaving) for other in range(communicator.size)]
    received = [sum(move[0] == other for move in coming) for other in range(communicator.size)]
    communicator.all_to_all(inbox, outbox, received, sent)
    communicator.gather(None, device)  # on NCCL, only a wait shows that the exchange has not failed
    for row, (*_, expert) in zip(inbox, coming, strict=True):
        _copy(new.parts(expert), fields_of(row, own))
        new.layer._store.missing.discard(expert)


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
    optimizers: Sequence[Optimizer],
    description: optimizer_state.Description,
) -> None:
    """`held` is each rank's `held_experts`. The layer changes only once this rank has all of its new share."""
    placement = placement_near(held, layer._config.num_experts, spare_slots)
    twin = _empty_twin(layer, group, placement, wanted, device)
    old = _Share(layer, optimizer_state.states_of(layer, optimizers))
    new = _Share(twin, optimizer_state.new_states(twin, description))
    store, ep_group = twin._store, twin._sharding.ep_group
    communicator = ep_group.communicator if ep_group else None
    if communicator and (moves := _moves(held, [[*own, *store.shared] for own in placement])):
        _transfer(old, new, moves, communicator)
    with together(communicator, device, "take over its experts"):
        for expert in store.missing.intersection(held[twin._sharding.rank]):
            _copy(new.parts(expert), old.parts(expert))
            store.missing.discard(expert)
        for expert in sorted(store.missing):
            twin.load_expert(expert, *read(expert))
        store.finish_load()
    optimizer_state.hand_over(layer, twin, new.states, optimizers)
    for name in ("_config", "_sharding", "_runner", "_parameters", "_masters" if layer.trainable else "_modules"):
        vars(layer)[name] = vars(twin)[name]
    wrappers._spread.discard(layer)
    wrappers.guard(layer)
