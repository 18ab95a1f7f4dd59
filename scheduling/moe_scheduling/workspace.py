"""Scratch memory: a `Workspace` that layers share and CUDA graphs can rely on, and the `Arena` that one call gets."""

import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from moe_kernels.activations import Gate, activation_of
from moe_kernels.checks import check_flag, check_size
from moe_kernels.formats import BLOCK, FP8, PROGRESS_WORDS, ROW_ALIGNMENT, Quantized, blocks, round_up
from moe_scheduling.streams import StreamOrder

ALIGNMENT = 256  # bytes, of each buffer


def rows_bytes(rows: int, width: int, dtype: torch.dtype) -> int:
    """What `Arena.rows` takes."""
    return round_up(rows * round_up(width * dtype.itemsize, ROW_ALIGNMENT), ALIGNMENT)


def dense_bytes(size: int) -> int:
    """What `Arena.dense` takes for `size` elements."""
    return rows_bytes(1, size, torch.int32)


def quantized_bytes(rows: int, width: int) -> int:
    """What `Arena.quantized` takes."""
    return rows_bytes(rows, width, FP8) + dense_bytes(rows * blocks(width))


def mlp_bytes(rows: int, hidden: int, intermediate: int) -> int:
    """What the experts take for their FP8 rows, and for everything between their two GEMMs."""
    return quantized_bytes(rows, hidden) + quantized_bytes(rows, intermediate) + dense_bytes(PROGRESS_WORDS)


