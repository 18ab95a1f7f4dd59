"""The FP8 recipe. BlockScale in cuda/common/base.cuh does the same operations, so both give the same bits."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels.formats import BLOCK, FP8, Quantized, blocks

LARGEST = 448  # of E4M3
_SMALLEST_AMAX = 1e-30  # keeps the scale of an all-zero block, and its inverse, finite


def encode(x: Tensor, block_rows: int = 1, largest: int = LARGEST) -> Quantized:
    """Quantises [rows, columns] in blocks of block_rows x 128."""
    rows, columns = x.shape
    tiled = pad(x.float(), (0, -columns % BLOCK, 0, -rows % block_rows))
    tiled = tiled.reshape(len(tiled) // block_rows, block_rows, blocks(columns), BLOCK)
    scales = tiled.abs().amax((1, 3), keepdim=True).clamp_(min=_SMALLEST_AMAX).mul_(1 / largest)
    values = (tiled * scales.reciprocal()).to(FP8).flatten(2).flatten(0, 1)
    return values[:rows, :columns], scales[:, 0, :, 0]


def widen(values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """A row-major copy of FP8 values. A matmul's order of sums, and so its bits, can depend on strides."""
    return values.to(dtype, memory_format=torch.contiguous_format)


def decode(x: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """The numbers behind values with 1x128 scales."""
    values, scales = x
    return widen(values, dtype) * scales.repeat_interleave(BLOCK, -1)[..., : values.shape[-1]]


class WeightDecoder:
    """Decodes one expert at a time into one buffer. This is most of a CPU's decode step, so each call does little."""

    def __init__(self, weights: Quantized, dtype: torch.dtype, row_offset: int) -> None:
        values, scales = weights
        _, rows, columns = values.shape
        self._codes, self._scales = values.view(torch.int8), scales[:, :, None, :, None] * 256
        shape = scales.shape[1] * BLOCK, scales.shape[2] * BLOCK
        self._bits, self._numbers = (values.new_empty(shape, dtype=kind) for kind in (torch.int16, dtype))
        self._halves = self._bits.view(torch.float16)
        self._blocks = self._numbers.view(scales.shape[1], BLOCK, scales.shape[2], BLOCK)
        window = slice(row_offset, row_offset + rows), slice(columns)
        self._source, self._result = self._bits[window], self._numbers[window]

    def __call__(self, expert: int) -> Tensor:
        # A CPU converts FP8 slowly. Shifted into a float16, the same bits are the value over 256.
        # The NaN code reads as 480; `encode` gives a block with a NaN a NaN scale as well.
        self._source.copy_(self._codes[expert])
        self._bits.mul_(128).bitwise_and_(~(1 << 14))
        self._numbers.copy_(self._halves)
        self._blocks.mul_(self._scales[expert])
        return self._result
