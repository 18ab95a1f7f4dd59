"""How quantised tensors lie in memory."""

import math

import torch
from torch import Tensor

from moe_kernels.launch_cache import mark_not_replayable

FP8 = torch.float8_e4m3fn
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)
BLOCK = 128
ROW_ALIGNMENT = 16  # bytes; TMA and vector accesses need it
INDEXER_HEADS, INDEXER_DEPTHS = (32, 64), (32, 64, 128)
PAGE_KEYS = 64
PROGRESS_WORDS = 513  # int32 counters that the launch of both GEMMs needs; mirrors progress.cuh
SORTED_CHUNK = 2048  # ids for which `sort_many_by_expert` takes a counter for each group; mirrors sorting.cu

Quantized = tuple[Tensor, Tensor]  # E4M3 values, and FP32 scales that multiply them
Operand = Tensor | Quantized


def blocks(size: int) -> int:
    return -(-size // BLOCK)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def empty_rows(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A new tensor with aligned rows."""
    mark_not_replayable()
    pitch = round_up(shape[-1], ROW_ALIGNMENT // dtype.itemsize)
    padded = torch.empty((*shape[:-1], pitch), dtype=dtype, device=device)
    return padded if pitch == shape[-1] else padded[..., : shape[-1]]


def empty_quantized(shape: tuple[int, ...], device: torch.device, block_rows: int = 1) -> Quantized:
    *lead, rows, columns = shape
    scales = torch.empty((*lead, -(-rows // block_rows), blocks(columns)), dtype=torch.float32, device=device)
    return empty_rows(shape, FP8, device), scales


def has_aligned_rows(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    step = ROW_ALIGNMENT // tensor.itemsize
    aligned = inner == 1 and tensor.data_ptr() % ROW_ALIGNMENT == 0 and outer[-1] >= tensor.shape[-1]
    return aligned and min(outer) > 0 and math.gcd(*outer) % step == 0


def has_aligned_ends(tensor: Tensor) -> bool:
    """Whether TMA can write it: that stores whole runs of 16 bytes, also past a row's end."""
    return has_aligned_rows(tensor) and tensor.shape[-1] * tensor.itemsize % ROW_ALIGNMENT == 0


def contiguous(tensor: Tensor) -> Tensor:
    """The tensor itself, or else a copy."""
    if not tensor.is_contiguous():
        mark_not_replayable()
    return tensor.contiguous()


def with_aligned_rows(tensor: Tensor) -> Tensor:
    """The tensor itself, or else a copy."""
    return tensor if has_aligned_rows(tensor) else empty_rows(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)
