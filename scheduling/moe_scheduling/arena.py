"""Carves one call's buffers out of a block of memory."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from moe_kernels import recording
from moe_kernels.formats import FP8, PROGRESS_WORDS, ROW_ALIGNMENT, Quantized, blocks, empty_rows, round_up

_BUFFER_ALIGNMENT = 256
_MOST_REPLAYS = 8192

Replay = Callable[[int, Sequence[int]], None]  # takes a stream's handle, and where the moving tensors now are


def rows_bytes(rows: int, width: int, dtype: torch.dtype) -> int:
    """What `Arena.rows` takes."""
    return round_up(rows * round_up(width * dtype.itemsize, ROW_ALIGNMENT), _BUFFER_ALIGNMENT)


def dense_bytes(size: int) -> int:
    """What `Arena.dense` takes for `size` elements."""
    return rows_bytes(1, size, torch.int32)


def quantized_bytes(rows: int, width: int) -> int:
    """What `Arena.quantized` takes."""
    return rows_bytes(rows, width, FP8) + dense_bytes(rows * blocks(width))


PROGRESS_BYTES = dense_bytes(PROGRESS_WORDS)


def mlp_bytes(rows: int, hidden: int, intermediate: int) -> int:
    """What the experts take for `rows` FP8 rows: the first GEMM's output and the second's."""
    return quantized_bytes(rows, intermediate) + rows_bytes(rows, hidden, torch.bfloat16)


def replay_of(recorded: recording.Recording, device: torch.device, addresses: Sequence[int]) -> Replay | None:
    """None unless the launches can stand for the call. `addresses` are of the tensors that may move."""
    if not (recorded.complete and recorded.launches and all(addresses)) or len(set(addresses)) < len(addresses):
        return None
    from moe_kernels.jit import launch, replay

    return replay.Replay(launch.loaded(device.index), recorded, addresses)


def _outside_inference_mode() -> AbstractContextManager[object]:
    """So that calls in any mode can write to a block."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


class Arena:
    """Hands out uninitialised buffers. What the block has no room for comes from torch's allocator."""

    def __init__(self, nbytes: int, device: torch.device, block: Tensor | None = None) -> None:
        self.nbytes, self.device = nbytes, device
        self.used = self.peak = 0  # they exceed nbytes after an overflow
        self.replays: dict[Hashable, Replay] = {}  # of calls that used this block
        if block is None or block.storage_offset():
            with _outside_inference_mode():
                new = torch.empty(round_up(nbytes, _BUFFER_ALIGNMENT), dtype=torch.uint8, device=device)
                block = new if block is None else new.copy_(block)
        self.block, self._typed = block, {torch.uint8: block}

    def remember(self, key: Hashable, recorded: recording.Recording, addresses: Sequence[int] = ()) -> None:
        """Keeps a call's launches, if `replay_of` accepts them."""
        if key is not None and (replay := replay_of(recorded, self.device, addresses)):
            if len(self.replays) >= _MOST_REPLAYS:
                self.replays.clear()
            self.replays[key] = replay

    @contextmanager
    def lending(self) -> Iterator[None]:
        """The buffers that are taken inside are handed out again afterwards."""
        before = self.used
        yield
        self.used = before

    def _take(self, nbytes: int, shape: tuple[int, ...], pitch: int, dtype: torch.dtype) -> Tensor | None:
        start, self.used = self.used, self.used + nbytes
        self.peak = max(self.peak, self.used)
        if self.used > self.nbytes or not self.nbytes:
            recording.spoil()
            return None
        strides = (math.prod(shape[-2:-1]) * pitch, pitch, 1)[-len(shape) :]
        if dtype not in self._typed:
            with _outside_inference_mode():
                self._typed[dtype] = self.block.view(dtype)
        return self._typed[dtype].as_strided(shape, strides, start // dtype.itemsize)

    def rows(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A 2-D or 3-D tensor with aligned rows."""
        nbytes = rows_bytes(math.prod(shape[:-1]), shape[-1], dtype)
        taken = self._take(nbytes, shape, round_up(shape[-1], ROW_ALIGNMENT // dtype.itemsize), dtype)
        return empty_rows(shape, dtype, self.device) if taken is None else taken

    def dense(self, shape: tuple[int, ...], dtype: torch.dtype = torch.int32) -> Tensor:
        """A contiguous int32 or FP32 tensor of up to three axes."""
        taken = self._take(dense_bytes(math.prod(shape)), shape, shape[-1], dtype)
        return torch.empty(shape, dtype=dtype, device=self.device) if taken is None else taken

    def quantized(self, shape: tuple[int, ...], block_rows: int = 1) -> Quantized:
        *lead, rows, columns = shape
        return self.rows(shape, FP8), self.dense((*lead, -(-rows // block_rows), blocks(columns)), torch.float32)
