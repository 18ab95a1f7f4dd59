"""The memory through which the ranks of one node exchange rows. Mirrors cuda/comm/buffer_layout.cuh.

Each rank has one block of a symmetric buffer, which all the others write. An exchange has two phases: dispatch sends
the tokens, and combine brings the replies. Token t of rank r has the place `r * capacity + t` on every rank, so a
sender needs no count from anyone; a mask says which places are filled. Each phase ends in a barrier: after its stores
a rank writes a header to every rank, and then the exchange's number, its epoch. The header's tag says what the exchange
is. If any two tags differ, every rank sees one that is not its own, so all stop at the same barrier.

One block is enough for any sequence of exchanges, if each runs both phases. A rank sends its next tokens only after
all have replied, so after all have read its previous tokens. It gets its next replies only after it has sent those
tokens, so after it has read its previous replies.
"""

import math
from enum import IntFlag
from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels.formats import FP8, ROW_ALIGNMENT, Quantized, blocks, round_up

MOST_RANKS = 32
MOST_EXPERTS = 1 << 15  # on a rank: their indices travel in 16 bits
HEADER_BYTES = 4096
SEQUENCE_BITS = 24  # the lowest of a tag, which come from a number on the device
TOTALS = 5  # the state's first words: the epoch; the tokens, rows and flags that arrived; a mask of refusing ranks
STATE_WORDS = TOTALS + 4 * MOST_RANKS
DISPATCH, COMBINE = 0, 1  # the phases

Field = tuple[tuple[int, ...], torch.dtype]


class Flag(IntFlag):
    """What a rank's header says."""

    MORE = 1  # it has further chunks
    REFUSED = 2  # its input was bad
    OVERSIZE = 4  # its tokens do not fit, and it has sent none
    FIXED = 8  # its capacity is fixed beforehand, as its host does not read the headers
    OVER_CAPACITY = 16  # more arrived there than it can take
    CLASH = 32  # one rank is FIXED, so it cannot follow another's MORE or OVERSIZE
    ABANDONED = 64  # it sends no replies


# Between nodes, a status is a node's report (see `PhaseEnd`), and in these lowest bits the node's number.
NODE_BITS = 12
BROKEN_REPORT = 128 << 40  # beside `Flag`'s: a barrier of that node has failed
LEAST_FATAL_STATUS = int(Flag.OVER_CAPACITY) << 40 << NODE_BITS  # from here up, replies are missing


def _field_bytes(field: Field) -> int:
    return round_up(math.prod(field[0]) * field[1].itemsize, 256)


class BufferSizes(NamedTuple):
    ranks: int
    capacity: int  # tokens from one rank
    hidden: int
    slots: int
    by_slot: bool  # a reply is one slot's row, not a rank's sum

    @property
    def replies_a_token(self) -> int:
        return self.slots if self.by_slot else self.ranks

    def fields(self, phase: int) -> dict[str, Field]:
        places = self.ranks * self.capacity
        if phase == DISPATCH:
            return {
                "masks": ((self.ranks, round_up(self.capacity, 32) // 8), torch.uint8),
                "indices": ((places, self.slots), torch.int16),
                "weights": ((places, self.slots), torch.float32),
                "scales": ((places, blocks(self.hidden)), torch.float32),
                "values": ((places, round_up(self.hidden, ROW_ALIGNMENT)), torch.uint8),
            }
        rows = self.capacity * self.replies_a_token + 1  # the last stands in for replies that are missing
        return {
            "replies": ((rows, round_up(self.hidden, ROW_ALIGNMENT // 2)), torch.bfloat16),
            "slot_values": ((self.capacity, self.slots), torch.float32),
        }

    def nbytes(self, phase: int) -> int:
        return sum(map(_field_bytes, self.fields(phase).values()))


class PhaseEnd(NamedTuple):
    """One rank's arguments to the barrier that ends a phase."""

    phase: int
    flags: Flag
    tokens: int  # that this rank sends
    reply_rows: Tensor  # from `send_rows`
    most_tokens: int  # its capacity for arrivals
    most_rows: int
    timeout: float
    missing: Tensor  # an int64 on the host: gets a mask of the ranks that missed the barrier. If set, it ends a wait.
    report: Tensor  # likewise: gets `flag << 40 | rank << 32 | rows` from a header that reports an error
    tag: int = 0  # what the exchange is, which has to be the same on every rank
    sequence: Tensor | None = None  # an int32 on the device, whose low bits are added to the tag
    mismatch: Tensor | None = None  # as in `TagCheck`


class TagCheck(NamedTuple):
    """Tags that another transport has brought, for `sum_rows` to compare on its way."""

    tags: Tensor  # int64 [ranks], with any stride
    mismatch: Tensor  # int64 [ranks] on the host. If they differ and it holds zeros it gets them, with -1 for a 0.
    stamp: int = 0  # if not 0, an int64 that is written after each row of sums and its padding


class BufferLayout:
    """All ranks' blocks, as `rank` sees them. Their headers, `state` and `missing` start as zeros.

    Buffer layouts of other sizes may take turns on the same memory, if the replies start at the same offset.
    """

    def __init__(
        self, sizes: BufferSizes, rank: int, memory: list[Tensor], replies_start: int, state: Tensor, missing: Tensor
    ) -> None:
        self.sizes, self.rank, self.memory, self.state, self.missing = sizes, rank, memory, state, missing
        self.offsets: dict[str, int] = {}
        self._fields = {**sizes.fields(DISPATCH), **sizes.fields(COMBINE)}
        for phase, offset in ((DISPATCH, HEADER_BYTES), (COMBINE, replies_start)):
            for name, field in sizes.fields(phase).items():
                self.offsets[name], offset = offset, offset + _field_bytes(field)
        values = self.field(rank, "values")[:, : sizes.hidden].view(FP8)
        self.tokens: Quantized = values, self.field(rank, "scales")
        self.replies = self.field(rank, "replies")[:, : sizes.hidden]

    def field(self, rank: int, name: str) -> Tensor:
        (shape, dtype), start = self._fields[name], self.offsets[name]
        return self.memory[rank][start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

    def headers_of(self, rank: int) -> tuple[Tensor, Tensor]:
        """The headers [phase, writer, 8] and the epochs [phase, writer] in a rank's block.

        A header holds the writer's number of tokens, how many it has sent here, their rows, its flags, and in two
        words its tag.
        """
        words = self.memory[rank][: 72 * MOST_RANKS].view(torch.int32)
        headers, epochs = words.split([16 * MOST_RANKS, 2 * MOST_RANKS])
        return headers.view(2, MOST_RANKS, 8), epochs.view(2, MOST_RANKS)
