"""Carves one call's buffers out of a block of memory."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from moe_kernels import recording
from moe_kernels.formats import FP8, PROGRESS_WORDS, ROW_ALIGNMENT, Quantized, blocks, empty_rows, round_up

_BUFFER_ALIGNMENT = 256
_MOST_REPLAYS = 8192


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


def _outside_inference_mode() -> AbstractContextManager[object]:
    """So that calls in any mode can write to a block."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


class Arena:
    """Hands out uninitialised buffers. What the block has no room for comes from torch's allocator."""

    def __init__(self, nbytes: int, device: torch.device, block: Tensor | None = None) -> None:
        self.nbytes, self.device = nbytes, device
        self.used = 0  # exceeds nbytes after an overflow
        self.replays: dict[Hashable, Callable[[int, Sequence[int]], None]] = {}  # of calls that used this block
        if block is None or block.storage_offset():
            with _outside_inference_mode():
                new = torch.empty(round_up(nbytes, _BUFFER_ALIGNMENT), dtype=torch.uint8, device=device)
                block = new if block is None else new.copy_(block)
        self.block, self._typed = block, {torch.uint8: block}

    def remember(self, key: Hashable, recorded: recording.Recording, addresses: Sequence[int] = ()) -> None:
        """Keeps a call's launches, if they can stand for it. `addresses` are of the tensors that may move."""
        if key is None or not recorded.complete or not recorded.launches:
            return
        if not all(addresses) or len(set(addresses)) < len(addresses):
            return
        from moe_kernels.jit.launch import loaded
        from moe_kernels.jit.replay import Replay

        if len(self.replays) >= _MOST_REPLAYS:
            self.replays.clear()
        self.replays[key] = Replay(loaded(self.device.index), recorded, addresses)

    def _take(self, nbytes: int, shape: tuple[int, ...], pitch: int, dtype: torch.dtype) -> Tensor | None:
        start, self.used = self.used, self.used + nbytes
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

    def quantized(self, shape: tuple[int, ...]) -> Quantized:
        return self.rows(shape, FP8), self.dense((*shape[:-1], blocks(shape[-1])), torch.float32)
