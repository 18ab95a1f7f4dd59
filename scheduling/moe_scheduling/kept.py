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

    def nbytes(self, own_tokens: int = 0) -> int:
        """The sizes may be symbolic."""
        tables = self.rows, self.rows, self.experts, self.tokens * self.slots, own_tokens * self.slots
        rows = quantized_bytes(self.tokens, self.hidden) + quantized_bytes(*self.gate_up_shape)
        return rows + sum(map(dense_bytes, tables))


class Traffic(NamedTuple):
    """What the backward pass needs to repeat an exchange. One rank alone has none."""

    tokens: int = 0  # this rank's own
    memo: Sequence[int] = ()  # the dispatcher's

    @staticmethod
    def padded(memo: Sequence[int], ranks: int) -> list[int]:
        """A compiled graph has to know the length beforehand."""
        length = 2 * ranks + 2 if ranks else 0
        if len(memo) > length:
            raise ValueError(f"the dispatcher's memo has {len(memo)} numbers; it may have {length}")
        return [*memo, *[0] * (length - len(memo))]


class Kept:
    """Views of `block`, which is new unless it is given. They are made at their first use: a replay needs none."""

    tokens: Quantized
    gate_up: Quantized  # the first GEMM's result, before the activation
    sources: Tensor  # each row's token
    row_weights: Tensor
    counts: Tensor
    positions: Tensor  # each slot's row, or -1
    addresses: Tensor  # where the slots of this rank's own tokens went

    def __init__(self, sizes: KeptSizes, traffic: Traffic, device: torch.device, block: Tensor | None = None) -> None:
        self._arena = Arena(sizes.nbytes(traffic.tokens), device, block)
        self.sizes, self.traffic, self.block = sizes, traffic, self._arena.block

    def __getattr__(self, name: str) -> Any:
        if name not in Kept.__annotations__:
            raise AttributeError(name)
        arena, sizes = self._arena, self.sizes
        self.tokens, self.gate_up = arena.quantized((sizes.tokens, sizes.hidden)), arena.quantized(sizes.gate_up_shape)
        self.sources, self.row_weights = arena.dense((sizes.rows,)), arena.dense((sizes.rows,), torch.float32)
        self.counts, self.positions = arena.dense((sizes.experts,)), arena.dense((sizes.tokens, sizes.slots))
        self.addresses = arena.dense((self.traffic.tokens, sizes.slots))
        return getattr(self, name)

    @staticmethod
    def header_length(ranks: int) -> int:
        return len(KeptSizes._fields) + 1 + len(Traffic.padded((), ranks))

    def pack(self) -> tuple[Tensor, Tensor]:
        """The block, and its sizes on the host. As tensors they pass through saved-tensor hooks and compiled graphs."""
        tokens, memo = self.traffic
        return self.block, torch.tensor([*self.sizes, tokens, *memo], dtype=torch.int64, device="cpu")

    @classmethod
    def unpack(cls, block: Tensor, header: Tensor) -> Self:
        numbers, start = header.tolist(), cls.header_length(0)
        traffic = Traffic(numbers[start - 1], numbers[start:])
        return cls(KeptSizes(*numbers[: start - 1]), traffic, block.device, block)
