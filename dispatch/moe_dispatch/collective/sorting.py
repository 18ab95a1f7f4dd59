"""Where each token's messages, and each slot's reply, lie in buffers that are sorted by destination."""

import torch
from torch import Tensor

from moe_kernels.backend import group_kernels_for
from moe_kernels.launch_cache import mark_not_replayable
from moe_scheduling.workspace import Arena


class Sorter:
    """`owners` is int32 [T, S]: each slot's destination, or -1. Positions come with each destination's count."""

    def __init__(self, destination_of_rank: list[int], experts_per_rank: int, device: torch.device) -> None:
        self._kernels = group_kernels_for(device)
        self._table = torch.tensor(destination_of_rank, dtype=torch.int32, device=device)
        self._table = self._table.repeat_interleave(experts_per_rank)
        self.destinations = torch.arange(max(destination_of_rank) + 1, dtype=torch.int32, device=device)

    def owners(self, addresses: Tensor, arena: Arena) -> Tensor:
        self._kernels.look_up(addresses, self._table, owners := arena.dense(addresses.shape))
        return owners

    def tokens(self, owners: Tensor, arena: Arena) -> tuple[Tensor, Tensor]:
        """[T, destinations]."""
        mark_not_replayable()
        return self.slots(self.destinations.where((owners[:, :, None] == self.destinations).any(1), -1), arena)

    def slots(self, owners: Tensor, arena: Arena) -> tuple[Tensor, Tensor]:
        """[T, S]."""
        positions, counts = arena.dense(owners.shape), arena.dense(self.destinations.shape)
        self._kernels.sort_many_by_expert(arena.dense, owners, positions, counts)
        return positions, counts

    def padded(
        self, addresses: Tensor, outbox: Tensor, by_slot: bool, arena: Arena, stamp: tuple[Tensor, int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The positions of the messages and of the replies, where each destination has an equal share of the outbox.

        With `by_slot`, every message gets a row back for each slot. The rest is as for the kernel `pad_messages`.
        """
        positions = arena.dense((len(addresses), len(self.destinations)))
        slot_positions = arena.dense(addresses.shape) if by_slot else None
        self._kernels.pad_messages(addresses, self._table, outbox, positions, slot_positions, stamp)
        return positions, positions if slot_positions is None else slot_positions
