"""What a transport does, and the step that all of them share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_kernels import tiles
from moe_kernels.backend import kernels_for
from moe_kernels.formats import PROGRESS_WORDS, Layout, Quantized, Slots
from moe_scheduling.arena import PROGRESS_BYTES, Arena, dense_bytes, quantized_bytes
from moe_scheduling.config import LayerConfig
from moe_scheduling.kept import Kept, KeptSizes, Traffic
from moe_scheduling.passes import WarmPasses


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
    keeps: bool = False  # a backward pass follows. Such a batch is never masked, and may have any size.
    kept: Kept | None = None  # from `room_to_keep`, if the caller needs it beforehand


@dataclass
class Dispatched:
    """The rows for this rank's experts, sorted by expert, then by source rank, token and slot."""

    layout: Layout
    rows: int  # that the layout has room for
    positions: Tensor  # [arrived tokens, slots]: each slot's row, or -1
    more: bool = False  # some rank has further chunks
    handle: Any = None  # what the transport's combine needs beside this
    kept: Kept | None = None  # holds the layout's tensors, if the batch keeps


class Fault:
    """A word of host memory in which a kernel leaves a bad id. Reading it waits for nothing."""

    def __init__(self, device: torch.device) -> None:
        self.word = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._view = self.word.numpy()

    def __bool__(self) -> bool:
        return bool(self._view[0])

    def take(self) -> int:
        """The id, once; else 0, which is never a bad one."""
        if value := int(self._view[0]):
            self._view[0] = 0
        return value


def bad_id_error(value: int, experts: int) -> ValueError:
    return ValueError(f"expert_ids held {value}; each id must be -1 or from 0 to {experts - 1}")


def layout_bytes(tokens: int, rows: int, config: LayerConfig) -> int:
    """What `Dispatcher._lay_out` takes."""
    tables = (
        dense_bytes(tokens * config.slots) + dense_bytes(config.num_experts + config.shared) + 2 * dense_bytes(rows)
    )
    return tables + PROGRESS_BYTES + quantized_bytes(rows, config.hidden)


class Dispatcher(ABC):
    """One layer's transport on one device."""

    warm_passes: WarmPasses | None = None  # where a pass is launches alone, and its sizes follow from the batch's

    def __init__(self, config: LayerConfig, local_experts: int, device: torch.device) -> None:
        self.config, self.device = config, device
        self.identity = object()  # stands for this dispatcher in keys, without keeping its memory alive
        self.kernels = kernels_for(device)  # compiles now, never inside an exchange
        self._load = torch.zeros(local_experts + config.shared, dtype=torch.int64, device=device)
        self.load = self._load[:local_experts]  # rows so far, by local expert
        self._bad_id = Fault(device)

    @abstractmethod
    def token_limit(self, masked: bool) -> int:
        """The most tokens in one batch."""

    @abstractmethod
    def dispatch(self, batch: Batch, arena: Arena) -> Dispatched:
        """Quantises the batch and brings this rank's experts their rows."""

    @abstractmethod
    def combine(self, y: Tensor, dispatched: Dispatched, out: Tensor, arena: Arena) -> None:
        """Sums the experts' outputs, BF16 [R, H], into the batch's `out` [T, H]."""

    @abstractmethod
    def dispatch_gradient(self, gradient: Tensor, kept: Kept, arena: Arena) -> Quantized:
        """Quantises the gradient of a batch's `out`, and returns that of each token that arrived here."""

    @abstractmethod
    def combine_gradients(self, of_rows: Tensor | None, of_slots: Tensor, kept: Kept, out: Tensor) -> Tensor:
        """Sums the rows' gradients, BF16 [R, H], into the batch's `out` [T, H]. Without peers they may be None.

        `of_slots` is FP32 [arrived tokens, slots]: the gradients of the router weights. Returns the batch's own.
        """

    def room_to_keep(self, batch: Batch) -> Kept:
        """For a batch whose tokens all stay on this rank."""
        tokens, slots = batch.ids.shape[0], batch.ids.shape[1] + self.config.shared
        return self._new_kept(tokens, slots, tokens * slots, Traffic())

    def has_fault(self) -> bool:
        """Whether the device has recorded a bad id."""
        return bool(self._bad_id)

    def take_error(self) -> Exception | None:
        """What the device has recorded so far, once."""
        value = self._bad_id.take()
        return bad_id_error(value, self.config.num_experts) if value else None

    def _lay_out(
        self, x: Tensor | Quantized, slots: Slots, rows: int, arena: Arena, expected_rows: int | None = None
    ) -> Dispatched:
        """Gives each slot a row, of which there are at most `rows`. The ids are local."""
        (tokens, each), experts, config = slots.ids.shape, len(self._load), self.config
        mean = tiles.mean_rows(rows, experts, expected_rows)
        gathers = tokens < rows and tiles.gathers(mean, config.hidden, config.intermediate)
        layout = Layout(
            rows=arena.quantized((tokens if gathers else rows, config.hidden)),
            counts=arena.dense((experts,)),
            row_weights=arena.dense((rows,), torch.float32),
            progress=arena.dense((PROGRESS_WORDS,)),
            expected_rows=expected_rows,
            cleared=True,
            sources=arena.dense((rows,)) if gathers else None,
        )
        positions = arena.dense((tokens, each + slots.shared))
        self.kernels.lay_out(x, slots, layout, positions, self._bad_id.word, self._load)
        return Dispatched(layout, rows, positions)

    def _new_kept(self, tokens: int, slots: int, rows: int, traffic: Traffic) -> Kept:
        sizes = KeptSizes(tokens, slots, rows, self._load.shape[0], self.config.hidden, self.config.intermediate)
        return Kept(sizes, traffic, self.device)

    def _lay_out_to_keep(self, x: Tensor | Quantized, slots: Slots, kept: Kept, arena: Arena) -> Dispatched:
        """As `_lay_out`, into `kept` and with each token once."""
        progress = arena.dense((PROGRESS_WORDS,))
        layout = Layout(kept.tokens, kept.counts, kept.row_weights, progress, cleared=True, sources=kept.sources)
        self.kernels.lay_out(x, slots, layout, kept.positions, self._bad_id.word, self._load)
        return Dispatched(layout, kept.sizes.rows, kept.positions, kept=kept)
