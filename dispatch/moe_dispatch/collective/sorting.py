"""Where each token's messages, and each slot's reply, lie in buffers that are sorted by destination."""

import torch
from torch import Tensor

from moe_kernels.backend import group_kernels_for
from moe_kernels.launch_cache import host_step
from moe_scheduling.workspace import Arena


class Sorter:
    """`owners` is int32 [T, S]: each slot's destination, or -1. Positions come with each destination's count."""

    def __init__(self, destination_of_rank: list[int], experts_per_rank: int, device: torch.device) -> None:
        self._kernels = group_kernels_for(device)
        self._table = torch.tensor(destination_of_rank, dtype=torch.int32, device=device)
        self._table = self._table.repeat_interleave(experts_per_rank)
        self.destinations = torch.arange(max(destination_of_rank) + 1, dtype=torch.int32, device=device)
        self._none = torch.full_like(self.destinations, -1)

    def owners(self, addresses: Tensor, arena: Arena) -> Tensor:
        self._kernels.look_up(addresses, self._table, owners := arena.dense(addresses.shape))
        return owners

    def tokens(self, owners: Tensor, capacity: int, arena: Arena) -> tuple[Tensor, Tensor]:
        """[T, destinations]. With a `capacity`, destination d's messages start at d * capacity."""
        visited = arena.dense((len(owners), len(self.destinations)))
        host_step(_list_visits, owners.unsqueeze(2), self.destinations, self._none, visited)
        return self.slots(visited, arena, capacity)

    def slots(self, owners: Tensor, arena: Arena, capacity: int = 0) -> tuple[Tensor, Tensor]:
        """[T, S]."""
        positions, counts = arena.dense(owners.shape), arena.dense(self.destinations.shape)
        self._kernels.sort_many_by_expert(arena.dense, owners, positions, counts, capacity)
        return positions, counts


def _list_visits(owners: Tensor, destinations: Tensor, none: Tensor, out: Tensor) -> None:
    torch.where((owners == destinations).any(1), destinations, none, out=out)


def padded_slot_positions(owners: Tensor, message_positions: Tensor, arena: Arena) -> Tensor:
    """Where each slot's reply lies when every message gets a row back for each slot."""
    host_step(_list_slots, owners, message_positions, out := arena.dense(owners.shape))
    return out


def _list_slots(owners: Tensor, message_positions: Tensor, out: Tensor) -> None:
    messages = message_positions.gather(1, owners.clamp(min=0).long())
    slots = torch.arange(owners.shape[1], dtype=torch.int32, device=owners.device)
    torch.add(slots, messages, alpha=owners.shape[1], out=out).masked_fill_(owners < 0, -1)
