"""Scratch memory that layers share and CUDA graphs can rely on."""

import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from moe_kernels.checks import check_size
from moe_scheduling.arena import PROGRESS_BYTES, Arena, quantized_bytes
from moe_scheduling.streams import StreamOrder


class _Slot:
    def __init__(self, nbytes: int, device: torch.device, pages: Any = None) -> None:
        self.arena = Arena(nbytes, device, pages and pages.tensor())
        self.order = StreamOrder(device, None if pages else self.arena.block)


class Workspace:
    """Scratch memory for any number of layers. It holds nothing between calls, and no output aliases it.

    Layers reserve what they need when they are built, and the first call allocates it. A call holds a slot of
    `nbytes` from its dispatch to its combine. Calls that overlap on the host get a slot each; a call on another
    stream than the slot's last waits for that stream. Memory that a CUDA graph has captured stays where it is
    for as long as the workspace lives, also when the workspace grows. With `releasable`, a graph also outlasts
    `release()` and `restore()`.
    """

    def __init__(self, nbytes: int = 0, *, releasable: bool = False) -> None:
        check_size("nbytes", nbytes, least=0)
        if not isinstance(releasable, bool):
            raise TypeError(f"releasable is {releasable!r}; it must be True or False")
        self._nbytes, self._releasable = nbytes, releasable
        self._lock = threading.Lock()
        self._idle: dict[torch.device, list[_Slot]] = {}
        self._captured: set[Arena] = set()
        self._slots = 0  # idle or not
        self._pages: weakref.WeakSet[Any] = weakref.WeakSet()
        self._released = False

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Workspace, releasable=self._releasable), (self._nbytes,)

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

    def release(self) -> None:
        """Gives the memory back to the device, for any process to use. No graph may replay until `restore()`."""
        with self._lock:
            if self._slots > sum(map(len, self._idle.values())):
                raise RuntimeError("a call is using the workspace; finish it before release()")
            if self._captured and not self._releasable:
                raise RuntimeError(
                    "a CUDA graph has captured the workspace; to release it, make it with releasable=True"
                )
            self._released = True
            for pages in self._pages:
                pages.range.unmap()
            for device, idle in self._idle.items():
                if not self._has_pages(device):
                    self._slots -= len(idle)
                    idle.clear()
        torch.cuda.empty_cache()

    def restore(self) -> None:
        """Takes the memory again. The next eager call would do so too."""
        for device in list(self._idle):
            with self._lease(device):
                pass

    def _map_again(self) -> None:
        for pages in self._pages:
            pages.range.map()
        self._released = False

    def _has_pages(self, device: torch.device) -> bool:
        return self._releasable and device.type == "cuda"

    def _new_slot(self, device: torch.device) -> _Slot:
        pages = None
        if self._has_pages(device) and self._nbytes:
            from moe_scheduling.pages import Pages

            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("a releasable workspace cannot grow in a CUDA graph's capture; call warmup() before")
            pages = Pages(self._nbytes, device)
        slot = _Slot(self._nbytes, device, pages)
        with self._lock:
            self._slots += 1
            self._pages.update([pages] if pages else [])
        return slot

    @contextmanager
    def _lease(self, device: torch.device) -> Iterator[Arena]:
        with self._lock:
            if self._released:
                self._map_again()
            idle = self._idle.setdefault(device, [])
            slot = idle.pop() if idle else None
            if slot and slot.arena.nbytes < self._nbytes:
                slot = None  # frees the old block first, unless a graph has seen it
                self._slots -= 1
        if slot is None:
            slot = self._new_slot(device)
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
            idle = None if self._released else self._idle.get(device)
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
