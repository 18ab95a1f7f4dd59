"""Scratch memory that layers share and CUDA graphs can rely on."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from moe_kernels.checks import check_size
from moe_scheduling.arena import PROGRESS_BYTES, Arena, quantized_bytes
from moe_scheduling.streams import StreamOrder


class _Slot:
    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.arena = Arena(nbytes, device)
        self.order = StreamOrder(device, self.arena.block)


class Workspace:
    """Scratch memory for any number of layers. It holds nothing between calls, and no output aliases it.

    Layers reserve what they need when they are built, and the first call allocates it. A call holds a slot of
    `nbytes` from its dispatch to its combine. Calls that overlap on the host get a slot each; a call on another
    stream than the slot's last waits for that stream. Memory that a CUDA graph has captured stays where it is
    for as long as the workspace lives, also when the workspace grows.
    """

    def __init__(self, nbytes: int = 0) -> None:
        check_size("nbytes", nbytes, least=0)
        self._nbytes = nbytes
        self._lock = threading.Lock()
        self._idle: dict[torch.device, list[_Slot]] = {}
        self._captured: set[Arena] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Workspace, (self._nbytes,)

    @property
    def nbytes(self) -> int:
        """The size of a slot: the largest reservation so far."""
        return self._nbytes

    @staticmethod
    def bytes_for_rows(rows: int, hidden: int, intermediate: int) -> int:
        """The most that `expert_mlp` needs for `rows` rows; in the masked layout that is experts x capacity."""
        check_size("rows", rows, least=0)
        check_size("hidden", hidden)
        check_size("intermediate", intermediate)
        return quantized_bytes(rows, hidden) + quantized_bytes(rows, intermediate) + PROGRESS_BYTES

    def reserve(self, nbytes: int) -> None:
        """Makes later calls' slots at least this large."""
        check_size("nbytes", nbytes, least=0)
        with self._lock:
            self._nbytes = max(self._nbytes, nbytes)

    @contextmanager
    def _lease(self, device: torch.device) -> Iterator[Arena]:
        with self._lock:
            idle = self._idle.setdefault(device, [])
            slot = idle.pop() if idle else None
        if slot is None or slot.arena.nbytes < self._nbytes:
            slot = None  # frees the old block first, unless a graph has seen it
            slot = _Slot(self._nbytes, device)
        try:
            if device.type == "cuda":
                self._follow_last_call(slot)
            slot.arena.used = 0
            yield slot.arena
        finally:
            with self._lock:
                idle.append(slot)

    def _replay(self, key: Hashable, device: torch.device, addresses: Sequence[int] = ()) -> bool:
        """Repeats the launches that the next slot's arena remembers for `key`, if it does."""
        with self._lock:
            idle = self._idle.get(device)
            if not idle or (replay := idle[-1].arena.replays.get(key)) is None or idle[-1].arena.nbytes < self._nbytes:
                return False
            slot = idle.pop()
        try:
            replay(self._follow_last_call(slot), addresses)
        finally:
            with self._lock:
                idle.append(slot)
        return True

    def _follow_last_call(self, slot: _Slot) -> int:
        """Returns the current stream's handle."""
        if torch.cuda.is_current_stream_capturing():
            self._captured.add(slot.arena)
        return slot.order.follow()


def check_workspace(workspace: Any) -> Workspace:
    if not isinstance(workspace, Workspace):
        raise TypeError(f"workspace has type {type(workspace).__name__}; it must be a Workspace or None")
    return workspace
