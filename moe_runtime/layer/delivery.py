"""Moves tensors from a rank that has them to the ranks that want them, in rounds that bound the memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_dispatch.communicator import Communicator
from moe_runtime.layer.byte_packing import fields_of, packed_bytes
from moe_scheduling.rounds import plan_rounds


class Transfers:
    """One rank's part. Without a communicator it is the only rank."""

    def __init__(self, communicator: Communicator | None) -> None:
        self._communicator, self._rank = communicator, communicator.rank if communicator else 0
        self._message_device = communicator.device_for_bulk() if communicator else torch.device("cpu")

    def deliver(
        self,
        holders: dict[int, list[int]],
        wanted: list[tuple[int, int]],
        read: Callable[[Any], list[Tensor]],
        templates: list[Tensor],
        write: Callable[[Any, list[Tensor]], object],
    ) -> None:
        """Calls `read` on an item's sender and `write` on its receivers. `templates` have the items' shapes."""
        for deliveries in plan_rounds(holders, wanted):
            leaving = next((d for d in deliveries if d.sender == self._rank), None)
            coming = next((d for d in deliveries if d.receiver == self._rank), None)
            parts = read(leaving.item) if leaving else []
            if self._communicator and any(d.sender != d.receiver for d in deliveries):
                if leaving and leaving is coming:
                    self._exchange(self._communicator, [], 0, [], 0)
                else:
                    to, origin = leaving.receiver if leaving else 0, coming.sender if coming else 0
                    parts = self._exchange(self._communicator, parts, to, templates if coming else [], origin)
            if coming:
                with torch.inference_mode():  # the target may have been made in it
                    write(coming.item, parts)

    def _exchange(
        self, communicator: Communicator, parts: list[Tensor], to: int, templates: list[Tensor], origin: int
    ) -> list[Tensor]:
        outbox, inbox = (
            torch.empty(packed_bytes(p), dtype=torch.uint8, device=self._message_device) for p in (parts, templates)
        )
        for field, part in zip(fields_of(outbox, parts), parts, strict=True):
            field.copy_(part)
        sent = [len(outbox) * (rank == to) for rank in range(communicator.size)]
        received = [len(inbox) * (rank == origin) for rank in range(communicator.size)]
        communicator.all_to_all(inbox, outbox, received, sent)
        return fields_of(inbox, templates)
