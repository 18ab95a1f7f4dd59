"""What a transport does. T is this rank's tokens, N those that arrive, S a token's slots and H the hidden size."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_kernels.formats import Quantized
from moe_scheduling.workspace import Arena


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a layer tells its dispatcher. It is the same on every rank, but for the device."""

    group: ProcessGroup
    device: torch.device
    hidden: int
    slots: int  # S: a token's top-k choices, and then a shared expert's pieces
    experts_per_rank: int  # the most that a rank has
    max_tokens: int
    max_decode_tokens: int
    max_rows: int | None
    batch_invariant: bool  # a token's rows have to be summed in one FP32 sum, in the order of its slots
    timeout: float


@dataclass(kw_only=True)
class Outgoing:
    """One rank's part in one exchange."""

    x: Tensor  # [T, H], a float tensor with any strides
    addresses: Tensor  # int32 [T, S]: rank * experts_per_rank + the expert's index there, or -1
    weights: Tensor  # FP32 [T, S]
    masked: bool = False  # a decode step, on every rank
    more: bool = False  # this rank has further chunks
    refused: bool = False  # this rank's input was bad, and it brings no tokens
    overlapped: bool = False  # the caller has other work between a start and its finish
    keeps: bool = False  # in a backward pass, or saving for one. If the host may wait, T then has no limit.
    memo: Sequence[int] | None = None  # if x is a gradient: the forward pass's `Arrived.memo`, zero-padded
    _arena: Arena = field(repr=False)
    _tag: int = field(default=0, repr=False)  # what the exchange is: see `moe_dispatch.tags`
    _sequence: Tensor | None = field(default=None, repr=False)  # if x is a gradient: int32 [1], its forward exchange's

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """2-D or 3-D scratch memory that lasts until the combine ends. Its rows start on 16 bytes."""
        return self._arena.rows(shape, dtype)


@dataclass(kw_only=True)
class Arrived:
    """The tokens that have a slot on this rank. The same addresses always give the same order."""

    tokens: Quantized  # E4M3 values [N, H], and FP32 scales [N, ceil(H / 128)]
    ids: Tensor  # int32 or int64 [N, S]: the index of a slot's expert, or -1 if it is not on this rank
    weights: Tensor  # FP32 [N, S]
    rows: int  # the rows to allocate: at least the number of ids that are not -1
    more: bool = False  # some rank has further chunks
    places: Tensor | None = None  # int32 [N]: each token's row in `tokens`, or -1. None: token n is in row n.
    memo: Sequence[int] = ()  # handed back in the backward pass; at most 2 * ranks + 2 numbers
    _sequence: Tensor | None = field(default=None, repr=False)  # int32 [1]: the exchange's number, if the device counts


@dataclass(kw_only=True)
class ExpertRows:
    """Arrivals that are sorted by expert already, which the GEMMs read in place. Not for `Outgoing.keeps`."""

    rows: Quantized  # contiguous [R, H], or masked [experts_per_rank, capacity, H]
    counts: Tensor  # int32 [experts_per_rank]
    row_weights: Tensor | None  # FP32, one for each row; None if the combine applies the weights
    more: bool = False


class Dispatcher(ABC):
    """One layer's transport. Every rank builds it in the layer's first call, and calls its methods in the same order.

    An exchange is `start_dispatch`, `finish_dispatch`, `start_combine` and `finish_combine`, which share a handle.
    Others may start before it ends. A backward pass is one more exchange, of the output's gradient.
    """

    _compares_tags = False  # or else the layer does, where the host waits

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @abstractmethod
    def start_dispatch(self, outgoing: Outgoing) -> Any:
        """Begins to send each token, in FP8, to the ranks of its slots. Returns a handle."""

    @abstractmethod
    def finish_dispatch(self, handle: Any) -> Arrived | ExpertRows:
        """What the ranks have sent here. Where the host waits, it raises `PeerError` if one has refused."""

    @abstractmethod
    def start_combine(self, handle: Any, y: Tensor, positions: Tensor | None, slot_values: Tensor | None) -> None:
        """Begins to send the experts' outputs back.

        Args:
            y: BF16 [R, H], or shaped as `ExpertRows.rows`.
            positions: int32 [N, S]: the row of y for each slot, or -1. None after `ExpertRows`.
            slot_values: In a backward pass, FP32 [N, S] with zeros for the slots of other ranks.
        """

    @abstractmethod
    def finish_combine(self, handle: Any, out: Tensor) -> Tensor | None:
        """Writes each token's sum to `out` [T, H]. Returns its slots' values, FP32 [T, S], if there were any."""

    def release(self, handle: Any) -> None:  # noqa: B027
        """Takes the place of both combine methods if no outputs follow."""

    def waits(self, masked: bool) -> bool:
        """Whether the host waits for the device in such a dispatch. If so, a call can run in chunks but not capture."""
        return not masked

    def take_error(self) -> Exception | None:
        """An error that the device has recorded so far, or None. It does not wait for the device."""
        return None

    def _replay_key(self, masked: bool) -> Hashable:
        """Not None if the next exchange is only launches of our kernels, which the launch cache may then replay."""
        return None
