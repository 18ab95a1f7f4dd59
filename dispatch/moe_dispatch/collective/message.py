"""What travels for one token and destination rank: its FP8 values, its scales and its routing, in one row of bytes."""

from itertools import accumulate

import torch
from torch import Tensor

from moe_kernels.formats import FP8, ROW_ALIGNMENT, blocks, round_up

TAG_BYTES = ROW_ALIGNMENT  # what follows each message and reply of a masked call. The tag is in the first 8.


def address_type(addresses: int) -> torch.dtype:
    """With 32-bit addresses, routing would add over 5% to a row of 1024 values."""
    return torch.int16 if addresses < 1 << 15 else torch.int32


def _offsets(hidden: int, slots: int, dtype: torch.dtype) -> list[int]:
    """Of the scales, the weights, the addresses and the end."""
    return list(accumulate([round_up(hidden, ROW_ALIGNMENT), 4 * blocks(hidden), 4 * slots, dtype.itemsize * slots]))


def message_bytes(hidden: int, slots: int, dtype: torch.dtype) -> int:
    return round_up(_offsets(hidden, slots, dtype)[-1], ROW_ALIGNMENT)


class Messages:
    """Views of the fields of a uint8 buffer [messages, message_bytes]."""

    def __init__(self, buffer: Tensor, hidden: int, slots: int, dtype: torch.dtype) -> None:
        values, scales, weights, addresses, _ = buffer.tensor_split(_offsets(hidden, slots, dtype), 1)
        self.buffer, self.rows = buffer, (values[:, :hidden].view(FP8), scales.view(torch.float32))
        self.weights, self.addresses = weights.view(torch.float32), addresses.view(dtype)