def _outside_inference_mode() -> AbstractContextManager[object]:
    """So that calls in any mode can write to a block."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


class Arena:
    """Hands out uninitialised buffers from a block of bytes. What does not fit comes from torch's allocator."""

    order: StreamOrder  # only in a workspace

    def __init__(self, nbytes: int, device: torch.device, block: Tensor | None = None) -> None:
        if block is None:
            with _outside_inference_mode():
                block = torch.empty(round_up(nbytes, ALIGNMENT), dtype=torch.uint8, device=device)
        self.nbytes, self.device, self.block, self._typed = nbytes, device, block, {torch.uint8: block}
        self.used = self.peak = 0  # they exceed nbytes after an overflow
        self.identity = block.data_ptr(), nbytes

    @contextmanager
    def temporaries(self) -> Iterator[None]:
        """The buffers that are taken inside are handed out again afterwards."""
        before = self.used
        yield
        self.used = before

    def _take(self, nbytes: int, shape: tuple[int, ...], pitch: int, dtype: torch.dtype) -> Tensor:
        start, self.used = self.used, self.used + nbytes
        self.peak = max(self.peak, self.used)
        if self.used > self.nbytes or not self.nbytes:
            padded = torch.empty((*shape[:-1], pitch), dtype=dtype, device=self.device)
            return padded if pitch == shape[-1] else padded[..., : shape[-1]]
        if dtype not in self._typed:
            with _outside_inference_mode():
                self._typed[dtype] = self.block.view(dtype)
        typed, strides = self._typed[dtype], (math.prod(shape[-2:-1]) * pitch, pitch, 1)[-len(shape) :]
        return typed.as_strided(shape, strides, typed.storage_offset() + start // dtype.itemsize)

    def rows(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A 2-D or 3-D tensor with aligned rows."""
        nbytes = rows_bytes(math.prod(shape[:-1]), shape[-1], dtype)
        return self._take(nbytes, shape, round_up(shape[-1], ROW_ALIGNMENT // dtype.itemsize), dtype)

    def dense(self, shape: tuple[int, ...], dtype: torch.dtype = torch.int32) -> Tensor:
        """A contiguous int32 or FP32 tensor of up to three axes."""
        return self._take(dense_bytes(math.prod(shape)), shape, shape[-1], dtype)

    def quantized(self, shape: tuple[int, ...], block_rows: int = 1) -> Quantized:
        *lead, rows, columns = shape
        return self.rows(shape, FP8), self.dense((*lead, -(-rows // block_rows), blocks(columns)), torch.float32)

    def weight(self, shape: tuple[int, ...]) -> Quantized:
        return self.quantized(shape, block_rows=BLOCK)


class Workspace:
    """Scratch memory for any number of layers. It holds nothing between calls, and no output aliases it.

    Layers reserve what they need when they are built, and the first call allocates it. A call holds a block of
    `nbytes` from its dispatch to its combine. Calls that overlap on the host get a block each; a call on another
    stream than the block's last waits for that stream. Memory that a CUDA graph has captured stays where it is
    for as long as the workspace lives, also when the workspace grows. With `releasable`, a graph also outlasts
    `release()` and `restore()`.
    """

    _callers: Arena | None = None  # the one block, if the memory is the caller's

    def __init__(self, nbytes: int = 0, *, releasable: bool = False) -> None:
        check_size("nbytes", nbytes, least=0)
        check_flag("releasable", releasable)
        self._nbytes, self._releasable = nbytes, releasable
        self._lock = threading.Lock()
        self._idle: dict[torch.device, list[Arena]] = {}
        self._captured: set[Arena] = set()
        self._blocks = 0  # idle or not
        self._pages: weakref.WeakSet[Any] = weakref.WeakSet()
        self._released = False

    @classmethod
    def over(cls, memory: Tensor) -> Self:
        """A workspace in the caller's own contiguous tensor of any type, which may hold anything between calls.

        It serves one call at a time, and never grows. Up to 255 bytes at either end are unused, to align buffers.
        """
        if not isinstance(memory, Tensor):
            raise TypeError(f"memory has type {type(memory).__name__}; it must be a tensor")
        if memory.is_meta or not memory.is_contiguous():
            problem = "is on the meta device" if memory.is_meta else f"has strides {list(memory.stride())}"
            raise ValueError(f"memory {problem}; it must be contiguous, and hold data")
        start = -memory.data_ptr() % (ALIGNMENT if memory.is_cuda else ROW_ALIGNMENT)
        nbytes = max(memory.nbytes - start, 0) // ALIGNMENT * ALIGNMENT
        workspace, device = cls(nbytes), memory.device
        arena = Arena(nbytes, device, memory.detach().view(-1).view(torch.uint8)[start : start + nbytes])
        arena.order = StreamOrder(device)
        workspace._callers, workspace._idle[device], workspace._blocks = arena, [arena], 1
        return workspace

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Workspace, releasable=self._releasable), (self._nbytes,)

    @property
    def nbytes(self) -> int:
        """The size of a block: the largest reservation so far."""
        return self._nbytes

    @staticmethod
    def bytes_for_rows(
        rows: int, hidden: int, intermediate: int, *, activation: str | Gate = "swiglu", bias: bool = False
    ) -> int:
        """The most that `expert_mlp` needs for `rows` rows; in the masked layout that is experts x capacity."""
        check_size("rows", rows, least=0)
        check_size("hidden", hidden)
        check_size("intermediate", intermediate)
        check_flag("bias", bias)
        activation_of(activation)
        return mlp_bytes(rows, hidden, intermediate)

    def reserve(self, nbytes: int) -> None:
        """Makes later calls' blocks at least this large."""
        check_size("nbytes", nbytes, least=0)
        if self._callers and nbytes > self._nbytes:
            raise ValueError(f"workspace has {self._nbytes} aligned bytes of the caller's; it must have {nbytes}")
        with self._lock:
            self._nbytes = max(self._nbytes, nbytes)

    def release(self) -> None:
        """Gives the memory back to the device, for any process to use. No graph may replay until `restore()`."""
        if self._callers:
            raise RuntimeError("the workspace lies in the caller's own memory, which only the caller can free")
        with self._lock:
            if self._blocks > sum(map(len, self._idle.values())):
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
                    self._blocks -= len(idle)
                    idle.clear()
        torch.cuda.empty_cache()

    def restore(self) -> None:
        """Takes the memory again. The next eager call would do so too."""
        for device in list(self._idle):
            self._give_back(self._acquire(device))

    def _map_again(self) -> None:
        for pages in self._pages:
            pages.range.map()
        self._released = False

    def _has_pages(self, device: torch.device) -> bool:
        return self._releasable and device.type == "cuda"

    def _new_arena(self, device: torch.device) -> Arena:
        if self._callers and self._callers.device != device:
            raise ValueError(f"workspace is on {self._callers.device}; it must be on {device}")
        if self._callers:
            raise RuntimeError("another call is using the workspace; one in the caller's memory serves one at a time")
        pages = None
        if self._has_pages(device) and self._nbytes:
            from moe_scheduling.pages import Pages

            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("a releasable workspace cannot grow in a CUDA graph's capture; call warmup() before")
            pages = Pages(self._nbytes, device)
        arena = Arena(self._nbytes, device, pages.tensor() if pages else None)
        arena.order = StreamOrder(device, None if pages else arena.block)
        with self._lock:
            self._blocks += 1
            self._pages.update([pages] if pages else [])
        return arena

    def _acquire(self, device: torch.device) -> Arena:
        """A block for one call, which the current stream may use. `_give_back` follows."""
        with self._lock:
            if self._released:
                self._map_again()
            idle = self._idle.get(device)
            arena = idle.pop() if idle else None
            if arena and arena.nbytes < self._nbytes:
                arena = None  # frees the old block first, unless a graph has seen it
                self._blocks -= 1
        if arena is None:
            arena = self._new_arena(device)
        arena.used = arena.peak = 0
        try:
            # Asking the driver takes a microsecond, and the default stream cannot be captured.
            if arena.order.on_gpu and arena.order.follow() and torch.cuda.is_current_stream_capturing():
                self._captured.add(arena)
        except BaseException:
            self._give_back(arena)
            raise
        return arena

    def _give_back(self, arena: Arena) -> None:
        self._idle.setdefault(arena.device, []).append(arena)  # atomic, so it needs no lock

    @contextmanager
    def _lease(self, device: torch.device) -> Iterator[Arena]:
        arena = self._acquire(device)
        try:
            yield arena
        finally:
            self._give_back(arena)


def lease(workspace: Workspace | None, device: torch.device, nbytes: int = 0) -> AbstractContextManager[Arena]:
    """One call's scratch memory. Without a workspace it borrows `nbytes` from torch's allocator."""
    return nullcontext(Arena(nbytes, device)) if workspace is None else workspace._lease(device)


def check_workspace(workspace: Any) -> Workspace:
    if not isinstance(workspace, Workspace):
        raise TypeError(f"workspace has type {type(workspace).__name__}; it must be a Workspace or None")
    return workspace


def check_apart(workspace: Workspace, **tensors: Any) -> None:
    """Raises if a tensor lies in the memory that the caller has made into a workspace."""
    if workspace._callers:
        start, nbytes = workspace._callers.identity
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor) and start - tensor.nbytes < tensor.data_ptr() < start + nbytes:
                raise ValueError(f"{name} overlaps the workspace's memory; they must be apart")
