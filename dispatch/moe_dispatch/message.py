"""What travels for one token and destination rank: its FP8 values, its routing and its scales, in one row of bytes."""

import torch
from torch import Tensor

from moe_kernels.formats import FP8, ROW_ALIGNMENT, blocks, round_up


def address_type(addresses: int) -> torch.dtype:
    """With 32-bit addresses, routing would add over 5% to a row of 1024 values."""
    return torch.int16 if addresses < 1 << 15 else torch.int32


def _routing_bytes(slots: int, dtype: torch.dtype) -> int:
    return round_up((4 + dtype.itemsize) * slots, ROW_ALIGNMENT)


def message_bytes(hidden: int, slots: int, dtype: torch.dtype) -> int:
    return round_up(hidden, ROW_ALIGNMENT) + _routing_bytes(slots, dtype) + round_up(4 * blocks(hidden), ROW_ALIGNMENT)


def _routing_fields(routing: Tensor, slots: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    addresses = routing[:, 4 * slots : (4 + dtype.itemsize) * slots].view(dtype)
    return addresses, routing[:, : 4 * slots].view(torch.float32)


class Messages:
    """Views of the fields of a uint8 buffer [messages, message_bytes]."""

    def __init__(self, buffer: Tensor, hidden: int, slots: int, dtype: torch.dtype) -> None:
        start = round_up(hidden, ROW_ALIGNMENT)
        end = start + _routing_bytes(slots, dtype)
        self.buffer, self.routing = buffer, buffer[:, start:end]
        self.rows = buffer[:, :hidden].view(FP8), buffer[:, end : end + 4 * blocks(hidden)].view(torch.float32)
        self.addresses, self.weights = _routing_fields(self.routing, slots, dtype)


def pack_routing(addresses: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """The `routing` field for each token."""
    tokens, slots = addresses.shape
    routing = addresses.new_empty((tokens, _routing_bytes(slots, dtype)), dtype=torch.uint8)
    for target, source in zip(_routing_fields(routing, slots, dtype), (addresses, weights), strict=True):
        target.copy_(source)
    return routing
