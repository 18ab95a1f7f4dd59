"""GEMMs, expert by expert. These read the counts on the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_kernels.activations import SWIGLU
from moe_kernels.formats import FP8, Down, Fp8RowWeight, Fp8Weight, GateUp, Quantized, StoredWeight, part_of
from moe_kernels.records import Runs, WeightSource
from moe_kernels.reference.activations import activate, to_saved
from moe_kernels.reference.four_bit import multiplied
from moe_kernels.reference.gradients import transpose_blocks
from moe_kernels.reference.quantization import WeightDecoder, decode, encode
from moe_kernels.reference.rows import quantize_blocks


def _fill(source: WeightSource | None) -> None:
    if source:
        (transpose_blocks if source.transposed else quantize_blocks)(source.values, source.out)


def _gathered(x: Quantized, row_to_token: Tensor | None) -> Quantized:
    return x if row_to_token is None else (x[0].view(torch.uint8)[row_to_token].view(FP8), x[1][row_to_token])


def _decoder(weights: StoredWeight, dtype: torch.dtype, row_offset: int) -> Callable[[int], Tensor]:
    if isinstance(weights, Fp8Weight):
        return WeightDecoder(weights, dtype, row_offset)
    numbers: Callable[[Any], Tensor] = Fp8RowWeight.dequantize if isinstance(weights, Fp8RowWeight) else multiplied
    return lambda expert: numbers(part_of(weights, expert)).to(dtype).contiguous()


class _LiveRows:
    """The rows that the counts cover, decoded and packed."""

    def __init__(self, x: Quantized, counts: Tensor, batch_invariant: bool) -> None:
        values, scales = x
        capacity = values.shape[-2]
        counts = counts.clamp(0, capacity)
        self.index: Tensor | slice
        if values.dim() == 3:
            self.index = torch.arange(capacity, device=values.device) < counts[:, None]
            self._ends = counts.cumsum(0).tolist()
        else:
            self._ends = counts.cumsum(0).clamp(max=capacity).tolist()
            self.index = slice(self._ends[-1])
        # A library's matmul sums in an order that depends on the row count. In FP64 the final rounding hides that.
        precision = torch.float64 if batch_invariant else torch.float32
        self._numbers = decode((values.view(torch.uint8)[self.index].view(values.dtype), scales[self.index]), precision)

    def times(self, weights: StoredWeight, offset: int = 0) -> Tensor:
        """Each row times its expert's weights, whose first row is row `offset` of its block of scales."""
        decoded = _decoder(weights, self._numbers.dtype, offset)
        out = self._numbers.new_empty(len(self._numbers), weights.shape[1])
        for expert, (start, end) in enumerate(zip([0, *self._ends], self._ends, strict=False)):
            if end > start:
                torch.mm(self._numbers[start:end], decoded(expert).T, out=out[start:end])  # autocast spares `out=`
        return out

    def of_experts(self, table: Tensor) -> Tensor:
        """For each row, its expert's row of the table."""
        return table.repeat_interleave(torch.tensor([0, *self._ends], device=table.device).diff(), 0)

    def write(self, rows: Quantized, out: Quantized) -> None:
        out[0].view(torch.uint8)[self.index], out[1][self.index] = rows[0].view(torch.uint8), rows[1]


@torch.no_grad()
def grouped_gemm(
    x: Quantized,
    weights: Quantized,
    counts: Tensor | Runs,
    out: Tensor,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    row_to_token: Tensor | None = None,
    source: WeightSource | None = None,
) -> None:
    """Writes the live rows of `out`. See `moe_kernels.grouped_gemm`. `row_to_token` gathers x's rows.

    A `source` needs plain counts, one for each expert.
    """
    _fill(source)
    x = _gathered(x, row_to_token)
    if isinstance(counts, Runs):
        for size, start, owner in zip(*(part.tolist() for part in counts), strict=True):
            if size:
                at = slice(start, start + size)
                dense_gemm((x[0][at], x[1][at]), (weights[0][owner], weights[1][owner]), out[at])
    elif out.numel() and len(counts):
        rows = _LiveRows(x, counts, batch_invariant)
        out[rows.index] = rows.times(Fp8Weight(*weights)).float().to(out.dtype)


def dense_gemm(x: Quantized, weights: Quantized, out: Tensor, max_sms: int | None = None) -> None:
    """See `moe_kernels.dense_gemm`. No tensor is empty."""
    grouped_gemm(x, (weights[0][None], weights[1][None]), torch.tensor([len(out)], device=out.device), out)


@torch.no_grad()
def first_gemm(
    x: Quantized,
    weights: GateUp,
    counts: Tensor,
    row_weights: Tensor | None,
    out: Quantized,
    batch_invariant: bool = False,
    row_to_token: Tensor | None = None,
    saved: Quantized | None = None,
    source: WeightSource | None = None,
) -> None:
    """Writes the live rows of `out`. It is the activation times the rows' weights, in 1x128 blocks.

    `row_to_token` gathers x's rows. `saved` gets the activation's inputs as `to_saved` gives them.
    A `source` needs `saved`.
    """
    if not out[0].numel() or not len(counts):
        return
    _fill(source)
    x = _gathered(x, row_to_token)
    rows = _LiveRows(x, counts, batch_invariant)
    offsets = 0, weights.up_offset
    halves = [rows.times(half, offset) for half, offset in zip(weights.halves, offsets, strict=False)]
    if weights.bias is not None:
        biases = rows.of_experts(weights.bias).chunk(len(halves), 1)
        halves = [half + bias for half, bias in zip(halves, biases, strict=True)]
    # In FP32 the last bit of a GELU or a sigmoid depends on its place in the batch.
    inputs = halves if weights.activation == SWIGLU else [half.double() for half in halves]
    values, scales = encode(activate(weights.activation, inputs))
    rows.write((values, scales if row_weights is None else scales * row_weights[rows.index][:, None]), out)
    if saved is not None:
        rows.write(to_saved(weights.activation, halves), saved)


@torch.no_grad()
def second_gemm(
    x: Quantized,
    weights: Down,
    counts: Tensor,
    row_weights: Tensor | None,
    out: Tensor,
    batch_invariant: bool = False,
) -> None:
    """Writes the live rows of `out`. x is weighted already, so `row_weights` multiply only the bias."""
    if not out.numel() or not len(counts):
        return
    rows = _LiveRows(x, counts, batch_invariant)
    sums = rows.times(weights.weight)
    if weights.bias is not None:
        sums += rows.of_experts(weights.bias) * (1 if row_weights is None else row_weights[rows.index][:, None])
    out[rows.index] = sums.float().to(out.dtype)
