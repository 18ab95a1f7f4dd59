"""How quantised tensors lie in memory."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from moe_kernels.launch_cache import mark_not_replayable

if TYPE_CHECKING:
    from moe_kernels.backend import Kernels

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


class GateUp(NamedTuple):
    """The two halves of a gated projection, each [E, I, H]."""

    gate: Quantized
    up: Quantized
    up_offset: int = 0  # the first up row's place in its block of scales; only a fused tensor has one


class Fp8Weight(NamedTuple):
    """A weight [.., N, K] in E4M3, with an FP32 scale for each 128x128 block. The GEMMs read this format."""

    values: Tensor
    scales: Tensor

    @property
    def copy_shape(self) -> None:
        return None

    def as_fp8(self, kernels: "Kernels", out: Quantized | None = None) -> "Fp8Weight":
        return self

    @property
    def operand(self) -> Operand:
        return self


class FloatWeight(NamedTuple):
    """A weight [.., N, K] in one of `FLOATS`. It is quantised for each GEMM, and it alone can have a gradient."""

    values: Tensor

    @property
    def copy_shape(self) -> tuple[int, ...]:
        return self.values.shape

    def as_fp8(self, kernels: "Kernels", out: Quantized | None = None) -> Fp8Weight:
        out = out or empty_quantized(self.values.shape, self.values.device, BLOCK)
        kernels.quantize_blocks(self.values.detach(), out)
        return Fp8Weight(*out)

    @property
    def operand(self) -> Operand:
        return self.values


# A weight's format is its type. Each is a tuple of its tensors, and `operand` is the form in which a caller passes it.
# `as_fp8` gives what the GEMMs read. If that is a copy, it goes to `out` of `copy_shape`, or else to torch's memory.
Weight = Fp8Weight | FloatWeight


def blocks(size: int) -> int:
    return -(-size // BLOCK)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def split_gate_up(fused: Quantized) -> GateUp:
    """Views of the halves of [E, 2I, H]."""
    values, scales = fused
    half = values.shape[1] // 2
    gate = values[:, :half], scales[:, : blocks(half)]
    return GateUp(gate, (values[:, half:], scales[:, half // BLOCK :]), half % BLOCK)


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
