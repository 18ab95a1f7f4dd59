"""What travels for one token and destination rank: its FP8 values, its scales and its routing, in one row of bytes.

And what comes back for it.
"""

import functools

import torch
from torch import Tensor

from moe_dispatch.interface import Outgoing
from moe_kernels.formats import FP8, ROW_ALIGNMENT, blocks, round_up

TAG_BYTES = ROW_ALIGNMENT  # what follows each message and reply of a masked call. The tag is in the first 8.


def address_type(addresses: int) -> torch.dtype:
    """With 32-bit addresses, routing would add over 5% to a row of 1024 values."""
    return torch.int16 if addresses < 1 << 15 else torch.int32


@functools.cache
def _field_bytes(hidden: int, slots: int, dtype: torch.dtype) -> tuple[int, ...]:
    """Of the values, their padding, the scales, the weights and the addresses."""
    return hidden, -hidden % ROW_ALIGNMENT, 4 * blocks(hidden), 4 * slots, dtype.itemsize * slots


def message_bytes(hidden: int, slots: int, dtype: torch.dtype) -> int:
    return round_up(sum(_field_bytes(hidden, slots, dtype)), ROW_ALIGNMENT)


class Messages:
    """Views of the fields of a uint8 buffer [messages, message_bytes or more]."""

    def __init__(self, buffer: Tensor, hidden: int, slots: int, dtype: torch.dtype) -> None:
        sizes = _field_bytes(hidden, slots, dtype)
        values, _, scales, weights, addresses, _ = buffer.split_with_sizes([*sizes, buffer.shape[1] - sum(sizes)], 1)
        self.buffer, self.rows = buffer, (values.view(FP8), scales.view(torch.float32))
        self.weights, self.addresses = weights.view(torch.float32), addresses.view(dtype)


class Replies:
    """New rows of BF16 sums. After each come `slots` FP32 values, or else room for a tag if they are `tagged`.

    `with_none` adds the reply at position -1, which does not travel. Its values are zeros.
    """

    def __init__(
        self, outgoing: Outgoing, count: int, hidden: int, slots: int, tagged: bool = False, with_none: bool = False
    ) -> None:
        self._start, self._slots = round_up(hidden, ROW_ALIGNMENT // 2), slots
        width = self._start + round_up(2 * slots, ROW_ALIGNMENT // 2) + tagged * TAG_BYTES // 2
        self._all = self.buffer = outgoing.empty((count + with_none, width), torch.bfloat16)
        self.rows = self._all.narrow(1, 0, hidden)
        if with_none:
            if slots:
                self.slot_values[-1].zero_()
            self.buffer = self._all[:-1]

    @property
    def slot_values(self) -> Tensor:
        return self._all.narrow(1, self._start, 2 * self._slots).view(torch.float32)
