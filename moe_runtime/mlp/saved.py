"""What a forward pass saves for its backward pass: one block of memory of its own, outside the workspace."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from moe_kernels.formats import BLOCK, PROGRESS_WORDS, Quantized, round_up
from moe_kernels.records import PermutedRows
from moe_scheduling.workspace import Arena, dense_bytes, quantized_bytes


class SavedSizes(NamedTuple):
    tokens: int  # that arrived
    slots: int  # of a token; 0 if the tokens are the rows, as in `expert_mlp`
    rows: int
    experts: int
    hidden: int
    intermediate: int
    halves: int = 2  # the activation's

    @property
    def gate_up_shape(self) -> tuple[int, int]:
        return self.rows, self.halves * round_up(self.intermediate, BLOCK)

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


_NO_TRAFFIC = Traffic()


class SavedActivations:
    """Views of `block`, which is new unless it is given. They are made at their first use: a replay needs none.

    With a `capacity` the rows are those of a masked layout, flattened.
    """

    tokens: Quantized
    gate_up: Quantized  # the first GEMM's result, before the activation
    row_to_token: Tensor
    row_weights: Tensor
    counts: Tensor
    slot_to_row: Tensor  # -1 for a slot without one
    addresses: Tensor  # where the slots of this rank's own tokens went

    def __init__(
        self,
        sizes: SavedSizes,
        device: torch.device,
        block: Tensor | None = None,
        traffic: Traffic = _NO_TRAFFIC,
        capacity: int | None = None,
    ) -> None:
        if block is not None and block.storage_offset():  # a saved-tensor hook may have left it unaligned
            block = block.clone()
        self._arena = Arena(sizes.nbytes(traffic.tokens), device, block)
        self.sizes, self.traffic, self.capacity, self.block = sizes, traffic, capacity, self._arena.block

    def __getattr__(self, name: str) -> Any:
        if name not in SavedActivations.__annotations__:
            raise AttributeError(name)
        arena, sizes = self._arena, self.sizes
        self.tokens, self.gate_up = arena.quantized((sizes.tokens, sizes.hidden)), arena.quantized(sizes.gate_up_shape)
        self.row_to_token, self.row_weights = arena.dense((sizes.rows,)), arena.dense((sizes.rows,), torch.float32)
        self.counts, self.slot_to_row = arena.dense((sizes.experts,)), arena.dense((sizes.tokens, sizes.slots))
        self.addresses = arena.dense((self.traffic.tokens, sizes.slots))
        return getattr(self, name)

    @property
    def likely_rows(self) -> int:
        """The live rows with even routing, since over a group `sizes.rows` may be only a limit. Masked rows give 0."""
        sizes, own_tokens = self.sizes, self.traffic.tokens
        if self.capacity is not None:
            return 0
        return min(sizes.rows, own_tokens * sizes.slots) if own_tokens else sizes.rows

    def in_layout(self, rows: Tensor) -> Tensor:
        """Flattened rows, shaped as the GEMMs take them."""
        return rows if self.capacity is None else rows.unflatten(0, (self.sizes.experts, self.capacity))

    def pair_in_layout(self, rows: Quantized) -> Quantized:
        return self.in_layout(rows[0]), self.in_layout(rows[1])

    def permuted_rows(self, arena: Arena) -> PermutedRows:
        """The experts' input, in this block: the permutation writes it here, so that nothing is copied to save it."""
        return PermutedRows(
            rows=self.pair_in_layout(self.tokens),
            counts=self.counts,
            row_weights=self.in_layout(self.row_weights),
            progress=arena.dense((PROGRESS_WORDS,)),
            row_to_token=self.row_to_token if self.sizes.slots else None,
        )

    @staticmethod
    def header_length(ranks: int) -> int:
        return len(SavedSizes._fields) + 1 + len(Traffic.padded((), ranks))

    def pack(self) -> tuple[Tensor, Tensor]:
        """The block, and its sizes on the host. As tensors they pass through saved-tensor hooks and compiled graphs."""
        tokens, memo = self.traffic
        return self.block, torch.tensor([*self.sizes, tokens, *memo], dtype=torch.int64, device="cpu")

    @classmethod
    def unpack(cls, block: Tensor, header: Tensor) -> Self:
        numbers, start = header.tolist(), cls.header_length(0)
        return cls(SavedSizes(*numbers[: start - 1]), block.device, block, Traffic(numbers[start - 1], numbers[start:]))
