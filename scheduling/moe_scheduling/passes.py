"""Repeats a forward or backward pass's launches, once its tensors come back to the same places."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from moe_kernels import recording
from moe_scheduling.arena import Arena, Replay, replay_of

_MOST = 512


class WarmPasses:
    """A pass borrows one block from torch's allocator, so nothing stays allocated between passes.

    The first pass of its kind measures that block. In a training loop the allocator soon gives the same addresses in
    every step. The second pass on them is recorded, and later ones are replays. No two threads hold the same block,
    so none share a replay.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sizes: dict[Hashable, int] = {}
        self._replays: dict[Hashable, Replay | None] = {}

    def run(
        self, work: Callable[[Arena], object], options: Hashable, fixed: Sequence[Tensor], moving: Sequence[Tensor]
    ) -> None:
        """`work` may depend only on `options` and the tensors. No tensor map may describe those that are `moving`."""
        kind = options, *[(tensor.shape, tensor.stride(), tensor.dtype) for tensor in (*fixed, *moving)]
        arena = Arena(self._sizes.get(kind, 0), self._device)
        key = kind, arena.block.data_ptr(), *map(Tensor.data_ptr, fixed)
        addresses = [*map(Tensor.data_ptr, moving)]
        if replay := self._replays.get(key):
            return replay(torch._C._cuda_getCurrentRawStream(self._device.index), addresses)
        with recording.record() as recorded:
            work(arena)
        if len(self._replays) >= _MOST:
            self._sizes.clear()
            self._replays.clear()
        self._sizes[kind] = arena.peak
        self._replays[key] = replay_of(recorded, self._device, addresses) if key in self._replays else None
