"""A layer's side of an exchange: from a batch to its experts' rows, and from their outputs back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from moe_dispatch.fault import Fault, bad_id_error
from moe_kernels import tiles
from moe_kernels.backend import gate_kernels_for, kernels_for
from moe_kernels.formats import PROGRESS_WORDS, Layout, Quantized
from moe_scheduling.arena import PROGRESS_BYTES, Arena, dense_bytes, mlp_bytes, quantized_bytes, rows_bytes
from moe_scheduling.config import LayerConfig
from moe_scheduling.kept import Kept, KeptSizes, Traffic
from moe_scheduling.passes import WarmPasses

Result = TypeVar("Result")
Steps = Generator[None, None, Result]  # pauses after a dispatch has started, and after a combine has


def complete(steps: Steps[Result]) -> Result:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


@dataclass
class Batch:
    """One rank's part in one exchange."""

    x: Tensor  # [T, H], float
    ids: Tensor  # [T, k]
    weights: Tensor  # [T, k]
    masked: bool = False
    more: bool = False  # this rank has further chunks
    refused: bool = False  # this rank's input was bad: it brings no tokens, and tells the others
    shared_weights: Tensor | None = None  # [T]
    keeps: bool = False  # a backward pass follows. Such a batch is never masked, and does not run in chunks.
    overlapped: bool = False
    kept: Kept | None = None  # from `room_to_keep`, if the courier has warm passes


@dataclass
class Dispatched:
    """The rows for this rank's experts, sorted by expert, then by source rank, token and slot."""

    layout: Layout
    shape: tuple[int, ...]  # of the rows that there is room for: contiguous, or masked with perhaps further experts
    positions: Tensor | None  # [arrived tokens, slots]: each slot's row, or -1
    more: bool = False  # some rank has further chunks
    kept: Kept | None = None  # holds the layout's tensors, if the batch keeps


Forward = Callable[[Dispatched], Tensor | None]  # gives the rows' outputs, BF16, or None if the batch wants none
# From the arrived tokens' gradients, those of their rows, BF16, and of their slots' weights, FP32 [tokens, slots].
Backward = Callable[[Quantized], tuple[Tensor | None, Tensor]]


def experts_bytes(tokens: int, rows: int, config: LayerConfig) -> int:
    """What a layout and the experts take."""
    tables = (tokens * config.slots, config.num_experts + config.shared, rows, rows)
    layout = sum(map(dense_bytes, tables)) + PROGRESS_BYTES + quantized_bytes(rows, config.hidden)
    gate_up = 0 if config.is_swiglu else rows_bytes(rows, 2 * config.intermediate, torch.bfloat16)
    return layout + gate_up + mlp_bytes(rows, config.hidden, config.intermediate)


class Courier(ABC):
    """One layer's, on one device."""

    name: str  # of the transport
    warm_passes: WarmPasses | None = None  # where a pass is launches alone, and its sizes follow from the batch's
    in_flight = 0

    def __init__(self, config: LayerConfig, local_experts: int, device: torch.device) -> None:
        self.config, self.device = config, device
        self.identity = object()  # stands for this courier in keys, without keeping its memory alive
        # This compiles now, never inside an exchange.
        self.kernels = kernels_for(device) if config.is_swiglu else gate_kernels_for(device)
        self._load = torch.zeros(local_experts + config.shared, dtype=torch.int64, device=device)
        self.load = self._load[:local_experts]  # rows so far, by local expert
        self._bad_id = Fault(device)

    @abstractmethod
    def token_limit(self, masked: bool) -> int:
        """The most tokens in one batch."""

    @abstractmethod
    def exchange(self, batch: Batch, arena: Arena, compute: Forward, out: Tensor | None) -> Steps[Dispatched]:
        """Brings this rank's experts their rows, and sums the outputs for its own tokens into `out` [T, H]."""

    @abstractmethod
    def carry_back(self, gradient: Tensor, kept: Kept, arena: Arena, compute: Backward, out: Tensor) -> Tensor:
        """Takes the gradient of a batch's output the same way. Returns that of its weights, FP32 [T, slots]."""

    def waits(self, masked: bool) -> bool:
        """Whether the host does, in such a batch."""
        return False

    def check_size(self, batch: Batch) -> None:  # noqa: B027
        """Raises if no exchange can take the batch."""

    def room_to_keep(self, batch: Batch) -> Kept:
        """For a batch whose tokens all stay on this rank."""
        tokens, slots = batch.ids.shape[0], batch.ids.shape[1] + self.config.shared
        return self._new_kept(tokens, slots, tokens * slots, Traffic())

    def replay_key(self, masked: bool) -> Hashable:
        """What the next call's launches depend on, beside its tensors. None if the call is more than launches.

        So it is while the device has recorded an error: the full path raises that.
        """
        return None if self._bad_id else self.identity

    def take_error(self) -> Exception | None:
        """What the device has recorded so far, once."""
        value = self._bad_id.take()
        return bad_id_error(value, self.config.num_experts) if value else None

    def _gathers(self, rows: int, expected_rows: int | None = None) -> bool:
        mean = tiles.mean_rows(rows, len(self._load), expected_rows)
        return self.config.is_swiglu and tiles.gathers(mean, self.config.hidden, self.config.intermediate)

    def _new_layout(self, rows: int, tokens: Quantized | None, arena: Arena, expected: int | None = None) -> Layout:
        """With `tokens` the rows only name them."""
        return Layout(
            rows=tokens or arena.quantized((rows, self.config.hidden)),
            counts=arena.dense((len(self._load),)),
            row_weights=arena.dense((rows,), torch.float32),
            progress=arena.dense((PROGRESS_WORDS,)),
            expected_rows=expected,
            cleared=True,
            sources=arena.dense((rows,)) if tokens else None,
        )

    def _new_kept(self, tokens: int, slots: int, rows: int, traffic: Traffic) -> Kept:
        sizes = KeptSizes(tokens, slots, rows, self._load.shape[0], self.config.hidden, self.config.intermediate)
        return Kept(sizes, traffic, self.device)

    @staticmethod
    def _layout_in(kept: Kept, arena: Arena) -> Layout:
        progress = arena.dense((PROGRESS_WORDS,))
        return Layout(kept.tokens, kept.counts, kept.row_weights, progress, cleared=True, sources=kept.sources)
