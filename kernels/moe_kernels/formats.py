"""How quantised tensors lie in memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels import recording

FP8 = torch.float8_e4m3fn
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)
BLOCK = 128
ROW_ALIGNMENT = 16  # bytes; the copy engine and vector accesses need it
INDEXER_HEADS, INDEXER_DEPTHS = (32, 64), (32, 64, 128)
PAGE_KEYS = 64
PROGRESS_WORDS = 513  # int32 counters that the launch of both GEMMs needs; mirrors progress.cuh
SORTED_CHUNK = 2048  # ids for which `route_many` takes a counter for each group; mirrors sorting.cu

Quantized = tuple[Tensor, Tensor]  # E4M3 values, and FP32 scales that multiply them
Operand = Tensor | Quantized
Launch = Callable[[], None]  # repeats a call's work on the same tensors


class GateUp(NamedTuple):
    """The two halves of a gated projection, each [E, I, H]."""

    gate: Quantized
    up: Quantized
    up_offset: int = 0  # the first up row's place in its block of scales; only a fused tensor has one


class Slots(NamedTuple):
    """Where each token goes. After its own slots it has `shared` more, one for each of the last experts."""

    ids: Tensor  # [T, k], int32 or int64
    weights: Tensor  # [T, k]
    shared: int = 0
    shared_weights: Tensor | None = None  # [T]; None is 1


class Layout(NamedTuple):
    """Rows by expert: contiguous [R, H], or masked [E, capacity, H]. Those past the counts are garbage."""

    rows: Quantized  # with `sources`, the tokens that they stand for
    counts: Tensor  # int32 [E]
    row_weights: Tensor | None  # FP32, one for each row
    progress: Tensor  # int32 [PROGRESS_WORDS]: scratch memory
    expected_rows: int | None = None  # an expert's mean, where the tensors' sizes overstate it
    cleared: bool = False  # `progress` holds zeros, as after `lay_out`
    in_place: bool = False  # the output may overwrite the rows or their weights
    sources: Tensor | None = None  # int32 [R]: each row's token


class Stretches(NamedTuple):
    """A layout's rows in stretches of up to 128, each of one expert. A stretch is a block of a weight gradient's K."""

    table: Tensor  # int32 [stretches, 4]: first row and rows, then the expert's first stretch and stretches; or zeros
    sizes: Tensor  # int32 [E]: 128 times each expert's stretches


class SwigluGradients(NamedTuple):
    """What the activation's backward pass writes. W is I rounded up to whole blocks; None is left out."""

    row_weights: Tensor  # FP32 [W / 128, R]: summed over its first axis, the gradient of each row's weight
    rows: Quantized | None  # [R, 2W]: of gate, then of up, with zeros past each one's I columns
    columns: Quantized | None  # the same 2I columns, as a weight gradient's flat operand
    activations: Quantized | None  # silu(gate) * up * weight, likewise


class Runs(NamedTuple):
    """Stretches of rows, each of one expert. All three are int32, [runs]."""

    sizes: Tensor
    starts: Tensor
    owners: Tensor


class Ranges(NamedTuple):
    """The keys that each query sees, from `starts` (None: 0) up to `ends`. Both are int32, [sequences, queries]."""

    starts: Tensor | None
    ends: Tensor
    staggered: bool = False  # `ends` is the last query's, and each before it sees one key fewer
    relative: bool = False  # a row's first logit goes to column 0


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
    recording.spoil()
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
    """Whether the copy engine can write it: that stores whole runs of 16 bytes, also past a row's end."""
    return has_aligned_rows(tensor) and tensor.shape[-1] * tensor.itemsize % ROW_ALIGNMENT == 0


def contiguous(tensor: Tensor) -> Tensor:
    """The tensor itself, or else a copy."""
    if not tensor.is_contiguous():
        recording.spoil()
    return tensor.contiguous()


def with_aligned_rows(tensor: Tensor) -> Tensor:
    """The tensor itself, or else a copy."""
    return tensor if has_aligned_rows(tensor) else empty_rows(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)
