"""What a transport does, and the step that all of them share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_kernels.backend import kernels_for
from moe_kernels.formats import Quantized
from moe_scheduling.arena import Arena, dense_bytes, quantized_bytes
from moe_scheduling.config import LayerConfig


@dataclass
class Batch:
    """One rank's part in one exchange."""

    x: Tensor  # [T, H], float
    ids: Tensor  # [T, k]
    weights: Tensor  # [T, k]
    masked: bool = False
    more: bool = False  # this rank has further chunks
    refused: bool = False  # this rank's input was bad: it brings no tokens, and tells the others


@dataclass
class Dispatched:
    """The rows for this rank's experts, sorted by expert, then by source rank, token and slot."""

    rows: Quantized  # [R, H]; those past the sum of the counts are garbage
    counts: Tensor  # [local experts]
    row_weights: Tensor  # [R]
    positions: Tensor  # [arrived tokens, k]: each slot's row, or -1
    more: bool = False  # some rank has further chunks
    handle: Any = None  # what the transport's combine needs beside this


class Fault:
    """A word of host memory in which a kernel leaves a bad id. Reading it waits for nothing."""

    def __init__(self, device: torch.device) -> None:
        self.word = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._view = self.word.numpy()

    def take(self) -> int:
        """The id, once; else 0, which is never a bad one."""
        if value := int(self._view[0]):
            self._view[0] = 0
        return value


def bad_id_error(value: int, experts: int) -> ValueError:
    return ValueError(f"expert_ids held {value}; each id must be -1 or from 0 to {experts - 1}")


def layout_bytes(tokens: int, rows: int, config: LayerConfig) -> int:
    """What `Dispatcher._lay_out` takes."""
    tables = dense_bytes(tokens * config.top_k) + dense_bytes(config.num_experts) + dense_bytes(rows)
    return tables + quantized_bytes(rows, config.hidden)


class Dispatcher(ABC):
    """One layer's transport on one device."""

    def __init__(self, config: LayerConfig, local_experts: int, device: torch.device) -> None:
        self.config, self.device = config, device
        self.kernels = kernels_for(device)  # compiles now, never inside an exchange
        self.load = torch.zeros(local_experts, dtype=torch.int64, device=device)  # rows so far, by local expert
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

    def take_error(self) -> Exception | None:
        """What the device has recorded so far, once."""
        value = self._bad_id.take()
        return bad_id_error(value, self.config.num_experts) if value else None

    def _lay_out(self, x: Tensor | Quantized, ids: Tensor, weights: Tensor, rows: int, arena: Arena) -> Dispatched:
        """Copies tokens to their experts' rows, of which there are at most `rows`. The ids are local."""
        positions, counts = arena.dense(ids.shape), arena.dense(self.load.shape)
        out, row_weights = arena.quantized((rows, self.config.hidden)), arena.dense((rows,), torch.float32)
        self.kernels.route(ids, positions, counts, fault=self._bad_id.word, load=self.load)
        self.kernels.spread_rows(x, out, positions, (weights, row_weights))
        return Dispatched(out, counts, row_weights, positions)
