"""What a forward pass keeps for its backward pass: one block of memory of its own, outside the workspace."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from moe_kernels.formats import BLOCK, Quantized, round_up
from moe_scheduling.arena import Arena, dense_bytes, quantized_bytes


class KeptSizes(NamedTuple):
    tokens: int  # that arrived
    slots: int  # of a token
    rows: int
    experts: int
    hidden: int
    intermediate: int

    @property
    def gate_up_shape(self) -> tuple[int, int]:
        return self.rows, 2 * round_up(self.intermediate, BLOCK)

    def nbytes(self, messages: int = 0) -> int:
        """The sizes may be symbolic."""
        tables = sum(map(dense_bytes, (self.rows, self.rows, self.experts, self.tokens * self.slots, messages)))
        return quantized_bytes(self.tokens, self.hidden) + quantized_bytes(*self.gate_up_shape) + tables


class Traffic(NamedTuple):
    """The messages of an exchange. One rank alone has none."""

    tokens: int = 0  # this rank's own
    sent: Sequence[int] = ()  # to each rank
    received: Sequence[int] = ()


class Kept:
    """Views of `block`, which is new unless it is given. They are made at their first use: a replay needs none."""

    tokens: Quantized
    gate_up: Quantized  # the first GEMM's result, before the activation
    sources: Tensor  # each row's token
    row_weights: Tensor
    counts: Tensor
    positions: Tensor  # each slot's row, or -1
    messages: Tensor  # where each own token lay among those sent, or -1

    def __init__(self, sizes: KeptSizes, traffic: Traffic, device: torch.device, block: Tensor | None = None) -> None:
        self._arena = Arena(sizes.nbytes(traffic.tokens * len(traffic.sent)), device, block)
        self.sizes, self.traffic, self.block = sizes, traffic, self._arena.block

    def __getattr__(self, name: str) -> Any:
        if name not in Kept.__annotations__:
            raise AttributeError(name)
        arena, sizes = self._arena, self.sizes
        self.tokens, self.gate_up = arena.quantized((sizes.tokens, sizes.hidden)), arena.quantized(sizes.gate_up_shape)
        self.sources, self.row_weights = arena.dense((sizes.rows,)), arena.dense((sizes.rows,), torch.float32)
        self.counts, self.positions = arena.dense((sizes.experts,)), arena.dense((sizes.tokens, sizes.slots))
        self.messages = arena.dense((self.traffic.tokens, len(self.traffic.sent)))
        return getattr(self, name)

    @staticmethod
    def header_length(ranks: int) -> int:
        return len(KeptSizes._fields) + 1 + 2 * ranks

    def pack(self) -> tuple[Tensor, Tensor]:
        """The block, and its sizes on the host. As tensors they pass through saved-tensor hooks and compiled graphs."""
        tokens, sent, received = self.traffic
        return self.block, torch.tensor([*self.sizes, tokens, *sent, *received], dtype=torch.int64, device="cpu")

    @classmethod
    def unpack(cls, block: Tensor, header: Tensor) -> Self:
        numbers, start = header.tolist(), cls.header_length(0)
        middle = (start + len(numbers)) // 2
        traffic = Traffic(numbers[start - 1], numbers[start:middle], numbers[middle:])
        return cls(KeptSizes(*numbers[: start - 1]), traffic, block.device, block)
