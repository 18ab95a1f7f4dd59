"""Where each token's messages, and each slot's reply, lie in buffers that are sorted by destination."""

import torch
from torch import Tensor

from moe_kernels.backend import group_kernels_for
from moe_scheduling.workspace import Arena


class Sorter:
    """`owners` is int32 [T, S]: each slot's destination, or -1. The methods return positions, and the counts."""

    def __init__(self, destinations: int, device: torch.device) -> None:
        self._kernels = group_kernels_for(device)
        self.destinations = torch.arange(destinations, dtype=torch.int32, device=device)
        self._none = torch.full_like(self.destinations, -1)

    def tokens(self, owners: Tensor, capacity: int, arena: Arena) -> tuple[Tensor, Tensor]:
        """[T, destinations]. With a `capacity`, destination d's messages start at d * capacity."""
        goes = (owners.unsqueeze(2) == self.destinations).any(1)
        return self.slots(torch.where(goes, self.destinations, self._none), arena, capacity)

    def slots(self, owners: Tensor, arena: Arena, capacity: int = 0) -> tuple[Tensor, Tensor]:
        """[T, S]."""
        positions, counts = arena.dense(owners.shape), arena.dense(self.destinations.shape)
        self._kernels.sort_many_by_expert(arena.dense, owners, positions, counts, capacity)
        return positions, counts


def padded_slot_positions(owners: Tensor, message_positions: Tensor) -> Tensor:
    """Where each slot's reply lies when every message gets a row back for each slot."""
    messages = message_positions.gather(1, owners.clamp(min=0).long())
    slots = torch.arange(owners.shape[1], dtype=torch.int32, device=owners.device)
    return torch.where(owners < 0, -1, messages * owners.shape[1] + slots)
